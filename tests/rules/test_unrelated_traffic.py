"""Traffic that resembles a violation only because of an injected fault, a gateway or a race has no findings."""

import pytest

from support.conversation import Conversation, call, event, initialize, initialized, prime, progress, request, result
from support.features import FORM
from support.resuming import EVENTS, LOG, cancel_call, cut_and_withhold, encode_events

HANDSHAKE_HEADERS = {"mcp-session-id": None, "mcp-protocol-version": None}


@pytest.fixture
def conversation():
    return Conversation().handshake()


@pytest.mark.parametrize("version", [None, "2025-11-25"])
def test_resume_of_cut_handshake_has_no_findings(version):
    conversation, result_event = Conversation(), event(initialized("2025-06-18"), id="b")
    handshake_response = conversation.post(initialize(), HANDSHAKE_HEADERS).stream(
        prime("a"), headers={"mcp-session-id": conversation.session}
    )
    handshake_response.send(result_event, view="sent").cut()
    conversation.wait(1).get("a", {"mcp-protocol-version": version}).stream(result_event).end()
    assert conversation.get_findings() == {}


def test_fallback_after_dropped_handshake_response_has_no_findings():
    conversation = Conversation()
    handshake_response = conversation.post(initialize(), HANDSHAKE_HEADERS)
    handshake_response.head(200, {"mcp-session-id": conversation.session, "content-type": "text/event-stream"}, "sent")
    handshake_response.send(prime("a"), event(initialized(), id="b"), view="sent").cut()
    conversation.wait(1).get(None, HANDSHAKE_HEADERS).status(400)
    assert conversation.get_findings() == {}


def test_409_after_get_cut_before_headers_has_no_findings(conversation):
    conversation.get().cut()
    conversation.get().status(409)
    assert conversation.get_findings() == {}


def test_server_awaiting_dropped_response_has_no_findings(conversation):
    conversation.post(call(1)).stream(prime("a"), event(request(9, "elicitation/create", **FORM), id="q"))
    conversation.post(result(9, {"action": "decline"})).injected(503)
    assert conversation.wait(300).get_findings() == {}


def test_cancellation_after_abort_with_response_in_flight_has_no_findings(conversation):
    conversation.post(call(1)).stream(prime("a"), EVENTS["z"]).end(clean=False)
    assert cancel_call(conversation.wait(60)).get_findings() == {}


def test_progress_after_gateway_timeout_has_known_token(conversation):
    standalone_stream = conversation.get().stream()
    conversation.post(call(1, token="t")).status(504)
    standalone_stream.send(event(progress("t", 1)))
    assert "progress-token-unknown" not in conversation.get_findings()


def test_progress_on_resumed_standalone_stream_has_no_findings(conversation):
    conversation.get().stream(event(LOG, id=1)).cut()
    resumed, response = conversation.get("1").stream(), conversation.post(call(1, token="t"))
    resumed.send(event(progress("t", 1), id=2))
    response.json(result(1))
    assert conversation.get_findings() == {}


def test_priming_event_before_replay_has_no_findings(conversation):
    cut_and_withhold(conversation, "c")
    conversation.get("b").stream(prime("again")).send(EVENTS["c"], view="sent").cut()
    conversation.get("again").stream(encode_events("cz")).end()
    assert conversation.get_findings() == {}
