"""The output of `calls` and `stats` as text, JSON and CSV. Each function yields lines, in constant memory."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from datetime import datetime
from itertools import chain
from typing import TYPE_CHECKING, Any

from mcp_audit.audit.call_statistics import StatisticsRow
from mcp_audit.audit.call_summary import CallSummary
from mcp_audit.reports.call_tables import (
    format_call_name,
    format_duration,
    format_size,
    render_statistics_table,
    render_text_table,
)
from mcp_audit.reports.escaping import to_single_line

if TYPE_CHECKING:
    from mcp_audit.history.call_detail import CallDetail

_CALL_HEADINGS = (
    "ID",
    "Time",
    "Call",
    "Status",
    "Duration",
    "Request",
    "Response",
    "Client",
    "Address",
    "Credential",
    "Server",
)
_EMPTY_SUMMARY = CallSummary("", 0, 0, "", "client", "", "", "", "", "", None, "result", False, None, 0, 0)
# Text that a spreadsheet evaluates as a formula, or converts to a number, a date, a time or a boolean.
_CONVERTED_TEXT = re.compile(
    r"\s*(?:[-=+@\uff0d\uff1d\uff0b\uff20].*|(?!(?:\d+\.){3}\d+$)[\d.][\d.,/: -]*(?:e[-+]?\d+|%)?|true|false)",
    re.IGNORECASE,
)


def render_calls(calls: Iterable[CallSummary], format: str) -> Iterator[str]:
    if format == "text":
        return render_text_table(_CALL_HEADINGS, map(_format_call_cells, calls), "<<<<>>><<<<")
    objects = map(CallSummary.to_json_object, calls)
    return _render_json(objects) if format == "json" else _render_csv(list(_EMPTY_SUMMARY.to_json_object()), objects)


def render_statistics(rows: Iterable[StatisticsRow], format: str) -> Iterator[str]:
    if format == "text":
        return render_statistics_table(rows)
    objects = (asdict(row) for row in rows)
    if format == "json":
        return _render_json(objects)
    return _render_csv([field.name for field in fields(StatisticsRow)], objects)


def render_call_detail(detail: CallDetail, format: str) -> Iterator[str]:
    if format == "json":
        yield json.dumps(detail.to_json_object(), indent=2)
        return
    summary = detail.summary
    cells = dict(zip(_CALL_HEADINGS, _format_call_cells(summary), strict=True)) | {"Session": summary.session or "-"}
    yield from (f"{heading:<11} {to_single_line(cell)}" for heading, cell in cells.items())
    progress_lines = [
        f"after {format_duration(entry['after_seconds'])}: {json.dumps(entry['message'], ensure_ascii=False)}"
        for entry in detail.progress
    ]
    sections = {
        "Request": _format_message(detail.request),
        "Progress": progress_lines + [f"and {detail.progress_omitted:,} more"] * bool(detail.progress_omitted),
        "Response": [] if detail.response is None else _format_message(detail.response),
        "Findings": ["{severity}[{rule}] the {party}: {message}".format_map(finding) for finding in detail.findings],
    }
    for title, lines in sections.items():
        yield f"\n{title}"
        yield from (f"  {to_single_line(line)}" for line in lines or ["none"])


def _format_message(message: Any) -> list[str]:
    return (message if type(message) is str else json.dumps(message, indent=2, ensure_ascii=False)).split("\n")


def _format_call_cells(call: CallSummary) -> list[str]:
    return [
        call.id,
        datetime.fromtimestamp(call.started_at).isoformat(" ", "milliseconds"),
        format_call_name(call.method, call.tool) + (" (from the server)" if call.sender == "server" else ""),
        f"{call.status} {call.http_status}" if call.http_status else call.status,
        format_duration(call.duration_seconds),
        format_size(call.request_bytes),
        format_size(call.response_bytes) if call.response_bytes else "-",
        call.client or "-",
        call.address or "-",
        call.credential or "-",
        call.server,
    ]


def _render_json(objects: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Yield a JSON array with one object on each line."""
    previous_line = None
    for line in map(json.dumps, objects):
        yield "[" if previous_line is None else f"  {previous_line},"
        previous_line = line
    yield "[]" if previous_line is None else f"  {previous_line}\n]"


def _render_csv(names: Sequence[str], objects: Iterable[dict[str, Any]]) -> Iterator[str]:
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_STRINGS, lineterminator="")
    for values in chain([names], (row.values() for row in objects)):
        writer.writerow(_escape_csv_text(value) if type(value) is str else value for value in values)
        yield buffer.getvalue()
        buffer.seek(0)
        buffer.truncate()


def _escape_csv_text(text: str) -> str:
    text = to_single_line(text)
    return f"'{text}" if _CONVERTED_TEXT.fullmatch(text) else text
