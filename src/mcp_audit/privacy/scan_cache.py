"""The secret spans of large messages that the audit has scanned, so that the redactor need not scan them again."""

from collections.abc import Iterator

from mcp_audit.privacy.detection import find_secret_spans_in_bytes, find_triggers
from mcp_audit.privacy.escapes import Span, decode_losslessly

MIN_CACHED_BYTES = 2048  # for a shorter message, a scan is as fast as a lookup
_MAX_TOTAL_BYTES = 16 << 20
_SPAN_OVERHEAD_BYTES = 200
_KEY_BYTES = 64

type _Key = tuple[int, bytes, bytes]


def _make_key(data: bytes, start: int, end: int) -> _Key:
    return end - start, data[start : start + _KEY_BYTES], data[end - _KEY_BYTES : end]


def _find_long_lines(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each line of at least MIN_CACHED_BYTES, without an SSE field name."""
    start = 0
    while start + MIN_CACHED_BYTES <= len(data):
        if (newline := data.rfind(b"\n", start, start + MIN_CACHED_BYTES)) < 0:
            if (newline := data.find(b"\n", start)) < 0:
                newline = len(data)
            if data.startswith(b"data:", start):
                start += len(b"data:") + data.startswith(b"data: ", start)
            yield start, newline - data.endswith(b"\r", 0, newline)
        start = newline + 1


class ScanCache:
    """Bounded by bytes. An entry is removed when it is used."""

    def __init__(self) -> None:
        self._entries: dict[_Key, tuple[bytes, list[Span], int]] = {}
        self._total_bytes = 0

    def add_message(self, raw: bytes, spans: list[Span]) -> None:
        """Store the `spans` of the complete JSON message `raw`."""
        size_bytes = len(raw) + sum(_SPAN_OVERHEAD_BYTES + len(span.secret) for span in spans)
        if size_bytes > _MAX_TOTAL_BYTES:
            return
        self._pop_entry(key := _make_key(raw, 0, len(raw)))
        self._entries[key] = raw, spans, size_bytes
        self._total_bytes += size_bytes
        while self._total_bytes > _MAX_TOTAL_BYTES:
            self._pop_entry(next(iter(self._entries)))

    def find_spans(self, data: bytes) -> list[Span]:
        """Like `find_secret_spans_in_bytes`. Stored spans are used only if no trigger occurs outside their messages."""
        if (whole_spans := self._pop_spans(data, 0, len(data))) is not None:
            return whole_spans
        spans: list[Span] = []
        remainder: list[bytes] = []
        position = counted_bytes = character_count = 0
        for start, end in _find_long_lines(data):
            if (message_spans := self._pop_spans(data, start, end)) is None:
                continue
            remainder.append(data[position:start])
            position = end
            if message_spans:
                character_count += len(decode_losslessly(data[counted_bytes:start]))
                counted_bytes = start
                spans += [
                    span._replace(start=character_count + span.start, end=character_count + span.end)
                    for span in message_spans
                ]
        if not remainder or find_triggers(b"{}".join([*remainder, data[position:]])):
            return find_secret_spans_in_bytes(data)
        return spans

    def _pop_spans(self, data: bytes, start: int, end: int) -> list[Span] | None:
        entry = self._pop_entry(_make_key(data, start, end))
        return entry[1] if entry is not None and data.startswith(entry[0], start) else None

    def _pop_entry(self, key: _Key) -> tuple[bytes, list[Span], int] | None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._total_bytes -= entry[2]
        return entry
