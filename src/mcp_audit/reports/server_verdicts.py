"""Computes a verdict for each server, by the criteria of the whole report."""

from collections import defaultdict
from collections.abc import Callable

from mcp_audit.audit.engine import Audit
from mcp_audit.audit.outcomes import Outcome
from mcp_audit.reports.model import FaultOutcome, Finding, Report, ServerVerdict, Totals


def build_server_verdicts(
    audit: Audit, report: Report, build_fault_outcome: Callable[[Outcome], FaultOutcome]
) -> list[ServerVerdict]:
    servers, recovery_tracker = audit.tracker.sessions.list_servers(), audit.recovery_tracker
    if len(servers) < 2:
        return []
    findings: dict[str, list[Finding]] = defaultdict(list)
    for finding in report.findings:
        findings[finding.server].append(finding)
    faults: dict[str, list[FaultOutcome]] = defaultdict(list)
    for record in recovery_tracker.faults.values():
        for url, outcome in recovery_tracker.merge_current_outcomes(record).server_outcomes.items():
            faults[url].append(build_fault_outcome(outcome))
    verdicts = []
    for server in servers:
        url = audit.masker.mask_text(server.url)
        server_report = Report(
            fail_on=report.fail_on,
            totals=Totals(exchanges=server.has_session),
            timelines=[],
            findings=findings[url],
            faults=faults[server.url],
            incomplete=report.incomplete if server.has_successful_call else "no call succeeded",
        )
        verdicts.append(
            ServerVerdict(server=url, name=audit.masker.mask_text(server.name), verdict=server_report.verdict)
        )
    return verdicts
