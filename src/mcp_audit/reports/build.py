"""Builds the report of an audit."""

from mcp_audit.audit.call_statistics import CallStatistics
from mcp_audit.audit.conformance.evaluator import SuiteEvaluator
from mcp_audit.audit.conformance.table import get_check_ids
from mcp_audit.audit.engine import Audit
from mcp_audit.audit.outcomes import Outcome
from mcp_audit.audit.snapshot import FindingSnapshot, take_snapshot
from mcp_audit.config.settings import Settings
from mcp_audit.reports.baseline import Baseline
from mcp_audit.reports.completeness import CompletenessCheck
from mcp_audit.reports.incomplete_calls import IncompleteCalls
from mcp_audit.reports.logins import list_logins
from mcp_audit.reports.model import RECORDING_CHECK, FaultOutcome, Finding, Report, RuleStatus, Skipped, Totals
from mcp_audit.reports.output import get_report_format
from mcp_audit.reports.payload_cache import PayloadCache
from mcp_audit.reports.server_verdicts import build_server_verdicts
from mcp_audit.reports.timeline import Timeline
from mcp_audit.reports.timeline_buffer import TimelineBuffer
from mcp_audit.reports.verdict import SERVER_NEVER_ANSWERED


class Reporter:
    """Create it before `audit` gets its first observation. `format` is the report format of standard output."""

    def __init__(self, audit: Audit, settings: Settings, *, format: str = "text") -> None:
        self.audit = audit
        self.settings = settings
        self._baseline = Baseline(settings.baseline)
        self._incomplete_calls = IncompleteCalls(audit)
        self._statistics = CallStatistics()
        self._statistics.watch_audit(audit)
        self._completeness = CompletenessCheck(audit)
        self._suite_evaluator = SuiteEvaluator(audit)
        self._skipped: list[Skipped] = []
        self.timeline: Timeline | None = None  # costs CPU and memory, so only the dashboard and HTML reports get one
        if settings.ui or "html" in (format, *map(get_report_format, settings.report)):
            self.timeline = Timeline(audit, TimelineBuffer(), PayloadCache() if settings.ui else None)

    def add_skipped_check(self, check: str, reason: str) -> None:
        """List `check` in the report as skipped, with `reason`."""
        self._skipped.append(
            Skipped(check=self.audit.masker.mask_text(check), reason=self.audit.masker.mask_text(reason))
        )

    def build_report(self) -> Report:
        snapshot = take_snapshot(self.audit)
        calls, omitted_call_count = self._incomplete_calls.list_entries()
        recording_failures = [
            Skipped(check=RECORDING_CHECK, reason=f"the recording stopped: {cause}")
            for cause in snapshot.recording_failures
        ]
        report = Report(
            fail_on=self.settings.fail_on,
            started=snapshot.started_at,
            ended=snapshot.taken_at if snapshot.started_at is not None else None,
            totals=Totals(
                exchanges=snapshot.totals.exchange_count,
                sessions=snapshot.totals.session_count,
                calls=snapshot.totals.call_count,
                messages=snapshot.totals.message_count,
            ),
            findings=[self._build_finding(finding) for finding in snapshot.findings],
            rules=[
                RuleStatus(
                    rule=rule.id,
                    status=status,
                    summary=rule.summary,
                    spec=rule.spec,
                    conformance=get_check_ids(rule.id),
                )
                for rule, status in snapshot.rule_statuses.items()
            ],
            suite_checks=self._suite_evaluator.get_results(),
            faults=[
                self._build_fault_outcome(fault.outcome, fault.spec, fault.fired_count) for fault in snapshot.faults
            ],
            statistics=self._statistics.list_rows(),
            logins=list_logins(self.audit),
            logins_omitted=self.audit.oauth.logins.omitted_count,
            calls=calls,
            calls_omitted=omitted_call_count,
            skipped=[*self._skipped, *recording_failures],
            incomplete=SERVER_NEVER_ANSWERED
            if self._incomplete_calls.is_server_unreachable
            else self._completeness.get_incomplete_reason(snapshot),
            unaudited=dict(snapshot.unaudited_counts),
            notes=list(snapshot.notes),
            internal_errors=[f"{component}: {error}" for component, error in snapshot.internal_errors.items()],
            timelines=[self.timeline.get_rows_since()] if self.timeline else [],
        )
        report.servers = build_server_verdicts(self.audit, report, self._build_fault_outcome)
        return report

    def _build_finding(self, finding: FindingSnapshot) -> Finding:
        first_example = finding.examples[0]
        return Finding(
            rule=finding.rule.id,
            severity=finding.severity,
            party=finding.party,
            count=finding.count,
            message=first_example.message,
            why=finding.rule.why,
            fix=first_example.fix or finding.rule.fix,
            spec=first_example.spec,
            server=finding.server,
            group=finding.group,
            revision=first_example.revision,
            first_at=first_example.t,
            last_at=finding.last_at,
            known=self._baseline.contains_finding(finding.rule.id, finding.party, finding.group),
            evidence=finding.evidence,
        )

    def _build_fault_outcome(self, outcome: Outcome, spec: str = "", fired_count: int = 1) -> FaultOutcome:
        return FaultOutcome(
            fault=spec,
            outcome=outcome.result,
            detail=outcome.detail,
            party=outcome.party,
            failed=outcome.failed or (self.settings.require_recovery and outcome.result == "gave-up"),
            fired=fired_count,
        )
