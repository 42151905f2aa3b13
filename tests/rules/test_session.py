import pytest

from mcp_audit.observations.types import CommandExit
from support.conversation import (
    SESSION,
    STATELESS_REVISION,
    Conversation,
    call,
    error,
    initialize,
    initialized,
    result,
    to_stateless,
)
from support.resuming import cancel_call, resume_call, start_call

NO_SESSION_ID_HEADER = {"mcp-session-id": None}
NEW_SESSION_ID = "c41b7e02-58aa-4d13-b6f7-90e3d2a1c857"


@pytest.fixture
def conversation():
    return Conversation().handshake()


def complete_call(conversation, id, **options):
    conversation.post(call(id), **options).json(result(id))
    return conversation


def test_valid_session_lifecycle_has_no_findings(conversation):
    complete_call(conversation, 1).delete().status(204)
    conversation.post(call(2)).status(404)
    conversation.feed(CommandExit, 0)
    assert conversation.get_findings() == {}
    for rule_id in ("session-id-missing", "session-id-predictable", "terminated-session-served"):
        assert conversation.has_passed(rule_id)


# Issuing an ID


@pytest.mark.parametrize("invalid_character", [" ", "\x7f", "é"])
def test_id_with_invalid_character_is_reported(invalid_character):
    conversation = Conversation(session=SESSION.replace("-", invalid_character)).handshake()
    assert conversation.get_findings() == {"session-id-invalid-chars": "server"}


@pytest.mark.parametrize("id", [None, "!~" + SESSION, "eyJhbGciOiJIUzI1NiJ9.eyJzIjoxfQ.c2ln+/=="])
def test_absent_or_visible_ascii_id_is_legal(id):
    assert complete_call(Conversation(session=id).handshake(), 1).get_findings() == {}


@pytest.mark.parametrize("ids", [[""], ["abc12"], ["session-000041", "session-000042"], [SESSION, SESSION]])
def test_empty_short_sequential_or_reissued_id_is_predictable(ids):
    conversation = Conversation()
    for index, id in enumerate(ids):
        complete_call(conversation.add_client(id, agent=str(index)).handshake(), 1)
    assert conversation.get_findings() == {"session-id-predictable": "server"}


def test_random_ids_with_shared_prefix_are_legal():
    conversation = Conversation(session="replica-1:" + SESSION).handshake()
    assert conversation.add_client("replica-1:" + NEW_SESSION_ID).handshake().get_findings() == {}


def test_response_with_different_id_is_reported(conversation):
    conversation.post(call(1)).json(result(1), headers={"mcp-session-id": NEW_SESSION_ID})
    assert conversation.get_findings() == {"session-id-changed": "server"}


def test_id_issued_after_handshake_is_reported():
    conversation = Conversation(session=None).handshake()
    conversation.post(call(1)).json(result(1), headers={"mcp-session-id": NEW_SESSION_ID})
    assert conversation.get_findings() == {"session-id-changed": "server"}


def test_echoed_id_and_new_id_for_new_handshake_are_legal(conversation):
    conversation.post(call(1)).json(result(1), headers={"mcp-session-id": SESSION})
    assert complete_call(conversation.add_client(NEW_SESSION_ID, agent="one").handshake(), 1).get_findings() == {}


def test_polling_without_session_id_is_reported():
    conversation = Conversation(session=None).handshake()
    start_call(conversation, retry=0).end()
    resume_call(conversation)
    assert conversation.get_findings() == {"session-id-not-issued": "server"}


@pytest.mark.parametrize("case", ["proxy cut", "credentials", "unobserved handshake"])
def test_resume_without_session_id_is_legal_in_exempt_cases(case):
    conversation = Conversation(session=None)
    if case != "unobserved handshake":
        conversation.handshake()
    response = start_call(conversation, retry=0)
    response.cut() if case == "proxy cut" else response.end()
    conversation.get("b", {"authorization": "Bearer abcdefghij"} if case == "credentials" else None).stream()
    assert conversation.get_findings() == {}


# Sending the ID


