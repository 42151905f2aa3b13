from pathlib import Path
from typing import Any

import click

from mcp_audit.cli import call_query


@click.command(short_help="Print counts, errors, latency and sizes for each tool.")
@call_query.query_options
def command(files: tuple[Path, ...], format: str, config: Path | None, **filters: Any) -> None:
    """Print the count, error rate, latency percentiles and response sizes for each server, method and tool.

    FILE may have any format that `check` reads.

    \b
    Examples:
      mcp-audit stats traffic.jsonl
      mcp-audit stats replica-*.jsonl.gz --since 1h --format csv
    """
    from mcp_audit.app.settings_loader import load_settings
    from mcp_audit.history.call_formats import render_statistics

    with call_query.open_query(files, load_settings(config), filters) as (index, call_filter):
        rows = call_query.note_if_empty(index.iterate_statistics(call_filter), index)
        call_query.print_lines(render_statistics(rows, format))
