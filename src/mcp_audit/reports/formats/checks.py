"""The report in the format of the official conformance suite's checks.json."""

import json
from datetime import UTC, datetime
from typing import Any

from mcp_audit.audit.conformance.results import FAILURE, SKIPPED, WARNING, CheckResult
from mcp_audit.audit.conformance.table import SUITE_CHECKS
from mcp_audit.reports import view_model
from mcp_audit.reports.model import Report, RuleStatus

SUFFIXES = (".checks.json",)

_STATUS_BY_SEVERITY = {"error": "FAILURE", "warning": "WARNING", "advice": "INFO"}
_STATUS_BY_TONE = {"bad": "FAILURE", "doubtful": "WARNING", "good": "SUCCESS", "idle": "SKIPPED"}


def render_report(report: Report) -> str:
    """Return the suite's checks with the suite's statuses, followed by each rule with its own ID and severity."""
    results = {result.id: result for result in report.suite_checks}
    checks = [
        _make_suite_check(results.get(check_id) or CheckResult(check_id, SKIPPED), report) for check_id in SUITE_CHECKS
    ]
    checks += [_make_rule_check(rule, report) for rule in report.rules]
    for name, fault in view_model.get_faults_by_name(report).items():
        status = _STATUS_BY_TONE[view_model.get_tone(fault)]
        check = _make_check(f"recovery:{name}", f"Recovery from {name}", status, fault.model_dump(exclude_none=True))
        checks.append(check | ({"errorMessage": view_model.describe_fault(fault)} if fault.failed else {}))
    for change in report.changes or ():
        text, status = view_model.describe_change(change), FAILURE if change.breaking else "INFO"
        check = _make_check(f"change:{change.kind}:{change.name}", text, status, change.model_dump())
        checks.append(check | ({"errorMessage": text} if change.breaking else {}))
    checks += [_make_check(f"skipped:{skipped.check}", skipped.reason, SKIPPED, {}) for skipped in report.skipped]
    ended = datetime.fromtimestamp(report.ended, UTC) if report.ended is not None else datetime.now(UTC)
    timestamp = ended.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return json.dumps([check | {"timestamp": timestamp} for check in checks], indent=2) + "\n"


def _make_check(check_id: str, description: str, status: str, details: dict[str, Any]) -> dict[str, Any]:
    return {"id": check_id, "name": check_id, "description": description, "status": status, "details": details}


def _make_spec_references(rules: list[RuleStatus], report: Report) -> list[dict[str, str]]:
    """Return the links of each rule's findings, or the rule's own link if it has no findings."""
    references: list[dict[str, str]] = []
    for rule in rules:
        urls = [finding.spec for finding in report.findings if finding.rule == rule.rule] or [rule.spec]
        references += [{"id": rule.rule, "url": url} for url in dict.fromkeys(urls) if url]
    return references


def _make_suite_check(result: CheckResult, report: Report) -> dict[str, Any]:
    rules = [rule for rule in report.rules if result.id in rule.conformance]
    details = {"rules": {rule.rule: rule.status for rule in rules}}
    check = _make_check(result.id, SUITE_CHECKS[result.id].description, result.status, details)
    check["specReferences"] = _make_spec_references(rules, report)
    if result.status in (WARNING, FAILURE):
        check["errorMessage"] = result.message
    elif result.message:
        check["details"]["message"] = result.message
    return check


def _make_rule_check(rule: RuleStatus, report: Report) -> dict[str, Any]:
    findings = [finding for finding in report.findings if finding.rule == rule.rule]
    status = (
        _STATUS_BY_SEVERITY[findings[0].severity] if findings else "SUCCESS" if rule.status == "passed" else SKIPPED
    )
    check_id = f"rule:{rule.rule}" if rule.rule in SUITE_CHECKS else rule.rule  # a custom rule may have any ID
    check = _make_check(check_id, rule.summary, status, {"rules": {rule.rule: rule.status}})
    check["specReferences"] = _make_spec_references([rule], report)
    if findings:
        check["errorMessage"] = findings[0].message
        check["logs"] = [view_model.describe_finding(finding, report) for finding in findings]
    return check
