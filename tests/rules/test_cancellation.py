"""Cancellation and progress."""

import pytest

from mcp_audit.observations.types import Request
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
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


@pytest.fixture
def conversation():
    return Conversation().handshake()


@pytest.fixture
def stdio_conversation():
    conversation = Conversation().process("started", "server")
    return conversation.stdin(initialize()).stdout(initialized()).stdin(notification("initialized"))


def make_cancellation(id):
    return notification("cancelled", requestId=id)


@pytest.mark.parametrize("id", [9, "1"])
def test_cancellation_of_unknown_id_is_reported(stdio_conversation, id):
    assert stdio_conversation.stdin(call(1), make_cancellation(id)).get_findings() == {
        "cancel-unknown-request": "client"
    }


@pytest.mark.parametrize(("delay", "expected"), [(0.1, {}), (10, {"cancel-unknown-request": "client"})])
def test_cancellation_is_reported_only_long_after_response(conversation, delay, expected):
    conversation.post(call(1)).json(result(1))
    conversation.wait(delay).post(make_cancellation(1)).status(202)
    assert conversation.get_findings() == expected


def test_cancellation_of_later_rejected_or_unobserved_request_is_legal(conversation):
    conversation.post(make_cancellation(1)).status(202)
    conversation.post(call(1)).json(result(1))
    conversation.post(call(2)).status(429)
    conversation.wait(10).post(make_cancellation(2)).status(202)
    conversation.add_client().post(make_cancellation(5)).status(202)
    assert conversation.get_findings() == {}


def test_cancellation_after_misrouted_response_is_legal(conversation):
    stream = conversation.get().stream()
    conversation.post(call(1)).stream(prime("a"))
    stream.send(event(result(1)))
    conversation.wait(60).post(make_cancellation(1)).status(202)
    assert conversation.get_findings() == {"response-on-get-stream": "server"}


def test_cancellation_of_initialize_is_reported():
    conversation = Conversation().process("started", "server").stdin(initialize(), make_cancellation(0))
    assert conversation.get_findings() == {"initialize-cancelled": "client"}


def test_cancellation_of_discovery_is_legal():
    conversation = (
        Conversation()
        .process("started", "server")
        .stdin(to_stateless(request(0, "server/discover")), make_cancellation(0))
    )
    conversation.stdin(initialize(id=1)).stdout(initialized(id=1)).stdin(notification("initialized"))
    assert conversation.wait(200).get_findings() == {}


@pytest.mark.parametrize(("delay", "expected"), [(0.5, {}), (5, {"response-after-cancel": "server"})])
def test_response_after_cancellation_is_reported_after_grace_period(stdio_conversation, delay, expected):
    assert (
        stdio_conversation.stdin(call(1), make_cancellation(1)).wait(delay).stdout(result(1)).get_findings() == expected
    )


def test_response_after_rejected_cancellation_is_legal(conversation):
    http_response = conversation.post(call(1))
    conversation.post(make_cancellation(1)).status(429)
    conversation.wait(5)
    http_response.json(result(1))
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(("delay", "expected"), [(0.1, {"cancel-race-mishandled": "server"}), (60, {})])
def test_session_loss_right_after_late_cancellation_is_reported(conversation, delay, expected):
    conversation.post(call(1)).json(result(1))
    conversation.post(make_cancellation(1)).status(202)
    conversation.wait(delay).post(call(2)).status(404)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("is_stdin_closed", "expected"), [(False, {"cancel-race-mishandled": "server"}), (True, {})])
def test_exit_after_late_cancellation_is_reported_unless_stdin_closed(stdio_conversation, is_stdin_closed, expected):
    stdio_conversation.stdin(call(1)).stdout(result(1)).stdin(make_cancellation(1))
    if is_stdin_closed:
        stdio_conversation.process("stdin-closed")
    assert stdio_conversation.process("exited", "1").get_findings() == expected


@pytest.mark.parametrize("next_action", ["continues", "cancels", "deletes", "exits"])
def test_closed_call_is_reported_only_if_client_continues_without_cancel(conversation, next_action):
    conversation.post(call(1)).end("client", clean=False)
    if next_action == "cancels":
        conversation.post(make_cancellation(1)).status(202)
    if next_action in ("continues", "cancels"):
        conversation.wait(1).post(call(2)).json(result(2))
    if next_action == "deletes":
        conversation.wait(1).delete().status(200)
    assert conversation.wait(20).get_findings() == (
        {"abandoned-without-cancel": "client"} if next_action == "continues" else {}
    )


