"""Computes the verdict (a one-line summary) and the exit status of a report.

`Report.verdict` calls this module, so it declares the fields that it reads as protocols and does not import model.py.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from mcp_audit.audit.outcomes import OutcomeKind
from mcp_audit.config.severity import SEVERITIES, FailOn, Severity
from mcp_audit.observations.types import Party
from mcp_audit.protocol.model import CallStatus
from mcp_audit.reports.escaping import format_count

PASSED, FAILED, UNABLE = 0, 1, 2
SERVER_NEVER_ANSWERED = "the server never answered"  # a value of `Report.incomplete`

_SEVERITY_NOUNS = {"error": ("error",), "warning": ("warning",), "advice": ("piece of advice", "pieces of advice")}
_OUTCOME_LABELS: dict[str, str] = {
    "executed-twice": "executed twice",
    "gave-up": "gave up",
    "silent": "undecided",
    "recovered": "recovered",
    "not-triggered": "never fired",
}


class FindingView(Protocol):
    severity: Severity
    party: Party
    known: bool


class FaultView(Protocol):
    outcome: OutcomeKind
    failed: bool
    fired: int
    scenario: str | None


class ChangeView(Protocol):
    breaking: bool


class CallView(Protocol):
    fate: CallStatus
    faulted: bool


class TotalsView(Protocol):
    exchanges: int


class ReportView(Protocol):
    calls_omitted: int
    incomplete: str
    command_failure: str

    @property
    def totals(self) -> TotalsView: ...
    @property
    def findings(self) -> Sequence[FindingView]: ...
    @property
    def faults(self) -> Sequence[FaultView]: ...
    @property
    def changes(self) -> Sequence[ChangeView] | None: ...
    @property
    def rules(self) -> Sequence[object]: ...
    @property
    def calls(self) -> Sequence[CallView]: ...
    @property
    def unaudited(self) -> Mapping[str, int]: ...
    @property
    def threshold(self) -> Severity: ...


@dataclass(frozen=True, slots=True)
class Verdict:
    """The overall status and a one-line summary."""

    status: Literal["passed", "failed", "inconclusive"]
    summary: str


def is_failing(finding: FindingView, fail_on: FailOn) -> bool:
    return fail_on != "never" and not finding.known and SEVERITIES.index(finding.severity) <= SEVERITIES.index(fail_on)


def is_untested(fault: FaultView) -> bool:
    """Return whether `fault` never fired, outside a sweep. In a sweep, that only means an inapplicable scenario."""
    return fault.outcome == "not-triggered" and fault.scenario is None


def is_inconclusive(fault: FaultView) -> bool:
    """Return whether `fault`, outside a sweep, never fired or has an undecided outcome."""
    return is_untested(fault) or (fault.outcome == "silent" and not fault.failed and fault.scenario is None)


def get_exit_status(report: ReportView, fail_on: FailOn, *, needs_traffic: bool = True) -> int:
    if needs_traffic and not report.totals.exchanges:
        return UNABLE
    is_server_down = report.incomplete == SERVER_NEVER_ANSWERED and not any(fault.fired for fault in report.faults)
    if report.command_failure and not is_server_down:
        return FAILED
    if fail_on == "never":
        return UNABLE if report.incomplete else PASSED
    if any(is_failing(finding, fail_on) for finding in report.findings) or any(fault.failed for fault in report.faults):
        return FAILED
    if any(change.breaking for change in report.changes or ()):
        return FAILED
    return UNABLE if report.incomplete or any(map(is_inconclusive, report.faults)) else PASSED


def get_verdict(report: ReportView) -> Verdict:
    if not report.totals.exchanges:
        return Verdict("inconclusive", "no MCP traffic was seen, so nothing was checked")
    status = get_exit_status(report, report.threshold)
    findings, faults = _summarize_findings(report.findings), _summarize_faults(report.faults)
    if report.changes is not None:  # `diff` has no rules, because it shows findings as changes
        findings = [_summarize_changes(report.changes), *(findings if report.rules else ())]
    has_lost_calls = any(fault.outcome not in ("recovered", "not-triggered") for fault in report.faults)
    parts = (
        [*faults, _summarize_calls(report), *findings]
        if has_lost_calls
        else [_summarize_calls(report), *findings, *faults]
    )
    if unaudited_count := sum(report.unaudited.values()):
        parts.append(f"traffic went unaudited {format_count(unaudited_count, 'time')}")
    summary = "; ".join(filter(None, [report.command_failure, *parts]))
    summary += f"; incomplete: {report.incomplete}" if report.incomplete else ""
    return Verdict("passed" if status == PASSED else "failed" if status == FAILED else "inconclusive", summary)


def _summarize_changes(changes: Sequence[ChangeView]) -> str:
    breaking_count = sum(change.breaking for change in changes)
    return f"{format_count(len(changes), 'change')}, {breaking_count or 'none'} breaking" if changes else "no changes"


def _summarize_calls(report: ReportView) -> str:
    """Summarize the calls without a response, which need not violate a rule. Fault outcomes cover faulted calls."""
    lost_count = sum(call.fate not in ("answered", "error") and not call.faulted for call in report.calls)
    if not lost_count or any(fault.scenario for fault in report.faults):
        return ""
    return f"{'at least ' if report.calls_omitted else ''}{format_count(lost_count, 'call')} got no answer"


def _summarize_findings(findings: Sequence[FindingView]) -> list[str]:
    new_findings = [finding for finding in findings if not finding.known]
    parts = []
    for party in dict.fromkeys(finding.party for finding in new_findings):
        counts = Counter(finding.severity for finding in new_findings if finding.party == party)
        breakdown = ", ".join(
            format_count(counts[severity], *_SEVERITY_NOUNS[severity]) for severity in SEVERITIES if counts[severity]
        )
        parts.append(f"{breakdown} for the {party}")
    if known_count := len(findings) - len(new_findings):
        return [*(parts or ["no new findings"]), f"{known_count} known from the baseline"]
    return parts or ["no findings"]


def _summarize_faults(faults: Sequence[FaultView]) -> list[str]:
    applicable_faults = [fault for fault in faults if fault.outcome != "not-triggered" or is_untested(fault)]
    counts: Counter[str] = Counter(fault.outcome for fault in applicable_faults if not fault.failed)
    breakdown = ", ".join(f"{counts[outcome]} {label}" for outcome, label in _OUTCOME_LABELS.items() if counts[outcome])
    failed_faults = [fault for fault in applicable_faults if fault.failed]
    if not failed_faults:
        return [f"{format_count(len(applicable_faults), 'fault')}: {breakdown}"] if applicable_faults else []
    total_count = len(applicable_faults)
    subject = f"{len(failed_faults)} of {total_count:,} faults" if total_count > 1 else "the fault"
    summary = f"recovery failed after {subject}"
    counts = Counter(fault.outcome for fault in applicable_faults)
    losses = [
        f"{counts[outcome]} {_OUTCOME_LABELS[outcome]}" for outcome in ("executed-twice", "gave-up") if counts[outcome]
    ]
    return [f"{summary} ({', '.join(losses)})" if losses else summary]
