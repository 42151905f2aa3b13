"""Formats the log entry of a new finding. formats/text.py renders the full report."""

from typing import TYPE_CHECKING

from mcp_audit.reports.escaping import to_single_line

if TYPE_CHECKING:
    from mcp_audit.audit.findings import Finding


def format_finding(finding: Finding) -> str:
    """Return the lines that a live proxy logs when `finding` first occurs, without a final newline."""
    rule = finding.rule
    lines = [f"{finding.severity}[{rule.id}] the {finding.party}: {finding.message}"]
    lines += [f"  {name}: {text}" for name, text in (("fix", finding.fix), ("spec", finding.spec)) if text]
    return "\n".join(map(to_single_line, lines))
