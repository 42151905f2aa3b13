"""The `-- COMMAND...` suffix of a command that can start a stdio server in place of connecting to a URL."""

import sys
from typing import TYPE_CHECKING, Any

import click

from mcp_audit.cli import credentials
from mcp_audit.errors import UserError

if TYPE_CHECKING:
    from mcp_audit.exercise.probe.oauth.options import LoginOptions
    from mcp_audit.exercise.probe.target import Target


class CommandWithServer(click.Command):
    """Passes the arguments after `--` to the callback as `server_command`, unless they are one URL."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        index = args.index("--") if "--" in args else len(args)
        server_command = tuple(args[index + 1 :])
        if len(server_command) == 1 and server_command[0].lower().startswith(("http://", "https://")):
            index, server_command = len(args), ()
        remaining_args = super().parse_args(ctx, args[:index])
        ctx.params["server_command"] = server_command
        return remaining_args


def pop_target(url: str | None, option_values: dict[str, Any]) -> tuple[Target, LoginOptions | None]:
    """Like `pop_credentials`, for a `CommandWithServer` that also has `name_option`."""
    server_command, name = option_values.pop("server_command"), option_values.pop("name")
    if not server_command:
        if url is None:
            raise click.UsageError("Missing argument 'URL' or '-- COMMAND'.")
        if name is not None:
            raise UserError("--name names a stdio server, so it needs `-- COMMAND`")
        return credentials.pop_credentials(url, option_values)
    if url is not None:
        raise UserError("give either a URL or `-- COMMAND`, not both")
    if sys.platform == "win32":
        raise UserError("starting a stdio server needs Linux or macOS; on Windows, use WSL")
    from mcp_audit.exercise.probe.target import create_stdio_target
    from mcp_audit.transports.stdio.server_name import derive_server_name

    credentials.reject_credentials(option_values)
    return create_stdio_target(server_command, name or derive_server_name(server_command)), None
