"""Splitting a response body into the message chunks that faults act on."""

from mcp_audit.faults.steps import HeadStep, MessageChunk, RawChunk
from mcp_audit.wire.body_decoder import BodyDecoder
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.headers import SSE, Headers, parse_media_type, remove_framing_headers
from mcp_audit.wire.sse import Frame


class BodySplitter:
    """Faults act on the decoded body and change its length, so `head` has no Content-Length or Content-Encoding.

    A body with an unsupported encoding keeps its Content-Encoding and passes through unchanged.
    """

    def __init__(self, status: int, headers: Headers, max_bytes: int) -> None:
        encoding = headers.get("content-encoding", "")
        self._is_event_stream = parse_media_type(headers.get("content-type", "")) == SSE
        self._is_passthrough = False
        try:
            self._decoder = BodyDecoder(
                encoding, max_bytes, is_event_stream=self._is_event_stream, is_for_delivery=True
            )
        except UndecodableError:
            self._decoder, self._is_passthrough = BodyDecoder("", max_bytes), True
        self.head = HeadStep(status, remove_framing_headers(headers))
        if self._decoder.is_encoded:
            del self.head.headers["content-encoding"]
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._offset = 0  # of the first buffered byte in the decoded body

    def feed(self, data: bytes) -> list[MessageChunk | RawChunk]:
        """Return the chunks that `data` completes. Raise UndecodableError if `data` cannot be decompressed."""
        if self._is_passthrough:
            return [RawChunk(self._decoder.decode_content(data))]
        data, frames = self._decoder.feed(data)
        if len(frames) == 1 and not self._buffer and frames[0].end - self._offset == len(data):
            self._offset += len(data)  # the common case, exactly one frame, needs no copy
            return [MessageChunk(data, frames[0])]
        self._buffer += data
        chunks: list[MessageChunk | RawChunk] = []
        for frame in frames:
            size = frame.end - self._offset
            size += self._buffer[size - 1 : size + 1] == b"\r\n"
            chunks.append(MessageChunk(bytes(self._buffer[:size]), frame))
            del self._buffer[:size]
            self._offset += size
        if self._is_event_stream and self._buffer == b"\n":  # the LF of a split CRLF, which a client may wait for
            chunks.append(MessageChunk(self._drain_buffer(), Frame(0)))
            self._offset += 1
        if len(self._buffer) > self._max_bytes:
            chunks.append(self.switch_to_passthrough())
        return chunks

    def switch_to_passthrough(self) -> RawChunk:
        """Return the buffered bytes. Later data is still decompressed, but no longer split."""
        self._is_passthrough, self._decoder.parser = True, None
        return RawChunk(self._drain_buffer())

    def close(self, is_clean: bool) -> list[MessageChunk | RawChunk]:
        """Return the buffered bytes: a message if they are a complete non-SSE body, otherwise a raw chunk."""
        if not (remainder := self._drain_buffer()):
            return []
        return [MessageChunk(remainder) if is_clean and not self._is_event_stream else RawChunk(remainder)]

    def _drain_buffer(self) -> bytes:
        data, self._buffer = bytes(self._buffer), bytearray()
        return data
