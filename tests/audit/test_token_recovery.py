"""The outcomes of faults that reject a token or break an OAuth endpoint. Each is also derived from a recording."""

from types import SimpleNamespace

import pytest

from mcp_audit.config.settings import Settings
from mcp_audit.exercise.sweep.hang_detector import ActivityTracker, is_hung
from mcp_audit.observations.types import CommandExit
from mcp_audit.reports.build import Reporter
from support.conversation import call, event, prime, request, result
from support.oauth import ACCESS_TOKEN, REFRESH_TOKEN, OAuthConversation

NEW_TOKEN = "n3Wq8Lz5Xc1Vb7Mk4Jh9Gf"
NEW_TOKENS = {"access_token": NEW_TOKEN, "refresh_token": "s6Dk2Pw9Yx4Tn8Cq1Zr5Hv"}
EXPIRED = 401, 'Bearer error="invalid_token"'
INSUFFICIENT_SCOPE = 403, 'Bearer error="insufficient_scope", scope="read write"'


class Client(OAuthConversation):
    """A client that has logged in and initialized a session."""

    def __init__(self):
        super().__init__("2025-11-25")
        self.lines = self.start_recording()
        self.obtain_token()
        self.session, self.token = "5be7d0a3-0d64-4f2b-8c19-9a7e3c51f468", ACCESS_TOKEN
        self.handshake()

    def http(self, http_method, payload=b"", headers=None, url=None, **extra):
        if url is not None:
            headers = {"mcp-session-id": None} | (headers or {})
        elif self.session:
            headers = (headers or {}) | {"authorization": f"Bearer {self.token}"}
        return super().http(http_method, payload, headers, url, **extra)

    def renew_by_refresh(self):
        self.refresh_token(NEW_TOKENS).token = NEW_TOKEN
        return self

    def renew_by_login(self, scope="read"):
        self.request_authorization({"code": "Qm7Xv2Lp9Ws4Kd8T"}, scope=scope)
        self.request_token(NEW_TOKENS, code="Qm7Xv2Lp9Ws4Kd8T").token = NEW_TOKEN
        return self

    def start_refresh(self):
        return self.start_token_request(grant_type="refresh_token", refresh_token=REFRESH_TOKEN)

    def exit(self, status):
        self.feed(CommandExit, status)
        return self

    def get_results(self):
        """Return the outcomes and findings, after asserting that the recording gives the same."""
        replayed = OAuthConversation("2025-11-25")
        outcomes, findings = self.get_outcomes(), self.get_findings()
        assert replayed.replay_recording(self.lines).get_outcomes() == outcomes
        assert replayed.get_findings() == findings
        assert not any(secret.encode() in b"".join(self.lines) for secret in (ACCESS_TOKEN, *NEW_TOKENS.values()))
        return SimpleNamespace(outcomes=outcomes, first=outcomes[0], findings=findings)


def reject(response, rejection=EXPIRED, is_firing=True):
    status, challenge = rejection
    if is_firing:
        response.fault("expire-token")
    response.head(status, {"www-authenticate": challenge}, "handed").end("proxy")


def summarize(outcome):
    return outcome.result, outcome.party, outcome.failed


@pytest.fixture
def client():
    return Client()


@pytest.mark.parametrize(
    ("rejection", "renew", "expected"),
    [
        (EXPIRED, Client.renew_by_refresh, "the client refreshed its token; it sent the call again"),
        (EXPIRED, Client.renew_by_login, "the client logged in again; it sent the call again"),
        (EXPIRED, lambda client: setattr(client, "token", NEW_TOKEN), "whose issuance was not observed"),
        (INSUFFICIENT_SCOPE, lambda client: client.renew_by_login("read write"), "the client stepped up"),
    ],
)
def test_retry_with_new_token_is_recovered_and_names_the_renewal(client, rejection, renew, expected):
    reject(client.post(call(1)), rejection)
    renew(client)
    client.post(call(2)).json(result(2))
    results = client.get_results()
    assert (summarize(results.first), results.findings) == (("recovered", None, False), {})
    assert expected in results.first.detail


