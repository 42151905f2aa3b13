"""An index of known secrets, which finds all their occurrences in time linear in the text.

An Aho-Corasick automaton is immutable, so the index has generations: a few pending secrets that are searched for one by
one, a small automaton that is rebuilt when those fill up, and large ones that are rebuilt when the small one fills up.
"""

import re
import sys
from collections.abc import Iterable

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from mcp_audit.privacy.escapes import JSON_ESCAPE, PERCENT_ESCAPE, DecodedText, Span, encode_for_scan, remove_overlaps
from mcp_audit.privacy.pseudonyms import NUMBER
from mcp_audit.privacy.searchable_secrets import is_searchable_secret

_SHORT_KEY_CHARS, _LONG_KEY_CHARS = 6, 12  # an automaton holds only the last characters of each secret
_MAX_PENDING_COUNT = 16
_SEARCH_OVERHEAD_CHARS = 256  # the fixed cost of searching for one pending secret
_MAX_PENDING_WORK = 1 << 19  # pending secrets times searched length, above which building an automaton is cheaper
_MAX_YOUNG_COUNT = 512
_MAX_SEGMENT_COUNT = 4
_MAX_SEGMENT_BYTES = 4 << 20
_ENTRY_OVERHEAD_BYTES = 450
_MAX_DFA_SECRETS = 2048  # a DFA scans faster than an NFA, but takes more memory and time to build
_DECODING_STEPS = (JSON_ESCAPE, JSON_ESCAPE, JSON_ESCAPE, PERCENT_ESCAPE, PERCENT_ESCAPE)
_UNRESERVED = re.compile(r"[A-Za-z0-9_.-]+")  # no common encoder escapes these


def _get_anchor(secret: str) -> str | None:
    """Return the longest substring of `secret` that encoding preserves, or None if encoding preserves all of it."""
    if _UNRESERVED.fullmatch(secret):
        return None
    anchor: str = max(_UNRESERVED.findall(secret), key=len, default="")
    return anchor[-_LONG_KEY_CHARS:]


def _get_variants(secret: str) -> tuple[str, ...]:
    return (secret, secret.replace(" ", "+")) if " " in secret else (secret,)


