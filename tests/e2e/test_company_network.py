"""Servers behind a forward proxy and a private CA."""

import json
import os
import sys
from urllib.parse import quote

import httpx
import pytest

from support.forward_proxy import CREDENTIALS, PASSWORD, ForwardProxyServer
from support.http_client import HttpClient
from support.ops_helpers import http_get
from support.origin import REMOTE_HOST, Origin
from support.processes import MCP_AUDIT, ROOT, Process, find_free_port, run_cli

on_both_relays = pytest.mark.parametrize("relay_option", ["--fast", "--no-fast"])
CLIENT_SCRIPT = """
import httpx, sys
from support.http_client import HttpClient
client = HttpClient(sys.argv[1])
client.http = httpx.Client()  # it reads the proxy variables
with client:
    assert client.call(steps=1).status == 200
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Origin(tmp_path_factory.mktemp("origin")) as origin:
        origin.remote_urls = {
            "plain": origin.url.replace("127.0.0.1", REMOTE_HOST),
            "tls": origin.tls_url.replace("localhost", REMOTE_HOST),
        }
        yield origin


def make_environment(proxy, ca_file="", password=PASSWORD):
    scheme = "https" if proxy.tls_context else "http"
    url = f"{scheme}://alice:{quote(password, safe='')}@127.0.0.1:{proxy.server_address[1]}"
    variables = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "other.test"}
    lowercase_variables = {name.lower(): value for name, value in variables.items()}
    return variables | lowercase_variables | {"SSL_CERT_FILE": str(ca_file), "SSL_CERT_DIR": ""}


def start_watch(directory, server, environment, *arguments):
    servers = {name: {"type": "http", "url": url} for name, url in server.remote_urls.items()}
    (directory / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    outputs = "--report=report.json", "--report=report.html", "--record=traffic.jsonl"
    return Process(*MCP_AUDIT, "watch", "mcp.json", *outputs, *arguments, cwd=directory, env=environment)


def read_client_urls(watch, directory):
    watch.expect("now restart the client")
    return {
        name: entry["url"] for name, entry in json.loads((directory / "mcp.json").read_text())["mcpServers"].items()
    }


def assert_no_credentials(directory, output, password=PASSWORD):
    text = output + "".join(path.read_text() for path in directory.iterdir() if path.is_file())
    assert [secret for secret in (password, quote(password, safe=""), CREDENTIALS) if secret in text] == []


@on_both_relays
@pytest.mark.parametrize("is_proxy_tls", [False, True])
def test_calls_pass_through_proxy_without_leaking_credentials(tmp_path, server, relay_option, is_proxy_tls):
    with (
        ForwardProxyServer(server.ca.with_name("origin.pem") if is_proxy_tls else None) as proxy,
        start_watch(tmp_path, server, make_environment(proxy, server.ca), relay_option) as watch,
    ):
        for url in read_client_urls(watch, tmp_path).values():
            with HttpClient(url) as client:
                assert client.call(steps=2).received_events == ["priming", 1, 2, "result"]
        assert watch.stop() == 0, watch.output
    tls_authority = server.remote_urls["tls"].split("/")[2]
    assert set(proxy.request_lines) == {f"POST {server.remote_urls['plain']}", f"CONNECT {tls_authority}"}
    assert json.loads((tmp_path / "report.json").read_text())["totals"]["calls"] == 4
    assert not any("proxy-authorization" in headers for _, headers, _ in server.requests)
    assert "add 127.0.0.1 to the client's NO_PROXY" in watch.output
    assert_no_credentials(tmp_path, watch.output)


@on_both_relays
def test_rejected_credentials_give_502_and_no_finding(tmp_path, server, relay_option):
    password = "incorrect-Pa55word"
    with (
        ForwardProxyServer() as proxy,
        start_watch(tmp_path, server, make_environment(proxy, server.ca, password), relay_option) as watch,
    ):
        for url in read_client_urls(watch, tmp_path).values():
            with HttpClient(url, is_stateless=True) as client:
                response = client.call()
            assert response.status == 502 and b"responded with HTTP 407" in response.body
        assert watch.stop() == 2
    assert json.loads((tmp_path / "report.json").read_text())["findings"] == []
    assert "HTTP 407" in watch.output and "Traceback" not in watch.output
    assert_no_credentials(tmp_path, watch.output, password)


@on_both_relays
def test_faults_and_oauth_requests_pass_through_proxy(tmp_path, server, relay_option):
    with ForwardProxyServer() as proxy:
        arguments, environment = (relay_option, "--oauth", "--fault=cut:after=1"), make_environment(proxy, server.ca)
        with start_watch(tmp_path, server, environment, *arguments) as watch:
            urls = read_client_urls(watch, tmp_path)
            with HttpClient(urls["tls"]) as client:
                response = client.call(steps=2)
                assert response.error and client.resume(response).received_events[-1] == "result"
            for name, url in urls.items():
                origin, request_count = url.removesuffix("/mcp"), len(server.requests)
                assert http_get(f"{origin}/.well-known/oauth-protected-resource").status_code != 502
                assert len(server.requests) == request_count + 1
                # An unknown endpoint makes the relay fetch the metadata itself.
                token_path = server.remote_urls[name].replace("://", "/").removesuffix("/mcp")
                response = httpx.post(f"{origin}/.mcp-audit/oauth/{token_path}/token", trust_env=False, timeout=30)
                assert "only to the endpoints in the metadata" in response.text
                assert len(server.requests) > request_count + 1
            watch.stop()
    assert [fault["outcome"] for fault in json.loads((tmp_path / "report.json").read_text())["faults"]] == ["recovered"]
    assert_no_credentials(tmp_path, watch.output)


def run_client(command, server, environment, directory, *arguments):
    environment = os.environ | environment | {"PYTHONPATH": str(ROOT / "tests")}
    client = sys.executable, "-c", CLIENT_SCRIPT, "{url}"
    return run_cli(command, server.remote_urls["tls"], *arguments, "--", *client, env=environment, cwd=directory)


def test_child_of_sweep_bypasses_proxy_for_listener(tmp_path, server):
    with ForwardProxyServer() as proxy:
        completed = run_client("sweep", server, make_environment(proxy, server.ca), tmp_path, "--scenario=cut-reset")
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert {line.split()[0] for line in proxy.request_lines} == {"CONNECT"}


@on_both_relays
def test_untrusted_certificate_error_names_ca_option(tmp_path, server, relay_option):
    with ForwardProxyServer() as proxy:
        completed = run_client("run", server, make_environment(proxy), tmp_path, relay_option)
    assert completed.returncode == 2 and "--ca FILE" in completed.stderr


def test_proxy_variable_that_names_own_listener_is_rejected(tmp_path):
    port = find_free_port()
    environment = os.environ | {"http_proxy": f"127.0.0.1:{port}", "no_proxy": ""}
    completed = run_cli("proxy", f"http://{REMOTE_HOST}/mcp", "--port", port, env=environment, cwd=tmp_path)
    assert completed.returncode == 2 and "own listener" in completed.stderr
