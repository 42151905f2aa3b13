"""Finding secrets in a text by the tables of privacy/secret_patterns.py.

One Hyperscan pass finds the triggers; most texts have none. A JSON string or a percent-encoded run that holds a trigger
is decoded and searched recursively, so patterns handle plain text only, and no span crosses a JSON delimiter.
"""

import re
import threading
from functools import cache
from json.decoder import scanstring  # type: ignore[attr-defined]
from urllib.parse import unquote

import hyperscan

from mcp_audit.privacy.escapes import (
    JSON_ESCAPE,
    LETTER_ESCAPE,
    PERCENT_ESCAPE,
    STRING_CONTENT,
    DecodedText,
    Span,
    decode_json_string,
    encode_for_scan,
    remove_overlaps,
)
from mcp_audit.privacy.field_classifier import is_placeholder, is_random_looking
from mcp_audit.privacy.named_values import NamedValueFinder
from mcp_audit.privacy.secret_patterns import CONTEXT_PATTERNS, NAME_TRIGGERS, TOKEN_FORMATS, USERINFO_TRIGGER
from mcp_audit.privacy.structures import STRUCTURES, StructureFinder

_MAX_DEPTH = 8
_MAX_CONTEXT_LENGTH = 1024
_AMBIGUOUS_NAME_ID = 0
_USERINFO_ID = len(NAME_TRIGGERS)  # trigger IDs: the names, the userinfo, _KEYWORD_PATTERNS, STRUCTURES, the escape
_KEYWORD_PATTERNS: list[tuple[str, str, bool]] = [  # keyword, pattern, whether case is ignored
    *((context.keyword, context.pattern, True) for context in CONTEXT_PATTERNS),
    *(
        (prefix, pattern, False)
        for token in TOKEN_FORMATS
        for pattern in [rf"(?<![A-Za-z0-9])((?:{'|'.join(map(re.escape, token.prefixes.split()))}){token.body})"]
        for prefix in token.prefixes.split()
    ),
]
# These keywords are a whole JSON string, and their patterns continue into the next list item.
_LIST_ITEM_IDS = {index for index, row in enumerate(_KEYWORD_PATTERNS, _USERINFO_ID + 1) if row[0].startswith('"')}
_FIRST_STRUCTURE_ID = _USERINFO_ID + 1 + len(_KEYWORD_PATTERNS)
_LETTER_ESCAPE_ID = _FIRST_STRUCTURE_ID + len(STRUCTURES)
_STRING_END = re.compile(r'"(?=[\s,:\]})\x03]|\Z)|\\?(?=[\r\n\x03]|\Z)')
_NON_STRING_MEMBER = re.compile(r'\\{0,7}": ?(?:-?\d|true\b|false\b|null\b)')
_STRING_CONTENT = re.compile(STRING_CONTENT)
_ESCAPED_QUOTE = re.compile(r'\\{1,7}"')
_URL_RUN = re.compile(r"[\w%.~+*!/-]*+", re.ASCII)
_USERINFO = re.compile(
    r"""://([^/?#@\s"'\\:]*+:(?!\d{1,5}[/?#,])[^@\s"]*+(?:@[^@/?#\s"',;]*+(?=@))*+|[^/?#@\s"'\\:]++)@(?=[\w\[$/{]|\Z)"""
)
_TRUNCATED_USERINFO = re.compile(r""":\\?/\\?/([^/?#@\s"'\\:\[]*+:(?!\d+\W*\Z)[^/?#@\s"'\\]++)\Z""")  # not a port

type _Trigger = tuple[int, int]  # its end index and its ID


@cache
def _compile_database() -> hyperscan.Database:
    expressions = [(trigger, True) for trigger in (*NAME_TRIGGERS, USERINFO_TRIGGER)]
    for keyword, _, is_caseless in _KEYWORD_PATTERNS:
        expressions.append(("".join(f"\\x{ord(character):02x}" for character in keyword), is_caseless))
    expressions += [(structure.trigger, True) for structure in STRUCTURES]
    expressions.append((LETTER_ESCAPE, False))
    database = hyperscan.Database()
    database.compile(
        expressions=[expression.encode() for expression, _ in expressions],
        ids=list(range(len(expressions))),
        flags=[hyperscan.HS_FLAG_CASELESS if is_caseless else 0 for _, is_caseless in expressions],
    )
    return database


