"""Replacing secrets with pseudonyms, in any text."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from mcp_audit.privacy.credentials import (
    PARAM_HEADER_PREFIX,
    extract_header_secrets,
    find_header_spans,
    find_url_secrets,
    is_secret_header,
)
from mcp_audit.privacy.detection import (
    find_secret_spans,
    find_secret_spans_in_bytes,
    find_triggers,
    find_truncated_userinfo,
)
from mcp_audit.privacy.escapes import Span, decode_losslessly, encode_losslessly, remove_overlaps
from mcp_audit.privacy.field_classifier import is_random_looking
from mcp_audit.privacy.pseudonyms import PSEUDONYM, PseudonymGenerator, is_masked
from mcp_audit.privacy.scan_cache import MIN_CACHED_BYTES, ScanCache
from mcp_audit.privacy.schema_failures import append_failure_tags, find_failure_tags, get_failure_tags
from mcp_audit.privacy.searchable_secrets import (
    MIN_SEARCHABLE_CHARS,
    is_searchable_field_value,
    is_searchable_secret,
    strip_quotes,
)
from mcp_audit.privacy.secret_index import SecretIndex
from mcp_audit.wire.headers import Headers

_MAX_CACHE_ENTRIES = 2000  # for each of _public_header_names and _indexed_values
_MAX_CACHED_CHARS = 4096
_MAX_RECENT_MESSAGES = 8
_MAX_RECENT_SECRET_CHARS = 1 << 15  # for each message
_BASE64_WRAPPER = re.compile(r"=\?base64\?(.*)\?=")  # encodes a value that is not valid in an HTTP header
_URL = re.compile(r"""https?:/[^\s"'()]+""")  # a URL that was parsed as a file path has only one slash
_FRAGMENT_RUN = re.compile(r'[^\s"\\]{8,}')
# A user-defined pattern may also match the key before the secret, or text after the end of its JSON string.
_VALUE = re.compile(r'(?:\\*"?[\w-]+\\*"\s*:\s*)?(?:\\*")?((?:[^"\\]|\\++[^"\\])*)')

# By length and hash. A finding needs the secrets of its message once for each excerpt.
_recent_field_secrets: dict[tuple[int, int] | None, tuple[str, ...]] = {}


class FieldSecret(str):
    """The value of a secret-named field. It is masked wherever a report quotes it, even if short or a plain word."""


