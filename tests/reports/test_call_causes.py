"""A failed or unanswered call is listed with its tool and its most specific known cause."""

import pytest

from mcp_audit.reports.output import render_report
from support.conversation import SESSION, call, error, event, prime, request, result
from support.reporting import ReportedConversation

TOKEN = "Zq8fK2mX9vB4nR7tW1yC6hJ3"


@pytest.fixture
def conversation():
    return ReportedConversation().handshake()


def get_only_call(conversation):
    [incomplete_call] = conversation.build_report().calls
    return incomplete_call


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (error(1, -32000, "queue is full"), 'the body says "queue is full"'),
        ({"error": "invalid_token", "error_description": "expired"}, 'the body says "expired"'),
        (b"no healthy upstream\n", 'the body says "no healthy upstream"'),
        (b"<html><title>Bad Gateway</title></html>", 'the body is the HTML page "Bad Gateway"'),
    ],
)
def test_http_error_gives_body_and_intermediary(conversation, body, expected):
    conversation.post(call(1)).json(body, 502, {"server": "envoy"})
    assert get_only_call(conversation).detail == f'failed with HTTP 502; {expected}; the response came through "envoy"'


def test_error_body_is_masked_and_truncated(conversation):
    body = f"{SESSION} {'x' * 30} {TOKEN} {'y' * 5000}".encode()
    conversation.post(call(1), {"authorization": f"Bearer {TOKEN}"}).json(body, 500)
    detail = get_only_call(conversation).detail
    assert (SESSION[:8] in detail, TOKEN[:6] in detail, len(detail) < 150) == (False, False, True)


@pytest.mark.parametrize(("status", "expected"), [(403, "refused"), (500, "failed"), (504, "failed")])
def test_only_call_that_did_not_run_is_refused(conversation, status, expected):
    conversation.post(call(1)).status(status)
    incomplete_call = get_only_call(conversation)
    assert (incomplete_call.fate, incomplete_call.detail) == (expected, f"{expected} with HTTP {status}")


def test_error_injected_after_server_response_is_not_refused(conversation):
    response = conversation.post(call(1)).fault("lose-response").head(200, view="sent").end(view="sent")
    response.head(504, view="handed").end("proxy", view="handed")
    assert get_only_call(conversation).detail == "failed with HTTP 504 after the server had accepted it"


@pytest.mark.parametrize(
    ("is_answered", "expected"),
    [
        (False, "the server was waiting for the client's response to sampling/createMessage"),
        (True, "the client had already sent its result for sampling/createMessage"),
    ],
)
def test_hanging_call_names_its_sampling_request(conversation, is_answered, expected):
    conversation.post(call(1)).stream(
        prime("a"), event(request("s", "sampling/createMessage", messages=[], maxTokens=1))
    )
    if is_answered:
        conversation.post(result("s", {})).status(202)
    assert conversation.wait(20).build_report().calls[0].detail.endswith(expected)


@pytest.mark.parametrize("format_name", ["text", "markdown", "html"])
def test_tool_name_is_shown_in_format(conversation, format_name):
    conversation.post(call(1, "lookup")).status(429)
    assert "tools/call lookup" in render_report(conversation.build_report(), format_name)


def test_error_body_stays_text_in_html(conversation):
    conversation.post(call(1, "<img src=x>")).json(b"oops <img src=x>", 500)
    assert "<img src=x>" not in render_report(conversation.build_report(), "html")
