import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.observations.types import FaultArmed, FaultFired, Gap, StdioChunk
from support.capturing import TRAFFIC_DIRECTORY
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    encode,
    error,
    initialize,
    initialized,
    notification,
    progress,
    request,
    result,
    to_stateless,
)
from support.features import CACHED

TRANSCRIPTS = sorted(TRAFFIC_DIRECTORY.glob("stdio/*.jsonl"))
PREFIX = "io.modelcontextprotocol/"
DISCOVER = to_stateless(request(0, "server/discover"))
LOG = notification("message", level="info", data="")
LISTEN = to_stateless(request(1, "subscriptions/listen", notifications={"toolsListChanged": True}))


def start_server():
    return Conversation().process("started", "server")


def start_stateful_session():
    return start_server().stdin(initialize()).stdout(initialized()).stdin(notification("initialized"))


def start_stateless_session():
    capabilities = {"tools": {"listChanged": True}, "logging": {}}
    discover_result = CACHED | {"supportedVersions": [STATELESS_REVISION], "capabilities": capabilities}
    return start_server().stdin(DISCOVER).stdout(to_stateless(result(0, discover_result)))


def make_subscription_notification(name, id=1, **params):
    return notification(name, _meta={PREFIX + "subscriptionId": id}, **params)


ACK = make_subscription_notification("subscriptions/acknowledged", notifications={"toolsListChanged": True})


@pytest.mark.parametrize("path", TRANSCRIPTS, ids=lambda path: path.stem)
def test_recorded_transcripts_have_no_findings(path):
    conversation, previous_time_ms = start_server(), 0
    for line in map(json.loads, path.read_text().splitlines()):
        conversation.wait((line["t"] - previous_time_ms) / 1000).feed(
            StdioChunk, 0, line["from"], line["line"].encode() + b"\n"
        )
        previous_time_ms = line["t"]
    assert conversation.process("stdin-closed").process("exited", "0").wait(5).get_findings() == {}
    assert conversation.has_passed("result-schema-invalid")
    assert not conversation.audit.context.unaudited


NON_MESSAGE_LINES = [
    b"Server ready",
    b"[INFO] ready",
    b"[",
    b'{"level":30,"method":"GET"}',
    b"42",
    b"\xff",
    b'{"a": 1',
    b"{'a': 1}",
]


@pytest.mark.parametrize("line", NON_MESSAGE_LINES)
def test_invalid_line_is_reported_and_next_message_is_parsed(line):
    conversation = start_stateful_session().stdin(call(1)).stdout(line, result(1))
    assert conversation.get_findings() == {"stdout-not-mcp": "server"}
    assert not conversation.audit.tracker.calls.open_calls
    assert start_stateful_session().stdin(line, call(1)).stdout(result(1)).get_findings() == {"stdin-not-mcp": "client"}


def test_blank_line_is_advice():
    assert [(finding.rule.id, finding.severity) for finding in start_stateful_session().stdout(b"\r").stop()] == [
        ("stdout-not-mcp", "advice")
    ]


def test_incomplete_object_is_reported_at_exit():
    assert start_stateful_session().stdout(b'{"a":').process("exited", "1").get_findings() == {
        "stdout-not-mcp": "server"
    }


def test_incomplete_line_from_killed_server_is_legal():
    conversation = start_stateful_session()
    conversation.feed(StdioChunk, 0, "server", b'{"jsonrpc":')
    assert conversation.process("exited", "-9").get_findings() == {}


@given(st.lists(st.integers(0, 150), max_size=6))
def test_line_split_at_any_offset_is_parsed(split_offsets):
    conversation = start_stateful_session().stdin(call(1))
    text = result(1, {"content": [{"type": "text", "text": "a\n\u2028\u0085é"}]})
    data = json.dumps(text, ensure_ascii=False).encode() + b"\r\n"
    for start, end in zip([0, *sorted(split_offsets)], [*sorted(split_offsets), None], strict=True):
        conversation.feed(StdioChunk, 0, "server", data[start:end])
    assert conversation.get_findings() == {}
    assert not conversation.audit.tracker.calls.open_calls


RESULT_WITH_BRACES = result(1, {"content": [{"type": "text", "text": '}} \\" NEWLINE ]'}]})


