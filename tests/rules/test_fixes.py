"""A rule that covers several cases gives each the fix that applies to it."""

import pytest

from support.conversation import Conversation, call, event, initialize, notification, prime, result


def get_only_finding(conversation):
    [finding] = conversation.stop()
    return finding


@pytest.mark.parametrize(
    ("lines", "expected"),
    [([b"Content-Length: 52\r", b"\r"], "header framing"), ([b"listening"], "stderr"), ([b""], "one newline")],
)
def test_invalid_stdout_line_gets_matching_fix(lines, expected):
    conversation = Conversation().process("started", "server").stdin(initialize()).stdout(*lines)
    assert expected in get_only_finding(conversation).fix


@pytest.mark.parametrize(("status", "expected"), [(202, "send no body"), (200, "not 200 or 204")])
def test_notification_response_gets_matching_fix(status, expected):
    conversation = Conversation().handshake()
    conversation.post(notification("cancelled", requestId=0)).head(status).send(b"Accepted").end()
    assert expected in {finding.rule.id: finding.fix for finding in conversation.stop()}["notification-status-not-202"]


def test_heartbeat_event_is_quoted_and_gets_comment_fix():
    conversation = Conversation().handshake()
    conversation.post(call(1)).stream(prime("a"), event({"type": "heartbeat"}), event(result(1))).end()
    finding = get_only_finding(conversation)
    assert ("heartbeat" in finding.message, "comment line" in finding.fix) == (True, True)


def test_html_page_with_status_200_is_quoted_and_gets_url_fix():
    conversation = Conversation().handshake()
    conversation.post(call(1)).json(b"<html><title>Sign in</title>", headers={"content-type": "text/html"})
    finding = get_only_finding(conversation)
    assert ('"Sign in"' in finding.message, "login page" in finding.fix) == (True, True)


def test_valid_call_with_status_500_is_not_called_rejected():
    conversation = Conversation().handshake()
    conversation.post(call(1)).status(500)
    assert get_only_finding(conversation).message == 'A valid "tools/call" of "work" failed with HTTP 500.'
