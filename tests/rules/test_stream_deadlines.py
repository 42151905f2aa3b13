"""Deadlines on broken streams: a late response, replay or reconnect withdraws the finding."""

import pytest

from support.conversation import Conversation, call, event, initialize, prime, request, result
from support.resuming import (
    LOG,
    SplitViewConversation,
    add_completed_call,
    cancel_call,
    cut_and_withhold,
    encode_events,
    resume_call,
    start_call,
)


@pytest.fixture(params=[Conversation, SplitViewConversation])
def conversation(request):
    return request.param().handshake()


def test_late_response_on_resumed_stream_withdraws_finding(conversation):
    start_call(conversation).cut()
    response = resume_call(conversation, ids="")
    conversation.wait(130)
    assert [finding.rule.id for finding in conversation.audit.findings.get_active_findings()] == [
        "resumed-response-missing"
    ]
    response.send(encode_events("z")).end()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(("withheld", "is_missing"), [("c", False), ("cz", True)])
def test_keep_alives_extend_deadline_only_until_response_was_sent(conversation, withheld, is_missing):
    cut_and_withhold(conversation, withheld)
    response = resume_call(conversation, ids="c")
    for _ in range(3):
        conversation.wait(50)
        response.send(b": keep-alive\n\n")
    assert ("resumed-response-missing" in conversation.get_findings()) is is_missing


def poll_without_events(conversation):
    start_call(conversation, "a", retry=5000).end()
    for _ in range(30):
        conversation.wait(5).get("a").stream(b": empty\n\n").end()


def test_empty_polls_past_deadline_are_reported_once(conversation):
    poll_without_events(conversation)
    assert [(finding.rule.id, finding.count) for finding in conversation.stop()] == [("resumed-response-missing", 1)]


def test_empty_polls_followed_by_response_are_legal(conversation):
    poll_without_events(conversation)
    resume_call(conversation.wait(5), "a", "z")
    assert conversation.get_findings() == {}


def test_polls_that_deliver_events_are_legal(conversation):
    start_call(conversation, "a", retry=5000).end()
    cursor = "a"
    for index in range(30):
        conversation.wait(5).get(cursor).stream(prime(cursor := f"p{index}")).end()
    assert conversation.get_findings() == {}


def test_slow_replay_withdraws_lost_event(conversation):
    cut_and_withhold(conversation, "c")
    response = resume_call(conversation, ids="")
    conversation.wait(5)
    response.send(encode_events("cz")).end()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("idle_seconds", [5, 15, 300])
def test_later_call_without_resume_is_reconnect_missing(conversation, idle_seconds):
    start_call(conversation, "a", retry=500).end()
    add_completed_call(conversation.wait(idle_seconds))
    assert conversation.get_findings() == {"reconnect-missing": "client"}


def test_client_without_later_requests_is_not_reconnect_missing(conversation):
    start_call(conversation, "a", retry=500).end()
    assert conversation.wait(2000).get_findings() == {}


def test_late_resume_withdraws_reconnect_missing(conversation):
    start_call(conversation, "a", retry=500).end()
    add_completed_call(conversation.wait(5))
    resume_call(conversation.wait(20), "a", "z")
    assert conversation.get_findings() == {"reconnect-late": "client"}


def test_resume_answered_with_json_is_not_reconnect_missing(conversation):
    start_call(conversation, "a", retry=500).end()
    conversation.wait(0.5).get("a").json({"status": "ok"})
    add_completed_call(conversation.wait(5))
    assert "reconnect-missing" not in conversation.get_findings()


def test_task_result_stream_need_not_be_resumed(conversation):
    conversation.post(request(1, "tasks/result", taskId="t")).stream(prime("a", retry=500)).end()
    add_completed_call(conversation.wait(5))
    assert "reconnect-missing" not in conversation.get_findings()


@pytest.mark.parametrize(("is_recovered", "expected"), [(True, {}), (False, {"resume-refused": "server"})])
def test_transient_resume_failure_is_reported_only_if_response_is_lost(conversation, is_recovered, expected):
    start_call(conversation).cut()
    conversation.get("b").status(503)
    if is_recovered:
        resume_call(conversation.wait(3))
    assert conversation.get_findings() == expected


@pytest.mark.parametrize("next_step", ["cancel", "resume", None])
def test_get_without_cursor_is_legal_if_call_is_cancelled_or_resumed(next_step):
    conversation = Conversation("2025-06-18").handshake().wait(1)
    start_call(conversation).cut()
    conversation.get().stream()
    if next_step == "cancel":
        cancel_call(conversation)
    elif next_step == "resume":
        resume_call(conversation.wait(5))
    assert conversation.get_findings() == ({} if next_step else {"last-event-id-missing": "client"})


@pytest.mark.parametrize(("delay_seconds", "expected"), [(0.01, {"retry-ignored": "client"}), (5, {})])
def test_retry_applies_to_standalone_stream_without_ids(conversation, delay_seconds, expected):
    conversation.get().stream(b"retry: 5000\n\n").end()
    conversation.wait(delay_seconds).get().stream()
    assert conversation.get_findings() == expected


def test_retry_of_one_standalone_stream_does_not_apply_to_another(conversation):
    first = conversation.get().stream()
    conversation.get().stream(b"retry: 5000\n\n").end()
    first.end()
    conversation.get().stream()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(("delay_seconds", "expected"), [(0.01, {"reconnect-storm": "client"}), (1, {})])
def test_retry_excuses_frequent_gets_only_if_client_waits(delay_seconds, expected):
    conversation = Conversation("2025-06-18").handshake()
    for _ in range(12):
        conversation.wait(delay_seconds).get().stream(b"retry: 1000\n\n").end()
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("retry", "expected"), [(b"", [("retry-field-missing", "advice")]), (b"retry: 0\n\n", [])])
def test_resumed_standalone_stream_needs_retry(conversation, retry, expected):
    conversation.get().stream(retry, event(LOG, id="g")).end()
    conversation.get("g").stream()
    assert [(finding.rule.id, finding.severity) for finding in conversation.stop()] == expected


@pytest.mark.parametrize(("delay_seconds", "expected"), [(30, {"priming-event-missing": "server"}), (0.5, {})])
def test_priming_event_must_follow_response_headers_promptly(conversation, delay_seconds, expected):
    response = conversation.post(call(1)).stream()
    conversation.wait(delay_seconds)
    response.send(prime("a"), event(result(1), id="z")).end()
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("is_closed", "expected"), [(False, [("stream-open-after-response", "advice")]), (True, [])])
def test_resumed_stream_should_end_after_response(conversation, is_closed, expected):
    start_call(conversation).cut()
    response = conversation.get("b").stream(encode_events("z"))
    if is_closed:
        response.end()
    assert [(finding.rule.id, finding.severity) for finding in conversation.wait(5).stop()] == expected


@pytest.mark.parametrize("has_endpoint", [True, False])
def test_endpoint_event_after_many_keep_alives_withdraws_finding(has_endpoint):
    conversation = Conversation("2024-11-05", session=None)
    conversation.post(initialize("2024-11-05")).status(405)
    response = conversation.get().stream()
    for _ in range(80):
        conversation.wait(1)
        response.send(b": keep-alive\n\n")
    if has_endpoint:
        response.send(event(b"/messages?sessionId=1", type="endpoint"))
    assert ("endpoint-event-missing" in conversation.get_findings()) is not has_endpoint
