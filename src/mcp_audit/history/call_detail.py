"""`calls --show`: the masked messages and the findings of one call."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcp_audit.audit.call_summary import CallSummary, watch_calls
from mcp_audit.audit.engine import Audit
from mcp_audit.audit.evidence import find_exchange_secrets
from mcp_audit.audit.factory import create_audit
from mcp_audit.audit.findings import Finding
from mcp_audit.capture.files import read_observations
from mcp_audit.capture.progress import show_read_progress
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.history.text_search import get_message_text
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord
from mcp_audit.protocol.model import Call, Event, Exchange, Message, Subject
from mcp_audit.util.gc_tuning import tune_gc
from mcp_audit.wire.jsonrpc import parse_with_depth_limit

_MAX_PROGRESS_COUNT = 1000
_MAX_PROGRESS_BYTES = 16 << 20
_MAX_VIOLATIONS = 1000


@dataclass(frozen=True, slots=True)
class CallDetail:
    """All its text is masked. A message is a JSON value, or a string if it is not JSON."""

    summary: CallSummary
    request: Any
    progress: list[dict[str, Any]]
    progress_omitted: int
    response: Any  # None if there is none
    findings: list[dict[str, str]]

    def to_json_object(self) -> dict[str, Any]:
        names = "request", "progress", "progress_omitted", "response", "findings"
        return self.summary.to_json_object() | {name: getattr(self, name) for name in names}


@dataclass(slots=True)
class _Progress:
    messages: list[Message] = field(default_factory=list)
    count: int = 0
    size_bytes: int = 0


class _DetailCollector:
    """A call's ID is known only when it finishes, so this follows every call that starts at the same time."""

    def __init__(self, audit: Audit, summary: CallSummary) -> None:
        self._audit, self._summary = audit, summary
        self._progress_by_call: dict[Call, _Progress] = {}
        self._violations: list[tuple[Finding, Subject, str]] = []
        self.record: CallRecord | None = None
        watch_calls(audit, self._on_call_finished)
        audit.add_listener(on.message(), self._on_message)
        audit.findings.listeners.append(self._on_violation)
        audit.findings.withdrawal_listeners.append(self._on_withdrawal)

    def _on_call_finished(self, summary: CallSummary, record: CallRecord) -> None:
        if summary.id == self._summary.id and summary.started_at == self._summary.started_at:
            self.record = record

    def _on_message(self, message: Message) -> None:
        if (call := message.call) is None or call.request.t != self._summary.started_at:
            return
        progress = self._progress_by_call.setdefault(call, _Progress())
        if message.method == "notifications/progress":
            progress.count += 1
            progress.size_bytes += len(message.raw)
            if progress.count <= _MAX_PROGRESS_COUNT and progress.size_bytes <= _MAX_PROGRESS_BYTES:
                progress.messages.append(message)

    def _on_violation(self, finding: Finding, subject: Subject) -> None:
        now = self._audit.context.now
        if len(self._violations) < _MAX_VIOLATIONS and (
            now == self._summary.started_at or any(_is_about_call(subject, call) for call in self._progress_by_call)
        ):
            # A finding keeps the messages of only its first violations.
            example = finding.examples[-1]
            is_own = example.t == now and any(excerpt.exchange == subject.exchange.id for excerpt in example.evidence)
            self._violations.append((finding, subject, example.message if is_own else finding.rule.summary))

    def _on_withdrawal(self, finding: Finding, exchange: Exchange) -> None:
        self._violations = [
            entry for entry in self._violations if entry[0] is not finding or entry[1].exchange is not exchange
        ]

    def build_detail(self, record: CallRecord) -> CallDetail:
        call, masker = record.call, self._audit.masker
        progress = self._progress_by_call.get(call, _Progress())
        messages = [call.request, *progress.messages, *([record.response] if record.response else [])]
        secrets = list(dict.fromkeys(secret for message in messages for secret in find_exchange_secrets(message)))

        def mask_json(text: str) -> Any:
            data = masker.mask_text(text, secrets).encode(errors="backslashreplace")
            data = masker.mask_fragments(data, secrets)
            with suppress(ValueError):
                return parse_with_depth_limit(data)
            return data.decode(errors="replace")

        response = None
        if record.response is not None:
            response = mask_json(get_message_text(record.response))
        elif call.exchange.body and call.exchange.delivered_head is call.exchange.head:  # such as an error page
            response = mask_json(call.exchange.body.decode(errors="replace"))
        progress_entries = [
            {"after_seconds": round(message.t - call.request.t, 6), "message": mask_json(get_message_text(message))}
            for message in progress.messages
        ]
        return CallDetail(
            self._summary,
            mask_json(get_message_text(call.request)),
            progress_entries,
            progress.count - len(progress.messages),
            response,
            self._list_findings(call),
        )

    def _list_findings(self, call: Call) -> list[dict[str, str]]:
        messages: dict[Finding, str] = {}
        for finding, subject, message in self._violations:
            if _is_about_call(subject, call):
                messages.setdefault(finding, message)
        return [
            {
                "rule": finding.rule.id,
                "severity": finding.severity,
                "party": finding.party,
                "message": messages[finding],
            }
            for finding in self._audit.findings.get_active_findings()
            if finding in messages
        ]


def _is_about_call(subject: Subject, call: Call) -> bool:
    """Return whether `subject` belongs to `call`, or to no other call but to the exchange or stream of `call`."""
    if isinstance(subject, Call):
        return subject is call
    messages = subject.messages if isinstance(subject, Event) else (subject,) if isinstance(subject, Message) else ()
    if related_calls := [message.call for message in messages if message.call is not None]:
        return call in related_calls
    exchange = subject.exchange
    return exchange is call.exchange or (call.stream is not None and exchange.stream is call.stream)


def read_call_detail(paths: Sequence[Path], settings: Settings, summary: CallSummary) -> CallDetail:
    """Audit `paths` until the deadlines after the call of `summary` have passed, and return its detail."""
    audit = create_audit(settings)
    collector = _DetailCollector(audit, summary)
    deadlines = settings.deadlines
    stop_at = summary.started_at + summary.duration_seconds + deadlines.response + deadlines.reconnect + deadlines.grace
    tune_gc()
    with show_read_progress(paths) as opener:
        for observation in read_observations(paths, opener=opener):
            audit.feed(observation)
            if observation.t > stop_at and collector.record is not None:
                break
    if collector.record is None:
        raise UserError(f"the call {summary.id} was not found again: an input file changed while it was read")
    return collector.build_detail(collector.record)
