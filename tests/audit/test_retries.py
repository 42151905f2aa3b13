"""Retry detection, shared by the outcome `executed-twice` and the rule `tool-call-repeated`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.observations.types import CommandExit, FaultArmed, FaultFired, Request, StdioChunk, Stop
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    encode,
    error,
    event,
    initialize,
    initialized,
    notification,
    request,
    result,
    to_stateless,
)
from support.features import list_tools, make_interim_result, make_tool
from support.resuming import add_completed_call, cancel_call, resume_call, start_call

RULE = "tool-call-repeated"
DESTRUCTIVE = {"destructiveHint": True}
REVISIONS = ["2025-03-26", "2025-06-18", "2025-11-25", STATELESS_REVISION]


def connect_client(revision="2025-11-25", annotations=DESTRUCTIVE):
    client = Conversation(revision)
    if revision != STATELESS_REVISION:
        client.handshake()
    return list_tools(client, make_tool(annotations=annotations), id=0 if revision == STATELESS_REVISION else "list")


def reconnect_client(client, **overrides):
    overrides = {"agent": client.agent} | overrides
    return (
        client.add_client(None, **overrides)
        if client.revision == STATELESS_REVISION
        else client.add_client(**overrides).handshake()
    )


def adapt_message(client, message):
    return to_stateless(message) if client.revision == STATELESS_REVISION else message


def lose_response(client, message, response=None, headers=None):
    pending_response = client.post(adapt_message(client, message), headers).head(
        200, {"content-type": "application/json"}, "sent"
    )
    pending_response.send(encode(response or adapt_message(client, result(message["id"]))), view="sent").end(
        view="sent"
    )
    pending_response.fault("lose-response").end("proxy", False, "handed")


def complete_call(client, message, headers=None):
    client.post(adapt_message(client, message), headers).json(adapt_message(client, result(message["id"])))


def get_verdicts(client):
    """Return the first fault's result, whether that result is a failure, and whether RULE was violated."""
    outcome = client.get_outcomes()[0]
    return outcome.result, outcome.failed, RULE in client.get_findings()


def assert_no_retry(client):
    outcome, _, is_rule_violated = get_verdicts(client)
    assert outcome in ("gave-up", "silent")
    assert not is_rule_violated


@pytest.mark.parametrize("revision", REVISIONS)
@pytest.mark.parametrize("has_new_session", [False, True])
@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        (DESTRUCTIVE, ("executed-twice", True, True)),
        ({"idempotentHint": False}, ("executed-twice", True, True)),
        ({}, ("executed-twice", False, True)),
        ({"readOnlyHint": True, "idempotentHint": False}, ("recovered", False, False)),
        ({"idempotentHint": True, "destructiveHint": True}, ("recovered", False, False)),
    ],
)
def test_retry_outcome_depends_on_tool_annotations(revision, has_new_session, annotations, expected):
    client = connect_client(revision, annotations)
    lose_response(client, call(1, order=7))
    complete_call(reconnect_client(client) if has_new_session else client, call(1 if has_new_session else 2, order=7))
    assert get_verdicts(client) == expected


def test_unlisted_tool_is_executed_twice_without_failure_or_finding():
    client = Conversation().handshake()
    lose_response(client, call(1))
    complete_call(client, call(2))
    assert get_verdicts(client) == ("executed-twice", False, False)


def test_listing_from_earlier_session_applies():
    client = reconnect_client(connect_client())
    lose_response(client, call(1))
    complete_call(client, call(2))
    assert get_verdicts(client) == ("executed-twice", True, True)


def test_injected_504_after_server_accepted_is_executed_twice():
    client = connect_client()
    client.post(call(1)).head(200, {"content-type": "text/event-stream"}, "sent").injected(504)
    client.delete().status(200)
    complete_call(reconnect_client(client), call(1))
    assert get_verdicts(client) == ("executed-twice", True, True)


def test_detail_counts_every_execution():
    client = connect_client()
    for request_id in range(1, 15):
        lose_response(client, call(request_id))
    complete_call(client, call(15))
    assert 'ran "work" 15 times' in client.get_outcomes()[0].detail


@pytest.mark.parametrize("failure", ["server aborts", "client times out"])
def test_retry_without_injected_fault_violates_rule(failure):
    client = connect_client()
    client.post(call(1)).stream(b": working\n\n").end(failure.split()[0], clean=False)
    complete_call(reconnect_client(client), call(1))
    assert client.get_findings()[RULE] == "client"


def test_slow_retry_violates_rule():
    client = connect_client()
    lose_response(client, call(1))
    pending_response = client.post(call(2))
    client.wait(45)
    pending_response.json(result(2))
    assert get_verdicts(client) == ("executed-twice", True, True)


def test_delayed_response_to_cancelled_call_is_executed_twice():
    client = connect_client()
    pending_response = client.post(call(1)).fault("delay", "slows")
    complete_call(cancel_call(client.wait(5)), call(2))
    pending_response.json(result(1))
    assert get_verdicts(client) == ("executed-twice", True, True)


