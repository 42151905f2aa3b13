"""Every name of mitmproxy that is not in its documented addon API. `check_mitmproxy` verifies them at start-up."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from mitmproxy import connection, ctx, http, options
from mitmproxy.flow import Flow
from OpenSSL import SSL

from mcp_audit.errors import UserError
from mcp_audit.util.byte_buffer import ByteBuffer

TESTED_VERSION = "12.3"


def _create_version_error(problem: str) -> UserError:
    return UserError(
        f"mitmproxy {version('mitmproxy')} cannot be used: {problem}. Install it with: "
        f'pip install "mitmproxy=={TESTED_VERSION}.*"'
    )


try:
    from h11._readers import ChunkedReader
    from mitmproxy.addonmanager import AddonManager, traverse
    from mitmproxy.addons import core, disable_h2c, next_layer, proxyserver, save, savehar, termlog, tlsconfig
    from mitmproxy.addons.tlsconfig import _DEFAULT_CIPHERS as DEFAULT_CIPHERS
    from mitmproxy.hooks import UpdateHook, all_hooks
    from mitmproxy.master import Master
    from mitmproxy.net.http.http1 import read_response_head
    from mitmproxy.net.tls import starts_like_tls_record
    from mitmproxy.optmanager import OptManager, unset
    from mitmproxy.proxy.commands import CloseConnection, Command, Log, RequestWakeup, SendData
    from mitmproxy.proxy.context import Context
    from mitmproxy.proxy.events import ConnectionClosed, DataReceived, Event, Start, Wakeup
    from mitmproxy.proxy.layer import CommandGenerator, Layer, NextLayer
    from mitmproxy.proxy.layers import http as http_layers
    from mitmproxy.proxy.layers.http import (
        DropStream,
        ErrorCode,
        HttpEvent,
        HttpLayer,
        HTTPMode,
        HttpStream,
        ReceiveHttp,
        RequestData,
        RequestHeaders,
        RequestProtocolError,
        RequestTrailers,
        ResponseData,
        ResponseEndOfMessage,
        ResponseHeaders,
        ResponseProtocolError,
        ResponseTrailers,
        SendHttp,
    )
    from mitmproxy.proxy.layers.http._http1 import Http1Client, Http1Connection, Http1Server
    from mitmproxy.proxy.layers.http._http2 import Http2Client, Http2Connection, parse_h2_response_headers
    from mitmproxy.proxy.layers.http._http_h2 import BufferedH2Connection
    from mitmproxy.proxy.layers.http._upstream_proxy import HttpUpstreamProxy
    from mitmproxy.proxy.layers.tls import ClientTLSLayer, ServerTLSLayer
    from mitmproxy.proxy.mode_servers import ServerInstance
    from mitmproxy.proxy.mode_specs import ProxyMode, RegularMode, ReverseMode, UpstreamMode
    from mitmproxy.proxy.server import ConnectionHandler, TimeoutWatchdog
    from mitmproxy.tools.dump import DumpMaster
    from mitmproxy.utils.asyncio_utils import create_task
except ImportError as error:
    raise _create_version_error(str(error)) from error

__all__ = [
    "DEFAULT_CIPHERS",
    "ChunkedReader",
    "CloseConnection",
    "Command",
    "CommandGenerator",
    "ConnectionClosed",
    "DataReceived",
    "DropStream",
    "ErrorCode",
    "Event",
    "Http1Client",
    "Http1Connection",
    "Http1Server",
    "Http2Client",
    "HttpEvent",
    "HttpUpstreamProxy",
    "Layer",
    "Log",
    "NextLayer",
    "ProxyMode",
    "ReceiveHttp",
    "RegularMode",
    "RequestData",
    "RequestHeaders",
    "RequestProtocolError",
    "RequestTrailers",
    "RequestWakeup",
    "ResponseData",
    "ResponseEndOfMessage",
    "ResponseHeaders",
    "ResponseProtocolError",
    "ResponseTrailers",
    "ReverseMode",
    "SendData",
    "SendHttp",
    "Start",
    "UpstreamMode",
    "Wakeup",
    "parse_h2_response_headers",
    "read_response_head",
    "starts_like_tls_record",
]

_REQUIRED_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    AddonManager: ("chain", "lookup"),
    BufferedH2Connection: ("stream_buffers",),
    ClientTLSLayer: ("child_layer", "tls"),
    ConnectionHandler: ("close_connection", "layer", "max_conns", "server_event", "timeout_watchdog", "transports"),
    Context: ("client", "layers", "server"),
    ErrorCode: ("CANCEL", "CONNECT_FAILED", "KILL", "RESPONSE_VALIDATION_FAILED"),
    Http1Connection: (
        *("body_reader", "buf", "conn", "passthrough", "read_body", "read_headers"),
        *("request", "response", "send", "state", "stream_id", "wait"),
    ),
    Http2Client: ("handle_h2_event", "their_stream_id"),
    Http2Connection: ("h2_conn",),
    HttpLayer: ("command_sources", "connections", "streams", "waiting_for_establishment"),
    HttpStream: (
        *("check_body_size", "child_layer", "flow", "handle_event"),
        *("request_body_buf", "start_request_stream", "stream_id"),
    ),
    HttpUpstreamProxy: (
        "buf",
        "conn",
        "receive_handshake_data",
        "send_connect",
        "start_handshake",
        "tunnel_connection",
    ),
    Layer: ("_handle_event", "context"),
    NextLayer: ("data_client", "layer"),
    OptManager: ("_options", "deferred"),
    proxyserver.Proxyserver: ("connections", "listen_addrs", "servers", "setup_servers"),
    save.Save: ("response",),
    savehar.SaveHar: ("flow_entry", "response"),
    ServerInstance: ("handle_stream",),
    termlog.TermLog: ("logger",),
    TimeoutWatchdog: ("disarm", "register_activity"),
}
_LIFECYCLE_HOOKS = frozenset({"add_log", "configure", "done", "load", "running"})
_MAX_UPSTREAM_CONNECTIONS = 1000  # for one client connection


def check_mitmproxy() -> None:
    """Raise UserError unless the installed mitmproxy is the tested minor version and has every name that we use."""
    if not f"{version('mitmproxy')}.".startswith(f"{TESTED_VERSION}."):
        raise _create_version_error(f"mcp-audit uses internals of version {TESTED_VERSION}")
    for cls, names in _REQUIRED_ATTRIBUTES.items():
        for name in names:
            if not any(_declares_attribute(base, name) for base in cls.__mro__):
                raise _create_version_error(f"{cls.__name__}.{name} does not exist")
    for cls in (Http1Client, Http1Server, Http2Client):
        if not issubclass(getattr(http_layers, cls.__name__, object), cls):
            raise _create_version_error(f"{http_layers.__name__}.{cls.__name__} does not exist")


def _declares_attribute(cls: type, name: str) -> bool:
    constructor_code = getattr(vars(cls).get("__init__"), "__code__", None)
    assigned_names = constructor_code.co_names if constructor_code else ()
    return name in vars(cls) or name in assigned_names or name in getattr(cls, "__annotations__", ())


# The master and its built-in addons.


def _get_addon(name: str) -> Any:
    return ctx.master.addons.get(name)


def create_master(addon: object) -> Master:
    """Return a master with `addon` and the built-in addons that a reverse proxy needs."""
    master = Master(options.Options())
    built_in_addons = core.Core(), disable_h2c.DisableH2C(), proxyserver.Proxyserver()
    master.addons.add(*built_in_addons, addon, next_layer.NextLayer(), tlsconfig.TlsConfig())
    return master


async def start_servers(master: Master) -> bool:
    await master.running()
    return bool(await _get_addon("proxyserver").setup_servers())


async def stop_servers(master: Master) -> None:
    for server in list(_get_addon("proxyserver").servers):
        await server.stop()
    await master.done()


def list_listen_addresses() -> list[tuple[Any, ...]]:
    return list(_get_addon("proxyserver").listen_addrs())


def get_onboarding_host() -> str | None:
    """Return the host of mitmproxy's certificate page, if it serves one."""
    return ctx.options.onboarding_host if "onboarding" in ctx.options and ctx.options.onboarding else None


