from pathlib import Path
from typing import Any

import click

from mcp_audit.cli import options


@click.command(short_help="Show what changed in a server between two captures.")
@click.argument("files", metavar="OLD NEW", type=options.FILE, nargs=2)
@options.report_option
@options.config_option
@options.format_option
def command(files: tuple[Path, Path], format: str, **option_values: Any) -> None:
    """Show what changed in a server between two captures, and exit with 1 if that breaks its callers.

    It compares revisions, capabilities, tools, prompts, resources, error rates, latency and findings. Each file may
    have any format that `check` reads.

    \b
    Example:
      mcp-audit diff before.jsonl after.jsonl --report changes.md
    """
    from mcp_audit.app.diff.runner import run_diff
    from mcp_audit.util.gc_tuning import tune_gc

    settings = options.load_command_settings(option_values)
    tune_gc()
    options.exit_with_report(run_diff(*files, settings), settings, format)
