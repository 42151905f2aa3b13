"""JSON-RPC 2.0 envelopes. Parsing is lenient: the rules decide whether an envelope is valid."""

import gc
import json
from collections.abc import Hashable
from typing import Any, Final, Literal, NoReturn

import msgspec

type Kind = Literal["request", "notification", "result", "error", "invalid"]
REQUEST: Final = "request"
NOTIFICATION: Final = "notification"
RESULT: Final = "result"
ERROR: Final = "error"
INVALID: Final = "invalid"
RESPONSE_KINDS: Final = (RESULT, ERROR)

type JsonObject = dict[str, Any]
EMPTY_OBJECT: Final[JsonObject] = {}  # replaces an absent or mistyped object; never mutated

_MAX_DEPTH = 1024
_MAX_BRACKET_COUNT_BYTES = 2 << 10  # above this size, walking the parsed value is faster than counting brackets
_SCAN_BLOCK_BYTES = 64 << 10
_decode_json = msgspec.json.Decoder().decode


class NotJsonError(ValueError):
    """The bytes are not one UTF-8 JSON value."""


class TooDeepError(ValueError):
    """The value is nested too deeply to parse. It may still be valid JSON."""


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")


def parse_json(raw: bytes) -> Any:
    """Parse one JSON value. Integers are exact up to Python's limit of 4,300 digits; other numbers are floats."""
    try:
        try:
            return _decode_json(raw)
        except ValueError:
            # msgspec also rejects valid JSON: 1e999, or an escaped lone surrogate (half an emoji from JavaScript).
            return json.loads(raw.decode(), parse_constant=_reject_constant, parse_int=_parse_integer)
    except RecursionError as error:
        raise TooDeepError from error
    except ValueError as error:
        raise NotJsonError(str(error)) from error


def parse_with_depth_limit(raw: bytes) -> Any:
    """Like `loads`, for a caller that has no depth limit of its own and may recurse into the value."""
    value = parse_json(raw)
    if may_be_deeper_than(raw, _MAX_DEPTH) and is_deeper_than(value, _MAX_DEPTH):
        raise TooDeepError(f"it is nested more than {_MAX_DEPTH} levels deep")
    return value


def _parse_integer(digits: str) -> int | float:
    try:
        return int(digits)
    except ValueError:  # more digits than sys.get_int_max_str_digits(), which bounds the quadratic conversion
        return float(digits)


def may_be_deeper_than(raw: bytes, depth: int) -> bool:
    """Return False if `raw` is too short or has too few brackets to nest more than `depth` levels."""
    size_bytes = len(raw)
    return size_bytes > 2 * depth and (
        size_bytes > _MAX_BRACKET_COUNT_BYTES or raw.count(b"{") + raw.count(b"[") > depth
    )


def is_deeper_than(value: Any, depth: int) -> bool:
    """Return whether the arrays and objects in `value` nest more than `depth` levels."""
    level = [value]
    for _ in range(depth):
        if not (level := gc.get_referents(*level)):  # the children of all arrays and objects, collected in C
            return False
    return any(type(item) is dict or type(item) is list for item in level)


def estimate_value_count(raw: bytes) -> int:
    """Return the number of commas and opening brackets in `raw`, an upper bound on its nested JSON values."""
    count = 0
    for start in range(0, len(raw), _SCAN_BLOCK_BYTES):
        block = raw[start : start + _SCAN_BLOCK_BYTES]
        if b"," in block or b"{" in block or b"[" in block:  # much faster than counting, and false inside base64
            count += len(block) - len(block.translate(None, b",{["))
    return count


def make_id_key(value: Any) -> Hashable:
    """Return a dictionary key of bounded size for an ID or a token. 1, 1.0, "1" and true get distinct keys."""
    kind = type(value)
    if kind is int or (kind is str and len(value) <= 128):
        return value  # type: ignore[no-any-return]
    return kind.__name__, hash(repr(value))


def get_object_at(value: Any, *path: str) -> JsonObject:
    """Return the object at `path` inside `value`, or EMPTY_OBJECT if there is none."""
    for name in path:
        value = value.get(name) if type(value) is dict else None
    return value if type(value) is dict else EMPTY_OBJECT


class Envelope:
    """One message. `params`, `result`, `error` and `meta` are always objects: empty if absent or of another type."""

    __slots__ = ("body", "error", "id", "kind", "meta", "method", "params", "result", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.body: JsonObject = value if type(value) is dict else EMPTY_OBJECT
        body = self.body
        self.id: Any = body.get("id")
        self.params = self.result = self.error = payload = EMPTY_OBJECT
        self.method = ""
        self.kind: Kind = INVALID
        if type(method := body.get("method")) is str:
            self.method = method
            self.kind = REQUEST if "id" in body else NOTIFICATION
            if type(params := body.get("params")) is dict:
                self.params = payload = params
        elif type(error := body.get("error")) is dict:
            self.kind, self.error = ERROR, error
        elif "result" in body:
            self.kind = RESULT
            if type(result := body["result"]) is dict:
                self.result = payload = result
        elif "error" in body and "jsonrpc" in body:
            self.kind = ERROR
        meta = payload.get("_meta")
        self.meta: JsonObject = meta if type(meta) is dict else EMPTY_OBJECT
