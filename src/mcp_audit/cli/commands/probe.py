import json
from typing import TYPE_CHECKING, Any

import click

from mcp_audit.cli import credentials, options, scenarios, server_command
from mcp_audit.errors import UserError
from mcp_audit.protocol.revisions import REVISIONS

if TYPE_CHECKING:
    from mcp_audit.exercise.probe.scenario import NamedCall

_SECONDS = click.FloatRange(0, 86_400, min_open=True)


@click.command(cls=server_command.CommandWithServer)
@click.argument("url", metavar="URL | -- COMMAND...", required=False)
@options.name_option
@click.option("--call", metavar="TOOL", help="Allow calls to this one tool. It is called up to thirty times.")
@click.option(
    "--args", metavar="JSON", help="The arguments of that call, as a JSON object.  [default: from its schema]"
)
@credentials.credential_options
@scenarios.selection_options
@click.option("--revision", type=click.Choice(REVISIONS), multiple=True, help="Probe only this revision. Repeatable.")
@click.option("--timeout", type=_SECONDS, default=10, metavar="SECONDS", help="For each response.  [default: 10]")
@click.option("--max-time", type=_SECONDS, default=120, metavar="SECONDS", help="For the whole probe.  [default: 120]")
@options.reporting_options
@options.record_option
def command(
    url: str | None,
    call: str | None,
    args: str | None,
    should_list: bool,
    scenario: tuple[str, ...],
    skip: tuple[str, ...],
    revision: tuple[str, ...],
    timeout: float,
    max_time: float,
    format: str,
    **option_values: Any,
) -> None:
    """Test a server with no client of your own.

    The probe calls no tool unless you name one, uses only its own sessions, and deletes them. A bearer token is read
    from MCP_AUDIT_TOKEN, or obtained with --login. Without one, a protected server's challenge and OAuth metadata
    are audited.

    A scenario that can affect other clients of the server runs only when --scenario has its exact name, not a
    wildcard. --list marks these scenarios.

    \b
    Examples:
      mcp-audit probe http://127.0.0.1:3001/mcp
      mcp-audit probe http://127.0.0.1:3001/mcp --call search --args '{"query": "x"}'
      mcp-audit probe -- python server.py
      mcp-audit probe https://example.com/mcp --login
      mcp-audit probe https://example.com/mcp --scenario 'resume-*' --report probe.html
    """
    from mcp_audit.exercise.probe.scenarios import SCENARIOS

    selected_scenarios = scenarios.select_scenarios(SCENARIOS, scenario, skip)
    if should_list:
        rows = [
            {
                "scenario": entry.name,
                "summary": entry.summary,
                "revisions": [*entry.revisions],
                "transports": [*entry.transports],
                "needs_call": entry.needs_call,
                "risk": entry.risk,
                "risk_without_session": entry.risk_without_session,
            }
            for entry in selected_scenarios
        ]
        scenarios.print_scenarios(rows, format)
        return
    target, login = server_command.pop_target(url, option_values)
    named_call = _parse_named_call(call, args)

    from mcp_audit.exercise.probe.runner import ProbePlan, run_probe
    from mcp_audit.reports.escaping import escape_control_characters

    settings = options.load_command_settings(option_values)
    plan = ProbePlan(
        target, selected_scenarios, revision, named_call, timeout, max_time, scenarios.split_patterns(scenario), login
    )

    def log(text: str) -> None:
        click.echo(f"mcp-audit: {escape_control_characters(text)}", err=True)

    report = run_probe(plan, settings, format, log)
    if report.incomplete:
        log(f"the probe is incomplete: {report.incomplete}")
    options.exit_with_report(report, settings, format)


def _parse_named_call(name: str | None, args: str | None) -> NamedCall | None:
    from mcp_audit.exercise.probe.scenario import NamedCall
    from mcp_audit.wire.jsonrpc import parse_with_depth_limit

    if name is None:
        if args is not None:
            raise UserError("--args needs --call to name the tool")
        return None
    try:
        arguments = parse_with_depth_limit((args or "{}").encode())
    except ValueError as error:
        raise UserError(f"--args is not JSON: {error}") from error
    if type(arguments) is not dict:
        raise UserError("""--args must be a JSON object, like '{"query": "x"}'""")
    try:
        json.dumps(arguments, allow_nan=False)
    except ValueError as error:
        raise UserError("--args has a number beyond the range of a 64-bit float, which cannot be sent") from error
    return NamedCall(name, arguments, has_explicit_arguments=args is not None)
