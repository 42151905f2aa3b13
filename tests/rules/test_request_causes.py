"""A request that fails because of its ID or its empty body is explained, and its valid lookalike is not reported."""

import pytest

from support.conversation import SESSION, Conversation, call, error, event, notification, prime, progress, result

MAX_SAFE_INTEGER = 2**53 - 1
EMPTY_BODY_HEADERS = {"content-length": "0"}


def leave_unanswered(conversation, request_id):
    conversation.post(call(request_id))
    conversation.wait(130)


def reject_request(conversation, request_id):
    conversation.post(call(request_id)).json(error(None, -32700), 400)


def cancel_at_timeout(conversation, request_id):
    for cancelled_id in (1, request_id):
        conversation.post(call(cancelled_id))
        conversation.wait(60)
        conversation.post(notification("cancelled", requestId=cancelled_id)).status(202)


def respond_with_other_id(conversation, request_id):
    conversation.post(call(request_id)).json(result(int(request_id) + 1))


@pytest.mark.parametrize(
    ("add_failure", "rule_id"),
    [
        (leave_unanswered, "request-unanswered"),
        (reject_request, "valid-request-rejected"),
        (cancel_at_timeout, "call-timed-out"),
        (respond_with_other_id, "response-id-unknown"),
    ],
)
@pytest.mark.parametrize(
    ("request_id", "is_unsafe"),
    [(MAX_SAFE_INTEGER + 2, True), (-MAX_SAFE_INTEGER - 2, True), (MAX_SAFE_INTEGER, False), (str(2**60), False)],
)
def test_failed_call_names_its_id_only_if_unsafe(add_failure, rule_id, request_id, is_unsafe):
    conversation = Conversation().handshake()
    add_failure(conversation, request_id)
    [finding] = conversation.stop()
    assert finding.rule.id == rule_id
    assert ("2^53" in finding.message, "number its requests" in finding.fix) == (is_unsafe, is_unsafe)


def test_unanswered_call_with_progress_does_not_name_its_unsafe_id():
    conversation = Conversation().handshake()
    conversation.post(call(2**60, token="t")).stream(prime("p"), event(progress("t", 1)))
    [finding] = conversation.wait(130).stop()
    assert (finding.rule.id, "2^53" in finding.message) == ("request-unanswered", False)


@pytest.mark.parametrize("session", [SESSION, None])
def test_empty_post_after_handshake_is_not_json(session):
    conversation = Conversation(session=session).handshake()
    conversation.post(b"", EMPTY_BODY_HEADERS).status(400)
    [finding] = conversation.stop()
    assert (finding.rule.id, finding.party, "body is empty" in finding.message) == ("message-not-json", "client", True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [({}, 400), (EMPTY_BODY_HEADERS | {"content-type": None}, 400), (EMPTY_BODY_HEADERS, 401)],
    ids=["body not captured", "reachability test", "authorization test"],
)
def test_empty_post_that_may_be_no_message_is_valid(headers, status):
    conversation = Conversation().handshake()
    conversation.post(b"", headers).status(status)
    assert "message-not-json" not in conversation.get_findings()


def test_empty_post_before_handshake_is_valid():
    conversation = Conversation(session=None)
    conversation.post(b"", EMPTY_BODY_HEADERS).status(400)
    assert conversation.handshake().get_findings() == {}
