"""The report as JUnit XML: one test case per rule and per fault. A case fails if it would fail the exit status."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from mcp_audit.reports import view_model
from mcp_audit.reports.escaping import escape_control_characters, to_single_line
from mcp_audit.reports.model import Report
from mcp_audit.reports.verdict import is_failing, is_inconclusive

SUFFIXES = (".xml",)

_TAG_BY_COUNT_ATTRIBUTE = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_report(report: Report) -> str:
    root = Element("testsuites", name="mcp-audit")
    for name, cases in (
        ("rules", _make_rule_cases(report)),
        ("faults", _make_fault_cases(report)),
        ("changes", _make_change_cases(report)),
        ("run", _make_run_cases(report)),
    ):
        if cases:
            SubElement(root, "testsuite", name=f"mcp-audit.{name}").extend(cases)
            for case in cases:
                case.set("classname", f"mcp-audit.{name}")
    for group in (root, *root):
        group.attrib |= {name: str(len(group.findall(f".//{tag}"))) for name, tag in _TAG_BY_COUNT_ATTRIBUTE.items()}
    root.set("time", f"{(report.ended or 0) - (report.started or 0):.3f}")
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _make_case(name: str, result: str | None = None, message: str = "", text: str = "") -> Element:
    case = Element("testcase", name=to_single_line(name), time="0")
    if result is not None:
        SubElement(case, result, message=to_single_line(message)).text = escape_control_characters(text)
    elif text:
        SubElement(case, "system-out").text = escape_control_characters(text)
    return case


def _make_rule_cases(report: Report) -> list[Element]:
    cases = []
    for rule in report.rules:
        findings = [finding for finding in report.findings if finding.rule == rule.rule]
        text = "\n\n".join(
            f"{finding.severity}: {view_model.describe_finding(finding, report)}" for finding in findings
        )
        if failing_findings := [finding for finding in findings if is_failing(finding, report.threshold)]:
            cases.append(_make_case(rule.rule, "failure", failing_findings[0].message, text))
        elif findings:  # neither a failure nor a pass
            reason = "known from the baseline" if findings[0].known else f"{findings[0].severity}, below --fail-on"
            cases.append(_make_case(rule.rule, "skipped", f"{reason}: {findings[0].message}", text))
        else:
            cases.append(_make_case(rule.rule, None if rule.status == "passed" else "skipped", "not observed"))
    return cases


def _make_fault_cases(report: Report) -> list[Element]:
    cases = []
    for name, fault in view_model.get_faults_by_name(report).items():
        inconclusive_result = (
            "error" if is_inconclusive(fault) else "skipped" if fault.outcome == "not-triggered" else None
        )
        message = f"{fault.outcome}: {view_model.describe_fault(fault)}"
        text = f"{message}\nRepeat with: {fault.repeat}" if fault.repeat else message
        cases.append(_make_case(name, "failure" if fault.failed else inconclusive_result, message, text))
    return cases


def _make_change_cases(report: Report) -> list[Element]:
    return [
        _make_case(f"{change.name}: {change.kind}", "failure" if change.breaking else None, text, text)
        for change in report.changes or ()
        for text in [view_model.describe_change(change)]
    ]


def _make_run_cases(report: Report) -> list[Element]:
    traffic_case = _make_case(
        "MCP traffic was seen", None if report.totals.exchanges else "error", report.verdict.summary
    )
    incomplete_cases = [_make_case("the checks finished", "error", report.incomplete)] if report.incomplete else []
    command_cases = (
        [_make_case("the command succeeded", "failure", report.command_failure)] if report.command_failure else []
    )
    return [
        traffic_case,
        *incomplete_cases,
        *command_cases,
        *(_make_case(gap, "skipped", "not checked") for gap in view_model.list_gaps(report)),
    ]
