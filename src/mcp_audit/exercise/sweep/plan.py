"""Selects the runs of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mcp_audit.errors import UserError
from mcp_audit.exercise.sweep.call_profiler import TOOL_CALL, CallProfile
from mcp_audit.exercise.sweep.scenarios import SCENARIOS, InapplicableError, Scenario
from mcp_audit.exercise.sweep.stdio_scenarios import adapt_scenarios
from mcp_audit.reports.escaping import format_count

MAX_CALLS = 10
_HANDSHAKE_METHODS = ("initialize", "server/discover")


@dataclass(frozen=True, slots=True)
class Cell:
    """One run. `scenario` and `target` are its coordinates in the recovery matrix."""

    scenario: str
    target: str
    faults: list[str]


@dataclass(slots=True)
class Plan:
    cells: list[Cell] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # maps each skipped item to the reason


def make_plan(calls: Mapping[str, CallProfile], scenarios: Sequence[Scenario], call_names: Sequence[str]) -> Plan:
    """Pair every scenario with each call in `call_names`. Without names, most use only the first applicable call."""
    plan = Plan()
    targets = _find_named_calls(calls, call_names) if call_names else _select_default_calls(calls)
    if not call_names and (excess_count := len(targets[MAX_CALLS:])):
        plan.skipped[format_count(excess_count, "more call")] = (
            f"the {MAX_CALLS} longest streams were selected; --call names others"
        )
        del targets[MAX_CALLS:]
    if not any(call.has_token for call in calls.values()):
        scenarios = _omit_default_oauth_scenarios(scenarios)
    scenarios = adapt_scenarios(scenarios, is_stdio=any(call.is_stdio for call in calls.values()))
    for scenario in scenarios:
        cells: list[Cell] = []
        reasons: dict[str, str] = {}
        for call in targets:
            if scenario.needs_token and not call.has_token:
                reasons[call.name] = "the call has no bearer token"
                continue
            try:
                runs = scenario.plan_runs(call)
            except InapplicableError as reason:
                reasons[call.name] = str(reason)
                continue
            cells += [Cell(f"{scenario.name} {key}".strip(), call.name, faults) for key, faults in runs.items()]
            if not (call_names or scenario.should_run_per_call):
                break
        if not cells:
            plan.skipped[scenario.name] = next(iter(reasons.values()), "no call was answered")
        elif call_names:
            plan.skipped |= {f"{scenario.name} on {name}": reason for name, reason in reasons.items()}
        plan.cells += sorted(cells, key=lambda cell: (len(cell.scenario), cell.scenario))
    return plan


def _omit_default_oauth_scenarios(scenarios: Sequence[Scenario]) -> Sequence[Scenario]:
    """Omit the OAuth scenarios, unless the selection singles out some of them. Those are reported as skipped."""
    has_all = all(scenario in scenarios for scenario in SCENARIOS if scenario.needs_token)
    other_scenarios = [scenario for scenario in scenarios if not scenario.needs_token]
    return other_scenarios if has_all and other_scenarios else scenarios


def _select_default_calls(calls: Mapping[str, CallProfile]) -> list[CallProfile]:
    """Return the tool calls, or else the other calls, or else the handshake, sorted by descending stream length."""
    tools = [call for call in calls.values() if call.method == TOOL_CALL]
    excess_count = [call for call in calls.values() if call.method not in _HANDSHAKE_METHODS]
    return sorted(tools or excess_count or calls.values(), key=lambda call: -len(call.event_numbers))


def _find_named_calls(calls: Mapping[str, CallProfile], names: Sequence[str]) -> list[CallProfile]:
    targets = []
    for name in dict.fromkeys(names):
        matches = [call for call in calls.values() if name in (call.name, call.method)]
        if not matches:
            raise UserError(
                f"the command got no response to a call of {name!r}; it called {', '.join(calls) or 'nothing'}"
            )
        targets += [call for call in matches if call not in targets]
    return targets
