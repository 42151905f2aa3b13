"""Concurrent large messages are forwarded unchanged, unaudited if over budget, and their memory is released."""

import json
import socket
from contextlib import ExitStack

import pytest

from support.http_client import HttpClient
from support.ops_helpers import PATH_OPTIONS, UnrecordedProxy, get_violated_rule_ids, linux_only
from support.origin import REVISION
from support.processes import TIMEOUT_SECONDS, Proxy, wait_until
from support.sockets import read_exactly

MEGABYTE = 1_000_000
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncache-control: no-cache\r\n"
UNOBSERVED_BODY_REASON = "request-body-missing"


class SocketHarness:
    """Acts as the server and the clients of a proxy with a 3 MB memory budget."""

    def __init__(self, proxy, listener, stack):
        self.proxy, self._listener, self._stack, self._request_count = proxy, listener, stack, 0

    def _register_connection(self, connection):
        connection.settimeout(TIMEOUT_SECONDS)
        return self._stack.enter_context(connection)

    def create_request(self, size=0):
        """Return a new client connection, the request ID, and the request bytes."""
        self._request_count += 1
        params = {"name": "work", "arguments": {"text": "." * size}}
        body = json.dumps({"jsonrpc": "2.0", "id": self._request_count, "method": "tools/call", "params": params})
        head = (
            "POST /mcp HTTP/1.1\r\nhost: 127.0.0.1\r\naccept: application/json, text/event-stream\r\n"
            f"mcp-session-id: session-of-the-crowd\r\nmcp-protocol-version: {REVISION}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        return (
            self._register_connection(socket.create_connection(("127.0.0.1", self.proxy.port))),
            self._request_count,
            (head + body).encode(),
        )

    def accept(self):
        """Accept the next upstream connection, read the request head, and return the connection."""
        return skip_head(self._register_connection(self._listener.accept()[0]))

    def get_totals(self):
        report = self.proxy.send_command("report")
        assert get_violated_rule_ids(report) == []
        return report["totals"]["messages"], report["unaudited"]


def skip_head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += read_exactly(connection, 1)
    return connection


def get_body(message):
    return message.partition(b"\r\n\r\n")[2]


def build_response(request_id, size=0):
    result = {"content": [{"type": "text", "text": "." * size}]}
    message = json.dumps({"jsonrpc": "2.0", "id": request_id, "result": result})
    events = f"id: p{request_id}\ndata:\n\nid: e{request_id}\ndata: {message}\n\n".encode()
    return STREAM + b"content-length: %d\r\n\r\n%b" % (len(events), events)


@pytest.fixture(params=PATH_OPTIONS)
def harness(request, tmp_path):
    """On exit, Proxy asserts that its recording gives the same findings."""
    (tmp_path / "mcp-audit.toml").write_text(f"[limits]\nin_flight_bytes = {3 * MEGABYTE}\n")
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Proxy(tmp_path, f"127.0.0.1:{listener.getsockname()[1]}/mcp", *PATH_OPTIONS[request.param]) as proxy,
        ExitStack() as stack,
    ):
        listener.settimeout(TIMEOUT_SECONDS)
        yield SocketHarness(proxy, listener, stack)


def start_response(harness, size):
    """Deliver a response except for its last 10 bytes. Return a function that delivers those."""
    client, request_id, request = harness.create_request()
    client.sendall(request)
    server, response = harness.accept(), build_response(request_id, size)
    assert read_exactly(server, len(get_body(request))) == get_body(request)
    server.sendall(response[: -len(get_body(response))])
    skip_head(client)
    body = get_body(response)

    def send_range(start, end):
        for offset in range(start, end, 50_000):
            server.sendall(chunk := body[offset : min(end, offset + 50_000)])
            assert read_exactly(client, len(chunk)) == chunk

    send_range(0, len(body) - 10)
    return lambda: send_range(len(body) - 10, len(body))


