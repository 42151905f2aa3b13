import pytest

from mcp_audit.capture.merging import merge_observations
from mcp_audit.observations.types import CommandExit, FaultArmed, FaultFired, StdioChunk, Stop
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
    result,
    to_stateless,
)
from support.resuming import (
    EVENTS,
    LOG,
    SplitViewConversation,
    add_completed_call,
    cancel_call,
    cut_and_withhold,
    encode_events,
    resume_call,
    start_call,
)

RECOVERED = ("recovered", None, False)
EXECUTED_TWICE = ("executed-twice", None, False)
GAVE_UP = ("gave-up", None, False)
UNDECIDED = ("silent", None, False)
CLIENT_HUNG = ("silent", "client", True)
SERVER_HUNG = ("silent", "server", True)


@pytest.fixture(params=[Conversation, SplitViewConversation])
def conversation(request):
    return request.param().handshake()


def get_first_outcome(conversation, expected_detail=""):
    """Return (result, party, failed) of the first fault, and assert that its detail contains `expected_detail`."""
    outcome = conversation.get_outcomes()[0]
    assert expected_detail in outcome.detail
    return outcome.result, outcome.party, outcome.failed


def cut_unresumable_call(conversation):
    return conversation.post(call(1)).stream().cut()


def test_unfired_fault_is_not_triggered(conversation):
    conversation.feed(FaultArmed, 1, "cut:after=9")
    start_call(conversation, "abz").end()
    assert get_first_outcome(conversation) == ("not-triggered", None, False)


def test_single_resume_is_recovered(conversation):
    cut_and_withhold(conversation, "c")
    resume_call(conversation, "b", "cz")
    assert get_first_outcome(conversation.wait(60), "resumed once") == RECOVERED


def test_resume_after_each_cut_is_recovered(conversation):
    start_call(conversation).cut()
    resume_call(conversation, "b", "c").cut()
    resume_call(conversation, "c", "z")
    assert [(outcome.result, outcome.detail) for outcome in conversation.get_outcomes()] == [
        ("recovered", "the client resumed 2 times and got its answer")
    ] * 2


def test_duplicate_of_in_flight_event_is_recovered(conversation):
    start_call(conversation, "abc").cut()
    resume_call(conversation, "b", "cz")
    assert get_first_outcome(conversation) == RECOVERED


def test_cut_after_response_is_recovered(conversation):
    start_call(conversation, "abz").cut()
    assert get_first_outcome(conversation.wait(60)) == RECOVERED


def test_retry_after_503_is_recovered(conversation):
    conversation.post(call(1)).injected(503)
    conversation.wait(5).post(call(2)).json(result(2))
    assert get_first_outcome(conversation, "again") == RECOVERED


def test_new_session_after_404_is_recovered(conversation):
    conversation.post(call(1)).injected(404)
    conversation.add_client(agent="one").handshake().post(call(1)).json(result(1))
    assert get_first_outcome(conversation) == RECOVERED


def test_equal_call_of_other_client_is_gave_up(conversation):
    other = conversation.add_client().handshake()
    cut_unresumable_call(conversation)
    other.post(call(1)).json(result(1))
    conversation.feed(CommandExit, 1)
    assert get_first_outcome(conversation) == GAVE_UP


@pytest.mark.parametrize("should_retry", [True, False])
def test_cut_stateless_call_is_executed_twice_only_if_retried(should_retry):
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(1))).stream(event(LOG, id="b")).cut()
    if should_retry:
        conversation.post(to_stateless(call(2))).json(to_stateless(result(2)))
    conversation.feed(CommandExit, int(not should_retry))
    assert get_first_outcome(conversation) == (EXECUTED_TWICE if should_retry else GAVE_UP)


@pytest.mark.parametrize("should_reopen", [True, False])
def test_cut_standalone_stream_is_recovered_only_if_reopened(conversation, should_reopen):
    conversation.get().stream().cut()
    if should_reopen:
        conversation.get().stream()
    assert get_first_outcome(conversation.wait(60)) == (RECOVERED if should_reopen else GAVE_UP)


# Wrong data


@pytest.mark.parametrize(
    ("replayed_ids", "expected_detail"), [("dz", "lost: c"), ("bcdz", "repeated: b"), ("dcz", "reordered: d")]
)
def test_incorrect_replay_is_server_wrong_data(conversation, replayed_ids, expected_detail):
    cut_and_withhold(conversation, "cd")
    conversation.get("b").stream(*(EVENTS[id] for id in replayed_ids)).end()
    assert get_first_outcome(conversation, expected_detail) == ("wrong-data", "server", True)


