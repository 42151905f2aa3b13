"""`mcp_oauth` with several servers in one process: its guards, and the logins that the SDK peers do not make."""

import base64
import json
from hashlib import sha256
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest
from starlette.responses import JSONResponse

from support.oauth_server import RESOURCE_METADATA_PATH, OAuthServer
from support.processes import Mitmdump, run_cli
from support.protected import ProtectedOrigin

VERIFIER = "v" * 43
CHALLENGE = base64.urlsafe_b64encode(sha256(VERIFIER.encode()).digest()).decode().rstrip("=")


class ProxiedServer:
    def __init__(self, server, port, http):
        self.server, self.http, self.origin = server, http, f"http://127.0.0.1:{port}"
        self.url = f"{self.origin}/mcp"

    def discover_metadata(self):
        request = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
        challenge = self.http.post(self.url, json=request, headers={"mcp-protocol-version": "2025-11-25"})
        metadata_url = challenge.headers["www-authenticate"].split('resource_metadata="')[1].split('"')[0]
        assert metadata_url.startswith(self.origin)
        issuer_path = self.http.get(metadata_url).json()["authorization_servers"][0].removeprefix(self.origin)
        return self.http.get(f"{self.origin}/.well-known/oauth-authorization-server{issuer_path.rstrip('/')}").json()

    def get_token_url(self, server):
        return f"{self.origin}/.mcp-audit/oauth/{server.issuer.replace('://', '/')}/token"

    def request_token(self, url, **options):
        options.setdefault("auth", (self.server.client_id, self.server.client_secret))
        return self.http.post(url, data={"grant_type": "client_credentials", "resource": self.url}, **options)


@pytest.fixture(scope="module", params=["true", "false"], ids=["fast", "flow"])
def servers(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("oauth")
    with OAuthServer() as first, OAuthServer() as second, ProtectedOrigin(directory) as tls_server:
        origins = first.origin, second.origin, tls_server.url.removesuffix("/mcp")
        settings = "mcp_oauth=true", f"mcp_fast={request.param}", f"ssl_verify_upstream_trusted_ca={tls_server.ca}"
        modes = [f"reverse:{origin}" for origin in origins]
        with (
            Mitmdump(directory, *(f"--set={setting}" for setting in settings), modes=modes) as proxy,
            httpx.Client(trust_env=False, timeout=30) as http,
        ):
            yield [ProxiedServer(*pair, http) for pair in zip((first, second, tls_server), proxy.ports, strict=True)]
            proxy.finish()
        outputs = proxy.output + proxy.report_path.read_text() + proxy.recording.read_text()
        assert first.find_secrets(outputs) + second.find_secrets(outputs) == []


def test_client_with_cached_metadata_gets_token_without_discovery(servers):
    proxied = servers[1]
    token = proxied.request_token(proxied.get_token_url(proxied.server)).json()["access_token"]
    assert proxied.server.provider.access_tokens[token][0].resource == proxied.server.url


def test_endpoint_of_another_server_is_not_forwarded(servers):
    first, second, _ = servers
    second.request_token(second.get_token_url(second.server))
    request_count = len(second.server.requests)
    response = first.request_token(first.get_token_url(second.server))
    assert (response.status_code, len(second.server.requests)) == (404, request_count)
    assert "only to the endpoints in the metadata" in response.json()["error_description"]


def test_path_that_metadata_does_not_name_is_not_forwarded(servers):
    proxied = servers[0]
    token_url = proxied.discover_metadata()["token_endpoint"]
    assert proxied.http.get(token_url.replace("/token", "/other")).status_code == 404
    assert proxied.http.get(f"{proxied.origin}/callback?code=1&iss=2&state=unknown").status_code == 404
    assert not [request for request in proxied.server.requests if request.url.path.endswith(("/other", "/callback"))]


def test_non_loopback_host_gets_403(servers):
    proxied = servers[0]
    token_url = proxied.discover_metadata()["token_endpoint"]
    assert proxied.request_token(token_url, headers={"host": "other.example"}).status_code == 403


@pytest.mark.parametrize("authorization", ["Bearer for-the-mcp-server", "Basic dXNlcjpwYXNzd29yZA=="])
def test_headers_for_mcp_server_do_not_reach_authorization_server(servers, authorization):
    proxied, headers = servers[0], {"authorization": authorization, "x-api-key": "key", "cookie": "a=b"}
    token_url = proxied.discover_metadata()["token_endpoint"]
    proxied.http.post(proxied.url, headers=headers)
    proxied.request_token(token_url, headers=headers, auth=None)
    received = proxied.server.requests[-1]
    assert received.url == f"{proxied.server.issuer}/token"
    assert headers.keys().isdisjoint(received.headers)


@pytest.mark.parametrize("redirect_uri", ["http://localhost:1/done", "https://client.example/done?tab=1"])
def test_callback_returns_to_client_with_issuer_of_its_metadata(servers, redirect_uri):
    proxied, http = servers[0], servers[0].http
    metadata = proxied.discover_metadata()
    registration = {"redirect_uris": [redirect_uri], "token_endpoint_auth_method": "none"}
    client = http.post(metadata["registration_endpoint"], json=registration).json()
    assert client["redirect_uris"] == [redirect_uri]
    common = {"client_id": client["client_id"], "redirect_uri": redirect_uri, "resource": proxied.url}
    query = {"response_type": "code", "state": "s", "code_challenge": CHALLENGE, "code_challenge_method": "S256"}
    location = http.get(metadata["authorization_endpoint"], params=common | query).headers["location"]
    assert location.startswith(f"{proxied.server.issuer}/authorize?")
    location = http.get(http.get(location).headers["location"]).headers["location"]
    assert location.startswith(redirect_uri)
    result = dict(parse_qsl(urlsplit(location).query))
    assert (result["iss"], result["state"]) == (metadata["issuer"], "s")
    grant = {"grant_type": "authorization_code", "code": result["code"], "code_verifier": VERIFIER}
    assert http.post(metadata["token_endpoint"], data=common | grant).status_code == 200


def test_assertion_for_proxy_is_rejected_with_its_cause(servers):
    proxied = servers[0]
    metadata, grant_count = proxied.discover_metadata(), len(proxied.server.grants)
    claims = base64.urlsafe_b64encode(json.dumps({"aud": metadata["issuer"]}).encode()).decode().rstrip("=")
    response = proxied.http.post(metadata["token_endpoint"], data={"client_assertion": f"e30.{claims}.c2ln"})
    assert (response.status_code, len(proxied.server.grants)) == (400, grant_count)
    assert "private_key_jwt" in response.json()["error_description"]


def test_metadata_error_reaches_client_unchanged(servers, monkeypatch):
    proxied = servers[0]
    monkeypatch.setitem(proxied.server.overrides, RESOURCE_METADATA_PATH, JSONResponse({"error": "down"}, 503))
    response = proxied.http.get(proxied.origin + RESOURCE_METADATA_PATH)
    assert (response.status_code, response.json()) == (503, {"error": "down"})


def test_https_server_gets_registration(servers):
    proxied = servers[2]
    registration_url = proxied.discover_metadata()["registration_endpoint"]
    assert registration_url.startswith(proxied.origin)
    assert "client_id" in proxied.http.post(registration_url, json={"redirect_uris": ["http://127.0.0.1/cb"]}).json()


def test_oauth_with_non_loopback_listener_is_usage_error():
    completed = run_cli("proxy", "http://127.0.0.1:1/mcp", "--oauth", "--host", "0.0.0.0")
    assert completed.returncode == 2
    assert "--oauth serves only loopback" in completed.stderr
