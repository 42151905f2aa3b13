"""The options and the query that `calls` and `stats` share."""

import io
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mcp_audit.cli import options
from mcp_audit.errors import UserError

if TYPE_CHECKING:
    from mcp_audit.config.settings import Settings
    from mcp_audit.history.call_index import CallFilter, CallIndex

query_options = options.combine_decorators(
    click.argument("files", metavar="FILE...", type=options.FILE, nargs=-1, required=True),
    click.option("--tool", metavar="NAME", multiple=True, help="Only this tool; * matches any text. Repeatable."),
    click.option("--method", metavar="NAME", multiple=True, help="Only this method; * matches any text. Repeatable."),
    click.option("--server", multiple=True, help="Only servers whose URL or name contains this. Repeatable."),
    click.option(
        "--client", multiple=True, help="Part of a client's name, or its address, credential or session. Repeatable."
    ),
    click.option("--since", metavar="TIME", help="Only calls that began at or after 10:42, 15m (ago), or ISO 8601."),
    click.option("--until", metavar="TIME", help="Only calls that began at or before this time."),
    click.option("--failed", is_flag=True, help="Only calls without a successful result."),
    click.option("--slower-than", metavar="DURATION", help="Only calls that took longer, such as 2s or 500ms."),
    click.option("--grep", help="Only calls whose messages contain this. It reads the files again."),
    click.option(
        "--format", type=click.Choice(["text", "json", "csv"]), default="text", help="The format of standard output."
    ),
    click.option("--config", type=options.FILE, help="The settings file.  [default: mcp-audit.toml, if there is one]"),
)


@contextmanager
def open_query(
    files: tuple[Path, ...], settings: Settings, values: dict[str, Any]
) -> Iterator[tuple[CallIndex, CallFilter]]:
    """Yield the index of `files`, and the filter for the option `values`. Validate those before reading any file."""
    from mcp_audit.history.call_index import CallFilter, open_call_index
    from mcp_audit.history.time_arguments import format_local_time, parse_duration, parse_time

    resolvers, timestamps, slower_than_seconds = {}, {}, None
    for name in ("since", "until"):
        if values[name] is not None:
            with _convert_value_error(name):
                resolvers[name] = parse_time(values[name], time.time(), is_end=name == "until")
    if values["slower_than"] is not None:
        with _convert_value_error("slower-than"):
            slower_than_seconds = parse_duration(values["slower_than"])
    with open_call_index(files, settings, print_note, values["grep"]) as index:
        for name, resolve_time in resolvers.items():
            with _convert_value_error(name):
                timestamps[name] = resolve_time(index.time_range)
        since, until = timestamps.get("since"), timestamps.get("until")
        if since is not None and until is not None and since > until:
            with _convert_value_error("since"):
                raise ValueError(f"{format_local_time(since)} is after --until, {format_local_time(until)}")
        names = values["tool"], values["method"], values["server"], values["client"]
        yield index, CallFilter(*names, since, until, values["failed"], slower_than_seconds)


def note_if_empty[T](rows: Iterable[T], index: CallIndex) -> Iterator[T]:
    """Yield `rows`. If there are none, print what the files hold, which explains most empty results."""
    from mcp_audit.history.time_arguments import format_local_time
    from mcp_audit.reports.escaping import format_count

    is_empty = True
    for row in rows:
        is_empty = False
        yield row
    if is_empty:
        period = ", from {} to {}".format(*map(format_local_time, index.time_range)) if index.call_count else ""
        print_note(f"no call matches. The input has {format_count(index.call_count, 'call')}{period}.")


def print_note(text: str) -> None:
    from mcp_audit.reports.escaping import to_single_line

    click.echo(f"mcp-audit: {to_single_line(text)}", err=True)


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines`. A reader that closes the pipe, such as `head`, is not an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
        if not isinstance(error, BrokenPipeError):
            raise UserError(f"cannot write to standard output: {error.strerror}") from error


@contextmanager
def _convert_value_error(option_name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise click.BadParameter(str(error), param_hint=f"--{option_name}") from None
