"""HTTP+SSE and responses that the test origin never sends, on both paths with raw sockets."""

import json
import secrets
import socket
import sys
import time
import zlib
from contextlib import ExitStack
from http.client import HTTPResponse, IncompleteRead

import pytest

from support.processes import wait_until
from support.sockets import SocketPair, read_exactly, start_proxy_and_listener

STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nCache-Control: no-cache\r\n"
ACCEPTED = b"HTTP/1.1 202 Accepted\r\nContent-Length: 8\r\n\r\nAccepted"
INITIALIZE_FIELDS = {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}}
PEER_INFO = {"name": "test", "version": "1"}


def event(**message):
    return b"data: %b\n\n" % json.dumps({"jsonrpc": "2.0", **message}).encode()


def progress(step):
    return event(method="notifications/progress", params={"progressToken": 1, "progress": step})


def result(id):
    return event(id=id, result={"content": []})


def call(id):
    return {"id": id, "method": "tools/call", "params": {"name": "work", "_meta": {"progressToken": id}}}


class ChunkedSocketPair(SocketPair):
    """Runs one exchange at a time, with a chunked response."""

    is_connected = False

    def send_request(self, line, *fields, message=None):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode() if message else b""
        fields += (b"Content-Type: application/json", b"Content-Length: %d" % len(body)) * bool(body)
        proxy_host = b"Host: 127.0.0.1:%d\r\n" % self.proxy.port
        self.client.sendall(self.build_head(line, *fields).replace(self.host, proxy_host) + body)
        if not self.is_connected:
            self.accept()
        self.is_connected, received = True, b""
        while not received.endswith(b"\r\n\r\n" + body):
            received += self.server.recv(1 << 16)

    def send_head(self, head=STREAM):
        self.server.sendall(head + b"Transfer-Encoding: chunked\r\n\r\n")

    def send(self, *chunks):
        for chunk in chunks:
            self.server.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    def read_response(self):
        response = HTTPResponse(self.client)
        response.begin()
        return self._stack.enter_context(response)


class LegacySession:
    """An HTTP+SSE session, once it is initialized."""

    def __init__(self, open_sockets):
        self.stream, self._posts = open_sockets(), open_sockets()
        self._path = b"/messages?sessionId=" + secrets.token_hex(16).encode()
        self.stream.send_request(b"GET /sse", b"Accept: text/event-stream")
        self.stream.send_head()
        self.stream.send(endpoint := b"event: endpoint\ndata: %b\n\n" % self._path)
        self.response = self.stream.read_response()
        assert self.response.read(len(endpoint)) == endpoint
        self.post({"id": 0, "method": "initialize", "params": INITIALIZE_FIELDS | {"clientInfo": PEER_INFO}})
        self.assert_forwarded(event(id=0, result=INITIALIZE_FIELDS | {"serverInfo": PEER_INFO}))
        self.post({"method": "notifications/initialized"})

    def post(self, message):
        self._posts.send_request(b"POST " + self._path, message=message)
        self._posts.server.sendall(ACCEPTED)
        assert self._posts.read_response().read() == b"Accepted"

    def assert_forwarded(self, data):
        self.stream.send(data)
        assert self.response.read(len(data)) == data


def read_until_cut(response):
    with pytest.raises(IncompleteRead) as cut:
        response.read()
    return cut.value.partial


@pytest.fixture(scope="module", params=["--fast", "--no-fast"])
def endpoints(request, tmp_path_factory):
    with start_proxy_and_listener(tmp_path_factory.mktemp("odd"), request.param) as both:
        yield both


@pytest.fixture
def proxy(endpoints):
    yield endpoints[0]
    endpoints[0].send_command("clear")
    assert set(endpoints[0].get_findings()) <= {"legacy-transport", "sse-compressed"}