@pytest.mark.parametrize(
    "data", [json.dumps(RESULT_WITH_BRACES, indent=2).encode(), encode(RESULT_WITH_BRACES).replace(b"NEWLINE", b"\n")]
)
def test_multiline_message_is_one_finding(data):
    conversation = start_stateful_session().stdin(call(1)).stdout(data)
    assert conversation.get_findings() == {"stdio-embedded-newline": "server"}
    assert not conversation.audit.tracker.calls.open_calls


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["SIGTERM"], {"stdio-signalled-before-eof": "client"}),
        (["SIGINT"], {}),
        (["eof", "SIGTERM"], {}),
        (["SIGTERM", "eof"], {}),
    ],
)
def test_sigterm_without_eof_is_reported(steps, expected):
    conversation = start_stateful_session()
    for step in steps:
        conversation.process("stdin-closed") if step == "eof" else conversation.process("signalled", step)
    assert conversation.process("exited", "0").get_findings() == expected


def test_running_after_eof_is_reported_only_in_2026():
    assert start_stateless_session().process("stdin-closed").wait(3).get_findings() == {
        "stdio-no-exit-on-eof": "server"
    }
    assert start_stateless_session().process("stdin-closed").wait(1).process("exited", "0").wait(3).get_findings() == {}
    assert start_stateful_session().process("stdin-closed").wait(3).get_findings() == {}


def test_finishing_pending_call_after_eof_is_legal():
    conversation = (
        start_stateless_session()
        .stdin(to_stateless(call(1)))
        .process("stdin-closed")
        .wait(9)
        .stdout(to_stateless(result(1)))
    )
    assert conversation.wait(1).process("exited", "0").wait(5).get_findings() == {}


@pytest.mark.parametrize(
    ("delay_seconds", "message", "severity"),
    [(0.5, progress("p", 1), None), (5, progress("p", 1), "error"), (5, to_stateless(result(1)), "warning")],
)
def test_message_after_cancellation_is_reported_after_grace_period(delay_seconds, message, severity):
    conversation = (
        start_stateless_session()
        .stdin(to_stateless(call(1, token="p")), notification("cancelled", requestId=1))
        .wait(delay_seconds)
        .stdout(message)
    )
    assert [(finding.rule.id, finding.severity) for finding in conversation.stop()] == (
        [("message-after-cancel", severity)] if severity else []
    )


@pytest.mark.parametrize(
    ("first_method", "expected"), [("server/discover", {}), ("tools/list", {"discover-probe-skipped": "client"})]
)
def test_fallback_without_discover_is_reported(first_method, expected):
    conversation = start_server().stdin(to_stateless(request(9, first_method))).stdout(error(9, -32601))
    conversation.stdin(initialize()).stdout(initialized()).stdin(notification("initialized"), call(1)).stdout(result(1))
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("messages", "rule_id"),
    [
        ([ACK, make_subscription_notification("tools/list_changed"), notification("cancelled", requestId=1)], None),
        ([make_subscription_notification("tools/list_changed"), ACK], "subscription-ack-not-first"),
        ([ACK, notification("tools/list_changed")], "subscription-id-wrong"),
        ([ACK, make_subscription_notification("tools/list_changed", 2)], "subscription-id-wrong"),
        ([ACK, make_subscription_notification("prompts/list_changed")], "subscription-filter-violated"),
        ([ACK, notification("cancelled", requestId=2)], "server-cancel-misused"),
    ],
)
def test_subscription_rules_apply_on_stdio(messages, rule_id):
    assert start_stateless_session().stdin(LISTEN).stdout(*messages).get_findings() == (
        {rule_id: "server"} if rule_id else {}
    )


def test_notification_without_subscription_violates_filter():
    assert start_stateless_session().stdout(notification("tools/list_changed")).get_findings() == {
        "subscription-filter-violated": "server"
    }


def test_log_is_reported_unless_request_set_log_level():
    call_with_log_level = to_stateless(request(2, "tools/call", name="a", _meta={PREFIX + "logLevel": "info"}))
    assert start_stateless_session().stdin(to_stateless(call(1))).stdout(LOG).get_findings() == {
        "log-not-requested": "server"
    }
    assert (
        start_stateless_session()
        .stdin(call_with_log_level, to_stateless(call(1)))
        .stdout(LOG, to_stateless(result(2)), LOG)
        .get_findings()
        == {}
    )


