"""The fast path as an HTTP/1.1 proxy, with raw sockets as the client and the server."""

import socket
import threading
import time
from contextlib import ExitStack

import pytest

from support.processes import wait_until
from support.sockets import CHUNKED, OK, SocketPair, read_exactly, start_proxy_and_listener


@pytest.fixture(scope="module")
def endpoints(tmp_path_factory):
    with start_proxy_and_listener(tmp_path_factory.mktemp("fast")) as both:
        yield both


@pytest.fixture
def sockets(endpoints):
    with ExitStack() as stack:
        yield SocketPair(*endpoints, stack)


def test_bytes_are_unchanged_and_connections_are_reused(sockets):
    sockets.assert_forwarded_to_server(
        sockets.build_head(b"QUERY /a?b=c", b"x-ODD:  spaced ", b"Content-Length: 3") + b"abc", accept=True
    )
    sockets.assert_forwarded_to_client(
        b"HTTP/1.1 200 Fine\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nContent-Length: 2\r\n\r\nok"
    )
    sockets.assert_forwarded_to_server(sockets.build_head())
    sockets.assert_forwarded_to_client(CHUNKED + b"2;x=y\r\nok\r\n0\r\nDigest: z\r\n\r\n")
    sockets.assert_forwarded_to_server(sockets.build_head())


def test_request_sent_bytewise_is_forwarded(sockets):
    request = sockets.build_head(b"POST /a", b"Transfer-Encoding: chunked") + b"3\r\nabc\r\n0\r\n\r\n"
    sockets.client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.assert_forwarded_to_client(OK)
    for byte in request:
        sockets.client.send(bytes([byte]))
    assert read_exactly(sockets.server, len(request)) == request


def test_pipelined_requests_are_served_in_order(sockets):
    requests = [sockets.build_head(b"POST /%d" % n, b"Content-Length: 500") + b"x" * 500 for n in range(400)]
    sender = threading.Thread(target=sockets.client.sendall, args=[b"".join(requests)])
    sender.start()
    sockets.accept()
    for request in requests:
        assert read_exactly(sockets.server, len(request)) == request
        sockets.assert_forwarded_to_client(OK)
    sender.join()


def test_expect_header_gets_100_continue(sockets):
    sockets.client.sendall(sockets.build_head(b"POST /a", b"Expect: 100-continue", b"Content-Length: 1"))
    assert read_exactly(sockets.client, 25) == b"HTTP/1.1 100 Continue\r\n\r\n"
    sockets.client.sendall(b"x")
    sockets.accept()
    expected = sockets.build_head(b"POST /a", b"Content-Length: 1") + b"x"
    assert read_exactly(sockets.server, len(expected)) == expected
    sockets.assert_forwarded_to_client(b"HTTP/1.1 103 Early Hints\r\nLink: </b>\r\n\r\n" + OK)


@pytest.mark.parametrize(("http_method", "status"), [(b"HEAD", 200), (b"GET", 204), (b"GET", 304)])
@pytest.mark.parametrize("framing", [b"", b"Content-Length: 9\r\n", b"Transfer-Encoding: chunked\r\n"])
def test_bodiless_response_keeps_connection_usable(sockets, http_method, status, framing):
    sockets.assert_forwarded_to_server(sockets.build_head(http_method + b" /a"), accept=True)
    sockets.assert_forwarded_to_client(b"HTTP/1.1 %d X\r\n%b\r\n" % (status, framing))
    sockets.assert_forwarded_to_server(sockets.build_head())
    sockets.assert_forwarded_to_client(OK)


def test_close_delimited_body_is_forwarded(sockets):
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.assert_forwarded_to_client(b"HTTP/1.0 200 OK\r\n\r\nsome")
    sockets.assert_forwarded_to_client(b" more")
    sockets.server.close()
    assert read_exactly(sockets.client) == b""


def test_truncated_body_closes_client_connection(sockets):
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.assert_forwarded_to_client(CHUNKED + b"5\r\nab")
    sockets.server.close()
    assert read_exactly(sockets.client) == b""


def test_upgrade_creates_tunnel(sockets):
    sockets.assert_forwarded_to_server(
        sockets.build_head(b"GET /a", b"Connection: upgrade", b"Upgrade: websocket"), accept=True
    )
    sockets.assert_forwarded_to_client(
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n\x81first"
    )
    sockets.assert_forwarded_to_server(b"\x00not HTTP\r\n\r\n")
    sockets.assert_forwarded_to_client(b"\xffnor this")
    sockets.client.shutdown(socket.SHUT_WR)
    assert read_exactly(sockets.server) == b""
    sockets.assert_forwarded_to_client(b"bye")


