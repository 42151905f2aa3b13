import sys
from pathlib import Path
from typing import Any

import click

from mcp_audit.cli import options
from mcp_audit.errors import UserError


@click.command(short_help="Audit every server in a client's configuration file.")
@click.argument("files", metavar="CONFIG", type=options.FILE, callback=lambda _, __, path: (path,))
@click.option("--restore", is_flag=True, help="Only repair CONFIG after a crash, and exit.")
@options.connection_options
@options.fault_options
@options.record_option
@options.reporting_options
@options.dashboard_options
@options.log_calls_option
def command(files: tuple[Path], restore: bool, ca: Path | None, format: str, **option_values: Any) -> None:
    """Audit every server in a client's configuration file, stdio and HTTP, until Ctrl-C.

    It points the entries at mcp-audit, and restores them at exit. Restart the client after each of the two changes.

    \b
    Examples:
      mcp-audit watch ~/.cursor/mcp.json --ui
      mcp-audit watch .mcp.json --fault delay:for=5s,server=github --report audit.html
      mcp-audit watch .mcp.json --restore
    """
    if sys.platform == "win32":
        raise UserError("`mcp-audit watch` needs Linux or macOS; on Windows, run it under WSL")
    from mcp_audit.app.event_loop import run_event_loop
    from mcp_audit.app.watch.config_file import open_config_file
    from mcp_audit.app.watch.runner import run_watch

    with open_config_file(files[0]) as config_file:
        if restore:
            click.echo("mcp-audit: restored the file" if config_file.restore() else "mcp-audit: nothing to restore")
            return
        settings = options.load_command_settings(option_values)
        report = run_event_loop(run_watch(config_file, settings, format, ca))
    options.exit_with_report(report, settings, format, needs_traffic=False, log=settings.log)