@pytest.mark.parametrize("token", ["other", "1"])
def test_progress_with_unknown_token_is_reported(conversation, token):
    conversation.post(call(1, token=1)).stream(prime("a"), event(progress(token, 1)), event(result(1))).end()
    stateless_conversation = Conversation(STATELESS_REVISION)
    stateless_conversation.post(to_stateless(call(1, token=1))).stream(
        event(progress(token, 1)), event(to_stateless(result(1)))
    ).end()
    assert conversation.get_findings() == stateless_conversation.get_findings() == {"progress-token-unknown": "server"}


def test_progress_after_response_is_reported(stdio_conversation):
    stdio_conversation.stdin(call(1, token="t")).stdout(result(1), progress("t", 1))
    assert stdio_conversation.get_findings() == {"progress-token-unknown": "server"}


@pytest.mark.parametrize(("delay", "expected"), [(0.01, {}), (5, {"progress-token-unknown": "server"})])
def test_progress_on_other_connection_may_race_response(conversation, delay, expected):
    stream = conversation.get().stream()
    conversation.post(call(1, token="t")).json(result(1))
    conversation.wait(delay)
    stream.send(event(progress("t", 1)))
    assert conversation.get_findings() == expected


def test_progress_for_cancelled_or_unobserved_call_is_legal(stdio_conversation):
    stdio_conversation.stdin(call(1, token="t"), make_cancellation(1)).stdout(error(1, 0)).wait(5).stdout(
        progress("t", 1)
    )
    stdio_conversation.add_client().get().stream(event(progress("t", 1)))
    assert stdio_conversation.get_findings() == {}


def test_progress_for_running_task_is_legal(stdio_conversation):
    times = {"createdAt": "2027-01-01T00:00:00Z", "lastUpdatedAt": "2027-01-01T00:00:00Z"}
    task = {"taskId": "k", "status": "working", "ttl": None, **times}
    stdio_conversation.stdin(request(1, "tools/call", name="work", task={}, _meta={"progressToken": "t"}))
    stdio_conversation.stdout(result(1, {"task": task})).wait(5).stdout(progress("t", 1))
    assert "progress-token-unknown" not in stdio_conversation.get_findings()


@pytest.mark.parametrize(("second_value", "is_violation"), [(0, True), (1, True), (1.5, False)])
def test_non_increasing_progress_is_reported(stdio_conversation, second_value, is_violation):
    stdio_conversation.stdin(call(1, token="t")).stdout(progress("t", 1), progress("t", second_value), result(1))
    stdio_conversation.stdin(call(2, token="t")).stdout(progress("t", 0), result(2))
    assert stdio_conversation.get_findings() == ({"progress-not-increasing": "server"} if is_violation else {})


def test_token_shared_by_two_calls_gives_one_finding(stdio_conversation):
    stdio_conversation.stdin(call(1, token="t"), call(2, token="t"))
    stdio_conversation.stdout(progress("t", 1), progress("t", 1), result(1), progress("t", 2), result(2))
    assert stdio_conversation.get_findings() == {"progress-token-duplicate": "client"}


def test_token_shared_by_two_posts_is_reported(conversation):
    conversation.post(call(1, token="t"))
    conversation.post(call(2, token="t"))
    assert conversation.get_findings() == {"progress-token-duplicate": "client"}


def test_retyped_cancelled_and_other_client_tokens_are_not_duplicates(conversation):
    conversation.post(call(1, token=1))
    conversation.post(call(2, token="1"))
    conversation.post(make_cancellation(2)).status(202)
    conversation.post(call(3, token="1"))
    for _ in range(2):
        conversation.add_client(None, revision=STATELESS_REVISION).post(to_stateless(call(1, token=1)))
    assert conversation.get_findings() == {}


TASK = {"taskId": "k", "ttl": None, "createdAt": "2027-01-01T00:00:00Z", "lastUpdatedAt": "2027-01-01T00:00:00Z"}
TASK_CALL = request(1, "tools/call", name="work", task={}, _meta={"progressToken": "t"})


