from pathlib import Path
from typing import Any

import click

from mcp_audit.cli import call_query


@click.command(short_help="List the calls in saved traffic, or show one in full.")
@call_query.query_options
@click.option("--last", metavar="N", type=click.IntRange(1, 1 << 62), help="Only the latest N of the matching calls.")
@click.option("--show", metavar="ID", help="Print this call's masked messages and its findings.")
def command(
    files: tuple[Path, ...], format: str, config: Path | None, last: int | None, show: str | None, **filters: Any
) -> None:
    """List calls, oldest first, with their time, caller, status, duration and sizes.

    FILE may have any format that `check` reads. Text shows local time; JSON and CSV show UTC.

    \b
    Examples:
      mcp-audit calls traffic.jsonl --slower-than 2s
      mcp-audit calls replica-*.jsonl.gz --failed --since 10:40 --until 10:45
      mcp-audit calls traffic.jsonl --show c3f9a1c07b2e4
    """
    from mcp_audit.app.settings_loader import load_settings
    from mcp_audit.history.call_formats import render_call_detail, render_calls

    if show is not None and format == "csv":
        raise click.UsageError("--show prints text or JSON, not CSV")
    settings = load_settings(config)
    with call_query.open_query(files, settings, filters) as (index, call_filter):
        if show is None:
            calls = call_query.note_if_empty(index.iterate_calls(call_filter, last), index)
            call_query.print_lines(render_calls(calls, format))
        else:
            from mcp_audit.history.call_detail import read_call_detail

            call_query.print_lines(render_call_detail(read_call_detail(files, settings, index.get_call(show)), format))
