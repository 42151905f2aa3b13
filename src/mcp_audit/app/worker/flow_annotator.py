"""The extension of the audit process that tells the mitmproxy addon which findings each flow has."""

from collections.abc import Callable
from typing import NamedTuple

from mcp_audit.audit.engine import Audit
from mcp_audit.audit.findings import Finding
from mcp_audit.capture.files import watch_untimed_streams
from mcp_audit.config.severity import SEVERITIES, Severity
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.model import Exchange, Subject
from mcp_audit.reports.escaping import to_single_line

_MAX_LISTED_FINDINGS = 5  # in one comment
_MAX_ANNOTATED_EXCHANGES = 10_000  # the annotation of an older one is no longer updated


class Annotation(NamedTuple):
    exchange_id: int
    severity: Severity | None  # of its most severe finding
    lines: list[str]


class FlowAnnotator:
    def __init__(self, audit: Audit, send_annotation: Callable[[Annotation], None]) -> None:
        self._audit = audit
        self._send_annotation = send_annotation
        self._lines_by_exchange: dict[int, dict[Finding, str]] = {}
        self._audited_ids: set[int] = set()
        audit.findings.listeners.append(self._add_finding)
        audit.findings.withdrawal_listeners.append(self._remove_finding)
        audit.add_listener(on.request(), lambda exchange: self._audited_ids.add(exchange.id))

    async def pop_is_audited(self, exchange_id: int) -> bool:
        """Return whether the exchange was MCP. Call it once for each exchange, after its end."""
        is_audited = exchange_id in self._audited_ids
        self._audited_ids.discard(exchange_id)
        return is_audited

    async def watch_untimed_streams(self) -> None:
        watch_untimed_streams(self._audit)

    def _add_finding(self, finding: Finding, subject: Subject) -> None:
        if finding.count == 1:  # a new finding may be the cause of earlier ones, which are then inactive
            inactive = {other for lines in self._lines_by_exchange.values() for other in lines}
            self._remove_everywhere(inactive.difference(self._audit.findings.get_active_findings()))
        lines = self._lines_by_exchange.setdefault(subject.exchange.id, {})
        if finding not in lines and finding in self._audit.findings.get_active_findings():
            text = finding.message if finding.count == 1 else finding.rule.summary  # the message is of the first
            lines[finding] = to_single_line(f"{finding.severity}[{finding.rule.id}] the {finding.party}: {text}")
            self._update_annotation(subject.exchange.id)
        if len(self._lines_by_exchange) > _MAX_ANNOTATED_EXCHANGES:
            del self._lines_by_exchange[next(iter(self._lines_by_exchange))]

    def _remove_finding(self, finding: Finding, exchange: Exchange) -> None:
        if self._lines_by_exchange.get(exchange.id, {}).pop(finding, None) is not None:
            self._update_annotation(exchange.id)

    def _remove_everywhere(self, findings: set[Finding]) -> None:
        for exchange_id, lines in self._lines_by_exchange.items() if findings else ():
            if removed := findings.intersection(lines):
                for finding in removed:
                    del lines[finding]
                self._update_annotation(exchange_id)

    def _update_annotation(self, exchange_id: int) -> None:
        lines_by_finding = self._lines_by_exchange[exchange_id]
        findings = sorted(lines_by_finding, key=lambda finding: SEVERITIES.index(finding.severity))
        lines = [lines_by_finding[finding] for finding in findings[:_MAX_LISTED_FINDINGS]]
        if len(findings) > _MAX_LISTED_FINDINGS:
            lines.append(f"and {len(findings) - _MAX_LISTED_FINDINGS} more")
        self._send_annotation(Annotation(exchange_id, findings[0].severity if findings else None, lines))
