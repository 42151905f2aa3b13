"""Writes the parts of docs/ that come from the code: `scripts/uv run scripts/update_docs.py`.

In a Markdown page, that is everything after the line MARKER.
"""

import inspect
import json
import re
from dataclasses import asdict, is_dataclass
from pathlib import Path

from mcp_audit.config.settings import Settings
from mcp_audit.faults import reference as faults
from mcp_audit.reports.formats.json import render_schema
from mcp_audit.rules import reference as rules
from mcp_audit.rules.registry import load_built_in_rules
from mcp_audit.rules.unchecked import UNCHECKED_REQUIREMENTS
from mcp_audit.wire.unaudited import UnauditedReason

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
MARKER = "<!-- scripts/update_docs.py writes the rest of this page. -->\n\n"


def render_settings_table() -> str:
    rows = ["| key | default | meaning |", "|---|---|---|"]
    for name, field in Settings.model_fields.items():
        is_table = is_dataclass(field.default)
        default = "" if is_table or field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"
        rows.append(f"| `{name}` | {default} | {field.description} |")
        for key, value in asdict(field.default).items() if is_table else ():
            source = inspect.getsource(type(field.default))  # each field is explained by its comment
            comment = "".join(re.findall(rf"^ +{key}:.*# (.*)", source, re.MULTILINE))
            rows.append(f"| `{name}.{key}` | `{value}` | {comment and comment[0].upper() + comment[1:] + '.'} |")
    return "\n".join(rows) + "\n"


def render_rule_reference() -> str:
    unchecked = "".join(f"| `{rule}` | {reason} |\n" for rule, reason in UNCHECKED_REQUIREMENTS.items())
    checked = rules.render_rules_markdown(load_built_in_rules().rules.values())
    return f"## Not checked\n\n| requirement | why |\n|---|---|\n{unchecked}\n{checked}"


def render_unaudited_reasons() -> str:
    rows = "".join(f"| `{reason}` | {reason.description} |\n" for reason in UnauditedReason)
    return f"| code | meaning |\n|---|---|\n{rows}"


def render_pages() -> dict[Path, str]:
    generated_parts = {
        "rules.md": render_rule_reference(),
        "faults.md": faults.render_faults_markdown(),
        "reports.md": render_unaudited_reasons(),
        "settings.md": render_settings_table(),
    }
    markdown_pages = {
        DOCS_DIRECTORY / name: (DOCS_DIRECTORY / name).read_text("utf-8").partition(MARKER)[0] + MARKER + generated_part
        for name, generated_part in generated_parts.items()
    }
    return markdown_pages | {DOCS_DIRECTORY / "report.schema.json": render_schema()}


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text, "utf-8")
