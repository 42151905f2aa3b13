from pathlib import Path

import click

from mcp_audit.cli import options
from mcp_audit.errors import UserError


@click.command(short_help="Save recorded traffic as a masked HAR file.")
@click.argument("files", metavar="FILE...", type=options.FILE, nargs=-1, required=True)
@click.option("-o", "--output", type=options.FILE, required=True, help="The HAR file to create. It must not exist.")
@click.option("--config", type=options.FILE, help="The settings file.  [default: mcp-audit.toml, if there is one]")
def command(files: tuple[Path, ...], output: Path, config: Path | None) -> None:
    """Save the MCP traffic of recordings as one HAR file, with its secrets masked.

    FILE may have any format that `check` reads, so this also masks a browser's HAR. Payloads are kept.

    \b
    Example:
      mcp-audit export traffic.jsonl -o traffic.har
    """
    from mcp_audit.app.settings_loader import load_settings
    from mcp_audit.audit.factory import create_audit
    from mcp_audit.capture.export import export_har
    from mcp_audit.capture.files import audit_files
    from mcp_audit.capture.progress import show_read_progress
    from mcp_audit.reports.escaping import escape_control_characters

    audit = create_audit(load_settings(config))
    with export_har(audit, output) as writer, show_read_progress(files) as opener:
        audit_files(audit, files, opener)
        if not writer.request_count:
            raise UserError(
                "HAR cannot hold stdio traffic" if writer.stdio_session_count else "no MCP traffic was seen"
            )
    stdio_note = " Traffic on stdio was left out: HAR cannot hold it." if writer.stdio_session_count else ""
    click.echo(escape_control_characters(f"Wrote {writer.entry_count} exchanges to {output}.{stdio_note}"), err=True)