def test_replay_from_other_stream_is_server_wrong_data(conversation):
    start_call(conversation).cut()
    add_completed_call(conversation).get("b").stream(event(result(2), id="r2"), encode_events("cz")).end()
    assert get_first_outcome(conversation, "foreign") == ("wrong-data", "server", True)


def test_duplicates_after_stale_cursor_are_client_wrong_data(conversation):
    start_call(conversation, "abc").fault().end("proxy")
    resume_call(conversation, "a", "bcz")
    assert get_first_outcome(conversation, "repeated: b") == ("wrong-data", "client", True)


def test_cursor_from_partial_event_is_client_wrong_data():
    conversation = SplitViewConversation().handshake()
    start_call(conversation).send(EVENTS["c"], view="sent").send(EVENTS["c"][:20], view="handed").cut()
    resume_call(conversation, "c", "dz")
    assert get_first_outcome(conversation, "lost: c") == ("wrong-data", "client", True)


def test_fault_with_several_firings_has_worst_outcome(conversation):
    conversation.feed(FaultArmed, 99, "cut:times=all")
    for client, replayed_ids in ((conversation, "dz"), (conversation.add_client().handshake(), "cdz")):
        response = start_call(client).send(encode_events("cd"), view="sent")
        client.feed(FaultFired, response.exchange, 99, "breaks")
        response.end("proxy", clean=False)
        resume_call(client, "b", replayed_ids)
    assert get_first_outcome(conversation) == ("wrong-data", "server", True)


# Gave up


def test_rejected_resume_is_server_failure(conversation):
    start_call(conversation).cut()
    conversation.get("b").status(400)
    assert get_first_outcome(conversation, "resume-refused") == ("gave-up", "server", True)


def test_resume_after_transient_500_is_recovered(conversation):
    start_call(conversation).cut()
    conversation.get("b").status(500)
    resume_call(conversation.wait(1))
    assert get_first_outcome(conversation) == RECOVERED


def test_resume_rejected_with_405_is_gave_up_without_party(conversation):
    start_call(conversation).cut()
    conversation.get("b").status(405)
    conversation.feed(CommandExit, 1)
    assert get_first_outcome(conversation, "HTTP 405") == GAVE_UP


def test_cut_treated_as_cancellation_is_server_failure(conversation):
    start_call(conversation).cut()
    conversation.get("b").stream(event(error(1, -32800), id="z")).end()
    assert get_first_outcome(conversation) == ("gave-up", "server", True)


def test_next_call_after_unresumable_cut_is_gave_up(conversation):
    cut_unresumable_call(conversation)
    assert get_first_outcome(add_completed_call(conversation).wait(60), "never resumable") == GAVE_UP


def test_abandoned_resumable_stream_is_client_gave_up(conversation):
    start_call(conversation).cut()
    conversation.delete().status(200)
    assert get_first_outcome(conversation.wait(60)) == ("gave-up", "client", False)


def test_exit_without_new_session_after_404_is_client_gave_up(conversation):
    conversation.post(call(1)).injected(404)
    conversation.feed(CommandExit, 1)
    assert get_first_outcome(conversation, "did not initialize") == ("gave-up", "client", False)


def test_idle_client_after_http_error_is_gave_up(conversation):
    conversation.post(call(1)).injected(503)
    assert get_first_outcome(conversation.wait(60), "did not retry") == GAVE_UP


def test_retry_without_response_is_gave_up(conversation):
    for id in (1, 2):
        conversation.post(call(id)).injected(503)
    conversation.feed(CommandExit, 1)
    assert get_first_outcome(conversation, "failed too") == GAVE_UP


# Silence


def test_missing_resume_is_client_hang(conversation):
    start_call(conversation).cut()
    assert get_first_outcome(conversation.wait(8), "silent for 8.0 s") == CLIENT_HUNG


@pytest.mark.parametrize(("retry", "wait_seconds"), [(None, 1), (10_000, 8)])
def test_silence_below_deadline_is_undecided(conversation, retry, wait_seconds):
    start_call(conversation, retry=retry).cut()
    assert get_first_outcome(conversation.wait(wait_seconds), "too short") == UNDECIDED


@pytest.mark.parametrize("hang_indicator", ["a timeout", "killed", "a late exit", None])
def test_unresumable_stream_is_client_hang_only_after_timeout_or_exit(conversation, hang_indicator):
    cut_unresumable_call(conversation)
    conversation.wait(60)
    if hang_indicator == "a timeout":
        cancel_call(conversation)
    elif hang_indicator:
        conversation.feed(CommandExit, None if hang_indicator == "killed" else 1)
    assert get_first_outcome(conversation, "silent for 60.0 s") == (CLIENT_HUNG if hang_indicator else UNDECIDED)