def start_task(conversation):
    return conversation.stdin(TASK_CALL).stdout(result(1, {"task": TASK | {"status": "working"}}))


def close_for_polling(conversation, *events):
    conversation.post(call(1, token="t")).stream(prime("a0", retry=10), *events).end()
    return conversation.wait(0.1)


def test_session_expiry_after_serving_later_call_is_not_cancel_race(conversation):
    conversation.post(call(1)).json(result(1))
    conversation.post(make_cancellation(1)).status(202)
    conversation.post(call(2)).json(result(2))
    conversation.wait(1).post(call(3)).status(404)
    assert conversation.get_findings() == {}


def test_exit_after_serving_later_call_is_not_cancel_race(stdio_conversation):
    stdio_conversation.stdin(call(1)).stdout(result(1)).stdin(make_cancellation(1), call(2)).stdout(result(2))
    assert stdio_conversation.process("exited", "1").get_findings() == {}


def test_exit_after_late_cancellation_with_pending_call_is_one_finding(stdio_conversation):
    stdio_conversation.stdin(call(1)).stdout(result(1)).stdin(make_cancellation(1), call(2))
    assert stdio_conversation.process("exited", "1").get_findings() == {"cancel-race-mishandled": "server"}


@pytest.mark.parametrize(("delay", "expected"), [(5, "server"), (0, None)])
def test_response_after_cancel_on_resumed_stream_counts_unless_queued(conversation, delay, expected):
    close_for_polling(conversation).post(make_cancellation(1)).status(202)
    resumed = conversation.wait(5).get("a0").stream()
    conversation.wait(delay)
    resumed.send(event(result(1), id="a1")).end()
    assert conversation.get_findings().get("response-after-cancel") == expected


def test_task_creation_after_cancel_notification_is_not_response_after_cancel(stdio_conversation):
    stdio_conversation.stdin(TASK_CALL, make_cancellation(1)).wait(5).stdout(
        result(1, {"task": TASK | {"status": "working"}})
    )
    assert "response-after-cancel" not in stdio_conversation.get_findings()


@pytest.mark.parametrize(("delay", "expected"), [(5, "server"), (0, None)])
def test_stale_server_cancel_on_resumed_stream_counts_unless_queued(conversation, delay, expected):
    close_for_polling(conversation, event(request(7, "ping"), id="a1")).post(result(7, {})).status(202)
    resumed = conversation.wait(5).get("a1").stream()
    conversation.wait(delay)
    resumed.send(event(make_cancellation(7), id="a2"))
    assert conversation.get_findings().get("cancel-unknown-request") == expected


@pytest.mark.parametrize(("sends_cancel", "expected"), [(False, "client"), (True, None)])
def test_closing_resumed_stream_needs_cancellation(conversation, sends_cancel, expected):
    close_for_polling(conversation).get("a0").stream().end("client", clean=False)
    conversation.wait(1).post(call(2)).json(result(2))
    if sends_cancel:
        conversation.wait(30).post(make_cancellation(1)).status(202)
    assert conversation.get_findings().get("abandoned-without-cancel") == expected


def test_abandoned_call_is_reported_when_client_continues_much_later(conversation):
    conversation.post(call(1)).end("client", clean=False)
    conversation.wait(45).post(call(2)).json(result(2))
    assert conversation.get_findings() == {"abandoned-without-cancel": "client"}


def test_resume_of_another_stream_does_not_excuse_abandoned_call(conversation):
    close_for_polling(conversation).get("a0").stream(event(result(1), id="a1")).end()
    conversation.post(call(2)).end("client", clean=False)
    conversation.wait(1).post(call(3)).json(result(3))
    assert conversation.get_findings() == {"abandoned-without-cancel": "client"}


@pytest.mark.parametrize(
    ("status", "expected"), [("completed", "server"), ("failed", "server"), ("cancelled", "server"), ("working", None)]
)
@pytest.mark.parametrize("is_polled", [True, False])
def test_progress_after_terminal_task_status_is_reported(stdio_conversation, status, expected, is_polled):
    start_task(stdio_conversation)
    if is_polled:
        stdio_conversation.stdin(request(2, "tasks/get", taskId="k")).stdout(result(2, TASK | {"status": status}))
    else:
        stdio_conversation.stdout(notification("tasks/status", **TASK, status=status))
    assert stdio_conversation.stdout(progress("t", 1)).get_findings().get("progress-token-unknown") == expected


