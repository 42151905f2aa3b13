"""The sweep's scenarios for a stdio server, and the selection of scenarios by transport."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mcp_audit.exercise.sweep.call_profiler import CallProfile
from mcp_audit.exercise.sweep.scenarios import (
    SCENARIOS,
    InapplicableError,
    Planner,
    Runs,
    Scenario,
    sample_boundaries,
)


def _plan_fault(kind: str, fault_keys: str, call: CallProfile) -> Runs:
    return {"": [f"{kind}:{call.request_selector}" + f",{fault_keys}" * bool(fault_keys)]}


def _plan_crash_after_progress(call: CallProfile) -> Runs:
    if not call.event_numbers:
        raise InapplicableError("the call reports no progress")
    return {
        str(count): [f"cut:{call.request_selector},after={count}"] for count in sample_boundaries(call.event_numbers)
    }


def _plan_split_character(call: CallProfile) -> Runs:
    if not call.has_non_ascii:
        raise InapplicableError("the response is all ASCII")
    return _plan_fault("reframe", "as=split-character", call)


def _reject_call(reason: str, _call: CallProfile) -> Runs:
    raise InapplicableError(reason)


def _create_scenario(name: str, summary: str, kind: str, fault_keys: str) -> Scenario:
    return Scenario(name, summary, partial(_plan_fault, kind, fault_keys))


STDIO_SCENARIOS = (
    _create_scenario(
        "crash-before-output", "Kill the server before any output of the call arrives.", "cut", "at=before-headers"
    ),
    Scenario(
        "crash-after-progress",
        "Kill the server after each progress notification in turn.",
        _plan_crash_after_progress,
        should_run_per_call=True,
    ),
    _create_scenario("crash-mid-line", "Kill the server in the middle of a line.", "cut", "at=mid-event"),
    _create_scenario("crash-after-response", "Kill the server once it has responded.", "cut", "at=after-response"),
    _create_scenario("exit-before-response", "End the server with status 0 before the response.", "cut", "how=end"),
    _create_scenario("hang", "Keep the server running, and never deliver the response.", "stall", ""),
    _create_scenario("slow", "Delay the call's output for 2 s.", "delay", "for=2s"),
    _create_scenario("duplicate-response", "Deliver the response twice.", "duplicate", "at=before-response"),
    _create_scenario("stray-output", "Write a line that is not JSON to stdout.", "inject", "message=stray output"),
)
ALL_SCENARIOS = (*SCENARIOS, *STDIO_SCENARIOS)

# The HTTP scenarios that also apply on stdio.
_SHARED_PLANNERS: dict[str, Planner] = {
    "lose-response": partial(_plan_fault, "lose-response", ""),
    "reframe-crlf": partial(_plan_fault, "reframe", "as=crlf"),
    "reframe-split-character": _plan_split_character,
}


def adapt_scenarios(scenarios: Sequence[Scenario], *, is_stdio: bool) -> list[Scenario]:
    """Return `scenarios` with the planners for one transport. An HTTP sweep lists stdio scenarios only if named."""
    http_scenarios = [scenario for scenario in scenarios if scenario not in STDIO_SCENARIOS]
    if is_stdio:
        reject_call = partial(_reject_call, "it needs an HTTP server")
        return [scenario for scenario in scenarios if scenario in STDIO_SCENARIOS] + [
            replace(scenario, plan_runs=_SHARED_PLANNERS.get(scenario.name, reject_call)) for scenario in http_scenarios
        ]
    if http_scenarios and len(scenarios) - len(http_scenarios) == len(STDIO_SCENARIOS):
        return http_scenarios
    reject_call = partial(_reject_call, "it needs a stdio server")
    return [
        replace(scenario, plan_runs=reject_call) if scenario in STDIO_SCENARIOS else scenario for scenario in scenarios
    ]
