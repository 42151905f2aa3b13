"""What HTTP allows passes through both the fast relay and flows, with raw sockets as the client and the server."""

import gzip
import json
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from support.ops_helpers import MetricsClient
from support.processes import Proxy, wait_until
from support.sockets import CHUNKED, OK, SocketPair, read_exactly

STREAM_HEAD = (
    CHUNKED[:-2] + b"Content-Type: text/event-stream\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n\r\n"
)
EARLY_HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
META_PREFIX = "io.modelcontextprotocol/"
PEER_INFO = {"name": "test", "version": "1"}
RESULT = {"content": [], "resultType": "complete", "_meta": {f"{META_PREFIX}serverInfo": PEER_INFO}}
RESULT_EVENT = b"data: %b\n\n" % json.dumps({"jsonrpc": "2.0", "id": 1, "result": RESULT}).encode()
RESULT_CHUNKS = b"%x\r\n%b\r\n0\r\n\r\n" % (len(RESULT_EVENT), RESULT_EVENT)


@pytest.fixture(scope="module", params=["--fast", "--no-fast"])
def endpoints(request, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        url = f"127.0.0.1:{listener.getsockname()[1]}/mcp"
        with Proxy(tmp_path_factory.mktemp("unchanged"), url, request.param, "--drain", 30, "--metrics", 0) as proxy:
            yield proxy, listener


@pytest.fixture
def sockets(endpoints):
    with ExitStack() as stack:
        yield SocketPair(*endpoints, stack)


def read_head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        byte = connection.recv(1)
        assert byte, head
        head += byte
    return head


def build_call(sockets, text="", is_compressed=False):
    """Return the head and the body of a tool call in revision 2026-07-28."""
    meta = {"protocolVersion": "2026-07-28", "clientInfo": PEER_INFO, "clientCapabilities": {}}
    params = {"name": "work", "arguments": {"text": text}, "_meta": {META_PREFIX + key: meta[key] for key in meta}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()
    fields = [b"MCP-Protocol-Version: 2026-07-28", b"Mcp-Method: tools/call", b"Mcp-Name: work"]
    fields += b"Accept: application/json, text/event-stream", b"Content-Type: application/json"
    if is_compressed:
        body = gzip.compress(body)
        fields.append(b"Content-Encoding: gzip")
    return sockets.build_head(b"POST /mcp", *fields, b"Content-Length: %d" % len(body)), body


def start_call(sockets, has_response_head):
    head, body = build_call(sockets)
    sockets.assert_forwarded_to_server(head + body, accept=True)
    if has_response_head:
        sockets.assert_forwarded_to_client(STREAM_HEAD)


@pytest.fixture
def count_calls(endpoints):
    """Return a function that gives the numbers of answered and of pending calls since the start of the test."""
    metrics = MetricsClient(endpoints[0])

    def get_totals():
        return metrics.get_value("call_duration_seconds_count", outcome="result"), metrics.get_value("waiting_calls")

    before = get_totals()
    return lambda: [total - start for total, start in zip(get_totals(), before, strict=True)]


def test_trailers_are_forwarded_in_both_directions(sockets):
    request = sockets.build_head(b"POST /a", b"Transfer-Encoding: chunked") + b"1\r\na\r\n0\r\nDigest: x\r\n\r\n"
    sockets.assert_forwarded_to_server(request, accept=True)
    sockets.assert_forwarded_to_client(CHUNKED + b"1\r\nb\r\n0\r\nServer-Timing: db\r\nDigest: y\r\n\r\n")
    sockets.assert_forwarded_to_server(sockets.build_head())
    sockets.assert_forwarded_to_client(CHUNKED + b"0\r\n\r\n")


def test_interim_responses_precede_final_response(sockets):
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.assert_forwarded_to_client(b"HTTP/1.1 102 Processing\r\n\r\n")
    sockets.assert_forwarded_to_client(EARLY_HINTS * 2 + OK)


def test_server_close_after_interim_response_gives_502(sockets):
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.assert_forwarded_to_client(EARLY_HINTS)
    sockets.server.close()
    assert read_head(sockets.client).startswith(b"HTTP/1.1 502")


def test_response_that_is_not_mcp_is_streamed(sockets):
    sockets.assert_forwarded_to_server(sockets.build_head(b"GET /a", b"Accept: text/csv"), accept=True)
    sockets.assert_forwarded_to_client(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nfirst")
    sockets.assert_forwarded_to_client(b"last")


@pytest.mark.parametrize(
    ("fields", "location", "expected"),
    [
        ([b"Host: localhost:9"], "http://{server}/b", "http://localhost:9/b"),
        ([b"Host: localhost:9", b"X-Forwarded-Proto: https"], "https://{server}/b", "https://localhost:9/b"),
        ([b"Host: localhost:9", b"X-Forwarded-Proto: https, http"], "http://{server}/b", "https://localhost:9/b"),
        ([b"Host: localhost", b'Forwarded: for=a;Proto=https;host="b.test:8"'], "//{server}/b", "https://b.test:8/b"),
        ([b"Host: localhost:9", b"X-Forwarded-Proto: ftp"], "http://{server}/b", "http://localhost:9/b"),
        ([b"Host: {server}"], "https://{server}/b", "https://{server}/b"),
    ],
)
def test_redirect_names_origin_of_client(sockets, fields, location, expected):
    server = sockets.host.split()[1]
    sockets.client.sendall(b"\r\n".join([b"GET /a HTTP/1.1", *fields, b"", b""]).replace(b"{server}", server))
    sockets.accept()
    read_head(sockets.server)
    response = b"HTTP/1.1 307 Moved\r\nLocation: %b\r\nContent-Length: 0\r\n\r\n"
    sockets.server.sendall((response % location.encode()).replace(b"{server}", server))
    assert read_head(sockets.client) == (response % expected.encode()).replace(b"{server}", server)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ([b"Proxy-Authorization: Basic eDp5", b"Proxy-Connection: close", b"TE: trailers", b"X-A: 1"], [b"X-A: 1"]),
        ([b"Connection: keep-alive, X-A", b"Keep-Alive: timeout=5", b"x-a: 1"], [b"Connection: keep-alive"]),
        ([b"Connection: X-A", b"Connection: X-B", b"X-A: 1", b"X-B: 1", b"Upgrade: other"], []),
        ([b"Connection: Host, Content-Length", b"Content-Length: 0"], [b"Content-Length: 0"]),
    ],
)
def test_hop_by_hop_headers_are_removed(sockets, fields, expected):
    sockets.client.sendall(sockets.build_head(b"GET /a", *fields))
    sockets.accept()
    assert read_head(sockets.server) == sockets.build_head(b"GET /a", *expected)
    sockets.assert_forwarded_to_client(OK)


def test_websocket_upgrade_is_relayed(sockets):
    fields = b"Connection: keep-alive, Upgrade", b"Upgrade: websocket"
    request = sockets.build_head(b"GET /a", *fields, b"Sec-WebSocket-Version: 13")
    sockets.assert_forwarded_to_server(request, accept=True)
    sockets.assert_forwarded_to_client(b"\r\n".join([b"HTTP/1.1 101 Switching Protocols", *fields, b"", b""]))
    sockets.assert_forwarded_to_client(b"\x81\x02hi")


@pytest.mark.parametrize("has_response_head", [False, True])
def test_half_closed_client_gets_audited_response(sockets, count_calls, has_response_head):
    start_call(sockets, has_response_head)
    sockets.client.shutdown(socket.SHUT_WR)
    time.sleep(0.1)
    assert count_calls() == [0, 1]
    sockets.server.sendall(STREAM_HEAD * (not has_response_head) + RESULT_CHUNKS)
    if has_response_head:
        assert read_exactly(sockets.client).lstrip(b"0") == RESULT_CHUNKS
    else:
        with HTTPResponse(sockets.client) as response:
            response.begin()
            assert response.read() == RESULT_EVENT
        assert read_exactly(sockets.client) == b""
    wait_until(lambda: count_calls() == [1, 0], timeout=5)


@pytest.mark.parametrize("has_response_head", [False, True])
@pytest.mark.parametrize("is_half_closed_first", [False, True])
def test_disconnect_cancels_call(sockets, count_calls, has_response_head, is_half_closed_first):
    start_call(sockets, has_response_head)
    if is_half_closed_first:
        sockets.client.shutdown(socket.SHUT_WR)
        assert sockets.client.recv(1)
        sockets.client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sockets.client.close()
    with pytest.raises((ConnectionResetError, AssertionError)):
        read_head(sockets.server)
    wait_until(lambda: count_calls() == [0, 0], timeout=5)
    assert {call["fate"] for call in sockets.proxy.send_command("report")["calls"]} <= {"cancelled"}


@pytest.mark.parametrize("is_compressed", [False, True])
def test_large_request_is_forwarded_and_audited(sockets, count_calls, is_compressed):
    head, body = build_call(sockets, "text " * 700_000, is_compressed)
    with ThreadPoolExecutor() as executor:
        executor.submit(sockets.client.sendall, head + body)
        sockets.accept()
        assert read_exactly(sockets.server, len(head + body)) == head + body
    assert count_calls() == [0, 1]
    sockets.assert_forwarded_to_client(STREAM_HEAD + RESULT_CHUNKS)
    wait_until(lambda: count_calls() == [1, 0], timeout=5)


def test_sigterm_drains_upload_and_stream_that_are_not_mcp(sockets):
    """It stops the shared proxy, so it must be the last test."""
    request = sockets.build_head(b"POST /chat", b"Accept: text/event-stream", b"Content-Length: 2") + b"ab"
    sockets.client.sendall(request[:-1])
    sockets.proxy.send_command("report")
    sockets.proxy.process.send_signal(signal.SIGTERM)
    time.sleep(0.4)
    sockets.client.sendall(request[-1:])
    sockets.accept()
    assert read_exactly(sockets.server, len(request)) == request
    sockets.assert_forwarded_to_client(STREAM_HEAD)
    time.sleep(0.4)
    sockets.assert_forwarded_to_client(b"1\r\n\n\r\n0\r\n\r\n")
    assert sockets.proxy.wait() == 0
