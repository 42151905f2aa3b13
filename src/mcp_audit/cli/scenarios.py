"""Scenario listing and selection for `probe` and `sweep`."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, Protocol

import click

from mcp_audit.cli.options import combine_decorators
from mcp_audit.errors import UserError

_CONDITIONS = {
    "needs_call": "needs --call",
    "risk": "can affect other clients, so runs only when named",
    "risk_without_session": "without a session of its own it can affect other clients, so then runs only when named",
}


class _NamedScenario(Protocol):
    @property
    def name(self) -> str: ...


selection_options = combine_decorators(
    click.option("--list", "should_list", is_flag=True, help="List the scenarios, and run nothing."),
    click.option("--scenario", metavar="NAME", multiple=True, help="Run only these; * is a wildcard. Repeatable."),
    click.option("--skip", metavar="NAME", multiple=True, help="Skip these scenarios. Repeatable."),
)


def split_patterns(option_values: Sequence[str]) -> list[str]:
    return [pattern.strip() for value in option_values for pattern in value.split(",")]


def select_scenarios[S: _NamedScenario](
    scenarios: Sequence[S], include_patterns: Sequence[str], exclude_patterns: Sequence[str]
) -> list[S]:
    def match_names(patterns: Sequence[str]) -> set[str]:
        names = set()
        for pattern in split_patterns(patterns):
            if not (matches := {scenario.name for scenario in scenarios if fnmatchcase(scenario.name, pattern)}):
                list_command = f"mcp-audit {click.get_current_context().info_name} --list"
                raise UserError(f"there is no scenario called {pattern!r}: `{list_command}` shows them")
            names |= matches
        return names

    names = match_names(include_patterns or ("*",)) - match_names(exclude_patterns)
    if not names:
        raise UserError("--skip leaves no scenario to run")
    return [scenario for scenario in scenarios if scenario.name in names]


def print_scenarios(rows: list[dict[str, Any]], format: str) -> None:
    """Print `rows` as JSON or text. Each row has the keys `scenario` and `summary`."""
    if format == "json":
        click.echo(json.dumps(rows, indent=2))
        return
    width = max(len(row["scenario"]) for row in rows)
    for row in rows:
        conditions = [text for key, text in _CONDITIONS.items() if row.get(key)]
        suffix = f" ({'; '.join(conditions)})" if conditions else ""
        click.echo(f"{row['scenario']:{width}}  {row['summary']}{suffix}")
