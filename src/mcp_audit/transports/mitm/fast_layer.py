"""The mitmproxy layer that transfers a client connection to the fast relay."""

import asyncio
import re
from typing import Any

from mitmproxy import ctx

from mcp_audit.relay.service import RelayService
from mcp_audit.transports.http1.downstream import ClientConnection
from mcp_audit.transports.http1.forward import ForwardConnection
from mcp_audit.transports.http1.transaction import HttpTransaction
from mcp_audit.transports.http1.upstream_config import UpstreamConfig
from mcp_audit.transports.mitm import compat
from mcp_audit.transports.mitm.fast_routing import probe_http1_support, route_connection, route_request
from mcp_audit.transports.mitm.tls_transport import TlsTransport
from mcp_audit.transports.proxy_environment import ProxyEnvironment

_HTTP1_REQUEST_START = re.compile(rb"[A-Z]{3,} (?:https?:/)?/[!-~]*(?: HTTP/1\.[01]\r\n|[ -~]*\r?\Z)")


def is_mode_supported(mode: compat.ProxyMode) -> bool:
    is_reverse_http = isinstance(mode, compat.ReverseMode) and mode.scheme in ("http", "https")
    return is_reverse_http or isinstance(mode, compat.RegularMode)


async def select_layer(
    choice: compat.NextLayer, service: RelayService, rewrites_host: bool, proxies: ProxyEnvironment
) -> compat.Layer | None:
    """Return the next layer of a connection that may use the fast relay, or None to let mitmproxy select it."""
    context, data = choice.context, choice.data_client()
    client, is_outermost = context.client, len(context.layers) == 1
    if client.transport_protocol != "tcp" or not is_mode_supported(client.proxy_mode):
        return None
    is_reverse = isinstance(client.proxy_mode, compat.ReverseMode)
    if is_outermost and not is_reverse:
        config = route_request(data)
        return None if config is None else FastLayer(context, service, config, routes_each_request=True)
    if is_outermost and compat.starts_like_tls_record(data):
        return compat.create_reverse_tls_layer(context)
    if _HTTP1_REQUEST_START.match(data) and not compat.has_outer_tls(context):
        config = route_connection(client, context.server, rewrites_host, proxies)
        # With flows, mitmproxy forwards the client's ALPN offers, so this client can reach an HTTP/2-only server.
        offers_http2 = b"h2" in client.alpn_offers and ctx.options.http2
        if config is not None and (not offers_http2 or await probe_http1_support(config)):
            return FastLayer(context, service, config, routes_each_request=False)
    return compat.create_http_layer(context) if is_reverse and compat.find_client_tls(context) else None


class FastLayer(compat.Layer):
    """A read through mitmproxy's streams, tasks and layers costs more than all the rules together. So this layer
    signals EOF to mitmproxy's reader, collects what that has buffered, and installs its own protocol on the socket."""

    def __init__(
        self, context: Any, service: RelayService, config: UpstreamConfig, *, routes_each_request: bool
    ) -> None:
        super().__init__(context)
        self._service = service
        self._config = config
        self._routes_each_request = routes_each_request
        self._received: list[bytes] = []
        self._is_installed = False

    def _handle_event(self, event: compat.Event) -> compat.CommandGenerator[None]:
        if self._is_installed:
            return
        client = self.context.client
        handler = compat.find_client_handler(client)
        transport = handler.get_transport() if handler else None
        if handler is None or transport is None or transport.is_closing():
            yield compat.CloseConnection(client)
        elif isinstance(event, compat.Start):
            transport.pause_reading()
            handler.stop_reading()
        elif isinstance(event, compat.DataReceived) and event.connection is client:
            transport.pause_reading()  # the reader resumes it as its buffer empties
            self._received.append(event.data)
        elif isinstance(event, compat.ConnectionClosed) and event.connection is client:
            self._is_installed = True
            self._install_protocol(handler, transport)

    def _install_protocol(self, handler: compat.ClientHandler, transport: asyncio.Transport) -> None:
        if (tls := compat.find_client_tls(self.context)) is not None:
            transport = TlsTransport(transport, tls)
        callbacks = handler.register_activity, handler.close_connection
        arguments = transport, self._service, self._config, HttpTransaction, self.context.client.id, *callbacks
        connection = (
            ForwardConnection(*arguments, route_request=route_request, on_unrouted=handler.serve_as_new_connection)
            if self._routes_each_request
            else ClientConnection(*arguments)
        )
        transport.set_protocol(connection)
        transport.resume_reading()
        received, self._received = self._received, []
        connection.data_received(b"".join(received))
        if isinstance(transport, TlsTransport):
            transport.data_received(b"")
