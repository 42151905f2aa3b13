"""Which stream carries a message: resumed streams, the standalone stream, and subscriptions in 2026-07-28."""

import pytest

from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    error,
    event,
    notification,
    progress,
    request,
    result,
    to_stateless,
)
from support.features import FORM
from support.resuming import LOG, start_call

SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
UNRELATED = "unrelated-message-on-post-stream"


@pytest.fixture
def conversation():
    return Conversation("2025-06-18").handshake()


@pytest.fixture
def stateless_conversation():
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(0))).json(to_stateless(result(0)))
    return conversation


def resume_standalone_stream(conversation):
    conversation.get().stream(event(LOG, id="g")).cut()
    return conversation.get("g").stream()


@pytest.mark.parametrize(
    ("message", "rule_id"), [(progress("u", 1), UNRELATED), (result(2), "response-on-wrong-stream")]
)
def test_new_message_of_later_call_on_resumed_stream_is_not_replay(conversation, message, rule_id):
    start_call(conversation).cut()
    resumed = conversation.get("b").stream()
    conversation.post(call(2, token="u")).stream()
    resumed.send(event(message, id="x"))
    assert conversation.get_findings() == {rule_id: "server"}


@pytest.mark.parametrize(("delay_seconds", "rule_id"), [(0, "replay-from-other-stream"), (5, UNRELATED)])
def test_progress_of_disconnected_call_is_replay_only_at_start_of_resume(conversation, delay_seconds, rule_id):
    start_call(conversation).cut()
    conversation.post(call(2, token="u")).stream().cut()
    resumed = conversation.get("b").stream()
    conversation.wait(delay_seconds)
    resumed.send(event(progress("u", 1), id="x"))
    assert conversation.get_findings() == {rule_id: "server"}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (progress("u", 1), {"related-message-on-get-stream": "server"}),
        (result(2), {"response-on-get-stream": "server"}),
        (LOG, {}),
    ],
)
def test_resumed_standalone_stream_has_same_restrictions(conversation, message, expected):
    resumed = resume_standalone_stream(conversation)
    conversation.post(call(2, token="u")).stream()
    resumed.send(event(message, id="x"))
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("second_id", "expected"), [(7, {"message-broadcast": "server"}), (8, {})])
def test_same_request_on_resumed_and_post_stream_is_broadcast(conversation, second_id, expected):
    resume_standalone_stream(conversation).send(event(request(7, "ping")))
    conversation.post(call(1)).stream(event(request(second_id, "ping")), event(result(1))).end()
    assert conversation.get_findings() == expected


@pytest.mark.parametrize("case", ["blocked", "call succeeds", "client responds", "two calls", "immediate failure"])
def test_elicitation_on_get_is_reported_only_if_sole_call_blocks_and_fails(conversation, case):
    standalone = conversation.get().stream()
    response = conversation.post(call(1)).stream()
    if case == "two calls":
        conversation.post(call(2)).stream()
    standalone.send(event(request("e", "elicitation/create", **FORM)))
    if case == "client responds":
        conversation.post(result("e", {"action": "decline"})).status(202)
    conversation.wait(0 if case == "immediate failure" else 45)
    response.send(event(result(1) if case == "call succeeds" else error(1, -32603))).end()
    assert ("related-message-on-get-stream" in conversation.get_findings()) is (case == "blocked")


@pytest.mark.parametrize(
    "message", [notification("tools/list_changed"), notification("resources/updated", uri="file:///a")]
)
def test_change_notification_on_call_stream_is_unrelated_in_2026(stateless_conversation, message):
    stateless_conversation.post(to_stateless(call(1))).stream(event(message), event(to_stateless(result(1)))).end()
    assert UNRELATED in stateless_conversation.get_findings()


def test_change_notification_from_older_server_is_legal():
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(1))).stream(event(notification("tools/list_changed")), event(result(1))).end()
    assert UNRELATED not in conversation.get_findings()


@pytest.mark.parametrize(("subscription_id", "is_unrelated"), [(1, False), (2, True)])
def test_events_stream_carries_only_its_own_subscription(stateless_conversation, subscription_id, is_unrelated):
    heartbeat = notification("events/heartbeat", cursor="c", _meta={SUBSCRIPTION_ID: subscription_id})
    stateless_conversation.post(to_stateless(request(1, "events/stream", name="mail"))).stream(event(heartbeat))
    assert (UNRELATED in stateless_conversation.get_findings()) is is_unrelated
