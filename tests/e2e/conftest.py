"""Fixtures for tests that run on every proxy path."""

import ssl
from dataclasses import dataclass

import httpx
import pytest

from support.http_client import HttpClient, create_http2_context
from support.processes import DEMO_SERVER, Mitmdump, Process, Proxy

PROXY_PATHS = ("fast", "fast-forward", "fast-forward-tls", "flow", "forward-tls", "http2", "http1-to-2")
IGNORED_RULE_IDS = {"sse-compressed"}  # advice about a response format that tests request from the origin


@pytest.fixture(scope="session")
def demo_server():
    with Process(*DEMO_SERVER) as server:
        yield server.expect(r"http\S+")[0]


@pytest.fixture(scope="session")
def fast_proxy(tmp_path_factory, origin):
    with Proxy(tmp_path_factory.mktemp("fast"), origin.url) as proxy:
        yield proxy


def start_mitmdump(directory, origin, *arguments):
    modes = f"reverse:{origin.origin}", "regular", f"reverse:{origin.tls_origin}"
    return Mitmdump(directory, f"--set=ssl_verify_upstream_trusted_ca={origin.ca}", *arguments, modes=modes)


@pytest.fixture(scope="session")
def mitmdump(tmp_path_factory, origin):
    with start_mitmdump(tmp_path_factory.mktemp("flow"), origin, "--set=mcp_fast=false") as proxy:
        yield proxy


@pytest.fixture(scope="session")
def fast_mitmdump(tmp_path_factory, origin):
    onboarding_option = "--set=onboarding_host=certificates.localhost"
    with start_mitmdump(tmp_path_factory.mktemp("fast-forward"), origin, onboarding_option) as proxy:
        proxy.expect("using the fast relay")
        yield proxy


@dataclass
class ProxyPath:
    name: str
    proxy: Proxy | Mitmdump
    url: str
    options: dict

    def create_client(self, is_stateless=False):
        return HttpClient(self.url, is_stateless=is_stateless, **self.options)

    def arm_faults(self, *specs):
        for spec in specs:
            self.proxy.send_command("add", spec)

    def get_last_outcome(self):
        """Return the outcome of the latest fault."""
        return self.proxy.send_command("faults")[-1]["outcome"]

    def get_finding_counts(self):
        return {(f["rule"], f["server"], f["group"]): f["count"] for f in self.proxy.send_command("report")["findings"]}


@pytest.fixture(params=PROXY_PATHS)
def proxy_path(request, origin):
    """Yield each proxy path, then assert that exactly the rules in the test's `breaks` marker were violated."""
    name = request.param
    fast_fixture = "fast_proxy" if name == "fast" else "fast_mitmdump"
    proxy = request.getfixturevalue(fast_fixture if name.startswith("fast") else "mitmdump")
    if name == "fast":
        proxy_path = ProxyPath(name, proxy, proxy.url, {})
    elif name == "flow":
        proxy_path = ProxyPath(name, proxy, f"http://127.0.0.1:{proxy.ports[0]}/mcp", {})
    else:
        tls_context = create_http2_context(proxy.ca) if name == "http2" else ssl.create_default_context(cafile=proxy.ca)
        if "forward" in name:
            options = {"verify": tls_context, "proxy": httpx.Proxy(f"http://127.0.0.1:{proxy.ports[1]}")}
            proxy_path = ProxyPath(name, proxy, origin.tls_url if name.endswith("tls") else origin.url, options)
        else:
            options = {"verify": tls_context, "http2": True}
            proxy_path = ProxyPath(name, proxy, f"https://localhost:{proxy.ports[2]}/mcp", options)
    before = proxy_path.get_finding_counts()
    origin.release.clear()
    yield proxy_path
    origin.release.set()
    proxy.send_command("clear")
    expected = {rule for mark in request.node.iter_markers("breaks") for rule in mark.args}
    assert {
        key[0] for key, count in proxy_path.get_finding_counts().items() if count != before.get(key)
    } - IGNORED_RULE_IDS == expected
