"""Each OAuth rule has conversations that violate it, and similar legal conversations that give no finding at all."""
# ruff: noqa: E501

import pytest

from mcp_audit.rules.registry import load_built_in_rules
from support.conversation import URL
from support.oauth import ACCESS_TOKEN, ISSUER, REFRESH_TOKEN, OAuthConversation, make_jwt

OTHER_URL = "http://other.test/mcp"
OTHER_METADATA_URL = "http://other.test/.well-known/oauth-protected-resource/mcp"
ROOT_METADATA_URL = "http://mcp.test/.well-known/oauth-protected-resource"
OPENID_PATH = "/.well-known/openid-configuration"
NOW = 1_800_000_000
ROTATED = {"access_token": "second-access-token", "refresh_token": "second-refresh-token"}
INVALID_GRANT = {"error": "invalid_grant", "error_description": "the grant is not valid"}


def send_missing_metadata(conversation, *paths):
    conversation.reject_call().get_resource_metadata()
    for path in paths:
        conversation.send_oauth_request("GET", ISSUER + path).status(404)


def discover_other_server(conversation, issuer):
    conversation.reject_call(url=OTHER_URL, resource_metadata=OTHER_METADATA_URL)
    return conversation.get_resource_metadata(OTHER_METADATA_URL, resource=OTHER_URL, authorization_servers=[issuer])


def send_to_other_server(conversation, issuer, **response):
    discover_other_server(conversation.obtain_token(**response).accept_call(), issuer)
    conversation.reject_call(ACCESS_TOKEN, url=OTHER_URL, resource_metadata=OTHER_METADATA_URL)


def share_token_for_both_servers(conversation):
    conversation.discover_endpoints().request_token(resource=f"{URL} {OTHER_URL}").accept_call()
    discover_other_server(conversation, ISSUER).accept_call(url=OTHER_URL)


def use_jwt(conversation, **claims):
    token = make_jwt(**claims)
    conversation.obtain_token(access_token=token).accept_call(token)


def step_up(conversation, scope, status=403, error="insufficient_scope"):
    conversation.obtain_token().accept_call().reject_call(ACCESS_TOKEN, status, error=error, scope="write")
    conversation.request_authorization(scope=scope)


def forward_token(conversation, url="https://api.test/files", user_agent="mcp-server"):
    conversation.obtain_token().accept_call().send_call(ACCESS_TOKEN)
    headers = {"authorization": f"Bearer {ACCESS_TOKEN}", "user-agent": user_agent}
    conversation.send_oauth_request("GET", url, headers=headers).status(200)


def resend_token(conversation, count, interval_seconds):
    conversation.obtain_token().accept_call()
    for _ in range(count):
        conversation.reject_call(ACCESS_TOKEN).wait(interval_seconds)


def refresh_in_parallel(conversation):
    conversation.obtain_token().accept_call()
    first, second = (
        conversation.start_token_request(grant_type="refresh_token", refresh_token=REFRESH_TOKEN) for _ in range(2)
    )
    second.json(INVALID_GRANT, 400)
    first.json(ROTATED)


def retry_lost_refresh(conversation):
    conversation.obtain_token().accept_call()
    conversation.start_token_request(grant_type="refresh_token", refresh_token=REFRESH_TOKEN).end("client", False)
    conversation.refresh_token(INVALID_GRANT, 400)