def has_third_party_hooks() -> bool:
    """Return whether an addon that is neither built in nor ours has a hook for traffic."""
    return any(
        hasattr(addon, name)
        for addon in traverse(ctx.master.addons.chain)
        if not type(addon).__module__.startswith(("mitmproxy.", "mcp_audit."))
        for name in all_hooks.keys() - _LIFECYCLE_HOOKS
    )


def get_listen_port() -> int:
    """Return the port of the first listener, or 0 if there is none."""
    addresses = list_listen_addresses()
    return addresses[0][1] if addresses else 0


def is_mitmdump() -> bool:
    return isinstance(ctx.master, DumpMaster)


def is_exiting() -> bool:
    return ctx.master.should_exit.is_set()


def list_unknown_options() -> list[str]:
    """Return the names given with --set that no addon has declared."""
    return list(ctx.options.deferred)


def is_option_set(name: str) -> bool:
    """Return whether the option was given, even with its default value."""
    return ctx.options._options[name].value is not unset


def register_child_addons(addons: Sequence[object]) -> None:
    """Make addons that were appended to a loaded addon's `addons` removable with it."""
    ctx.master.addons.lookup.update({type(addon).__name__.lower(): addon for addon in addons})


def redraw_flows(flows: list[Flow]) -> None:
    ctx.master.addons.trigger(UpdateHook(flows))


