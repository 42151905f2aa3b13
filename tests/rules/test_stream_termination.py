"""Streams that end without a response, in each revision and after a failed DELETE, and their framing."""

import pytest

from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    encode,
    event,
    initialize,
    initialized,
    prime,
    request,
    result,
    to_stateless,
)
from support.resuming import resume_call, start_call

CLOSED_EARLY = "stream-closed-before-response"


@pytest.mark.parametrize(
    ("message", "closed_by", "is_violation"),
    [
        (call(1), "server", True),
        (call(1), "client", False),
        (request(1, "subscriptions/listen", notifications={}), "server", False),
        (request(1, "events/stream", name="mail"), "server", False),
    ],
)
def test_stream_without_response_in_2026_is_violation_unless_cancelled_or_subscription(
    message, closed_by, is_violation
):
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(0))).json(to_stateless(result(0)))
    conversation.post(to_stateless(message)).stream().end(closed_by)
    assert (CLOSED_EARLY in conversation.get_findings()) is is_violation


@pytest.mark.parametrize(("revision", "expected"), [("2025-06-18", {CLOSED_EARLY: "server"}), ("2025-11-25", {})])
def test_resumed_stream_may_close_early_only_for_polling(revision, expected):
    conversation = Conversation(revision).handshake()
    start_call(conversation, retry=0).cut()
    resume_call(conversation, ids="c").end()
    assert conversation.get_findings() == expected


@pytest.mark.parametrize("is_resumed", [False, True])
def test_unterminated_response_on_primed_stream_is_early_close_unless_resumed(is_resumed):
    conversation = Conversation().handshake()
    start_call(conversation, "a", retry=0).send(event(result(1))[:-1]).end()
    if is_resumed:
        resume_call(conversation, "a", "z")
    assert (CLOSED_EARLY in conversation.get_findings()) is not is_resumed


@pytest.mark.parametrize("status", [401, 404, 405, 500])
def test_session_is_audited_again_after_failed_delete(status):
    conversation = Conversation("2025-06-18").handshake()
    conversation.delete().status(status)
    conversation.post(call(1)).stream().end()
    assert CLOSED_EARLY in conversation.get_findings()


@pytest.mark.parametrize(("status", "expected"), [(405, {CLOSED_EARLY: "server"}), (204, {}), (404, {})])
def test_open_call_needs_response_only_if_delete_is_rejected(status, expected):
    conversation = Conversation("2025-06-18").handshake()
    response = conversation.post(call(1)).stream()
    conversation.delete().status(status)
    response.end()
    assert conversation.get_findings() == expected


def test_second_delete_terminates_session_after_first_failed():
    conversation = Conversation("2025-06-18").handshake()
    conversation.delete().status(429)
    conversation.delete().status(204)
    conversation.post(call(1)).json(result(1))
    assert conversation.get_findings() == {"terminated-session-served": "server"}


@pytest.mark.parametrize(("status", "is_violation"), [(400, True), (404, False), (401, False)])
def test_expired_session_requires_404(status, is_violation):
    conversation = Conversation().handshake()
    conversation.post(call(1)).status(404)
    conversation.post(call(2)).status(status)
    assert ("terminated-session-wrong-status" in conversation.get_findings()) is is_violation


@pytest.mark.parametrize(("second_block", "expected"), [(b"", {"priming-event-missing": "server"}), (prime("b"), {})])
@pytest.mark.parametrize("is_handshake", [False, True])
def test_id_without_data_line_is_not_priming(second_block, expected, is_handshake):
    conversation = Conversation(session=None) if is_handshake else Conversation().handshake()
    message, response = (initialize(), initialized()) if is_handshake else (call(1), result(1))
    conversation.post(message).stream(b"id: a\n\n", second_block, event(response, id="z")).end()
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("line", "expected"), [(encode(result(1)), {"sse-stream-broken": "server"}), (b"x: y", {})])
def test_message_without_data_prefix_is_reported_after_first_event(line, expected):
    conversation = Conversation().handshake()
    conversation.post(call(1)).stream(prime("a"), line + b"\n\n", event(result(1), id="z")).end()
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("response", "is_violation"), [(to_stateless(result(1)), True), (result(1), False)])
def test_first_stream_needs_buffering_header_only_from_2026_server(response, is_violation):
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(1))).stream(event(response), headers={"x-accel-buffering": None}).end()
    assert ("accel-buffering-header-missing" in conversation.get_findings()) is is_violation


@pytest.mark.parametrize(("is_closed", "expected"), [(False, {"stream-open-after-response": "server"}), (True, {})])
def test_handshake_stream_should_end_after_response(is_closed, expected):
    conversation = Conversation("2025-06-18", session=None)
    response = conversation.post(initialize("2025-06-18")).stream(event(initialized("2025-06-18")))
    if is_closed:
        response.end()
    assert conversation.wait(4).get_findings() == expected
