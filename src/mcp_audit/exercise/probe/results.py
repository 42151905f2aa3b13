"""Adds the result of each scenario, and the origin of each finding, to the probe's report."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mcp_audit.config.severity import SEVERITIES
from mcp_audit.exercise.probe.attribution import DISCOVERY_PHASE, START_UP_SCENARIO, FindingAttribution
from mcp_audit.protocol.revisions import V2026_07
from mcp_audit.reports.model import Finding, Report
from mcp_audit.reports.scenario_model import ScenarioResult, ScenarioStatus


@dataclass(slots=True)
class ScenarioOutcome:
    """How the runs of one scenario ended, regardless of findings."""

    completed_revisions: list[str] = field(default_factory=list)
    skip_reason: str = ""  # masked
    is_inconclusive: bool = False


def select_current_revisions(revisions: Sequence[str]) -> list[str]:
    """Return the newest revision of each era from `revisions`, which are sorted newest first."""
    return list(revisions[: 2 if V2026_07 in revisions else 1])


def add_scenario_results(
    report: Report, outcomes: dict[str, ScenarioOutcome], attribution: FindingAttribution, revisions: Sequence[str]
) -> None:
    older_revisions = set(revisions).difference(select_current_revisions(revisions))
    for finding in report.findings:
        finding.scenarios = [
            START_UP_SCENARIO if name == DISCOVERY_PHASE and START_UP_SCENARIO in outcomes else name
            for name in attribution.list_scenarios(finding)
        ]
        finding_revisions = attribution.get_revisions(finding)
        finding.older_revision_only = bool(finding_revisions) and finding_revisions <= older_revisions
    for name, outcome in outcomes.items():
        findings = [finding for finding in report.findings if name in finding.scenarios]
        report.scenarios.append(
            ScenarioResult(
                scenario=name,
                result=_get_status(name, outcome, findings, report),
                revisions=outcome.completed_revisions,
                rules=list(dict.fromkeys(finding.rule for finding in findings)),
                reason=outcome.skip_reason,
            )
        )


def _get_status(name: str, outcome: ScenarioOutcome, findings: list[Finding], report: Report) -> ScenarioStatus:
    failing_severities = SEVERITIES[: SEVERITIES.index(report.threshold) + 1]
    if any(finding.severity in failing_severities and not finding.known for finding in findings) or any(
        fault.failed and f"({name}, " in fault.fault for fault in report.faults
    ):
        return "failed"
    if outcome.is_inconclusive:
        return "inconclusive"
    return "findings" if findings else "passed" if outcome.completed_revisions else "skipped"
