"""Probes a server built on the official Python SDK. docs/probe.md gives the spec's position on each finding."""

import pytest

from support.bugs.web import serve_app
from support.probe_sdk_server import create_app

WORK_ARGUMENTS = ("--call", "work", "--args", '{"n": 2}')
COMMON_RULES = {"invalid-params-wrong-error", "resource-not-found-wrong-error"}
STREAMABLE_RULES = {*COMMON_RULES, "batch-rejected"}


@pytest.mark.parametrize(
    ("kind", "arguments", "expected_rules", "cut_count"),
    [
        ("default", (), {*STREAMABLE_RULES, "priming-event-missing"}, 0),
        ("store", WORK_ARGUMENTS, STREAMABLE_RULES, 8),
        ("store", ("--call", "test_reconnection", "--scenario", "server-close,resume-twice"), set(), 1),
        ("stateless", (), STREAMABLE_RULES, 0),
        ("sse", WORK_ARGUMENTS, COMMON_RULES, 0),
    ],
    ids=["default", "store", "polling", "stateless", "sse"],
)
def test_sdk_server_produces_known_findings(run_probe, kind, arguments, expected_rules, cut_count):
    with serve_app(create_app(kind)) as origin:
        outcome = run_probe(f"{origin}/{'sse' if kind == 'sse' else 'mcp'}", *arguments)
    assert outcome.rules == expected_rules
    assert [fault["outcome"] for fault in outcome.report["faults"]] == ["recovered"] * cut_count
    assert outcome.stderr == ""
