"""Counts, latency percentiles and result sizes for each server, method and tool, in bounded memory."""

import math
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate

from mcp_audit.audit.call_summary import CallSummary, is_failed_call, mask_label
from mcp_audit.audit.engine import Audit
from mcp_audit.audit.evidence import find_exchange_secrets
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord

OTHER_LABEL = "(other)"  # the server and method of the row for all calls beyond MAX_GROUPS
MAX_GROUPS = 1000
_MAX_EXACT_DURATIONS = 1000  # for each group; beyond it, percentiles come from a histogram
_MAX_CACHED_CHARS = 1000
_MIN_DURATION_SECONDS = 1e-6
_BUCKETS_PER_E_FOLD = 50  # a bucket is 2% wide, so its midpoint is within 1% of each of its values

type GroupKey = tuple[str, str, str | None]  # server, method and tool


@dataclass(frozen=True, slots=True)
class StatisticsRow:
    """The finished calls of one server, method and tool. Percentiles are nearest-rank, over calls of any status."""

    server: str
    method: str
    tool: str | None
    count: int
    error_count: int
    error_rate: float
    p50_seconds: float
    p95_seconds: float
    p99_seconds: float
    max_seconds: float
    mean_response_bytes: int
    max_response_bytes: int


def build_statistics_row(
    key: GroupKey,
    count: int,
    error_count: int,
    total_response_bytes: int,
    max_response_bytes: int,
    get_duration: Callable[[int], float],
) -> StatisticsRow:
    """`get_duration` returns the duration with a given rank, from 1 (the shortest) to `count`."""
    p50, p95, p99, maximum = (round(get_duration(-(-count * percent // 100)), 6) for percent in (50, 95, 99, 100))
    error_rate, mean_bytes = round(error_count / count, 6), round(total_response_bytes / count)
    return StatisticsRow(*key, count, error_count, error_rate, p50, p95, p99, maximum, mean_bytes, max_response_bytes)


def sort_statistics(rows: Iterable[StatisticsRow]) -> list[StatisticsRow]:
    return sorted(rows, key=lambda row: (row.server, -row.count, row.method, row.tool or ""))


def merge_statistics(rows: Iterable[StatisticsRow]) -> list[StatisticsRow]:
    """Combine the rows of several runs. A percentile becomes the largest of its parts, which is an upper bound."""
    merged: dict[GroupKey, StatisticsRow] = {}
    for row in rows:
        if first := merged.get(key := (row.server, row.method, row.tool)):
            count, error_count = first.count + row.count, first.error_count + row.error_count
            total_bytes = first.count * first.mean_response_bytes + row.count * row.mean_response_bytes
            maximum_names = "p50_seconds", "p95_seconds", "p99_seconds", "max_seconds", "max_response_bytes"
            row = replace(
                row,
                count=count,
                error_count=error_count,
                error_rate=round(error_count / count, 6),
                mean_response_bytes=round(total_bytes / count),
                **{name: max(getattr(first, name), getattr(row, name)) for name in maximum_names},
            )
        merged[key] = row
    return sort_statistics(merged.values())


@dataclass(slots=True)
class _Group:
    error_count: int = 0
    total_response_bytes: int = 0
    max_response_bytes: int = 0
    durations: array[float] = field(default_factory=lambda: array("d"))  # those not yet in `buckets`
    buckets: Counter[int] = field(default_factory=Counter)
    max_bucketed_seconds: float = 0.0

    def add_call(self, duration_seconds: float, is_failed: bool, response_bytes: int) -> None:
        self.error_count += is_failed
        self.total_response_bytes += response_bytes
        if response_bytes > self.max_response_bytes:
            self.max_response_bytes = response_bytes
        self.durations.append(duration_seconds)
        if len(self.durations) > _MAX_EXACT_DURATIONS:
            self.flush_durations()

    def flush_durations(self) -> None:
        self.max_bucketed_seconds = max(self.max_bucketed_seconds, max(self.durations, default=0))
        self.buckets.update(
            [round(math.log(seconds + _MIN_DURATION_SECONDS) * _BUCKETS_PER_E_FOLD) for seconds in self.durations]
        )
        del self.durations[:]

    def build_row(self, key: GroupKey) -> StatisticsRow:
        if self.buckets:
            self.flush_durations()
            indexes = sorted(self.buckets)
            durations = [max(0, math.exp(index / _BUCKETS_PER_E_FOLD) - _MIN_DURATION_SECONDS) for index in indexes]
            durations[-1] = self.max_bucketed_seconds
            ranks = list(accumulate(self.buckets[index] for index in indexes))
        else:
            durations = sorted(self.durations)
            ranks = list(range(1, len(durations) + 1))
        return build_statistics_row(
            key,
            ranks[-1],
            self.error_count,
            self.total_response_bytes,
            self.max_response_bytes,
            lambda rank: durations[bisect_left(ranks, rank)],
        )


class CallStatistics:
    """Percentiles are exact up to 1,000 calls in a group, and within about 1% beyond that."""

    def __init__(self) -> None:
        self._groups: dict[GroupKey, _Group] = {}

    def add_summary(self, summary: CallSummary) -> None:
        group = self._get_group((summary.server, summary.method, summary.tool))
        group.add_call(summary.duration_seconds, summary.is_failed, summary.response_bytes)

    def watch_audit(self, audit: Audit) -> None:
        """Add each call that finishes in `audit`. This is cheaper than `add_summary`, because it builds no summary."""
        groups_by_unmasked_key: dict[GroupKey, _Group] = {}

        def add_record(record: CallRecord) -> None:
            call = record.call
            key = call.exchange.session.server.url, call.request.method, record.tool
            if (group := groups_by_unmasked_key.get(key)) is None:
                secrets = find_exchange_secrets(call)
                server, method, tool = (mask_label(text, secrets, audit.masker) if text else "" for text in key)
                group = self._get_group((server, method, tool or None))
                if len(groups_by_unmasked_key) >= 2 * MAX_GROUPS:
                    groups_by_unmasked_key.clear()
                if sum(len(text or "") for text in key) <= _MAX_CACHED_CHARS:
                    groups_by_unmasked_key[key] = group
            group.add_call(record.ended_at - call.request.t, is_failed_call(record), record.response_bytes)

        audit.add_listener(on.call_finished(), add_record)

    def list_rows(self) -> list[StatisticsRow]:
        """Return the rows by server, and then by descending count."""
        return sort_statistics(group.build_row(key) for key, group in self._groups.items())

    def _get_group(self, key: GroupKey) -> _Group:
        if key not in self._groups and len(self._groups) >= MAX_GROUPS:
            key = OTHER_LABEL, OTHER_LABEL, None
        return self._groups.get(key) or self._groups.setdefault(key, _Group())
