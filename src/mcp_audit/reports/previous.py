"""Preserves the previous run's report as NAME.previous.EXT."""

import re
from collections.abc import Iterable
from pathlib import Path

from mcp_audit.errors import UserError
from mcp_audit.reports.output import get_report_format, insert_before_suffix, is_stream, replace_file

# The summary line of a report with no traffic. Each format escapes text from traffic, so such text cannot match.
_NO_TRAFFIC_PATTERNS = {
    "json": rb'"summary": ?"no MCP traffic was seen',
    "sarif": rb'"summary": ?"no MCP traffic was seen',
    "junit": rb'<error message="no MCP traffic was seen',
    "html": rb"</span> No MCP traffic was seen",
    "markdown": rb"\A.*\s+\*\*No MCP traffic was seen",
    "text": rb"(?m)^INCONCLUSIVE: no MCP traffic was seen",
}
_EVALUATED_CHECK_PATTERN = rb'"status": ?"(SUCCESS|FAILURE|WARNING|INFO)"'  # checks.json has no headline


def get_previous_path(path: Path) -> Path:
    return insert_before_suffix(path, ".previous")


def keep_previous_reports(paths: Iterable[Path]) -> None:
    """Copy each existing report to its previous path, unless it is a report of no traffic."""
    for path in paths:
        if is_stream(path) or not path.exists():
            continue
        previous_path = get_previous_path(path)
        try:
            if _has_traffic(content := path.read_bytes(), get_report_format(path)):
                try:
                    replace_file(previous_path, content, mode_source=path)
                except OSError:  # a rename succeeds on a full disk
                    path.resolve().replace(previous_path)
        except OSError as error:
            raise UserError(f"cannot keep the report {path} as {previous_path}: {error.strerror}") from error


def _has_traffic(content: bytes, format: str) -> bool:
    if format == "checks":
        return re.search(_EVALUATED_CHECK_PATTERN, content) is not None
    return bool(content) and re.search(_NO_TRAFFIC_PATTERNS[format], content) is None