def test_h2c_upgrade_is_not_forwarded(sockets):
    sockets.client.sendall(
        sockets.build_head(b"GET /a", b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AA")
    )
    sockets.accept()
    assert read_exactly(sockets.server, len(sockets.build_head())) == sockets.build_head()


def test_half_closed_client_receives_responses(sockets):
    sockets.client.sendall(sockets.build_head() * 2)
    sockets.client.shutdown(socket.SHUT_WR)
    sockets.accept()
    assert read_exactly(sockets.server, len(sockets.build_head())) == sockets.build_head()
    sockets.assert_forwarded_to_client(OK)
    assert read_exactly(sockets.server, len(sockets.build_head())) == sockets.build_head()
    sockets.assert_forwarded_to_client(OK)
    assert read_exactly(sockets.client) == b""


@pytest.mark.parametrize("final_bytes", [b"", b"HTTP/1.1 408 Timeout\r\nContent-Length: 0\r\n\r\n"])
def test_idle_upstream_close_causes_reconnect(sockets, final_bytes):
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.assert_forwarded_to_client(OK)
    sockets.server.sendall(final_bytes)
    sockets.server.shutdown(socket.SHUT_WR)
    assert read_exactly(sockets.server) == b""
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.assert_forwarded_to_client(OK)


def test_request_racing_upstream_close_is_not_resent(sockets):
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.assert_forwarded_to_client(OK)
    sockets.assert_forwarded_to_server(sockets.build_head(b"POST /a", b"Content-Length: 0"))
    sockets.server.close()
    assert read_exactly(sockets.client) == b""


def test_bytes_after_response_are_discarded(sockets):
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.server.sendall(OK + b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nevil")
    assert read_exactly(sockets.client, len(OK)) == OK
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.assert_forwarded_to_client(OK)


@pytest.mark.parametrize(
    "fields",
    [
        b"Content-Length: 3\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding: chunked\r\nContent-Length: 3",
        b"Content-Length: 3\r\nContent-Length: 4",
        b"Content-Length: +3",
        b"Content-Length : 3",
        b"Transfer-Encoding: gzip, chunked",
        b"Transfer-Encoding: xchunked",
        b"X: a\nTransfer-Encoding: chunked",
        b"X: a\r\n Transfer-Encoding: chunked",
    ],
)
def test_ambiguous_framing_is_rejected_in_both_directions(sockets, endpoints, fields):
    sockets.client.sendall(sockets.build_head(b"POST /a", fields) + b"0\r\n\r\n")
    assert read_exactly(sockets.client).startswith(b"HTTP/1.1 400 ")
    with ExitStack() as stack:
        other = SocketPair(*endpoints, stack)
        other.assert_forwarded_to_server(other.build_head(), accept=True)  # the first request was not forwarded
        other.server.sendall(b"HTTP/1.1 200 OK\r\n" + fields + b"\r\n\r\n0\r\n\r\n")
        assert read_exactly(other.client).startswith(b"HTTP/1.1 502 ")


def send_until_blocked(connection, max_bytes=200 << 20):
    connection.settimeout(0.5)
    sent_bytes = 0
    try:
        while sent_bytes < max_bytes:
            sent_bytes += connection.send(b"x" * (1 << 16))
    except TimeoutError:
        connection.settimeout(30)
    return sent_bytes


def test_slow_client_applies_backpressure(sockets):
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    sockets.assert_forwarded_to_client(b"HTTP/1.1 200 OK\r\n\r\n")
    sent_bytes = send_until_blocked(sockets.server)
    assert sent_bytes < 64 << 20
    assert read_exactly(sockets.client, sent_bytes) == b"x" * sent_bytes


def test_unread_responses_apply_backpressure(sockets):
    sockets.assert_forwarded_to_server(sockets.build_head(), accept=True)
    response = b"HTTP/1.1 200 OK\r\nContent-Length: 50000\r\n\r\n" + b"x" * 50000
    sockets.server.settimeout(0.5)
    request_count = 1
    with pytest.raises(TimeoutError):
        while request_count < 1000:
            sockets.server.sendall(response)
            time.sleep(0.002)  # so that the next request is not simply pipelined
            request_count += 1
            sockets.assert_forwarded_to_server(sockets.build_head())
    assert read_exactly(sockets.client, len(response) * (request_count - 1)) == response * (request_count - 1)
    sockets.server.settimeout(30)
    assert read_exactly(sockets.server, len(sockets.build_head())) == sockets.build_head()


def test_disconnect_after_trailing_crlf_is_detected(sockets):
    sockets.client.sendall(sockets.build_head() + b"\r\n")
    sockets.accept()
    sockets.client.close()
    assert read_exactly(sockets.server) == sockets.build_head()


def test_oversized_request_is_streamed_unaudited_with_backpressure(sockets):
    head = sockets.build_head(b"POST /mcp", b"Mcp-Session-Id: 3f9a0c1d5e7b2468", b"Content-Length: 999999999")
    sockets.client.sendall(head)
    sent_bytes = send_until_blocked(sockets.client)
    assert sent_bytes < 64 << 20
    sockets.accept()
    assert read_exactly(sockets.server, len(head) + sent_bytes) == head + b"x" * sent_bytes
    assert wait_until(lambda: sockets.proxy.send_command("report")["unaudited"]) == {"request-body-missing": 1}
    sockets.assert_forwarded_to_client(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")


@pytest.mark.parametrize(("framing", "status"), [(b"Content-Length: 40000000", 413), (b"Content-Length: +1", 400)])
def test_early_response_is_delivered_after_upload(sockets, framing, status):
    sockets.client.sendall(sockets.build_head(b"POST /a", framing) + b"x" * 200_000)
    if status == 413:
        sockets.accept()
        sockets.server.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
    sockets.client.sendall(b"x" * 39_800_000)
    assert read_exactly(sockets.client).startswith(b"HTTP/1.1 %d " % status)
