"""A read-only copy of the state of an audit, for reports, metrics and the control API. Its text is masked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mcp_audit.audit.engine import Audit
from mcp_audit.audit.evidence import Evidence, get_session_label
from mcp_audit.audit.findings import MAX_EXAMPLES, Example, Finding, merge_evidence
from mcp_audit.audit.outcomes import FaultRecord, Outcome
from mcp_audit.config.severity import Severity
from mcp_audit.observations.types import Party
from mcp_audit.protocol.model import Exchange
from mcp_audit.rules.quoting import truncate_text
from mcp_audit.rules.rule import Rule
from mcp_audit.wire.headers import SSE

_MAX_STREAM_NAME_CHARS = 120

type RuleStatus = Literal["passed", "failed", "not-observed"]


@dataclass(frozen=True, slots=True)
class FindingSnapshot:
    rule: Rule
    severity: Severity
    party: Party
    server: str
    group: str
    count: int
    last_at: float
    examples: tuple[Example, ...]  # oldest first; never empty

    @property
    def evidence(self) -> list[Evidence]:
        return merge_evidence(self.examples)


@dataclass(frozen=True, slots=True)
class FaultSnapshot:
    spec: str
    kind: str
    is_armed: bool
    fired_count: int
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class StreamSnapshot:
    exchange_id: int
    session_label: str
    name: str
    event_count: int
    age_seconds: float
    has_calls: bool


@dataclass(frozen=True, slots=True)
class TrafficTotals:
    exchange_count: int
    session_count: int
    call_count: int
    message_count: int


@dataclass(frozen=True, slots=True)
class AuditSnapshot:
    started_at: float | None  # None before the first observation
    taken_at: float  # on the clock of the observations
    totals: TrafficTotals
    findings: tuple[FindingSnapshot, ...]  # active findings, most severe first
    rule_statuses: Mapping[Rule, RuleStatus]  # omits ignored rules
    faults: tuple[FaultSnapshot, ...]  # omits faults that were cleared without firing
    unaudited_counts: Mapping[str, int]  # by reason
    notes: tuple[str, ...]
    recording_failures: tuple[str, ...]
    internal_errors: Mapping[str, str]  # by rule ID or component name
    active_exchange_count: int
    open_stream_count: int  # SSE responses that a client has open
    waiting_call_count: int


def take_snapshot(audit: Audit) -> AuditSnapshot:
    """Copy the state of `audit`. Open streams are only counted, because masking each is slow: see list_open_streams."""
    tracker, context, mask_text = audit.tracker, audit.context, audit.masker.mask_text
    findings = tuple(map(_copy_finding, audit.findings.get_active_findings()))
    failed_rules = {finding.rule for finding in findings}
    return AuditSnapshot(
        started_at=audit.started_at,
        taken_at=context.now,
        totals=TrafficTotals(
            exchange_count=tracker.exchange_count,
            session_count=tracker.sessions.session_count,
            call_count=tracker.calls.call_count,
            message_count=tracker.calls.message_count,
        ),
        findings=findings,
        rule_statuses={
            rule: _get_rule_status(audit, rule, failed_rules)
            for rule in audit.rules.rules.values()
            if rule.id not in audit.ignored_rule_ids
        },
        faults=tuple(
            _copy_fault(audit, record)
            for record in audit.recovery_tracker.faults.values()
            if record.fired_count or not record.is_cleared
        ),
        unaudited_counts=dict(context.unaudited),
        notes=tuple(map(mask_text, context.notes)),
        recording_failures=tuple(map(mask_text, context.recording_failures)),
        internal_errors=dict(audit.internal_errors),
        active_exchange_count=len(tracker.http.active_exchanges),
        open_stream_count=sum(exchange.media == SSE for exchange in _list_open_exchanges(audit)),
        waiting_call_count=sum(
            not (call.is_abandoned_or_cancelled or call.exchange.session.is_ended) for call in tracker.calls.open_calls
        ),
    )


def list_open_streams(audit: Audit) -> list[StreamSnapshot]:
    """Return the exchanges that a client has open, whatever their media type, oldest first."""
    return [_copy_stream(audit, exchange) for exchange in _list_open_exchanges(audit)]


def list_session_labels(audit: Audit) -> list[str]:
    """Return the label of each tracked session that has an ID."""
    return [get_session_label(session, audit.masker) for session in audit.tracker.sessions.list_sessions()]


def _list_open_exchanges(audit: Audit) -> list[Exchange]:
    active_exchanges = audit.tracker.http.active_exchanges.values()
    return [active.exchange for active in active_exchanges if active.exchange.client_end is None]


def _get_rule_status(audit: Audit, rule: Rule, failed_rules: set[Rule]) -> RuleStatus:
    if rule in failed_rules:
        return "failed"
    return "passed" if rule in audit.passed_rules and rule.id not in audit.internal_errors else "not-observed"


def _copy_finding(finding: Finding) -> FindingSnapshot:
    return FindingSnapshot(
        rule=finding.rule,
        severity=finding.severity,
        party=finding.party,
        server=finding.server,
        group=finding.group,
        count=finding.count,
        last_at=finding.last_at,
        examples=tuple(finding.examples[:MAX_EXAMPLES]),
    )


def _copy_fault(audit: Audit, record: FaultRecord) -> FaultSnapshot:
    return FaultSnapshot(
        spec=audit.masker.mask_text(record.spec),
        kind=record.spec.partition(":")[0].strip(),
        is_armed=record.is_armed,
        fired_count=record.fired_count,
        outcome=audit.recovery_tracker.get_outcome(record),
    )


def _copy_stream(audit: Audit, exchange: Exchange) -> StreamSnapshot:
    stream = exchange.stream
    name = stream.name if stream else exchange.request.http_method
    return StreamSnapshot(
        exchange_id=exchange.id,
        session_label=get_session_label(exchange.session, audit.masker),
        name=truncate_text(audit.masker.mask_text(name), _MAX_STREAM_NAME_CHARS),
        event_count=exchange.event_count,
        age_seconds=audit.context.now - exchange.request.t,
        has_calls=bool(stream and stream.calls),
    )