@pytest.fixture
def open_sockets(endpoints, proxy):
    with ExitStack() as stack:
        yield lambda: ChunkedSocketPair(*endpoints, stack)


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
@pytest.mark.parametrize("fault", [None, "cut:stream=get,after=9"])
def test_absolute_endpoint_is_rewritten_to_proxy(proxy, open_sockets, encoding, fault):
    if fault:
        proxy.send_command("add", fault)
    stream, compressor = open_sockets(), zlib.compressobj(wbits=31)
    stream.send_request(b"GET /sse", b"Accept: text/event-stream", b"Accept-Encoding: gzip")
    stream.send_head(STREAM + b"Content-Encoding: %b\r\n" % encoding.encode())
    text = (
        b": hello\r\n\r\nevent: endpoint\r\ndata: http://127.0.0.1:%d/messages?sessionId="
        + secrets.token_hex(16).encode()
        + b"\r\n\r\n"
    )
    sent, expected = text % stream.server.getsockname()[1], text % proxy.port
    if encoding == "gzip":
        sent = compressor.compress(sent) + compressor.flush(zlib.Z_SYNC_FLUSH)
    stream.send(sent[:20], sent[20:50], sent[50:-1], sent[-1:])
    response = stream.read_response()
    assert (response.read(len(expected)), response.headers["content-encoding"] or "identity") == (expected, "identity")


@pytest.mark.parametrize("fault", [None, "cut:stream=get,after=99"])
def test_decompressed_stream_continues_past_audit_limits(proxy, open_sockets, fault):
    if fault:
        proxy.send_command("add", fault)
    stream, compressor = open_sockets(), zlib.compressobj(wbits=31)
    stream.send_request(b"GET /sse", b"Accept: text/event-stream", b"Accept-Encoding: gzip")
    stream.send_head(STREAM + b"Content-Encoding: gzip\r\n")
    endpoint = b"event: endpoint\ndata: /messages?sessionId=%b\n\n" % secrets.token_hex(16).encode()
    response = None
    for block in endpoint, *[b": %b\n\n" % (b"." * 20_000_000)] * 6:
        stream.send(compressor.compress(block) + compressor.flush(zlib.Z_SYNC_FLUSH))
        response = response or stream.read_response()
        assert zlib.crc32(response.read(len(block))) == zlib.crc32(block)
    assert "decompression-limit" in proxy.send_command("report")["unaudited"]


@pytest.mark.parametrize(
    ("fault", "steps"), [("cut", 2), ("cut:after=1", 1), ("outage:for=1ms", 2), ("lose-response", 0)]
)
def test_call_fault_cuts_legacy_stream(proxy, open_sockets, fault, steps):
    proxy.send_command("add", fault)
    session = LegacySession(open_sockets)
    session.post(call(1))
    session.stream.send(progress(1) + progress(2) + result(1))
    assert read_until_cut(session.response) == b"".join(map(progress, range(1, steps + 1)))
    assert proxy.send_command("faults")[-1]["fired"] == 1


def test_legacy_call_fault_ends_with_call(proxy, open_sockets):
    proxy.send_command("add", "cut:after=2")
    session = LegacySession(open_sockets)
    for id in 2, 3, 4:
        session.post(call(id))
        session.assert_forwarded(result(id))
    session.post(call(1))
    session.stream.send(progress(1) + progress(2) + result(1))
    assert read_until_cut(session.response) == progress(1) + progress(2)


def test_legacy_cut_waits_for_matching_response(proxy, open_sockets):
    proxy.send_command("add", "cut")
    session = LegacySession(open_sockets)
    session.post(call(1))
    session.post(call(2))
    session.stream.send(result(2) + result(1))
    assert read_until_cut(session.response) == result(2)


def test_outage_rejects_new_stream(proxy, open_sockets):
    proxy.send_command("add", "outage:stream=get,after=3,for=60m")
    session = LegacySession(open_sockets)
    session.post(call(1))
    session.stream.send(progress(1))
    assert read_until_cut(session.response) == progress(1)
    again = open_sockets()
    again.client.sendall(again.build_head(b"GET /sse", b"Accept: text/event-stream"))
    with pytest.raises(ConnectionResetError):
        read_exactly(again.client)


