"""Merges the reports of several runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from mcp_audit.audit.call_statistics import merge_statistics
from mcp_audit.audit.conformance.results import merge_results
from mcp_audit.config.severity import SEVERITIES
from mcp_audit.reports.escaping import to_single_line
from mcp_audit.reports.incomplete_calls import MAX_LISTED_CALLS
from mcp_audit.reports.model import Finding, Report, RuleStatus, Totals
from mcp_audit.reports.view_model import get_fault_name

_STATUSES_BY_PRECEDENCE = ("not-observed", "passed", "failed")  # lowest first


def merge_reports(reports: Sequence[Report]) -> Report:
    """Return one report. Equal findings sum their counts and keep the first's evidence; faults are concatenated."""
    calls = [call for report in reports for call in report.calls]
    started = min((report.started for report in reports if report.started is not None), default=None)
    return Report(
        fail_on=reports[0].fail_on if reports else "error",
        started=started,
        ended=max((report.ended for report in reports if report.ended is not None), default=None),
        totals=Totals(**sum((Counter(dict(report.totals)) for report in reports), Counter())),
        findings=_merge_findings([finding for report in reports for finding in report.findings]),
        rules=_merge_rule_statuses([rule for report in reports for rule in report.rules]),
        suite_checks=merge_results(result for report in reports for result in report.suite_checks),
        faults=[fault for report in reports for fault in report.faults],
        statistics=merge_statistics(row for report in reports for row in report.statistics),
        logins=[login for report in reports for login in report.logins],
        logins_omitted=sum(report.logins_omitted for report in reports),
        calls=calls[:MAX_LISTED_CALLS],
        calls_omitted=len(calls[MAX_LISTED_CALLS:]) + sum(report.calls_omitted for report in reports),
        skipped=list({(entry.check, entry.reason): entry for report in reports for entry in report.skipped}.values()),
        unaudited=sum((Counter(report.unaudited) for report in reports), Counter()),
        notes=list(dict.fromkeys(note for report in reports for note in report.notes)),
        internal_errors=list(dict.fromkeys(error for report in reports for error in report.internal_errors)),
        timelines=[
            replace(
                rows,
                title=rows.title or _get_run_title(report),
                offset=rows.offset + _get_start_offset_ms(report, started),
            )
            for report in reports
            for rows in report.timelines
        ],
    )


def _get_start_offset_ms(report: Report, started: float | None) -> float:
    """Return the milliseconds from `started` to the start of `report`, which aligns timeline and evidence times."""
    return 0 if report.started is None or started is None else round((report.started - started) * 1000, 1)


def _get_run_title(report: Report) -> str:
    return to_single_line(get_fault_name(report.faults[0])) if report.faults else "no fault"


def _merge_findings(findings: list[Finding]) -> list[Finding]:
    merged: dict[tuple[str, ...], Finding] = {}
    for finding in findings:
        key = finding.rule, finding.party, finding.severity, finding.server, finding.group
        if first := merged.get(key):
            last_at = max(first.last_at, finding.last_at)
            finding = first.model_copy(update={"count": first.count + finding.count, "last_at": last_at})
        merged[key] = finding
    return sorted(merged.values(), key=lambda finding: (SEVERITIES.index(finding.severity), finding.first_at))


def _merge_rule_statuses(rules: list[RuleStatus]) -> list[RuleStatus]:
    merged: dict[str, RuleStatus] = {}
    for rule in rules:
        merged[rule.rule] = max(
            merged.get(rule.rule, rule), rule, key=lambda entry: _STATUSES_BY_PRECEDENCE.index(entry.status)
        )
    return list(merged.values())