def get_terminal_log_handler() -> logging.Handler | None:
    return getattr(_get_addon("termlog"), "logger", None)


def intercept_flow_saving(
    is_deferred: Callable[[Flow], bool], extend_har_entry: Callable[[http.HTTPFlow, dict[str, Any]], dict[str, Any]]
) -> Callable[[Flow], None]:
    """Keep -w and hardump from saving deferred flows. Return the function that saves such a flow."""
    savers, har_saver = [_get_addon("save"), _get_addon("savehar")], _get_addon("savehar")
    save_functions, create_entry = [saver.response for saver in savers], har_saver.flow_entry
    for saver, save_function in zip(savers, save_functions, strict=True):  # their `error` hooks call `response` too
        saver.response = lambda flow, save_function=save_function: None if is_deferred(flow) else save_function(flow)
    har_saver.flow_entry = lambda flow, *arguments: extend_har_entry(flow, create_entry(flow, *arguments))

    def save_flow(flow: Flow) -> None:
        for save_function in save_functions:
            save_function(flow)

    return save_flow


# Connections.

_tunnels: WeakKeyDictionary[connection.Server, connection.Server] = WeakKeyDictionary()


def register_tunnel(server: connection.Server, proxy: connection.Server) -> None:
    """`server` has no socket of its own: it uses that of the connection `proxy`."""
    _tunnels[server] = proxy


class ClientHandler:
    """mitmproxy's handler of one client connection."""

    def __init__(self, handler: ConnectionHandler) -> None:
        self._handler = handler
        self.register_activity = handler.timeout_watchdog.register_activity

    def get_transport(self, server: connection.Server | None = None) -> asyncio.Transport | None:
        """Return the transport to `server`, or to the client."""
        if server is not None and server.via is not None:
            server = _tunnels.get(server, server)
        io = self._handler.transports.get(server or self._handler.client)
        return getattr(io.writer, "transport", None) if io else None

    def raise_connection_limit(self) -> None:
        """An HTTP/2 client needs one HTTP/1.1 upstream connection per stream, and by default the sixth would hang."""
        self._handler.max_conns = defaultdict(lambda: asyncio.Semaphore(_MAX_UPSTREAM_CONNECTIONS))

    def stop_reading(self) -> None:
        """mitmproxy then delivers what it has read, reports the client as closed, and waits for `close_connection`."""
        reader: Any = self._handler.transports[self._handler.client].reader
        reader.feed_eof()

    def close_connection(self) -> None:
        if self._handler.client in self._handler.transports:
            self._handler.close_connection(self._handler.client)

    def serve_as_new_connection(self, data: bytes) -> None:
        """Undo `stop_reading`: a new handler reads `data`, then the socket. This handler ends with the new one."""
        transport, server = self.get_transport(), _get_addon("proxyserver").servers[self._handler.client.proxy_mode]
        assert transport is not None

        async def serve_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                with self._handler.timeout_watchdog.disarm():
                    await server.handle_stream(reader, writer)
            finally:
                self.close_connection()

        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader(), serve_stream)
        transport.set_protocol(protocol)
        transport.pause_reading()  # so that resuming reports an EOF again
        transport.resume_reading()
        protocol.connection_made(transport)
        protocol.data_received(data)

    def send_event(self, event: Event) -> None:
        create_task(self._handler.server_event(event), name="mcp-audit wake-up", keep_ref=True)


def find_client_handler(client: connection.Client) -> ClientHandler | None:
    handler = _get_addon("proxyserver").connections.get(client.id)
    return ClientHandler(handler) if handler else None


def list_client_handlers() -> list[ClientHandler]:
    return [ClientHandler(handler) for handler in _get_addon("proxyserver").connections.values()]


# Layers.


