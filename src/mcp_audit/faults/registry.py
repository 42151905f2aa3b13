"""The registry of fault kinds, and the parser of `KIND:key=value,...` specs and [[fault]] tables."""

import difflib
import importlib
import json
import pkgutil
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from mcp_audit.errors import UserError
from mcp_audit.faults import kinds
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.json_text import is_json
from mcp_audit.protocol.revisions import METHODS


def _find_kinds() -> dict[str, type[Fault]]:
    names = [f"{kinds.__name__}.{module.name}" for module in pkgutil.iter_modules(kinds.__path__)]
    members = (member for name in names for member in vars(importlib.import_module(name)).values())
    classes = (member for member in members if isinstance(member, type))
    return {kind.kind: kind for kind in classes if issubclass(kind, Fault) and "kind" in vars(kind)}


FAULT_KINDS = dict(sorted(_find_kinds().items()))

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|.', re.DOTALL)
_SPEC_SYNTAX = re.compile(r'[,"{}\[\]]')
_JSON_KEYS = ("value", "message")  # their faults interpret JSON text themselves, so the parser keeps the quotes


def get_fault_keys(kind: type[Fault]) -> list[str]:
    return [field.alias or name for name, field in kind.model_fields.items()]


def quote_value(text: str) -> str:
    """Return `text` as the value of a spec: a JSON string if the parser would otherwise split or strip it."""
    return json.dumps(text, ensure_ascii=False) if _SPEC_SYNTAX.search(text) or text != text.strip() else text


def parse_fault(source: str | Mapping[str, Any]) -> tuple[str, Fault]:
    """Return the spec and the fault of `source`. Raise UserError, with the closest valid spelling if there is one."""
    spec = source.strip() if isinstance(source, str) else _format_spec(source)
    name, _, pairs = spec.partition(":")
    try:
        kind = FAULT_KINDS.get(name.strip())
        if kind is None:
            raise ValueError(f"unknown fault kind {name!r}{_format_suggestion(name, FAULT_KINDS)}")
        values = _parse_pairs(kind, pairs)
        method = values.get("method")
        if method and method not in METHODS and (matches := difflib.get_close_matches(method, METHODS, 1, 0.88)):
            raise ValueError(f"unknown method {method!r}; did you mean {matches[0]!r}?")
        return spec, kind.model_validate(values)
    except ValidationError as error:
        raise UserError(f"fault {spec}: {_describe_validation_error(error)}") from error
    except ValueError as error:
        raise UserError(f"fault {spec}: {error}") from error


def _parse_pairs(kind: type[Fault], pairs: str) -> dict[str, str]:
    fields = dict(zip(get_fault_keys(kind), kind.model_fields.values(), strict=True))
    values: dict[str, str] = {}
    for pair in _split_pairs(pairs):
        key, separator, value = (part.strip() for part in pair.partition("="))
        if key not in fields:
            raise ValueError(f"{kind.kind} has no key {key!r}{_format_suggestion(key, fields)}")
        if key in values:
            raise ValueError(f"{key} is given twice")
        if not separator and fields[key].annotation is not bool:
            raise ValueError(f"{key} requires a value, as in {key}=VALUE")
        values[key] = _unquote_value(key, value) if separator else "true"
    return values


def _unquote_value(key: str, value: str) -> str:
    if key in _JSON_KEYS or not value.startswith('"'):
        return value
    try:
        return str(json.loads(value))
    except ValueError as error:
        raise ValueError(f"{key}={value} starts with a quote but is not a valid JSON string") from error


def _format_spec(table: Mapping[str, Any]) -> str:
    if "kind" not in table:
        raise UserError(f'a [[fault]] table needs a kind, such as kind = "cut"; its keys are: {", ".join(table)}')
    pairs = ",".join(f"{key}={_format_value(key, value)}" for key, value in table.items() if key != "kind")
    return f"{table['kind']}:{pairs}" if pairs else str(table["kind"])


def _format_value(key: str, value: Any) -> str:
    """In a table, a string for `value` is a JSON string, while a string for `message` is the text of the message."""
    if not isinstance(value, str) or key == "value":
        return json.dumps(value, separators=(",", ":"), default=str)
    return value if key == "message" and is_json(value) else quote_value(value)


def _split_pairs(pairs: str) -> list[str]:
    """Split `pairs` at the commas that are not inside a JSON value."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(pairs):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part for part in parts if part.strip()]


def _format_suggestion(value: str, choices: Iterable[str]) -> str:
    matches = difflib.get_close_matches(value.strip().lower(), list(choices), 1)
    return f"; did you mean {matches[0]!r}?" if matches else f"; choose from {', '.join(choices)}"


def _describe_validation_error(error: ValidationError) -> str:
    detail = error.errors()[0]
    key = str(detail["loc"][0]) if detail["loc"] else ""
    if detail["type"] == "missing":
        return f"{key}= is required"
    if detail["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", detail["ctx"]["expected"])
        return f"{key} cannot be {detail['input']!r}{_format_suggestion(str(detail['input']), choices)}"
    message = detail["msg"].removeprefix("Value error, ")
    return f"{key}={detail['input']}: {message[0].lower()}{message[1:]}" if key else message
