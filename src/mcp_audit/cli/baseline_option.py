"""`--write-baseline`. It is not a setting, because a settings file with it would accept every new finding."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from mcp_audit.config.settings import Settings
    from mcp_audit.reports.model import Report

_META_KEY = "mcp_audit.write_baseline"

write_baseline_option = click.option(
    "--write-baseline",
    type=click.Path(dir_okay=False, path_type=Path),
    expose_value=False,
    callback=lambda context, _parameter, path: context.meta.__setitem__(_META_KEY, path),
    help="Write this run's findings to a file for --baseline.",
)


def get_new_baseline_path() -> Path | None:
    context = click.get_current_context(silent=True)
    return context.meta.get(_META_KEY) if context else None


def omit_missing_baseline(settings: Settings) -> Settings:
    """Return `settings` without its baseline, if the current command is about to create that file."""
    path, baseline = get_new_baseline_path(), settings.baseline
    if path and baseline and not os.path.lexists(baseline) and os.path.realpath(path) == os.path.realpath(baseline):
        return settings.model_copy(update={"baseline": None})
    return settings


def write_requested_baseline(report: Report) -> None:
    from mcp_audit.reports.baseline import is_conclusive, write_baseline

    if (path := get_new_baseline_path()) is None:
        return
    if is_conclusive(report):
        write_baseline(report, path)
    else:
        click.echo(f"mcp-audit: the baseline {path} was not written, because the run is incomplete", err=True)
