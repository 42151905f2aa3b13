"""`probe` against a real authorization server: without a token, through the browser, and by client credentials."""

import subprocess
import sys
import threading
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest
from starlette.responses import JSONResponse, RedirectResponse, Response

from mcp_audit.exercise.probe.oauth import browser
from mcp_audit.exercise.probe.oauth.options import OAuthError
from mcp_audit.exercise.probe.oauth.url_policy import is_resource_of, validate_url
from mcp_audit.exercise.probe.target import parse_target
from support.oauth_server import ISSUER_METADATA_PATH, RESOURCE_METADATA_PATH, OAuthServer
from support.processes import find_free_port, run_cli

SHORT_PROBE = ("--scenario", "lists", "--revision", "2026-07-28")
EXPIRING_CALL = ("--call", "expire-token", "--scenario", "call", "--revision", "2025-11-25")
OUTPUT_OPTIONS = ("--record", "traffic.jsonl", "--report", "report.html", "--report", "report.md")


@pytest.fixture
def server():
    with OAuthServer() as running_server:
        yield running_server


class FakeBrowser:
    """Follows the authorization redirect. `build_queries` maps its parameters to those of the callback requests."""

    def __init__(self):
        self.build_queries = lambda parameters: [parameters]
        self.urls, self.statuses, self.threads = [], [], []

    def open_url(self, url):
        self.urls.append(url)
        self.threads.append(thread := threading.Thread(target=self._follow_redirect, args=(url,)))
        thread.start()

    def _follow_redirect(self, url):
        with httpx.Client(trust_env=False, verify=False) as client:
            callback_url, _, query = client.get(url).headers["location"].partition("?")
            for parameters in self.build_queries(dict(parse_qsl(query))):
                self.statuses.append(client.get(callback_url, params=parameters).status_code)


@pytest.fixture(autouse=True)
def fake_browser(monkeypatch):
    fake = FakeBrowser()
    monkeypatch.setattr(browser, "open_browser", fake.open_url)
    yield fake
    for thread in fake.threads:
        thread.join()


