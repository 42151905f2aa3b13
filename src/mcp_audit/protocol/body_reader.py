"""Incremental reading of one response body for the audit."""

from mcp_audit.config.limits import Limits
from mcp_audit.observations.types import ResponseHead
from mcp_audit.wire.body_decoder import BodyDecoder
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.sse import Frame, SseParser
from mcp_audit.wire.unaudited import UnauditedReason


class BodyReader:
    """Returns the frames of an event stream as they complete, and buffers any other body until it ends.

    The constructor and `feed` raise UndecodableError, with the reason, if the rest of the body cannot be audited.
    """

    __slots__ = ("_chunks", "_decoder", "_max_bytes", "_size_bytes", "parser")

    def __init__(self, head: ResponseHead, is_event_stream: bool, limits: Limits) -> None:
        encoding = "" if head.is_decoded else head.headers.get("content-encoding", "")
        self._max_bytes = limits.message_bytes
        self._decoder = BodyDecoder(encoding, self._max_bytes, max_ratio=limits.growth) if encoding else None
        self.parser = SseParser(self._max_bytes) if is_event_stream else None
        self._chunks: list[bytes] = []
        self._size_bytes = 0

    def feed(self, data: bytes) -> list[Frame]:
        if self._decoder is not None:
            data = self._decoder.decode_content(data)
        if self.parser is not None:
            return self.parser.feed(data)
        self._size_bytes += len(data)
        if self._size_bytes > self._max_bytes:
            raise UndecodableError(UnauditedReason.MESSAGE_SIZE_LIMIT)
        self._chunks.append(data)
        return []

    @property
    def buffered_bytes(self) -> int:
        """The buffered size of the incomplete message, in bytes."""
        return self._size_bytes if self.parser is None else self.parser.buffered_bytes

    def get_body(self) -> bytes:
        return b"".join(self._chunks)
