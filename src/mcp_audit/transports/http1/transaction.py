"""One request and its response on the fast relay."""

import asyncio
from http.client import responses
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mcp_audit.faults.response_writer import AbortMode, ResponseWriter
from mcp_audit.observations.types import Request
from mcp_audit.relay.exchange import Relay
from mcp_audit.relay.oauth.routes import LocalResponse
from mcp_audit.relay.request_decoder import decode_request_body
from mcp_audit.relay.service import allocate_exchange_id
from mcp_audit.relay.url_rewriter import UrlRewriter
from mcp_audit.transports.half_close import ResponsePosition
from mcp_audit.transports.http1.downstream import ClientConnection
from mcp_audit.transports.http1.framing import UNTIL_CLOSE, BodyDeframer, FramingError, HeadBuffer, edit_head
from mcp_audit.transports.http1.upstream import ServerConnection
from mcp_audit.transports.http1.upstream_config import OutboundRequest, parse_cached_response
from mcp_audit.util.byte_buffer import ByteBuffer
from mcp_audit.util.clock import get_time
from mcp_audit.util.memory_budget import UNTRACKED_MAX_BYTES
from mcp_audit.wire.headers import BODILESS_STATUSES, Headers, unfold_headers

if TYPE_CHECKING:
    from mcp_audit.relay.oauth.gateway import OAuthGateway

# The EOF of a tunnel or of an incomplete request is forwarded. Where that is impossible, this timeout ends the wait.
_UNFORWARDED_HALF_CLOSE_TIMEOUT_SECONDS = 2.0


class _ProxyRejectionError(Exception):
    """The response is the forward proxy's, so the server must not be judged on it."""