class _Scanner(threading.local):
    """Hyperscan requires one scratch space for each thread."""

    state: tuple[hyperscan.Database, hyperscan.Scratch] | None = None


_scanner = _Scanner()


def find_triggers(data: bytes) -> list[_Trigger]:
    """Return the triggers in `data`, with byte offsets. Without a trigger, there is no secret span."""
    if (state := _scanner.state) is None:
        state = _scanner.state = _compile_database(), hyperscan.Scratch(_compile_database())
    triggers: list[_Trigger] = []
    state[0].scan(data, _collect_trigger, 0, triggers, state[1])
    return triggers


def _collect_trigger(trigger_id: int, start: int, end: int, flags: int, triggers: object) -> None:
    assert isinstance(triggers, list)
    triggers.append((end - (trigger_id < _USERINFO_ID), trigger_id))


def find_secret_spans(text: str, depth: int = 0) -> list[Span]:
    """Return the sorted, non-overlapping secret spans of `text`. `depth` counts the encodings already removed."""
    triggers = find_triggers(encode_for_scan(text))
    return _search_at_triggers(text, triggers, depth) if triggers else []


def find_secret_spans_in_bytes(data: bytes, errors: str = "surrogateescape") -> list[Span]:
    """Return the secret spans of `data.decode(errors=errors)`. `data` is decoded only if it has a trigger."""
    if not (triggers := find_triggers(data)):
        return []
    text = data.decode(errors=errors)
    if len(text) < len(data):  # a trigger ends at an ASCII character, so no slice splits a character
        byte_offset = character_count = 0
        for index, (end, trigger_id) in enumerate(sorted(triggers)):
            character_count += len(data[byte_offset:end].decode(errors=errors))
            byte_offset, triggers[index] = end, (character_count, trigger_id)
    return _search_at_triggers(text, triggers, 0)


def _search_at_triggers(text: str, triggers: list[_Trigger], depth: int) -> list[Span]:
    if depth < _MAX_DEPTH and any(trigger_id == _LETTER_ESCAPE_ID for _, trigger_id in triggers):
        decoded = DecodedText(text, re.compile(rf"(?<!\\){LETTER_ESCAPE}"))
        if len(decoded.text) < len(text):
            return [decoded.map_span(span) for span in find_secret_spans(decoded.text, depth + 1)]
    triggers = [
        (end, trigger_id)
        for end, trigger_id in set(triggers)
        if not text.endswith("progressToken", 0, end)
        and not (trigger_id == _AMBIGUOUS_NAME_ID and _NON_STRING_MEMBER.match(text, end))
    ]
    return _SecretSearch(text, depth).find_spans(triggers) if triggers else []


def find_truncated_userinfo(text: str) -> Span | None:
    """Return the user name and password of a URL that is truncated before its `@`."""
    match = _TRUNCATED_USERINFO.search(text, max(0, len(text) - 4200))
    return Span(*match.span(1), unquote(match[1])) if match else None


