"""Queries on an index of calls. index_builder.py has its schema."""

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mcp_audit.audit.call_statistics import StatisticsRow, build_statistics_row
from mcp_audit.audit.call_summary import SUBSCRIPTION_METHOD, CallSummary
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.history.index_cache import open_cached_index, open_temporary_index

_SELECT_SUMMARIES = """
SELECT calls.id, started_at, duration_seconds, server, sender, session, client, address, credential, method, tool,
    status, is_failed, nullif(http_status, 0), request_bytes, response_bytes
FROM calls NOT INDEXED
CROSS JOIN targets ON targets.id = target_id CROSS JOIN callers ON callers.id = caller_id
WHERE {condition} ORDER BY started_at, calls.rowid
"""
_SELECT_TOTALS_BY_TARGET = """
SELECT target_id, server, method, tool, count, error_count, total_bytes, max_bytes FROM (
    SELECT target_id, count(*) AS count, sum(is_failed) AS error_count, sum(response_bytes) AS total_bytes,
        max(response_bytes) AS max_bytes
    FROM calls INDEXED BY calls_by_duration WHERE {condition} GROUP BY target_id
) JOIN targets ON targets.id = target_id ORDER BY server, count DESC, method, tool
"""
_CLIENT_CONDITION = "instr(lower(client), lower(?)) OR address = ? OR session = ? OR credential = ?"

type _Condition = tuple[str, list[Any]]  # SQL and its parameters


@dataclass(frozen=True, slots=True)
class CallFilter:
    """A call must match every field that is set, and any one value of a sequence."""

    tools: Sequence[str] = ()  # `*` matches any text
    methods: Sequence[str] = ()
    servers: Sequence[str] = ()
    clients: Sequence[str] = ()
    since: float | None = None
    until: float | None = None
    is_failed: bool = False
    slower_than_seconds: float | None = None


class CallIndex:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        call_count, first_started_at, last_started_at = self._execute("SELECT * FROM totals").fetchone()
        self.call_count: int = call_count  # in the files, so including those that do not contain the search text
        self.time_range: tuple[float, float] = first_started_at, last_started_at

    def list_notes(self) -> list[str]:
        return [text for (text,) in self._execute("SELECT text FROM notes")]

    def iterate_calls(self, call_filter: CallFilter, limit: int | None = None) -> Iterator[CallSummary]:
        """Yield the matching calls, oldest first. With `limit`, yield only that many of the latest."""
        condition, parameters = _join_conditions(
            [*_list_target_conditions(call_filter), *_list_call_conditions(call_filter)]
        )
        if limit is not None:
            # Calls are stored nearly in start order, so the reverse scan rarely replaces one of the latest rows.
            rows = f"SELECT rowid AS row_id, started_at FROM calls NOT INDEXED WHERE {condition} ORDER BY rowid DESC"
            condition = f"calls.rowid IN (SELECT row_id FROM ({rows} LIMIT -1) ORDER BY started_at DESC LIMIT ?)"
            parameters.append(limit)
        return self._select_summaries(condition, parameters)

    def get_call(self, id_prefix: str) -> CallSummary:
        """Return the call whose ID is, or uniquely begins with, `id_prefix`. Otherwise raise UserError."""
        id_prefix = id_prefix.strip().lower()
        condition = "calls.rowid IN (SELECT rowid FROM calls WHERE id GLOB ? ORDER BY id LIMIT 2)"
        matches = list(self._select_summaries(condition, [_to_glob(id_prefix).replace("*", "[*]") + "*"]))
        if not matches:
            raise UserError(f"no call has the ID {id_prefix!r}; `mcp-audit calls` lists the IDs")
        matches = [call for call in matches if call.id == id_prefix] or matches
        if len(matches) > 1 and matches[0].id != id_prefix:
            raise UserError(f"several IDs begin with {id_prefix!r}, such as {matches[0].id} and {matches[1].id}")
        return matches[0]

    def iterate_statistics(self, call_filter: CallFilter) -> Iterator[StatisticsRow]:
        """Yield the rows by server, and then by descending count. Their percentiles are exact."""
        call_conditions = _list_call_conditions(call_filter)
        condition, parameters = _join_conditions([*_list_target_conditions(call_filter), *call_conditions])
        for row in self._execute(_SELECT_TOTALS_BY_TARGET.format(condition=condition), parameters):
            target_id, server, method, tool, count, error_count, total_bytes, max_bytes = row
            target_condition = _join_conditions([("target_id = ?", [target_id]), *call_conditions])
            get_duration = partial(self._select_duration, target_condition, count)
            yield build_statistics_row((server, method, tool), count, error_count, total_bytes, max_bytes, get_duration)

    def _select_duration(self, condition: _Condition, count: int, rank: int) -> float:
        query = (
            f"SELECT duration_seconds FROM calls INDEXED BY calls_by_duration WHERE {condition[0]} "
            "ORDER BY duration_seconds DESC LIMIT 1 OFFSET ?"
        )
        return float(self._execute(query, [*condition[1], count - rank]).fetchone()[0])

    def _select_summaries(self, condition: str, parameters: list[Any]) -> Iterator[CallSummary]:
        for row in self._execute(_SELECT_SUMMARIES.format(condition=condition), parameters):
            summary = CallSummary(*row)
            summary.is_failed = bool(summary.is_failed)
            yield summary


