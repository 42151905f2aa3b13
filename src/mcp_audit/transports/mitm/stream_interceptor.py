"""The transport adapter of the flow path. It wraps the event handler of one mitmproxy HTTP stream.

mitmproxy has no public way to write to, pause or abort a response in flight, and its error texts name the wrong side.
The interceptor sees which side ends the stream and, under a fault, replaces the commands to the client with its own.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain

from mitmproxy import http
from mitmproxy.connection import ConnectionState

from mcp_audit.faults.response_writer import AbortMode
from mcp_audit.relay.exchange import Relay
from mcp_audit.relay.url_rewriter import UrlRewriter
from mcp_audit.transports import socket_options
from mcp_audit.transports.connect_errors import add_certificate_hint
from mcp_audit.transports.mitm import compat
from mcp_audit.transports.mitm.compat import Command, ErrorCode, Event, HttpEvent, SendHttp
from mcp_audit.transports.mitm.h2_backpressure import Http2Backpressure
from mcp_audit.util.clock import get_time
from mcp_audit.wire.headers import BODILESS_STATUSES, Headers, fold_raw_headers, unfold_headers

type _Operation = Callable[[], Iterator[Command]]

_UPLOAD_SLICE_BYTES = 1 << 20  # mitmproxy frames and encrypts the data of one command without yielding


class StreamInterceptor:
    """Implements ResponseWriter. Set `relay` before the stream gets its next event."""

    relay: Relay
    _backpressure: Http2Backpressure | None = None
    _upload: Iterator[Command] | None = None  # the unsent rest of a large request, of which each wakeup sends a slice
    _deferred_drop: Command | None = None
    _is_handling_event = _is_paused_by_relay = False
    _is_client_done = False  # the client has been sent the end, or has disconnected
    _flush_poll_count = 0
    _flush_timer: asyncio.TimerHandle | None = None

    def __init__(self, flow: http.HTTPFlow, stream: compat.FlowStream, rewriter: UrlRewriter | None) -> None:
        self._flow = flow
        self._stream = stream
        self._stream_id = stream.stream_id
        self._rewriter = rewriter
        self._h2_buffers = stream.get_h2_buffers()
        if self._h2_buffers is not None:
            on_change = self._update_flow_control
            self._backpressure = Http2Backpressure(flow.client_conn, self._h2_buffers, self._stream_id, on_change)
        self._original_handler = stream.replace_event_handler(self._handle_event)
        self._operations: deque[_Operation] = deque()
        self._wakeups: set[compat.RequestWakeup] = set()

    def write_head(self, status: int, headers: Headers) -> None:
        fields = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in unfold_headers(headers)]
        if self._is_chunked(status):
            fields.append((b"transfer-encoding", b"chunked"))
        response = http.Response.make(status)
        response.headers, response.http_version = http.Headers(fields), self._flow.request.http_version
        self._send_to_client(compat.ResponseHeaders(self._stream_id, response, end_stream=False))

    def write(self, data: bytes) -> None:
        if data:
            self._send_to_client(compat.ResponseData(self._stream_id, data))

    def end(self) -> None:
        self._enqueue_operation(lambda: self._finish_response(compat.ResponseEndOfMessage(self._stream_id)))

    def abort(self, mode: AbortMode) -> None:
        self._enqueue_operation(lambda: self._abort_after_flush(mode))

    def close_upstream(self) -> None:
        error = compat.RequestProtocolError(self._stream_id, "cut by mcp-audit", ErrorCode.CANCEL)
        self._enqueue_operation(lambda: self._forward_event(error) if self.relay.forwards_request else iter(()))

    def set_upstream_paused(self, is_paused: bool) -> None:
        self._is_paused_by_relay = is_paused
        self._update_flow_control()

    def _update_flow_control(self) -> None:
        is_paused = self._is_paused_by_relay or bool(self._backpressure and self._backpressure.is_paused)
        socket_options.set_reading_paused(self._stream.handler.get_transport(self._flow.server_conn), is_paused)

    def _is_chunked(self, status: int) -> bool:
        return self._flow.request.is_http11 and status not in BODILESS_STATUSES and self._flow.request.method != "HEAD"

    def _handle_event(self, event: Event) -> Iterator[Command]:
        relay, is_nested, self._is_handling_event = self.relay, self._is_handling_event, True
        try:
            if type(event) is compat.Wakeup and event.command in self._wakeups:
                self._wakeups.discard(event.command)
                yield from self._send_upload_slice()
            elif type(event) is compat.RequestProtocolError:
                if relay.is_client_open or not relay.is_server_open:  # otherwise our own half-open cut caused it
                    relay.on_client_disconnect(get_time())
                    self._is_client_done = True
                    yield from self._forward_event(event)
            else:
                yield from self._forward_event(event)
            while self._operations and not is_nested and self._flush_timer is None:
                yield from self._operations.popleft()()
            if self._deferred_drop is not None and self._is_client_done:
                drop, self._deferred_drop = self._deferred_drop, None
                yield drop
        finally:
            self._is_handling_event = is_nested

    def _forward_event(self, event: Event) -> Iterator[Command]:
        """Let the stream handle `event`, and report to the relay all that it would send to the client."""
        relay, client = self.relay, self._flow.client_conn
        for command in self._original_handler(event):
            if type(command) is SendHttp and command.connection is client:
                if relay.is_server_open:
                    self._report_response_event(command.event)
                if relay.is_passthrough:
                    yield command
            elif type(command) is SendHttp:
                if not self._defer_upload(command):
                    yield command
            elif type(command) is compat.DropStream:
                upload, self._upload = self._upload, None
                yield from upload or ()  # after an early response, the next request may reuse the connection
                if relay.is_passthrough:
                    yield command
                else:
                    self._deferred_drop = command  # so that a disconnect of the client still reaches this stream
            elif type(command) is not compat.Log or not command.message.startswith("Streaming response"):
                yield command  # that log line would apply to every flow, and it runs a hook of every addon

    def _defer_upload(self, command: SendHttp) -> bool:
        """Return whether `command`, which goes to the server, was queued in `_upload`."""
        event = command.event
        if type(event) is compat.RequestProtocolError:
            self._upload = None
        elif self._upload is not None:
            self._upload = chain(self._upload, [command])
        elif type(event) is compat.RequestData and len(data := event.data) > _UPLOAD_SLICE_BYTES:
            slices = (data[start : start + _UPLOAD_SLICE_BYTES] for start in range(0, len(data), _UPLOAD_SLICE_BYTES))
            self._upload = (SendHttp(compat.RequestData(self._stream_id, part), command.connection) for part in slices)
            self._request_wakeup()
        return self._upload is not None

    def _send_upload_slice(self) -> Iterator[Command]:
        if self._upload is not None and (command := next(self._upload, None)) is not None:
            self._request_wakeup()
            yield command
        else:
            self._upload = None

    def _report_response_event(self, event: HttpEvent) -> None:
        relay, t = self.relay, get_time()
        if type(event) is compat.ResponseData:
            relay.on_response_data(t, event.data)
            if self._backpressure is not None:
                self._backpressure.count_bytes(len(event.data))
        elif type(event) is compat.ResponseHeaders:
            response, headers = event.response, fold_raw_headers(event.response.headers.fields)
            relay.on_response_head(t, response.status_code, headers)
            if self._rewriter is not None and (response.status_code >= 400 or "location" in headers):
                for name, value in self._rewriter.get_header_changes(headers).items():
                    response.headers[name] = value.encode("latin-1")
            if response.is_http2 and "content-length" not in headers and self._is_chunked(response.status_code):
                # mitmproxy would end the body by closing, and then a broken stream looks like a complete one.
                response.headers["transfer-encoding"] = "chunked"
        elif type(event) is compat.ResponseEndOfMessage:
            relay.on_response_end(t, True)
        elif type(event) is compat.ResponseProtocolError:
            if event.code is ErrorCode.KILL:  # another addon killed the flow
                relay.abandon()
                if not relay.is_passthrough:
                    self.abort("abort")
            elif relay.is_client_open and self._flow.client_conn.timestamp_end is not None:
                relay.on_client_disconnect(t)  # a write to a half-closed client failed, so mitmproxy closed both sides
            elif self._flow.response is not None and event.code is not ErrorCode.RESPONSE_VALIDATION_FAILED:
                relay.on_response_end(t, False)
            else:
                was_connected, request = event.code is not ErrorCode.CONNECT_FAILED, self._flow.request
                event.message = add_certificate_hint(event.message)  # it is also the body of the 502
                description = "gave no valid reply" if was_connected else f"cannot be reached ({event.message})"
                relay.on_upstream_error(t, was_connected, f"{request.host}:{request.port} {description}")

    def _send_to_client(self, event: HttpEvent) -> None:
        command = SendHttp(event, self._flow.client_conn)
        self._enqueue_operation(lambda: iter(() if self._is_client_done else (command,)))

    def _finish_response(self, event: HttpEvent) -> Iterator[Command]:
        if not self._is_client_done:
            self._is_client_done = True
            server = self._flow.server_conn
            if self.relay.is_server_open and server.connected and server.alpn != b"h2":
                server.state &= ~ConnectionState.CAN_WRITE  # it is still being read, so no other request may use it
            yield SendHttp(event, self._flow.client_conn)

    def _abort_after_flush(self, mode: AbortMode) -> Iterator[Command]:
        """RST_STREAM and a TCP reset both discard unsent bytes."""
        transport, h2_buffers = self._stream.handler.get_transport(), self._h2_buffers
        unsent = socket_options.count_unsent_bytes(transport) if h2_buffers is None else h2_buffers.get(self._stream_id)
        if unsent and not self._is_client_done and self._flush_poll_count < socket_options.MAX_FLUSH_POLLS:
            self._flush_poll_count += 1
            self._operations.appendleft(lambda: self._abort_after_flush(mode))
            loop = asyncio.get_running_loop()
            self._flush_timer = loop.call_later(socket_options.FLUSH_POLL_SECONDS, self._on_flush_timer)
            return
        if mode == "reset" and h2_buffers is None:
            socket_options.enable_reset_on_close(transport)
        yield from self._finish_response(
            compat.ResponseProtocolError(self._stream_id, "cut by mcp-audit", ErrorCode.KILL)
        )

    def _on_flush_timer(self) -> None:
        self._flush_timer = None
        self._request_wakeup()

    def _enqueue_operation(self, operation: _Operation) -> None:
        self._operations.append(operation)
        if not self._is_handling_event and not self._wakeups:
            self._request_wakeup()

    def _request_wakeup(self) -> None:
        """A command takes effect only if it passes up through every layer, so send an event down to this stream."""
        wakeup = compat.RequestWakeup(0)
        self._wakeups.add(wakeup)
        self._stream.route_wakeup(wakeup)
        asyncio.get_running_loop().call_soon(self._stream.handler.send_event, compat.Wakeup(wakeup))