def test_resume_with_refreshed_token_is_recovered(client):
    client.post(call(1)).stream(prime("a")).cut()
    reject(client.get("a"), is_firing=False)
    client.renew_by_refresh().get("a").stream(event(result(1), id="b")).end()
    results = client.get_results()
    assert (results.first.result, results.findings) == ("recovered", {})
    assert results.first.detail.startswith("the client refreshed its token; it resumed")


def test_new_call_after_rejected_resume_is_executed_twice(client):
    tool = {"name": "work", "inputSchema": {"type": "object"}, "annotations": {"destructiveHint": True}}
    client.post(request(9, "tools/list")).json(result(9, {"tools": [tool]}))
    client.post(call(1)).stream(prime("a")).cut()
    reject(client.get("a"), is_firing=False)
    client.renew_by_refresh().post(call(2)).json(result(2))
    assert summarize(client.get_results().first) == ("executed-twice", "client", True)


@pytest.mark.parametrize(("is_answered", "expected"), [(True, "recovered"), (False, "gave-up")])
def test_equal_parallel_calls_that_are_each_retried_once_are_not_executed_twice(client, is_answered, expected):
    for response in [client.post(call(request_id)) for request_id in (1, 2, 3)]:
        reject(response)
    client.renew_by_refresh()
    streams = {request_id: client.post(call(request_id)).stream(prime(f"p{request_id}")) for request_id in (4, 5, 6)}
    for request_id, stream in streams.items():
        if is_answered:
            stream.send(event(result(request_id), id=f"r{request_id}")).end()
        else:
            stream.end("client", clean=False)
    assert [outcome.result for outcome in client.get_results().outcomes] == [expected] * 3


def test_lost_retry_that_is_repeated_is_executed_twice(client):
    reject(client.post(call(1)))
    client.renew_by_refresh().post(call(2)).stream().end(clean=False)
    client.post(call(3)).json(result(3))
    assert client.get_results().first.result == "executed-twice"


@pytest.mark.parametrize(
    ("rejection", "react", "expected"),
    [
        (EXPIRED, lambda client: None, "no refresh or login was observed"),
        (EXPIRED, Client.renew_by_refresh, "the client refreshed its token, and got no further"),
        (EXPIRED, lambda client: client.start_refresh().injected(503), "refresh request got HTTP 503 from the proxy"),
        (INSUFFICIENT_SCOPE, Client.renew_by_refresh, "only refreshed its token, which adds no scope"),
    ],
)
def test_exit_without_retry_is_gave_up_with_the_last_step(client, rejection, react, expected):
    reject(client.post(call(1)), rejection)
    react(client)
    results = client.exit(1).get_results()
    assert (summarize(results.first), results.findings) == (("gave-up", None, False), {})
    assert expected in results.first.detail


@pytest.mark.parametrize(
    ("attempt_count", "pause_seconds", "is_loop"), [(8, 0.1, True), (7, 0.1, False), (8, 4, False)]
)
def test_many_quick_rejected_retries_are_a_loop(client, attempt_count, pause_seconds, is_loop):
    for request_id in range(1, attempt_count + 1):
        reject(client.wait(pause_seconds).post(call(request_id)), is_firing=request_id == 1)
    outcome = client.exit(1).get_results().first
    assert summarize(outcome) == (("gave-up", "client", True) if is_loop else ("gave-up", None, False))
    assert ("looped" in outcome.detail) == is_loop


def test_many_parallel_rejections_are_not_a_loop(client):
    for response in [client.post(call(request_id)) for request_id in range(1, 12)]:
        reject(response)
    assert {summarize(outcome) for outcome in client.exit(1).get_results().outcomes} == {("gave-up", None, False)}


def test_many_quick_failed_token_requests_are_a_loop(client):
    for _ in range(8):
        client.start_refresh().injected(503)
    results = client.get_results()
    assert (summarize(results.first), results.findings) == (("gave-up", "client", True), {})
    assert "looped, with 8 failed OAuth requests" in results.first.detail


