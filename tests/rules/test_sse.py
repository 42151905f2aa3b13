import pytest

from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    event,
    initialize,
    initialized,
    notification,
    prime,
    progress,
    request,
    result,
    to_stateless,
)

LOG = notification("message", level="info", data="hello")


@pytest.fixture
def conversation():
    return Conversation().handshake()


@pytest.fixture
def conversation_2025_06():
    return Conversation("2025-06-18").handshake()


@pytest.mark.parametrize("first_item", [b"", b"data:\n\n", b": hello\n\n"])
def test_stream_without_priming_event_is_reported(conversation, first_item):
    conversation.post(call(1)).stream(first_item, event(result(1), id="a")).end()
    assert conversation.get_findings() == {"priming-event-missing": "server"}


@pytest.mark.parametrize("prefix", [b"", b": hello\n\n", b"retry: 500\n\n"])
def test_priming_event_after_comment_or_retry_is_legal(conversation, prefix):
    conversation.post(call(1)).stream(prefix, prime("a"), event(result(1), id="b")).end()
    conversation.get().stream(event(LOG))
    assert conversation.get_findings() == {}
    assert conversation.has_passed("priming-event-missing")


@pytest.mark.parametrize(
    ("negotiated_revision", "expected"), [("2025-11-25", {"priming-event-missing": "server"}), ("2025-06-18", {})]
)
def test_handshake_priming_is_checked_by_negotiated_revision(negotiated_revision, expected):
    conversation = Conversation(session=None)
    conversation.post(initialize("2025-11-25")).stream(event(initialized(negotiated_revision))).end()
    assert conversation.get_findings() == expected


def test_priming_event_in_2025_06_is_reported(conversation_2025_06):
    conversation_2025_06.post(call(1)).stream(prime("a"), event(result(1))).end()
    assert conversation_2025_06.get_findings() == {"priming-event-to-old-client": "server"}


def test_blocks_without_data_and_primed_handshake_are_legal_in_2025_06(conversation_2025_06):
    conversation_2025_06.post(call(1)).stream(b"id: a\n\nretry: 5\n\n: hi\n\n", event(result(1))).end()
    other_client = conversation_2025_06.add_client(session=None)
    other_client.post(initialize("2025-11-25")).stream(prime("p"), event(initialized("2025-06-18"))).end()
    assert conversation_2025_06.get_findings() == {}


def test_early_close_without_retry_is_reported(conversation):
    conversation.post(call(1)).stream(prime("a")).end()
    assert conversation.get_findings() == {"retry-field-missing": "server"}


@pytest.mark.parametrize("ended_by", ["client", "proxy", "unknown"])
def test_close_not_by_server_needs_no_retry(conversation, ended_by):
    conversation.post(call(1)).stream(prime("a")).end(ended_by)
    assert conversation.get_findings() == {}


def test_polling_close_and_network_failure_are_legal(conversation):
    conversation.post(call(1)).stream(prime("a", retry=500)).end()
    conversation.post(call(2)).stream(prime("b")).end(clean=False)
    assert conversation.get_findings() == {}


def test_close_before_response_is_reported(conversation_2025_06):
    conversation_2025_06.post(call(1)).stream(event(LOG, id="a")).end()
    assert conversation_2025_06.get_findings() == {"stream-closed-before-response": "server"}


def test_close_after_cancellation_or_session_expiry_is_legal(conversation_2025_06):
    response = conversation_2025_06.post(call(1)).stream()
    conversation_2025_06.post(notification("cancelled", requestId=1)).status(202)
    response.end()
    conversation_2025_06.post(call(2)).stream().end()
    conversation_2025_06.post(call(3)).status(404)
    assert conversation_2025_06.get_findings() == {}


def test_stream_open_after_response_is_reported_once(conversation_2025_06):
    conversation_2025_06.post(call(1)).stream(event(result(1)))
    conversation_2025_06.wait(4).wait(4)
    assert [(finding.rule.id, finding.count) for finding in conversation_2025_06.stop()] == [
        ("stream-open-after-response", 1)
    ]


def test_message_after_response_is_reported(conversation_2025_06):
    conversation_2025_06.post(call(1)).stream(event(result(1)), event(LOG)).end()
    assert conversation_2025_06.get_findings() == {"stream-open-after-response": "server"}


def test_open_batch_stream_with_pending_response_is_legal():
    conversation = Conversation("2025-03-26").handshake()
    conversation.post([call(1), call(2)]).stream(event(result(1)), event(LOG))
    assert conversation.wait(5).get_findings() == {}


def test_response_on_other_post_stream_is_reported(conversation_2025_06):
    first_response = conversation_2025_06.post(call(1)).stream()
    conversation_2025_06.post(call(2)).stream(event(result(1)), event(result(2))).end()
    first_response.end()
    assert conversation_2025_06.get_findings() == {"response-on-wrong-stream": "server"}


