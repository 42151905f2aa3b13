"""The report as Markdown, to paste into a bug report or a CI job's summary."""

import re
from collections.abc import Iterable, Iterator

from mcp_audit.reports import call_tables, view_model
from mcp_audit.reports.escaping import escape_control_characters, to_single_line
from mcp_audit.reports.model import FaultOutcome, Finding, Report

SUFFIXES = (".md", ".markdown")

_MAX_STATISTICS_ROWS = 50
# A word that no renderer turns into markup, a link, a mention or an emoji.
_PLAIN_WORD = re.compile(r"""[("']*(?!GH-)[^\W_]+(?:(?:['/-]|[.,](?=\d))[^\W_]+)*[)"'.,;:?!…]*|""", re.IGNORECASE)


def render_report(report: Report) -> str:
    verdict = report.verdict
    current_findings, older_findings = view_model.split_findings(report)
    blocks = [
        f"# MCP audit: {verdict.status}",
        f"**{verdict.summary[0].upper()}{verdict.summary[1:]}.**",
        f"{view_model.describe_traffic(report)}; {view_model.describe_coverage(report)}. "
        f"Made by mcp-audit {report.tool_version}.",
        *(
            block
            for title, lines in view_model.list_change_sections(report)
            for block in _render_section(title, _render_bullets(lines))
        ),
        *_render_section("Servers", _render_bullets(view_model.list_server_verdicts(report))),
        *_render_section("Findings", _render_findings(current_findings, report)),
        *_render_section(view_model.OLDER_FINDINGS_TITLE, _render_findings(older_findings, report)),
        *_render_section("Logins", _render_logins(report)),
        *_render_section("Faults", _render_faults(report)),
        *_render_section("Troubled calls", _render_calls(report) if view_model.should_list_calls(report) else ()),
        *_render_section("Scenarios", _render_bullets(view_model.list_scenario_results(report))),
        *_render_section("Statistics", _render_statistics(report)),
        *_render_section("Not checked", _render_bullets(view_model.list_gaps(report))),
        *_render_section("Notes", _render_bullets(report.notes)),
        *_render_section("Rules", _render_passed_rules(report)),
    ]
    return "\n\n".join(blocks) + "\n"


def _make_backtick_delimiter(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _render_code_span(text: str) -> str:
    text = to_single_line(text)
    padding = " " if "`" in text or not text else ""
    return f"{_make_backtick_delimiter(text, 1)}{padding}{text}{padding}{_make_backtick_delimiter(text, 1)}"


def _render_code_block(text: str) -> str:
    fence = _make_backtick_delimiter(text, 3)
    return f"{fence}text\n{escape_control_characters(text)}\n{fence}"


def _escape_text(text: str) -> str:
    """Wrap each unsafe word of `text` in a code span. A backslash does not disable GitHub's mentions and links."""
    return " ".join(
        word if _PLAIN_WORD.fullmatch(word) else _render_code_span(word)
        for word in to_single_line(text).strip().split(" ")
    )


def _render_table(headings: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    if body := list(rows):
        lines = [headings, ["---"] * len(headings), *body]
        # Double any backslashes before a pipe, which would otherwise cancel the pipe's escape.
        yield "\n".join("| " + " | ".join(re.sub(r"(\\*)\|", r"\1\1\\|", cell) for cell in row) + " |" for row in lines)


def _render_section(title: str, blocks: Iterable[str]) -> list[str]:
    content = list(blocks)
    return [f"## {title}", *content] if content else []


def _render_bullets(items: list[str]) -> Iterator[str]:
    if items:
        yield "\n".join(f"- {_escape_text(item)}" for item in items)


def _render_findings(findings: list[Finding], report: Report) -> Iterator[str]:
    for finding in findings:
        yield from _render_finding(finding, report)


def _render_finding(finding: Finding, report: Report) -> Iterator[str]:
    yield f"### {finding.severity.capitalize()}: {_render_code_span(finding.rule)}"
    yield _escape_text(finding.message)
    fields = {
        "At fault": view_model.describe_party(finding),
        "Server": _escape_text(view_model.describe_server(finding)),
        "Why it matters": to_single_line(finding.why),  # the rule's documentation is already Markdown
        "Fix": to_single_line(finding.fix),
        "Spec": finding.spec and f"<{finding.spec}>",
    }
    yield "\n".join(f"- **{name}:** {text}" for name, text in fields.items() if text)
    if finding.evidence:
        yield _render_code_block(
            "\n\n".join(
                f"# {view_model.describe_evidence(evidence, report)}\n{evidence.text}" for evidence in finding.evidence
            )
        )


def _render_outcome(fault: FaultOutcome) -> str:
    return f"❌ **{fault.outcome}**" if fault.failed else fault.outcome


def _render_faults(report: Report) -> Iterator[str]:
    if matrix := view_model.build_matrix(report):
        yield from _render_table(
            ["Scenario", *map(_render_code_span, matrix.targets)],
            (
                [_escape_text(name), *(_render_outcome(cell) if cell else "" for cell in cells)]
                for name, cells in matrix.rows.items()
            ),
        )
    for fault in view_model.list_notable_faults(report):
        name = _render_code_span(view_model.get_fault_name(fault))
        yield f"{_render_outcome(fault)}, {name}: {_escape_text(view_model.describe_fault(fault))}"
        if fault.repeat:
            yield _render_code_block(fault.repeat)


def _render_logins(report: Report) -> Iterator[str]:
    yield from _render_table(
        ["Server", "Kind", "Status", "Steps", "What happened"],
        (
            [
                _render_code_span(login.server),
                login.kind,
                login.status,
                _render_code_span(login.format_steps()),
                _escape_text(login.detail),
            ]
            for login in report.logins
        ),
    )
    if report.logins_omitted:
        yield f"And {report.logins_omitted:,} more."


def _render_calls(report: Report) -> Iterator[str]:
    yield from _render_table(
        ["Call", "ID", "Session", "Fate", "What happened"],
        (
            [
                _render_code_span(view_model.get_call_name(call)),
                _render_code_span(call.id),
                _render_code_span(call.session),
                call.fate,
                _escape_text(call.detail),
            ]
            for call in report.calls
        ),
    )
    if report.calls_omitted:
        yield f"And {report.calls_omitted:,} more."


def _render_statistics(report: Report) -> Iterator[str]:
    rows, omitted_count = call_tables.select_report_statistics(report, _MAX_STATISTICS_ROWS)
    yield from _render_table(
        list(call_tables.STATISTICS_HEADINGS),
        (
            [_render_code_span(server), _render_code_span(name), *numbers]
            for server, name, *numbers in map(call_tables.format_statistics_cells, rows)
        ),
    )
    if omitted_count:
        yield f"And {omitted_count:,} more."


def _render_passed_rules(report: Report) -> Iterator[str]:
    if rules := [_render_code_span(rule.rule) for rule in report.rules if rule.status == "passed"]:
        yield f"<details><summary>Passed ({len(rules)})</summary>\n\n{', '.join(rules)}\n\n</details>"
