"""Distinguishes an HTTP/1 client that has half-closed its connection from one that has disconnected.

Both send a FIN, but only a closed socket answers data with a TCP reset. So the proxy probes with bytes that the client
can take as part of its response: the start of the status line, or leading zeros of the next chunk size.
"""

import asyncio
import time
from typing import Literal

from mcp_audit.transports import socket_options

# What the client expects next. In the last two, no probe is possible.
type ResponsePosition = Literal["status-line", "chunk-size", "event-stream", "content"]

_STATUS_LINE_PREFIX = b"HTTP/1."
_MAX_PROBE_COUNT = len(_STATUS_LINE_PREFIX)  # a TCP forwarder passes a reset on only after a second write
_FIRST_POLL_SECONDS = 0.002
_POLL_BACKOFF_FACTOR = 4
_MAX_POLL_SECONDS = 0.5
_UNPROBED_TIMEOUT_SECONDS = 2.0


class HalfCloseDetector:
    """Create it at the client's EOF. In each poll, write `take_probe`, then call `is_disconnected`."""

    def __init__(self, transport: asyncio.Transport | None) -> None:
        self._transport = transport
        self._eof_at = time.monotonic()
        self._poll_seconds = _FIRST_POLL_SECONDS
        self._probe_count = 0
        self._sent_prefix = b""
        self._has_written = False

    def take_probe(self, position: ResponsePosition) -> bytes:
        if position not in ("status-line", "chunk-size") or self._probe_count >= _MAX_PROBE_COUNT:
            return b""
        self._probe_count += 1
        self._has_written = True
        if position == "chunk-size":
            return b"0"
        self._sent_prefix = _STATUS_LINE_PREFIX[: len(self._sent_prefix) + 1]
        return self._sent_prefix[-1:]

    def remove_sent_prefix(self, data: bytes) -> bytes:
        """Return `data` without the bytes that probes have already sent. Every other write must pass through it."""
        if not data:
            return data
        prefix, self._sent_prefix, self._has_written = self._sent_prefix, b"", True
        return data.removeprefix(prefix)

    def is_disconnected(self, position: ResponsePosition) -> bool:
        """Without a write to test it, EOF is a disconnect: immediately on an event stream, where it is a signal."""
        if self._has_written:
            return socket_options.is_reset(self._transport)
        is_stalled = time.monotonic() - self._eof_at > _UNPROBED_TIMEOUT_SECONDS
        return position == "event-stream" or (is_stalled and not socket_options.count_unsent_bytes(self._transport))

    def take_poll_delay(self) -> float:
        delay = self._poll_seconds
        self._poll_seconds = min(delay * _POLL_BACKOFF_FACTOR, _MAX_POLL_SECONDS)
        return delay
