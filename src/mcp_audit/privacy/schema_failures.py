"""Tags that record which schema checks a value failed before it was masked.

A pseudonym has neither the length nor the pattern of its secret. So a rule reports each value that fails, the recording
appends a tag for that check to the value's pseudonyms, and the rule reads the tag when the recording is checked.
"""

import re
import zlib

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from mcp_audit.privacy.escapes import STRING_CONTENT, Span, decode_json_string

_MAX_VALUES = 4096
_MAX_TAGS = 8
_STRING = re.compile(STRING_CONTENT)
_TAGGED = re.compile(r"masked-(?:long-)?[0-9a-f]{10,12}((?:-fails-[0-9]{4})+)|9092[0-9]{11}([0-9]{4})")
_TAG_MARKERS = (b"-fails-", b"9092")  # each match of _TAGGED contains one
_MAX_MARKER_BYTES = max(map(len, _TAG_MARKERS))
_SCAN_BLOCK_BYTES = 64 << 10  # bounds the list of matches
_find_tag_markers = BytesAhoCorasick(_TAG_MARKERS, MatchKind.LeftmostFirst).find_matches_as_indexes  # uses SIMD

# By the hash of the value, so no secret is retained. Whether a value fails a check does not depend on the audit, so all
# audits of a process share the table.
_tags_by_value: dict[int, tuple[str, ...]] = {}


def record_failure(value: str | int, check: str) -> None:
    """Remember that `value` fails `check`, which identifies a constraint and a position."""
    key, tag = hash(str(value)), _compute_tag(check)
    tags = [other for other in _tags_by_value.pop(key, ()) if other != tag]
    _tags_by_value[key] = (*tags[1 - _MAX_TAGS :], tag)
    if len(_tags_by_value) > _MAX_VALUES:
        _tags_by_value.pop(next(iter(_tags_by_value.copy())), None)  # a copy, since another thread may insert


def get_failure_tags(value: str) -> tuple[str, ...]:
    return _tags_by_value.get(hash(value), ())


def has_failure_tag(value: str | int, check: str) -> bool:
    """Return whether `value` holds a pseudonym whose original failed `check`."""
    for tags, numeric_tag in _TAGGED.findall(str(value)):
        if _compute_tag(check) in (tags or numeric_tag).split("-"):
            return True
    return False


def may_hold_failure_tag(raw: bytes) -> bool:
    if len(raw) <= _SCAN_BLOCK_BYTES:
        return bool(_find_tag_markers(raw))
    view = memoryview(raw)
    return any(
        _find_tag_markers(view[start : start + _SCAN_BLOCK_BYTES + _MAX_MARKER_BYTES])
        for start in range(0, len(raw), _SCAN_BLOCK_BYTES)
    )


def find_failure_tags(text: str, spans: list[Span]) -> dict[str, tuple[str, ...]]:
    """Return the tags of each secret in `spans` that is all or part of a JSON value that failed a check."""
    tags_by_secret: dict[str, tuple[str, ...]] = {}
    string_end = search_start = 0
    for span in spans if _tags_by_value else ():
        tags = get_failure_tags(span.secret)
        if span.start >= string_end and not span.is_number:
            quote = span.start
            while (quote := text.rfind('"', search_start, quote)) > 0 and text[quote - 1] == "\\":
                pass
            search_start = span.start
            if quote >= 0 and (match := _STRING.match(text, quote + 1)):
                string_end = match.end()
                tags = _tags_by_value.get(hash(decode_json_string(match[0])), tags)
        if tags:
            tags_by_secret[span.secret] = tags
    return tags_by_secret


def append_failure_tags(pseudonym: str, tags: tuple[str, ...]) -> str:
    """Return `pseudonym` with `tags`. A numeric pseudonym must fit 64 bits, so it gets only the latest tag."""
    if pseudonym.isdigit():
        return f"9092{pseudonym[-11:]}{tags[-1]}"
    return pseudonym + "".join(f"-fails-{tag}" for tag in sorted(tags))


def _compute_tag(check: str) -> str:
    return f"{zlib.crc32(check.encode(errors='replace')) % 10_000:04}"
