"""Compares a recorded response with a live one: by status, and then by shape or by value."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from mcp_audit.app.diff.schemas import describe_change, get_json_type
from mcp_audit.privacy.pseudonyms import is_masked
from mcp_audit.rules.quoting import show
from mcp_audit.wire.jsonrpc import RESULT, Envelope, JsonObject, parse_with_depth_limit

# These differ between revisions or between runs, and the status covers isError.
_IGNORED_RESULT_KEYS = frozenset({"_meta", "isError", "resultType", "ttlMs", "cacheScope", "requestState"})
_MAX_DEPTH = 100

type Path = tuple[str, ...]
type ResultChange = tuple[str, bool, str]  # the kind, whether it is breaking, and the text


@dataclass(frozen=True, slots=True)
class Comparison:
    is_by_value: bool = False
    ignored_paths: Sequence[str] = ()  # patterns for dotted paths; each also covers everything below it

    def compare_responses(self, recorded: Envelope, live: Envelope) -> Iterator[ResultChange]:
        before, after = describe_status(recorded), describe_status(live)
        if before != after:
            detail = live.error.get("message") or _get_first_text(live.result) * (live.result.get("isError") is True)
            text = f"gets {after}, and got {before}" + (f": {show(detail)}" if detail else "")
            yield "status-changed", is_successful(recorded), text
        elif is_successful(recorded):
            results = _prepare_result(recorded.result), _prepare_result(live.result)
            yield from self._compare_values(*results, ()) if self.is_by_value else self._compare_shapes(*results)

    def _is_ignored(self, path: Path) -> bool:
        return any(fnmatchcase(".".join(path), pattern) for pattern in self.ignored_paths)

    def _compare_values(self, old: Any, new: Any, path: Path) -> Iterator[ResultChange]:
        if self._is_ignored(path):
            return
        if type(old) is type(new) and isinstance(old, dict | list) and len(path) < _MAX_DEPTH:
            old_children, new_children = _get_children(old), _get_children(new)
            for key in old_children | new_children:
                if key in old_children and key in new_children:
                    yield from self._compare_values(old_children[key], new_children[key], (*path, key))
                elif not self._is_ignored((*path, key)):
                    verb = "lacks" if key in old_children else "now has"
                    yield "value-changed", True, f"{verb} {show('.'.join((*path, key)))}"
        elif not is_masked(old) and (old != new or (type(old) is bool) != (type(new) is bool)):
            yield (
                "value-changed",
                True,
                describe_change(show(".".join(path)), *(json.dumps(v) if v is None else v for v in (old, new))),
            )

    def _compare_shapes(self, recorded: JsonObject, live: JsonObject) -> Iterator[ResultChange]:
        old, new = self._get_shape(recorded), self._get_shape(live)
        for path in old | new:
            name = show(".".join(path))
            if path in old and path in new:
                if old[path] and not new[path] <= old[path]:
                    types = [" or ".join(sorted(shape[path])) for shape in (new, old)]
                    yield "result-retyped", True, f"has {name} as {types[0]}, and had it as {types[1]}"
            # An empty array or a null says nothing about its content.
            elif path[-1] != "*" and all("object" in shape.get(path[:-1], ()) for shape in (old, new)):
                yield (
                    ("result-field-removed", True, f"lacks {name}")
                    if path in old
                    else ("result-field-added", False, f"now has {name}")
                )

    def _get_shape(self, result: JsonObject) -> dict[Path, set[str]]:
        """Map each path, with * for any index, to the types there. A null has no type."""
        shape: dict[Path, set[str]] = defaultdict(set)
        pending: list[tuple[Path, Any]] = [((), result)]
        while pending:
            path, value = pending.pop()
            if self._is_ignored(path) or len(path) > _MAX_DEPTH:
                continue
            is_block_type = path == ("content", "*", "type")
            shape[path] |= {show(value) if is_block_type else get_json_type(value).replace("integer", "number")} - {
                "null"
            }
            if isinstance(value, dict):
                pending += [((*path, key), child) for key, child in value.items()]
            elif isinstance(value, list):
                pending += [((*path, "*"), child) for child in value]
        return dict(shape)


def is_successful(response: Envelope) -> bool:
    return response.kind == RESULT and response.result.get("isError") is not True


def describe_status(response: Envelope) -> str:
    if response.kind != RESULT:
        return f"the error {show(response.error.get('code'))}"
    if response.result.get("resultType") == "input_required":
        return "a request for input"
    return "a result" if is_successful(response) else "a tool error"


def _get_children(value: JsonObject | list[Any]) -> JsonObject:
    return value if isinstance(value, dict) else {str(index): child for index, child in enumerate(value)}


def _get_first_text(result: JsonObject) -> str:
    match result.get("content"):
        case [{"text": str(text)}, *_]:
            return text
    return ""


def _prepare_result(result: JsonObject) -> JsonObject:
    prepared = {key: value for key, value in result.items() if key not in _IGNORED_RESULT_KEYS}
    if type(prepared.get("content")) is list:
        prepared["content"] = list(map(_parse_text_block, prepared["content"]))
    return prepared


def _parse_text_block(block: Any) -> Any:
    """Many tools return JSON as text, and callers depend on its shape."""
    if type(block) is dict and type(text := block.get("text")) is str and text.lstrip()[:1] in ("{", "["):
        with suppress(ValueError):
            return block | {"text": parse_with_depth_limit(text.encode())}
    return block