class _Segment:
    """Secrets that share one automaton."""

    def __init__(self) -> None:
        self.secrets: dict[str, str] = {}  # by variant
        self.byte_count = 0
        self._lengths: dict[str, tuple[int, ...]] = {}  # of the variants that end in each key
        self._anchors: set[str] = set()
        self._has_non_ascii_key = False
        self._automaton: BytesAhoCorasick | None = None

    def add_secrets(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            for variant in _get_variants(secret):
                self.secrets[variant] = secret
                self.byte_count += _ENTRY_OVERHEAD_BYTES + len(variant)
                key = variant[-_LONG_KEY_CHARS:] if len(variant) >= _LONG_KEY_CHARS else variant[-_SHORT_KEY_CHARS:]
                self._has_non_ascii_key |= not key.isascii()
                if len(variant) not in (lengths := self._lengths.get(key, ())):
                    self._lengths[key] = (*lengths, len(variant))
            if (anchor := _get_anchor(secret)) is not None:
                self._anchors.add(anchor)
        self._automaton = None

    def _build_automaton(self) -> BytesAhoCorasick:
        self._automaton = BytesAhoCorasick(
            [encode_for_scan(key) for key in (*self._lengths, *self._anchors) if key],
            MatchKind.LeftmostLongest,  # unlike overlapping search, this uses the SIMD prefilter
            Implementation.DFA if len(self.secrets) <= _MAX_DFA_SECRETS else Implementation.ContiguousNFA,
        )
        return self._automaton

    def may_match(self, data: bytes) -> bool:
        return (
            bool((self._automaton or self._build_automaton()).find_matches_as_indexes(data))
            or "" in self._anchors
            or (self._has_non_ascii_key and not data.isascii())
        )

    def search(self, text: str, data: bytes, spans: list[Span]) -> bool:
        """Append the literal occurrences to `spans`. Return whether `text` may also hold an encoded one."""
        matches = (self._automaton or self._build_automaton()).find_matches_as_indexes(data)
        for _, match_start, match_end in matches:
            for start in range(match_start, match_end):  # another key may start inside this match
                for end in (start + _SHORT_KEY_CHARS, start + _LONG_KEY_CHARS):
                    for length in self._lengths.get(text[start:end], ()):
                        if length <= end <= len(text) and (secret := self.secrets.get(text[end - length : end])):
                            spans.append(Span(end - length, end, secret))
        return bool(matches and self._anchors) or "" in self._anchors


class SecretIndex:
    """Bounded by count and bytes. The secrets that were added least recently are evicted first."""

    def __init__(self) -> None:
        self._pending: dict[str, str | None] = {}  # each secret's anchor
        self._pending_needles: list[bytes] = []  # each occurrence of a pending secret contains one
        self._pending_work = 0
        self._min_length = sys.maxsize  # of all secrets; encoding never shortens one
        self._young = _Segment()
        self._old = [_Segment()]  # the oldest first
        self._segments: list[_Segment] = []  # those that are not empty

    def add(self, secret: str) -> None:
        if not self._is_recent(secret):
            self._min_length = min(self._min_length, len(secret))
            anchor = self._pending[secret] = _get_anchor(secret)
            self._pending_needles.append((secret if anchor is None else anchor).encode())
            if len(self._pending) > _MAX_PENDING_COUNT:
                self._flush_pending()

    def may_match(self, data: bytes, exchange_secrets: Iterable[str]) -> bool:
        """Return False only if `find_spans` finds nothing in the UTF-8 text `data`."""
        for secret in exchange_secrets:
            if len(secret) <= len(data) and secret not in self._young.secrets and self._is_unindexed(secret):
                return True
        if len(data) < self._min_length:
            return False
        if self._pending:
            self._add_pending_work(len(data))
            for needle in self._pending_needles:
                if data.find(needle) >= 0:
                    return True
        for segment in self._segments:  # noqa: SIM110 (a generator is slower)
            if segment.may_match(data):
                return True
        return False

    def find_spans(self, text: str, exchange_secrets: Iterable[str] = ()) -> list[Span]:
        """Find the known secrets and `exchange_secrets` in `text`, also JSON-escaped or percent-encoded."""
        self._add_pending_work(len(text))
        unindexed, segments = self._pending, self._segments
        extra = [secret for secret in exchange_secrets if self._is_unindexed(secret)]
        if len(extra) > _MAX_PENDING_COUNT:
            segments = [*segments, _Segment()]
            segments[-1].add_secrets(extra)
        elif extra:
            unindexed = unindexed | {secret: _get_anchor(secret) for secret in extra}
        spans, may_be_encoded = _search_literal(text, unindexed, segments)
        if may_be_encoded:
            spans += _search_decoded(text, unindexed, segments)
        return remove_overlaps([span for span in spans if _is_replaceable(text, span)]) if spans else spans

    def _add_pending_work(self, length: int) -> None:
        self._pending_work += len(self._pending) * (length + _SEARCH_OVERHEAD_CHARS)
        if self._pending_work > _MAX_PENDING_WORK:
            self._flush_pending()

    def _is_unindexed(self, secret: str) -> bool:
        return not self._is_recent(secret) and is_searchable_secret(secret)

    def _is_recent(self, secret: str) -> bool:
        return secret in self._pending or secret in self._young.secrets or secret in self._old[-1].secrets

    def _flush_pending(self) -> None:
        self._young.add_secrets(self._pending)
        self._pending, self._pending_needles, self._pending_work = {}, [], 0
        if len(self._young.secrets) > _MAX_YOUNG_COUNT or self._young.byte_count > _MAX_SEGMENT_BYTES // 4:
            if self._old[-1].byte_count > _MAX_SEGMENT_BYTES:
                self._old = [*self._old[1 - _MAX_SEGMENT_COUNT :], _Segment()]
            self._old[-1].add_secrets(self._young.secrets.values())
            self._young = _Segment()
        self._segments = [segment for segment in (*self._old, self._young) if segment.secrets]


def _search_literal(text: str, unindexed: dict[str, str | None], segments: list[_Segment]) -> tuple[list[Span], bool]:
    spans: list[Span] = []
    may_be_encoded = False
    for secret, anchor in unindexed.items():
        if (secret if anchor is None else anchor) in text:
            may_be_encoded |= anchor is not None
            for variant in _get_variants(secret):
                end = 0
                while (start := text.find(variant, end)) >= 0:
                    end = start + len(variant)
                    spans.append(Span(start, end, secret))
    if segments:
        data = encode_for_scan(text)
        for segment in segments:
            may_be_encoded |= segment.search(text, data, spans)
    return spans, may_be_encoded


def _search_decoded(text: str, unindexed: dict[str, str | None], segments: list[_Segment]) -> list[Span]:
    spans: list[Span] = []
    layers: list[DecodedText] = []
    for escape_pattern in _DECODING_STEPS:
        if escape_pattern.search(text):
            layers.append(DecodedText(text, escape_pattern))
            text = layers[-1].text
            for span in _search_literal(text, unindexed, segments)[0]:
                for layer in reversed(layers):
                    span = layer.map_span(span)
                spans.append(span)
    return spans


def _is_replaceable(text: str, span: Span) -> bool:
    """Return False for part of a longer number, and for a match that includes the delimiter of a JSON string."""
    start, end = span.start, span.end
    if NUMBER.fullmatch(span.secret):
        return not (text[start - 1 : start].isdigit() or text[end : end + 1].isdigit())
    return '"' not in span.secret or text.count('"', start, end) == text.count('\\"', start, end)
