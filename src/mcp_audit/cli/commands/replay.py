from pathlib import Path
from typing import Any

import click

from mcp_audit.cli import credentials, options, server_command


@click.command(
    cls=server_command.CommandWithServer, short_help="Send a capture's calls to a server, and compare the results."
)
@click.argument("files", metavar="FILE", type=options.FILE, callback=lambda _, __, path: (path,))
@click.argument("url", metavar="URL | -- COMMAND...", required=False)
@click.option("--call", metavar="TOOL", multiple=True, help="Also send this tool's calls. Repeatable.")
@click.option(
    "--id", "call_ids", metavar="ID", multiple=True, help="Send only this call, as `calls` shows it. Repeatable."
)
@click.option("--by-value", "is_by_value", is_flag=True, help="Compare the values of results, not only their shapes.")
@click.option(
    "--ignore-path", metavar="PATH", multiple=True, help="Do not compare this, such as 'content.*.text'. Repeatable."
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=60,
    metavar="SECONDS",
    help="For each response.  [default: 60]",
)
@options.recorded_server_option
@options.name_option
@credentials.credential_options
@options.reporting_options
@options.record_option
def command(
    files: tuple[Path],
    url: str | None,
    call: tuple[str, ...],
    call_ids: tuple[str, ...],
    is_by_value: bool,
    ignore_path: tuple[str, ...],
    timeout: float,
    recorded_server: str | None,
    format: str,
    **option_values: Any,
) -> None:
    """Send the calls of a capture to a server, audit them, and exit with 1 if a result changed in a breaking way.

    It sends listings, reads and the tools that the server marks as read-only. Other tools need --call. Credentials
    come as for `probe`, never from the capture.

    \b
    Examples:
      mcp-audit replay traffic.jsonl http://127.0.0.1:3001/mcp
      mcp-audit replay traffic.jsonl --call add --by-value -- python server.py
    """
    from mcp_audit.audit.factory import create_audit
    from mcp_audit.capture.transcript import read_transcript
    from mcp_audit.exercise.replay.results import Comparison
    from mcp_audit.exercise.replay.runner import ReplayPlan, run_replay
    from mcp_audit.reports.escaping import escape_control_characters

    target, login = server_command.pop_target(url, option_values)
    settings = options.load_command_settings(option_values)
    transcript = read_transcript(create_audit(settings), files, recorded_server)
    plan = ReplayPlan(target, login, transcript, call, call_ids, Comparison(is_by_value, ignore_path), timeout)
    report = run_replay(
        plan, settings, format, lambda text: click.echo(f"mcp-audit: {escape_control_characters(text)}", err=True)
    )
    options.exit_with_report(report, settings, format)
