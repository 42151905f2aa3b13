import sys
from pathlib import Path
from typing import Any

import click

from mcp_audit.cli import options


@click.command(short_help="Serve a capture as an MCP server.")
@click.argument("files", metavar="FILE", type=options.FILE, callback=lambda _, __, path: (path,))
@click.option(
    "--port", type=click.IntRange(0, 65535), help="Serve http://127.0.0.1:PORT/mcp.  [default: 8080, if free]"
)
@click.option("--stdio", "is_stdio", is_flag=True, help="Serve on standard input and output.")
@click.option("--paced", "is_paced", is_flag=True, help="Answer at the recorded pace, not at once.")
@options.stop_on_stdin_option
@options.recorded_server_option
@options.fault_options
@options.record_option
@options.reporting_options
@options.dashboard_options
@click.option("--log", type=click.Choice(["text", "json"]), help="The format of log lines.")
def command(
    files: tuple[Path],
    port: int | None,
    is_stdio: bool,
    is_paced: bool,
    stop_on_stdin: bool,
    recorded_server: str | None,
    format: str,
    **option_values: Any,
) -> None:
    """Serve a capture as an MCP server, on loopback or on stdio, and audit its clients.

    A call is matched by its method and arguments. One that was not recorded gets an error that names the nearest.

    \b
    Examples:
      mcp-audit mock traffic.jsonl --port 3001
      mcp-audit mock traffic.jsonl --paced --fault cut:after=2
      mcp-audit mock traffic.jsonl --stdio
    """
    if is_stdio and port is not None:
        raise click.UsageError("Give either --port or --stdio.")
    if is_stdio and any(value not in (None, ()) for value in option_values.values()):
        from mcp_audit.app.upstream import build_mock_command
        from mcp_audit.cli.commands.stdio import run_stdio

        run_stdio(build_mock_command(files[0], recorded_server, is_paced), "mock", None, option_values)
    from mcp_audit.app.event_loop import run_event_loop
    from mcp_audit.app.mock.loader import load_mock
    from mcp_audit.config.settings import Settings

    if is_stdio:  # the client chose the working directory, so no settings file is read
        from mcp_audit.app.mock.stdio_server import serve_stdio

        run_event_loop(serve_stdio(load_mock(files[0], recorded_server, is_paced, Settings())))
        sys.exit(0)
    from mcp_audit.app.mock.http_server import serve_http
    from mcp_audit.app.proxy_runner import run_proxy
    from mcp_audit.transports.listener import LOOPBACK

    settings = options.load_command_settings(option_values)
    server = load_mock(files[0], recorded_server, is_paced, settings)

    async def serve_mock() -> Any:
        with serve_http(server) as url:
            return await run_proxy(url, settings, format, LOOPBACK, port, None, stops_on_stdin=stop_on_stdin)

    options.exit_with_report(run_event_loop(serve_mock()), settings, format, needs_traffic=False, log=settings.log)