@pytest.mark.parametrize("client_action", ["times out", "closes", "deletes", "is killed", "keeps waiting"])
def test_accepted_resume_without_response_is_server_hang(conversation, client_action):
    start_call(conversation).cut()
    response = resume_call(conversation, ids="c")
    conversation.wait(200 if client_action == "keeps waiting" else 5)
    if client_action == "times out":
        conversation.post(notification("cancelled", requestId=1, reason="Request timed out")).status(202)
    elif client_action == "deletes":
        conversation.delete().status(200)
        response.end()
        conversation.feed(CommandExit, 1)
    elif client_action != "keeps waiting":
        response.end("client", clean=False)
        conversation.feed(CommandExit, None if client_action == "is killed" else 1)
    assert get_first_outcome(conversation) == SERVER_HUNG


@pytest.mark.parametrize("should_cancel", [True, False])
def test_slow_tool_after_resume_is_undecided(conversation, should_cancel):
    start_call(conversation).cut()
    resume_call(conversation, ids="c")
    add_completed_call(conversation).wait(30)
    assert get_first_outcome(cancel_call(conversation) if should_cancel else conversation) == UNDECIDED


def test_disconnect_during_progress_is_gave_up(conversation):
    start_call(conversation).cut()
    response = resume_call(conversation, ids="")
    conversation.wait(30)
    response.send(encode_events("c")).end("client", clean=False)
    assert get_first_outcome(conversation) == GAVE_UP


@pytest.mark.parametrize("effect", ["slows", "alters"])
@pytest.mark.parametrize("should_time_out", [True, False])
def test_response_withheld_by_fault_has_no_party(conversation, effect, should_time_out):
    start_call(conversation).fault("any", effect).send(EVENTS["z"], view="sent")
    conversation.wait(30)
    if should_time_out:
        cancel_call(conversation)
    assert get_first_outcome(conversation) == (GAVE_UP if should_time_out else UNDECIDED)


def test_delayed_response_is_recovered(conversation):
    response = start_call(conversation).fault("delay", "slows")
    conversation.wait(30)
    response.send(EVENTS["z"]).end()
    conversation.feed(CommandExit, 0)
    assert get_first_outcome(conversation) == RECOVERED


@pytest.mark.parametrize(
    ("status", "expected"), [(0, RECOVERED), (1, ("gave-up", "client", False)), (None, CLIENT_HUNG)]
)
def test_reframed_response_outcome_depends_on_exit_status(conversation, status, expected):
    start_call(conversation).fault("reframe", "reframes").send(EVENTS["z"]).end()
    conversation.feed(CommandExit, status)
    assert get_first_outcome(conversation) == expected


def test_reopened_stream_is_recovered_when_rejected_resume_explains_hang(conversation):
    conversation.get().stream().cut()
    start_call(conversation).cut()
    conversation.get().stream()
    conversation.get("b").status(400)
    conversation.wait(10).feed(CommandExit, None)
    assert [(outcome.result, outcome.party) for outcome in conversation.get_outcomes()] == [
        ("recovered", None),
        ("gave-up", "server"),
    ]


def test_outage_with_resumed_call_and_idle_stream_is_recovered(conversation):
    conversation.feed(FaultArmed, 1, "outage")
    for response in (conversation.get().stream(), start_call(conversation)):
        conversation.feed(FaultFired, response.exchange, 1, "breaks")
        response.end("proxy", clean=False)
    resume_call(conversation)
    assert get_first_outcome(conversation) == RECOVERED


def test_disconnect_during_reframed_response_is_client_gave_up(conversation):
    start_call(conversation).fault("reframe", "reframes").end("client", clean=False)
    assert get_first_outcome(conversation) == ("gave-up", "client", False)


@pytest.mark.parametrize(
    ("client_action", "expected"),
    [("retries", EXECUTED_TWICE), ("times out", GAVE_UP), ("is killed", ("silent", None, True))],
)
def test_lost_stdio_response_outcome_depends_on_client_action(client_action, expected):
    conversation = Conversation().process("started", "server").stdin(initialize()).stdout(initialized())
    conversation.stdin(notification("initialized"), call(1)).feed(FaultArmed, 1, "lose-response")
    conversation.feed(FaultFired, 0, 1, "alters", 1)
    conversation.feed(StdioChunk, 0, "server", encode(result(1)) + b"\n", "sent")
    conversation.wait(10)
    if client_action == "is killed":
        conversation.feed(CommandExit, None)
    else:
        conversation.stdin(notification("cancelled", requestId=1))
    if client_action == "retries":
        conversation.stdin(call(2)).stdout(result(2))
    assert get_first_outcome(conversation) == expected


