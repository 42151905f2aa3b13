"""Bounded storage for the timeline: indexed JSON rows, with cheap snapshots while rows are appended."""

from collections import deque
from dataclasses import dataclass, field

import msgspec
import orjson

from mcp_audit.reports.timeline_calls import CallRows

MAX_ROW_COUNT = 500_000
MAX_CHARACTER_COUNT = 32 << 20
_ROWS_PER_CHUNK = 2000


@dataclass(frozen=True, slots=True)
class TimelineRows:
    """Consecutive rows. Each chunk is a comma-separated sequence of JSON arrays."""

    first: int  # the index of the first row; for a full snapshot, also the number of evicted rows
    chunks: tuple[str, ...]
    title: str = ""  # in a sweep: the name of the run
    offset: float = 0  # in a sweep: the milliseconds between the start of the first run and this run
    calls: CallRows = field(default_factory=CallRows)

    def to_json(self) -> str:
        metadata = orjson.dumps({"first": self.first, "title": self.title, "offset": self.offset}).decode()
        return f'{metadata[:-1]},"calls":{self.calls.to_json()},"rows":[{",".join(self.chunks)}]}}'


def _encode_rows(rows: list[tuple[object, ...]]) -> str:
    return msgspec.json.encode(rows)[1:-1].decode()


class TimelineBuffer:
    """Joins rows into chunks to save memory, and evicts the oldest chunk beyond `max_rows` or `max_characters`."""

    def __init__(self, max_rows: int = MAX_ROW_COUNT, max_characters: int = MAX_CHARACTER_COUNT) -> None:
        self._max_rows, self._max_characters = max_rows, max_characters
        self._full_chunks: deque[str] = deque()
        self._pending_rows: list[tuple[object, ...]] = []  # encoded together, which is faster
        self._character_count = 0
        self.evicted_count = 0
        self.row_count = 0
        self.chunk_index = 0  # of the chunk that receives the next row

    def add_row(self, row: tuple[object, ...]) -> int:
        """Append `row` and return its index."""
        self._pending_rows.append(row)
        self.row_count += 1
        if len(self._pending_rows) == _ROWS_PER_CHUNK:
            self._full_chunks.append(_encode_rows(self._pending_rows))
            self._character_count += len(self._full_chunks[-1])
            self._pending_rows = []
            self.chunk_index += 1
            while self.row_count - self.evicted_count > self._max_rows or self._character_count > self._max_characters:
                self._character_count -= len(self._full_chunks.popleft())
                self.evicted_count += _ROWS_PER_CHUNK
        return self.row_count - 1

    def get_rows_since(self, start_index: int = 0, max_chunks: int | None = None) -> TimelineRows:
        """Return the rows from `start_index`, or from the start of its chunk if that chunk is full."""
        start_index = min(max(start_index, self.evicted_count), self.row_count)
        skipped_chunk_count = (start_index - self.evicted_count) // _ROWS_PER_CHUNK
        if skipped_chunk_count == len(self._full_chunks):
            pending_rows = self._pending_rows[start_index % _ROWS_PER_CHUNK :]
            return TimelineRows(start_index, (_encode_rows(pending_rows),) if pending_rows else ())
        chunks = [*self._full_chunks, _encode_rows(self._pending_rows)][skipped_chunk_count:][:max_chunks]
        return TimelineRows(self.evicted_count + skipped_chunk_count * _ROWS_PER_CHUNK, tuple(filter(None, chunks)))
