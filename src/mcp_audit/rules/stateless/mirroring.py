"""Parses `x-mcp-header` annotations and the header values that mirror a request's body."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mcp_audit.rules import show
from mcp_audit.rules.features.catalog import Page
from mcp_audit.rules.schema.cost import APPLICATOR_KEYWORDS, iter_subschemas
from mcp_audit.wire.jsonrpc import JsonObject, get_object_at

_ANNOTATION = "x-mcp-header"
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_BASE64_WRAPPER = re.compile(r"=\?base64\?(.*)\?=", re.DOTALL)
_HEADER_SAFE_VALUE = re.compile(r"(?:[!-~](?:[\t -~]*[!-~])?)?")
_UNSUPPORTED_TYPES = ("number", "object", "array")

type _Path = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class MirroredParameters:
    """The annotations of one tool."""

    headers: dict[str, _Path]  # the argument path for each lower-case header name
    problem: str = ""


def get_annotations_by_tool(page: Page) -> dict[str, MirroredParameters]:
    """Return the annotations by tool name, for the tools of `page` that have any."""
    annotations = (
        (name, get_mirrored_parameters(get_object_at(definition, "inputSchema")))
        for name, definition in page.by_name.items()
    )
    return {name: mirrored for name, mirrored in annotations if mirrored.headers or mirrored.problem}


def get_mirrored_parameters(schema: JsonObject) -> MirroredParameters:
    headers: dict[str, _Path] = {}
    for node, path in _iter_annotated_schemas(schema, ()):
        name, types = node[_ANNOTATION], node.get("type")
        types = types if type(types) is list else [types]
        if type(name) is not str or not _TOKEN.fullmatch(name):
            problem = "is not an HTTP token"
        elif not path:
            problem = "is not on a property that is reached through `properties` alone"
        elif (header := f"mcp-param-{name.lower()}") in headers:
            problem = "is used twice"
        elif any(type_name in _UNSUPPORTED_TYPES for type_name in types):
            problem = f"is on a property of type {show(node['type'])}"
        else:
            headers[header] = path
            continue
        return MirroredParameters({}, f"{show(name)} {problem}")
    return MirroredParameters(headers)


def _iter_annotated_schemas(schema: JsonObject, path: _Path | None) -> Iterator[tuple[JsonObject, _Path | None]]:
    if _ANNOTATION in schema:
        yield schema, path
    for keyword in schema:
        if keyword == "properties":
            for name, subschema in get_object_at(schema, keyword).items():
                yield from _iter_annotated_schemas(get_object_at(subschema), None if path is None else (*path, name))
        elif keyword in APPLICATOR_KEYWORDS:
            for subschema in iter_subschemas(schema, keyword):
                yield from _iter_annotated_schemas(subschema, None)


def decode_header_value(header: str) -> str | None:
    """Return the decoded value of `header`, or None if its wrapper does not contain Base64-encoded UTF-8."""
    if (match := _BASE64_WRAPPER.fullmatch(header)) is None:
        return header
    try:
        return base64.b64decode(match[1], validate=True).decode()
    except ValueError:
        return None


def needs_wrapper(text: str) -> bool:
    return not _HEADER_SAFE_VALUE.fullmatch(text) or _BASE64_WRAPPER.fullmatch(text) is not None


def header_matches_value(header: str, value: Any) -> bool:
    """Return whether `header` encodes `value`, which is a string, a boolean or a number."""
    text = decode_header_value(header)
    if type(value) is str or text is None:
        return bool(text == value)
    if type(value) is bool:
        return text == str(value).lower()
    try:
        return float(text) == float(value)
    except OverflowError:
        return text == str(value)
    except ValueError:
        return False