def test_equal_request_ids_in_different_sessions_are_legal(conversation_2025_06):
    first_response = conversation_2025_06.post(call(1)).stream()
    conversation_2025_06.add_client().handshake().post(call(1)).stream(event(result(1))).end()
    first_response.send(event(result(1))).end()
    assert conversation_2025_06.get_findings() == {}


def test_response_on_standalone_stream_is_reported(conversation_2025_06):
    standalone_stream = conversation_2025_06.get().stream()
    conversation_2025_06.post(call(1)).stream()
    standalone_stream.send(event(result(1)))
    assert conversation_2025_06.get_findings() == {"response-on-get-stream": "server"}


def test_response_on_resume_from_unknown_event_is_legal(conversation_2025_06):
    conversation_2025_06.post(call(1)).stream().cut()
    conversation_2025_06.get("unobserved").stream(event(result(1), id="z")).end()
    assert conversation_2025_06.get_findings() == {}


@pytest.mark.parametrize("duplicate_event", [event(LOG, id="x"), event(request(7, "ping"))])
def test_same_message_on_two_streams_is_broadcast(conversation_2025_06, duplicate_event):
    conversation_2025_06.get().stream(duplicate_event)
    conversation_2025_06.post(call(1)).stream(duplicate_event, event(result(1))).end()
    assert conversation_2025_06.get_findings() == {"message-broadcast": "server"}


def test_equal_notifications_with_different_ids_are_legal(conversation_2025_06):
    conversation_2025_06.get().stream(event(LOG, id="x"))
    conversation_2025_06.post(call(1)).stream(event(LOG, id="y"), event(result(1))).end()
    assert conversation_2025_06.get_findings() == {}


def test_progress_on_standalone_stream_is_reported(conversation_2025_06):
    standalone_stream = conversation_2025_06.get().stream()
    conversation_2025_06.post(call(1, token="t")).stream()
    standalone_stream.send(event(progress("t", 1)))
    assert conversation_2025_06.get_findings() == {"related-message-on-get-stream": "server"}


def test_progress_of_json_call_on_standalone_stream_is_legal(conversation_2025_06):
    standalone_stream = conversation_2025_06.get().stream()
    response = conversation_2025_06.post(call(1, token="t"))
    standalone_stream.send(event(progress("t", 1)))
    response.json(result(1))
    assert conversation_2025_06.get_findings() == {}


def test_progress_on_other_call_stream_is_warning(conversation_2025_06):
    conversation_2025_06.post(call(1, token="t")).stream()
    conversation_2025_06.post(call(2, token="u")).stream(event(progress("u", 1)), event(LOG), event(progress("t", 1)))
    assert [(finding.rule.id, finding.severity) for finding in conversation_2025_06.stop()] == [
        ("unrelated-message-on-post-stream", "warning")
    ]


@pytest.mark.parametrize("body", [event(result(1))[:-1], b'{"jsonrpc":"2.0","id":1,"result":{}}\n\n'])
def test_unterminated_or_unframed_message_is_reported(conversation_2025_06, body):
    conversation_2025_06.post(call(1)).stream(body).end()
    assert conversation_2025_06.get_findings() == {
        "sse-stream-broken": "server",
        "stream-closed-before-response": "server",
    }


def test_unusual_valid_framing_and_proxy_cut_are_legal(conversation_2025_06):
    body = b'\xef\xbb\xbf: hi\r\nx: y\rdata: {"jsonrpc": "2.0",\r\ndata: "id": 1, "result": {"content": []}}\r\r: bye'
    conversation_2025_06.post(call(1)).stream(body).end()
    conversation_2025_06.post(call(2)).stream(b"data: {").cut()
    assert conversation_2025_06.get_findings() == {}


def test_message_with_other_event_type_is_reported(conversation_2025_06):
    conversation_2025_06.post(call(1)).stream(event(result(1), type="reply")).end()
    assert conversation_2025_06.get_findings() == {"sse-event-type-unexpected": "server"}


def test_named_keep_alive_events_are_legal(conversation_2025_06):
    conversation_2025_06.post(call(1)).stream(event(b"alive", type="ping"), event(result(1), type="message")).end()
    assert conversation_2025_06.get_findings() == {}


@pytest.mark.parametrize(
    ("headers", "expected"), [({}, {"accel-buffering-header-missing": "server"}), ({"server": "nginx/1.27"}, {})]
)
def test_missing_buffering_header_is_reported_unless_behind_gateway(headers, expected):
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(1))).json(to_stateless(result(1)))
    conversation.post(to_stateless(call(2))).stream(
        event(to_stateless(result(2))), headers={"x-accel-buffering": None} | headers
    ).end()
    assert conversation.get_findings() == expected
