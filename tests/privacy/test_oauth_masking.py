import json
from urllib.parse import quote

import pytest

from mcp_audit.config.settings import Settings
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.formats import html, markdown, text
from mcp_audit.reports.formats import json as json_format
from support import oauth
from support.conversation import URL
from support.oauth import ISSUER, OAuthConversation, make_jwt

JWT = make_jwt(aud=URL, exp=1_900_000_000, scope="read", sub="user-4711")
SECRETS = (JWT, "user-4711", oauth.CODE, oauth.VERIFIER, oauth.CLIENT_SECRET, oauth.REFRESH_TOKEN)


def send_failing_refresh(conversation):
    conversation.discover_endpoints().register_client(client_secret=oauth.CLIENT_SECRET).request_authorization()
    conversation.request_token({"access_token": JWT}, client_secret=oauth.CLIENT_SECRET).accept_call(JWT)
    description = f"unknown {oauth.REFRESH_TOKEN} of {oauth.CODE} and {oauth.VERIFIER} for {oauth.CLIENT_SECRET}"
    conversation.refresh_token({"error": "invalid_grant", "error_description": description}, 400).stop()


@pytest.mark.parametrize("report_format", [text, markdown, html, json_format])
def test_report_shows_the_server_error_without_secrets(report_format):
    conversation = OAuthConversation()
    reporter = Reporter(conversation.audit, Settings(), format="html")
    send_failing_refresh(conversation)
    output = report_format.render_report(reporter.build_report())
    assert "the refresh request got HTTP 400" in output and "invalid_grant" in output
    assert [secret for secret in SECRETS if secret in output] == []


def test_recording_has_the_claims_and_no_secrets():
    conversation = OAuthConversation()
    lines = conversation.start_recording()
    send_failing_refresh(conversation)
    [claims] = [row for row in map(json.loads, lines) if row["type"] == "claims"]
    assert (claims["audience"], claims["expires"], claims["scope"]) == (URL, 1_900_000_000, "read")
    assert [secret for secret in SECRETS if secret.encode() in b"".join(lines)] == []
    assert OAuthConversation().replay_recording(lines).list_logins() == conversation.list_logins()


@pytest.mark.parametrize("secret", ["q7z", "q7z/with+reserved=characters"])
def test_short_or_escaped_secret_is_masked_by_its_parameter_name(secret):
    conversation = OAuthConversation()
    lines = conversation.start_recording()
    conversation.discover_endpoints().request_authorization({"code": secret})
    conversation.request_token({"refresh_token": secret}, code=secret, code_verifier=secret).stop()
    assert b"q7z" not in b"".join(lines)


def test_login_page_is_not_recorded():
    conversation = OAuthConversation().discover_endpoints()
    lines = conversation.start_recording()
    url = f"{ISSUER}/authorize?response_type=code"
    conversation.send_oauth_request("GET", url).head(200).send(b"<p>Hello, Ada</p>").end()
    conversation.send_oauth_request("POST", f"{ISSUER}/authorize", b"user=Ada&pin=1234").status(302)
    assert lines and b"Ada" not in b"".join(lines)


def test_recording_with_random_looking_identifiers_gives_the_same_logins():
    issuer = f"{ISSUER}/3f2504e0-4f89-41d3-9a0c-0305e82c3301"
    client_id, server_url = "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d", "http://mcpserverproduction.test/mcp"
    metadata_url = "http://mcpserverproduction.test/resource.json"
    conversation = OAuthConversation(url=server_url)
    lines = conversation.start_recording()
    conversation.reject_call(resource_metadata=metadata_url)
    conversation.get_resource_metadata(metadata_url, resource=server_url, authorization_servers=[issuer])
    conversation.get_server_metadata(f"{issuer.removeprefix(ISSUER)}/.well-known/openid-configuration", issuer=issuer)
    conversation.register_client(client_id=client_id)
    conversation.request_authorization(client_id=client_id, resource=server_url, redirect_uri="http://localhost/other")
    replay = OAuthConversation().replay_recording(lines)
    assert conversation.get_findings() == replay.get_findings() == {"redirect-uri-unregistered": "client"}
    assert replay.list_logins() == conversation.list_logins()
    assert quote(server_url, safe="").encode() in b"".join(lines)