def test_progress_after_task_result_is_reported(stdio_conversation):
    start_task(stdio_conversation).stdin(request(2, "tasks/result", taskId="k")).stdout(result(2), progress("t", 1))
    assert stdio_conversation.get_findings()["progress-token-unknown"] == "server"


def test_task_token_stays_valid_after_another_request_used_it(stdio_conversation):
    start_task(stdio_conversation).stdin(call(2, token="t")).stdout(result(2), progress("t", 1))
    assert "progress-token-unknown" not in stdio_conversation.get_findings()


@pytest.mark.parametrize(("value", "expected"), [(1, "server"), (3, None)])
def test_task_progress_must_increase(stdio_conversation, value, expected):
    start_task(stdio_conversation).stdout(progress("t", 2), progress("t", value))
    assert stdio_conversation.get_findings().get("progress-not-increasing") == expected


def test_progress_after_result_of_cancelled_call_is_reported(stdio_conversation):
    stdio_conversation.stdin(call(1, token="t"), make_cancellation(1)).stdout(result(1)).wait(5).stdout(
        progress("t", 1)
    )
    assert stdio_conversation.get_findings() == {"progress-token-unknown": "server"}


@pytest.mark.parametrize(("token", "expected"), [("other", {"progress-token-unknown": "server"}), ("t", {})])
def test_progress_token_on_resumed_stream_must_be_known(conversation, token, expected):
    close_for_polling(conversation).get("a0").stream(
        event(progress(token, 1), id="a1"), event(result(1), id="a2")
    ).end()
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("delay", "expected"), [(5, "server"), (0, None)])
def test_progress_for_finished_call_on_resumed_get_counts_unless_queued(conversation, delay, expected):
    conversation.get().stream(prime("g0", retry=10)).end()
    conversation.post(call(1, token="t")).json(result(1))
    resumed = conversation.wait(5).get("g0").stream()
    conversation.wait(delay)
    resumed.send(event(progress("t", 1), id="g1"))
    assert conversation.get_findings().get("progress-token-unknown") == expected


@pytest.mark.parametrize(("token", "expected"), [("other", "server"), ("t", None)])
def test_stateless_progress_token_is_checked_on_server_that_also_has_sessions(conversation, token, expected):
    client = conversation.add_client(None, revision=STATELESS_REVISION)
    client.post(to_stateless(call(0))).json(to_stateless(result(0)))
    client.post(to_stateless(call(1, token="t"))).stream(
        event(progress(token, 1)), event(to_stateless(result(1)))
    ).end()
    assert conversation.get_findings().get("progress-token-unknown") == expected


@pytest.mark.parametrize(("cursor", "value", "expected"), [("a1", 1, "server"), ("a1", 6, None), ("a0", 5, None)])
def test_progress_must_increase_across_resume(conversation, cursor, value, expected):
    close_for_polling(conversation, event(progress("t", 5), id="a1"))
    conversation.get(cursor).stream(event(progress("t", value), id="a2"), event(result(1), id="a3")).end()
    assert conversation.get_findings().get("progress-not-increasing") == expected


@pytest.mark.parametrize(("delay", "expected"), [(5, "server"), (0, None)])
def test_progress_must_increase_across_streams_unless_values_crossed(conversation, delay, expected):
    standalone_stream = conversation.get().stream()
    conversation.post(call(1, token="t")).stream(prime("a"), event(progress("t", 5), id="b"))
    conversation.wait(delay)
    standalone_stream.send(event(progress("t", 1)))
    assert conversation.get_findings().get("progress-not-increasing") == expected


def test_unaudited_request_may_have_been_the_cancellation(conversation):
    conversation.post(call(1)).end("client", clean=False)
    conversation.feed(Request, 99, "POST", conversation.url, {"mcp-session-id": conversation.session}, None)
    conversation.wait(1).post(call(2)).json(result(2))
    assert "abandoned-without-cancel" not in conversation.get_findings()