# fmt: off
VIOLATIONS = [
    ("resource-metadata-mismatch", "server", lambda c: c.reject_call().get_resource_metadata(resource=None)),
    ("resource-metadata-mismatch", "server", lambda c: c.reject_call().get_resource_metadata(resource=f"{URL}/")),
    ("resource-metadata-mismatch", "server", lambda c: c.reject_call().get_resource_metadata(resource="http://mcp.test")),
    ("resource-parameter-missing", "client", lambda c: c.discover_endpoints().request_authorization(resource=None)),
    ("resource-parameter-missing", "client", lambda c: c.obtain_token().accept_call().refresh_token(ROTATED, resource=None)),
    ("resource-parameter-missing", "client", lambda c: c.discover_endpoints().request_token(INVALID_GRANT, 400, resource=None)),
    ("resource-parameter-wrong", "client", lambda c: c.discover_endpoints().request_token(resource="mcp.test:80/mcp")),
    ("resource-parameter-wrong", "client", lambda c: c.discover_endpoints().request_token(resource=f"{URL}#top")),
    ("resource-parameter-wrong", "client", lambda c: c.discover_endpoints().request_authorization(resource=f"{URL}2")),
    ("resource-parameter-wrong", "client", lambda c: send_to_other_server(c, ISSUER)),
    ("pkce-missing", "client", lambda c: c.discover_endpoints().request_authorization(code_challenge=None)),
    ("pkce-missing", "client", lambda c: c.discover_endpoints().request_token(code_verifier=None)),
    ("pkce-not-s256", "client", lambda c: c.discover_endpoints().request_authorization(code_challenge_method="plain")),
    ("pkce-not-s256", "client", lambda c: c.discover_endpoints().request_authorization(code_challenge_method=None)),
    ("pkce-not-advertised", "server", lambda c: c.discover_endpoints(path=OPENID_PATH, code_challenge_methods_supported=None)),
    ("pkce-support-not-verified", "client", lambda c: c.discover_endpoints(code_challenge_methods_supported=None).request_token()),
    ("as-metadata-unavailable", "server", lambda c: send_missing_metadata(c, "/.well-known/oauth-authorization-server", OPENID_PATH)),
    ("as-issuer-mismatch", "server", lambda c: c.discover_endpoints(issuer=f"{ISSUER}/")),
    ("as-issuer-mismatch-ignored", "client", lambda c: c.discover_endpoints(issuer="https://other.test").register_client()),
    ("iss-mismatch-ignored", "client", lambda c: c.discover_endpoints().request_authorization({"iss": f"{ISSUER}/"}).request_token()),
    ("iss-mismatch-ignored", "client", lambda c: c.discover_endpoints(authorization_response_iss_parameter_supported=True).request_authorization({"iss": None}).request_token()),
    ("oauth-endpoint-not-https", "server", lambda c: c.discover_endpoints(token_endpoint="http://auth.test/token")),
    ("oauth-endpoint-not-https", "server", lambda c: c.reject_call().get_resource_metadata(authorization_servers=["http://auth.test"])),
    ("redirect-uri-unregistered", "client", lambda c: c.discover_endpoints().register_client().request_authorization(redirect_uri="http://localhost:7000/callback")),
    ("token-sent-to-other-server", "client", lambda c: send_to_other_server(c, "https://auth.other.test")),
    ("token-audience-not-checked", "server", lambda c: use_jwt(c, aud=OTHER_URL)),
    ("expired-token-accepted", "server", lambda c: use_jwt(c, aud=URL, exp=NOW - 3600)),
    ("expired-token-accepted", "server", lambda c: c.obtain_token(expires_in=60).accept_call().wait(400).accept_call()),
    ("auth-error-status-wrong", "server", lambda c: c.reject_call(ACCESS_TOKEN, 403)),
    ("token-scheme-wrong", "client", lambda c: c.obtain_token().reject_call(headers={"authorization": ACCESS_TOKEN})),
    ("token-scheme-wrong", "client", lambda c: c.obtain_token().reject_call(headers={"x-api-key": ACCESS_TOKEN})),
    ("challenged-scope-ignored", "client", lambda c: step_up(c, "read")),
    ("step-up-drops-scopes", "client", lambda c: step_up(c, "write")),
    ("refresh-token-not-rotated", "server", lambda c: c.obtain_token().refresh_token().refresh_token()),
    ("refresh-token-not-rotated", "server", lambda c: c.obtain_token().refresh_token(ROTATED).wait(120).refresh_token(ROTATED)),
    ("token-passthrough", "server", forward_token),
    ("issued-token-unused", "client", lambda c: c.obtain_token().reject_call()),
    ("refused-token-reused", "client", lambda c: resend_token(c, 5, 1)),
    ("refresh-token-reused", "client", lambda c: c.obtain_token().refresh_token(ROTATED).refresh_token(INVALID_GRANT, 400)),
    ("refresh-token-reused", "client", refresh_in_parallel),
    ("client-registration-unavailable", "server", lambda c: c.discover_endpoints(registration_endpoint=None)),
    ("oauth-request-failed", "server", lambda c: c.discover_endpoints().request_token(INVALID_GRANT, 400)),
    ("oauth-request-failed", "server", lambda c: c.discover_endpoints().register_client(403)),
]

