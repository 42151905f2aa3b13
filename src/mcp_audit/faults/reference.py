"""The fault reference for the terminal and docs/faults.md, generated from the fault models."""

import inspect
import textwrap
from typing import Any

from mcp_audit.faults.fault import Fault
from mcp_audit.faults.registry import FAULT_KINDS

_KINDS_WITH_BASE: dict[str, type[Fault]] = {"": Fault, **FAULT_KINDS}


def _describe_keys(kind: type[Fault]) -> list[tuple[str, str]]:
    """Return the syntax and the description of each key that `kind` does not inherit."""
    keys = []
    for name, field in kind.model_fields.items():
        if kind is Fault or name not in Fault.model_fields:
            schema = kind.model_json_schema(by_alias=False)
            values = _list_choices(schema["properties"][name], schema)
            default = (
                ""
                if field.is_required() or field.default in (None, False)
                else f" Default: {_format_default(field.default)}."
            )
            requirement = " Required." if field.is_required() else ""
            keys.append(
                (
                    (field.alias or name) + (f"={'|'.join(values)}" if values else ""),
                    f"{field.description}{default}{requirement}",
                )
            )
    return keys


def _list_choices(schema: dict[str, Any], root: dict[str, Any]) -> list[str]:
    if "$ref" in schema:
        return _list_choices(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    return [
        *schema.get("enum", ()),
        *(value for part in schema.get("anyOf", ()) for value in _list_choices(part, root)),
    ]


def _format_default(default: object) -> str:
    return f"{default:g}s" if isinstance(default, float) else str(default)


def _format_summary(kind: type[Fault]) -> str:
    return (
        f"{inspect.getdoc(kind)} Default point: {kind.point}.{' Not supported on stdio.' * (not kind.supports_stdio)}"
    )


def render_faults_text() -> str:
    lines = []
    for name, kind in _KINDS_WITH_BASE.items():
        title, text = (name, _format_summary(kind)) if name else ("Keys of every fault", "")
        lines += [title, *textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="  ")]
        for key, description in _describe_keys(kind):
            lines += textwrap.wrap(f"{key}: {description}", 100, initial_indent="    ", subsequent_indent="      ")
        lines.append("")
    return "\n".join(lines).rstrip()


def render_faults_markdown() -> str:
    def render_table(kind: type[Fault]) -> str:
        rows = [f"| `{key.replace('|', r'\|')}` | {description} |" for key, description in _describe_keys(kind)]
        return "\n".join(["\n\n| key | meaning |", "|---|---|", *rows]) if rows else ""

    parts = [f"## Keys of every fault{render_table(Fault)}", "## Kinds"]
    return (
        "\n\n".join(
            parts + [f"### {name}\n\n{_format_summary(kind)}{render_table(kind)}" for name, kind in FAULT_KINDS.items()]
        )
        + "\n"
    )