@pytest.mark.parametrize("http_method", ["POST", "GET", "DELETE"])
def test_request_without_issued_id_is_reported(conversation, http_method):
    response = (
        conversation.post(call(1), NO_SESSION_ID_HEADER)
        if http_method == "POST"
        else conversation.get(None, NO_SESSION_ID_HEADER)
        if http_method == "GET"
        else conversation.delete(NO_SESSION_ID_HEADER)
    )
    response.status(400)
    assert conversation.wait(10).get_findings() == {"session-id-missing": "client"}


def test_request_with_altered_id_is_reported():
    conversation = Conversation()
    conversation.post(initialize(), NO_SESSION_ID_HEADER).json(initialized(), headers={"mcp-session-id": SESSION})
    conversation.post(call(1), {"mcp-session-id": SESSION.upper()}).status(404)
    assert conversation.get_findings() == {"session-id-missing": "client"}


@pytest.mark.parametrize(
    "case", ["another client", "2026", "a preflight", "two identical clients", "stripped by fault"]
)
def test_request_without_id_is_legal_in_exempt_cases(case):
    conversation = Conversation()
    if case == "stripped by fault":
        handshake_response = conversation.post(initialize(), NO_SESSION_ID_HEADER).fault("strip", "alters")
        handshake_response.json(initialized(), headers={"mcp-session-id": SESSION})
    else:
        conversation.handshake()
    if case == "2026":
        conversation.add_client(None, agent="one", revision=STATELESS_REVISION).post(to_stateless(call(1))).json(
            to_stateless(result(1))
        )
    elif case == "a preflight":
        conversation.http("OPTIONS", headers=NO_SESSION_ID_HEADER).status(204)
    else:
        if case == "two identical clients":
            conversation.add_client(agent="one").handshake()
        sender = conversation.add_client(None, agent="two" if case == "another client" else "one")
        sender.post(call(1), connection="another").status(400)
    assert conversation.wait(10).get_findings() == {}


@pytest.mark.parametrize(
    ("status", "is_violation"), [(404, True), (500, True), (400, False), (403, False), (200, False)]
)
def test_404_or_500_for_request_without_id_is_reported(conversation, status, is_violation):
    response = conversation.add_client(None).post(call(1), intent="no-session")
    response.json(result(1)) if status == 200 else response.status(status)
    assert conversation.get_findings().get("sessionless-request-not-400") == ("server" if is_violation else None)


# After DELETE


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (200, "terminated-session-served"),
        (400, "terminated-session-wrong-status"),
        (404, None),
        (403, None),
        (429, None),
    ],
)
def test_request_in_deleted_session_requires_404(conversation, status, expected):
    conversation.delete().status(200)
    response = conversation.post(call(1))
    response.json(result(1)) if status == 200 else response.status(status)
    assert conversation.wait(10).get_findings() == ({expected: "server"} if expected else {})


@pytest.mark.parametrize("status", [200, 400])
def test_request_racing_delete_has_no_findings(conversation, status):
    delete, response = conversation.delete(), conversation.post(call(1))
    delete.status(200)
    response.json(result(1)) if status == 200 else response.status(status)
    assert conversation.wait(10).get_findings() == {}


def test_session_may_be_served_after_rejected_delete(conversation):
    conversation.delete().status(405)
    assert complete_call(conversation, 1).get_findings() == {}


def test_serving_after_delete_is_legal_without_issued_id():
    conversation = Conversation()
    conversation.delete().status(200)
    assert complete_call(conversation, 1).get_findings() == {}


def test_malformed_request_in_deleted_session_reports_only_client(conversation):
    conversation.delete().status(200)
    conversation.post(b"{").status(400)
    assert conversation.get_findings() == {"message-not-json": "client"}


@pytest.mark.parametrize(
    ("status", "is_violation"), [(400, True), (500, True), (405, False), (403, False), (404, False)]
)
def test_400_or_500_for_delete_is_reported(conversation, status, is_violation):
    conversation.delete().status(status)
    assert conversation.get_findings() == ({"delete-status-unexpected": "server"} if is_violation else {})


def test_404_for_delete_of_live_session_is_reported(conversation):
    conversation.delete().status(404)
    assert complete_call(conversation, 1).get_findings() == {"delete-status-unexpected": "server"}


