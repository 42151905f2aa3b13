import pytest

from support.conversation import Conversation, call, error, event, initialize, initialized, notification, result

BASE_URL = "http://mcp.test"
ENDPOINT = "/messages?sessionId=5f0c1d9e7b424a8693d1"
NO_VERSION_HEADER = {"mcp-protocol-version": None}
LOG = notification("message", level="info", data="hello")


@pytest.fixture
def conversation():
    return Conversation(session=None, url=f"{BASE_URL}/sse")


def open_stream(conversation, endpoint=ENDPOINT):
    return conversation.get(headers=NO_VERSION_HEADER).stream(b": hello\n\n", event(endpoint.encode(), type="endpoint"))


def post_message(conversation, message, path=ENDPOINT):
    return conversation.post(message, NO_VERSION_HEADER | {"accept": "*/*"}, url=BASE_URL + path)


def run_handshake_and_call(conversation, stream):
    for message, response_message in (
        (initialize(), initialized()),
        (notification("initialized"), None),
        (call(1), result(1)),
    ):
        post_message(conversation, message).head(202).send(b"Accepted").end()
        stream.send(event(response_message) if response_message else b"")


@pytest.mark.parametrize(("status", "body"), [(404, b""), (405, b""), (400, error(None, -32600))])
def test_fallback_from_streamable_http_has_no_findings(conversation, status, body):
    conversation.post(initialize(), NO_VERSION_HEADER).json(body, status)
    run_handshake_and_call(conversation, open_stream(conversation))
    assert conversation.wait(200).get_findings() == {}
    assert conversation.has_passed("endpoint-event-missing")
    assert conversation.has_passed("endpoint-ignored")


@pytest.mark.parametrize("data", ["", '{"uri": "/messages"}', "http://[", "see /messages"])
def test_endpoint_event_without_uri_is_reported(conversation, data):
    open_stream(conversation, data)
    assert conversation.get_findings() == {"endpoint-event-missing": "server"}


@pytest.mark.parametrize("body", [b"", event(LOG)])
def test_missing_endpoint_event_after_fallback_is_reported(conversation, body):
    conversation.post(initialize(), NO_VERSION_HEADER).status(405)
    stream = conversation.get(headers=NO_VERSION_HEADER).stream(body)
    conversation.wait(30)
    stream.end("client")
    assert conversation.get_findings() == {"endpoint-event-missing": "server"}


def test_streamable_http_stream_needs_no_endpoint_event():
    conversation = Conversation("2025-03-26", session=None).handshake()
    conversation.get().stream(event(LOG))
    assert conversation.wait(30).get_findings() == {}


@pytest.mark.parametrize("path", ["/messages", "/sse"])
def test_post_to_other_uri_is_reported(conversation, path):
    open_stream(conversation)
    post_message(conversation, initialize(), path).status(400)
    assert conversation.get_findings() == {"endpoint-ignored": "client"}


def test_message_sent_by_put_is_reported(conversation):
    run_handshake_and_call(conversation, open_stream(conversation))
    conversation.http("PUT", call(2), url=BASE_URL + ENDPOINT).status(405)
    assert conversation.get_findings() == {"endpoint-ignored": "client"}


def test_concurrent_streamable_http_attempt_is_legal(conversation):
    stream = open_stream(conversation)
    conversation.post(initialize(), NO_VERSION_HEADER).status(405)
    run_handshake_and_call(conversation, stream)
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("endpoint", "expected"), [("/messages?sessionId=new", {"initialize-not-first": "client"}), (ENDPOINT, {})]
)
def test_reconnect_to_new_endpoint_requires_handshake(conversation, endpoint, expected):
    first_stream = open_stream(conversation)
    run_handshake_and_call(conversation, first_stream)
    first_stream.end()
    open_stream(conversation, endpoint)
    post_message(conversation, call(2), endpoint).status(202)
    assert conversation.get_findings() == expected


def test_token_in_stream_url_is_reported(conversation):
    conversation.url += "?access_token=0123456789"
    run_handshake_and_call(conversation, open_stream(conversation))
    assert conversation.get_findings() == {"token-in-query": "client"}
