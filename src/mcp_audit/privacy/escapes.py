"""Decoding JSON escapes and percent-encoding, with a map from decoded offsets to encoded offsets."""

import json
import re
from array import array
from bisect import bisect_left, bisect_right
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

STRING_CONTENT = r'(?:[^"\\\r\n]++|\\.)*+'  # of a JSON string
JSON_ESCAPE = re.compile(r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])')
LETTER_ESCAPE = r"\\u00(?:[46][1-9a-fA-F]|[57][0-9aA]|5[fF]|2[dD])"  # of an ASCII letter, `_` or `-`
# One UTF-8 character.
PERCENT_ESCAPE = re.compile(r"(?i)%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3}")
_decode_json = json.JSONDecoder(strict=False).decode
_BLOCK_CHARS = 4096
_BLOCK_BOUNDARY = re.compile(r"[^\\%]{6}")  # no escape continues past the end of a match


class Span(NamedTuple):
    """The position of a secret in a text."""

    start: int
    end: int
    secret: str  # decoded
    is_number: bool = False  # the replacement must be a JSON number


class DecodedText:
    """`encoded` with one layer of the escapes that `escape_pattern` matches removed.

    The text is decoded in blocks, and escapes are located only in the blocks that hold a mapped span.
    """

    def __init__(self, encoded: str, escape_pattern: re.Pattern[str]) -> None:
        self._encoded, self._escape_pattern = encoded, escape_pattern
        self._encoded_starts, self._decoded_starts = [0], [0]  # of each block, then the end of the text
        self._block_maps: dict[int, tuple[array[int], array[int]]] = {}
        blocks, start = [], 0
        while start < len(encoded):
            boundary = _BLOCK_BOUNDARY.search(encoded, start + _BLOCK_CHARS)
            end = boundary.end() if boundary else len(encoded)
            blocks.append(_decode_block(encoded[start:end], escape_pattern))
            self._encoded_starts.append(start := end)
            self._decoded_starts.append(self._decoded_starts[-1] + len(blocks[-1]))
        self.text = "".join(blocks)

    def map_span(self, span: Span, base: int = 0) -> Span:
        """Convert a span of `text` to a span of `encoded`, shifted by `base`."""
        return Span(base + self._map_offset(span.start), base + self._map_offset(span.end), span.secret, span.is_number)

    def _map_offset(self, offset: int) -> int:
        if offset >= len(self.text):
            return len(self._encoded)
        index = bisect_right(self._decoded_starts, offset) - 1
        start, end = self._encoded_starts[index : index + 2]
        if index not in self._block_maps:
            offsets = array("q")  # of each escape, in the decoded block
            shifts = array("q", [0])  # characters removed before each escape
            for match in self._escape_pattern.finditer(self._encoded[start:end]):
                offsets.append(match.start() - shifts[-1])
                shifts.append(shifts[-1] + len(match[0]) - 1)
            self._block_maps[index] = offsets, shifts
        offsets, shifts = self._block_maps[index]
        offset -= self._decoded_starts[index]
        return start + offset + shifts[bisect_left(offsets, offset)]


def _decode_block(block: str, escape_pattern: re.Pattern[str]) -> str:
    if escape_pattern is JSON_ESCAPE:
        with suppress(ValueError):  # an unescaped quote or an invalid escape
            return _parse_string_content(block)
    return escape_pattern.sub(lambda match: _decode_escape(match[0]), block)


def _parse_string_content(content: str) -> str:
    decoded: str = _decode_json(f'"{content}"')
    return decoded


def decode_json_string(content: str) -> str:
    """Decode the content of a JSON string. An invalid or truncated escape is kept."""
    if "\\" not in content:
        return content
    try:
        return _parse_string_content(content)
    except ValueError:
        return DecodedText(content, JSON_ESCAPE).text


def remove_overlaps(spans: list[Span]) -> list[Span]:
    """Sort `spans`. A span inside another is dropped, and one that partly overlaps is shortened."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not kept or span.start >= kept[-1].end:
            kept.append(span)
        elif span.end > kept[-1].end:
            kept.append(span._replace(start=kept[-1].end))
    return kept


def encode_for_scan(text: str) -> bytes:
    """Encode each character as one byte, so that a byte offset is also an index into `text`."""
    return text.encode("ascii", "replace")


def decode_losslessly(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def encode_losslessly(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


@lru_cache(1024)
def _decode_escape(escape: str) -> str:
    decoded: str = (
        bytes.fromhex(escape.replace("%", "")).decode(errors="replace")
        if escape[0] == "%"
        else json.loads(f'"{escape}"')
    )
    return decoded[0]
