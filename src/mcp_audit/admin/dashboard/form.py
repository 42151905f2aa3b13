"""The fields of the form that arms a fault, read from the fault models."""

import inspect
import json
from typing import Any, Literal, TypeAliasType, get_args, get_origin

from mcp_audit.faults.fault import Fault
from mcp_audit.faults.registry import FAULT_KINDS

_PRIMARY_KEYS = ("tool", "after", "at")  # the form collapses the other keys that all kinds share


def describe_fault_kinds() -> dict[str, Any]:
    return {
        name: {"summary": inspect.getdoc(kind), "fields": _describe_fields(kind)} for name, kind in FAULT_KINDS.items()
    }


def _describe_fields(kind: type[Fault]) -> list[dict[str, Any]]:
    return [
        {
            "key": field.alias or name,
            "help": field.description or "",
            "choices": _get_choices(field.annotation),
            "usual": "" if field.is_required() or field.default is None else _format_default(kind, name),
            "required": field.is_required(),
            "folded": name in Fault.model_fields and name not in _PRIMARY_KEYS,
        }
        for name, field in kind.model_fields.items()
    ]


def _format_default(kind: type[Fault], name: str) -> str:
    """Return the default value of the field `name` in fault spec syntax."""
    value = kind.model_construct().model_dump(mode="json", include={name})[name]
    return value if isinstance(value, str) else json.dumps(value)


def _get_choices(annotation: Any) -> list[str] | None:
    """Return the values that `annotation` allows, or None if it is free text."""
    if isinstance(annotation, TypeAliasType):
        return _get_choices(annotation.__value__)
    if annotation is bool:
        return ["true", "false"]
    if get_origin(annotation) is Literal:
        return [str(value) for value in get_args(annotation)]
    non_null_types = [option for option in get_args(annotation) if option is not type(None)]
    return _get_choices(non_null_types[0]) if len(non_null_types) == 1 and len(get_args(annotation)) == 2 else None
