"""Converts validator errors into one sentence with the path of the invalid value and the expected value."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mcp_audit.privacy.field_classifier import classify_name, is_secret_value
from mcp_audit.privacy.pseudonyms import is_masked
from mcp_audit.protocol.model import Exchange
from mcp_audit.rules.quoting import show
from mcp_audit.rules.schema.masked_values import Path, find_tagged_path, record_failures

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator


_PLAIN_NAME = re.compile(r"[A-Za-z_$][\w$-]{0,40}", re.ASCII)
_MASKED = "masked"  # a pseudo-keyword
_UNION_KEYWORDS = ("anyOf", "oneOf")
_DISCRIMINATOR_KEYWORDS = ("const", "enum")
# Masking keeps the type of a value and the names of its members, so these keywords give the same result in a recording.
_STRUCTURAL_KEYWORDS = {"type", "required", "additionalProperties", "falseSchema", "minItems", "maxItems"}
_ANNOTATION_KEYWORDS = {"format", "contentEncoding", "contentMediaType"}
_LIMIT_TEMPLATES = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "minProperties": "at least {} members",
    "maxProperties": "at most {} members",
    "multipleOf": "a multiple of {}",
}
_TYPE_NAMES = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "a number",
    float: "a number",
    bool: "a boolean",
}


@dataclass(frozen=True, slots=True)
class Mismatch:
    path: Path
    keyword: str
    expected: tuple[Any, ...]  # the types, values or names that are allowed; otherwise the value of the keyword
    actual: Any

    def format_path(self, root: str, include_indexes: bool = True) -> str:
        """Return the path below `root`, such as `result.content[0].text`."""
        steps = (
            (f"[{step}]" if include_indexes else "[]")
            if type(step) is int
            else (f".{step}" if _PLAIN_NAME.fullmatch(str(step)) else f"[{show(step)}]")
            for step in self.path
        )
        return (root + "".join(steps)).lstrip(".") or "the message"

    def describe(self, root: str) -> str:
        location, keyword, expected = self.format_path(root), self.keyword, self.expected
        if keyword == _MASKED:
            return f"{location} is masked, and did not match the schema before masking"
        if keyword == "required":
            return f"{location} lacks {_join_alternatives(map(show, expected))}"
        if keyword in ("additionalProperties", "unevaluatedProperties"):
            return f"{location} has the member {show(expected[0])}, which is not allowed"
        if keyword == "type":
            expected_text = _join_alternatives(expected)
        elif keyword in _DISCRIMINATOR_KEYWORDS:
            expected_text = _join_alternatives(map(show, expected))
        elif keyword in _LIMIT_TEMPLATES:
            expected_text = _LIMIT_TEMPLATES[keyword].format(expected[0])
        elif keyword == "pattern":
            expected_text = f"a match for {show(expected[0])}"
        else:
            expected_text = "no value" if keyword == "falseSchema" else f"a value that passes {show(keyword)}"
        is_quotable = type(self.actual) not in (dict, list) and not _is_secret_field(self.path, self.actual)
        actual_text = show(self.actual) if is_quotable else _TYPE_NAMES.get(type(self.actual), "null")
        return f"{location} is {actual_text}; expected {expected_text}"


def find_first_mismatch(
    validator: Validator, value: Any, exchange: Exchange, should_collect_all: bool = False, schema_id: str = ""
) -> Mismatch | None:
    """Return the first mismatch in `value`, or None if it is valid or a pseudonym may have caused each error.

    `should_collect_all` searches beyond such errors, at the cost of collecting all errors.
    `schema_id` distinguishes a schema from the traffic from others; see masked_values.py.
    """
    try:
        for error in list(validator.iter_errors(value)) if should_collect_all else _get_first_error(validator, value):
            dependencies: list[tuple[Path, Any]] = []
            if mismatch := _convert_error(error, value, dependencies):
                for path, actual in dependencies:
                    record_failures(actual, path, schema_id, exchange)
                return mismatch
    except ValueError:  # a lone surrogate is valid JSON, but the validator cannot process it
        return None
    return find_masked_mismatch(value, schema_id)


def find_masked_mismatch(value: Any, schema_id: str) -> Mismatch | None:
    """Return the mismatch that a recording stored as a tag on a pseudonym in `value`, or None."""
    path = find_tagged_path(value, schema_id)
    return None if path is None else Mismatch(path, _MASKED, (), None)


def _get_first_error(validator: Validator, value: Any) -> list[ValidationError]:
    from jsonschema_rs import ValidationError

    try:
        validator.validate(value)
    except ValidationError as error:
        return [error]
    return []


def _is_secret_field(path: Path, value: Any) -> bool:
    return any(type(step) is str and is_secret_value(step, classify_name(step[-80:]), str(value)) for step in path)


def _convert_error(error: ValidationError, root: Any, dependencies: list[tuple[Path, Any]]) -> Mismatch | None:
    """Convert `error`, and append to `dependencies` the path and value of everything whose masking could change it."""
    keyword, details = error.kind.name, error.kind.as_dict()
    if keyword in _UNION_KEYWORDS and type(error.kind).__name__.endswith(("AnyOf", "NotValid")):
        return _select_branch_mismatch(
            [
                [_convert_error(branch_error, root, dependencies) for branch_error in branch[:20]]
                for branch in details["context"]
            ],
            error,
        )
    path, actual = _resolve_path(root, error.instance_path)
    if keyword in _ANNOTATION_KEYWORDS or (
        type(actual) is float and math.isinf(actual)
    ):  # the validator reads 1e999 as null
        return None
    detail: Any = details.get("message", next(iter(details.values()), None))
    is_conditional = "then" in error.schema_path or "else" in error.schema_path
    if is_conditional or keyword not in _STRUCTURAL_KEYWORDS:
        dependency = ((), root) if is_conditional else (path, actual)
        if is_masked(dependency[1]) or (keyword == "pattern" and is_masked(detail)):
            return None
        dependencies.append(dependency)
    has_alternatives = keyword != "const" and type(detail) is list
    return Mismatch(path, keyword, tuple(detail[:50]) if has_alternatives else (detail,), actual)


def _resolve_path(value: Any, steps: Path) -> tuple[Path, Any]:
    step: Any
    path: list[str | int] = []
    for step in steps:
        if type(value) is dict:  # the validator reports the key "007" as the number 7
            step = step if step in value else next(key for key in value if key.lstrip("+0") == str(step).lstrip("0"))
        path.append(step)
        value = value[step]
    return path, value


def _select_branch_mismatch(converted_branches: list[list[Mismatch | None]], error: ValidationError) -> Mismatch | None:
    """Return the mismatch in the union branch that the sender intended, or the merged expectations of all branches."""
    branches = [[mismatch for mismatch in branch if mismatch] for branch in converted_branches]
    if not branches or not all(branches):
        return None
    depth = len(error.instance_path)
    # A branch was not intended if the value is of another type, or has another tag such as `"type": "image"`.
    exclusions = [
        next((mismatch for mismatch in branch if _excludes_branch(mismatch, depth)), None) for branch in branches
    ]
    intended_branches = [branch for branch, exclusion in zip(branches, exclusions, strict=True) if exclusion is None]
    if intended_branches:
        common = (
            mismatch for mismatch in intended_branches[0] if all(mismatch in branch for branch in intended_branches)
        )
        min_mismatch_count = min(map(len, intended_branches))
        candidates = [
            next(common, None) or branch[0] for branch in intended_branches if len(branch) == min_mismatch_count
        ]
    else:
        candidates = [exclusion for exclusion in exclusions if exclusion]
    best = max(candidates, key=lambda mismatch: len(mismatch.path))
    expected: list[Any] = []
    for candidate in candidates:
        if (candidate.path, candidate.keyword) == (best.path, best.keyword):
            expected += [item for item in candidate.expected if item not in expected[:50]]
    return Mismatch(best.path, best.keyword, tuple(expected), best.actual)


def _excludes_branch(mismatch: Mismatch, depth: int) -> bool:
    if len(mismatch.path) == depth:
        return mismatch.keyword == "type"
    return len(mismatch.path) == depth + 1 and mismatch.keyword == "const"


def _join_alternatives(items: Iterable[str]) -> str:
    *rest, last = list(items) or ["nothing"]
    return f"{', '.join(rest[:8])}{', …' if len(rest) > 8 else ''} or {last}" if rest else last
