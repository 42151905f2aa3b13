"""An upper bound on the validation cost of a schema from the traffic, computed before validation.

The audit has no clock, and a validator cannot be interrupted. A few lines of `$ref` and `anyOf` can take years.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mcp_audit.wire.jsonrpc import JsonObject

_MAX_ANALYSIS_STEPS = 50_000  # of this analysis, in total per schema
_MAX_KEY_PATTERNS = 20
MAX_KEY_PATTERN_BYTES = 64 << 10  # of a compiled pattern of `patternProperties`

# Keywords that contain subschemas: a mapping by name, a single schema or a list.
_MAPPING_KEYWORDS = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)
_SAME_INSTANCE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")
_MEMBER_KEYWORDS = ("patternProperties", "additionalProperties", "propertyNames", "unevaluatedProperties")
_ITEM_KEYWORDS = ("additionalItems", "contains", "unevaluatedItems")
APPLICATOR_KEYWORDS = _MAPPING_KEYWORDS | {
    *_SAME_INSTANCE_KEYWORDS,
    *_MEMBER_KEYWORDS,
    *_ITEM_KEYWORDS,
    "items",
    "prefixItems",
    "contentSchema",
}
_DYNAMIC_REFERENCE_KEYWORDS = ("$dynamicRef", "$recursiveRef")


class UnboundedError(Exception):
    """The validation cost has no usable upper bound. The message gives the reason."""


def iter_subschemas(schema: JsonObject, keyword: str) -> Iterator[JsonObject]:
    """Yield the subschemas of `schema` under `keyword`, except `true` and `false`."""
    value = schema.get(keyword)
    items = (
        value.values()
        if keyword in _MAPPING_KEYWORDS and type(value) is dict
        else value
        if type(value) is list
        else (value,)
    )
    return (item for item in items if type(item) is dict)


def walk_pointer(root: JsonObject, reference: str) -> Iterator[Any]:
    """Yield the value at each token of the pointer `reference`. Raises LookupError, TypeError or ValueError."""
    target: Any = root
    for token in unquote(reference).split("/")[1:]:
        target = target[int(token) if type(target) is list else token.replace("~1", "/").replace("~0", "~")]
        yield target


class CostEstimator:
    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._step_cache: dict[tuple[int, int], tuple[int, int, int]] = {}
        self._key_patterns: set[str] = set()
        self._analysis_step_count = 0
        self.keywords: set[str] = set()  # every keyword in the visited subschemas

    def estimate_steps_per_value(self, depth: int) -> int:
        """Return the maximum step count for each value in an instance that nests `depth` levels."""
        try:
            return self._estimate_total(self._root, depth)
        except RecursionError:
            raise UnboundedError("refers to itself without end, or nests too deeply") from None

    def _estimate_total(self, schema: JsonObject, depth: int) -> int:
        value_steps, member_steps, item_steps = self._estimate_parts(schema, depth)
        return value_steps + max(member_steps, item_steps)

    def _estimate_parts(self, schema: JsonObject, depth: int) -> tuple[int, int, int]:
        """Return the step counts for the value itself, for one of its members, and for one of its items."""
        self._analysis_step_count += 1
        if (cached := self._step_cache.get((id(schema), depth))) is not None:
            return cached
        self._analysis_step_count += len(schema) // 8
        if self._analysis_step_count > _MAX_ANALYSIS_STEPS:
            raise UnboundedError("is too complex to check in bounded time")
        self.keywords.update(schema)
        value_steps, member_steps, item_steps = self._estimate_local(schema), 0, 0
        if depth:
            member_steps = self._estimate_max(schema, "properties", depth) + self._estimate_sum(
                schema, _MEMBER_KEYWORDS, depth
            )
            item_steps = self._estimate_max(schema, "items", depth) + self._estimate_max(schema, "prefixItems", depth)
            item_steps += self._estimate_sum(schema, _ITEM_KEYWORDS, depth)
        for subschema in self._iter_applied_subschemas(schema):
            subschema_steps = self._estimate_parts(subschema, depth)
            value_steps, member_steps, item_steps = (
                value_steps + subschema_steps[0],
                member_steps + subschema_steps[1],
                item_steps + subschema_steps[2],
            )
        # These two keywords evaluate their sibling keywords again, to find what those have covered.
        multiplier = 1 + value_steps if "unevaluatedProperties" in schema or "unevaluatedItems" in schema else 1
        parts = self._step_cache[id(schema), depth] = (
            value_steps * multiplier,
            member_steps * multiplier,
            item_steps * multiplier,
        )
        if max(parts) > 1 << 40:
            raise UnboundedError("is too complex to check in bounded time")
        return parts

    def _estimate_max(self, schema: JsonObject, keyword: str, depth: int) -> int:
        return max(
            (self._estimate_total(subschema, depth - 1) for subschema in iter_subschemas(schema, keyword)), default=0
        )

    def _estimate_sum(self, schema: JsonObject, keywords: tuple[str, ...], depth: int) -> int:
        return sum(
            self._estimate_total(subschema, depth - 1)
            for key in keywords
            if key in schema
            for subschema in iter_subschemas(schema, key)
        )

    def _estimate_local(self, schema: JsonObject) -> int:
        if any(keyword in schema for keyword in _DYNAMIC_REFERENCE_KEYWORDS):
            raise UnboundedError("uses a dynamic reference")
        if schema is not self._root and (type(schema.get("$id")) is str or type(schema.get("id")) is str):
            self.keywords.add("(nested $id)")
        if {"$ref", "(nested $id)"} <= self.keywords:  # then a reference may not start at the root
            raise UnboundedError("has references and a nested $id")
        steps = 1 + 20 * ("multipleOf" in schema) + 4 * ("uniqueItems" in schema)
        steps += sum(len(value) for value in schema.values() if type(value) is list or type(value) is dict) // 4
        compared_values = [schema.get(keyword) for keyword in ("const", "enum", "dependentRequired", "dependencies")]
        size = sum(len(repr(value)) for value in compared_values if value is not None)
        self._analysis_step_count += size // 1000
        if type(patterns := schema.get("patternProperties")) is dict:
            self._key_patterns.update(patterns)
            if len(self._key_patterns) > _MAX_KEY_PATTERNS:
                raise UnboundedError("is too complex to check in bounded time")
            steps += sum(MAX_KEY_PATTERN_BYTES // 32 if "{" in pattern else 4 * len(pattern) for pattern in patterns)
        return steps + size // 64

    def _iter_applied_subschemas(self, schema: JsonObject) -> Iterator[JsonObject]:
        for keyword in _SAME_INSTANCE_KEYWORDS:
            if keyword in schema:
                yield from iter_subschemas(schema, keyword)
        if "$ref" in schema and type(target := self._resolve_reference(schema["$ref"])) is dict:
            yield target

    def _resolve_reference(self, reference: Any) -> Any:
        if type(reference) is not str or not (reference == "#" or reference.startswith("#/")):
            raise UnboundedError("has a $ref that is not a pointer into itself")
        target: Any = self._root
        try:
            for target in walk_pointer(self._root, reference):
                if type(target) is dict and type(target.get("$id", target.get("id"))) is str:
                    self.keywords.add("(nested $id)")
        except LookupError, TypeError, ValueError:
            raise UnboundedError("has a $ref that leads nowhere") from None
        return target
