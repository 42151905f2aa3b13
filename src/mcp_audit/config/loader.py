"""Reads a settings file, and merges it with command-line options."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError

from mcp_audit.config.limits import Deadlines, Limits
from mcp_audit.config.settings import DEFAULT_FILE, Settings
from mcp_audit.errors import UserError

_LIST_KEYS = [name for name, field in Settings.model_fields.items() if get_origin(field.annotation) is list]
_TABLE_TYPES = {"deadlines": Deadlines, "limits": Limits}


def find_settings_file(config: Path | None) -> Path | None:
    return config or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)


def read_settings_file(path: Path) -> Settings:
    """Relative paths in the file are resolved against its directory."""
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: it is not UTF-8, as TOML has to be; save it again as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid TOML: {error}") from error
    for name in _LIST_KEYS:
        if type(values.get(name)) in (str, dict):
            values[name] = [values[name]]
    if type(values.get("metrics")) is int:
        values["metrics"] = str(values["metrics"])
    try:
        # From JSON, strict mode accepts a string for a path and a table for a dataclass, but not `true` for 1.
        settings = Settings.model_validate_json(json.dumps(values, default=str), strict=True)
    except ValidationError as error:
        raise UserError(f"{path}: {_describe_error(error)}") from None

    def resolve_paths(value: Any) -> Any:
        if isinstance(value, Path):
            return path.parent / os.path.expanduser(value)  # noqa: PTH111 (Path.expanduser raises for "~name")
        return list(map(resolve_paths, value)) if type(value) is list else value

    return settings.model_copy(update={name: resolve_paths(getattr(settings, name)) for name in values})


def merge_settings(base: Settings, overrides: Mapping[str, Any]) -> Settings:
    """An override that is a sequence extends the list in `base`. Any other replaces its value, unless it is None."""
    values = {name: getattr(base, name) for name in base.model_fields_set}
    for name, value in overrides.items():
        if name == "report" and value:  # a report that both name is written once
            base_reports = set(map(os.path.realpath, base.report))
            value = [report for report in value if os.path.realpath(report) not in base_reports]
        if value is not None:
            values[name] = [*getattr(base, name), *value] if name in _LIST_KEYS else value
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise UserError(_describe_error(error)) from None
    baseline = os.path.realpath(settings.baseline) if settings.baseline else ""
    if baseline in map(os.path.realpath, settings.report) and not os.path.lexists(baseline):
        return settings.model_copy(update={"baseline": None})  # this run creates it
    return settings


def suggest_closest(word: str, choices: Iterable[str]) -> str:
    return "".join(f"; did you mean {match!r}?" for match in difflib.get_close_matches(word.lower(), list(choices), 1))


def _describe_error(error: ValidationError) -> str:
    first = error.errors()[0]
    location = [str(part) for part in first["loc"] if type(part) is str and part != "str"]
    key = ".".join(location)
    is_in_wrong_table = len(location) > 1 and location[0] == "severity" and location[1] in Settings.model_fields
    if is_in_wrong_table or first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"there is no setting called {key!r}{_suggest_key(location)}"
    cause = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if first["type"] == "literal_error":
        cause += f", not {first['input']!r}{suggest_closest(str(first['input']), re.findall("'(.*?)'", cause))}"
    return f"{key}: {cause.replace('an object', 'a table')}"


def _suggest_key(location: list[str]) -> str:
    if len(location) > 1 and location[-1] in Settings.model_fields:
        return f"; move {location[-1]} above the first [table]"
    nested_keys = [f"{table}.{field.name}" for table, cls in _TABLE_TYPES.items() for field in fields(cls)]
    if exact_matches := [name for name in nested_keys if name.endswith(f".{location[-1]}")]:
        return f"; did you mean {exact_matches[0]!r}?"
    names = [name for name in nested_keys if name.startswith(f"{location[0]}.")] or list(Settings.model_fields)
    return suggest_closest(".".join(location), names) or f"; the settings are {', '.join(names)}"
