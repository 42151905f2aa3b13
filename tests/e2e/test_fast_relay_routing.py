"""The fast relay under mitmdump: forward mode, TLS, and the connections that it leaves to mitmproxy."""

import http.client
import socket
import ssl
import threading
from contextlib import closing, suppress

import httpx
import psutil
import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived

from support.http_client import HttpClient, create_http2_context
from support.processes import wait_until


def connect_to_proxy(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30))


def send_get(connection, url):
    connection.request("GET", url)
    response = connection.getresponse()
    response.body = response.read()
    return response


def create_forward_client(proxy, **options):
    tls_context = ssl.create_default_context(cafile=proxy.ca)
    return httpx.Client(proxy=f"http://127.0.0.1:{proxy.ports[1]}", verify=tls_context, trust_env=False, **options)


def create_server_context(origin):
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(origin.ca.with_name("origin.pem"))
    return tls_context


def count_connections(proxy, port):
    return sum(
        bool(each.raddr) and each.raddr.port == port for each in psutil.Process(proxy.process.pid).net_connections()
    )


def test_one_connection_reaches_several_origins_and_keeps_one_idle(fast_mitmdump, origin):
    port = httpx.URL(origin.url).port
    with connect_to_proxy(fast_mitmdump.ports[1]) as connection:
        for url in (origin.origin, origin.tls_origin) * 3:
            assert send_get(connection, f"{url}/old").headers["location"] == origin.url
            assert origin.requests[-1][1]["host"] == url.partition("//")[2]
        wait_until(lambda: count_connections(fast_mitmdump, port) == 0)
        assert count_connections(fast_mitmdump, httpx.URL(origin.tls_url).port) == 1


def test_reverse_mode_accepts_absolute_target_on_reused_connection(fast_mitmdump, origin):
    proxy_origin = f"http://127.0.0.1:{fast_mitmdump.port}"
    with connect_to_proxy(fast_mitmdump.port) as connection:
        for target in ("/old", f"{proxy_origin}/old"):
            assert send_get(connection, target).headers["location"] == f"{proxy_origin}/mcp"


@pytest.mark.parametrize("is_reused", [False, True])
def test_certificate_page_is_served_by_mitmproxy(fast_mitmdump, origin, is_reused):
    with connect_to_proxy(fast_mitmdump.ports[1]) as connection:
        if is_reused:
            send_get(connection, f"{origin.origin}/old")
        assert send_get(connection, "http://certificates.localhost/cert/pem").body == fast_mitmdump.ca.read_bytes()
        assert send_get(connection, f"{origin.origin}/old").headers["location"] == origin.url


@pytest.mark.parametrize("is_reused", [False, True])
def test_request_to_own_listener_is_rejected(fast_mitmdump, origin, is_reused):
    with connect_to_proxy(fast_mitmdump.ports[1]) as connection:
        if is_reused:
            send_get(connection, f"{origin.origin}/old")
        response = send_get(connection, f"http://127.0.0.1:{fast_mitmdump.ports[1]}/")
    assert response.status == 502 and b"destination unknown" in response.body


def test_plain_http_in_connect_tunnel_is_relayed(fast_mitmdump, origin):
    with connect_to_proxy(fast_mitmdump.ports[1]) as connection:
        connection.set_tunnel("127.0.0.1", httpx.URL(origin.url).port)
        assert [send_get(connection, "/old").headers["location"] for _ in range(2)] == [origin.url] * 2


@pytest.mark.parametrize("http_version", ["HTTP/1.1", "HTTP/2"])
def test_reverse_mode_serves_tls_client(fast_mitmdump, http_version):
    is_http2, ca = http_version == "HTTP/2", fast_mitmdump.ca
    tls_context = create_http2_context(ca) if is_http2 else ssl.create_default_context(cafile=ca)
    for port in fast_mitmdump.ports[0], fast_mitmdump.ports[2]:
        with HttpClient(f"https://localhost:{port}/mcp", verify=tls_context, http2=is_http2) as client:
            response = client.call(size=300_000, padding="." * 300_000)
            assert (response.response.http_version, response.received_events) == (http_version, ["priming", "result"])