@pytest.fixture
def client_credentials(server, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_CLIENT_ID", server.client_id)
    monkeypatch.setenv("MCP_AUDIT_CLIENT_SECRET", server.client_secret)
    monkeypatch.setenv("MCP_AUDIT_ISSUER", server.issuer)


def list_paths(server):
    return [request.url.path for request in server.requests]


def list_failing_rules(result):
    return [finding["rule"] for finding in result.report["findings"] if finding["severity"] != "advice"]


def assert_no_secret_in_outputs(server, result, directory):
    outputs = [result.stdout, result.stderr, *(path.read_text() for path in directory.iterdir())]
    assert len(outputs) == 5
    assert server.find_secrets("\n".join(outputs)) == []


def override_resource_metadata(server, **fields):
    document = {"resource": server.url, "authorization_servers": [server.issuer]} | fields
    server.overrides[RESOURCE_METADATA_PATH] = JSONResponse(document)


def test_probe_without_token_fetches_metadata_and_describes_login(run_probe, server):
    result = run_probe(server.url)
    assert (result.status, result.rules) == (2, set())
    assert [path for path in list_paths(server) if path != "/mcp"] == [RESOURCE_METADATA_PATH, ISSUER_METADATA_PATH]
    assert "use --login" in result.report["incomplete"]
    assert f"--login would register a client at '{server.issuer}' and request the scope 'read'" in result.stdout
    assert result.skipped["lists"] == "it needs an accepted token"


@pytest.mark.parametrize(
    ("path", "fields", "expected_rules"),
    [
        (RESOURCE_METADATA_PATH, None, {"resource-metadata-unavailable"}),
        (RESOURCE_METADATA_PATH, {"resource": "http://127.0.0.1/other"}, {"resource-metadata-mismatch"}),
        (ISSUER_METADATA_PATH, None, {"as-metadata-unavailable"}),
        (ISSUER_METADATA_PATH, {"issuer": "http://127.0.0.1/other"}, {"as-issuer-mismatch"}),
        (ISSUER_METADATA_PATH, {"code_challenge_methods_supported": None}, {"pkce-not-advertised"}),
        (ISSUER_METADATA_PATH, {"registration_endpoint": None}, set()),
    ],
)
@pytest.mark.parametrize("arguments", [(), ("--login",)], ids=["anonymous", "login"])
def test_defect_in_metadata_is_reported_by_its_rule(run_probe, server, path, fields, expected_rules, arguments):
    if fields is None:
        server.overrides[path] = Response(status_code=404)
    elif path == RESOURCE_METADATA_PATH:
        override_resource_metadata(server, **fields)
    else:
        server.issuer_metadata = {name: value for name, value in (server.issuer_metadata | fields).items() if value}
    assert run_probe(server.url, *arguments).rules == expected_rules


def test_browser_login_passes_and_leaks_no_secret(run_probe, server, fake_browser, tmp_path):
    result = run_probe(server.url, "--login", "--scenario", "bad-token,session-end", *OUTPUT_OPTIONS)
    assert (result.status, result.rules, result.skipped) == (0, set(), {})
    assert server.grants == [("authorization_code", 200)]
    [url] = fake_browser.urls
    assert url in result.stderr
    parameters = dict(parse_qsl(urlsplit(url).query))
    assert (parameters["resource"], parameters["scope"]) == (server.url, "read")
    assert_no_secret_in_outputs(server, result, tmp_path)


def test_login_command_opens_configured_browser_and_keeps_stdout_clean(server, tmp_path):
    script = tmp_path / "browser"
    script.write_text(
        f"#!{sys.executable}\nimport sys, urllib.request as r\nprint('browser output')\n"
        "r.build_opener(r.ProxyHandler({})).open(sys.argv[1])\n"
    )
    script.chmod(0o700)
    port = find_free_port()
    client_options = "--client-id", server.public_client_id, "--redirect-port", port, "--login-timeout", 30
    completed = run_cli("probe", server.url, "--login", *client_options, *SHORT_PROBE, env={"BROWSER": str(script)})
    assert completed.returncode == 0, completed.stderr
    assert "browser output" not in completed.stdout + completed.stderr
    assert f"%3A{port}%2Fcallback" in completed.stderr
    assert "/register" not in list_paths(server)


def test_probe_without_login_does_not_import_authlib():
    code = (
        "import sys, mcp_audit.cli.commands.probe, mcp_audit.exercise.probe.runner; sys.exit('authlib' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.usefixtures("client_credentials")
def test_client_credentials_login_needs_no_browser(run_probe, server, fake_browser, tmp_path):
    result = run_probe(server.url, "--login", *SHORT_PROBE, *OUTPUT_OPTIONS)
    assert (result.status, result.rules) == (0, set())
    assert (server.grants, fake_browser.urls) == ([("client_credentials", 200)], [])
    assert_no_secret_in_outputs(server, result, tmp_path)


@pytest.mark.usefixtures("client_credentials")
@pytest.mark.parametrize("issuer", ["", "http://127.0.0.1/other"])
def test_client_secret_is_not_sent_to_unconfirmed_issuer(run_probe, server, monkeypatch, issuer):
    monkeypatch.setenv("MCP_AUDIT_ISSUER", issuer)
    reason = run_probe(server.url, "--login").report["incomplete"]
    assert "--issuer" in reason and server.issuer in reason
    assert server.grants == []


@pytest.mark.usefixtures("client_credentials")
def test_token_error_is_quoted_with_echoed_secret_masked(run_probe, server, tmp_path):
    error = {"error": "invalid_client", "error_description": f"unknown: {server.client_secret}"}
    server.overrides["/token"] = JSONResponse(error, 401)
    result = run_probe(server.url, "--login", *OUTPUT_OPTIONS)
    assert (result.status, result.rules) == (2, {"oauth-request-failed"})
    assert "HTTP 401 with error 'invalid_client': 'unknown: " in result.report["incomplete"]
    assert_no_secret_in_outputs(server, result, tmp_path)


def test_rejected_token_is_refreshed_and_request_is_resent(run_probe, server, tmp_path):
    result = run_probe(server.url, "--login", *EXPIRING_CALL, *OUTPUT_OPTIONS)
    assert (result.report["incomplete"], list_failing_rules(result)) == ("", [])
    assert set(server.grants[1:]) == {("refresh_token", 200)}
    assert_no_secret_in_outputs(server, result, tmp_path)


def test_token_is_refreshed_before_it_expires(run_probe, server):
    server.token_lifetime = 1
    call = "--call", "trigger-long-running-operation", "--args", '{"duration": 1.1, "steps": 1}'
    result = run_probe(server.url, "--login", *call, "--scenario", "call", "--revision", "2025-11-25")
    assert (result.status, list_failing_rules(result)) == (0, [])
    assert set(server.grants[1:]) == {("refresh_token", 200)}
    assert list_paths(server)[-2:] == ["/token", "/mcp"]
    assert [request.method for request in server.requests[-3:]].count("DELETE") == 1


def test_failed_refresh_stops_probe_with_server_error(run_probe, server):
    async def reject_refresh_token(client, refresh_token):
        return None

    server.provider.load_refresh_token = reject_refresh_token
    result = run_probe(server.url, "--login", *EXPIRING_CALL)
    assert "the refresh_token token request got HTTP 400 with error 'invalid_grant'" in result.report["incomplete"]
    assert server.grants[1:] == [("refresh_token", 400)]


def test_server_that_rejects_every_token_gets_bounded_refreshes(run_probe, server):
    server.token_lifetime = 0
    result = run_probe(server.url, "--login")
    assert "the login succeeded, but" in result.report["incomplete"]
    assert 2 <= len(server.grants) <= 6


def test_insufficient_scope_names_the_option_that_grants_it(run_probe, server):
    arguments = server.url, "--login", "--call", "write", "--scenario", "call", "--revision", "2026-07-28"
    assert "--scope 'read write'" in run_probe(*arguments).report["incomplete"]
    assert run_probe(*arguments, "--scope", "write").status == 0
    assert set(server.tool_calls) == {"write"}


def test_oauth_requests_carry_no_user_header_and_issuer_gets_no_access_token(run_probe, server):
    headers = "-H", "X-Tenant: tenant-1", "-H", "Cookie: id=1"
    assert run_probe(server.url, "--login", *headers, *SHORT_PROBE).status == 0
    for request in server.requests:
        sent_headers = {"x-tenant", "cookie", "authorization"} & set(request.headers)
        assert bool(sent_headers) == (request.url.path == "/mcp"), request.url.path


@pytest.mark.parametrize("path", [RESOURCE_METADATA_PATH, ISSUER_METADATA_PATH, "/register", "/token"])
def test_redirect_from_oauth_endpoint_is_not_followed(run_probe, server, path):
    server.overrides[path] = RedirectResponse(f"{server.issuer}/moved")
    assert "a redirect that the probe does not follow" in run_probe(server.url, "--login").report["incomplete"]
    assert "/moved" not in list_paths(server)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"issuer": "http://127.0.0.1/other"}, "has issuer 'http://127.0.0.1/other'"),
        ({"code_challenge_methods_supported": ["plain"]}, "does not list S256"),
        ({"authorization_endpoint": "ftp://127.0.0.1/authorize"}, "it is not https"),
        ({"token_endpoint": ["/token"]}, "token_endpoint is not an absolute URL"),
        ({"token_endpoint": None}, "has no token_endpoint"),
    ],
)
def test_invalid_issuer_metadata_stops_login_before_registration(run_probe, server, fake_browser, fields, expected):
    server.issuer_metadata |= fields
    assert expected in run_probe(server.url, "--login").report["incomplete"]
    assert "/register" not in list_paths(server) and fake_browser.urls == []