class Masker:
    """Indexes the secrets in traffic and replaces them with pseudonyms. Masking is idempotent."""

    def __init__(self, key: bytes | None = None, patterns: Sequence[str] = ()) -> None:
        self.get_pseudonym = PseudonymGenerator(key).get_pseudonym
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._index = SecretIndex()
        self._public_header_names: set[str] = set()
        self._indexed_values: set[str] = set()
        self._last_batch_hash = 0
        self._scan_cache: ScanCache | None = None

    def enable_scan_cache(self) -> None:
        """Keep the results of `learn_fields` for `mask_bytes`. Call it only if each message will be masked."""
        self._scan_cache = self._scan_cache or ScanCache()

    def learn_headers(self, headers: Headers, url: str = "") -> None:
        """Index the secrets in `headers` and `url`, so that later occurrences are masked."""
        public_names = self._public_header_names
        for name in filterfalse(public_names.__contains__, headers):
            if (value := headers[name]) not in self._indexed_values:
                if is_secret_header(name) or name == "location" or name.startswith(PARAM_HEADER_PREFIX):
                    self._index_secrets(value, extract_header_secrets(name, value))
                elif len(public_names) < _MAX_CACHE_ENTRIES and len(name) < 100:
                    public_names.add(name)
        if url and url not in self._indexed_values:
            self._index_secrets(url, find_url_secrets(url))

    def learn_fields(self, raw: bytes) -> None:
        """Index the secret-named fields of the message `raw`, so that later occurrences are masked."""
        if not raw.startswith(b"{"):  # the messages of a batch share their bytes
            if hash(raw) == self._last_batch_hash:
                return
            self._last_batch_hash = hash(raw)
        if spans := find_secret_spans_in_bytes(raw):
            self._index_spans(spans)
        if self._scan_cache is not None and len(raw) >= MIN_CACHED_BYTES:
            self._scan_cache.add_message(raw, spans)

    def _index_spans(self, spans: list[Span]) -> None:
        for span in spans:
            if is_searchable_field_value(secret := strip_quotes(span.secret)) and not is_masked(secret):
                self._index.add(secret)

    def _index_secrets(self, source: str, secrets: list[str]) -> None:
        for secret in secrets:
            self._index.add(secret)
        if len(self._indexed_values) >= _MAX_CACHE_ENTRIES:
            self._indexed_values.clear()
        if secrets != [] or "/" in source[:8] or is_masked(source):  # another header may hold this value as a secret
            self._indexed_values.add(source[:_MAX_CACHED_CHARS])

    def mask_payload(
        self, text: str, exchange_secrets: Sequence[str] = (), pseudonyms: dict[str, str] | None = None
    ) -> str:
        """Return `text` with its secrets masked, such that rules give the same results as for the original.

        exchange_secrets: secrets that are masked even if the index has evicted them.
        pseudonyms: receives the pseudonym of each masked value.
        """
        return self._mask_secrets(text, find_secret_spans(text), exchange_secrets, pseudonyms, should_tag=True)

    def mask_bytes(
        self, data: bytes, exchange_secrets: Sequence[str], pseudonyms: dict[str, str] | None = None
    ) -> bytes:
        """Like `mask_payload`, for UTF-8. `data` is decoded only if it may hold a secret."""
        if self._scan_cache is not None and len(data) >= MIN_CACHED_BYTES:
            spans = self._scan_cache.find_spans(data)
        else:
            spans = find_secret_spans_in_bytes(data)
        if not (spans or self._patterns or self._index.may_match(data, exchange_secrets)):
            return data
        text = decode_losslessly(data)
        masked = self._mask_secrets(text, spans, exchange_secrets, pseudonyms, should_tag=True)
        return data if masked is text else encode_losslessly(masked)

    def mask_text(self, text: str, exchange_secrets: Sequence[str] = ()) -> str:
        """Mask `text` for a report. Unlike `mask_payload`, also mask quoted FieldSecret values and a truncated end."""
        if (
            self._patterns
            or not text.isascii()
            or find_triggers(data := text.encode())
            or self._index.may_match(data, exchange_secrets)
        ):
            text = self._mask_secrets(text, find_secret_spans(text), exchange_secrets, None, should_tag=False)
        for secret in exchange_secrets:
            if type(secret) is FieldSecret and len(secret) <= len(text):
                forms = {secret, json.dumps(secret, ensure_ascii=False)[1:-1], repr(secret)[1:-1]}
                if any(form in text for form in forms) and not is_masked(secret):
                    pattern = f"""(?<=["'`\x02])(?:{"|".join(map(re.escape, forms))})(?=["'`\x03](?!:))"""
                    text = re.sub(pattern, self.get_pseudonym(secret), text)
        return self.mask_truncated_end(text, exchange_secrets)

    def mask_fragments(self, data: bytes, exchange_secrets: Sequence[str]) -> bytes:
        """Mask the first or last part of a secret that a stream splits between two events."""
        spans: list[Span] = []
        text = ""
        for secret in exchange_secrets:
            if len(secret) >= MIN_SEARCHABLE_CHARS and (
                not secret.isascii() or _compile_secret_ends(secret).find_matches_as_indexes(data)
            ):
                text = text or decode_losslessly(data)
                spans += _find_fragments(text, secret)
        if not spans:
            return data
        edits = [(span.start, span.end, self.get_pseudonym(span.secret)) for span in remove_overlaps(spans)]
        return encode_losslessly(_apply_edits(text, edits))

    def _mask_secrets(
        self,
        text: str,
        spans: list[Span],
        exchange_secrets: Sequence[str],
        pseudonyms: dict[str, str] | None,
        *,
        should_tag: bool,
    ) -> str:
        """Mask `spans`, which are the result of `find_secret_spans(text)`, and every known secret."""
        self._index_spans(spans)
        spans += self._index.find_spans(text, exchange_secrets)
        for pattern in self._patterns:
            spans += _find_pattern_spans(text, pattern)
        if not spans:
            return text
        spans = remove_overlaps(spans)
        tags = find_failure_tags(text, spans) if should_tag else {}
        credentials = [
            secret for secret in exchange_secrets if type(secret) is not FieldSecret and is_searchable_secret(secret)
        ]
        edits = []
        for span in spans:
            replacement = self._build_replacement(span, credentials)
            if span.secret in tags and not is_masked(span.secret):
                replacement = append_failure_tags(replacement, tags[span.secret])
            edits.append((span.start, span.end, replacement))
            if pseudonyms is not None:
                pseudonyms[span.secret] = replacement
        return _apply_edits(text, edits)

    def mask_truncated_end(self, text: str, exchange_secrets: Iterable[str]) -> str:
        """Mask the prefix of a secret at the end of `text`, which is truncated and otherwise already masked."""
        if "/" in text and (span := find_truncated_userinfo(text)):
            return text[: span.start] + self.get_pseudonym(span.secret)
        for secret in exchange_secrets:
            if secret[:MIN_SEARCHABLE_CHARS] not in text:
                continue
            end = len(text.rstrip())
            start = text.rfind(secret[:MIN_SEARCHABLE_CHARS], max(0, end - len(secret)))
            if start >= 0 and secret.startswith(text[start:end]) and is_searchable_secret(text[start:end]):
                return text[:start] + self.get_pseudonym(text[start:end]) + text[end:]
        return text

    def mask_header(self, name: str, value: str, exchange_secrets: Sequence[str] = ()) -> str:
        if is_secret_header(name):
            return _apply_edits(
                value,
                [(span.start, span.end, self.get_pseudonym(span.secret)) for span in find_header_spans(name, value)],
            )
        if name.startswith(PARAM_HEADER_PREFIX) or name == "mcp-name":
            secrets = {
                str(secret): self.get_pseudonym(secret) for secret in exchange_secrets if type(secret) is FieldSecret
            }
            return self.mask_param_header(name, value, exchange_secrets, secrets)
        return self.mask_text(value, exchange_secrets)

    def mask_param_header(
        self, name: str, value: str, exchange_secrets: Sequence[str], pseudonyms: dict[str, str], body: str = ""
    ) -> str:
        """Mask a header that repeats a body value. `pseudonyms` and `body` are the outputs of `mask_payload`."""
        decoded = value
        if wrapper_match := _BASE64_WRAPPER.fullmatch(value):
            with suppress(ValueError):
                decoded = base64.b64decode(wrapper_match[1], validate=True).decode()
        masked = self.mask_payload(decoded, exchange_secrets)
        if name.startswith(PARAM_HEADER_PREFIX):
            masked = pseudonyms.get(decoded) or pseudonyms.get(masked, masked)
            if (
                masked == decoded
                and is_secret_header(name.removeprefix(PARAM_HEADER_PREFIX))
                and not _contains_value(body, decoded)
            ):
                masked = self.get_pseudonym(decoded)
            if body and not decoded.isascii() and masked in pseudonyms.values() and decoded not in pseudonyms:
                # The Latin-1 reading of an argument differs from it, so it must not share its pseudonym.
                masked = self.get_pseudonym(ascii(decoded))
        if masked == decoded:
            return value
        if decoded is value and "-fails-" not in masked and PSEUDONYM.fullmatch(masked) and get_failure_tags(value):
            masked = append_failure_tags(masked, get_failure_tags(value))  # a value that the body does not repeat
        return (
            masked if decoded is value else f"=?base64?{base64.b64encode(masked.encode(errors='replace')).decode()}?="
        )

    def _build_replacement(self, span: Span, credentials: list[str]) -> str:
        """Return the pseudonym for `span`. An embedded credential keeps its own pseudonym, so rules recognize it."""
        if span.is_number:
            return self.get_pseudonym(span.secret, is_number=True)
        secret = span.secret
        if secret not in credentials:
            for credential in credentials:
                if credential in secret:
                    secret = secret.replace(credential, self.get_pseudonym(credential))
        return "".join(map(self.get_pseudonym, PSEUDONYM.split(secret)))


