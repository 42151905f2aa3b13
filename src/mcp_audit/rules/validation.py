"""Rejects a rule that could never run as written, such as one with a mistyped hook filter."""

import difflib
import re
from collections.abc import Collection
from types import ModuleType
from typing import get_args

from mcp_audit.config.severity import SEVERITIES
from mcp_audit.observations.types import CLIENT, SERVER
from mcp_audit.protocol.hooks import OTHER, Hook
from mcp_audit.protocol.request_classifier import Role
from mcp_audit.protocol.revisions import METHODS
from mcp_audit.rules.rule import ANY_REVISION, ANY_TRANSPORT, Check, Rule
from mcp_audit.wire.headers import JSON, SSE
from mcp_audit.wire.jsonrpc import Kind

_FILTER_VALUES: dict[str, Collection[object]] = {
    "sender": (CLIENT, SERVER),
    "kind": get_args(Kind.__value__),
    "method": (*sorted(METHODS), OTHER),
    "role": get_args(Role.__value__),
    "status": range(1000),
    "media": (JSON, SSE, OTHER),
    "by": (SERVER, CLIENT, "proxy", "unknown"),
}


def validate_module(module: ModuleType, known_rule_ids: Collection[str]) -> None:
    """Raise ValueError for the first invalid rule or tracker in `module`."""
    for name, value in vars(module).items():
        if isinstance(value, Rule):
            validate_rule(value, known_rule_ids)
        elif isinstance(value, Check):
            validate_check(name, value)


def validate_rule(rule: Rule, known_rule_ids: Collection[str]) -> None:
    """Raise ValueError, naming the rule, if one of its arguments is invalid."""
    if not re.fullmatch(r"[A-Za-z0-9][\w./-]*", str(rule.id)):
        raise ValueError(f"{rule.id!r} cannot be a rule's ID: use letters, digits and hyphens")
    if rule.severity not in SEVERITIES or rule.party not in (CLIENT, SERVER, None):
        raise ValueError(f"{rule.id}: give MUST, SHOULD or ADVICE, then CLIENT, SERVER or None")
    if rule.unless:
        _validate_values(rule.id, "unless", rule.unless, known_rule_ids)
    for check in rule.checks:
        validate_check(rule.id, check)


def validate_check(name: str, check: Check) -> None:
    """Raise ValueError, beginning with `name`, if the hook, revisions or transports of `check` are invalid."""
    if not isinstance(check.hook, Hook):
        raise ValueError(f"{name}: its hook should be a call such as on.message()")
    _validate_values(name, "revisions", check.revisions, ANY_REVISION)
    _validate_values(name, "transports", check.transports, ANY_TRANSPORT)
    for parameter, values in check.hook.filters.items():
        if values is not None and parameter in _FILTER_VALUES:
            items = values if isinstance(values, Collection) and not isinstance(values, str) else [values]
            _validate_values(name, parameter, items, _FILTER_VALUES[parameter])


def _validate_values(name: str, parameter: str, values: Collection[object], allowed: Collection[object]) -> None:
    if not values:
        raise ValueError(f"{name}: {parameter} is empty, so it would never run")
    for value in values:
        if value not in allowed:
            raise ValueError(
                f"{name}: {parameter}={value!r} never matches; {_suggest_values(parameter, value, allowed)}"
            )


def _suggest_values(parameter: str, value: object, allowed: Collection[object]) -> str:
    if parameter == "status":
        return "give an HTTP status as an integer"
    names = [item for item in allowed if isinstance(item, str)]
    hints = [f"did you mean {match!r}?" for match in difflib.get_close_matches(str(value).lower(), names, 1)]
    if parameter == "method":
        hints.append(f"For a method outside the spec, filter on {OTHER!r} and test the `method` attribute.")
    elif not hints:
        hints.append(
            "`mcp-audit rules` lists the IDs" if parameter == "unless" else f"use {', '.join(map(repr, names))}"
        )
    return " ".join(hints)
