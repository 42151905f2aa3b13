"""Finding a `$ref` that points into its own schema and has no target there."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mcp_audit.rules.schema.cost import APPLICATOR_KEYWORDS, iter_subschemas, walk_pointer
from mcp_audit.wire.jsonrpc import JsonObject

_DEFINITIONS = frozenset({"$defs", "definitions"})


def _walk_objects(root: JsonObject) -> Iterator[JsonObject]:
    """Yield every object in `root`: a pointer can make a subschema of any of them."""
    pending: list[Any] = [root]
    while pending:
        value = pending.pop()
        if type(value) is dict:
            yield value
            pending.extend(value.values())
        elif type(value) is list:
            pending.extend(value)


def find_dangling_reference(root: JsonObject) -> str | None:
    """Return a fragment-only `$ref` that validation can reach and that does not resolve, if there is one.

    A schema with a nested `$id` is skipped, because its references have more than one base URI.
    """
    anchors: dict[str, JsonObject] = {}
    for node in _walk_objects(root):
        for keyword in ("$anchor", "$dynamicAnchor", "$id", "id"):
            if type(name := node.get(keyword)) is not str:
                continue
            if keyword in ("$id", "id") and not name.startswith("#") and node is not root:
                return None
            anchors[name.rpartition("#")[2]] = node
    pending, visited = [root], set()
    while pending:
        schema = pending.pop()
        if id(schema) in visited:
            continue
        visited.add(id(schema))
        for keyword in schema:
            if keyword in APPLICATOR_KEYWORDS and keyword not in _DEFINITIONS:
                pending.extend(iter_subschemas(schema, keyword))
        reference = schema.get("$ref")
        if type(reference) is not str or not reference.startswith("#") or reference == "#":
            continue
        fragment = unquote(reference[1:])
        try:
            target = [*walk_pointer(root, reference)][-1] if fragment.startswith("/") else anchors[fragment]
        except LookupError, TypeError, ValueError:
            return reference
        if type(target) is dict:
            pending.append(target)
    return None
