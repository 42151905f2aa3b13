"""The flow path with HTTP/2 peers, and with the options of mitmproxy that need response bodies."""

import socket
import ssl
from contextlib import ExitStack

import h2.config
import h2.connection
import h2.events
import pytest
import trustme
from mitmproxy.io import FlowReader

from support.processes import Mitmdump, wait_until
from support.sockets import CHUNKED, SocketPair, read_exactly

HEAD = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"


@pytest.fixture(scope="module")
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, listener):
    directory = tmp_path_factory.mktemp("streaming")
    modes = [f"reverse:{scheme}://127.0.0.1:{listener.getsockname()[1]}" for scheme in ("http", "https")]
    with Mitmdump(directory, "--ssl-insecure", "-w", directory / "flows", modes=modes) as proxy:
        yield proxy


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


class Http2Peer:
    def __init__(self, connection, is_client):
        self._connection = connection
        self.state = h2.connection.H2Connection(h2.config.H2Configuration(client_side=is_client))
        self.state.initiate_connection()

    def flush(self):
        self._connection.sendall(self.state.data_to_send())

    def read_header_blocks(self):
        """Return each block of headers or trailers until the end of the stream."""
        events = []
        while not any(isinstance(event, h2.events.StreamEnded) for event in events):
            self.flush()
            data = self._connection.recv(1 << 16)
            assert data, events
            events += self.state.receive_data(data)
        return [dict(event.headers) for event in events if hasattr(event, "headers")]


@pytest.mark.parametrize("is_server_http2", [False, True])
def test_http2_client_gets_interim_response_and_trailers(proxy, listener, stack, is_server_http2):
    client_context, server_context = (
        ssl.create_default_context(cafile=proxy.ca),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    trustme.CA().issue_cert("127.0.0.1").configure_cert(server_context)
    for context in client_context, server_context:
        context.set_alpn_protocols(["h2"])
    connection = socket.create_connection(("127.0.0.1", proxy.ports[is_server_http2]), timeout=30)
    client = Http2Peer(stack.enter_context(client_context.wrap_socket(connection, server_hostname="localhost")), True)
    fields = {":method": "GET", ":scheme": "https", ":authority": "localhost", ":path": "/a"}
    client.state.send_headers(1, list(fields.items()), end_stream=True)
    client.flush()
    upstream = stack.enter_context(listener.accept()[0])
    upstream.settimeout(30)
    if is_server_http2:
        server = Http2Peer(stack.enter_context(server_context.wrap_socket(upstream, server_side=True)), False)
        server.read_header_blocks()
        server.state.send_headers(1, [(":status", "103"), ("link", "</b>")])
        server.state.send_headers(1, [(":status", "200")])
        server.state.send_headers(1, [("digest", "x")], end_stream=True)
        server.flush()
    else:
        assert upstream.recv(1 << 16).startswith(b"GET /a")
        upstream.sendall(b"HTTP/1.1 103 Early Hints\r\nLink: </b>\r\n\r\n" + CHUNKED + b"0\r\nDigest: x\r\n\r\n")
    interim, final, trailers = client.read_header_blocks()
    assert interim == {b":status": b"103", b"link": b"</b>"}
    assert (final[b":status"], trailers) == (b"200", {b"digest": b"x"})


def test_streamed_response_is_saved_with_its_body(proxy, listener, stack):
    sockets = SocketPair(proxy, listener, stack)
    sockets.assert_forwarded_to_server(sockets.build_head(b"GET /saved", b"Accept: text/csv"), accept=True)
    sockets.assert_forwarded_to_client(HEAD + b"first")
    sockets.assert_forwarded_to_client(b"last")

    def read_saved_bodies():
        with (proxy.recording.parent / "flows").open("rb") as file:
            return [flow.response.content for flow in FlowReader(file).stream() if flow.request.path == "/saved"]

    assert wait_until(read_saved_bodies) == [b"firstlast"]


def test_modify_body_gets_whole_response(tmp_path, listener, stack):
    mode = f"reverse:http://127.0.0.1:{listener.getsockname()[1]}"
    with Mitmdump(tmp_path, "--modify-body", "/~s/first/FIRST", modes=[mode]) as proxy:
        sockets = SocketPair(proxy, listener, stack)
        sockets.assert_forwarded_to_server(sockets.build_head(b"GET /a", b"Accept: text/csv"), accept=True)
        sockets.server.sendall(HEAD + b"firstlast")
        assert read_exactly(sockets.client, len(HEAD) + 9).endswith(b"FIRSTlast")