LEGAL_CASES = [
    ("resource-metadata-mismatch", lambda c: c.reject_call().get_resource_metadata(resource="HTTP://MCP.test:80/mcp")),
    ("resource-metadata-mismatch", lambda c: c.reject_call(resource_metadata=None).get_resource_metadata(ROOT_METADATA_URL, resource="http://mcp.test")),
    ("resource-parameter-missing", lambda c: c.discover_endpoints().request_authorization(resource=None, request_uri="urn:pushed")),
    ("resource-parameter-wrong", lambda c: c.discover_endpoints().request_token(resource="http://mcp.test").accept_call()),
    ("pkce-missing", lambda c: c.discover_endpoints().request_token(grant_type="client_credentials", code=None, code_verifier=None, scope="read")),
    ("pkce-not-s256", lambda c: c.discover_endpoints(code_challenge_methods_supported=["plain", "S256"]).request_authorization()),
    ("pkce-not-advertised", lambda c: c.discover_endpoints(path=OPENID_PATH, code_challenge_methods_supported=None, authorization_endpoint=None)),
    ("pkce-support-not-verified", lambda c: c.discover_endpoints(code_challenge_methods_supported=None, authorization_endpoint=None).refresh_token(ROTATED)),
    ("as-metadata-unavailable", lambda c: send_missing_metadata(c, "/.well-known/oauth-authorization-server")),
    ("as-issuer-mismatch", lambda c: c.reject_call().send_oauth_request("GET", "http://mcp.test/.well-known/oauth-authorization-server").json({"issuer": ISSUER, "client_id_metadata_document_supported": True})),
    ("as-issuer-mismatch-ignored", lambda c: c.discover_endpoints(path=OPENID_PATH).register_client()),
    ("iss-mismatch-ignored", lambda c: c.discover_endpoints().request_authorization({"iss": None}).request_token()),
    ("iss-mismatch-ignored", lambda c: c.discover_endpoints().request_authorization({"iss": "https://other.test"})),
    ("iss-mismatch-ignored", lambda c: c.discover_endpoints(authorization_response_iss_parameter_supported=True).request_token()),
    ("oauth-endpoint-not-https", lambda c: c.discover_endpoints(token_endpoint="http://[::1]:9000/token")),
    ("redirect-uri-unregistered", lambda c: c.discover_endpoints().register_client().request_authorization(redirect_uri="http://127.0.0.1:7001/callback")),
    ("token-sent-to-other-server", share_token_for_both_servers),
    ("token-audience-not-checked", lambda c: use_jwt(c, aud=[OTHER_URL, URL])),
    ("token-audience-not-checked", lambda c: use_jwt(c, aud="api://application")),
    ("expired-token-accepted", lambda c: c.obtain_token(expires_in=60).accept_call().wait(90).accept_call()),
    ("expired-token-accepted", lambda c: c.accept_call(make_jwt(exp=NOW - 3600))),
    ("auth-error-status-wrong", lambda c: c.reject_call(ACCESS_TOKEN, 403, error="insufficient_scope")),
    ("token-scheme-wrong", lambda c: c.obtain_token().accept_call(headers={"authorization": f"bearer {ACCESS_TOKEN}"})),
    ("token-scheme-wrong", lambda c: c.obtain_token(token_type="DPoP").accept_call(headers={"authorization": f"DPoP {ACCESS_TOKEN}"})),
    ("challenged-scope-ignored", lambda c: step_up(c, "admin read write")),
    ("step-up-drops-scopes", lambda c: step_up(c, "write", 401, "invalid_token")),
    ("refresh-token-not-rotated", lambda c: c.obtain_token().refresh_token(client_secret="s").refresh_token(client_secret="s")),
    ("refresh-token-not-rotated", lambda c: c.obtain_token().refresh_token(ROTATED).refresh_token(ROTATED)),
    ("token-passthrough", lambda c: forward_token(c, url=f"{ISSUER}/userinfo")),
    ("token-passthrough", lambda c: forward_token(c, user_agent=c.agent)),
    ("issued-token-unused", lambda c: c.obtain_token().reject_call().accept_call()),
    ("issued-token-unused", lambda c: c.obtain_token().reject_call(headers={"user-agent": "other"})),
    ("refused-token-reused", lambda c: resend_token(c, 8, 0)),
    ("refresh-token-reused", retry_lost_refresh),
    ("client-registration-unavailable", lambda c: c.discover_endpoints(registration_endpoint=None).wait(600).request_token()),
    ("client-registration-unavailable", lambda c: c.discover_endpoints(registration_endpoint=None, client_id_metadata_document_supported=True)),
    ("oauth-request-failed", lambda c: c.discover_endpoints().request_token({"error": "authorization_pending"}, 400)),
]
# fmt: on

# The server's violation that the client's rule depends on.
PRECEDING_FINDINGS = {
    "pkce-support-not-verified": {"pkce-not-advertised": "server"},
    "as-issuer-mismatch-ignored": {"as-issuer-mismatch": "server"},
}


@pytest.mark.parametrize(("rule_id", "party", "send_traffic"), VIOLATIONS)
def test_violation_is_the_only_finding(rule_id, party, send_traffic):
    send_traffic(conversation := OAuthConversation())
    assert conversation.get_findings() == {rule_id: party} | PRECEDING_FINDINGS.get(rule_id, {})


@pytest.mark.parametrize(("rule_id", "send_traffic"), LEGAL_CASES)
def test_similar_legal_traffic_has_no_finding(rule_id, send_traffic):
    send_traffic(conversation := OAuthConversation())
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(("rule_id", "party", "send_traffic"), VIOLATIONS)
def test_recording_of_violation_gives_the_same_findings(rule_id, party, send_traffic):
    conversation = OAuthConversation()
    lines = conversation.start_recording()
    send_traffic(conversation)
    assert conversation.get_findings() == OAuthConversation().replay_recording(lines).get_findings()


def test_each_rule_has_a_violation_and_a_legal_case():
    rule_ids = {rule.id for rule in load_built_in_rules().rules.values() if rule.topic == "oauth"}
    assert rule_ids == {case[0] for case in VIOLATIONS} == {case[0] for case in LEGAL_CASES}


def test_missing_resource_is_one_finding_that_mentions_the_rejected_token():
    conversation = OAuthConversation().discover_endpoints().request_authorization(resource=None)
    [finding] = conversation.request_token(resource=None).reject_call(ACCESS_TOKEN).stop()
    assert finding.count == 1
    assert "Neither" in finding.message and "rejected the new token" in finding.message


def test_failed_token_request_names_the_authorization_server_and_its_error():
    [finding] = OAuthConversation().discover_endpoints().request_token(INVALID_GRANT, 400).stop()
    assert all(text in finding.message for text in (ISSUER, *INVALID_GRANT.values()))
