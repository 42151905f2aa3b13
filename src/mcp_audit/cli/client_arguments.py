"""The arguments of `run` and `sweep`: a server, by URL, --server or --mock, and the client's command."""

import shlex
from pathlib import Path
from typing import Any

import click

from mcp_audit.app.upstream import HttpUpstream, MockUpstream, StdioUpstream, Upstream, build_mock_command
from mcp_audit.cli import options

_OPTION_NAMES = ("arguments", "server", "name", "mock", "recorded_server", "port", "ca")

client_arguments = options.combine_decorators(
    click.argument("arguments", metavar="[URL] -- CLIENT...", nargs=-1),
    click.option("--server", metavar="'COMMAND'", help="A stdio server, in place of URL."),
    options.name_option,
    click.option(
        "--mock",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A capture to serve, in place of URL.",
    ),
    options.recorded_server_option,
)


def parse_client_arguments(option_values: dict[str, Any]) -> tuple[Upstream, tuple[str, ...]]:
    """Return the server and the client's command, and remove their options from `option_values`."""
    from mcp_audit.transports.stdio.server_name import derive_server_name

    arguments, server, name, mock, server_filter, port, ca_file = map(option_values.pop, _OPTION_NAMES)
    if option_values["oauth"] and (server is not None or mock is not None):
        raise click.UsageError(f"--oauth applies to a URL, not to {'--mock' if server is None else '--server'}.")
    if mock is not None:
        if server is not None or not arguments or "://" in arguments[0]:
            raise click.UsageError("With --mock, give no URL or --server: only -- and the client's command.")
        if any(StdioUpstream.placeholder in argument for argument in arguments):
            return StdioUpstream(build_mock_command(mock, server_filter, is_paced=True), name or "mock"), arguments
        return MockUpstream(mock, server_filter, port or 0), arguments
    if server is None:
        if len(arguments) < 2:
            raise click.UsageError(
                "Give the server's URL, --server 'COMMAND' or --mock FILE, then -- and the client's command."
            )
        if name is not None:
            raise click.UsageError("--name names a stdio server, so it needs --server.")
        return HttpUpstream(arguments[0], port or 0, ca_file), arguments[1:]
    if not arguments or "://" in arguments[0]:
        raise click.UsageError("With --server, give no URL: only -- and the client's command.")
    if port is not None or ca_file is not None:
        raise click.UsageError("--port and --ca apply to a URL, not to --server.")
    try:
        command = shlex.split(server)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--server") from error
    if not command:
        raise click.BadParameter("the command is empty", param_hint="--server")
    return StdioUpstream(command, name or derive_server_name(command)), arguments