def create_reverse_tls_layer(context: Context) -> Layer:
    """Return mitmproxy's TLS layers for a reverse proxy, but with a `next_layer` hook after the handshake."""
    assert isinstance(context.client.proxy_mode, ReverseMode)
    if context.client.proxy_mode.scheme != "https":
        return ClientTLSLayer(context)
    server_layer = ServerTLSLayer(context)
    server_layer.child_layer = ClientTLSLayer(context)
    return server_layer


def create_http_layer(context: Context) -> Layer:
    return HttpLayer(context, HTTPMode.transparent)


def find_client_tls(context: Context) -> SSL.Connection | None:
    return next((layer.tls for layer in context.layers if isinstance(layer, ClientTLSLayer)), None)


def has_outer_tls(context: Context) -> bool:
    """Return whether client TLS wraps more than the next layer, as when a client sends CONNECT over TLS."""
    return any(isinstance(layer, ClientTLSLayer) for layer in context.layers[:-1])


# HTTP streams.


def replace_http_layers(*subclasses: type[Layer]) -> None:
    """Make new connections use each of `subclasses` in place of mitmproxy's class of the same name."""
    for subclass in subclasses:
        setattr(http_layers, subclass.__name__, subclass)


def replace_tunnel_layer(subclass: type[HttpUpstreamProxy]) -> None:
    setattr(http_layers._upstream_proxy, HttpUpstreamProxy.__name__, subclass)


class FlowStream(NamedTuple):
    """The parts of mitmproxy that carry one live flow."""

    handler: ClientHandler
    layer: HttpLayer
    stream: HttpStream

    @property
    def stream_id(self) -> int:
        return self.stream.stream_id

    def get_h2_buffers(self) -> dict[int, Any] | None:
        """Return the unsent chunks of each stream if the client speaks HTTP/2."""
        h2_connection = getattr(self.layer.connections.get(self.stream.flow.client_conn), "h2_conn", None)
        return h2_connection.stream_buffers if h2_connection else None

    def replace_event_handler(self, handler: Callable[[Event], Iterator[Command]]) -> Callable[..., Iterator[Command]]:
        """Return the original handler."""
        original = self.stream.handle_event
        self.stream.handle_event = handler  # type: ignore[method-assign, assignment]
        return original

    def route_wakeup(self, wakeup: RequestWakeup) -> None:
        """Make the layers above this stream pass the event for `wakeup` down to it."""
        for outer, inner in pairwise(self.stream.context.layers):
            if isinstance(outer, HttpLayer):
                outer.command_sources[wakeup] = inner

    def evict_failed_connections(self) -> None:
        """Otherwise every later request of an HTTP/2 client gets the error of one failed connection attempt."""
        layer = self.layer
        if len(layer.connections) > 1:
            for server in [c for c in layer.connections if c.error and c not in layer.waiting_for_establishment]:
                if isinstance(server, connection.Server) and not server.connected:
                    del layer.connections[server]

    def limit_request_buffer(self, may_buffer: Callable[[int], bool]) -> None:
        """Stream the request body to the server once `may_buffer` returns False for its size so far."""
        stream, check_own_limits = self.stream, self.stream.check_body_size
        stream.request_body_buf = ByteBuffer()  # type: ignore[assignment]

        def check_body_size(request: bool) -> CommandGenerator[bool]:
            buffer = stream.request_body_buf
            if not request or may_buffer(len(buffer)):
                return (yield from check_own_limits(request))
            buffered, stream.flow.request.stream = RequestData(stream.stream_id, bytes(buffer)), True
            buffer.clear()
            yield from stream.start_request_stream()
            yield from stream.handle_event(buffered)
            return False

        stream.check_body_size = check_body_size  # type: ignore[method-assign]


def find_flow_stream(flow: http.HTTPFlow) -> FlowStream | None:
    handler = _get_addon("proxyserver").connections.get(flow.client_conn.id) if flow.live else None
    found = _find_stream(handler.layer.context.layers, flow) if handler else None
    return FlowStream(ClientHandler(handler), *found) if handler and found else None


def _find_stream(layers: Sequence[Layer], flow: http.HTTPFlow) -> tuple[HttpLayer, HttpStream] | None:
    for layer in layers:
        if isinstance(layer, HttpLayer):
            for stream in reversed(layer.streams.values()):
                if getattr(stream, "flow", None) is flow:
                    return layer, stream
                if stream.child_layer is not None:  # a CONNECT tunnel
                    tunnel_layers = stream.context.layers
                    if found := _find_stream(tunnel_layers[tunnel_layers.index(stream) + 1 :], flow):
                        return found
    return None
