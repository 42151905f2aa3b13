import gzip
import random

import pytest

from mcp_audit.config.limits import Limits
from mcp_audit.protocol import hooks as on
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    encode,
    error,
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
from support.resuming import add_completed_call, cancel_call, resume_call, start_call


def collect_calls(conversation):
    """Return a list that collects each later call from a client."""
    calls = []
    conversation.audit.add_listener(
        on.message(sender="client", kind="request"), lambda message: calls.append(message.call)
    )
    return calls


def make_text_result(id, text):
    return result(id, {"content": [{"type": "text", "text": text}]})


@pytest.mark.parametrize("seed", range(5))
def test_equal_ids_across_clients_and_servers_match_own_calls(seed):
    rng, conversation = random.Random(seed), Conversation()

    def run_client(client, name):
        is_stateless = client.revision == STATELESS_REVISION
        convert = to_stateless if is_stateless else lambda message: message
        if not is_stateless:
            yield client.handshake()
        for id in (1, 2, 3):
            response = client.post(convert(call(id, name, token="t")))
            yield response.stream(prime(f"p{id}") if client.revision == "2025-11-25" else b"")
            yield response.send(event(progress("t", 1), id=None if is_stateless else f"a{id}"))
            if client.session and rng.random() < 0.5:
                yield response.cut()
                response = client.get(f"a{id}").stream()
            yield response.send(event(convert(make_text_result(id, name)), id=None if is_stateless else f"z{id}")).end()

    calls, client_runs = collect_calls(conversation), []
    for index in range(30):
        revision = rng.choice(["2025-03-26", "2025-06-18", "2025-11-25", STATELESS_REVISION])
        session = None if revision == STATELESS_REVISION or index % 5 == 0 else rng.randbytes(16).hex()
        client = conversation.add_client(
            session, revision=revision, url=f"http://mcp.test/{index % 3}", agent=f"agent{index}"
        )
        client_runs.append(run_client(client, f"{index} {revision}".replace(" ", "_")))
    while client_runs:
        if next(chosen := rng.choice(client_runs), None) is None:
            client_runs.remove(chosen)
    assert conversation.get_findings() == {}
    tool_calls = [tracked_call for tracked_call in calls if tracked_call.method == "tools/call"]
    assert len(tool_calls) == 90
    for tracked_call in tool_calls:
        name = tracked_call.request.params["name"]
        assert (tracked_call.status, tracked_call.response.result["content"][0]["text"]) == ("answered", name)
        assert name.endswith(tracked_call.request.revision)
    assert len({tracked_call.exchange.session for tracked_call in tool_calls}) == 30
    assert len({tracked_call.exchange.server for tracked_call in tool_calls}) == 3
    assert conversation.audit.tracker.http.active_exchanges == conversation.audit.tracker.calls.open_calls == {}


def test_short_session_id_is_scoped_to_server():
    conversation = Conversation(session="1").handshake()
    calls = collect_calls(conversation)
    conversation.add_client("1", url="http://other.test/mcp").post(call(1))
    conversation.post(call(1))
    assert [tracked_call.exchange.session.whole for tracked_call in calls] == [False, True]


def test_indistinguishable_clients_have_no_findings():
    conversation = Conversation(session=None).handshake()
    for client in (conversation, conversation.add_client(None, agent="one").handshake()):
        client.post(call(1), connection="pool").stream(prime("a"), event(result(1), id="b")).end()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("revision", ["2025-03-26", "2025-11-25"])
def test_midstream_session_is_incomplete_without_findings(revision):
    conversation = Conversation(revision)
    calls = collect_calls(conversation)
    conversation.post(result(7, {"roots": []})).status(202)
    cancel_call(conversation, 3).get("unseen").stream(event(progress("old", 5), id="x"), event(result(4), id="y")).end()
    conversation.post(request(5, "tools/list", cursor="unseen")).json(result(5, {"tools": []}))
    assert conversation.wait(200).get_findings() == {}
    session = calls[0].exchange.session
    assert (session.has_single_client, session.whole) == (True, False)
    assert calls[0].request.revision == (revision if revision >= "2025-06-18" else None)


