"""Subclasses of mitmproxy's HTTP connections that relay what it drops: trailers, 1xx responses and a half-close."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h2.events
import h11
from mitmproxy import http
from mitmproxy.connection import ConnectionState

from mcp_audit.transports.half_close import HalfCloseDetector, ResponsePosition
from mcp_audit.transports.hosts import format_authority
from mcp_audit.transports.mitm import compat
from mcp_audit.transports.mitm.compat import Command, CommandGenerator, Event, HttpEvent
from mcp_audit.transports.mitm.proxy_layers import HttpUpstreamProxy, get_plain_http_proxy, parse_status
from mcp_audit.transports.proxy_environment import ForwardProxy
from mcp_audit.wire.headers import SSE, parse_media_type

_INTERIM_STATUS_LINE = re.compile(rb"HTTP/1\.[01] 1(?!01)\d\d")
_LAST_CHUNK = b"0\r\n\r\n"


def install_http_layers() -> None:
    compat.replace_http_layers(Http1Server, Http1Client, Http2Client)
    compat.replace_tunnel_layer(HttpUpstreamProxy)


class _TrailerReader(compat.ChunkedReader):
    """Removes the trailers from the end of a body, where mitmproxy would raise an exception."""

    trailers: list[tuple[bytes, bytes]] | None = None

    def __call__(self, buf: Any) -> h11.Data | h11.EndOfMessage | None:
        event = super().__call__(buf)
        if type(event) is h11.EndOfMessage and event.headers:
            self.trailers = event.headers.raw_items()
            return h11.EndOfMessage()
        return event


class _Http1Connection(compat.Http1Connection):
    _trailers_event: type[compat.RequestTrailers | compat.ResponseTrailers]  # for the messages that it receives
    _unsent_trailers: http.Headers | None = None

    def read_body(self, event: Event) -> CommandGenerator[None]:
        if type(self.body_reader) is compat.ChunkedReader:  # it has not read anything yet
            self.body_reader = _TrailerReader()
        if type(self.body_reader) is _TrailerReader:
            return self._read_chunked_body(event, self.body_reader)
        return super().read_body(event)

    def _read_chunked_body(self, event: Event, reader: _TrailerReader) -> CommandGenerator[None]:
        for command in super().read_body(event):
            if reader.trailers is not None:
                assert self.stream_id is not None and self.request is not None
                fields, reader.trailers = reader.trailers, None
                if self.context.client.tls or self.context.server.tls or self.request.scheme == "https":
                    fields = [(name.lower(), value) for name, value in fields]  # the next hop may speak HTTP/2
                yield compat.ReceiveHttp(self._trailers_event(self.stream_id, http.Headers(fields)))
            yield command

    def _add_trailers(self, commands: Iterator[Command]) -> CommandGenerator[None]:
        """`commands` end a message. If it is not chunked, it has no syntax for trailers."""
        trailers, self._unsent_trailers = self._unsent_trailers, None
        for command in commands:
            if type(command) is compat.SendData and command.data == _LAST_CHUNK and trailers:
                command.data = b"0\r\n%b\r\n" % bytes(trailers)
            yield command


class Http1Server(_Http1Connection, compat.Http1Server):
    """The connection from a client."""

    _trailers_event = compat.RequestTrailers
    _half_close: HalfCloseDetector | None = None

    def send(self, event: HttpEvent) -> CommandGenerator[None]:
        if type(event) is compat.ResponseTrailers:
            self._unsent_trailers = event.trailers
            return _emit_nothing()
        if type(event) is compat.ResponseHeaders and _is_interim(event.response):
            return self._send_interim_response(event)
        commands = compat.Http1Server.send(self, event)
        if self._unsent_trailers is not None:
            commands = self._add_trailers(commands)
        return commands if self._half_close is None else self._send_after_eof(commands, self._half_close)

    def wait(self, event: Event) -> CommandGenerator[None]:
        """The state between the end of a request and the end of its response."""
        if type(event) is not compat.ConnectionClosed or self.conn.state is not ConnectionState.CAN_WRITE:
            yield from super().wait(event)
        elif self._half_close is None:
            handler = compat.find_client_handler(self.context.client)
            self._half_close = HalfCloseDetector(handler.get_transport() if handler else None)
            self._handle_event = self._handle_event_after_eof  # type: ignore[method-assign]
            yield from self._poll_client(self._half_close)

    def _send_interim_response(self, event: compat.ResponseHeaders) -> CommandGenerator[None]:
        is_awaited = event.stream_id == self.stream_id and self.response is None  # a fault may have responded
        if is_awaited and self.request is not None and self.request.is_http11:
            commands = compat.Http1Server.send(self, event)
            yield from commands if self._half_close is None else self._send_after_eof(commands, self._half_close)
            self.response = None

    def _handle_event_after_eof(self, event: Event) -> CommandGenerator[None]:
        if type(event) is not compat.Wakeup:
            yield from super()._handle_event(event)
        elif self._half_close is not None and self.state == self.wait and self.conn.state is ConnectionState.CAN_WRITE:
            yield from self._poll_client(self._half_close)

    def _poll_client(self, detector: HalfCloseDetector) -> CommandGenerator[None]:
        position = self._get_response_position()
        if probe := detector.take_probe(position):
            yield compat.SendData(self.conn, probe)
        if detector.is_disconnected(position):
            yield from super().wait(compat.ConnectionClosed(self.conn))
        else:
            yield compat.RequestWakeup(detector.take_poll_delay())

    def _get_response_position(self) -> ResponsePosition:
        if self.response is None:
            return "status-line"
        headers = self.response.headers
        if "chunked" in headers.get("transfer-encoding", "").lower():
            return "chunk-size"
        return "event-stream" if parse_media_type(headers.get("content-type", "")) == SSE else "content"

    def _send_after_eof(self, commands: Iterator[Command], detector: HalfCloseDetector) -> CommandGenerator[None]:
        for command in commands:
            if type(command) is compat.SendData:
                command.data = detector.remove_sent_prefix(command.data)
            yield command
        if self.state == self.passthrough:
            yield from self.passthrough(compat.ConnectionClosed(self.conn))
        elif self.state != self.wait and self.conn.state is ConnectionState.CAN_WRITE:  # no complete request is left
            yield compat.CloseConnection(self.conn)


class Http1Client(_Http1Connection, compat.Http1Client):
    """A connection to a server."""

    _trailers_event = compat.ResponseTrailers

    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self._proxy = get_plain_http_proxy(context.server)

    def send(self, event: HttpEvent) -> CommandGenerator[None]:
        if type(event) is compat.RequestTrailers:
            self._unsent_trailers = event.trailers
            return _emit_nothing()
        commands = compat.Http1Client.send(self, event)
        if self._proxy is not None and type(event) is compat.RequestHeaders:
            return _convert_request_head(commands, event.request, self._proxy)
        return commands if self._unsent_trailers is None else self._add_trailers(commands)

    def read_headers(self, event: Any) -> CommandGenerator[None]:
        while self.stream_id is not None and _INTERIM_STATUS_LINE.match(bytes(self.buf)):
            if not (lines := self.buf.maybe_extract_lines()):
                break
            with suppress(ValueError):  # the final response is still usable
                response = compat.read_response_head(list(map(bytes, lines)))
                yield from _forward_interim_response(self, self.stream_id, response)
        if self._proxy is not None and self.stream_id is not None and parse_status(bytes(self.buf)) == 407:
            message = self._proxy.describe_rejection(407)  # the server must not be judged on this response
            yield compat.CloseConnection(self.conn)
            yield compat.ReceiveHttp(
                compat.ResponseProtocolError(self.stream_id, message, compat.ErrorCode.CONNECT_FAILED)
            )
        else:
            yield from compat.Http1Client.read_headers(self, event)


class Http2Client(compat.Http2Client):
    def handle_h2_event(self, event: h2.events.Event) -> CommandGenerator[bool]:
        if type(event) is h2.events.InformationalResponseReceived:
            with suppress(ValueError):
                status, headers = compat.parse_h2_response_headers(event.headers)
                response = http.Response.make(status)
                response.headers, response.http_version = headers, "HTTP/2.0"
                yield from _forward_interim_response(self, self.their_stream_id[event.stream_id], response)
            return False
        return (yield from super().handle_h2_event(event))


def _forward_interim_response(layer: compat.Layer, stream_id: int, response: http.Response) -> CommandGenerator[None]:
    """It bypasses the flow, which can hold only one response. mitmproxy's HTTP/3 cannot send a second head."""
    client = layer.context.client
    if client.transport_protocol == "tcp":
        yield compat.SendHttp(compat.ResponseHeaders(stream_id, response), client)


def _convert_request_head(
    commands: Iterator[Command], request: http.Request, proxy: ForwardProxy
) -> CommandGenerator[None]:
    request.authority = "" if request.is_http11 or request.is_http10 else request.authority  # the origin form
    for command in commands:
        if type(command) is compat.SendData:
            authority = format_authority("http", request.host, request.port)
            command.data = proxy.convert_request_head(command.data, authority)
        yield command


def _is_interim(response: http.Response) -> bool:
    return response.status_code < 200 and response.status_code != 101


def _emit_nothing() -> CommandGenerator[None]:
    yield from ()