def test_404_for_second_delete_is_legal(conversation):
    conversation.delete().status(200)
    conversation.delete().status(404)
    assert conversation.get_findings() == {}


def test_client_exit_without_delete_is_reported(conversation):
    complete_call(conversation, 1).feed(CommandExit, 0)
    assert conversation.get_findings() == {"session-not-deleted": "client"}


@pytest.mark.parametrize(
    "case", ["failed", "killed", "405", "404", "404 for GET", "stateless", "capture ended", "ID never arrived"]
)
def test_missing_delete_is_legal_in_exempt_cases(case):
    conversation = Conversation(session=None) if case == "stateless" else Conversation()
    if case == "ID never arrived":
        conversation.post(initialize(), NO_SESSION_ID_HEADER).head(
            200, {"mcp-session-id": NEW_SESSION_ID}, "sent"
        ).cut()
    conversation.handshake()
    if case in ("405", "ID never arrived"):
        conversation.delete().status(405)
    elif "404" in case:
        (conversation.post(call(1)) if case == "404" else conversation.get()).injected(404)
    if case != "capture ended":
        conversation.feed(CommandExit, {"failed": 1, "killed": None}.get(case, 0))
    assert conversation.get_findings() == {}


# After 404


@pytest.mark.parametrize("is_injected", [True, False])
@pytest.mark.parametrize(("delay_seconds", "connection"), [(0, None), (1, "another")])
def test_session_reuse_after_404_is_reported(conversation, is_injected, delay_seconds, connection):
    for id in (1, 2):
        response = conversation.wait(delay_seconds).post(call(id), connection=connection if id == 2 else None)
        response.injected(404) if is_injected else response.status(404)
    assert conversation.get_findings() == {"expired-session-reused": "client"}


def test_initialize_with_expired_id_is_reported(conversation):
    conversation.post(call(1)).status(404)
    conversation.post(initialize()).status(404)
    assert conversation.get_findings() == {"expired-session-reused": "client"}


@pytest.mark.parametrize("case", ["in flight", "raced", "queued", "cleaning up", "stopping"])
def test_racing_request_or_delete_after_404_is_legal(conversation, case):
    first = conversation.post(call(1))
    second = conversation.post(call(2)) if case == "in flight" else None
    first.status(404)
    if case in ("raced", "queued"):
        second = conversation.post(call(2), connection="another" if case == "raced" else None)
    elif case == "cleaning up":
        conversation.wait(1).delete().status(404)
    if second:
        second.status(404)
    if case == "queued":
        complete_call(conversation.add_client(NEW_SESSION_ID, agent="one").handshake(), 1)
    assert conversation.wait(10).get_findings() == {}


def test_cancellation_after_404_is_legal(conversation):
    conversation.post(call(1)).injected(404)
    assert cancel_call(conversation.wait(1)).get_findings() == {}


def test_session_served_after_404_is_flapping(conversation):
    for id in (1, 2, 4):
        conversation.wait(3).post(call(id)).status(404)
        if id == 2:
            complete_call(conversation.wait(3), 3)
    assert conversation.wait(10).get_findings() == {"session-flapping": "server"}
    [finding] = conversation.audit.findings.get_active_findings()
    assert {evidence.text.split("\n")[0] for evidence in finding.evidence if evidence.kind == "response"} == {
        "HTTP 200",
        "HTTP 404",
    }


def test_injected_404_is_not_flapping(conversation):
    conversation.post(call(1)).injected(404)
    assert complete_call(conversation.wait(1), 2).get_findings() == {"expired-session-reused": "client"}


@pytest.mark.parametrize("case", ["GET", "overlap", "unknown method", "wrong path"])
def test_unrelated_or_overlapping_404_does_not_end_session(conversation, case):
    overlapping = conversation.post(call(9))
    if case == "GET":
        conversation.get().status(404)
    elif case == "unknown method":
        conversation.post(call(1)).json(error(1, -32601), 404)
    else:
        conversation.post(call(1), url=conversation.url + "/x" if case == "wrong path" else None).status(404)
    overlapping.json(result(9))
    if case != "overlap":
        complete_call(conversation.wait(1), 2)
    assert conversation.get_findings().keys().isdisjoint({"session-flapping", "expired-session-reused"})
