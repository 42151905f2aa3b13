"""The report as terminal text. The verdict is last, so that it remains visible."""

import io
import sys
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from mcp_audit.reports import call_tables, view_model
from mcp_audit.reports.escaping import to_single_line
from mcp_audit.reports.model import FaultOutcome, Finding, Report

SUFFIXES = (".txt",)

_MAX_EXCERPT_COUNT = 4
_MAX_STATISTICS_ROWS = 10
_MIN_STATISTICS_CALLS = 100  # with fewer, the table would only push the findings off the screen
_MAX_WIDTH_COLUMNS = 120
_UNWRAPPED_WIDTH_COLUMNS = 100_000  # lines in a pipe or a file are not wrapped, so that grep matches them
_STYLES = {
    **dict.fromkeys(("error", "failed", "bad", "broken", "refused"), "bold red"),
    **dict.fromkeys(("warning", "inconclusive", "doubtful", "pending", "cancelled"), "bold yellow"),
    **dict.fromkeys(("passed", "good", "answered"), "bold green"),
    "completed": "bold green",
    "incomplete": "bold yellow",
    "advice": "bold cyan",
    "idle": "dim",
}

type _Span = str | tuple[str, str]  # text, or text and its style


def render_report(report: Report) -> str:
    output = io.StringIO()
    _ReportPrinter(Console(file=output, width=_UNWRAPPED_WIDTH_COLUMNS, color_system=None), report).print_report()
    return output.getvalue()


def print_to_terminal(report: Report) -> None:
    """Print `report` to the terminal on standard output: wrapped, and in colour unless NO_COLOR is set."""
    console = Console(file=sys.stdout)
    console.width = min(console.width, _MAX_WIDTH_COLUMNS)
    if console.no_color:
        console = Console(file=sys.stdout, width=console.width, color_system=None)
    _ReportPrinter(console, report).print_report()


def _make_text(*spans: _Span) -> Text:
    """Return `spans` as a `Text`, which rich does not parse as markup, so brackets from traffic stay literal."""
    return Text.assemble(
        *(to_single_line(span) if isinstance(span, str) else (to_single_line(span[0]), span[1]) for span in spans)
    )