@pytest.fixture
def http2_only_server(origin):
    """Yield the port of a server that answers 204."""
    tls_context = create_server_context(origin)
    tls_context.set_alpn_protocols(["h2"])

    def serve_connection(connection):
        with suppress(OSError), tls_context.wrap_socket(connection, server_side=True) as tls:
            h2_connection = H2Connection(H2Configuration(client_side=False))
            h2_connection.initiate_connection()
            while tls.selected_alpn_protocol() == "h2" and (data := tls.recv(65536)):
                for event in h2_connection.receive_data(data):
                    if isinstance(event, RequestReceived):
                        h2_connection.send_headers(event.stream_id, [(":status", "204")], end_stream=True)
                tls.sendall(h2_connection.data_to_send())

    def accept_connections():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve_connection, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield listener.getsockname()[1]
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


def test_client_that_offers_http2_reaches_http2_only_server(fast_mitmdump, http2_only_server):
    with create_forward_client(fast_mitmdump, http2=True) as client:
        response = client.get(f"https://localhost:{http2_only_server}/")
    assert (response.http_version, response.status_code) == ("HTTP/1.1", 204)


def test_client_that_offers_http2_gets_fast_relay_for_http1_server(fast_mitmdump, origin):
    with create_forward_client(fast_mitmdump, http2=True) as client:
        assert client.get(f"{origin.tls_origin}/old").headers["location"] == origin.url
        response = client.get(f"{origin.tls_origin}/old", headers={"host": "a,b"})
    assert response.status_code == 400 and response.text.startswith("mcp-audit refused")


def test_server_certificate_is_verified_against_client_sni(fast_mitmdump, origin):
    with (
        create_forward_client(fast_mitmdump) as client,
        socket.create_connection(("127.0.0.1", fast_mitmdump.ports[1])) as tunnel,
    ):
        assert client.get(f"{origin.tls_origin}/old").is_redirect
        tunnel.sendall(b"CONNECT 127.0.0.1:%d HTTP/1.1\r\n\r\n" % httpx.URL(origin.tls_url).port)
        assert tunnel.recv(4096).startswith(b"HTTP/1.1 200")
        tls_context = ssl.create_default_context(cafile=fast_mitmdump.ca)
        with tls_context.wrap_socket(tunnel, server_hostname="other.example") as tls:
            tls.sendall(b"GET /old HTTP/1.1\r\nHost: other.example\r\n\r\n")
            response = tls.makefile("rb").read()
    assert response.startswith(b"HTTP/1.1 502") and b"not valid for 'other.example'" in response


def test_connect_is_served_on_reused_connection(fast_mitmdump, origin):
    with connect_to_proxy(fast_mitmdump.ports[1]) as connection:
        send_get(connection, f"{origin.origin}/old")
        connection.sock.sendall(b"CONNECT localhost:%d HTTP/1.1\r\n\r\n" % httpx.URL(origin.tls_url).port)
        assert connection.sock.recv(4096).startswith(b"HTTP/1.1 200")
        tls_context = ssl.create_default_context(cafile=fast_mitmdump.ca)
        connection.sock = tls_context.wrap_socket(connection.sock, server_hostname="localhost")
        assert send_get(connection, "/old").headers["location"] == origin.url


def test_slow_tls_client_applies_backpressure(fast_mitmdump, origin):
    block, block_count = bytes(1 << 20), 100
    with socket.create_server(("127.0.0.1", 0)) as listener, connect_to_proxy(fast_mitmdump.ports[1]) as connection:
        listener.settimeout(30)
        connection.set_tunnel(*listener.getsockname())
        connection.connect()
        tls_context = ssl.create_default_context(cafile=fast_mitmdump.ca)
        connection.sock = tls_context.wrap_socket(connection.sock, server_hostname="localhost")
        connection.request("GET", "/download")
        with create_server_context(origin).wrap_socket(listener.accept()[0], server_side=True) as server:
            server.recv(4096)
            server.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % (len(block) * block_count))
            server.settimeout(1)
            with pytest.raises(TimeoutError):
                for _ in range(block_count):
                    server.sendall(block)
            assert connection.getresponse().read(len(block)) == block
