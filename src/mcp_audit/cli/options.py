"""Options that several commands share, settings loading, and the exit with a report."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from mcp_audit.cli import baseline_option

if TYPE_CHECKING:
    from mcp_audit.config.settings import Settings
    from mcp_audit.reports.model import Report

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

FILE = click.Path(dir_okay=False, path_type=Path)
FORMATS = ("text", "json", "markdown", "html", "junit", "sarif", "checks")


def combine_decorators(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def complete_rule(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    from mcp_audit.rules.registry import load_built_in_rules

    return sorted(rule for rule in load_built_in_rules().rules if rule.startswith(prefix))


def complete_fault(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    from mcp_audit.faults.registry import FAULT_KINDS

    return [kind for kind in FAULT_KINDS if kind.startswith(prefix)]


report_option = click.option(
    "--report", type=FILE, multiple=True, help="Write a report: .json .html .md .xml .sarif. Repeatable."
)
criteria_options = combine_decorators(
    report_option,
    click.option(
        "--fail-on",
        type=click.Choice(["error", "warning", "advice", "never"]),
        help="The lowest severity that makes the exit status 1.  [default: error]",
    ),
    click.option(
        "--require-recovery", is_flag=True, default=None, help="A fault that the client gave up on fails the run too."
    ),
    click.option("--baseline", type=FILE, help="A baseline or JSON report: only findings that are not in it fail."),
    click.option(
        "--ignore", metavar="RULE", multiple=True, shell_complete=complete_rule, help="Disable a rule. Repeatable."
    ),
    click.option("--rules", type=FILE, multiple=True, help="A Python file with custom rules. Repeatable."),
)
config_option = click.option(
    "--config", type=FILE, help="The settings file.  [default: mcp-audit.toml, if there is one]"
)
format_option = click.option(
    "--format", type=click.Choice(FORMATS), default="text", help="The format of standard output."
)
evaluation_options = combine_decorators(criteria_options, config_option)
reporting_options = combine_decorators(evaluation_options, baseline_option.write_baseline_option, format_option)
recorded_server_option = click.option(
    "--recorded-server", metavar="TEXT", help="In a capture of several servers: part of the URL or name of one."
)
name_option = click.option("--name", help="The stdio server's name in reports.  [default: from its command]")
stop_on_stdin_option = click.option(
    "--stop-on-stdin", is_flag=True, hidden=True, help="Stop at input or EOF, as the pytest fixture needs."
)
record_option = click.option("--record", type=FILE, help="Record the traffic, payloads included, to this new file.")
fault_options = combine_decorators(
    click.option(
        "--fault",
        metavar="SPEC",
        multiple=True,
        shell_complete=complete_fault,
        help="Arm a fault, such as cut:after=2. Repeatable.",
    ),
    click.option("--seed", type=int, help="Make faults with a rate= repeatable."),
)


def _enable_ui_if_port_set(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def invoke_command(**option_values: Any) -> Any:
        return function(**option_values | ({} if option_values["ui_port"] is None else {"ui": True}))

    return invoke_command


dashboard_options = combine_decorators(
    click.option("--ui", is_flag=True, default=None, help="Serve the dashboard, and print its link."),
    click.option("--ui-port", type=click.IntRange(0, 65535), help="The dashboard's port.  [default: a free port]"),
    _enable_ui_if_port_set,
)
connection_options = combine_decorators(
    click.option("--ca", type=FILE, help="Trust this private CA (PEM) for an https server."),
    click.option("--fast/--no-fast", default=None, help="Relay HTTP/1.1 without mitmproxy's flows.  [default: fast]"),
    click.option("--oauth", is_flag=True, default=None, help="Let the client log in through the proxy."),
)
proxy_options = combine_decorators(
    click.option("--port", type=click.IntRange(0, 65535), help="The port to listen on; 0 selects a free port."),
    connection_options,
)
log_calls_option = click.option(
    "--log-calls", is_flag=True, default=None, help="Log one JSON line for each call, with no payload."
)
operations_options = combine_decorators(
    click.option("--metrics", metavar="[HOST:]PORT", help="Serve /health and /metrics at this address."),
    click.option(
        "--otlp",
        metavar="[URL]",
        is_flag=False,
        flag_value="env",
        help="Send a span for each call to this OpenTelemetry collector.  [without a URL: OTEL_EXPORTER_OTLP_ENDPOINT]",
    ),
    click.option("--log", type=click.Choice(["text", "json"]), help="The format of log lines."),
    log_calls_option,
    click.option("--rotate-bytes", type=click.IntRange(1), help="Start a new recording file at this size."),
    click.option("--drain", type=float, metavar="SECONDS", help="The timeout for in-flight calls after SIGTERM."),
)


def load_command_settings(options: dict[str, Any]) -> Settings:
    """Return the settings for `options`, keyed by setting name. Lock the report files until the command ends."""
    settings = load_option_settings(options)
    reserve_outputs(settings)
    return settings


def reserve_outputs(settings: Settings) -> None:
    """Validate the current command's outputs against its other files, and lock its reports until it ends."""
    from mcp_audit.reports.output_paths import FileUse, validate_outputs
    from mcp_audit.reports.report_lock import lock_reports

    context = click.get_current_context()
    parameters, command_name = context.params, context.info_name
    inputs = [FileUse("the input", path) for path in parameters.get("files", ())]
    if parameters.get("ca"):
        inputs.append(FileUse("the CA file", parameters["ca"]))
    validate_outputs(
        settings,
        parameters.get("config"),
        inputs=inputs,
        new_baseline=baseline_option.get_new_baseline_path(),
        should_keep_previous=command_name in ("proxy", "run", "demo", "watch", "mock"),
        should_number_recordings=command_name == "sweep",
    )
    context.with_resource(lock_reports(settings.report))


def load_option_settings(options: dict[str, Any]) -> Settings:
    from mcp_audit.app.settings_loader import load_settings

    settings = load_settings(**{name: value for name, value in options.items() if value != ()})
    return baseline_option.omit_missing_baseline(settings)


def exit_with_report(
    report: Report,
    settings: Settings,
    format: str,
    *,
    needs_traffic: bool = True,
    log: str = "text",
) -> NoReturn:
    """Write and print `report`, and exit with its status.

    log: the format of the log lines already printed to stdout.
    """
    from mcp_audit.app.console import format_json_line
    from mcp_audit.reports.baseline import add_stale_entry_notes
    from mcp_audit.reports.output import print_report, render_report, write_reports
    from mcp_audit.reports.verdict import get_exit_status

    add_stale_entry_notes(report, settings.baseline)
    try:
        write_reports(report, settings.report)
        baseline_option.write_requested_baseline(report)
    finally:
        if (log, format) == ("json", "text"):
            with suppress(OSError):
                click.echo(format_json_line(render_report(report, format).rstrip(), "summary"))
        else:
            print_report(report, format)
    lacks_traffic = needs_traffic and not report.totals.exchanges
    if lacks_traffic and format != "text":
        click.echo("mcp-audit: no MCP traffic was seen, so nothing was checked", err=True)
    if report.command_failure and (lacks_traffic or format != "text"):
        click.echo(f"mcp-audit: {report.command_failure}", err=True)
    raise SystemExit(get_exit_status(report, settings.fail_on, needs_traffic=needs_traffic))
