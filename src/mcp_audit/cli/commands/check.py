from pathlib import Path
from typing import Any

import click

from mcp_audit.cli import options


@click.command(short_help="Audit recordings, HAR files and other saved traffic.")
@click.argument("files", metavar="FILE...", type=options.FILE, nargs=-1, required=True)
@options.reporting_options
@options.dashboard_options
def command(files: tuple[Path, ...], format: str, **option_values: Any) -> None:
    """Audit recordings, HAR files, mitmproxy flow files and stdio transcripts.

    Several files are merged by time, and any may be gzipped.

    \b
    Examples:
      mcp-audit check traffic.jsonl
      mcp-audit check traffic.jsonl --ui
      mcp-audit check browser.har --report audit.html
      mcp-audit check replica-*.jsonl.gz --fail-on warning
    """
    from mcp_audit.audit.factory import create_audit
    from mcp_audit.capture.files import audit_files
    from mcp_audit.capture.progress import show_read_progress
    from mcp_audit.reports.build import Reporter
    from mcp_audit.util.gc_tuning import tune_gc

    # The dashboard blocks until Ctrl-C, so ignore `ui` in a settings file: it would block a CI job.
    settings = options.load_command_settings(option_values | {"ui": bool(option_values["ui"])})
    audit = create_audit(settings)
    reporter = Reporter(audit, settings, format=format)
    tune_gc()
    with show_read_progress(files) as opener:
        audit_files(audit, files, opener)
    try:
        options.exit_with_report(reporter.build_report(), settings, format)
    except SystemExit:
        if settings.ui:
            from mcp_audit.admin.dashboard.server import serve_dashboard

            serve_dashboard(reporter, settings.ui_port)
        raise