def test_sweep_kills_client_once_its_loop_exceeds_reconnect_deadline(client):
    activity, verdicts = ActivityTracker(client.audit, client.clock[0]), []
    for request_id in range(1, 13):
        reject(client.post(call(request_id)), is_firing=request_id == 1)
        verdicts.append(is_hung(client.audit, activity, 0, client.clock[0]))
        client.wait(1)
    assert verdicts == [False] * 10 + [True] * 2


@pytest.mark.parametrize(
    ("react", "expected"),
    [
        (lambda client: None, ("silent", None, False)),
        (lambda client: client.get_resource_metadata().get_server_metadata(), ("silent", None, False)),
        (lambda client: client.start_refresh().fault("stall:endpoint=token", "slows"), ("silent", None, False)),
        (Client.renew_by_refresh, ("silent", "client", True)),
    ],
)
def test_silence_is_a_hang_only_after_client_has_new_token(client, react, expected):
    reject(client.post(call(1)))
    react(client)
    assert summarize(client.wait(15).exit(None).get_results().first) == expected


def test_wait_for_slow_token_endpoint_is_not_silence(client):
    reject(client.post(call(1)))
    refresh = client.start_refresh().fault("delay:endpoint=token,for=5s", "slows")
    client.wait(5)
    refresh.end("client", clean=False)
    assert list(map(summarize, client.exit(1).get_results().outcomes)) == [("gave-up", None, False)] * 2


def test_login_after_failed_refresh_recovers_both_faults(client):
    reject(client.post(call(1)))
    client.start_refresh().injected(503)
    client.renew_by_login().post(call(2)).json(result(2))
    results = client.get_results()
    assert ([outcome.result for outcome in results.outcomes], results.findings) == (["recovered"] * 2, {})
    assert results.outcomes[1].detail == "the client logged in again"


def test_client_that_keeps_valid_token_after_failed_refresh_is_recovered(client):
    client.start_refresh().injected(503)
    client.post(call(1)).json(result(1))
    assert client.get_results().first.detail == "the client continued with its previous token"


def test_other_clients_token_does_not_recover_endpoint_fault(client):
    client.token = other_token = "o9Bv4Nc7Xm2Lk5Jh8Gf1Ds"
    client.post(call(1)).json(result(1))
    client.token = ACCESS_TOKEN
    reject(client.post(call(2)))
    client.start_refresh().injected(503)
    client.token = other_token
    client.post(call(3, name="other")).json(result(3))
    assert client.wait(5).get_results().outcomes[1].result == "gave-up"


def test_refusal_of_injected_scope_is_not_a_finding(client):
    reject(client.post(call(1)), INSUFFICIENT_SCOPE)
    form = {"grant_type": "client_credentials", "scope": "read write", "code": None, "code_verifier": None}
    results = client.request_token({"error": "invalid_scope"}, 400, **form).exit(1).get_results()
    assert (summarize(results.first), results.findings) == (("gave-up", None, False), {})
    assert results.first.detail.endswith('the token request got "invalid_scope"')


def test_endpoint_fault_is_in_the_timeline_lane_of_its_login(client):
    buffer = Reporter(client.audit, Settings(), format="html").timeline.buffer
    rows, add_row = [], buffer.add_row
    buffer.add_row = lambda row: rows.append(row) or add_row(row)
    client.start_refresh().injected(503)
    lanes = {row[5]: row[2:4] for row in rows}
    assert lanes["status:code=503"] == lanes["OAuth refresh"]


def test_rejected_code_after_lost_token_response_is_not_a_finding():
    conversation = OAuthConversation().discover_endpoints().register_client().request_authorization()
    parameters = {"grant_type": "authorization_code", "code": "Zk3q9XbT1mVa7RcY", "code_verifier": "v" * 43}
    response = conversation.start_token_request(**parameters).fault("lose-response:endpoint=token")
    response.head(200, view="sent").send(b'{"access_token": "t5Yh8Nb2Vc6Xz9Lk"}', view="sent").end(view="sent")
    response.end("proxy", clean=False, view="handed")
    conversation.request_token({"error": "invalid_grant"}, 400).wait(5)
    assert conversation.get_findings() == {}
    assert summarize(conversation.get_outcomes()[0]) == ("gave-up", None, False)