# Unobserved time between files


def test_time_after_stop_does_not_count_as_silence(conversation):
    start_call(conversation).cut()
    conversation.wait(1).feed(Stop)
    add_completed_call(conversation.wait(3600).add_client().handshake()).feed(CommandExit, None)
    assert get_first_outcome(conversation.wait(60), "silent for 1.0 s") == UNDECIDED


@pytest.mark.parametrize("transport", ["http", "stdio"])
@pytest.mark.parametrize("has_stop", [True, False])
def test_call_open_at_stop_is_not_overdue(transport, has_stop):
    conversation = Conversation()
    if transport == "http":
        conversation.handshake().post(call(2))
        start_call(conversation, "abz")
    else:
        conversation.process("started", "server").stdin(initialize()).stdout(initialized())
        conversation.stdin(notification("initialized"), call(1))
    if has_stop:
        conversation.feed(Stop)
    conversation.wait(3600)
    assert ("request-unanswered" in conversation.get_findings()) == bool(conversation.get_findings()) == (not has_stop)


def test_unanswered_call_after_stop_is_reported(conversation):
    conversation.feed(Stop)
    conversation.wait(3600).post(call(1))
    assert conversation.wait(200).get_findings() == {"request-unanswered": "server"}


def test_session_spanning_stop_has_no_findings(conversation):
    conversation.feed(Stop)
    conversation.wait(3600).post(result("unobserved request", {})).status(202)
    conversation.add_client(None, agent="one").post(call(1)).json(result(1))
    assert conversation.get_findings() == {}


def test_stdio_file_ending_before_merged_file_has_no_findings():
    stdio_conversation = Conversation().process("started", "server").stdin(initialize()).stdout(initialized())
    stdio_conversation.stdin(notification("initialized"), call(1))
    http_conversation, merged = add_completed_call(Conversation().handshake().wait(600)), Conversation()
    for observation in merge_observations([stdio_conversation.observations, http_conversation.observations]):
        merged.audit.feed(observation)
    assert merged.get_findings() == {}


def test_outcome_is_unchanged_after_firing_is_finalized(conversation):
    cut_and_withhold(conversation, "c")
    resume_call(conversation, "b", "cz")
    conversation.wait(1000).post(call(2)).json(result(2))
    assert get_first_outcome(conversation, "resumed once") == RECOVERED


def test_firings_past_limit_are_counted_as_unaudited():
    conversation = Conversation().handshake()
    conversation.feed(FaultArmed, 1, "delay:for=1s,times=all")
    responses = {}
    for request_id in range(1, 511):
        responses[request_id] = conversation.post(call(request_id))
        conversation.feed(FaultFired, responses[request_id].exchange, 1, "slows")
    for request_id, response in responses.items():
        response.json(result(request_id))
    assert get_first_outcome(conversation) == RECOVERED
    assert conversation.audit.context.unaudited == {"fault-limit": 10}


def test_gave_up_detail_states_why_stream_is_unresumable(conversation):
    cut_unresumable_call(conversation)
    assert get_first_outcome(add_completed_call(conversation), "had no event ID") == GAVE_UP
    stateless = Conversation(STATELESS_REVISION)
    stateless.post(to_stateless(call(1))).stream().cut()
    stateless.feed(CommandExit, 1)
    assert get_first_outcome(stateless, "2026-07-28 has no resumption") == GAVE_UP


def test_earlier_command_exit_does_not_affect_later_firing():
    conversation = Conversation().handshake()
    conversation.feed(CommandExit, 0)
    later_client = conversation.wait(1).add_client().handshake()
    cut_and_withhold(later_client, "c")
    assert get_first_outcome(later_client, "too short") == UNDECIDED


def test_large_messages_do_not_evict_firing_awaiting_reconnect():
    conversation, large_result = Conversation().handshake(), {"content": [{"type": "text", "text": "." * 17_000_000}]}
    conversation.get().stream(b"id: g\nretry: 3000\ndata:\n\n").cut()
    for request_id in 1, 2, 3:
        conversation.post(call(request_id)).fault("delay", "slows").json(result(request_id, large_result))
        conversation.wait(0.5)
    conversation.wait(1.6).get("g").stream()
    assert get_first_outcome(conversation) == RECOVERED
