"""Each call gets exactly one CallRecord, with the status that its sender observed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_audit.config.limits import Limits
from mcp_audit.observations.types import Unaudited
from mcp_audit.protocol import hooks as on
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    encode,
    error,
    event,
    notification,
    prime,
    request,
    result,
    to_stateless,
)
from support.resuming import cancel_call, resume_call, start_call


def collect_records(conversation):
    records = []
    conversation.audit.add_listener(on.call_finished(), records.append)
    return records


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        (lambda client: client.post(call(1)).json(result(1)), "result"),
        (lambda client: client.post(call(1)).json(result(1, {"content": [], "isError": True})), "tool-error"),
        (lambda client: client.post(call(1)).json(error(1, -32602)), "error"),
        (lambda client: client.post(call(1)).status(503), "http-error"),
        (lambda client: client.post(call(1)).json(error(1, -32600), 400), "http-error"),
        (lambda client: (start_call(client).cut(), resume_call(client)), "result"),
        (lambda client: (start_call(client).cut(), cancel_call(client), resume_call(client)), "cancelled"),
        (lambda client: (start_call(client).cut(), client.wait(1000)), "unanswered"),
        (lambda client: (start_call(client).cut(), client.delete().status(200), client.wait(2)), "unanswered"),
        (lambda client: (start_call(client).send(event(result(1)), view="sent"), client.stop()), "unanswered"),
    ],
)
def test_http_call_gets_expected_status(scenario, expected):
    conversation = Conversation().handshake()
    records = collect_records(conversation)
    scenario(conversation)
    assert [record.status for record in records] == [expected]


def test_record_has_tool_duration_and_sizes():
    conversation = Conversation().handshake()
    records, response = collect_records(conversation), conversation.post(call(1, "search"))
    conversation.wait(2)
    response.json(result(1))
    [record] = records
    assert (record.method, record.tool, round(record.duration_seconds)) == ("tools/call", "search", 2)
    assert (record.request_bytes, record.response_bytes) == (len(encode(call(1, "search"))), len(encode(result(1))))


def test_stdio_call_is_finished_by_exit_and_not_by_closed_stdin():
    conversation = Conversation().process("started", "server")
    records = collect_records(conversation)
    conversation.stdin(call(1), call(2)).process("stdin-closed").wait(3).stdout(result(1)).process("exited", "0")
    assert [record.status for record in records] == ["result", "unanswered"]


ACTIONS = [
    lambda client, id: client.post(call(id)),
    lambda client, id: client.post(call(id)).json(result(id)),
    lambda client, id: client.post(call(id)).json(error(id, -32600), 400),
    lambda client, id: client.post([call(id), call(id + 1)]).injected(503),
    lambda client, id: client.post(call(id)).stream(prime(f"e{id}")).cut(),
    lambda client, id: client.post(to_stateless(call(id))).stream().end("client", clean=False),
    lambda client, id: client.get(f"e{id}").stream(event(result(id), id=f"r{id}")).end(),
    lambda client, id: client.get().stream(event(request(id, "ping"))),
    lambda client, id: client.post(result(id, {})).status(202),
    lambda client, id: client.add_client(f"session-{id}").handshake().post(call(id)).stream().cut(),
    lambda client, id: client.delete().status(200),
    lambda client, id: client.wait(10**id),
    lambda client, id: client.feed(Unaudited, "observations were dropped", 1, True),
    lambda client, id: client.stdin(call(id)),
    lambda client, id: client.stdin(notification("cancelled", requestId=id)),
    lambda client, id: client.stdout(result(id)),
    lambda client, id: client.process("exited", "1").process("started", "server"),
    lambda client, id: client.stop(),
    cancel_call,
]


@settings(deadline=None)
@given(
    st.sampled_from(["2025-03-26", "2025-11-25", STATELESS_REVISION]),
    st.sampled_from([Limits(), Limits(open_calls=2), Limits(sessions=4)]),
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3)), min_size=5, max_size=30),
)
def test_any_traffic_gives_exactly_one_record_per_call(revision, limits, steps):
    conversation = Conversation(revision, limits=limits).process("started", "server")
    records = collect_records(conversation)
    conversation.handshake()
    for action, id in steps:
        action(conversation, id)
    conversation.stop()
    assert len(records) == len({record.call for record in records}) == conversation.audit.tracker.calls.call_count
    assert all(record.duration_seconds >= 0 for record in records)
