"""Locates values in JSON with comments and trailing commas, so that an edit leaves every other character as it is."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*.*?(?:\*/|\Z)|\A\ufeff", re.DOTALL)
_STRING_OR_TRAILING_COMMA = re.compile(rf"({_STRING}|[\[{{,:]\s*+,)|,(?=\s*+[\]}}])", re.DOTALL)
_SEPARATORS = re.compile(r"[\s,:]*")
_decode_value = json.JSONDecoder().raw_decode

type Edit = tuple[int, int, str]  # the start and the end of the characters to replace, and their replacement


@dataclass(frozen=True, slots=True)
class Node:
    plain_text: str  # the document, with spaces in place of everything that JSON does not allow
    start: int
    end: int
    value: Any

    @property
    def source(self) -> str:
        return self.plain_text[self.start : self.end]

    def list_children(self) -> list[Node]:
        """Return the elements of an array, or the alternating keys and values of an object."""
        children, end = [], self.start + 1
        while isinstance(self.value, dict | list) and (child := _read_node(self.plain_text, end, self.end - 1)):
            children.append(child)
            end = child.end
        return children

    def get_members(self) -> dict[str, Node]:
        """Return the values of an object. Of duplicate keys the last counts, as in the clients."""
        children = self.list_children() if isinstance(self.value, dict) else []
        return {key.value: value for key, value in zip(children[::2], children[1::2], strict=True)}


def parse_document(text: str) -> Node:
    """Raise json.JSONDecodeError with the position in `text`, or RecursionError."""
    plain_text = _STRING_OR_TRAILING_COMMA.sub(_blank_match, _STRING_OR_COMMENT.sub(_blank_match, text))
    value = json.loads(plain_text)
    return Node(plain_text, len(plain_text) - len(plain_text.lstrip()), len(plain_text.rstrip()), value)


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    parts, position = [], 0
    for start, end, replacement in sorted(edits):
        parts += [text[position:start], replacement]
        position = end
    return "".join(parts) + text[position:]


def _read_node(plain_text: str, position: int, limit: int) -> Node | None:
    separators = _SEPARATORS.match(plain_text, position)
    if separators is None or separators.end() >= limit:
        return None
    value, end = _decode_value(plain_text, separators.end())
    return Node(plain_text, separators.end(), end, value)


def _blank_match(match: re.Match[str]) -> str:
    return match[1] or re.sub(r"[^\n]", " ", match[0])