def test_metadata_for_other_resource_gets_no_token(run_probe, server):
    override_resource_metadata(server, resource=f"{server.issuer}/mcp")
    assert f"which is not {server.url}" in run_probe(server.url, "--login").report["incomplete"]
    assert server.grants == []


def test_login_uses_next_issuer_and_openid_configuration(run_probe, server):
    override_resource_metadata(server, authorization_servers=[f"{server.issuer}/absent", server.issuer])
    server.overrides[ISSUER_METADATA_PATH] = Response(status_code=404)
    server.overrides["/.well-known/openid-configuration"] = JSONResponse(server.issuer_metadata)
    assert run_probe(server.url, "--login", *SHORT_PROBE).report["incomplete"] == ""
    assert server.grants == [("authorization_code", 200)]


@pytest.mark.parametrize(
    "body",
    [b"[]", b"<html>", b'{"access_token": "a\\nb"}', b'{"access_token": "a", "token_type": 1}', b" " * (2 << 20)],
    ids=["array", "html", "newline", "token-type", "oversized"],
)
def test_malformed_token_response_fails_login(run_probe, server, body):
    server.overrides["/token"] = Response(body, media_type="application/json")
    assert run_probe(server.url, "--login").report["incomplete"].startswith("the login failed: ")


def test_redirect_with_wrong_state_is_rejected_and_login_continues(run_probe, server, fake_browser):
    fake_browser.build_queries = lambda valid: [valid | {"state": "é", "code": "other"}, {"code": "other"}, valid]
    assert run_probe(server.url, "--login", *SHORT_PROBE).status == 0
    assert (fake_browser.statuses, server.grants) == ([400, 400, 200], [("authorization_code", 200)])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"iss": "http://127.0.0.1/other", "error": "hidden"}, "has iss 'http://127.0.0.1/other'"),
        ({"iss": ""}, "has no iss"),
        ({"error": "access_denied", "error_description": "No."}, "error 'access_denied': 'No.'"),
        ({"code": ""}, "has no code"),
    ],
)
def test_invalid_authorization_response_is_not_redeemed(run_probe, server, fake_browser, changes, expected):
    fake_browser.build_queries = lambda valid: [valid | changes]
    result = run_probe(server.url, "--login")
    assert expected in result.report["incomplete"] and "hidden" not in result.report["incomplete"]
    assert server.grants == []