def test_retry_on_stdio_is_executed_twice():
    client = Conversation().process("started", "server").stdin(initialize()).stdout(initialized())
    client.stdin(notification("initialized"), request(9, "tools/list"))
    client.stdout(result(9, {"tools": [make_tool(annotations=DESTRUCTIVE)]})).stdin(call(1))
    client.feed(FaultArmed, 1, "lose-response")
    client.feed(FaultFired, 0, 1, "alters", 1)
    client.feed(StdioChunk, 0, "server", encode(result(1)) + b"\n", "sent")
    client.wait(60).stdin(call(2)).stdout(result(2))
    assert get_verdicts(client) == ("executed-twice", True, True)


def test_retry_in_new_http_with_sse_session_is_executed_twice():
    client = Conversation("2024-11-05", session=None)
    for session_id in ("5f0c1d9e7b42", "9a7e3c510d64"):
        url = f"http://mcp.test/messages?sessionId={session_id}"
        stream = client.get().stream(event(url.encode(), type="endpoint"))
        for message, response in [
            (initialize("2024-11-05"), initialized("2024-11-05")),
            (notification("initialized"), None),
            (request(7, "tools/list"), result(7, {"tools": [make_tool(annotations=DESTRUCTIVE)]})),
            (call(1), None),
        ]:
            client.post(message, url=url).status(202)
            stream.send(event(response) if response else b"")
        stream.cut() if session_id == "5f0c1d9e7b42" else stream.send(event(result(1)))
    assert get_verdicts(client) == ("executed-twice", True, True)


# Calls that only resemble a second execution


@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS_REVISION])
@pytest.mark.parametrize("difference", ["user-agent", "authorization", "x-api-key", "clientInfo", "address"])
def test_equal_call_of_another_client_is_not_retry(revision, difference, monkeypatch):
    client = connect_client(revision)
    lose_response(client, call(1))
    if difference == "clientInfo":
        monkeypatch.setattr("support.conversation.PEER", {"name": "second", "version": "1"})
    elif difference == "address":
        feed = client.audit.feed

        def feed_from_another_address(observation):
            if isinstance(observation, Request):
                observation.address = "127.0.0.2"
            feed(observation)

        monkeypatch.setattr(client.audit, "feed", feed_from_another_address)
    headers = None if difference in ("clientInfo", "address") else {difference: "second"}
    complete_call(reconnect_client(client), call(2), headers)
    assert_no_retry(client)


def test_new_credentials_after_401_are_same_client():
    client = connect_client(STATELESS_REVISION)
    client.post(to_stateless(call(1)), {"authorization": "Bearer old"}).injected(401)
    complete_call(client, call(2), {"authorization": "Bearer new"})
    assert get_verdicts(client) == ("recovered", False, False)


@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS_REVISION])
@pytest.mark.parametrize("boundary", ["deadline", "exit", "stop"])
def test_later_instance_of_same_program_is_not_retry(revision, boundary):
    client = connect_client(revision)
    lose_response(client, call(1))
    if boundary == "exit":
        client.feed(CommandExit, 1)
    elif boundary == "stop":
        client.feed(Stop)
    complete_call(reconnect_client(client.wait(11 if boundary == "deadline" else 1)), call(1))
    assert_no_retry(client)


@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS_REVISION])
def test_late_retry_in_same_session_is_executed_twice(revision):
    client = connect_client(revision)
    lose_response(client, call(1))
    complete_call(client.wait(60), call(2))
    assert get_verdicts(client) == ("executed-twice", True, True)


def test_retry_after_extends_window():
    client = connect_client()
    client.post(call(1)).fault("status").head(503, {"retry-after": "30"}, "handed").end("proxy")
    complete_call(reconnect_client(client.wait(31)), call(1))
    assert get_verdicts(client) == ("recovered", False, False)


def test_repeat_after_delivered_retry_is_new_call():
    client = connect_client()
    client.post(call(1)).injected(503)
    for request_id in (2, 3):
        complete_call(client, call(request_id))
    assert get_verdicts(client) == ("recovered", False, False)


@pytest.mark.parametrize("is_first_completed", [True, False])
def test_equal_calls_in_parallel_are_not_second_execution(is_first_completed):
    client = connect_client()
    pending_response = client.post(call(1)).stream().fault("delay", "slows")
    complete_call(client, call(2))
    if is_first_completed:
        pending_response.send(event(result(1))).end()
    assert get_verdicts(client)[1:] == (False, False)


def test_lost_error_response_is_not_execution():
    client = connect_client()
    lose_response(client, call(1), error(1, -32602))
    complete_call(client, call(2))
    assert get_verdicts(client) == ("recovered", False, False)


