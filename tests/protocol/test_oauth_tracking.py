import json
from urllib.parse import parse_qsl

from click.testing import CliRunner

from mcp_audit.capture.export import export_har
from mcp_audit.cli.main import main
from support.conversation import URL
from support.oauth import ACCESS_TOKEN, CODE, ISSUER, REDIRECT_URI, RESOURCE_METADATA_URL, OAuthConversation

DISCOVERY_STEPS = ["challenge", "resource-metadata", "server-metadata"]


def test_login_and_refresh_are_two_completed_logins():
    conversation = OAuthConversation().obtain_token().accept_call().accept_call().reject_call(ACCESS_TOKEN)
    conversation.refresh_token({"access_token": "second", "refresh_token": "rotated"}).accept_call("second")
    assert conversation.get_findings() == {}
    assert conversation.list_logins() == [
        ("login", "completed", [*DISCOVERY_STEPS, "register", "authorize", "token", "mcp-request"]),
        ("refresh", "completed", ["challenge", "refresh", "mcp-request"]),
    ]


def test_rejected_new_token_fails_its_login_and_starts_no_other():
    conversation = OAuthConversation().obtain_token().reject_call(ACCESS_TOKEN, error_description="wrong audience")
    [login] = conversation.audit.oauth.logins.listed_logins
    assert (login.status, login.steps[-1].error) == ("failed", "invalid_token: wrong audience")


def test_login_with_unobserved_steps_completes_when_a_token_is_accepted():
    conversation = OAuthConversation().reject_call().get_resource_metadata().accept_call()
    assert conversation.get_findings() == {}
    assert conversation.list_logins() == [("login", "completed", ["challenge", "resource-metadata", "mcp-request"])]


def test_callback_request_is_a_step_of_the_login_with_its_state():
    conversation = OAuthConversation().discover_endpoints().request_authorization({"code": None})
    conversation.send_oauth_request("GET", f"{REDIRECT_URI}?code={CODE}&state=state-1").status(200)
    assert conversation.list_logins() == [("login", "incomplete", [*DISCOVERY_STEPS, "authorize", "callback"])]


def test_unrelated_oauth_traffic_is_neither_tracked_nor_published():
    conversation = OAuthConversation().obtain_token().accept_call()
    published = []
    conversation.audit.observation_listeners.append(published.append)
    conversation.send_oauth_request("POST", "https://other.test/token", b"grant_type=password").status(400)
    conversation.send_oauth_request("POST", f"{ISSUER}/token", b"grant_type=password&client_id=other").status(400)
    conversation.send_oauth_request("GET", "https://other.test/.well-known/oauth-protected-resource").json({})
    assert published == []
    assert len(conversation.list_logins()) == 1


def test_discovery_before_the_challenge_belongs_to_the_same_login():
    conversation = OAuthConversation()
    conversation.http("GET", url=RESOURCE_METADATA_URL).json({"resource": URL, "authorization_servers": [ISSUER]})
    conversation.reject_call().get_server_metadata().request_authorization(scope="other")
    assert conversation.get_findings() == {"challenged-scope-ignored": "client"}
    assert len(conversation.list_logins()) == 1


def test_missing_metadata_at_a_custom_url_is_reported():
    url = "http://cdn.test/resource.json"
    conversation = OAuthConversation().reject_call(resource_metadata=url)
    conversation.send_oauth_request("GET", url).status(404)
    assert conversation.get_findings() == {"resource-metadata-unavailable": "server"}
    assert conversation.list_logins() == [("login", "failed", ["challenge", "resource-metadata"])]


def test_har_with_form_params_instead_of_text_gives_the_same_findings(tmp_path):
    conversation, path = OAuthConversation(), tmp_path / "login.har"
    with export_har(conversation.audit, path):
        conversation.discover_endpoints().request_token(code_verifier=None).accept_call().stop()
    har = json.loads(path.read_text())
    [request] = [entry["request"] for entry in har["log"]["entries"] if entry["request"]["url"].endswith("/token")]
    fields = parse_qsl(request["postData"].pop("text"))
    request["postData"]["params"] = [{"name": name, "value": value} for name, value in fields]
    path.write_text(json.dumps(har))
    report = json.loads(CliRunner().invoke(main, ["check", str(path), "--format", "json"]).stdout)
    assert [finding["rule"] for finding in report["findings"]] == ["pkce-missing"]
    assert [login["status"] for login in report["logins"]] == ["completed"]