@pytest.mark.parametrize(
    ("status", "rejection"),
    [(400, error(None, -32000, "No session")), (200, error(1, -32601)), (400, error("x", -32600)), (500, b"oops")],
)
def test_fallback_to_handshake_has_no_findings(status, rejection):
    conversation = Conversation()
    calls = collect_calls(conversation)
    conversation.add_client(None, agent="one", revision=STATELESS_REVISION).post(
        to_stateless(request(1, "server/discover"))
    ).json(rejection, status)
    conversation.handshake().post(call(1)).json(result(1))
    assert conversation.wait(10).get_findings() == {}
    assert calls[-1].request.revision == "2025-11-25"
    assert not calls[-1].exchange.server.is_stateless


def test_stdio_fallback_to_handshake_has_no_findings():
    conversation = Conversation().process("started", "server")
    conversation.stdin(to_stateless(request(0, "server/discover"))).stdout(error(0, -32602))
    conversation.stdin(initialize()).stdout(initialized()).stdin(notification("initialized"), call(1)).stdout(result(1))
    assert conversation.wait(10).get_findings() == {}


def test_fallback_to_legacy_sse_has_no_findings():
    conversation, url = Conversation("2024-11-05", session=None), "http://mcp.test/messages?sessionId=5f0c1d9e7b42"
    calls = collect_calls(conversation)
    conversation.post(initialize()).status(405)
    stream = conversation.get().stream(event(url.encode(), type="endpoint"))
    conversation.post(initialize(), url=url).status(202)
    stream.send(event(initialized("2024-11-05")))
    assert conversation.wait(10).get_findings() == {}
    assert [(tracked_call.exchange.session.transport, tracked_call.status) for tracked_call in calls] == [
        ("http", "refused"),
        ("legacy-sse", "answered"),
    ]


def test_session_uses_revision_from_server():
    conversation = Conversation("2025-03-26")
    conversation.post(initialize("2025-11-25"), {"mcp-session-id": None}).json(
        initialized("2025-03-26"), headers={"mcp-session-id": conversation.session}
    )
    conversation.post([notification("initialized"), call(1)]).json([result(1)])
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("handshake", [True, False])
def test_unknown_revision_gets_note_and_only_jsonrpc_rules(handshake):
    conversation = Conversation("2031-01-01", session=None)
    first = call(1)
    if handshake:
        conversation.handshake()
    else:
        first["params"]["_meta"] = {"io.modelcontextprotocol/protocolVersion": "2031-01-01"}
    conversation.post(first).json(result(1, {"content": "of a new shape"}))
    conversation.post(first | {"id": 2}).json(result(2) | {"jsonrpc": "3.0"})
    assert conversation.get_findings() == {"envelope-invalid": "server"}
    (note,) = conversation.audit.context.notes
    assert "'2031-01-01' is unknown" in note


def test_ids_of_different_types_are_different_calls():
    conversation = Conversation().process("started", "server").stdin(initialize()).stdout(initialized())
    calls, ids = collect_calls(conversation), [1, 1.0, "1", True]
    conversation.stdin(notification("initialized"), *map(call, ids)).stdout(
        *(make_text_result(id, repr(id)) for id in reversed(ids))
    )
    assert [tracked_call.response.result["content"][0]["text"] for tracked_call in calls] == list(map(repr, ids))
    assert conversation.get_findings() == {"request-id-invalid": "client"}


