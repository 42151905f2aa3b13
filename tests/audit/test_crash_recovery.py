"""Outcomes of a fault that ends a stdio server."""

import pytest

from mcp_audit.observations.types import CommandExit, FaultArmed, FaultFired, ProcessEvent, StdioChunk
from support.conversation import Conversation, call, encode, initialize, initialized, notification, request, result
from support.features import make_tool

HUNG = ("silent", "client", True)
GAVE_UP = ("gave-up", None, False)
RECOVERED = ("recovered", None, False)


def start_server(conversation, annotations=None, name="server"):
    conversation.process("started", name).stdin(initialize()).stdout(initialized())
    conversation.stdin(notification("initialized"), request(9, "tools/list"))
    return conversation.stdout(result(9, {"tools": [make_tool(annotations=annotations or {"readOnlyHint": True})]}))


def crash_during_call(annotations=None, effect="breaks", view="sent"):
    conversation = start_server(Conversation(), annotations).stdin(call(1))
    conversation.feed(FaultArmed, 1, "cut")
    conversation.feed(FaultFired, 0, 1, effect, 1)
    conversation.feed(StdioChunk, 0, "server", encode(result(1)) + b"\n", view)
    return conversation.process("exited", "SIGKILL")


def get_verdict(conversation, expected_detail):
    [outcome] = conversation.get_outcomes()
    assert expected_detail in outcome.detail
    return outcome.result, outcome.party, outcome.failed


@pytest.mark.parametrize(
    ("annotations", "detail", "expected"),
    [
        ({"readOnlyHint": True}, "restarted the server, sent the call again", RECOVERED),
        ({"title": "Work"}, "twice", ("executed-twice", "client", False)),
        ({"destructiveHint": True}, "twice", ("executed-twice", "client", True)),
    ],
)
def test_retry_after_restart_is_judged_by_annotations(annotations, detail, expected):
    conversation = start_server(crash_during_call(annotations).wait(5), annotations).stdin(call(1)).stdout(result(1))
    assert get_verdict(conversation, detail) == expected


@pytest.mark.parametrize("effect", ["breaks", "slows"])
@pytest.mark.parametrize(
    ("seconds", "status", "detail", "expected"),
    [(0, 1, "did not restart", GAVE_UP), (60, 1, "silent for 60", HUNG), (2, None, "after the server crashed", HUNG)],
)
def test_without_restart_outcome_depends_on_command_exit(effect, seconds, status, detail, expected):
    conversation = crash_during_call(effect=effect).wait(seconds)
    conversation.feed(CommandExit, status)
    assert get_verdict(conversation, detail) == expected


def test_silence_without_command_exit_is_not_hang():
    assert get_verdict(crash_during_call().wait(600), "no restart was observed") == GAVE_UP


def test_start_of_another_server_is_not_restart():
    assert get_verdict(start_server(crash_during_call(), name="other"), "no restart was observed") == GAVE_UP


@pytest.mark.parametrize(("status", "detail", "expected"), [(0, "did not retry", GAVE_UP), (None, "then was", HUNG)])
def test_restart_without_retry_is_hang_only_if_command_is_killed(status, detail, expected):
    conversation = start_server(crash_during_call().wait(4)).wait(10)
    conversation.feed(CommandExit, status)
    assert get_verdict(conversation, detail) == expected


def test_kill_while_restarted_server_is_working_is_not_hang():
    conversation = start_server(crash_during_call()).stdin(call(1)).wait(10)
    conversation.feed(CommandExit, None)
    assert get_verdict(conversation, "no response so far") == ("silent", None, False)


def test_second_crash_during_retry_is_gave_up():
    conversation = start_server(crash_during_call()).stdin(call(1))
    conversation.feed(ProcessEvent, 0, "exited", "1")
    assert get_verdict(conversation, "the retry failed too") == GAVE_UP


@pytest.mark.parametrize(("status", "expected"), [(0, RECOVERED), (1, GAVE_UP), (None, HUNG)])
def test_crash_after_response_is_judged_by_command_exit(status, expected):
    conversation = crash_during_call(view="both")
    conversation.feed(CommandExit, status)
    assert get_verdict(conversation, "the server") == expected


def test_sigterm_that_stops_hung_command_is_not_finding():
    conversation = start_server(Conversation())
    conversation.feed(CommandExit, None)
    assert conversation.process("signalled", "SIGTERM").wait(5).get_findings() == {}
