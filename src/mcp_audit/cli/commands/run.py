from typing import Any

import click

from mcp_audit.app.upstream import StdioUpstream
from mcp_audit.cli import options
from mcp_audit.cli.client_arguments import client_arguments, parse_client_arguments


@click.command()
@client_arguments
@click.option("--timeout", type=click.FloatRange(0, min_open=True), help="Stop the command after this many seconds.")
@options.proxy_options
@options.fault_options
@options.record_option
@options.reporting_options
@options.dashboard_options
@options.log_calls_option
def command(
    timeout: float | None,
    format: str,
    **option_values: Any,
) -> None:
    """Audit the traffic of one client command.

    In CLIENT, {url} stands for the proxy's URL, which is also in MCP_AUDIT_URL. With --server, {command} and
    MCP_AUDIT_COMMAND name the executable to start in place of the server. This fails if the client does, or if there
    are findings.

    \b
    Examples:
      mcp-audit run http://127.0.0.1:3001/mcp -- python my_client.py {url}
      mcp-audit run http://127.0.0.1:3001/mcp --fault cut:after=2 --timeout 30 -- npm test
      mcp-audit run --server 'node server.js' -- python my_client.py {command}
    """
    from mcp_audit.app.event_loop import run_event_loop
    from mcp_audit.app.proxy_runner import run_proxied_command
    from mcp_audit.app.subprocess_runner import describe_exit

    upstream, client = parse_client_arguments(option_values)
    settings = options.load_command_settings(option_values)
    if isinstance(upstream, StdioUpstream):
        from mcp_audit.transports.stdio.fault_validation import validate_stdio_fault

        for fault in settings.fault:
            validate_stdio_fault(fault)
    report, status = run_event_loop(run_proxied_command(upstream, client, settings, format, timeout))
    if status != 0:
        report = report.model_copy(update={"command_failure": f"the command {describe_exit(status)}"})
    options.exit_with_report(report, settings, format)
