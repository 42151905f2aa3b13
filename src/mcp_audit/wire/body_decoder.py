"""Incremental decoding of an HTTP body: content decoding, then SSE framing."""

from mcp_audit.config.limits import MAX_DECOMPRESSION_RATIO
from mcp_audit.wire.content_encoding import ContentDecoder, parse_content_encoding
from mcp_audit.wire.sse import Frame, SseParser

_MAX_DELIVERED_CHUNK_BYTES = 64 << 20


class BodyDecoder:
    """Decodes one body, chunk by chunk. Frame offsets refer to the decoded bytes.

    `max_bytes` limits the data of one SSE frame and the decompressed size of one chunk. Decompressed output beyond
    `max_bytes` is limited to `max_ratio` bytes per input byte. With `is_for_delivery`, the client receives the decoded
    bytes, so an error would break its stream: only the size of one chunk is limited, to no less than 64 MiB.

    The constructor raises UndecodableError if `content_encoding` is unsupported. The methods raise it if the data is
    corrupt or exceeds a limit. Pass each chunk to either `feed` or `decode_content`.
    """

    __slots__ = ("_content_decoder", "is_encoded", "parser")

    def __init__(
        self,
        content_encoding: str,
        max_bytes: int,
        *,
        is_event_stream: bool = False,
        max_ratio: int = MAX_DECOMPRESSION_RATIO,
        is_for_delivery: bool = False,
    ) -> None:
        self.parser = SseParser(max_bytes) if is_event_stream else None
        self.is_encoded = bool(content_encoding and parse_content_encoding(content_encoding))
        if is_for_delivery:
            max_bytes = max_ratio = max(max_bytes, _MAX_DELIVERED_CHUNK_BYTES)
        self._content_decoder = ContentDecoder(content_encoding, max_bytes, max_ratio) if self.is_encoded else None

    def feed(self, chunk: bytes) -> tuple[bytes, list[Frame]]:
        """Return the decoded bytes of `chunk` and the SSE frames that they complete."""
        if self._content_decoder is not None:
            chunk = self._content_decoder.feed(chunk)
        return chunk, [] if self.parser is None else self.parser.feed(chunk)

    def decode_content(self, chunk: bytes) -> bytes:
        """Return the decoded bytes of `chunk`, without SSE framing."""
        return chunk if self._content_decoder is None else self._content_decoder.feed(chunk)
