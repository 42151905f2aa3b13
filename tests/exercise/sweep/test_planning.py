"""Tests the selection of a sweep's runs, and the command lines that reproduce them."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_audit.errors import UserError
from mcp_audit.exercise.sweep.call_profiler import CallProfiler
from mcp_audit.exercise.sweep.plan import MAX_CALLS, make_plan
from mcp_audit.exercise.sweep.repro_command import ShellQuoter
from mcp_audit.exercise.sweep.scenarios import MAX_BOUNDARIES, SCENARIOS, sample_boundaries
from mcp_audit.faults.registry import parse_fault
from mcp_audit.privacy.masking import Masker
from mcp_audit.reports.escaping import to_single_line
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    event,
    prime,
    progress,
    request,
    result,
    to_stateless,
)

RESUME_SCENARIOS = {"cut-withhold", "resume-cut-empty", "resume-cut-twice"}
SECRET = "s3cr3t-9f41c07be2"


def create_profiled_conversation(revision="2025-11-25"):
    conversation = Conversation(revision, **({"session": None} if revision == STATELESS_REVISION else {}))
    profiler = CallProfiler(conversation.audit)
    return conversation if revision == STATELESS_REVISION else conversation.handshake(), profiler.calls


def add_tool_call(conversation, request_id=1, name="work", step_count=3, has_event_ids=True):
    def make_event_id(step):
        return f"{request_id}-{step}" if has_event_ids else None

    message = call(request_id, name=name, token=request_id)
    response = conversation.post(
        to_stateless(message) if conversation.revision == STATELESS_REVISION else message
    ).stream()
    if has_event_ids and conversation.revision == "2025-11-25":
        response.send(prime(make_event_id(0)))
    response.send(*(event(progress(request_id, step), id=make_event_id(step)) for step in range(1, step_count + 1)))
    response.send(event(result(request_id), id=make_event_id("end"))).end()


@pytest.mark.parametrize(
    ("revision", "has_event_ids", "skipped"),
    [
        ("2025-11-25", True, set()),
        ("2025-11-25", False, {*RESUME_SCENARIOS, "poll"}),
        ("2025-06-18", True, {"poll", "reframe-priming"}),
        (STATELESS_REVISION, False, {*RESUME_SCENARIOS, "poll", "reframe-priming", "expire-session"}),
    ],
)
def test_scenarios_unsupported_by_revision_or_server_are_skipped(revision, has_event_ids, skipped):
    conversation, calls = create_profiled_conversation(revision)
    add_tool_call(conversation, has_event_ids=has_event_ids)
    plan = make_plan(calls, SCENARIOS, ())
    assert plan.skipped.keys() == skipped | {"reframe-json", "reframe-sse"}
    assert {cell.scenario.split()[0] for cell in plan.cells} == {
        scenario.name for scenario in SCENARIOS if not scenario.needs_token
    } - plan.skipped.keys()
    assert all(parse_fault(fault) for cell in plan.cells for fault in cell.faults)


def test_cut_after_targets_every_call_and_others_target_longest_applicable():
    conversation, calls = create_profiled_conversation()
    add_tool_call(conversation, 1, "short", step_count=0)
    add_tool_call(conversation, 2, "long")
    cells = make_plan(calls, SCENARIOS, ()).cells
    assert [cell.scenario for cell in cells if cell.target == "short"] == ["cut-after 1", "reframe-json"]
    assert "cut-reset" in [cell.scenario for cell in make_plan(calls, SCENARIOS, ["short"]).cells]


def test_plan_without_tool_calls_targets_other_methods():
    conversation, calls = create_profiled_conversation()
    assert {cell.target for cell in make_plan(calls, SCENARIOS, ()).cells} == {"initialize"}
    conversation.post(request(1, "resources/read", uri="note://one")).json(result(1, {"contents": []}))
    assert {cell.target for cell in make_plan(calls, SCENARIOS, ()).cells} == {"resources/read"}
    with pytest.raises(UserError, match="it called initialize, resources/read"):
        make_plan(calls, SCENARIOS, ["work"])


def test_calls_beyond_max_calls_are_skipped():
    conversation, calls = create_profiled_conversation()
    for number in range(1, MAX_CALLS + 4):
        add_tool_call(conversation, number, f"tool{number}", step_count=0)
    plan = make_plan(calls, SCENARIOS, ())
    assert len({cell.target for cell in plan.cells}) == MAX_CALLS
    assert "3 more calls" in plan.skipped


@given(st.integers(1, 20), st.integers(1, 10**6))
def test_long_streams_are_sampled(start, length):
    events = range(start, start + length)
    sample = sample_boundaries(events)
    assert sample == sorted(set(sample)) and len(sample) == min(length, MAX_BOUNDARIES)
    assert (sample[:2], sample[-1]) == (list(events[:2]), events[-1])


def parse_with_shell(line, **variables):
    completed = subprocess.run(
        ["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, env=os.environ | variables
    )
    return [os.fsdecode(argument) for argument in completed.stdout.split(b"\0")[:-1]]


@settings(max_examples=40)
@given(st.lists(st.text(st.sampled_from("a 0'\"\\$`*;!\n\t\x1bé\u202e\udcff")), min_size=1, max_size=4))
def test_quoted_arguments_round_trip_through_shell(arguments):
    line = ShellQuoter(Masker()).quote_command(arguments)
    assert to_single_line(line) == line
    assert parse_with_shell(line) == arguments


@pytest.mark.parametrize(
    "arguments",
    [
        ["--token", SECRET],
        [f"--api-key={SECRET}"],
        ["-H", f"Authorization: Bearer {SECRET}"],
        [f"--header=X-Api-Key: {SECRET}"],
        ["env", f"GITHUB_TOKEN={SECRET}"],
        ["env", f"OPENAI_KEY={SECRET}"],
        ["sh", "-c", f"client --password '{SECRET}' -H 'Cookie: a={SECRET}' {{url}}"],
        [f"https://example.com/mcp?key={SECRET}&page=2"],
        ["--config", f'{{"apiKey": "{SECRET}"}}'],
    ],
)
def test_credential_is_replaced_by_variable(arguments):
    quoter = ShellQuoter(Masker())
    line = quoter.quote_command(arguments)
    assert SECRET not in line and quoter.missing_variables == ["SECRET_1"]
    assert parse_with_shell(line, SECRET_1=SECRET) == arguments


def test_credential_known_from_traffic_or_environment_is_replaced(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "0ther-" + SECRET[::-1])
    masker = Masker()
    masker.learn_headers({"authorization": f"Bearer {SECRET}"})
    assert ShellQuoter(masker).quote_command([SECRET, "0ther-" + SECRET[::-1]]) == '"${SECRET_1:?}" "${MY_API_KEY:?}"'


def test_non_secret_arguments_are_unchanged(monkeypatch):
    monkeypatch.setenv("PWD", "/home/ada/project-1")
    assert ShellQuoter(Masker()).quote_command(["/home/ada/project-1/client.py"]) == "/home/ada/project-1/client.py"
    arguments = ["--max-tokens", "100", "--token-file", "a.txt", "--no-auth", "x", "--auth", "-v", "--url", "{url}"]
    arguments += ["npm", "run", "auth:test", "tests/session.py::test_x", "sh", "-c", 'client --token "$TOKEN"']
    assert parse_with_shell(ShellQuoter(Masker()).quote_command(arguments)) == arguments
