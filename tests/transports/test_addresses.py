"""Which clients the proxy accepts, and which host name it sends upstream."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme
from mitmproxy.proxy.mode_specs import ProxyMode

from mcp_audit.app.addon.addon import is_client_allowed
from support.processes import MCP_AUDIT, Process, find_free_port, run_cli


def serve_redirect(listener, tls):
    """Respond to one request with a redirect to the same host, and return its Host header."""
    listener.settimeout(30)
    connection = listener.accept()[0]
    with tls.wrap_socket(connection, server_side=True) as connection:
        request = connection.recv(1 << 16).lower()
        host = request.partition(b"\r\nhost: ")[2].partition(b"\r\n")[0]
        connection.sendall(b"HTTP/1.1 307 X\r\nLocation: https://%b/b\r\nContent-Length: 0\r\n\r\n" % host)
    return host.decode()


@pytest.mark.parametrize(("address", "name", "sni"), [("127.0.0.1", "localhost", "localhost"), ("::1", "[::1]", None)])
def test_https_upstream_receives_own_host_and_sni(tmp_path, address, name, sni):
    """A plaintext client uses the fast path, and a TLS client uses the flow path."""
    authority, tls, server_names = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert(name.strip("[]")).configure_cert(tls)
    tls.sni_callback = lambda _, server_name, __: server_names.append(server_name)
    try:
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError:
        pytest.skip("no IPv6 on loopback")
    server = f"{name}:{listener.getsockname()[1]}"
    arguments = "proxy", f"https://{server}/mcp", "--port", 0, "--ca", ca
    with listener, Process(*MCP_AUDIT, *arguments, env={"HOME": str(tmp_path)}) as proxy, ThreadPoolExecutor() as pool:
        proxy_address = proxy.expect(r"this URL: http://([\d.:]+)")[1]
        for scheme in "http", "https":
            host = pool.submit(serve_redirect, listener, tls)
            with httpx.Client(verify=False, trust_env=False, timeout=30) as client:
                response = client.get(f"{scheme}://{proxy_address}/a", extensions={"sni_hostname": "proxy.localhost"})
            assert (response.status_code, server_names.pop(), host.result()) == (307, sni, server)
            assert response.headers["location"] == f"{scheme}://{proxy_address}/b"


def test_upstream_equal_to_listen_address_is_rejected():
    port = find_free_port()
    completed = run_cli("run", f"localhost:{port}/mcp", "--port", port, "--", "true")
    assert (completed.returncode, completed.stderr.count("\n")) == (2, 1) and "its own address" in completed.stderr


@pytest.mark.parametrize("mode", ["regular", "regular@8081", "socks5", "reverse:http://127.0.0.1:3001@8081"])
def test_only_loopback_clients_are_allowed_without_listen_host(mode):
    parsed = ProxyMode.parse(mode)
    assert all(
        is_client_allowed(loopback_address, parsed, "")
        for loopback_address in ("127.0.0.1", "127.8.0.1", "::1", "::ffff:127.0.0.1")
    )
    for remote_address in "192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1", "fe80::1%eth0":
        assert not is_client_allowed(remote_address, parsed, "")
        assert is_client_allowed(remote_address, parsed, "0.0.0.0")
        assert is_client_allowed(remote_address, ProxyMode.parse(f"{mode.removesuffix('@8081')}@0.0.0.0:8081"), "")
