"""Cancelled and abandoned calls get no response, but must not accumulate in a long-lived session."""

import pytest

from mcp_audit.config.limits import Limits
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

LIMITS = Limits(open_calls=50)  # at most 5 abandoned or cancelled calls


def make_cancellation(id):
    return notification("cancelled", requestId=id)


class HttpClient:
    def __init__(self, limits=LIMITS):
        self.conversation = Conversation(limits=limits).handshake()

    def abandon_call(self, id, **arguments):
        response = self.conversation.post(call(id, token=id, n=id, **arguments)).stream(prime(f"e{id}"))
        self.send_from_client(make_cancellation(id))
        response.end("client", clean=False)

    def send_from_client(self, message):
        self.conversation.post(message).status(202)

    def send_from_server(self, *messages):
        self.conversation.get("e1").stream(*(event(message, f"late{n}") for n, message in enumerate(messages))).end()


class AbandoningClient(HttpClient):
    """The server closes the stream with a `retry` field, and the client resumes late or never."""

    def abandon_call(self, id):
        self.conversation.post(call(id, token=id, n=id)).stream(prime(f"e{id}", retry=100)).end()
        self.conversation.wait(121)


class LegacySseClient(HttpClient):
    def __init__(self):
        self.conversation = Conversation("2024-11-05", session=None, url="http://mcp.test/sse", limits=LIMITS)
        self.stream = self.conversation.get().stream(event(b"/messages?sessionId=5f0c1d9e7b424a86", type="endpoint"))
        self.send_from_client(initialize("2024-11-05", {}))
        self.send_from_server(initialized("2024-11-05", {"tools": {}}))
        self.send_from_client(notification("initialized"))

    def abandon_call(self, id):
        self.send_from_client(call(id, token=id))
        self.send_from_client(make_cancellation(id))

    def send_from_client(self, message):
        self.conversation.post(message, url="http://mcp.test/messages?sessionId=5f0c1d9e7b424a86").status(202)

    def send_from_server(self, *messages):
        self.stream.send(*(event(message, type="message") for message in messages))


class StdioClient(LegacySseClient):
    def __init__(self):
        self.conversation = Conversation(limits=LIMITS).process("started", "server")
        self.conversation.stdin(initialize()).stdout(initialized()).stdin(notification("initialized"))
        self.send_from_client, self.send_from_server = self.conversation.stdin, self.conversation.stdout


class StatelessClient:
    def __init__(self):
        self.conversation = Conversation(STATELESS_REVISION, limits=LIMITS)
        self.conversation.post(to_stateless(call(0))).json(to_stateless(result(0)))

    def abandon_call(self, id):
        self.conversation.post(to_stateless(call(id, token=id))).stream().end("client", clean=False)


def abandon_calls(client, call_count=200):
    for id in range(1, call_count + 1):
        client.abandon_call(id)
        client.conversation.wait(1)
    return client.conversation.wait(5)


def list_open_call_ids(conversation):
    return [call.key for call in conversation.audit.tracker.calls.open_calls]


@pytest.mark.parametrize("client_class", [HttpClient, AbandoningClient, LegacySseClient, StdioClient, StatelessClient])
def test_oldest_abandoned_calls_are_evicted_without_unaudited_count(client_class):
    conversation = abandon_calls(client_class())
    assert list_open_call_ids(conversation) == [196, 197, 198, 199, 200]
    assert conversation.audit.context.unaudited == {}


@pytest.mark.parametrize("client_class", [HttpClient, AbandoningClient, LegacySseClient, StdioClient])
@pytest.mark.parametrize("late_traffic", ["progress and a response", "a cancellation"])
def test_late_message_for_evicted_call_adds_no_finding(client_class, late_traffic):
    client = client_class()
    abandon_calls(client, 20)
    if late_traffic == "a cancellation":
        client.send_from_client(make_cancellation(1))
    else:
        client.send_from_server(progress(1, 1), result(1))
    unlimited_conversation = Conversation()
    findings = client.conversation.wait(30).get_findings()
    for observation in client.conversation.observations:
        unlimited_conversation.audit.feed(observation)
    assert findings.items() <= unlimited_conversation.get_findings().items()
    assert set(findings) <= {"reconnect-late", "reconnect-missing"}


@pytest.mark.parametrize("client_class", [HttpClient, LegacySseClient, StdioClient, StatelessClient])
def test_cancelled_calls_have_no_findings(client_class):
    assert abandon_calls(client_class()).get_findings() == {}


def test_late_response_to_retained_call_is_reported():
    client = StdioClient()
    abandon_calls(client)
    client.send_from_server(result(199))
    assert client.conversation.get_findings() == {"response-after-cancel": "server"}


@pytest.mark.parametrize("client_class", [LegacySseClient, StdioClient])
def test_abandoned_calls_do_not_evict_pending_call(client_class):
    client = client_class()
    client.send_from_client(request("slow", "tasks/result", taskId="t"))
    assert "slow" in list_open_call_ids(abandon_calls(client))


def test_unanswered_call_among_abandoned_calls_is_reported():
    client = HttpClient()
    client.conversation.post(call("slow")).stream(prime("s"))
    assert abandon_calls(client).get_findings() == {"request-unanswered": "server"}


def test_large_abandoned_calls_are_evicted_at_byte_limit():
    client = HttpClient(Limits(open_call_bytes=1_000_000))
    for id in range(1, 101):
        client.abandon_call(id, text="." * 30_000)
        client.conversation.wait(3)
    assert (list_open_call_ids(client.conversation), client.conversation.audit.context.unaudited) == ([98, 99, 100], {})
