"""In reverse mode, rewrites the server's own URLs to the proxy's. Otherwise clients reject or bypass the proxy."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from mcp_audit.faults.body_splitter import BodySplitter
from mcp_audit.faults.response_writer import ResponseWriter
from mcp_audit.faults.steps import MessageChunk
from mcp_audit.relay.buffering_writer import BufferingWriter
from mcp_audit.wire.headers import SSE, Headers, parse_media_type

_DEFAULT_PORTS = {"http": 80, "https": 443}
_MAX_FIRST_EVENT_BYTES = 1 << 16
_ORIGIN_PATTERN = re.compile(r"(?:https?:)?//[^/?#\s]*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class UrlRewriter:
    upstream_origin: str
    proxy_origin: str

    def rewrite_url(self, url: str) -> str:
        origin = _ORIGIN_PATTERN.match(url)
        try:
            if origin and _is_same_authority(origin[0], self.upstream_origin):
                if _is_same_authority(origin[0], self.proxy_origin):  # the server knows the client's URL
                    return url
                return self.proxy_origin + url[origin.end() :]
        except ValueError:
            pass
        return url

    def get_header_changes(self, headers: Headers) -> Headers:
        """Return the new value of each response header that must change."""
        return {"location": self.rewrite_url(headers["location"])} if "location" in headers else {}


def _is_same_authority(origin: str, reference_origin: str) -> bool:
    """The schemes may differ: behind a TLS terminator, a server writes https before the Host that it received."""
    parts, reference = urlsplit(origin), urlsplit(reference_origin)
    port = parts.port or _DEFAULT_PORTS.get(parts.scheme or reference.scheme)
    is_same_port = parts.port == reference.port or port == (reference.port or _DEFAULT_PORTS.get(reference.scheme))
    return parts.hostname == reference.hostname and is_same_port


class UrlRewritingWriter(BufferingWriter):
    """A ResponseWriter that rewrites Location and, with `has_endpoint_event`, the first event of an HTTP+SSE stream.

    Such a stream is delivered without its content encoding, so `write` may raise UndecodableError.
    """

    def __init__(self, writer: ResponseWriter, rewriter: UrlRewriter, *, has_endpoint_event: bool = True) -> None:
        super().__init__(writer)
        self._rewriter = rewriter
        self._has_endpoint_event = has_endpoint_event
        self._splitter: BodySplitter | None = None

    def write_head(self, status: int, headers: Headers) -> None:
        if self._has_endpoint_event and parse_media_type(headers.get("content-type", "")) == SSE:
            self._splitter = BodySplitter(status, headers, _MAX_FIRST_EVENT_BYTES)
            headers = self._splitter.head.headers
        self._writer.write_head(status, headers | self._rewriter.get_header_changes(headers))

    def write(self, data: bytes) -> None:
        if self._splitter is None:
            self._writer.write(data)
            return
        for chunk in self._splitter.feed(data):
            raw, frame = chunk.raw, chunk.frame if isinstance(chunk, MessageChunk) else None
            if self._has_endpoint_event and frame is not None and frame.data is not None:
                self._has_endpoint_event = False
                if frame.type == "endpoint":
                    url = self._rewriter.rewrite_url(frame.data.decode("latin-1"))
                    raw = raw.replace(frame.data, url.encode("latin-1"))
            self._writer.write(raw)
        if not self._has_endpoint_event:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        if self._splitter is not None and (raw := self._splitter.switch_to_passthrough().raw):
            self._writer.write(raw)
