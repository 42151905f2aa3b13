"""Delivers the response of an OAuth endpoint. The audit has observed the original."""

import json
from collections.abc import Callable
from contextlib import suppress

from mcp_audit.faults.response_writer import ResponseWriter
from mcp_audit.relay.buffering_writer import BufferingWriter
from mcp_audit.wire.content_encoding import ContentDecoder, UndecodableError
from mcp_audit.wire.headers import Headers, remove_framing_headers
from mcp_audit.wire.jsonrpc import JsonObject

MAX_DOCUMENT_BYTES = 256 << 10


def parse_document(body: bytes) -> JsonObject | None:
    with suppress(ValueError, RecursionError):
        if type(document := json.loads(body)) is dict:
            return document
    return None


class OAuthResponseWriter(BufferingWriter):
    """Implements ResponseWriter. With `rewrite_document`, it buffers a successful response until its end."""

    def __init__(
        self,
        writer: ResponseWriter,
        rewrite_headers: Callable[[Headers], Headers],
        rewrite_document: Callable[[JsonObject], JsonObject] | None,
    ) -> None:
        super().__init__(writer)
        self._rewrite_headers = rewrite_headers
        self._rewrite_document = rewrite_document
        self._head: tuple[int, Headers] | None = None  # while it is withheld
        self._body = bytearray()

    def write_head(self, status: int, headers: Headers) -> None:
        self._head = status, self._rewrite_headers(remove_framing_headers(headers))
        if self._rewrite_document is None or status >= 300:
            self._flush_buffer()

    def write(self, data: bytes) -> None:
        self._body += data
        if self._head is None or len(self._body) > MAX_DOCUMENT_BYTES:
            self._flush_buffer()

    def end(self) -> None:
        if self._head is not None and self._rewrite_document is not None:
            headers = self._head[1]
            with suppress(UndecodableError):
                body = ContentDecoder(headers.get("content-encoding", ""), MAX_DOCUMENT_BYTES).feed(bytes(self._body))
                if (document := parse_document(body)) is not None:
                    self._body = bytearray(json.dumps(self._rewrite_document(document)).encode())
                    for name in ("content-encoding", "etag", "last-modified", "expires"):
                        headers.pop(name, None)
                    headers["cache-control"] = "no-store"  # the next proxy on this port may serve another server
        super().end()

    def _flush_buffer(self) -> None:
        head, body, self._head, self._body = self._head, bytes(self._body), None, bytearray()
        if head is not None:
            self._writer.write_head(*head)
        self._writer.write(body)
