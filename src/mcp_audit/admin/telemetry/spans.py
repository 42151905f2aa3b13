"""A span for each call, as plain values that another thread can send."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from mcp_audit.admin.telemetry.span_attributes import (
    Attributes,
    TraceContext,
    build_attributes,
    get_span_name,
    list_trace_contexts,
)
from mcp_audit.audit.call_summary import CallSummary, watch_calls
from mcp_audit.audit.engine import Audit
from mcp_audit.audit.findings import Finding
from mcp_audit.protocol.call_record import CallRecord
from mcp_audit.protocol.model import Call, Event, Message, Subject
from mcp_audit.util.bounded_cache import BoundedCache

MAX_QUEUED_SPANS = 20_000
_MAX_FINDINGS_PER_EXCHANGE = 16  # on one exchange


@dataclass(slots=True)
class Span:
    name: str
    start: float
    end: float
    trace_contexts: list[TraceContext]  # the first valid one is the parent, and a further one is a link
    attributes: Attributes
    exchange_id: int  # the exchange that carried the request
    call_key: Hashable
    findings: list[tuple[float, Finding]] = field(default_factory=list)


class SpanQueue:
    """Holds each span for a grace period after its call finished, because some rules report later."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._spans: deque[Span] = deque()
        # By exchange ID: the call key (None for the whole exchange), the time and the finding.
        self._findings: BoundedCache[list[tuple[Hashable, float, Finding]]] = BoundedCache(MAX_QUEUED_SPANS)
        self.dropped_count = 0
        watch_calls(audit, self._on_call_finished)
        audit.findings.listeners.append(self._on_finding)

    def pop_batch(self, max_count: int, is_final: bool = False) -> list[Span]:
        """Remove and return up to `max_count` of the oldest spans. If `is_final`, ignore the grace period."""
        context = self._audit.context
        spans: list[Span] = []
        cutoff = context.now - context.deadlines.grace - 1  # rules check open streams once a second
        while self._spans and len(spans) < max_count and (is_final or self._spans[0].end <= cutoff):
            spans.append(span := self._spans.popleft())
            findings = self._findings.get(span.exchange_id) or ()
            span.findings = [(t, finding) for key, t, finding in findings if key in (None, span.call_key)]
        return spans

    def _on_call_finished(self, summary: CallSummary, record: CallRecord) -> None:
        if len(self._spans) >= MAX_QUEUED_SPANS:
            self.dropped_count += 1
            return
        call, masker = record.call, self._audit.masker
        attributes = build_attributes(summary, record, masker)
        self._spans.append(
            Span(
                get_span_name(attributes),
                record.started_at,
                record.ended_at,
                list_trace_contexts(call, masker),
                attributes,
                call.exchange.id,
                _make_call_key(call),
            )
        )

    def _on_finding(self, finding: Finding, subject: Subject) -> None:
        exchange = subject.exchange
        target = subject.messages[0] if isinstance(subject, Event) and subject.messages else subject
        target_call = target if isinstance(target, Call) else target.call if isinstance(target, Message) else None
        calls = (
            (target_call,)
            if target_call
            else exchange.stream.calls
            if exchange.stream and exchange.role == "resume"
            else ()
        )
        for exchange_id, call_key in [(call.exchange.id, _make_call_key(call)) for call in calls] or [
            (exchange.id, None)
        ]:
            findings = self._findings.get(exchange_id) or []
            if len(findings) < _MAX_FINDINGS_PER_EXCHANGE:
                self._findings.put(exchange_id, [*findings, (call_key, exchange.context.now, finding)])


def _make_call_key(call: Call) -> Hashable:
    return call.sender, call.key
