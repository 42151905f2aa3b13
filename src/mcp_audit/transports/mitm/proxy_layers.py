"""Sends the flows of a reverse proxy through a forward proxy."""

import re
from typing import Self

from mitmproxy import connection, http

from mcp_audit.transports.mitm import compat
from mcp_audit.transports.mitm.compat import CommandGenerator
from mcp_audit.transports.proxy_environment import ForwardProxy, ProxyEnvironment

_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")


class ProxyVia(tuple[str, tuple[str, int]]):
    """A value for mitmproxy's `Server.via` that also holds the credentials, so that no flow has them in a header."""

    proxy: ForwardProxy

    def __new__(cls, proxy: ForwardProxy) -> Self:
        via = super().__new__(cls, (proxy.scheme, (proxy.host, proxy.port)))
        via.proxy = proxy
        return via


def route_flow(flow: http.HTTPFlow, environment: ProxyEnvironment) -> None:
    """Select the proxy for the request's server. Flows of one client share `server_conn`, so it is replaced."""
    request = flow.request
    proxy = environment.find_proxy(request.scheme, request.host, request.port)
    if proxy is not None or flow.server_conn.via is not None:
        flow.server_conn = connection.Server(address=(request.host, request.port))
        flow.server_conn.via = ProxyVia(proxy) if proxy else None  # type: ignore[assignment]


def get_plain_http_proxy(server: connection.Connection) -> ForwardProxy | None:
    """Return the proxy that receives the requests for `server` in absolute form, without a tunnel."""
    via = getattr(server, "via", None)
    return via.proxy if isinstance(via, ProxyVia) and not server.tls else None


def parse_status(data: bytes) -> int | None:
    return int(match[1]) if (match := _STATUS_LINE.match(data)) else None


class HttpUpstreamProxy(compat.HttpUpstreamProxy):
    """mitmproxy would send CONNECT for plain HTTP too, which most proxies allow only for port 443."""

    def start_handshake(self) -> CommandGenerator[None]:
        compat.register_tunnel(self.conn, self.tunnel_connection)
        if isinstance(via := self.conn.via, ProxyVia):
            self.send_connect = self.conn.tls
            if self.send_connect:
                assert self.conn.address is not None
                yield compat.SendData(self.tunnel_connection, via.proxy.format_connect_request(*self.conn.address))
                return
        yield from super().start_handshake()

    def receive_handshake_data(self, data: bytes) -> CommandGenerator[tuple[bool, str | None]]:
        status = parse_status(bytes(self.buf) + data) if self.send_connect else None
        is_done, error = yield from super().receive_handshake_data(data)
        if error and isinstance(via := self.conn.via, ProxyVia):  # mitmproxy's message quotes the proxy's response
            error = via.proxy.describe_rejection(status)
        return is_done, error
