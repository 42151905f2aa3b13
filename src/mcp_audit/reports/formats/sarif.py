"""The report as SARIF 2.1.0, for code scanning."""

import hashlib
import json
import re
from collections import Counter
from typing import Any
from urllib.parse import quote

from mcp_audit.config.settings import DEFAULT_FILE
from mcp_audit.reports import view_model
from mcp_audit.reports.baseline import get_finding_identity
from mcp_audit.reports.escaping import escape_control_characters
from mcp_audit.reports.model import FaultOutcome, Finding, Report, RuleStatus
from mcp_audit.reports.verdict import is_inconclusive

SUFFIXES = (".sarif", ".sarif.json")

_LEVEL_BY_SEVERITY = {"error": "error", "warning": "warning", "advice": "note"}
_RECOVERY_RULE = {
    "id": "recovery-failed",
    "shortDescription": {"text": "A fault led to wrong data, a hang or a rejection."},
}
_CHANGE_RULE = {"id": "server-changed", "shortDescription": {"text": "The server differs from an earlier capture."}}


def render_report(report: Report) -> str:
    failed_faults = {name: fault for name, fault in view_model.get_faults_by_name(report).items() if fault.failed}
    rules = [_make_rule_descriptor(rule, report) for rule in report.rules] + [_RECOVERY_RULE] * bool(failed_faults)
    # GitHub ignores `suppressions`, so a finding from the baseline would open an alert.
    results = [_make_finding_result(finding, report) for finding in report.findings if not finding.known]
    results += [_make_recovery_result(name, fault) for name, fault in failed_faults.items()]
    for change in report.changes or ():
        text, level = view_model.describe_change(change), "error" if change.breaking else "note"
        results.append(_make_result(str(_CHANGE_RULE["id"]), level, text, change.name, (change.name, text)))
    rules += [_CHANGE_RULE] * bool(report.changes)
    _add_line_hashes(results)
    invocation = {
        "executionSuccessful": bool(report.totals.exchanges)
        and not (report.incomplete or any(map(is_inconclusive, report.faults))),
        "toolExecutionNotifications": [
            {"level": "note", "message": _make_message(text)} for text in (*view_model.list_gaps(report), *report.notes)
        ],
    }
    run = {
        "tool": {"driver": {"name": "mcp-audit", "version": report.tool_version, "rules": rules}},
        "invocations": [invocation],
        "results": results,
        "properties": {"verdict": report.verdict.status, "summary": report.verdict.summary},
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"


def _add_line_hashes(results: list[dict[str, Any]]) -> None:
    """Set the only fingerprint that GitHub reads. Equal findings on several servers are numbered by server name."""
    occurrence_counts: Counter[str] = Counter()
    for result in sorted(results, key=lambda result: result["locations"][0]["logicalLocations"][0]["name"]):
        fingerprints = result["partialFingerprints"]
        digest = fingerprints["mcpAudit/v1"][:16]
        occurrence_counts[digest] += 1
        fingerprints["primaryLocationLineHash"] = f"{digest}:{occurrence_counts[digest]}"


def _make_message(text: str) -> dict[str, str]:
    """Return a message object with `text` escaped: in SARIF plain text, [a](b) is a link and {0} a placeholder."""
    return {
        "text": re.sub(r"\{\d+\}", r"{\g<0>}", re.sub(r"(\\*)([\[\]])", r"\1\1\\\2", escape_control_characters(text)))
    }


def _make_rule_descriptor(rule: RuleStatus, report: Report) -> dict[str, Any]:
    """Return the descriptor of `rule`. Its status is a property, because code scanning shows any result as an alert."""
    entry = {"id": rule.rule, "shortDescription": {"text": rule.summary}, "properties": {"status": rule.status}}
    finding = next((finding for finding in report.findings if finding.rule == rule.rule), None)
    if spec_url := (finding or rule).spec:
        entry["helpUri"] = spec_url
    if finding:
        entry["fullDescription"] = {"text": finding.why or rule.summary}
        entry["help"] = {"text": finding.fix or rule.summary}
    return entry


def _make_result(rule: str, level: str, text: str, location_name: str, identity: tuple[str, ...]) -> dict[str, Any]:
    # Traffic has no source location, and GitHub rejects a result without one, so use the settings file.
    physical_location = {"artifactLocation": {"uri": quote(DEFAULT_FILE.name)}, "region": {"startLine": 1}}
    return {
        "ruleId": rule,
        "level": level,
        "message": _make_message(text),
        "locations": [
            {
                "physicalLocation": physical_location,
                "logicalLocations": [{"name": escape_control_characters(location_name)}],
            }
        ],
        "partialFingerprints": {"mcpAudit/v1": hashlib.sha256(json.dumps(identity).encode()).hexdigest()},
    }


def _make_finding_result(finding: Finding, report: Report) -> dict[str, Any]:
    identity = get_finding_identity(finding.rule, finding.party, finding.group)
    result = _make_result(
        finding.rule,
        _LEVEL_BY_SEVERITY[finding.severity],
        view_model.describe_finding(finding, report),
        finding.server,
        identity,
    )
    return result | {"occurrenceCount": finding.count, "properties": {"party": finding.party}}


def _make_recovery_result(name: str, fault: FaultOutcome) -> dict[str, Any]:
    text = f"{name}: {fault.outcome}: {view_model.describe_fault(fault)}"
    text += f"\nRepeat with: {fault.repeat}" if fault.repeat else ""
    return _make_result(str(_RECOVERY_RULE["id"]), "error", text, name, (name,))