class HttpTransaction:
    """Implements ResponseWriter, RequestHandler and UpstreamHandler."""

    def __init__(self, connection: ClientConnection, request: OutboundRequest) -> None:
        self.is_uploading = True
        self.has_sent_head = False
        self._connection = connection
        self._client: ClientConnection | None = connection  # None once the response has ended or the client has left
        self._server: ServerConnection | None = None
        self._service, self._config = connection.service, connection.config
        self._request = request
        self._relay: Relay | None = None  # None before the request is opened, and after it is no longer observed
        self._request_body = BodyDeframer(request.head.body_length)
        self._is_buffering = True  # until the request is opened
        self._raw_buffer: ByteBuffer | None = None
        self._content_buffer: ByteBuffer | None = None  # only for a chunked body
        self._buffered_bytes = 0
        self._unsent: list[bytes] | None = None  # raw bytes, while `prepare_exchange` runs
        self._prepare_task: asyncio.Task[None] | None = None
        self._head_buffer: HeadBuffer | None = None
        self._response_body: BodyDeframer | None = None
        self._keeps_client = request.head.keep_alive
        self._keeps_server = self._is_chunked = self._ends_at_close = False
        self._is_half_closed = self._has_client_eof = self._is_paused_by_relay = False

    # The request.

    def on_client_data(self, data: bytes) -> bytes:
        """Return the bytes that follow the request. Raise FramingError if its framing is invalid."""
        body = self._request_body
        content, size = body.feed(data)
        self.is_uploading = not body.is_done
        if not self._is_buffering:
            if self._unsent is not None:
                self._unsent.append(data[:size])
            elif self._server is not None:
                self._server.write(data[:size])
        elif body.is_done and self._raw_buffer is None:
            self._complete_request(data[:size], content)
        else:
            self._buffer_request(data[:size], content)
        return data[size:]

    def _buffer_request(self, raw: bytes, content: bytes) -> None:
        context, is_done = self._service.context, self._request_body.is_done
        if self._raw_buffer is None:
            self._raw_buffer = ByteBuffer()
            self._content_buffer = ByteBuffer() if self._request.head.body_length < 0 else None
            self._service.uploads.add(self)
        self._raw_buffer += raw
        if self._content_buffer is not None:
            self._content_buffer += content
        self._buffered_bytes += len(raw)
        fits = self._buffered_bytes <= UNTRACKED_MAX_BYTES or context.budget.reserve(self, self._buffered_bytes)
        if is_done or not fits or self._buffered_bytes > context.limits.message_bytes:
            raw = bytes(self._raw_buffer)
            content = raw if self._content_buffer is None else bytes(self._content_buffer)
            self._raw_buffer = self._content_buffer = None
            self._service.uploads.discard(self)
            self._complete_request(raw, content if is_done and fits else None)

    def _complete_request(self, raw: bytes, body: bytes | None) -> None:
        self._is_buffering = False
        if body and "content-encoding" in self._request.head.headers:
            self._unsent, loop = [], asyncio.get_running_loop()
            self._service.uploads.add(self)
            self._decode_task = asyncio.Task(self._decode_and_open(raw, body), loop=loop, eager_start=True)
        else:
            self._open_exchange(raw, body)

    async def _decode_and_open(self, raw: bytes, body: bytes) -> None:
        encoding = self._request.head.headers["content-encoding"]
        content = await decode_request_body(body, encoding, self._service.context.limits.message_bytes)
        self._unsent = None
        self._service.uploads.discard(self)
        if self._client is not None:
            self._open_exchange(raw, content)
            self._resume_client_eof()

    def _open_exchange(self, raw: bytes, body: bytes | None) -> None:
        outbound, connection = self._request, self._connection
        head, is_large = outbound.head, self._buffered_bytes > UNTRACKED_MAX_BYTES
        if is_large:
            self._service.context.budget.release(self)
        fields = head.method, outbound.url, head.headers, body, connection.address, connection.id
        request = Request(get_time(), allocate_exchange_id(), *fields)
        if (oauth := self._service.oauth) is not None and outbound.rewriter is not None:
            rewriter = oauth.bind_rewriter(request, outbound.rewriter)
            if oauth.is_oauth_request(request, rewriter):
                self._unsent = []
                self.set_upload_paused(True)
                self._prepare_task = asyncio.Task(self._open_oauth_exchange(oauth, request, rewriter))
                return
            outbound = self._request = replace(outbound, rewriter=rewriter)
        relay = self._relay = self._service.open_exchange(request, self, outbound.rewriter)
        # The bytes may wait for a slow server, so they stay in the budget. The relay counts a body that it has.
        if is_large and request.body is None:
            self._service.context.budget.reserve(self, self._buffered_bytes)
        if self._service.must_wait(request):
            self._unsent = [raw]
            self.set_upload_paused(True)
            self._prepare_task = asyncio.Task(self._prepare_and_forward(relay, request, self))
        elif is_large:  # concatenation would copy the body
            self._forward_request(outbound.raw_head).write(raw)
        else:
            self._forward_request(outbound.raw_head + raw)

    async def _open_oauth_exchange(self, oauth: OAuthGateway, request: Request, rewriter: UrlRewriter) -> None:
        route = await oauth.route_request(request, rewriter)
        if isinstance(route, LocalResponse):
            self._unsent = None
            self.write_head(route.status, route.headers)
            self.write(route.body)
            self.end()
        elif self._client is not None:
            request, writer = route.request, route.wrap_writer(self)
            self._config = oauth.get_upstream_config(*route.get_address())
            raw_head = _format_head(
                f"{request.http_method} {route.get_target()} HTTP/1.1", unfold_headers(request.headers)
            )
            self._request, self._unsent = (
                replace(self._request, raw_head=self._config.convert_request_head(raw_head), rewriter=None),
                [request.body or b""],
            )
            relay = self._relay = self._service.open_oauth_exchange(request, writer)
            await self._prepare_and_forward(relay, request, writer)

    async def _prepare_and_forward(self, relay: Relay, request: Request, writer: ResponseWriter) -> None:
        relay = self._relay = await self._service.prepare_exchange(relay, request, writer, self._request.rewriter)
        unsent, self._unsent = self._unsent or [], None
        self.set_upload_paused(False)
        if relay.forwards_request and relay.is_server_open:
            server = self._forward_request(edit_head(self._request.raw_head, dict.fromkeys(relay.removed_headers)))
            for data in unsent:
                server.write(data)
        self._resume_client_eof()

    def _resume_client_eof(self) -> None:
        if self._has_client_eof and self._client is not None:
            self.on_client_eof()

    def _forward_request(self, data: bytes) -> ServerConnection:
        connection = self._connection
        server, connection.idle_server = connection.idle_server, None
        if server is None or server.is_closed or server.config is not self._config:
            if server is not None:  # a client connection keeps at most one idle server connection
                server.close()
            server = ServerConnection(self._config, self)
        self._server, server.handler = server, self
        server.write(data)
        return server

    def set_upload_paused(self, is_paused: bool) -> None:
        if self._client is not None and self.is_uploading:
            self._client.set_reading_paused(is_paused)

    def on_client_disconnect(self) -> None:
        self._service.uploads.discard(self)
        if self._detach_client() is not None:
            if self._relay is not None:
                self._relay.on_client_disconnect(get_time())
            self.close_upstream()

    def on_client_eof(self) -> None:
        relay, self._has_client_eof = self._relay, True
        if self._unsent is not None:
            return
        if self._server is not None and self._server.is_connecting:  # the request must arrive even after a disconnect
            self._connection.close_later()
        elif not self.is_uploading:
            self._connection.watch_half_close()
        elif self._server is None or (relay is not None and not relay.is_passthrough):
            self._connection.close()
        elif not self._is_half_closed:
            self._is_half_closed = True
            self._relay, self._keeps_client, self._keeps_server = None, False, False
            if relay is not None:
                relay.on_client_disconnect(get_time())
            if self._server.write_eof():
                self._connection.close_later()
            else:
                self._connection.close_later(_UNFORWARDED_HALF_CLOSE_TIMEOUT_SECONDS)

    def on_server_connected(self) -> None:
        self._resume_client_eof()

    def get_response_position(self) -> ResponsePosition:
        relay, body = self._relay, self._response_body
        if not self.has_sent_head:
            return "status-line"
        is_passthrough = relay is None or relay.is_passthrough
        if (body is not None and body.expects_chunk_size) if is_passthrough else self._is_chunked:
            return "chunk-size"
        return "event-stream" if relay is not None and relay.is_event_stream else "content"

    # The response.

    def on_server_data(self, data: bytes) -> None:
        t, raw_head, body = get_time(), b"", self._response_body
        self._connection.on_activity()
        try:
            while body is None:
                if self._head_buffer is None:
                    self._head_buffer = HeadBuffer()
                raw_head, data = self._head_buffer.feed(data)
                if not raw_head:
                    return
                raw_head, body = self._start_response(t, raw_head), self._response_body
            content, size = body.feed(data)
        except _ProxyRejectionError as error:
            self.on_server_error(False, f"cannot be reached ({error})")
            return
        except FramingError as error:
            if body is None:
                self.on_server_error(True, f"gave no valid reply: {error}")
            else:
                self._pass_through(raw_head)
                self._end_response(t, False)
            return
        self._pass_through(raw_head + data[:size])
        if content and self._relay is not None:
            self._relay.on_response_data(t, content)
        if body.is_done:
            self._keeps_server &= size == len(data) and not self.is_uploading
            self._end_response(t, True)

    def _start_response(self, t: float, raw_head: bytes) -> bytes:
        """Return the head to forward."""
        head, request = parse_cached_response(raw_head), self._request
        status, relay = head.status, self._relay
        if status == 101:
            if "upgrade" not in request.head.headers:
                raise FramingError("it switched protocols unasked")
            self._relay = None
            if relay is not None:
                relay.abandon()
            self._request_body, self.is_uploading = BodyDeframer(UNTIL_CLOSE), True
            self._connection.resume_parsing()
        elif status < 200:
            if self._client is not None and request.head.is_http11 and not self.has_sent_head:
                self._client.write(raw_head)
            return b""
        elif status == 407 and (proxy := self._config.plain_http_proxy) is not None:
            raise _ProxyRejectionError(proxy.describe_rejection(status))
        elif relay is not None:
            relay.on_response_head(t, status, head.headers)
        length = UNTIL_CLOSE if status == 101 else 0 if self._is_bodiless(status) else head.body_length
        self._response_body, self._ends_at_close = BodyDeframer(length), length == UNTIL_CLOSE
        self._keeps_server = (
            head.keep_alive and request.head.keep_alive and not (self._ends_at_close or self._is_half_closed)
        )
        if self._relay is None or self._relay.is_passthrough:
            self.has_sent_head, self._keeps_client = True, self._keeps_server
        if (status >= 400 or "location" in head.headers) and request.rewriter is not None:
            return edit_head(raw_head, request.rewriter.get_header_changes(head.headers))
        return raw_head

    def _pass_through(self, data: bytes) -> None:
        if self._client is not None and (self._relay is None or self._relay.is_passthrough):
            self._client.write(data)

    def on_server_closed(self, is_graceful: bool) -> None:
        # A request can race the server's close of an idle connection. Only the client knows whether a retry is safe,
        # so that close is forwarded as it is.
        is_idle_close = self._server is not None and self._server.is_reused and self._head_buffer is None
        if self._response_body is None and not is_idle_close:
            self.on_server_error(True, "gave no valid reply")
        else:
            self._keeps_server = False
            self._end_response(get_time(), is_graceful and self._ends_at_close)

    def _end_response(self, t: float, is_clean: bool) -> None:
        server, connection, relay = self._server, self._connection, self._relay
        if server and is_clean and self._keeps_server and connection.idle_server is None and not connection.is_closed:
            connection.idle_server, server.handler, server.is_reused, self._server = server, None, True, None
            if connection.is_write_paused or self._is_paused_by_relay:
                server.set_reading_paused(False)
        else:
            self.close_upstream()
        is_passthrough = relay is None or relay.is_passthrough
        if relay is not None:
            relay.on_response_end(t, is_clean)
        if is_passthrough and is_clean:
            self._finish_transaction()
        elif is_passthrough:
            self.abort("reset" if self._ends_at_close else "abort")

    def on_server_error(self, was_connected: bool, description: str) -> None:
        self.close_upstream()
        relay, config = self._relay, self._config
        reason = f"{config.host}:{config.port} {description}"
        if relay is not None:
            relay.on_upstream_error(get_time(), was_connected, reason)
        if relay is None or relay.is_passthrough:
            self.write_head(502, {"content-type": "text/plain", "connection": "close"})
            self.write(f"mcp-audit: {reason}\n".encode())
            self.end()

    def update_flow_control(self) -> None:
        if self._server is not None:
            is_client_slow = self._client is not None and self._client.is_write_paused
            self._server.set_reading_paused(is_client_slow or self._is_paused_by_relay)

    def _is_bodiless(self, status: int) -> bool:
        return status in BODILESS_STATUSES or self._request.head.method == "HEAD"

    def _detach_client(self) -> ClientConnection | None:
        client, self._client = self._client, None
        if self._buffered_bytes > UNTRACKED_MAX_BYTES:
            self._service.context.budget.release(self)
        self.update_flow_control()
        return client

    def _finish_transaction(self) -> None:
        if (client := self._detach_client()) is None:
            return
        if self.is_uploading:
            client.close_after_upload()
        elif self._keeps_client:
            client.start_next_request()
        else:
            client.close()

    # ResponseWriter.

    def write_head(self, status: int, headers: Headers) -> None:
        if self._client is None:
            return
        is_http11, fields = self._request.head.is_http11, unfold_headers(headers)
        self.has_sent_head, self._is_chunked = True, is_http11 and not self._is_bodiless(status)
        self._keeps_client &= is_http11 and "close" not in headers.get("connection", "").lower()
        fields += [("transfer-encoding", "chunked")] * self._is_chunked
        self._client.write(_format_head(f"HTTP/1.1 {status} {responses.get(status, '')}", fields))

    def write(self, data: bytes) -> None:
        if self._client is not None and data and (self._is_chunked or not self._request.head.is_http11):
            self._client.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)

    def end(self) -> None:
        if self._client is not None and self._is_chunked:
            self._client.write(b"0\r\n\r\n")
        self._finish_transaction()

    def abort(self, mode: AbortMode) -> None:
        if (client := self._detach_client()) is not None:
            client.reset() if mode == "reset" else client.close()

    def close_upstream(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.close()

    def set_upstream_paused(self, is_paused: bool) -> None:
        self._is_paused_by_relay = is_paused
        self.update_flow_control()


def _format_head(start_line: str, fields: list[tuple[str, str]]) -> bytes:
    return "\r\n".join([start_line, *map(": ".join, fields), "", ""]).encode("latin-1")
