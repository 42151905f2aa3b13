"""The calls that the page lists: the newest, the failed and the slowest, with totals over time for all calls."""

import heapq
from collections import deque
from dataclasses import dataclass
from itertools import islice

import msgspec

from mcp_audit.audit.call_summary import SUBSCRIPTION_METHOD, CallSummary
from mcp_audit.reports.escaping import to_single_line

MAX_NEWEST_COUNT = 20_000
MAX_FAILED_COUNT = 5000
MAX_SLOWEST_COUNT = 1000
_MAX_BUCKET_COUNT = 1000

type _Entry = tuple[int, int, int | str, CallSummary]  # the call's index, session number, lane and summary


@dataclass(frozen=True, slots=True)
class CallRows:
    """A snapshot of a CallBuffer. page/call_store.js reads its JSON."""

    total_count: int = 0
    entries: tuple[_Entry, ...] = ()  # may contain duplicates
    buckets: tuple[tuple[float, ...], ...] = ()  # start time, count, failed count, total seconds, maximum seconds
    bucket_seconds: int = 1

    def to_json(self) -> str:
        label_indexes: dict[tuple[str, ...], int] = {}
        rows = []
        for index, session_number, lane, call in {entry[0]: entry for entry in self.entries}.values():
            labels = call.server, call.client, call.address, call.credential, call.method, call.tool or "", call.status
            label_index = label_indexes.setdefault(labels, len(label_indexes))
            times_ms = round(call.started_at * 1000, 1), round(call.duration_seconds * 1000, 1)
            outcome = call.is_failed, call.http_status, call.request_bytes, call.response_bytes
            rows.append((index, session_number, lane, call.id, label_index, *times_ms, *outcome))
        fields = {
            "total": self.total_count,
            "labels": [list(map(to_single_line, labels)) for labels in label_indexes],
            "rows": rows,
            "buckets": self.buckets,
            "bucketSeconds": self.bucket_seconds,
        }
        return msgspec.json.encode(fields).decode()


class CallBuffer:
    def __init__(self) -> None:
        self._call_count = 0
        self._newest: deque[_Entry] = deque(maxlen=MAX_NEWEST_COUNT)
        self._failed: deque[_Entry] = deque(maxlen=MAX_FAILED_COUNT)
        self._slowest: list[tuple[float, _Entry]] = []  # a min-heap
        self._buckets: dict[int, list[float]] = {}  # by start time divided by `_bucket_seconds`
        self._bucket_seconds = 1

    def add_call(self, summary: CallSummary, session_number: int, lane: int | str) -> None:
        entry = self._call_count, session_number, lane, summary
        self._call_count += 1
        self._newest.append(entry)
        if summary.is_failed:
            self._failed.append(entry)
        # The duration of a subscription is not a latency.
        seconds = 0 if summary.method == SUBSCRIPTION_METHOD else summary.duration_seconds
        if len(self._slowest) < MAX_SLOWEST_COUNT:
            heapq.heappush(self._slowest, (seconds, entry))
        elif seconds > self._slowest[0][0]:
            heapq.heapreplace(self._slowest, (seconds, entry))
        self._add_to_bucket(int(summary.started_at // self._bucket_seconds), 1, summary.is_failed, seconds, seconds)
        while len(self._buckets) > _MAX_BUCKET_COUNT:
            self._double_bucket_width()

    def get_calls_since(self, start_index: int = 0) -> CallRows:
        """Return the retained calls whose index is at least `start_index`."""
        new_count = max(0, self._call_count - start_index)
        entries = list(islice(reversed(self._newest), new_count))
        if new_count > len(entries):
            older_entries = (*self._failed, *(entry for _, entry in self._slowest))
            entries += [entry for entry in older_entries if entry[0] >= start_index]
        # Until a call is evicted, the page computes the totals from the calls.
        buckets = self._buckets if new_count and self._call_count > MAX_NEWEST_COUNT else {}
        return CallRows(
            self._call_count,
            tuple(entries),
            tuple((key * self._bucket_seconds, *totals) for key, totals in buckets.items()),
            self._bucket_seconds,
        )

    def _add_to_bucket(
        self, key: int, count: float, failed_count: float, total_seconds: float, max_seconds: float
    ) -> None:
        if (totals := self._buckets.get(key)) is None:
            totals = self._buckets[key] = [0, 0, 0, 0]
        totals[0] += count
        totals[1] += failed_count
        totals[2] += total_seconds
        if max_seconds > totals[3]:
            totals[3] = max_seconds

    def _double_bucket_width(self) -> None:
        buckets, self._buckets = self._buckets, {}
        self._bucket_seconds *= 2
        for key, totals in buckets.items():
            self._add_to_bucket(key // 2, *totals)
