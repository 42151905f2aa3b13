"""The cells and the plain-text layout of the tables of calls and of statistics."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

from mcp_audit.audit.call_statistics import StatisticsRow, sort_statistics
from mcp_audit.reports.escaping import to_single_line

if TYPE_CHECKING:
    from mcp_audit.reports.model import Report

STATISTICS_HEADINGS = ("Server", "Call", "Count", "Errors", "p50", "p95", "p99", "Max", "Mean size", "Max size")
_MEASURED_ROWS = 1000
_MAX_COLUMN_WIDTH = 60


def format_duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.99995 else f"{seconds * 1000:.1f} ms"


def format_size(size_bytes: int) -> str:
    if size_bytes < 1000:
        return f"{size_bytes} B"
    return f"{size_bytes / 1e3:.1f} kB" if size_bytes < 999_950 else f"{size_bytes / 1e6:,.1f} MB"


def format_call_name(method: str, tool: str | None) -> str:
    return f"{method} {tool}" if tool else method


def format_statistics_cells(row: StatisticsRow) -> list[str]:
    """Return the unescaped cells under STATISTICS_HEADINGS."""
    percentage = f"{row.error_rate:.1%}" if row.error_rate >= 0.001 else "under 0.1%"
    return [
        row.server,
        format_call_name(row.method, row.tool),
        f"{row.count:,}",
        f"{row.error_count:,} ({percentage})" if row.error_count else "0",
        *map(format_duration, (row.p50_seconds, row.p95_seconds, row.p99_seconds, row.max_seconds)),
        *map(format_size, (row.mean_response_bytes, row.max_response_bytes)),
    ]


def select_report_statistics(report: Report, max_rows: int) -> tuple[list[StatisticsRow], int]:
    """Return the rows with the most calls, and the number of others. A sweep has none: it disrupts every call."""
    if any(fault.scenario is not None for fault in report.faults):
        return [], 0
    rows = sorted(report.statistics, key=lambda row: -row.count)
    return sort_statistics(rows[:max_rows]), len(rows[max_rows:])


def render_statistics_table(rows: Iterable[StatisticsRow]) -> Iterator[str]:
    return render_text_table(STATISTICS_HEADINGS, map(format_statistics_cells, rows), "<<>>>>>>>>")


def render_text_table(headings: Sequence[str], rows: Iterable[Sequence[str]], alignments: str) -> Iterator[str]:
    """Yield escaped lines, or none without `rows`. Only the first rows set the widths, so memory is constant.

    alignments: "<" or ">" for each column.
    """
    escaped_rows = (list(map(to_single_line, row)) for row in chain([headings], rows))
    first_rows = list(islice(escaped_rows, _MEASURED_ROWS))
    if len(first_rows) > 1:
        widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*first_rows, strict=True)]
        template = "  ".join(f"{{:{alignment}{width}}}" for alignment, width in zip(alignments, widths, strict=True))
        for row in chain(first_rows, escaped_rows):
            yield template.format(*row).rstrip()
