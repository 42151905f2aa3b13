import shlex
import shutil
import sys
from typing import Any

import click

from mcp_audit.cli import options


@click.command(short_help="Demonstrate stream resumption and a seeded server bug.")
@options.report_option
@options.record_option
@options.dashboard_options
def command(**option_values: Any) -> None:
    """Cut a real call and show it resume, then detect a seeded server bug.

    The demo starts its own server. With --ui it then keeps a slow call running, for manual fault injection.

    \b
    Examples:
      mcp-audit demo
      mcp-audit demo --ui
    """
    from mcp_audit.app.event_loop import run_event_loop
    from mcp_audit.config.settings import Settings
    from mcp_audit.errors import UserError
    from mcp_audit.exercise.demo.runner import run_demo
    from mcp_audit.reports.output import print_report, write_reports

    # Ignore the settings file: it is for the user's server, and would change the demo's results.
    settings = Settings.model_validate({name: value for name, value in option_values.items() if value is not None})
    options.reserve_outputs(settings)
    report = run_event_loop(run_demo(settings))
    write_reports(report, settings.report)
    print_report(report, "text")
    if not report.findings:
        raise UserError("the demo ended before it reached the seeded bug")
    click.echo("\nThat failure is the seeded bug. Now try your own server:\n")
    program = "mcp-audit" if shutil.which("mcp-audit") or sys.argv[0].endswith(".py") else shlex.quote(sys.argv[0])
    click.echo(f"  {program} probe http://127.0.0.1:3001/mcp")
    click.echo(f"  {program} proxy http://127.0.0.1:3001/mcp --fault cut:after=2")
