"""Builds the smallest arguments that a tool's inputSchema allows, for `--call` without `--args`."""

import math
from dataclasses import dataclass
from typing import Any

from mcp_audit.wire.jsonrpc import JsonObject, get_object_at

_MAX_DEPTH = 16
_MAX_NODES = 1000
_MAX_STRING_CHARS = 1000
# Hosts are under .invalid, so that a tool reaches nobody.
_STRINGS_BY_FORMAT = {
    "date": "2025-01-01",
    "date-time": "2025-01-01T00:00:00Z",
    "duration": "PT1S",
    "email": "probe@mcp-audit.invalid",
    "hostname": "mcp-audit.invalid",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "time": "00:00:00Z",
    "uri": "https://mcp-audit.invalid/",
    "url": "https://mcp-audit.invalid/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


class UnsupportedSchemaError(Exception):
    """No value can be derived. The message names the parameter and the cause."""


def build_arguments(schema: JsonObject, text: str) -> JsonObject:
    """Return a value for each required property of `schema`. An unconstrained string is `text`."""
    return get_object_at(_ValueBuilder(schema, text).build_value(dict(schema) | {"type": "object"}, "", 0))


@dataclass(slots=True)
class _ValueBuilder:
    root: JsonObject
    text: str
    node_count: int = 0

    def build_value(self, node: Any, path: str, depth: int) -> Any:
        schema = self._flatten_schema(get_object_at(node), path, depth)
        if "const" in schema:
            return schema["const"]
        if path and schema.get("default") is not None:
            return schema["default"]
        for keyword in ("examples", "enum"):
            if path and (values := _get_list(schema, keyword)):
                return values[0]
        types = _get_list(schema, "type") or [schema.get("type", "object" if "properties" in schema else "string")]
        match next((name for name in types if name != "null"), "null"):
            case "object":
                properties = get_object_at(schema, "properties")
                return {
                    name: self.build_value(properties.get(name), f"{path}.{name}".lstrip("."), depth + 1)
                    for name in _get_list(schema, "required")
                    if type(name) is str
                }
            case "array":
                prefix = _get_list(schema, "prefixItems") or _get_list(schema, "items")
                return [
                    self.build_value(
                        prefix[index] if index < len(prefix) else schema.get("items"), f"{path}[]", depth + 1
                    )
                    for index in range(int(_get_number(schema, "minItems", len(prefix))))
                ]
            case "integer" | "number" as type_name:
                return _build_number(schema, is_integer=type_name == "integer")
            case "boolean":
                return False
            case "null":
                return None
        return self._build_string(schema, path)

    def _flatten_schema(self, schema: JsonObject, path: str, depth: int) -> JsonObject:
        """Merge into `schema` its `$ref`, its `allOf`, and its first alternative that is not null."""
        self.node_count += 1
        if depth > _MAX_DEPTH or self.node_count > _MAX_NODES:
            raise UnsupportedSchemaError(f"{path[:80]!a} is recursive or too large")
        parts = [*_get_list(schema, "allOf")]
        for keyword in ("anyOf", "oneOf"):
            parts += [part for part in _get_list(schema, keyword) if get_object_at(part).get("type") != "null"][:1]
        if type(reference := schema.get("$ref")) is str:
            keys = [key.replace("~1", "/").replace("~0", "~") for key in reference.split("/")]
            if keys[0] != "#":
                raise UnsupportedSchemaError(f"{path[:80]!a} has a $ref that is not a local JSON pointer")
            parts.append(get_object_at(self.root, *keys[1:]))
        merged: dict[str, Any] = {}
        for part in (*(self._flatten_schema(get_object_at(part), path, depth + 1) for part in parts), schema):
            properties = {**get_object_at(merged, "properties"), **get_object_at(part, "properties")}
            required = _get_list(merged, "required") + _get_list(part, "required")
            merged |= {**part, "required": required} | ({"properties": properties} if properties else {})
        return merged

    def _build_string(self, schema: JsonObject, path: str) -> str:
        if (text := _STRINGS_BY_FORMAT.get(str(schema.get("format")))) is not None:
            return text
        if "pattern" in schema:
            raise UnsupportedSchemaError(f"{path[:80]!a} has a pattern, and no default or example")
        if (min_length := int(_get_number(schema, "minLength", 0))) > _MAX_STRING_CHARS:
            raise UnsupportedSchemaError(f"{path[:80]!a} has a minLength above {_MAX_STRING_CHARS}")
        padded = self.text.rjust(min_length, "x")
        return padded[max(0, len(padded) - int(_get_number(schema, "maxLength", len(padded)))) :]


def _build_number(schema: JsonObject, is_integer: bool) -> float:
    """Return the allowed value that is nearest to 1, and an integer if possible."""
    minimum, maximum = _get_number(schema, "minimum", -math.inf), _get_number(schema, "maximum", math.inf)
    above = _get_number(schema, "exclusiveMinimum", -math.inf)
    below = _get_number(schema, "exclusiveMaximum", math.inf)
    lower, upper = max(minimum, above), min(maximum, below)
    step = max(_get_number(schema, "multipleOf", 1), 1e-9)
    nearest = math.floor(min(max(1, lower), upper) / step)
    for value in (nearest * step, (nearest + 1) * step, (nearest - 1) * step):
        if (value or upper < step) and minimum <= value <= maximum and above < value < below:
            return value
    middle = (lower + upper) / 2
    return 0 if not math.isfinite(middle) else round(middle) if is_integer else middle


def _get_list(schema: JsonObject, keyword: str) -> list[Any]:
    return value if type(value := schema.get(keyword)) is list else []


def _get_number(schema: JsonObject, keyword: str, default: float) -> float:
    value: Any = schema.get(keyword)
    return value if type(value) in (int, float) and abs(value) < 1e18 else default
