"""OAuth and bearer tokens through the proxy, with a real SDK client, and the checking of upstream certificates."""

import asyncio
import ssl
from urllib.parse import parse_qsl, urlsplit

import httpx2
import pytest
from mcp import Client
from mcp.client.auth import OAuthClientProvider, OAuthFlowError
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

from support.ops_helpers import UnrecordedProxy, get_violated_rule_ids, http_get
from support.processes import Mitmdump, Proxy
from support.protected import ProtectedOrigin

pytestmark = pytest.mark.filterwarnings("ignore:.*OAuthClientProvider")
HINT = "Add --oauth"


class OAuthLogin:
    """Simulates the user's browser and the client's token storage."""

    def __init__(self, url, **network):
        self._network, self._tokens, self._client = network, None, None
        metadata = OAuthClientMetadata(redirect_uris=["http://127.0.0.1/never-visited"])
        self.auth = OAuthClientProvider(url, metadata, self, self._handle_redirect, self._handle_callback)

    async def _handle_redirect(self, url):
        async with httpx2.AsyncClient(trust_env=False, **self._network) as browser:
            self._redirect_query = dict(parse_qsl(urlsplit((await browser.get(url)).headers["location"]).query))

    async def _handle_callback(self):
        return AuthorizationCodeResult(**self._redirect_query)

    async def get_tokens(self):
        return self._tokens

    async def set_tokens(self, tokens):
        self._tokens = tokens

    async def get_client_info(self):
        return self._client

    async def set_client_info(self, client):
        self._client = client


def call_whoami(url, mode="legacy", **options):
    async def call_tool():
        async with (
            httpx2.AsyncClient(trust_env=False, timeout=60, **options) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            return (await client.call_tool("whoami", {})).content[0].text

    return asyncio.run(call_tool())


def find_leaked_secrets(proxy, server):
    """Return the server's secrets that appear in any output. Call this after the proxy has stopped."""
    written = [
        path.read_text() for path in (proxy.report_path, proxy.report_path.with_suffix(".html"), proxy.recording)
    ]
    assert "whoami" in written[-1]
    return [secret for secret in server.secrets if any(secret in text for text in (proxy.output, *written))]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ProtectedOrigin(tmp_path_factory.mktemp("server")) as running:
        yield running


def test_oauth_login_succeeds_in_forward_mode(tmp_path, server):
    arguments = f"--set=ssl_verify_upstream_trusted_ca={server.ca}", "--set=mcp_report=report.html"
    with Mitmdump(tmp_path, *arguments) as proxy:
        network = {"proxy": f"http://127.0.0.1:{proxy.port}", "verify": ssl.create_default_context(cafile=proxy.ca)}
        for mode in "legacy", "auto":
            assert call_whoami(server.url, mode, auth=OAuthLogin(server.url, **network).auth, **network) == "alice"
        report = proxy.finish()
    assert get_violated_rule_ids(report) == report["notes"] == []
    assert {rule["rule"]: rule["status"] for rule in report["rules"]}["resource-metadata-unavailable"] == "passed"
    assert len(server.secrets) >= 10 and find_leaked_secrets(proxy, server) == []


def test_reverse_mode_accepts_token_and_warns_on_login(tmp_path, server):
    with Proxy(tmp_path, server.url, "--ca", server.ca, "--report", "report.html") as proxy:
        assert call_whoami(proxy.url, headers={"authorization": f"Bearer {server.issue_token()}"}) == "alice"
        assert proxy.send_command("report")["notes"] == []
        tls_context = {"verify": ssl.create_default_context(cafile=server.ca)}
        for _ in range(2):
            with pytest.RaisesGroup(pytest.RaisesExc(OAuthFlowError, match="does not match"), flatten_subgroups=True):
                call_whoami(proxy.url, auth=OAuthLogin(proxy.url, **tls_context).auth, **tls_context)
        proxy.expect(HINT)
        assert proxy.output.count(HINT) == 1
    assert find_leaked_secrets(proxy, server) == []


@pytest.mark.parametrize(
    ("option", "cause"), [("--fast", "certificate verify failed"), ("--no-fast", "Certificate verify failed")]
)
@pytest.mark.parametrize("mismatch", ["authority", "name"])
def test_invalid_certificate_is_rejected_on_both_paths(server, mismatch, option, cause):
    url = server.url if mismatch == "authority" else server.url.replace("localhost", "127.0.0.1")
    with UnrecordedProxy(url, option, *(("--ca", server.ca) if mismatch == "name" else ())) as proxy:
        response = http_get(proxy.url)
    assert response.status_code == 502 and cause in response.text
