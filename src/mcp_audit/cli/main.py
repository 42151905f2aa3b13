"""The `mcp-audit` command."""

import importlib
from typing import Any

import click

from mcp_audit import __version__
from mcp_audit.errors import UserError
from mcp_audit.util.descriptors import reopen_closed_standard_streams

_COMMANDS_BY_JOB = {
    "Audit live traffic": ("proxy", "stdio", "watch", "addon-path"),
    "Test a server": ("probe", "replay"),
    "Test a client": ("run", "sweep", "mock", "fault"),
    "Read saved traffic": ("check", "calls", "stats", "diff", "export"),
    "Learn": ("demo", "rules"),
}


class _LazyCommandGroup(click.Group):
    """Loads each command on demand, from the module of the same name in cli/commands."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for names in _COMMANDS_BY_JOB.values() for name in names)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, self.list_commands(ctx)))
        for job, names in _COMMANDS_BY_JOB.items():
            with formatter.section(job):
                formatter.write_dl(
                    (name.ljust(name_width), command.get_short_help_str(formatter.width - name_width - 6))
                    for name in names
                    if (command := self.get_command(ctx, name))
                )

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"mcp_audit.cli.commands.{cmd_name.replace('-', '_')}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        commands = self.list_commands(ctx)
        if args[0] not in commands and not ctx.resilient_parsing:
            import difflib

            for suggestion in difflib.get_close_matches(args[0], commands, 1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {suggestion!r}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        reopen_closed_standard_streams()
        try:
            return super().invoke(ctx)
        except UserError as error:
            from mcp_audit.reports.escaping import escape_control_characters

            click.echo(f"mcp-audit: {escape_control_characters(str(error))}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:  # click would exit with 1, which here means findings
            click.echo("\nmcp-audit: interrupted", err=True)
            ctx.exit(2)
        except click.UsageError as error:
            from mcp_audit.privacy.masking import mask_standalone

            if (masked := mask_standalone(error.format_message())) == error.format_message():
                raise
            raise click.UsageError(masked, error.ctx) from None


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="mcp-audit")
def main() -> None:
    """Audit MCP traffic against the spec, inject faults, and report which party fails to recover.

    \b
    Examples:
      mcp-audit demo
      mcp-audit probe http://127.0.0.1:3001/mcp
      mcp-audit proxy http://127.0.0.1:3001/mcp --fault cut:after=2
      mcp-audit sweep http://127.0.0.1:3001/mcp -- python my_client.py {url}

    Exit status: 0 if nothing is at or above --fail-on, 1 for findings or a failed recovery, 2 if the command could
    not complete.
    """
