"""Raw sockets that act as both the client and the server of a proxy."""

import socket
from contextlib import contextmanager

from support.processes import Proxy

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class SocketPair:
    def __init__(self, proxy, listener, stack):
        self.proxy, self._listener, self._stack = proxy, listener, stack
        self.client = self._register_connection(socket.create_connection(("127.0.0.1", proxy.port)))
        self.host = b"Host: 127.0.0.1:%d\r\n" % listener.getsockname()[1]

    def _register_connection(self, connection):
        connection.settimeout(30)
        return self._stack.enter_context(connection)

    def build_head(self, line=b"GET /a", *fields):
        return line + b" HTTP/1.1\r\n" + self.host + b"".join(field + b"\r\n" for field in fields) + b"\r\n"

    def accept(self):
        self.server = self._register_connection(self._listener.accept()[0])

    def assert_forwarded_to_server(self, data, accept=False):
        self.client.sendall(data)
        if accept:
            self.accept()
        assert read_exactly(self.server, len(data)) == data

    def assert_forwarded_to_client(self, data):
        self.server.sendall(data)
        assert read_exactly(self.client, len(data)) == data


def read_exactly(connection, size=1 << 40):
    """Read `size` bytes, or fewer if `connection` closes first."""
    data = bytearray()
    while len(data) < size and (chunk := connection.recv(min(1 << 20, size - len(data)))):
        data += chunk
    return bytes(data)


@contextmanager
def start_proxy_and_listener(directory, *arguments):
    (directory / "mcp-audit.toml").write_text("[limits]\nmessage_bytes = 100_000\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        with Proxy(directory, f"127.0.0.1:{listener.getsockname()[1]}/mcp", *arguments) as proxy:
            yield proxy, listener