class _ReportPrinter:
    def __init__(self, console: Console, report: Report) -> None:
        self._console = console
        self._report = report

    def print_report(self) -> None:
        report = self._report
        current_findings, older_findings = view_model.split_findings(report)
        sections: list[Iterable[RenderableType]] = [
            *map(self._render_finding, current_findings),
            [_make_text((view_model.OLDER_FINDINGS_TITLE, "bold"))] if older_findings else [],
            *map(self._render_finding, older_findings),
            self._render_statistics(),
            self._render_logins(),
            self._render_calls(),
            self._render_faults(),
        ]
        sections += [
            *(self._render_list(title, lines) for title, lines in view_model.list_change_sections(report)),
            self._render_list("Scenarios", view_model.list_scenario_results(report)),
            self._render_list("Not checked", view_model.list_gaps(report)),
            self._render_list("Notes", report.notes),
            self._render_list("Servers", view_model.list_server_verdicts(report)),
        ]
        for section in filter(None, map(list, sections)):
            self._print_lines(*section, Text())
        if report.totals.exchanges:
            self._print_lines(
                _make_text((f"{view_model.describe_traffic(report)}; {view_model.describe_coverage(report)}", "dim"))
            )
        verdict = report.verdict
        self._print_lines(
            _make_text((verdict.status.upper(), _STYLES[verdict.status]), (f": {verdict.summary}", "bold"))
        )

    def _print_lines(self, *lines: RenderableType) -> None:
        for line in lines:
            self._console.print(line, soft_wrap=isinstance(line, Text))

    def _wrap_with_hanging_indent(self, prefix: Text, *spans: _Span, gutter: Text | None = None) -> Iterator[Text]:
        """Wrap `spans`. The first line starts with `prefix`; later lines with `gutter`, or equal indentation."""
        for line in _make_text(*spans).wrap(self._console, max(20, self._console.width - len(prefix))):
            line.rstrip()
            yield prefix + line
            prefix = gutter or Text(" " * len(prefix))

    def _render_finding(self, finding: Finding) -> Iterator[RenderableType]:
        style = "dim" if finding.known else _STYLES[finding.severity]
        yield _make_text(
            (f"{finding.severity}[{finding.rule}]", style), (f" {view_model.describe_party(finding)}", "bold")
        )
        yield from self._wrap_with_hanging_indent(Text("  "), finding.message)
        if finding.known:
            return
        yield _make_text(("  --> ", "blue"), view_model.describe_server(finding))
        evidence_gutter, excerpt_gutter = _make_text(("   | ", "blue")), _make_text(("   |   ", "blue"))
        for evidence in finding.evidence[:_MAX_EXCERPT_COUNT]:
            yield from self._wrap_with_hanging_indent(
                evidence_gutter, (view_model.describe_evidence(evidence, self._report), "dim"), gutter=evidence_gutter
            )
            for line in filter(None, evidence.text.split("\n")):
                yield from self._wrap_with_hanging_indent(excerpt_gutter, line, gutter=excerpt_gutter)
        for name, guidance in (("why", finding.why), ("fix", finding.fix)):
            if guidance:
                yield from self._wrap_with_hanging_indent(
                    _make_text(("   = ", "blue"), (f"{name}: ", "bold")), guidance
                )
        if finding.spec:
            yield _make_text(("   = ", "blue"), ("spec: ", "bold"), finding.spec)

    def _render_statistics(self) -> Iterator[RenderableType]:
        rows, omitted_count = call_tables.select_report_statistics(self._report, _MAX_STATISTICS_ROWS)
        if sum(row.count for row in rows) >= _MIN_STATISTICS_CALLS:
            yield _make_text(("Statistics", "bold"))
            yield from (_make_text("  ", line) for line in call_tables.render_statistics_table(rows))
            if omitted_count:
                yield _make_text((f"  and {omitted_count:,} more", "dim"))

    def _render_logins(self) -> Iterator[RenderableType]:
        report = self._report
        if report.logins:
            yield _make_text(("Logins", "bold"))
        for login in report.logins:
            prefix = _make_text((f"  {login.status:<10} ", _STYLES[login.status]))
            yield from self._wrap_with_hanging_indent(prefix, f"{login.kind} at {login.server}: {login.detail}")
            yield from self._wrap_with_hanging_indent(Text(" " * len(prefix)), (login.format_steps(), "dim"))
        if report.logins_omitted:
            yield _make_text((f"  and {report.logins_omitted:,} more", "dim"))

    def _render_calls(self) -> Iterator[RenderableType]:
        report = self._report
        if not view_model.should_list_calls(report):
            return
        yield _make_text(("Troubled calls", "bold"))
        for call in report.calls:
            prefix = _make_text((f"  {call.fate:<10} ", _STYLES[call.fate]))
            yield from self._wrap_with_hanging_indent(
                prefix, f"{view_model.get_call_name(call)} ({view_model.describe_call(call)}): {call.detail}"
            )
        if report.calls_omitted:
            yield _make_text((f"  and {report.calls_omitted:,} more", "dim"))

    def _render_faults(self) -> Iterator[RenderableType]:
        if matrix := view_model.build_matrix(self._report):
            yield _make_text(("Recovery matrix", "bold"))
            yield _render_matrix(matrix)
        elif self._report.faults:
            yield _make_text(("Faults", "bold"))
        for fault in view_model.list_notable_faults(self._report):
            prefix = Text("  ") + _render_outcome(fault)
            prefix.pad_right(max(1, 13 - len(prefix)))
            yield from self._wrap_with_hanging_indent(
                prefix, (view_model.get_fault_name(fault), "bold"), f": {view_model.describe_fault(fault)}"
            )
            if fault.repeat:  # never wrapped, so that it can be copied
                yield _make_text(" " * len(prefix), ("$ ", "dim"), fault.repeat)

    def _render_list(self, title: str, items: list[str]) -> Iterator[RenderableType]:
        if items:
            yield _make_text((title, "bold"))
        for item in items:
            yield from self._wrap_with_hanging_indent(Text("  - "), item)


def _render_outcome(fault: FaultOutcome) -> Text:
    """Return the outcome, in upper case if it failed, so that a failure is recognizable without colour."""
    return _make_text((fault.outcome.upper() if fault.failed else fault.outcome, _STYLES[view_model.get_tone(fault)]))


def _render_matrix(matrix: view_model.Matrix) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 2))
    for heading in ("scenario", *matrix.targets):
        table.add_column(_make_text(heading), overflow="fold")
    for scenario, cells in matrix.rows.items():
        table.add_row(_make_text(scenario), *(_render_outcome(cell) if cell else Text("-") for cell in cells))
    return table
