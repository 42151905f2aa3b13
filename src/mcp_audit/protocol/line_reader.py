"""Splits a pipe into one message per line, and detects a message that spans several lines."""

import re
from collections.abc import Callable
from typing import Any

from mcp_audit.protocol.calls import UnreadablePayload
from mcp_audit.protocol.revisions import METHODS
from mcp_audit.wire.unaudited import UnauditedReason

_JSON_START = re.compile(rb'\s*(?:\[\s*)?(?:\{\s*(?:"|$)|$)')
_ESCAPE = re.compile(rb"\\.")
_MAX_PENDING_LINES = 100_000

type Payloads = list[tuple[bytes, Any]]


class LineReader:
    """Returns each payload with its JSON value, or with an UnreadablePayload if it is not JSON-RPC."""

    def __init__(self, max_bytes: int, parse: Callable[[bytes], Any], is_misaligned: bool = False) -> None:
        self._is_misaligned = is_misaligned  # the first line is dropped unless it is a complete message
        self._max_bytes = max_bytes
        self._parse = parse
        self._line_chunks: list[bytes] = []  # of the line that has not ended
        self._line_bytes = 0
        self._pending_lines: list[bytes] = []  # lines that open more brackets than they close
        self._pending_bytes = 0
        self._depth = 0
        self._is_in_string = False

    def feed(self, data: bytes) -> Payloads:
        *line_ends, rest = data.split(b"\n")
        payloads: Payloads = []
        for end in line_ends:
            if self._line_bytes + len(end) <= self._max_bytes:
                payloads += self._process_line(b"".join([*self._line_chunks, end]))
            else:
                payloads += [
                    *self.flush(),
                    (b"", UnreadablePayload(limit_reason=UnauditedReason.MESSAGE_SIZE_LIMIT)),
                ]
            self._line_chunks, self._line_bytes = [], 0
        self._line_bytes += len(rest)
        if rest and self._line_bytes <= self._max_bytes:
            self._line_chunks.append(rest)
        return payloads

    def flush(self) -> Payloads:
        """Return the pending lines as one payload, and clear them."""
        pending_lines, self._pending_lines, self._pending_bytes, self._depth, self._is_in_string = (
            self._pending_lines,
            [],
            0,
            0,
            False,
        )
        return [(b"\n".join(pending_lines), self._parse_message(b" ".join(pending_lines)))] if pending_lines else []

    def _process_line(self, line: bytes) -> Payloads:
        value = self._parse_message(line)
        if self._is_misaligned:
            self._is_misaligned = False
            if type(value) is UnreadablePayload:
                return []
        if self._pending_lines and type(value) is dict and "jsonrpc" in value and not line[:1].isspace():
            return [*self.flush(), (line, value)]
        if not self._pending_lines and not (
            type(value) is UnreadablePayload and line.strip() and _JSON_START.match(line)
        ):
            return [(line, value)]
        self._pending_lines.append(line)
        self._pending_bytes += len(line)
        parts = _ESCAPE.sub(b"", line).split(b'"')
        unquoted = b"".join(parts[self._is_in_string :: 2])
        self._is_in_string ^= len(parts) % 2 == 0
        self._depth += unquoted.count(b"{") + unquoted.count(b"[") - unquoted.count(b"}") - unquoted.count(b"]")
        should_flush = (
            self._depth <= 0 or self._pending_bytes > self._max_bytes or len(self._pending_lines) >= _MAX_PENDING_LINES
        )
        return self.flush() if should_flush else []

    def _parse_message(self, raw: bytes) -> Any:
        value = self._parse(raw)
        if (
            type(value) is UnreadablePayload
            or _is_message(value)
            or (type(value) is list and any(map(_is_message, value)))
        ):
            return value
        return UnreadablePayload("it is JSON of another kind")


def _is_message(value: Any) -> bool:
    """Return whether `value` is intended as JSON-RPC, even if invalid, and is not a structured log line."""
    if type(value) is not dict:
        return False
    if "jsonrpc" in value or (type(method := value.get("method")) is str and method in METHODS):
        return True
    return "id" in value and ("result" in value or "error" in value) and len(value) == 2