def test_login_without_redirect_times_out(run_probe, server, fake_browser):
    fake_browser.build_queries = lambda valid: []
    result = run_probe(server.url, "--login", "--login-timeout", 0.3, "--max-time", 0.01)
    assert result.status == 2
    assert "no redirect arrived from the browser in 0.3 s" in result.report["incomplete"]


def test_conflicting_credential_options_print_single_line_error(run_probe, server):
    assert "--scope needs --login" in run_probe(server.url, "--scope", "read").error_line
    assert "cannot be combined" in run_probe(server.url, "--login", token="token-12345678").error_line
    assert "needs MCP_AUDIT_CLIENT_SECRET" in run_probe(server.url, "--login", "--grant=client-credentials").error_line
    assert server.requests == []


# The next tests call the checks directly and open no connection.
LOOPBACK_TARGET, REMOTE_TARGET = parse_target("http://127.0.0.1:3001/mcp"), parse_target("https://mcp.example/a/mcp")


@pytest.mark.parametrize(
    ("url", "is_valid_for_loopback", "is_valid_for_remote"),
    [
        ("https://issuer.example/token", True, True),
        ("http://localhost:9000/token", True, False),
        ("http://[::1]/token", True, False),
        ("https://127.0.0.1/token", True, False),
        ("https://0x7f000001/token", False, False),
        ("https://[fe80::1]/token", False, False),
        ("http://issuer.example/token", False, False),
        ("http://127.0.0.1.example/token", False, False),
        ("https://user:password@issuer.example/token", False, False),
        ("https://issuer.example:99999/token", False, False),
        ("file:///token", False, False),
        ("/token", False, False),
        (7, False, False),
    ],
)
def test_url_is_valid_only_if_https_or_loopback_for_loopback_server(url, is_valid_for_loopback, is_valid_for_remote):
    for target, is_valid in ((LOOPBACK_TARGET, is_valid_for_loopback), (REMOTE_TARGET, is_valid_for_remote)):
        if is_valid:
            assert validate_url(url, "token_endpoint", target) == url
        else:
            with pytest.raises(OAuthError, match="token_endpoint"):
                validate_url(url, "token_endpoint", target)


def test_resource_matches_only_same_origin_and_parent_path():
    for resource in ("https://mcp.example", "https://MCP.example:443/a/", "https://mcp.example/a/mcp"):
        assert is_resource_of(resource, REMOTE_TARGET)
    for resource in ("https://mcp.example/a/m", "http://mcp.example/a/mcp", "https://other.example/a/mcp", None):
        assert not is_resource_of(resource, REMOTE_TARGET)