CRASH_FINDINGS = {"stdio-server-crashed": "server"}
EVENT_STREAM = to_stateless(request(1, "events/stream", name="mail.received"))


@pytest.mark.parametrize("status", ["0", "1", "SIGSEGV", "SIGKILL"])
def test_exit_with_pending_call_is_crash(status):
    assert start_stateful_session().stdin(call(1)).process("exited", status).get_findings() == CRASH_FINDINGS


@pytest.mark.parametrize("first_request", [initialize(), DISCOVER])
def test_exit_on_first_request_is_crash(first_request):
    assert start_server().stdin(first_request).process("exited", "1").get_findings() == CRASH_FINDINGS


def test_crash_with_several_pending_calls_is_one_violation():
    [finding] = start_stateful_session().stdin(call(1), call(2)).process("exited", "3").stop()
    assert finding.count == 1
    assert "status 3" in finding.message
    assert "(id 1), the oldest of 2" in finding.message


@pytest.mark.parametrize(
    ("client_action", "status"),
    [
        (("stdin-closed",), "1"),
        (("signalled", "SIGINT"), "130"),
        (("signalled", "SIGKILL"), "SIGKILL"),
        (("signalled", "SIGUSR1"), "SIGUSR1"),
    ],
)
def test_exit_after_client_action_is_not_crash(client_action, status):
    assert (
        start_stateful_session().stdin(call(1)).process(*client_action).wait(5).process("exited", status).get_findings()
        == {}
    )


def test_exit_long_after_handled_user_signal_is_crash():
    conversation = start_stateful_session().process("signalled", "SIGUSR1").wait(5)
    assert conversation.stdin(call(1)).process("exited", "1").get_findings() == CRASH_FINDINGS


def test_exit_without_pending_call_is_not_crash():
    conversation = (
        start_stateful_session().stdin(call(1)).stdout(result(1)).stdin(call(2), notification("cancelled", requestId=2))
    )
    assert conversation.process("exited", "1").get_findings() == {}


@pytest.mark.parametrize(("status", "expected"), [("SIGKILL", {}), ("1", CRASH_FINDINGS)])
def test_fault_explains_only_exit_by_sigkill(status, expected):
    conversation = start_stateful_session().stdin(call(1))
    conversation.feed(FaultArmed, 1, "stall")
    conversation.feed(FaultFired, 0, 1, "slows", 1)
    assert conversation.process("exited", status).get_findings() == expected


@pytest.mark.parametrize(("status", "expected"), [("0", {}), ("1", CRASH_FINDINGS)])
def test_exit_with_only_subscription_open_is_crash_unless_status_is_zero(status, expected):
    assert start_stateless_session().stdin(LISTEN).stdout(ACK).process("exited", status).get_findings() == expected


def test_exit_after_unaudited_output_is_not_crash():
    conversation = start_stateful_session().stdin(call(1))
    conversation.feed(Gap, 0, "message-size-limit")
    assert conversation.process("exited", "1").get_findings() == {}


@pytest.mark.parametrize(
    ("late_message", "expected"),
    [
        (to_stateless(result(1, {})), {}),
        (make_subscription_notification("events/heartbeat", cursor="c"), {"message-after-cancel": "server"}),
    ],
)
def test_cancelled_event_stream_may_send_only_its_result(late_message, expected):
    conversation = (
        start_stateless_session()
        .stdin(EVENT_STREAM)
        .stdout(make_subscription_notification("events/active", cursor="c"))
        .wait(200)
    )
    conversation.stdin(notification("cancelled", requestId=1)).wait(5).stdout(late_message)
    assert conversation.get_findings() == expected


def test_running_after_eof_is_reported_with_open_event_stream():
    conversation = (
        start_stateless_session()
        .stdin(EVENT_STREAM)
        .stdout(make_subscription_notification("events/active", cursor="c"))
    )
    assert conversation.process("stdin-closed").wait(10).get_findings() == {"stdio-no-exit-on-eof": "server"}
