"""The selection of a forward proxy."""

import os

import httpx
import pytest

from mcp_audit.errors import UserError
from mcp_audit.transports.proxy_environment import ProxyEnvironment, get_bypass_variables, read_proxy_environment

SERVER_URLS = [
    *("https://example.test", "http://example.test", "https://api.example.test:8443", "https://badexample.test"),
    *("http://192.0.2.1", "http://192.0.2.0:81", "https://[2001:db8::1]"),
]


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize(
    "no_proxy",
    [
        *("", "*", "a.test, *", "example.test", ".example.test", "EXAMPLE.test", "*.example.test"),
        *("example.test:8443", "192.0.2.1", "192.0.2.0/24", "192.0.2.0:81", "2001:db8::1", "http://example.test"),
    ],
)
def test_selection_matches_httpx_which_probe_uses(monkeypatch, variable, no_proxy):
    monkeypatch.setenv(variable, "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    environment = read_proxy_environment()
    with httpx.Client(verify=False) as client:
        for url in map(httpx.URL, SERVER_URLS):
            proxy = environment.find_proxy(url.scheme, url.host, url.port or (443 if url.scheme == "https" else 80))
            assert (proxy is None) == (client._transport_for_url(url) is client._transport), url


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1", "0.0.0.0"])
def test_loopback_server_has_no_proxy(host):
    assert ProxyEnvironment({"all": "socks5://127.0.0.1:1080"}).find_proxy("http", host, 80) is None


@pytest.mark.parametrize("url", ["socks5://u:hunter2@proxy.test", "http://u:hunter2", "http://u:12/hunter2@proxy.test"])
def test_unusable_url_is_rejected_without_its_password(url):
    with pytest.raises(UserError, match="HTTPS_PROXY must have the form") as raised:
        ProxyEnvironment({"https": url}).find_proxy("https", "example.test", 443)
    assert "hunter2" not in str(raised.value) and raised.value.__context__ is None


@pytest.mark.parametrize(
    ("no_proxy", "expected"), [("", "127.0.0.1"), ("a.test, b.test", "a.test,b.test,127.0.0.1"), ("*", "*")]
)
def test_bypass_variables_keep_existing_entries(monkeypatch, no_proxy, expected):
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert get_bypass_variables("127.0.0.1") == {}
    monkeypatch.setenv("http_proxy", "127.0.0.1:3128")
    assert get_bypass_variables("127.0.0.1") == {"NO_PROXY": expected, "no_proxy": expected}