def _find_pattern_spans(text: str, pattern: re.Pattern[str]) -> Iterator[Span]:
    """Yield the matches of the user-defined `pattern` in `text`, outside pseudonyms."""
    if not pattern.search(text):
        return
    offset = 0
    for index, segment in enumerate(PSEUDONYM.split(text)):
        position = len(segment) if index % 2 else 0
        while position < len(segment) and (match := pattern.search(segment, position)):
            value = _VALUE.match(segment, *match.span(1 if match.lastindex and match[1] else 0))
            assert value is not None
            if value[1]:
                yield Span(offset + value.start(1), offset + value.end(1), value[1], value[1].isdigit())
            position = max(value.end(), match.start() + 1)
        offset += len(segment)


@lru_cache(256)
def _compile_secret_ends(secret: str) -> BytesAhoCorasick:
    """Return an automaton for the first and last characters of `secret`. It is several times faster than `find`."""
    ends = secret[:MIN_SEARCHABLE_CHARS].encode(), secret[-MIN_SEARCHABLE_CHARS:].encode()
    return BytesAhoCorasick(ends, MatchKind.LeftmostFirst, Implementation.NoncontiguousNFA)


def _find_fragments(text: str, secret: str) -> Iterator[Span]:
    """Yield prefixes of `secret` that end a string or line, and suffixes that start one."""
    prefix, suffix = secret[:MIN_SEARCHABLE_CHARS], secret[-MIN_SEARCHABLE_CHARS:]
    if prefix not in text and suffix not in text:
        return
    for match in _FRAGMENT_RUN.finditer(text):
        run = match[0]
        start = run.find(prefix, max(0, len(run) - len(secret)))
        if start >= 0 and secret.startswith(run[start:]) and is_random_looking(run[start:]):
            yield Span(match.start() + start, match.end(), run[start:])
        end = run.rfind(suffix, 0, len(secret)) + len(suffix)
        if end >= len(suffix) and secret.endswith(run[:end]) and is_random_looking(run[:end]):
            yield Span(match.start(), match.start() + end, run[:end])