@pytest.mark.parametrize("form", ["json", "one event", "two events"])
def test_batch_responses_match_calls(form):
    conversation = Conversation("2025-03-26").handshake()
    calls, responses = collect_calls(conversation), [error(2, -32602), result(1)]
    response = conversation.post([call(1), notification("cancelled", requestId=1), call(2)])
    if form == "json":
        response.json(responses)
    else:
        response.stream(*map(event, [responses] if form == "one event" else responses)).end()
    assert [tracked_call.status for tracked_call in calls] == ["answered", "error"]
    assert conversation.get_findings() == {}


def test_call_status_follows_cut_resume_and_cancel():
    conversation = Conversation().handshake()
    calls, response = collect_calls(conversation), start_call(conversation)
    statuses = [calls[0].status]
    for step in (
        response.cut,
        lambda: resume_call(conversation, "b", "c"),
        lambda: cancel_call(conversation),
        lambda: resume_call(conversation, "c", "z"),
    ):
        step()
        statuses.append(calls[0].status)
    assert statuses == ["pending", "broken", "pending", "cancelled", "answered"]
    assert [record.id for record in calls[0].stream.event_records] == list("abcz")


def test_gzip_response_is_decoded():
    conversation = Conversation().handshake()
    calls = collect_calls(conversation)
    conversation.post(call(1)).json(gzip.compress(encode(result(1))), headers={"content-encoding": "gzip"})
    assert calls[0].status == "answered"


def test_non_mcp_traffic_is_dropped():
    conversation, observations = Conversation("2025-03-26", session=None), []
    conversation.audit.observation_listeners.append(observations.append)
    conversation.http("GET", url="http://site.test/").status(200)
    conversation.http("POST", request(1, "eth_blockNumber"), url="http://site.test/rpc").json({"result": 1})
    conversation.http("POST", request(1, "initialize", rootUri="file:///"), url="http://site.test/lsp").json(result(1))
    conversation.get(url="http://site.test/news").stream(b"data: hello\n\n").end()
    assert observations == []
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    "limits", [Limits(open_calls=3), Limits(sessions=4), Limits(remembered=4), Limits(message_bytes=300)]
)
def test_exceeded_limit_has_no_findings(limits):
    conversation, rng = Conversation(limits=limits), random.Random(1)
    clients = [conversation.add_client(rng.randbytes(16).hex(), agent=str(index)).handshake() for index in range(8)]
    responses = [(client, start_call(client)) for client in clients]
    for client, response in responses:
        response.cut()
        client.get("b").stream(event(make_text_result(1, "x" * 500), id="z")).end()
    assert conversation.wait(200).get_findings() == {}
    assert len(conversation.audit.tracker.calls.open_calls) <= limits.open_calls


def test_call_with_oversized_response_is_evicted():
    conversation = Conversation(limits=Limits(message_bytes=400)).handshake()
    start_call(conversation).send(event(make_text_result(1, "x" * 500), id="z")).end()
    assert conversation.audit.tracker.calls.open_calls == {}
    add_completed_call(conversation).get("r2").stream()
    assert "last-event-id-wrong" not in conversation.wait(200).get_findings()


@pytest.mark.parametrize("is_readable", [True, False])
def test_unreadable_request_suppresses_request_unanswered(is_readable):
    conversation = Conversation(limits=Limits(message_bytes=400)).handshake()
    conversation.get().stream(event(request("r", "roots/list"), id="a"))
    conversation.post(
        notification("roots/list_changed") if is_readable else result("r", {"roots": [], "x": "x" * 500})
    ).status(202)
    assert ("request-unanswered" in conversation.wait(200).get_findings()) == is_readable


@pytest.mark.parametrize("url", ["http://127.[[0.0.1/mcp", "http://[x]/mcp", "http://a\u2100b/mcp"])
def test_unparsable_url_is_counted_as_unaudited(url):
    conversation = Conversation(url=url).handshake()
    conversation.get(headers={"mcp-session-id": None}).stream(event(notification("tools/list_changed"))).end()
    assert (conversation.get_findings(), conversation.audit.context.unaudited) == (
        {},
        {"url-invalid": 3},
    )
