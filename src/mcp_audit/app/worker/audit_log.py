"""The log of a live audit: new findings, warnings, and the messages of the relay process."""

from typing import Literal

from mcp_audit.app.console import Console, create_line_writer
from mcp_audit.app.ipc.rpc import RpcEndpoint
from mcp_audit.audit.engine import Audit
from mcp_audit.audit.findings import Finding
from mcp_audit.reports.escaping import escape_control_characters
from mcp_audit.reports.finding_log import format_finding
from mcp_audit.util.rate_limit import RepeatFilter
from mcp_audit.wire.unaudited import describe_reason


class AuditLog:
    """Masks and escapes each message, and sends it to the console of the relay process."""

    def __init__(self, audit: Audit, log_format: Literal["text", "json"], rpc: RpcEndpoint, *, is_quiet: bool) -> None:
        self._audit = audit
        self._log_format = log_format
        self._rpc = rpc
        self._is_quiet = is_quiet
        self._console: Console | None = None
        self._repeat_filter = RepeatFilter()
        self._logged_warnings: set[str] = set()
        audit.findings.listeners.append(lambda finding, _: self._log_finding(finding))
        audit.findings.withdrawal_listeners.append(lambda finding, _: self._log_withdrawal(finding))

    def write_to_stderr(self) -> None:
        """Bypass the relay process from now on."""
        self._console = self._console or Console(create_line_writer(2), self._log_format)

    def log(self, text: str, event: str = "note", **fields: object) -> None:
        self.log_unmasked(self._audit.masker.mask_text(text), event, **fields)

    def log_unmasked(self, text: str, event: str, **fields: object) -> None:
        text = escape_control_characters(text) if self._log_format == "text" else text
        if self._console is not None:
            self._console.log(text, event, **fields)
        elif not self._is_quiet:
            self._rpc.notify("write_log", text, event, **fields)

    def write_call_lines(self, lines: list[str]) -> None:
        if self._console is not None:
            self._console.write_call_lines(lines)
        elif not self._is_quiet:
            self._rpc.notify("write_call_lines", lines)

    def warn(self, text: str) -> None:
        if self._repeat_filter.should_log(text):
            self.log(text, "warning")

    def log_new_warnings(self) -> None:
        context = self._audit.context
        warnings = [
            *context.notes,
            *(f"not audited: {describe_reason(code)}; the bytes were passed on" for code in context.unaudited),
            *(f"internal error in {component}: {error}" for component, error in self._audit.internal_errors.items()),
        ]
        for text in warnings:
            if text not in self._logged_warnings:
                self._logged_warnings.add(text)
                self.log(text, "warning")

    def close(self) -> None:
        if self._console is not None:
            self._console.close()

    def _log_finding(self, finding: Finding) -> None:
        if finding.count == 1:
            self.log_unmasked(format_finding(finding), "finding", **_get_log_fields(finding))

    def _log_withdrawal(self, finding: Finding) -> None:
        if finding.count == 0:
            text = f"{finding.severity}[{finding.rule.id}] is withdrawn: later traffic showed it to be legal"
            self.log_unmasked(text, "finding-withdrawn", **_get_log_fields(finding))


def _get_log_fields(finding: Finding) -> dict[str, str]:
    return {"server": finding.server, "rule": finding.rule.id, "severity": finding.severity, "party": finding.party}
