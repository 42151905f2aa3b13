"""Finds the recorded calls that match a request: by method and parameters, ignoring IDs and `_meta`."""

import difflib
import json
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import islice
from typing import Any

from mcp_audit.capture.transcript import RecordedCall
from mcp_audit.privacy.pseudonyms import is_masked
from mcp_audit.rules.quoting import truncate_text
from mcp_audit.wire.jsonrpc import Envelope, JsonObject, get_object_at

_MAX_NEAREST_CANDIDATES = 200
_MAX_QUOTED_CHARS = 400


class CallIndex:
    def __init__(self, calls: Iterable[RecordedCall]) -> None:
        self._calls: dict[str, list[RecordedCall]] = defaultdict(list)  # by canonical text
        self._texts: dict[Hashable, list[str]] = defaultdict(list)  # by method, and by method and name
        # By method and name: the paths of the masked values in a call, for each distinct set of paths.
        self._masked_paths: dict[Hashable, set[tuple[tuple[Any, ...], ...]]] = defaultdict(set)
        for call in calls:
            request = call.request
            parameters = _get_parameters(request)
            paths = tuple(_list_masked_paths(parameters, ())) if is_masked(parameters) else ()
            if paths:
                self._masked_paths[request.method].add(paths)
            if not self._calls[text := _format_call(request.method, parameters, paths)]:
                for key in (request.method, _get_name_key(request)):
                    self._texts[key].append(text)
            self._calls[text].append(call)

    def has_method(self, method: str) -> bool:
        return method in self._texts

    def find_calls(self, request: Envelope) -> list[RecordedCall]:
        """Return the matches in their recorded order. A masked value matches any value."""
        parameters = _get_parameters(request)
        for paths in ((), *self._masked_paths.get(request.method, ())):
            if calls := self._calls.get(_format_call(request.method, parameters, paths)):
                return calls
        return []

    def describe_nearest(self, request: Envelope) -> str:
        text = _format_call(request.method, _get_parameters(request), ())[:_MAX_QUOTED_CHARS]
        candidates = self._texts.get(_get_name_key(request)) or self._texts.get(request.method) or self._calls
        shortened = [truncate_text(other, _MAX_QUOTED_CHARS) for other in islice(candidates, _MAX_NEAREST_CANDIDATES)]
        return "".join(difflib.get_close_matches(text, shortened, 1, cutoff=0))


def _get_name_key(request: Envelope) -> Hashable:
    return request.method, str(request.params.get("name"))


def _get_parameters(request: Envelope) -> JsonObject:
    """The answers in `inputResponses` come from a user or a model, so only their keys count."""
    parameters = {key: value for key, value in request.params.items() if key != "_meta" and value not in (None, {})}
    if "inputResponses" in parameters:
        parameters["inputResponses"] = sorted(get_object_at(parameters, "inputResponses"))
    return parameters


def _list_masked_paths(value: Any, path: tuple[Any, ...]) -> Iterable[tuple[Any, ...]]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _list_masked_paths(child, (*path, key))
    elif is_masked(value):
        yield path


def _format_call(method: str, parameters: JsonObject, masked_paths: tuple[tuple[Any, ...], ...]) -> str:
    return f"{method} {json.dumps(_normalize_value(parameters, masked_paths), sort_keys=True, ensure_ascii=False)}"


def _normalize_value(value: Any, masked_paths: tuple[tuple[Any, ...], ...]) -> Any:
    """Write 1.0 as 1, and replace the value at each of `masked_paths`."""
    if () in masked_paths:
        return "(any value)"
    if not isinstance(value, dict | list):
        return int(value) if type(value) is float and value.is_integer() else value
    children = {
        key: _normalize_value(child, tuple(path[1:] for path in masked_paths if path[0] == key))
        for key, child in (value.items() if isinstance(value, dict) else enumerate(value))
    }
    return children if isinstance(value, dict) else list(children.values())
