"""What a client receives from token faults, and from faults at the endpoints of a real authorization server."""

import time
from itertools import count
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest

from mcp_audit.errors import UserError
from mcp_audit.faults.registry import parse_fault
from mcp_audit.privacy.masking import Masker
from mcp_audit.transports.stdio.fault_validation import validate_stdio_fault
from mcp_audit.wire.challenge import parse_bearer_challenge
from support.conversation import call, initialize, notification, request
from support.oauth_server import ISSUER_METADATA_PATH, OAuthServer
from support.processes import Mitmdump, Proxy

REDIRECT_URI = "http://127.0.0.1/callback"
VERIFIER = "dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk"  # RFC 7636, appendix B
PKCE = {"code_challenge": "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM", "code_challenge_method": "S256"}


class Client:
    def __init__(self, server, proxy, http, url):
        self.server, self.proxy, self.http, self.url = server, proxy, http, url
        self.headers, self.request_ids = {"accept": "application/json, text/event-stream"}, count(1)

    def connect(self):
        self.metadata_url = parse_bearer_challenge(self.post(initialize()).headers)["resource_metadata"]
        issuer = urlsplit(self.http.get(self.metadata_url).json()["authorization_servers"][0])
        metadata_url = issuer._replace(path=ISSUER_METADATA_PATH + issuer.path.rstrip("/")).geturl()
        self.metadata = self.http.get(metadata_url).json()
        self.log_in("read")
        session_id = self.post(initialize()).headers["mcp-session-id"]
        self.headers |= {"mcp-session-id": session_id, "mcp-protocol-version": "2025-11-25"}
        self.post(notification("initialized"))
        return self

    def post(self, message):
        return self.http.post(self.url, json=message, headers=self.headers)

    def call_echo(self):
        return self.post(call(next(self.request_ids), name="echo", message="hello"))

    def ping(self):
        return self.post(request(next(self.request_ids), "ping"))

    def log_in(self, scope):
        common = {"client_id": self.server.public_client_id, "redirect_uri": REDIRECT_URI, "resource": self.url}
        query = common | PKCE | {"response_type": "code", "scope": scope, "state": self.server.create_secret()}
        location = str(httpx.URL(self.metadata["authorization_endpoint"], params=query))
        while not location.startswith(REDIRECT_URI):
            location = self.http.get(location).headers["location"]
        code = dict(parse_qsl(urlsplit(location).query))["code"]
        self.request_token(common | {"grant_type": "authorization_code", "code": code, "code_verifier": VERIFIER})

    def refresh_token(self):
        form = {"grant_type": "refresh_token", "refresh_token": self.tokens["refresh_token"]}
        return self.request_token(form | {"client_id": self.server.public_client_id, "resource": self.url})

    def request_token(self, form):
        response = self.http.post(self.metadata["token_endpoint"], data=form)
        if response.is_success:
            self.tokens = response.json()
            self.headers["authorization"] = f"Bearer {self.tokens['access_token']}"
        return response

    def arm_faults(self, *specs):
        for spec in specs:
            self.proxy.send_command("add", spec)

    def get_last_fault(self):
        return self.proxy.send_command("report")["faults"][-1]


@pytest.fixture(scope="module", params=["forward", "--fast", "--no-fast"])
def endpoints(request, tmp_path_factory):
    """Yield the server, the proxy, an HTTP client and the MCP URL. On exit, the proxy rechecks its recording."""
    directory, is_forward = tmp_path_factory.mktemp("oauth-faults"), request.param == "forward"
    with OAuthServer() as server:
        with (
            Mitmdump(directory) if is_forward else Proxy(directory, server.url, "--oauth", request.param) as proxy,
            httpx.Client(trust_env=False, proxy=f"http://127.0.0.1:{proxy.port}" if is_forward else None) as http,
        ):
            yield server, proxy, http, server.url if is_forward else proxy.url
        assert server.find_secrets(proxy.output + proxy.report_path.read_text() + proxy.recording.read_text()) == []


@pytest.fixture
def client(endpoints):
    yield (client := Client(*endpoints).connect())
    client.proxy.send_command("clear")
    assert client.proxy.get_findings() == {}


def test_expired_token_gets_401_until_refresh_and_never_reaches_server(client):
    client.arm_faults("expire-token:tool=echo")
    assert client.ping().status_code == 200
    request_count = len(client.server.requests)
    rejections = [client.call_echo(), client.ping()]
    assert [response.status_code for response in rejections] == [401, 401]
    assert len(client.server.requests) == request_count
    challenge = parse_bearer_challenge(rejections[1].headers)
    assert (challenge["error"], challenge["resource_metadata"]) == ("invalid_token", client.metadata_url)
    client.refresh_token()
    assert [client.call_echo().status_code, client.ping().status_code] == [200, 200]
    fault = client.get_last_fault()
    assert (fault["fault"], fault["outcome"]) == ("expire-token:tool=echo", "recovered")
    assert "refreshed its token" in fault["detail"]


