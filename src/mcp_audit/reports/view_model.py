"""The layout-independent content of the human-readable report formats."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from mcp_audit.audit.evidence import ANONYMOUS_SESSION_PREFIX
from mcp_audit.audit.outcomes import OUTCOMES_BY_SEVERITY
from mcp_audit.reports.escaping import format_count
from mcp_audit.reports.model import Change
from mcp_audit.wire.unaudited import describe_reason

if TYPE_CHECKING:
    from mcp_audit.audit.evidence import Evidence
    from mcp_audit.reports.model import FaultOutcome, Finding, IncompleteCall, Report

OLDER_FINDINGS_TITLE = "Findings only in older revisions"

type Tone = Literal["good", "doubtful", "bad", "idle"]


@dataclass(frozen=True, slots=True)
class Matrix:
    """A sweep's outcomes. A cell is None where its scenario was not run against that call."""

    targets: list[str]
    rows: dict[str, list[FaultOutcome | None]]  # by scenario


def build_matrix(report: Report) -> Matrix | None:
    cells: dict[tuple[str, str], FaultOutcome] = {}
    for fault in report.faults:
        if fault.scenario is not None:
            key = fault.scenario, fault.target or "any call"
            cells[key] = min(cells.get(key, fault), fault, key=get_fault_rank)
    targets = list(dict.fromkeys(target for _, target in cells))
    rows = {scenario: [cells.get((scenario, target)) for target in targets] for scenario, _ in cells}
    return Matrix(targets, rows) if cells else None


def get_fault_rank(fault: FaultOutcome) -> tuple[bool, int]:
    """Return a sort key that puts the most severe outcome first."""
    return not fault.failed, OUTCOMES_BY_SEVERITY.index(fault.outcome)


def get_tone(fault: FaultOutcome) -> Tone:
    if fault.failed:
        return "bad"
    return "good" if fault.outcome == "recovered" else "idle" if fault.outcome == "not-triggered" else "doubtful"


def list_notable_faults(report: Report) -> list[FaultOutcome]:
    """Return the faults to list individually: those outside a sweep, and matrix cells with a bad or doubtful tone."""
    return [fault for fault in report.faults if fault.scenario is None or get_tone(fault) in ("bad", "doubtful")]


def should_list_calls(report: Report) -> bool:
    """Return whether to list `report.calls`. A sweep disrupts every call deliberately; its matrix has the results."""
    return bool(report.calls) and all(fault.scenario is None for fault in report.faults)


def get_fault_name(fault: FaultOutcome) -> str:
    return " on ".join(filter(None, (fault.scenario, fault.target))) or fault.fault


def get_faults_by_name(report: Report) -> dict[str, FaultOutcome]:
    """Return the faults keyed by unique names. A duplicate name gets a numeric suffix."""
    name_counts: Counter[str] = Counter()
    faults_by_name = {}
    for fault in report.faults:
        name_counts[name := get_fault_name(fault)] += 1
        faults_by_name[name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"] = fault
    return faults_by_name


def describe_fault(fault: FaultOutcome) -> str:
    return fault.detail + (f"; the {fault.party} is at fault" if fault.failed and fault.party else "")


def describe_party(finding: Finding) -> str:
    count_suffix = f", {finding.count:,} times" if finding.count > 1 else ""
    return f"the {finding.party}{count_suffix}{', known from the baseline' if finding.known else ''}"


def describe_server(finding: Finding) -> str:
    scenarios = f", in {', '.join(finding.scenarios)}" if finding.scenarios else ""
    return finding.server + (f" (revision {finding.revision})" if finding.revision else "") + scenarios


def split_findings(report: Report) -> tuple[list[Finding], list[Finding]]:
    """Return the findings that concern a current revision, and those that concern only older revisions."""
    return (
        [finding for finding in report.findings if not finding.older_revision_only],
        [finding for finding in report.findings if finding.older_revision_only],
    )


def list_scenario_results(report: Report) -> list[str]:
    """Return one line for each scenario that drew findings or was inconclusive, and one for each other result."""
    lines = []
    names_by_result: dict[str, list[str]] = {"passed": [], "skipped": []}
    for entry in report.scenarios:
        if entry.result in names_by_result:
            names_by_result[entry.result].append(entry.scenario)
        else:
            detail = entry.reason if entry.result == "inconclusive" else ", ".join(entry.rules) or "see the faults"
            lines.append(f"{entry.result}: {entry.scenario} ({detail})")
    return lines + [f"{result}: {', '.join(names)}" for result, names in names_by_result.items() if names]


def describe_evidence(evidence: Evidence, report: Report) -> str:
    elapsed_seconds = 0 if report.started is None else evidence.t - report.started
    location = _append_session(f"exchange {evidence.exchange}", evidence.session)
    return f"the {evidence.party}'s {evidence.kind} at {elapsed_seconds:.3f} s, in {location}"


def get_call_name(call: IncompleteCall) -> str:
    return f"{call.method} {call.tool}" if call.tool else call.method


def describe_call(call: IncompleteCall) -> str:
    return _append_session(f"id {call.id}", call.session)


def _append_session(subject: str, session: str) -> str:
    return subject if session.startswith(ANONYMOUS_SESSION_PREFIX) else f"{subject} of session {session}"


def describe_finding(finding: Finding, report: Report) -> str:
    """Return all of `finding` as text, for formats that have a single message field."""
    lines = [finding.message, f"At fault: {describe_party(finding)}", f"Server: {describe_server(finding)}"]
    for evidence in finding.evidence:
        lines += [f"{describe_evidence(evidence, report)}:", *(f"  | {line}" for line in evidence.text.split("\n"))]
    guidance = {"Why": finding.why, "Fix": finding.fix, "Spec": finding.spec}
    return "\n".join([*lines, *(f"{name}: {text}" for name, text in guidance.items() if text)])


def list_server_verdicts(report: Report) -> list[str]:
    return [
        f"{server.name or server.server}: {server.verdict.status.upper()}: {server.verdict.summary}"
        for server in report.servers
    ]


def describe_change(change: Change) -> str:
    return f"{change.server}: {change.message}" if change.server else change.message


def list_change_sections(report: Report) -> list[tuple[str, list[str]]]:
    """Return the title and the lines of each section."""
    return [
        (title, [describe_change(change) for change in report.changes or () if change.breaking == is_breaking])
        for title, is_breaking in (("Breaking changes", True), ("Other changes", False))
    ]


def list_gaps(report: Report) -> list[str]:
    """Return a description of each gap in coverage: unaudited traffic, skipped checks and internal errors."""
    checks_by_reason: dict[str, list[str]] = {}
    for skipped in report.skipped:
        checks_by_reason.setdefault(skipped.reason, []).append(skipped.check)
    return [
        *(f"{describe_reason(reason)} ({format_count(count, 'time')})" for reason, count in report.unaudited.items()),
        *(f"skipped {', '.join(names)}: {reason}" for reason, names in checks_by_reason.items()),
        *(f"internal error in {error}" for error in report.internal_errors),
    ]


def describe_traffic(report: Report) -> str:
    totals = report.totals
    counts = {"session": totals.sessions, "call": totals.calls, "message": totals.messages}
    return ", ".join(format_count(count, noun) for noun, count in counts.items())


def describe_coverage(report: Report) -> str:
    if report.changes is not None and not report.rules:
        return "compared with the older capture"
    counts = Counter(rule.status for rule in report.rules)
    passed_rules = format_count(counts["passed"], "rule")
    return f"{passed_rules} passed, {counts['failed']} failed, {counts['not-observed']} not observed"
