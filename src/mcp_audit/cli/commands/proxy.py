from pathlib import Path
from typing import Any

import click

from mcp_audit.cli import options


@click.command()
@click.argument("url")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@options.stop_on_stdin_option
@options.proxy_options
@options.fault_options
@options.record_option
@options.reporting_options
@options.dashboard_options
@options.operations_options
def command(
    url: str, host: str, port: int | None, ca: Path | None, format: str, stop_on_stdin: bool, **option_values: Any
) -> None:
    """Audit one server live, until Ctrl-C or SIGTERM.

    Give your client the URL that this prints, in place of the server's. The port is 8080 if that is free.

    \b
    Examples:
      mcp-audit proxy http://127.0.0.1:3001/mcp --ui
      mcp-audit proxy https://example.com/mcp --fault cut:after=2 --report audit.html
    """
    from mcp_audit.app.event_loop import run_event_loop
    from mcp_audit.app.proxy_runner import run_proxy

    settings = options.load_command_settings(option_values)
    report = run_event_loop(run_proxy(url, settings, format, host, port, ca, stops_on_stdin=stop_on_stdin))
    options.exit_with_report(report, settings, format, needs_traffic=False, log=settings.log)
