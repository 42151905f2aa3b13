"""The lines of a recording: a header, then one JSON object for each observation."""

import base64
import json
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any, Final, get_args

import msgspec
import orjson
from msgspec import NODEFAULT, UNSET, Meta, UnsetType
from msgspec.structs import astuple, fields
from pydantic import ConfigDict, ValidationError, create_model

from mcp_audit.observations import types
from mcp_audit.observations.types import Observation, Request, ResponseChunk, StdioChunk

HEADER_KEY: Final = "mcp_audit_recording"  # the first key of the header. Its value is the format version
FORMAT_VERSION: Final = 1
MAX_TIMESTAMP: Final = 1e11  # in the year 5138

# The stored format. Python names may change; these strings may not.
_TYPE_NAMES: Final[dict[type, str]] = {
    types.Request: "request",
    types.ResponseHead: "head",
    types.ResponseChunk: "data",
    types.ResponseEnd: "end",
    types.Gap: "gap",
    types.Unaudited: "unaudited",
    types.StdioChunk: "pipe",
    types.ProcessEvent: "process",
    types.FaultArmed: "armed",
    types.FaultFired: "fired",
    types.CommandExit: "exit",
    types.TokenClaims: "claims",
    types.Tick: "tick",
    types.Stop: "stop",
}
_KEYS_BY_FIELD: Final = {
    "t": "t",
    "address": "address",
    "audience": "audience",
    "body": "body",
    "connection": "connection",
    "count": "count",
    "data": "data",
    "detail": "detail",
    "effect": "effect",
    "ended_by": "by",
    "exchange_id": "exchange",
    "expires_at": "expires",
    "fault_id": "fault",
    "headers": "headers",
    "http_method": "verb",
    "intent": "intent",
    "is_clean": "clean",
    "is_cleared": "cleared",
    "is_decoded": "decoded",
    "is_global": "global",
    "is_timed": "timed",
    "issuer": "issuer",
    "kind": "what",
    "max_firings": "times",
    "reason": "reason",
    "request_id": "call",
    "scope": "scope",
    "sender": "sender",
    "session_id_flags": "facts",
    "spec": "spec",
    "status": "status",
    "token": "token",
    "url": "url",
    "view": "view",
}

_CLASSES = {name: cls for cls, name in _TYPE_NAMES.items()}
_BYTES_FIELDS: Final[dict[type, str]] = {Request: "body", ResponseChunk: "data", StdioChunk: "data"}
_MIN_ORJSON_BYTES = 512  # orjson escapes a long string several times faster than msgspec
_Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_Timestamp = Annotated[float, Meta(ge=0, lt=MAX_TIMESTAMP)]


def _get_stored_type(annotation: Any) -> Any:
    members = get_args(annotation) if isinstance(annotation, type(int | None)) else (annotation,)
    return reduce(
        operator.or_, ({bytes: str, int: _Int64, float: _Timestamp}.get(member, member) for member in members)
    )


def _define_row_class(cls: type) -> Any:
    """Return the Struct of a stored line: the fields of `cls` with bytes as text, then `size` and `base64`."""
    definitions: list[Any] = [
        (field.name, _get_stored_type(field.type), "" if field.default == b"" else field.default)
        for field in fields(cls)
    ]
    if cls in _BYTES_FIELDS:
        definitions += [("size", int | UnsetType, UNSET), ("base64", bool | UnsetType, UNSET)]
    return msgspec.defstruct(
        cls.__name__, definitions, tag=_TYPE_NAMES[cls], rename=_KEYS_BY_FIELD, forbid_unknown_fields=True, gc=False
    )


# By observation class: its row class and the name of its bytes field. By row class: the reverse.
_ROW_LAYOUTS = {cls: (_define_row_class(cls), _BYTES_FIELDS.get(cls)) for cls in _TYPE_NAMES}
_OBSERVATION_LAYOUTS: dict[type, tuple[Callable[..., Observation], str | None]] = {
    row_class: (cls, bytes_field) for cls, (row_class, bytes_field) in _ROW_LAYOUTS.items()
}
_ROW_TYPE: Any = reduce(operator.or_, _OBSERVATION_LAYOUTS)
_decode_row = msgspec.json.Decoder(_ROW_TYPE).decode
_encode_row = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class RecordingHeader:
    run: str  # equal in all parts of one recording
    part: int
    key: str  # equal in recordings whose pseudonyms match


def encode_observation(observation: Observation, wire_size: int = 0) -> bytes:
    """Return one line. `wire_size` is the size of a chunk before masking, and is written only if it differs."""
    row_class, bytes_field = _ROW_LAYOUTS[type(observation)]
    row = row_class(*astuple(observation))
    if bytes_field and (data := getattr(row, bytes_field)) is not None:
        if wire_size != len(data) and type(observation) is not Request:
            row.size = wire_size
        try:
            text = data.decode()
            setattr(row, bytes_field, text if len(data) < _MIN_ORJSON_BYTES else msgspec.Raw(orjson.dumps(text)))
        except UnicodeDecodeError:
            row.base64 = True  # msgspec writes bytes as base64
    try:
        return _encode_row(row) + b"\n"
    except UnicodeEncodeError:  # a lone surrogate
        if bytes_field and type(getattr(row, bytes_field)) is msgspec.Raw:
            setattr(row, bytes_field, text)
        return dump_row(msgspec.to_builtins(row))


def dump_row(row: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
    except TypeError:  # a lone surrogate, or an integer beyond 64 bits
        return json.dumps(row, default=repr).encode() + b"\n"


def decode_line(line: str) -> Observation | None:
    """Return the observation in `line`, or None if the line must be parsed and passed to `decode_observation`."""
    try:
        return _convert_row(_decode_row(line))
    except ValueError, RecursionError:
        return None


def decode_observation(row: Any) -> Observation:
    """Return the observation in a parsed line. Raise ValueError with the cause if it is invalid."""
    try:
        return _convert_row(msgspec.convert(row, _ROW_TYPE))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ValueError(_describe_invalid_row(row) or str(error)) from None


def _convert_row(row: Any) -> Observation:
    cls, bytes_field = _OBSERVATION_LAYOUTS[type(row)]
    if bytes_field is None:
        return cls(*astuple(row))
    if (text := getattr(row, bytes_field)) is not None:
        setattr(row, bytes_field, base64.b64decode(text, validate=True) if row.base64 else text.encode())
    return cls(*astuple(row)[:-2])


def _describe_invalid_row(row: Any) -> str | None:
    """Return why `row` was rejected. Unlike those of msgspec, the errors of pydantic list the permitted values."""
    try:
        row_fields = fields(_ROW_LAYOUTS[_CLASSES[row["type"]]][0])
    except KeyError, TypeError:
        return f'its "type" is none of {", ".join(_CLASSES)}'
    definitions: dict[str, Any] = {
        field.encode_name: (
            {"size": int, "base64": bool}.get(field.name, field.type),
            ... if field.default is NODEFAULT else field.default,
        )
        for field in row_fields
    }
    model = create_model("Row", __config__=ConfigDict(strict=True, extra="forbid"), type=(str, ...), **definitions)
    try:
        model.model_validate({key: tuple(value) if type(value) is list else value for key, value in row.items()})
    except ValidationError as error:
        first = error.errors()[0]
        return f"{first['loc'][0]}: {first['msg'].lower()}" if first["loc"] else None
    if key := next((key for key, value in row.items() if type(value) is int and value.bit_length() > 63), None):
        return f"{key}: it should fit in a signed 64-bit integer"
    return None if 0 <= row["t"] < MAX_TIMESTAMP else "t: it should be in seconds since 1970"