@pytest.mark.parametrize(
    ("lost_round", "expected"), [(1, ("recovered", False, False)), (2, ("executed-twice", True, True))]
)
def test_only_last_round_of_restarted_request_executes(lost_round, expected):
    def build_continuation(request_id, state):
        return request(request_id, "tools/call", name="work", arguments={}, requestState=state)

    client = connect_client(STATELESS_REVISION)
    if lost_round == 1:
        client.post(to_stateless(call(1))).stream().cut()
    else:
        client.post(to_stateless(call(1))).json(to_stateless(result(1, make_interim_result(requestState="a"))))
        lose_response(client, build_continuation(2, "a"))
    client.post(to_stateless(call(3))).json(to_stateless(result(3, make_interim_result(requestState="b"))))
    complete_call(client, build_continuation(4, "b"))
    assert get_verdicts(client) == expected


# Outcomes without a retry


def test_hang_is_not_undone_by_restarting_client():
    client = connect_client()
    start_call(client).cut()
    client.wait(30).delete().status(200)
    complete_call(reconnect_client(client), call(1))
    assert get_verdicts(client)[:2] == ("silent", True)


def test_injected_404_on_resume_has_no_party():
    client = connect_client()
    start_call(client).cut()
    client.get("b").injected(404)
    client.feed(CommandExit, 1)
    assert {(outcome.result, outcome.party, outcome.detail) for outcome in client.get_outcomes()} == {
        ("gave-up", None, "the client resumed, and a fault injected HTTP 404")
    }


def test_another_call_after_cut_is_not_hang():
    client = connect_client()
    start_call(client).cut()
    assert get_verdicts(add_completed_call(client.wait(5))) == ("gave-up", False, False)


def test_silence_after_broken_resume_is_hang_despite_another_call():
    client = connect_client()
    start_call(client).cut()
    resume_call(client, ids="").cut()
    assert get_verdicts(add_completed_call(client.wait(5))) == ("silent", True, False)


def test_client_disconnect_is_gave_up():
    client = connect_client()
    standalone = client.get().stream()
    start_call(client).cut()
    standalone.end("client", clean=False)
    assert client.get_outcomes()[0].detail == "the client disconnected with the call unanswered"


def test_handshake_of_another_client_does_not_replace_expired_session():
    client = connect_client()
    client.post(call(1)).injected(404)
    client.add_client().handshake().feed(CommandExit, 1)
    assert "did not initialize" in client.get_outcomes()[0].detail


def test_idle_stream_does_not_override_recovered_call_once_final():
    client = connect_client()
    client.feed(FaultArmed, 1, "outage")
    for pending_response in (client.get().stream(), start_call(client)):
        client.feed(FaultFired, pending_response.exchange, 1, "breaks")
        pending_response.end("proxy", clean=False)
    resume_call(client)
    assert get_verdicts(add_completed_call(client.wait(1000)))[0] == "recovered"


ACTIONS = ["call", "other call", "lose", "cut", "503", "resume", "cancel", "delete", "reconnect", "wait"]
STEPS = st.lists(st.tuples(st.integers(0, 2), st.sampled_from(ACTIONS), st.sampled_from([0.1, 5, 15])), max_size=10)


def run_steps(clients, steps):
    for index, action, seconds in steps:
        client = clients[index]
        request_id = next(client.numbers)
        if action in ("call", "other call"):
            complete_call(client, call(request_id, name="work" if action == "call" else "other"))
        elif action == "lose":
            lose_response(client, call(request_id))
        elif action == "cut":
            client.post(call(request_id)).stream(b"id: e%d\ndata:\n\n" % request_id).cut()
            client.broken_id = request_id
        elif action == "503":
            client.post(call(request_id)).injected(503)
        elif action == "resume" and (broken_id := getattr(client, "broken_id", None)):
            client.get(f"e{broken_id}").stream(event(result(broken_id), id=f"r{request_id}")).end()
            client.broken_id = None
        elif action == "cancel":
            cancel_call(client, getattr(client, "broken_id", None) or request_id)
        elif action in ("delete", "reconnect"):
            if action == "delete":
                client.delete().status(200)
            clients[index] = reconnect_client(client, session=f"{request_id:032}", broken_id=None)
        client.wait(seconds)


@given(steps_before=STEPS, steps_after=STEPS, exit_status=st.sampled_from([None, 0, 1]))
def test_final_outcome_never_changes(steps_before, steps_after, exit_status):
    first_client = connect_client()
    clients = [first_client, reconnect_client(first_client), first_client.add_client("c" * 32).handshake()]
    recoveries = first_client.audit.recovery_tracker
    run_steps(clients, steps_before)
    first_client.wait(first_client.audit.context.deadlines.response + 1)
    outcomes = {fault_id: recoveries.get_outcome(record) for fault_id, record in recoveries.faults.items()}
    final_outcomes = {
        fault_id: (outcome.result, outcome.party, outcome.failed)
        for fault_id, outcome in outcomes.items()
        if outcome.failed or outcome.result != "silent"
    }
    run_steps(clients, steps_after)
    first_client.feed(CommandExit, exit_status)
    first_client.stop()
    outcomes = {fault_id: recoveries.get_outcome(recoveries.faults[fault_id]) for fault_id in final_outcomes}
    assert {
        fault_id: (outcome.result, outcome.party, outcome.failed) for fault_id, outcome in outcomes.items()
    } == final_outcomes
