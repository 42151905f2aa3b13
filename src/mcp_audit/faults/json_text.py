"""Edits to valid JSON text. Everything outside the edited span keeps its exact spelling, which a parse and a dump
would lose: number formats, escapes, duplicate keys and whitespace."""

import json
import re
from dataclasses import dataclass

from mcp_audit.wire import jsonrpc

_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str)  # only finds where a value ends
_SEPARATORS = re.compile(r"[ \t\r\n,:]*")
_STRING_OR_COMMA = re.compile(rb'("(?:[^"\\]|\\.)*")|,')
_ESCAPE = re.compile(rb"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|u....|.)")


@dataclass(frozen=True, slots=True)
class _Entry:
    """A member of an object, or an element of an array, with its offsets in the text."""

    key: str  # of an element, its index
    start: int
    value_start: int
    end: int


def is_json(text: str) -> bool:
    try:
        jsonrpc.parse_with_depth_limit(encode_text(text))
    except ValueError:
        return False
    return True


def encode_text(text: str) -> bytes:
    """Encode as UTF-8. A lone surrogate becomes its JSON escape."""
    return text.encode(errors="backslashreplace")


def remove_line_breaks(data: bytes) -> bytes:
    """In valid JSON, a literal line break is always insignificant whitespace."""
    return data.translate(None, b"\r\n")


def break_lines_after_commas(data: bytes) -> bytes:
    return _STRING_OR_COMMA.sub(lambda match: match[1] or b",\n", data)


def unescape_first_multibyte_character(data: bytes) -> bytes:
    """Replace the first escape of a non-ASCII character with its UTF-8 bytes. A lone surrogate has none."""
    for match in _ESCAPE.finditer(data):
        character: str = json.loads(b'"%b"' % match[0])
        if not character.isascii() and not "\ud800" <= character <= "\udfff":
            return data[: match.start()] + character.encode() + data[match.end() :]
    return data


def edit_field(data: bytes, path: str, value: bytes | None) -> bytes | None:
    """Set the field at the dotted `path` to the JSON text `value`, or remove it if `value` is None.

    Return None if `path` has no parent in `data`, or if there is nothing to remove. If the field's key is duplicated,
    every occurrence is edited. A duplicated parent key resolves to its last occurrence, as it does in most parsers.
    """
    text = data.decode()
    start = _skip_separators(text, 0)
    while text[start] in "{[":
        is_object, entries = text[start] == "{", _list_entries(text, start)
        key = path.partition(".")[0]
        if is_object:  # a key may itself contain dots, as io.modelcontextprotocol/serverInfo does
            key = next((entry.key for entry in entries if f"{path}.".startswith(f"{entry.key}.")), key)
        path = path[len(key) + 1 :]
        if not is_object and key.isdecimal():
            key = key.lstrip("0") or "0"
        matches = [entry for entry in entries if entry.key == key]
        if not matches:
            if path or value is None or not is_object:
                return None
            offset = entries[-1].end if entries else start + 1
            return f"{text[:offset]}{',' * bool(entries)}{json.dumps(key)}:{value.decode()}{text[offset:]}".encode()
        if not path:
            edited = (
                _remove_entries(text, entries, key) if value is None else _set_values(text, matches, value.decode())
            )
            return edited.encode()
        start = matches[-1].value_start
    return None


def _skip_separators(text: str, offset: int) -> int:
    match = _SEPARATORS.match(text, offset)
    assert match is not None  # the pattern matches the empty string
    return match.end()


def _list_entries(text: str, container_start: int) -> list[_Entry]:
    entries: list[_Entry] = []
    start = _skip_separators(text, container_start + 1)
    while text[start] not in "}]":
        key, value_start = str(len(entries)), start
        if text[container_start] == "{":
            key, key_end = _SCANNER.raw_decode(text, start)
            value_start = _skip_separators(text, key_end)
        end = _SCANNER.raw_decode(text, value_start)[1]
        entries.append(_Entry(key, start, value_start, end))
        start = _skip_separators(text, end)
    return entries


def _set_values(text: str, entries: list[_Entry], value: str) -> str:
    starts, ends = [0, *(entry.end for entry in entries)], [*(entry.value_start for entry in entries), len(text)]
    return value.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _remove_entries(text: str, entries: list[_Entry], key: str) -> str:
    """Each remaining entry except the first keeps the separator that precedes it."""
    parts: list[str] = []
    for index, entry in enumerate(entries):
        if entry.key != key:
            parts.append(text[entries[index - 1].end if parts else entry.start : entry.end])
    return text[: entries[0].start] + "".join(parts) + text[entries[-1].end :]
