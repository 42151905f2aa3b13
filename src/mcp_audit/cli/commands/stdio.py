import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from mcp_audit.cli import options
from mcp_audit.errors import UserError

if TYPE_CHECKING:
    from mcp_audit.config.settings import Settings


class _SingleLineErrorCommand(click.Command):
    """Reports each usage error on one line, because users read it in a client's log."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise UserError(f"{error.format_message()} (usage: mcp-audit stdio [OPTIONS] -- COMMAND...)") from error


@click.command(
    short_help="Audit a stdio server, in front of its command.",
    cls=_SingleLineErrorCommand,
    context_settings={"allow_interspersed_args": False},
)
@click.argument("server", metavar="-- COMMAND...", nargs=-1, required=True)
@options.name_option
@options.fault_options
@click.option("--record", type=options.FILE, help="Record the traffic to this file, or if it exists, to NAME-2.jsonl.")
@options.criteria_options
@click.option("--config", type=options.FILE, help="The settings file. None is read without this.")
@click.option("--format", type=click.Choice(options.FORMATS), help="Print the full report on stderr at the end.")
@options.dashboard_options
@options.log_calls_option
def command(server: tuple[str, ...], name: str | None, format: str | None, **option_values: Any) -> None:
    """Audit a stdio server: put this in the client's configuration, in front of the server's command.

    Bytes, stderr, signals and the exit status are the server's own. Findings go to stderr and to the reports. The
    client chooses the working directory, so use absolute paths; ~ is expanded.

    \b
    Examples:
      mcp-audit stdio --report ~/audit.html -- python server.py
      mcp-audit stdio --record ~/traffic.jsonl --fault delay:for=5s -- node server.js
    """
    run_stdio(server, name, format, option_values)


def run_stdio(server: Sequence[str], name: str | None, format: str | None, option_values: dict[str, Any]) -> NoReturn:
    if sys.platform == "win32":
        raise UserError("`mcp-audit stdio` needs Linux or macOS; on Windows, run it under WSL")
    from mcp_audit.app.stdio_runner import StdioRuntime
    from mcp_audit.transports.stdio.server_name import derive_server_name

    overrides = {key: _expand_user(value) for key, value in option_values.items() if value != ()}
    config = overrides.pop("config")
    has_faults = bool(option_values["fault"] or (config and _has_configured_faults(config)))
    runtime = StdioRuntime(
        server, name or derive_server_name(server), partial(_load_settings, config, overrides), format
    )
    runtime.run_until_exit(has_faults=has_faults)


def _load_settings(config: Path | None, overrides: dict[str, Any]) -> Settings:
    """Load the settings. Only the audit process calls this, so the imports do not delay traffic."""
    from mcp_audit.app.settings_loader import load_stdio_settings

    return load_stdio_settings(config, overrides)


def _expand_user(value: Any) -> Any:
    """Expand ~ in each path of `value`, because no shell processes a client's configuration."""
    if isinstance(value, Path):
        return Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises for "~name")
    return tuple(map(_expand_user, value)) if isinstance(value, tuple) else value


def _has_configured_faults(config: Path) -> bool:
    """Return whether `config` sets `fault`, with few imports. The audit process reports an invalid file."""
    import tomllib

    try:
        return bool(tomllib.loads(config.read_text("utf-8-sig")).get("fault"))
    except OSError, ValueError, RecursionError:
        return False
