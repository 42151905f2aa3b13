from typing import Any

import click

from mcp_audit.app.upstream import HttpUpstream
from mcp_audit.cli import options, scenarios
from mcp_audit.cli.client_arguments import client_arguments, parse_client_arguments


@click.command(short_help="Run a client command once under each fault.")
@client_arguments
@click.option("--call", metavar="NAME", multiple=True, help="Run every scenario on this tool or method. Repeatable.")
@scenarios.selection_options
@click.option("--dry-run", is_flag=True, help="Run the command once, and show which runs would follow.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    metavar="SECONDS",
    help="The timeout for each run, even if no hang is detected.",
)
@options.proxy_options
@options.record_option
@options.reporting_options
def command(
    call: tuple[str, ...],
    should_list: bool,
    scenario: tuple[str, ...],
    skip: tuple[str, ...],
    dry_run: bool,
    timeout: float | None,
    format: str,
    **option_values: Any,
) -> None:
    """Run a client command once under each fault, and show what it recovers from.

    In CLIENT, {url} stands for the proxy's URL, which is also in MCP_AUDIT_URL. With --server, {command} and
    MCP_AUDIT_COMMAND name the executable to start in place of the server. The client runs about thirty times, and so
    does every tool that it calls.

    \b
    Examples:
      mcp-audit sweep http://127.0.0.1:3001/mcp -- python my_client.py {url}
      mcp-audit sweep http://127.0.0.1:3001/mcp --scenario 'resume-*' --report sweep.html -- npm test
      mcp-audit sweep --server 'node server.js' -- python my_client.py {command}
      mcp-audit sweep --mock traffic.jsonl -- python my_client.py {url}
      mcp-audit sweep --list
    """
    from mcp_audit.exercise.sweep.stdio_scenarios import ALL_SCENARIOS

    selected_scenarios = scenarios.select_scenarios(ALL_SCENARIOS, scenario, skip)
    if should_list:
        scenarios.print_scenarios(
            [{"scenario": entry.name, "summary": entry.summary} for entry in selected_scenarios], format
        )
        return
    given = dict(option_values)
    upstream, client = parse_client_arguments(option_values)

    from mcp_audit.app.event_loop import run_event_loop
    from mcp_audit.exercise.sweep.runner import SweepJob, run_sweep

    settings = options.load_command_settings(option_values)
    repro_options = {
        **{name: [given[name]] for name in ("server", "name", "mock", "port", "ca", "config")},
        "recorded-server": [given["recorded_server"]],
        "rules": option_values["rules"],
        "ignore": option_values["ignore"],
    }
    repro_arguments = [given["arguments"][0]] * isinstance(upstream, HttpUpstream) + [
        argument
        for option, values in repro_options.items()
        for value in values
        if value
        for argument in (f"--{option}", str(value))
    ]
    repro_arguments += {True: ["--fast"], False: ["--no-fast"], None: []}[option_values["fast"]]
    repro_arguments += ["--oauth"] * bool(option_values["oauth"])
    job = SweepJob(upstream, client, selected_scenarios, call, timeout, dry_run, repro_arguments)
    options.exit_with_report(run_event_loop(run_sweep(job, settings, format)), settings, format)