def mask_standalone(text: str) -> str:
    """Mask `text` outside an audit, for example in an error message about an option."""
    masker = Masker()
    for url in _URL.findall(text):
        masker.learn_headers({}, url)
    return masker.mask_payload(text)


def find_field_secrets(raw: bytes) -> list[str]:
    """Return the values of the secret-named fields in `raw`, for use as `exchange_secrets`."""
    key = (len(raw), hash(raw)) if len(raw) >= MIN_CACHED_BYTES else None
    if (secrets := _recent_field_secrets.get(key)) is None:
        spans = find_secret_spans_in_bytes(raw, "replace")
        secrets = tuple(dict.fromkeys(FieldSecret(span.secret) for span in spans)) if spans else ()
        if key is not None and sum(map(len, secrets)) <= _MAX_RECENT_SECRET_CHARS:
            if len(_recent_field_secrets) >= _MAX_RECENT_MESSAGES:
                _recent_field_secrets.clear()
            _recent_field_secrets[key] = secrets
    return list(secrets)


def _contains_value(body: str, value: str) -> bool:
    return value in body or json.dumps(value)[1:-1] in body or json.dumps(value, ensure_ascii=False)[1:-1] in body


def _apply_edits(text: str, edits: list[tuple[int, int, str]]) -> str:
    segments: list[str] = []
    offset = 0
    for start, end, replacement in edits:
        segments += text[offset:start], replacement
        offset = end
    return "".join([*segments, text[offset:]])