@contextmanager
def open_call_index(
    paths: Sequence[Path], settings: Settings, add_note: Callable[[str], None], search_text: str | None = None
) -> Iterator[CallIndex]:
    """Yield the index of `paths`. With `search_text`, read the files again and index only the calls that contain it."""

    def build(connection: sqlite3.Connection) -> None:
        from mcp_audit.history.index_builder import build_index

        build_index(connection, paths, settings, search_text)

    opener = open_cached_index(paths, settings, build, add_note) if search_text is None else open_temporary_index(build)
    with opener as connection:
        index = CallIndex(connection)
        for note in index.list_notes():
            add_note(note)
        yield index


def _to_glob(pattern: str) -> str:
    """Return the GLOB pattern in which only the `*` of `pattern` is special."""
    return re.sub(r"[\[?]", r"[\g<0>]", _make_encodable(pattern))


def _make_encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _match_any(id_column: str, table: str, condition: str, values: Sequence[str]) -> _Condition:
    alternatives = " OR ".join([condition] * len(values))
    parameters = [_make_encodable(value) for value in values for _ in range(condition.count("?"))]
    return f"{id_column} IN (SELECT id FROM {table} WHERE {alternatives})", parameters


def _list_target_conditions(call_filter: CallFilter) -> list[_Condition]:
    conditions = [
        _match_any("target_id", "targets", condition, values)
        for condition, values in (
            ("tool GLOB ?", list(map(_to_glob, call_filter.tools))),
            ("method GLOB ?", list(map(_to_glob, call_filter.methods))),
            ("instr(lower(server), lower(?))", call_filter.servers),
        )
        if values
    ]
    if call_filter.slower_than_seconds is not None and not call_filter.methods:
        conditions.append(_match_any("target_id", "targets", "method != ?", [SUBSCRIPTION_METHOD]))
    return conditions


def _list_call_conditions(call_filter: CallFilter) -> list[_Condition]:
    conditions: list[_Condition] = [
        (condition, [value])
        for condition, value in (
            ("started_at >= ?", call_filter.since),
            # Times are printed in truncated milliseconds, and a call's printed time must select it.
            ("started_at < ?", None if call_filter.until is None else call_filter.until + 0.001),
            ("duration_seconds > ?", call_filter.slower_than_seconds),
            ("is_failed = ?", 1 if call_filter.is_failed else None),
        )
        if value is not None
    ]
    if call_filter.clients:
        conditions.append(_match_any("caller_id", "callers", _CLIENT_CONDITION, call_filter.clients))
    return conditions


def _join_conditions(conditions: list[_Condition]) -> _Condition:
    return " AND ".join(sql for sql, _ in conditions) or "1", [value for _, values in conditions for value in values]
