"""Opens a connection of the fast relay through a forward proxy."""

import asyncio
import ssl

from mcp_audit.transports.http1.framing import FramingError, HeadBuffer, parse_response_head
from mcp_audit.transports.proxy_environment import ForwardProxy


class _ConnectResponseReader(asyncio.Protocol):
    """`status` gets the status of the response to CONNECT, or None if there is no valid response."""

    def __init__(self) -> None:
        self.status: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self._head_buffer = HeadBuffer()

    def data_received(self, data: bytes) -> None:
        try:
            while data and not self.status.done():
                raw_head, data = self._head_buffer.feed(data)
                if raw_head and (status := parse_response_head(raw_head).status) >= 200:
                    self.status.set_result(status)
        except FramingError:
            self.status.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.status.done():
            self.status.set_result(None)


async def connect_to_proxy(
    proxy: ForwardProxy, proxy_tls: ssl.SSLContext | None, protocol: asyncio.Protocol
) -> asyncio.Transport:
    try:
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: protocol, proxy.host, proxy.port, ssl=proxy_tls
        )
    except OSError as error:
        raise ConnectionError(proxy.describe_failure(str(error) or type(error).__name__)) from error
    return transport


async def open_tls_tunnel(
    proxy: ForwardProxy,
    proxy_tls: ssl.SSLContext | None,
    address: tuple[str, int],
    tls: ssl.SSLContext,
    server_name: str,
    protocol: asyncio.Protocol,
) -> asyncio.Transport:
    """Send CONNECT for `address`, start TLS in the tunnel, and connect `protocol` to it. Raise OSError on failure."""
    reader = _ConnectResponseReader()
    tunnel = await connect_to_proxy(proxy, proxy_tls, reader)
    try:
        tunnel.write(proxy.format_connect_request(*address))
        if (status := await reader.status) is None or status >= 300:
            raise ConnectionError(proxy.describe_rejection(status))
        started = await asyncio.get_running_loop().start_tls(tunnel, reader, tls, server_hostname=server_name)
        if started is None or started.is_closing():
            raise ConnectionError("the connection closed after the TLS handshake")
    except BaseException:
        tunnel.abort()
        raise
    started.set_protocol(protocol)
    protocol.connection_made(started)
    return started
