"""The log output of a running proxy."""

import contextlib
import json
import queue
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Literal

from mcp_audit.util.descriptors import write_all
from mcp_audit.util.threads import start_daemon_thread

_MAX_QUEUED_LINES = 1000
_MAX_QUEUED_CALL_CHUNKS = 2000  # in addition, so that call lines cannot displace findings and warnings
_MAX_CHUNK_BYTES = 4096  # PIPE_BUF on Linux: such a write is not interleaved with those of other processes
_DROP_WARNING_INTERVAL_SECONDS = 5.0
_CLOSE_TIMEOUT_SECONDS = 2.0
_UNPREFIXED_EVENTS = ("finding", "summary", "mitmproxy")


def create_line_writer(descriptor: int) -> Callable[[str], None]:
    """The writer bypasses Python's buffers, whose locks a blocked thread would still hold at exit."""
    return lambda text: write_all(descriptor, f"{text}\n".encode(errors="replace"))


def format_json_line(text: str, event: str, **fields: object) -> str:
    return json.dumps({"time": datetime.now(UTC).isoformat(), "event": event, "text": text, **fields})


class Console:
    """Writes from its own thread, so a blocked or closed output loses lines and never delays traffic."""

    def __init__(self, write_line: Callable[[str], None], log_format: Literal["text", "json"] = "text") -> None:
        self.log_format = log_format
        self._write_line = write_line
        self._lines: queue.Queue[str | None] = queue.Queue(_MAX_QUEUED_LINES + _MAX_QUEUED_CALL_CHUNKS)
        self._dropped_call_count = 0
        self._thread = start_daemon_thread(self._write_lines)

    def log(self, text: str, event: str = "note", **fields: object) -> None:
        """`text` and `fields` must already be masked and escaped."""
        if self.log_format == "json":
            line = format_json_line(text, event, **fields)
        else:
            line = text if event in _UNPREFIXED_EVENTS else f"mcp-audit: {text}"
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    def write_call_lines(self, lines: list[str]) -> None:
        """Queue the ASCII `lines` of the call log. Those that do not fit are counted. Call it from one thread only."""
        for chunk in _split_into_chunks(lines):
            if self._lines.qsize() < _MAX_QUEUED_CALL_CHUNKS:
                with contextlib.suppress(queue.Full):
                    self._lines.put_nowait("\n".join(chunk))
                    continue
            self._dropped_call_count += len(chunk)

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _write_lines(self) -> None:
        reported_count, next_warning_at = 0, 0.0
        while (line := self._lines.get()) is not None:
            with contextlib.suppress(OSError, RuntimeError):
                self._write_line(line)
                count = self._dropped_call_count - reported_count
                if count and (self._lines.qsize() <= 1 or time.monotonic() >= next_warning_at):
                    text = f"{count} lines of the call log were dropped, because the output was read too slowly"
                    self._write_line(format_json_line(text, "calls-dropped", count=count))
                    reported_count += count
                    next_warning_at = time.monotonic() + _DROP_WARNING_INTERVAL_SECONDS


def _split_into_chunks(lines: list[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    size_bytes = 0
    for line in lines:
        if chunk and size_bytes + len(line) + 1 > _MAX_CHUNK_BYTES:
            yield chunk
            chunk, size_bytes = [], 0
        chunk.append(line)
        size_bytes += len(line) + 1
    if chunk:
        yield chunk