def test_clearing_faults_restores_expired_token(client):
    client.arm_faults("expire-token")
    assert client.call_echo().status_code == 401
    client.proxy.send_command("clear")
    assert client.call_echo().status_code == 200


def test_mid_stream_expiry_cuts_stream_and_rejects_resume(client):
    client.arm_faults("expire-token:after=1")
    message, lines = call(99, name="trigger-long-running-operation", duration=0.3, steps=1), []
    with (
        pytest.raises(httpx.TransportError),
        client.http.stream("POST", client.url, json=message, headers=client.headers) as response,
    ):
        for line in response.iter_lines():
            lines.append(line)
    cursor = {"last-event-id": next(line[4:] for line in lines if line.startswith("id: "))}
    time.sleep(0.2)  # the stream's `retry`
    assert client.http.get(client.url, headers=client.headers | cursor).status_code == 401
    client.refresh_token()
    with client.http.stream("GET", client.url, headers=client.headers | cursor) as response:
        assert any("completed" in line for line in response.iter_lines())
    assert client.get_last_fault()["outcome"] == "recovered"


def test_required_scope_rejects_selected_calls_until_new_authorization(client):
    client.arm_faults("require-scope:scope=read write")
    response = client.call_echo()
    challenge = parse_bearer_challenge(response.headers)
    assert (response.status_code, challenge["error"], challenge["scope"]) == (403, "insufficient_scope", "read write")
    assert client.ping().status_code == 200
    client.refresh_token()
    assert client.call_echo().status_code == 403
    client.log_in("read write")
    assert client.call_echo().status_code == 200
    assert client.get_last_fault()["detail"].startswith("the client stepped up")


def test_required_scope_that_grant_has_is_satisfied_by_refresh(client):
    client.arm_faults("require-scope:scope=read")
    assert [client.call_echo().status_code, client.call_echo().status_code] == [403, 403]
    client.refresh_token()
    assert client.call_echo().status_code == 200


def test_after_rejection_selects_only_token_request_that_follows_expiry(client):
    client.arm_faults("expire-token", "status:endpoint=token,after-rejection")
    assert client.refresh_token().status_code == 200
    assert client.call_echo().status_code == 401
    assert [client.refresh_token().status_code, client.refresh_token().status_code] == [503, 200]
    assert client.call_echo().status_code == 200
    assert client.get_last_fault()["outcome"] == "recovered"


@pytest.mark.parametrize("kind", ["cut", "lose-response"])
def test_lost_refresh_response_and_its_rejected_retry_blame_nobody(client, kind):
    client.arm_faults(f"{kind}:endpoint=token")
    with pytest.raises(httpx.TransportError):
        client.refresh_token()
    assert client.refresh_token().json()["error"] == "invalid_grant"
    fault = client.get_last_fault()
    assert (fault["fired"], fault["failed"], fault["party"]) == (1, False, None)


def test_endpoint_faults_act_only_on_their_endpoint(client):
    client.arm_faults("rewrite:endpoint=metadata,path=resource,value=other", "status:endpoint=register,code=500")
    assert [client.refresh_token().status_code, client.call_echo().status_code] == [200, 200]
    assert client.http.get(client.metadata_url).json()["resource"] == "other"
    registration = client.http.post(client.metadata["registration_endpoint"], json={"redirect_uris": [REDIRECT_URI]})
    assert registration.status_code == 500


def test_token_endpoint_outage_leaves_mcp_requests_alone(client):
    client.arm_faults("outage:endpoint=token,at=request,for=30s")
    for _ in range(2):
        with pytest.raises(httpx.TransportError):
            client.refresh_token()
    assert client.call_echo().status_code == 200


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("require-scope", "scope= is required"),
        ("require-scope:scope=a\\b", "without quotes or backslashes"),
        ("status:endpoint=tokn", "did you mean 'token'"),
        ("status:endpoint=token,tool=echo", "endpoint= cannot be combined"),
        ("expire-token:endpoint=token", "acts only on MCP requests"),
        ("poll:endpoint=token", "acts only on MCP requests"),
    ],
)
def test_invalid_oauth_fault_is_rejected_with_its_cause(spec, message):
    with pytest.raises(UserError, match=message):
        parse_fault(spec)


@pytest.mark.parametrize("spec", ["expire-token", "require-scope:scope=write", "delay:for=1s,endpoint=token"])
def test_oauth_fault_is_rejected_on_stdio(spec):
    with pytest.raises(UserError, match="cannot apply on stdio"):
        validate_stdio_fault(spec)


def test_fault_spec_is_not_masked_but_secret_after_similar_name_is():
    masker, spec = Masker(), "expire-token:tool=trigger-long-running-operation,after=2"
    assert masker.mask_text(spec) == spec
    assert masker.mask_text(message := "fault poll:endpoint=token: expire-token acts on MCP") == message
    assert "Zk3q9XbT1mVa7RcY" not in masker.mask_text("expire-token:Zk3q9XbT1mVa7RcY")
    assert "Qm7Xv2Lp9Ws4Kd8T" not in masker.mask_text("auto-expire-token:id=Qm7Xv2Lp9Ws4Kd8T")