def test_response_over_budget_is_unaudited_and_later_responses_are_audited(harness):
    finishers = [start_response(harness, size) for size in (2 * MEGABYTE, 2 * MEGABYTE, 2 * MEGABYTE, 100_000)]
    for finish in finishers:
        finish()
    assert harness.get_totals() == (4 + 3, {"in-flight-limit": 1})
    harness.proxy.expect("limits.in_flight_bytes")
    start_response(harness, 4 * MEGABYTE)()
    assert harness.get_totals() == (5 + 4, {"in-flight-limit": 1})


def test_request_over_budget_is_streamed(harness):
    finishers = [start_response(harness, 2 * MEGABYTE) for _ in range(2)]
    client, request_id, request = harness.create_request(600_000)
    client.sendall(request[:-10])
    server = harness.accept()
    assert read_exactly(server, len(get_body(request)) - 10) == get_body(request)[:-10]
    client.sendall(request[-10:])
    assert read_exactly(server, 10) == request[-10:]
    server.sendall(build_response(request_id))
    assert read_exactly(skip_head(client), len(get_body(build_response(request_id)))) == get_body(
        build_response(request_id)
    )
    for finish in finishers:
        finish()
    assert harness.get_totals()[1] == {UNOBSERVED_BODY_REASON: 1}


@pytest.mark.parametrize("sent", ["all", "most"])
def test_request_reserves_budget_until_disconnect(harness, sent):
    client, _, request = harness.create_request(4 * MEGABYTE)
    client.sendall(request if sent == "all" else request[:-10])

    def is_large_response_audited():
        before = harness.get_totals()[1]
        start_response(harness, 600_000)()
        return harness.get_totals()[1] == before

    if sent == "all":
        assert read_exactly(harness.accept(), len(get_body(request))) == get_body(request)
    wait_until(lambda: not is_large_response_audited())
    client.close()
    wait_until(is_large_response_audited)


def test_fault_does_not_buffer_response_over_budget(harness):
    finishers = [start_response(harness, 2 * MEGABYTE) for _ in range(2)]
    harness.proxy.send_command("add", "delay:after=1,for=1ms")
    client, request_id, request = harness.create_request()
    client.sendall(request)
    harness.accept().sendall(build_response(request_id, 600_000)[:-10])
    assert read_exactly(skip_head(client), 500_000).count(b".") > 490_000
    for finish in finishers:
        finish()
    assert harness.get_totals()[1] == {"in-flight-limit": 1}


@linux_only
@pytest.mark.parametrize("path", PATH_OPTIONS)
def test_memory_is_released_after_burst(origin, path):
    with UnrecordedProxy(origin.url, *PATH_OPTIONS[path]) as proxy, HttpClient(proxy.url) as client:
        before = proxy.get_rss_megabytes()
        for _ in range(3):
            assert client.call(size=20 * MEGABYTE).received_events == ["priming", "result"]
        assert proxy.send_command("report")["totals"]["calls"] == 4
        assert proxy.get_rss_megabytes(peak=True) > before + 15
        wait_until(lambda: proxy.get_rss_megabytes() < before + 5)


def test_delay_does_not_queue_responses_over_budget(harness):
    finishers = [start_response(harness, 2 * MEGABYTE) for _ in range(2)]
    harness.proxy.send_command("add", "delay:after=1,for=1000s")
    client, request_id, request = harness.create_request()
    client.sendall(request)
    harness.accept().sendall(build_response(request_id, 600_000))
    assert read_exactly(skip_head(client), 590_000).count(b".") > 580_000
    for finish in finishers:
        finish()


def test_fault_does_not_reject_forwarded_request(harness):
    finishers = [start_response(harness, 2 * MEGABYTE) for _ in range(2)]
    harness.proxy.send_command("add", "expire-session")
    for size in 0, 600_000:
        client, request_id, request = harness.create_request(size)
        client.sendall(request)
        if forwarded := size and "--no-fast" in harness.proxy.process.args:
            server = harness.accept()
            assert read_exactly(server, len(get_body(request))) == get_body(request)
            server.sendall(build_response(request_id))
        assert read_exactly(client, 12) == (b"HTTP/1.1 200" if forwarded else b"HTTP/1.1 404")
    for finish in finishers:
        finish()
