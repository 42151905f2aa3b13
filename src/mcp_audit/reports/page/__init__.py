"""The web page that the HTML report and the dashboard share.

Its sections are templates (sections.html), so the file is readable without JavaScript. Scripts draw the timeline
and the table of calls.
"""

import base64
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup, escape

from mcp_audit.reports import call_tables, view_model
from mcp_audit.reports.escaping import escape_control_characters, format_count, to_single_line
from mcp_audit.reports.model import Report

_SCRIPTS = (
    *("dom.js", "focus.js", "store.js", "call_store.js", "filter.js", "chart.js", "inspector.js", "timeline.js"),
    *("call_chart.js", "call_table.js", "location.js", "links.js", "page.js"),
)
_SECTIONS = ("verdict", "faults", "findings", "tools", "logins", "calls", "gaps", "rules")


@dataclass(frozen=True, slots=True)
class DashboardOptions:
    """The script, configuration and state that the dashboard adds to the page."""

    script: str
    config: Mapping[str, object]
    is_running: bool


def render_sections(report: Report, is_running: bool = False) -> dict[str, Markup]:
    """Return the HTML of each section. If `is_running`, undecided results are shown as pending."""
    macros = _get_environment().get_template("sections.html").make_module({"is_running": is_running})
    return {name: getattr(macros, f"render_{name}")(report) for name in _SECTIONS + ("latest",) * is_running}


def render_document(report: Report, dashboard: DashboardOptions | None = None) -> str:
    script = "\n".join(['"use strict";', *map(_read_asset, _SCRIPTS), dashboard.script if dashboard else ""])
    style = _read_asset("page.css")
    # Defence in depth: markup injected by traffic could neither run scripts nor make requests.
    policy = (
        f"default-src 'none'; script-src {_make_csp_hash(script)}; style-src {_make_csp_hash(style)}; img-src data:; "
    )
    policy += f"base-uri 'none'; form-action 'none'; connect-src '{'self' if dashboard else 'none'}'"
    is_running = dashboard is not None and dashboard.is_running
    runs_json = "[]" if dashboard else f"[{','.join(rows.to_json() for rows in report.timelines)}]"
    return (
        _get_environment()
        .get_template("page.html")
        .render(
            report=report,
            sections=render_sections(report, is_running),
            is_running=is_running,
            dashboard=dashboard,
            policy=policy,
            script=Markup(script),
            style=Markup(style),
            runs=Markup(runs_json.replace("<", "\\u003c")),
        )
    )


@cache
def _read_asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _make_csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _render_documentation(text: str) -> Markup:
    """Return a rule's documentation as HTML, with backtick spans as <code> elements."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", escape(escape_control_characters(text))))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"view_model": view_model, "call_tables": call_tables, "format_count": format_count}
    environment.filters |= {
        "render_documentation": _render_documentation,
        "to_single_line": to_single_line,
        "format_timestamp": lambda timestamp: f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC",
    }
    return environment
