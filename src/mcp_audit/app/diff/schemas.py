"""Compares two JSON schemas, and gives each difference its direction."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

from mcp_audit.rules.quoting import show
from mcp_audit.wire.jsonrpc import JsonObject

# "narrowed": a value that was valid no longer is. "widened": the reverse. "retyped": both.
type Effect = Literal["narrowed", "widened", "retyped", "added", "removed", "required", "optional", "described"]

MAX_DEPTH = 50
MAX_DIFFERENCES = 100  # of one schema
MAX_ALTERNATIVES = 200  # of one union
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# Adding one of these narrows a schema. A change to one is not analysed.
_ASSERTIONS = (
    *("pattern", "format", "multipleOf", "uniqueItems", "not", "if", "then", "else", "contains", "prefixItems"),
    *("patternProperties", "propertyNames", "dependentRequired", "dependentSchemas", "dependencies"),
    *("unevaluatedProperties", "unevaluatedItems", "$ref", "x-mcp-header"),
)
_ANNOTATIONS = ("description", "title", "default", "deprecated")
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ANY: JsonObject = {}


class Difference(NamedTuple):
    path: tuple[str, ...]
    effect: Effect
    text: str  # completes a sentence that starts with the path


def get_json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "object")


def compare_schemas(old: Any, new: Any) -> list[Difference]:
    return [] if old == new else _SchemaComparison(old, new).compare_nodes(old, new, 0)


class _SchemaComparison:
    def __init__(self, old_root: Any, new_root: Any) -> None:
        self._old_root, self._new_root = old_root, new_root
        # Keyed by the identities of a pair of nodes, which it keeps alive. It also ends recursion through $ref.
        self._results: dict[tuple[int, int], tuple[Any, Any, list[Difference]]] = {}

    def compare_nodes(self, old: Any, new: Any, depth: int) -> list[Difference]:
        if (result := self._results.get(key := (id(old), id(new)))) is not None:
            return result[2]
        self._results[key] = old, new, []
        if depth > MAX_DEPTH:
            differences = [Difference((), "retyped", "changed, too deep to analyse")] * (old != new)
        else:
            alternatives = _list_alternatives(old, self._old_root), _list_alternatives(new, self._new_root)
            differences = list(dict.fromkeys(self._compare_unions(*alternatives, depth)))
        # Descriptions go first when there are too many.
        differences.sort(key=lambda difference: difference.effect == "described")
        self._results[key] = old, new, differences[:MAX_DIFFERENCES]
        return differences[:MAX_DIFFERENCES]

    def _compare_unions(
        self, old_members: list[JsonObject], new_members: list[JsonObject], depth: int
    ) -> Iterator[Difference]:
        if max(len(old_members), len(new_members)) > MAX_ALTERNATIVES:
            yield from [Difference((), "retyped", "changed, in a union too large to analyse")] * (
                old_members != new_members
            )
            return
        unmatched_new, unmatched_old = dict(enumerate(new_members)), []
        for old in old_members:
            candidates = [
                (self._compare_alternatives(old, new, depth), index)
                for index, new in enumerate(new_members)
                if old.get("type") == new.get("type")
                and _may_be_same_variant(old, new, len(old_members) + len(new_members) > 2)
            ]
            if candidates:
                differences, index = min(candidates, key=lambda candidate: len(candidate[0]))
                unmatched_new.pop(index, None)
                yield from differences
            else:
                unmatched_old.append(old)
        lost = [old for old in unmatched_old if not any(_includes_type(new, old) for new in new_members)]
        gained = [new for new in unmatched_new.values() if not any(_includes_type(old, new) for old in old_members)]
        if lost or gained:
            effect: Effect = "retyped" if lost and gained else "narrowed" if lost else "widened"
            yield Difference(
                (), effect, f"changed from {_describe_types(old_members)} to {_describe_types(new_members)}"
            )
        for old in unmatched_old:  # as from integer to number, where the other keywords still matter
            for new in unmatched_new.values():
                if _includes_type(new, old) or _includes_type(old, new):
                    yield from self._compare_alternatives(old, new, depth)

    def _compare_alternatives(self, old: JsonObject, new: JsonObject, depth: int) -> list[Difference]:
        differences = [*_compare_keywords(old, new), *_compare_enums(old, new)]
        if old.get("type", "object") == "object":
            differences += self._compare_properties(old, new, depth)
        for keyword, segment in (("items", "[]"), ("additionalProperties", "*")):
            old_child, new_child = old.get(keyword, _ANY), new.get(keyword, _ANY)
            if type(old_child) is list or type(new_child) is list:  # a tuple before draft 2020-12
                differences += [Difference((), "retyped", f"changed its {keyword}")] * (old_child != new_child)
            elif keyword in old or keyword in new:
                differences += _prefix_paths(segment, self.compare_nodes(old_child, new_child, depth + 1))
        return differences

    def _compare_properties(self, old: JsonObject, new: JsonObject, depth: int) -> Iterator[Difference]:
        old_properties, new_properties = _get_properties(old), _get_properties(new)
        old_required, new_required = _get_required(old), _get_required(new)
        for name in old_properties | new_properties | old_required | new_required:
            was_present, is_present = (
                name in old_properties or name in old_required,
                name in new_properties or name in new_required,
            )
            if not is_present:
                yield Difference((name,), "removed", "was removed")
            elif name in new_required and name not in old_required:
                yield Difference((name,), "required", "is now required" if was_present else "is new, and required")
            elif not was_present:
                yield Difference((name,), "added", "is new, and optional")
            elif name in old_required and name not in new_required:
                yield Difference((name,), "optional", "is no longer required")
            if was_present and is_present:
                children = old_properties.get(name, _ANY), new_properties.get(name, _ANY)
                yield from _prefix_paths(name, self.compare_nodes(*children, depth + 1))


def _prefix_paths(segment: str, differences: list[Difference]) -> list[Difference]:
    return [difference._replace(path=(segment, *difference.path)) for difference in differences]


def _get_properties(schema: JsonObject) -> JsonObject:
    return properties if type(properties := schema.get("properties")) is dict else _ANY


def _get_required(schema: JsonObject) -> JsonObject:
    required = schema.get("required")
    return dict.fromkeys(name for name in required if type(name) is str) if type(required) is list else _ANY


def _list_alternatives(schema: Any, root: Any) -> list[JsonObject]:
    """Return schemas with at most one type each, whose union is `schema`. Equal ones with an `enum` are merged."""
    merged: dict[str, JsonObject] = {}
    alternatives = []
    for alternative in _expand_schema(schema, root, frozenset()):
        if "enum" not in alternative or (first := merged.setdefault(alternative["type"], alternative)) is alternative:
            alternatives.append(alternative)
        else:
            first["enum"] += alternative["enum"]
    return alternatives


def _expand_schema(schema: Any, root: Any, open_references: frozenset[str]) -> list[JsonObject]:
    if type(schema) is not dict:
        return [] if schema is False else [{}]
    own = {keyword: value for keyword, value in schema.items() if keyword not in ("allOf", "anyOf", "oneOf")}
    factors = [[part] for part in schema["allOf"]] if type(schema.get("allOf")) is list else []
    factors += [schema[keyword] for keyword in ("anyOf", "oneOf") if type(schema.get(keyword)) is list]
    reference = schema.get("$ref")
    if (
        type(reference) is str
        and reference not in open_references
        and (target := _resolve_reference(reference, root)) is not None
    ):
        factors.append([target])
        open_references |= {own.pop("$ref")}
    results = _split_by_type(own)
    for factor in factors if len(open_references) <= MAX_DEPTH else ():
        parts: list[JsonObject] = []
        for member in factor:
            if len(parts) <= MAX_ALTERNATIVES:
                parts += _expand_schema(member, root, open_references)
        combined = (_intersect_schemas(part, result) for result in results for part in parts)
        results = [result for result in combined if result is not None]
        if len(results) > MAX_ALTERNATIVES:
            return [schema] * (MAX_ALTERNATIVES + 1)
    return results


def _resolve_reference(reference: str, root: Any) -> Any:
    """Return None unless `reference` is a JSON pointer into `root`."""
    first, *segments = unquote(reference).split("/")
    node = root if first == "#" else None
    for segment in segments:
        if type(node) is list:
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(segment.replace("~1", "/").replace("~0", "~")) if type(node) is dict else None
    return node


def _split_by_type(schema: JsonObject) -> list[JsonObject]:
    values = [schema.pop("const")] if "const" in schema else schema.pop("enum", None)
    types = schema.pop("type", None)
    types = [name for name in (types if type(types) is list else [types]) if type(name) is str]
    if type(values) is list:
        typed_values = [(get_json_type(value), value) for value in values]
        names = dict.fromkeys(name for name, _ in typed_values)
        return [schema | {"type": name, "enum": [v for kind, v in typed_values if kind == name]} for name in names]
    return [schema | {"type": name} for name in types] or [schema]


def _intersect_schemas(first: JsonObject, second: JsonObject) -> JsonObject | None:
    """Return None if no value satisfies both. Of other keywords that both have, that of `second` counts."""
    if _includes_type(second, first):
        first, second = first, {keyword: value for keyword, value in second.items() if keyword != "type"}
    elif first.get("type") != second.get("type") and not _includes_type(first, second):
        return None
    result = first | second
    if "enum" in result:
        result["enum"] = list(result["enum"])  # `_list_alternatives` extends it
    if "properties" in first and "properties" in second:
        result["properties"] = _get_properties(first) | _get_properties(second)
    if "required" in first and "required" in second:
        result["required"] = list(_get_required(first) | _get_required(second))
    return result


def _includes_type(wider: JsonObject, narrower: JsonObject) -> bool:
    """Return whether the type of `wider` is a proper superset of that of `narrower`."""
    types = wider.get("type"), narrower.get("type")
    return types == ("number", "integer") or (types[0] is None and types[1] is not None)


def _may_be_same_variant(old: JsonObject, new: JsonObject, is_union: bool) -> bool:
    """In a union, objects whose constant property has different values are different variants."""
    new_properties = _get_properties(new)
    for name, old_property in _get_properties(old).items() if is_union else ():
        constants = _get_constant(old_property), _get_constant(new_properties.get(name))
        if None not in constants and constants[0] != constants[1]:
            return False
    return True


def _get_constant(schema: Any) -> Any:
    if type(schema) is not dict:
        return None
    return schema["enum"][0] if type(schema.get("enum")) is list and len(schema["enum"]) == 1 else schema.get("const")


def _describe_types(alternatives: list[JsonObject]) -> str:
    names = [str(alternative.get("type", "any type")) for alternative in alternatives]
    counted = (name if names.count(name) == 1 else f"{names.count(name)} kinds of {name}" for name in names)
    return " or ".join(dict.fromkeys(counted)) or "forbidden"


def _compare_enums(old: JsonObject, new: JsonObject) -> Iterator[Difference]:
    if "enum" in old and "enum" in new:
        old_values, new_values = ({repr(value): value for value in schema["enum"]} for schema in (old, new))
        if lost := [value for key, value in old_values.items() if key not in new_values]:
            yield Difference((), "narrowed", f"no longer allows {show(lost)}")
        if gained := [value for key, value in new_values.items() if key not in old_values]:
            yield Difference((), "widened", f"now also allows {show(gained)}")
    elif "enum" in new and new["type"] != "null":
        yield Difference((), "narrowed", f"now allows only {show(new['enum'])}")
    elif "enum" in old and old["type"] != "null":
        yield Difference((), "widened", f"is no longer limited to {show(old['enum'])}")


def _compare_keywords(old: JsonObject, new: JsonObject) -> Iterator[Difference]:
    for keyword in (*_LOWER_BOUNDS, *_UPPER_BOUNDS, *_ASSERTIONS, *_ANNOTATIONS):
        before, after = _get_keyword(old, keyword), _get_keyword(new, keyword)
        if before == after:
            continue
        effect: Effect = "narrowed" if before is None else "widened" if after is None else "retyped"
        if keyword in _ANNOTATIONS:
            effect = "described"
        elif keyword not in _ASSERTIONS and type(before) in (int, float) and type(after) in (int, float):
            effect = "narrowed" if (after > before) == (keyword in _LOWER_BOUNDS) else "widened"
        yield Difference((), effect, describe_change(keyword, before, after))


def _get_keyword(schema: JsonObject, keyword: str) -> Any:
    """Return None for a value that constrains nothing."""
    value = schema.get(keyword)
    return None if not value and keyword in ("minLength", "minItems", "minProperties", "uniqueItems") else value


def describe_change(name: str, before: Any, after: Any) -> str:
    """Long texts are quoted from shortly before their first difference."""
    if before is None or after is None:
        return f"now has {name} {show(after)}" if before is None else f"no longer has {name} {show(before)}"
    if type(before) is str and type(after) is str:
        common_length = next(
            (i for i, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]),
            min(len(before), len(after)),
        )
        if (start := before.rfind(" ", 0, max(0, common_length - 20))) > 0:  # a whole word keeps a secret maskable
            before, after = f"…{before[start:]}", f"…{after[start:]}"
    return f"changed {name} from {show(before)} to {show(after)}"
