"""Removes the content encoding of a request body without stalling the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from mcp_audit.util.memory_budget import UNTRACKED_MAX_BYTES
from mcp_audit.wire.content_encoding import ContentDecoder, UndecodableError

# A decompressor releases the GIL, except while it assembles its output. Small slices keep that short.
_SLICE_COUNT = 512
_executor = ThreadPoolExecutor(1, "request-decoder")  # one thread, because its output is not yet in the memory budget


async def decode_request_body(body: bytes, content_encoding: str, max_bytes: int) -> bytes | None:
    """Return None if `body` is invalid or expands beyond `max_bytes`."""
    if len(body) <= UNTRACKED_MAX_BYTES:
        content = _decode_slices(body, content_encoding, min(max_bytes, UNTRACKED_MAX_BYTES), 1)
        if content is not None:
            return content
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_executor, _decode_slices, body, content_encoding, max_bytes, _SLICE_COUNT)


def _decode_slices(body: bytes, content_encoding: str, max_bytes: int, slice_count: int) -> bytes | None:
    slice_bytes, chunks, size_bytes = len(body) // slice_count + 1, [], 0
    try:
        decoder = ContentDecoder(content_encoding, max_bytes)
        for offset in range(0, len(body), slice_bytes):
            chunks.append(decoder.feed(body[offset : offset + slice_bytes]))
            size_bytes += len(chunks[-1])
            if size_bytes > max_bytes:
                return None
    except UndecodableError:
        return None
    return b"".join(chunks)  # a large join releases the GIL