class _SecretSearch:
    """The state of one search. Each `_end` attribute is an index up to which that kind of work is not repeated."""

    def __init__(self, text: str, depth: int) -> None:
        self._text = text
        self._depth = depth
        self._spans: list[Span] = []
        self._string_end = self._quote_search_end = self._url_run_end = -1
        self._is_valid_json = True  # so far
        self._match_ends: dict[int, int] = {}

    def find_spans(self, triggers: list[_Trigger]) -> list[Span]:
        text, named_values = self._text, NamedValueFinder(self._text, self._spans)
        may_decode, structures = self._depth < _MAX_DEPTH, StructureFinder(text)
        for end, trigger_id in sorted(triggers):
            if may_decode and end > self._string_end:
                self._search_json_string(end)
                if end > self._string_end and _ESCAPED_QUOTE.match(text, end):
                    self._search_escaped_line(end)
            if trigger_id >= _FIRST_STRUCTURE_ID:
                if trigger_id < _LETTER_ESCAPE_ID:
                    self._spans += structures.find_spans(STRUCTURES[trigger_id - _FIRST_STRUCTURE_ID], end)
                continue
            if end <= self._string_end:
                if end == self._string_end and trigger_id < _USERINFO_ID:
                    named_values.visit_name(end)
                elif end == self._string_end and trigger_id in _LIST_ITEM_IDS:
                    self._match_pattern(end, trigger_id)
                continue
            if may_decode and end > self._url_run_end and "%" in text[max(0, end - 24) : end + 1]:
                self._search_url_run(end)
            if trigger_id < _USERINFO_ID:
                named_values.visit_name(end)
            elif end > self._match_ends.get(trigger_id, 0):
                self._match_pattern(end, trigger_id)
        return remove_overlaps(self._spans)

    def _search_json_string(self, index: int) -> None:
        """If the character before `index` is in a JSON string, search the string and set `_string_end`."""
        text, lower_bound = self._text, max(self._quote_search_end, self._string_end + 1)
        self._quote_search_end = quote = index
        while (quote := text.rfind('"', lower_bound, quote)) > 0 and text[quote - 1] == "\\":
            pass
        if quote < 0 or (quote and text[quote - 1] not in "{[(,: \t\r\n\x02"):
            return
        end, decoded = self._read_string(quote + 1)
        if end >= index and _STRING_END.match(text, end):
            self._search_string_content(quote + 1, end, decoded)

    def _read_string(self, start: int) -> tuple[int, str | None]:
        """Return the end of the JSON string content at `start` and, if the string is valid, its decoded value."""
        if self._is_valid_json:
            try:
                decoded, end = scanstring(self._text, start)
            except ValueError:  # creating this error takes linear time, so it may occur only once
                self._is_valid_json = False
            else:
                return end - 1, decoded
        match = _STRING_CONTENT.match(self._text, start)
        assert match is not None
        return match.end(), None

    def _search_escaped_line(self, index: int) -> None:
        """Search escaped JSON whose enclosing string was truncated, as in a log line."""
        start = max(self._string_end + 1, index - _MAX_CONTEXT_LENGTH)
        if match := _STRING_CONTENT.match(self._text, index):
            self._search_string_content(start, match.end())

    def _search_string_content(self, start: int, end: int, value: str | None = None) -> None:
        self._string_end = end
        if spans := find_secret_spans(value or decode_json_string(self._text[start:end]), self._depth + 1):
            decoded = DecodedText(self._text[start:end], JSON_ESCAPE)
            self._spans += [decoded.map_span(span, start) for span in spans]

    def _search_url_run(self, index: int) -> None:
        text = self._text
        before = _URL_RUN.match(text[max(0, self._url_run_end, index - _MAX_CONTEXT_LENGTH) : index][::-1])
        after = _URL_RUN.match(text, index)
        assert before is not None and after is not None
        start, self._url_run_end = index - before.end(), after.end()
        decoded = DecodedText(text[start : after.end()], PERCENT_ESCAPE)
        if len(decoded.text) < after.end() - start:
            self._spans += [decoded.map_span(span, start) for span in find_secret_spans(decoded.text, self._depth + 1)]

    def _match_pattern(self, end: int, trigger_id: int) -> None:
        text = self._text
        if trigger_id == _USERINFO_ID:
            start = text.rfind("://", max(0, end - _MAX_CONTEXT_LENGTH), end)
            match = _USERINFO.match(text, start, end + _MAX_CONTEXT_LENGTH) if start >= 0 else None
            if match:
                user, colon, password = match[1].partition(":")
                self._match_ends[trigger_id] = match.end()
                if (colon and not is_placeholder(password)) or is_random_looking(user):
                    self._spans.append(Span(*match.span(1), unquote(match[1])))
            return
        keyword, pattern, _ = _KEYWORD_PATTERNS[trigger_id - _USERINFO_ID - 1]
        if match := re.compile(pattern).match(text, end - len(keyword)):
            self._match_ends[trigger_id] = match.end()
            group = match.lastindex or 0
            if not is_placeholder(match[group]):
                self._spans.append(Span(match.start(group), match.end(group), match[group]))