def test_get_fault_ignores_non_mcp_traffic(proxy, open_sockets):
    proxy.send_command("add", "cut:stream=get,after=3,nth=2")
    page, body = open_sockets(), zlib.compress(b"a page")
    page.send_request(b"GET /page")
    page.assert_forwarded_to_client(
        b"HTTP/1.1 200 OK\r\nContent-Encoding: deflate\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    first = LegacySession(open_sockets)
    first.post(call(1))
    first.assert_forwarded(progress(1))
    first.assert_forwarded(result(1))


def start_stateless_call(open_sockets, head=STREAM):
    meta = {"protocolVersion": "2026-07-28", "clientInfo": PEER_INFO, "clientCapabilities": {}}
    message, sockets = call(1), open_sockets()
    message["params"]["_meta"] |= {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
    fields = b"MCP-Protocol-Version: 2026-07-28", b"Mcp-Method: tools/call", b"Mcp-Name: work"
    sockets.send_request(b"POST /mcp", b"Accept: application/json, text/event-stream", *fields, message=message)
    sockets.send_head(head + b"X-Accel-Buffering: no\r\n")
    return sockets


def encode_stateless_result(**more):
    meta = {"io.modelcontextprotocol/serverInfo": PEER_INFO}
    return event(id=1, result={"content": [], "resultType": "complete", "_meta": meta, **more})


def test_cleared_reframe_loses_no_event(proxy, open_sockets):
    proxy.send_command("add", "reframe:as=json")
    sockets = start_stateless_call(open_sockets)
    sockets.send(progress(1))
    proxy.send_command("clear")
    sockets.send(encode_stateless_result(), b"")
    assert sockets.read_response().read() == progress(1) + encode_stateless_result()


def test_oversized_message_is_sent_after_head(proxy, open_sockets):
    proxy.send_command("add", "reframe:as=json")
    sockets, large = start_stateless_call(open_sockets), encode_stateless_result(more="x" * 500_000)
    sockets.send(large, b"")
    assert sockets.read_response().read() == large


def test_lose_response_drops_oversized_message(proxy, open_sockets):
    proxy.send_command("add", "lose-response:after=0")
    sockets = start_stateless_call(open_sockets)
    sockets.send(encode_stateless_result(more="x" * 500_000), b"")
    assert read_until_cut(sockets.read_response()) == b""


def test_deeply_nested_message_is_rewritten(proxy, open_sockets):
    proxy.send_command("add", "rewrite:path=result.isError,value=true")
    sockets = start_stateless_call(open_sockets)
    sockets.send(encode_stateless_result(more=json.loads("[" * 700 + "]" * 700)), b"")
    assert b'"isError":true' in sockets.read_response().read()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what a socket has not sent yet")
def test_reset_waits_for_slow_client_to_receive_sent_bytes(proxy, open_sockets):
    proxy.send_command("add", "cut:how=reset")
    sockets, comments = start_stateless_call(open_sockets), b": %b\n\n" % (b"x" * 50_000) * 10
    sockets.send(comments, encode_stateless_result())
    wait_until(lambda: proxy.send_command("faults")[-1]["fired"])
    time.sleep(0.3)
    assert sockets.read_response().read(len(comments)) == comments


def test_half_closed_client_receives_delayed_result(proxy, open_sockets):
    proxy.send_command("add", "delay:after=1,for=100ms")
    sockets = start_stateless_call(open_sockets)
    sockets.client.shutdown(socket.SHUT_WR)
    sockets.send(progress(1), encode_stateless_result(), b"")
    assert sockets.read_response().read() == progress(1) + encode_stateless_result()


def test_pipelined_calls_each_trigger_fault(proxy, open_sockets):
    proxy.send_command("add", "status:code=429,times=3")
    sockets, body = open_sockets(), json.dumps({"jsonrpc": "2.0", **call(1)}).encode()
    fields = b"Accept: application/json, text/event-stream", b"Content-Type: application/json"
    fields += b"MCP-Protocol-Version: 2025-11-25", b"Content-Length: %d" % len(body)
    requests = [
        sockets.build_head(b"POST /other", b"Mcp-Session-Id: " + secrets.token_hex(16).encode(), *fields, *last) + body
        for last in ((), (), (b"Connection: close",))
    ]
    sockets.client.sendall(b"".join(requests))
    assert read_exactly(sockets.client).count(b"HTTP/1.1 429 ") == 3
