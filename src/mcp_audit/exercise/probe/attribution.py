"""Ties each finding to the scenarios and revisions whose traffic caused it."""

from bisect import bisect_right
from collections import Counter, defaultdict
from contextvars import ContextVar
from operator import itemgetter
from typing import TYPE_CHECKING

from mcp_audit.observations.types import CLIENT, Observation, ProcessEvent, Request, StdioChunk
from mcp_audit.protocol.model import Exchange, Subject
from mcp_audit.rules.probing.intents import UNUSUAL

if TYPE_CHECKING:
    from mcp_audit.audit.findings import Finding, FindingAggregator
    from mcp_audit.reports import model

DISCOVERY_PHASE = "discovery"  # the requests outside the scenarios, which detect revisions and log in
NONEXISTENT_VERSION_SCENARIO = "made-up-version"
START_UP_SCENARIO = "start-up"
TOOL_DEFINITIONS_SCENARIO = "tool-definitions"

current_scenario = ContextVar("current_scenario", default=DISCOVERY_PHASE)

type _FindingKey = tuple[str, str, str, str]


class FindingAttribution:
    """Its tables are bounded by the probe's request budget and by the audit's limit on findings."""

    def __init__(self, findings: FindingAggregator) -> None:
        # By exchange ID: when each scenario began to use the exchange. Scenarios share a stdio process in turn.
        self._scenario_starts: defaultdict[int, list[tuple[float, str]]] = defaultdict(list)
        # By finding: the number of violations for each scenario and revision, in order of first occurrence.
        self._counts: defaultdict[_FindingKey, Counter[tuple[str, str | None]]] = defaultdict(Counter)
        self._keys_beyond_tool_lists: set[_FindingKey] = set()  # with a violation outside a tools/list message
        findings.listeners.append(self._add_violation)
        findings.withdrawal_listeners.append(self._withdraw_violation)

    def record_observation(self, observation: Observation) -> None:
        if (
            type(observation) is Request
            or (type(observation) is StdioChunk and observation.sender == CLIENT)
            or (type(observation) is ProcessEvent and observation.kind in ("started", "stdin-closed"))
        ):
            self._scenario_starts[observation.exchange_id].append((observation.t, current_scenario.get()))

    def list_scenarios(self, finding: model.Finding) -> list[str]:
        """Return the scenarios that drew `finding`. One that the opening requests show gets only the first."""
        key = _make_key(finding.rule, finding)
        names = list(dict.fromkeys(name for name, _ in +self._counts[key]))
        if TOOL_DEFINITIONS_SCENARIO in names and key not in self._keys_beyond_tool_lists:
            return [TOOL_DEFINITIONS_SCENARIO]
        if DISCOVERY_PHASE in names:
            return [name for name in names if name != DISCOVERY_PHASE][:1] or names
        return names

    def get_revisions(self, finding: model.Finding) -> set[str | None]:
        return {revision for _, revision in +self._counts[_make_key(finding.rule, finding)]}

    def _add_violation(self, finding: Finding, subject: Subject) -> None:
        key = _make_key(finding.rule.id, finding)
        self._counts[key][self._get_origin(subject.exchange)] += 1
        if getattr(subject, "method", None) != "tools/list":
            self._keys_beyond_tool_lists.add(key)

    def _withdraw_violation(self, finding: Finding, exchange: Exchange) -> None:
        self._counts[_make_key(finding.rule.id, finding)][self._get_origin(exchange)] -= 1

    def _get_origin(self, exchange: Exchange) -> tuple[str, str | None]:
        if exchange.role == "initialize" and exchange.request.intent == UNUSUAL:  # on stdio, it opens the discovery
            return NONEXISTENT_VERSION_SCENARIO, exchange.revision
        starts = self._scenario_starts.get(exchange.id) or [(0.0, DISCOVERY_PHASE)]
        index = bisect_right(starts, exchange.request.t, key=itemgetter(0)) - 1
        return starts[max(0, index)][1], exchange.revision


def _make_key(rule_id: str, finding: Finding | model.Finding) -> _FindingKey:
    return rule_id, finding.party, finding.severity, finding.group
