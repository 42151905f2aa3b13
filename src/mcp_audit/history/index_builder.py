"""Reads input files without running rules, and writes the summary of each call to an index."""

import math
import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from mcp_audit.audit.call_summary import CallSummary, watch_calls
from mcp_audit.audit.engine import Audit
from mcp_audit.audit.evidence import ANONYMOUS_SESSION_PREFIX
from mcp_audit.audit.factory import create_audit
from mcp_audit.capture.files import is_recording, read_observations
from mcp_audit.capture.progress import show_read_progress
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.history.plain_calls import PlainCallReader
from mcp_audit.history.text_search import TextSearch
from mcp_audit.protocol.call_record import CallRecord
from mcp_audit.reports.escaping import escape_control_characters, format_count
from mcp_audit.rules.registry import RuleSet
from mcp_audit.util.gc_tuning import tune_gc
from mcp_audit.wire.unaudited import describe_reason

_BATCH_ROWS = 1000
_MAX_CACHED_IDS = 10_000
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE targets (id INTEGER PRIMARY KEY, server TEXT, method TEXT, tool TEXT);
CREATE INDEX targets_by_name ON targets (server, method, tool);
CREATE TABLE callers (id INTEGER PRIMARY KEY, sender TEXT, session TEXT, client TEXT, address TEXT, credential TEXT);
CREATE TABLE calls (
    id TEXT, started_at REAL, duration_seconds REAL, target_id INTEGER, caller_id INTEGER,
    status TEXT, is_failed INTEGER, http_status INTEGER, request_bytes INTEGER, response_bytes INTEGER
);
CREATE TABLE notes (text TEXT);
CREATE TABLE totals (call_count INTEGER, first_started_at REAL, last_started_at REAL);
"""
# It has every column that `stats` reads, and its order gives a percentile without a sort.
_DURATION_INDEX = """
CREATE INDEX calls_by_duration ON calls (target_id, duration_seconds, is_failed, response_bytes, started_at, caller_id)
"""


class _IndexWriter:
    def __init__(self, connection: sqlite3.Connection, search: TextSearch | None) -> None:
        self._connection, self._search = connection, search
        self.pending_summaries: list[CallSummary] = []
        self._get_target_id = lru_cache(_MAX_CACHED_IDS)(self._find_or_insert_target)
        self._get_caller_id = lru_cache(_MAX_CACHED_IDS)(self._insert_caller)
        self._call_count, self._first_started_at, self._last_started_at = 0, math.inf, 0.0
        connection.executescript(_SCHEMA)

    def add_call(self, summary: CallSummary, record: CallRecord) -> None:
        """Buffer `summary`. This must not write, because the audit catches the exceptions of its listeners."""
        self._call_count += 1
        if summary.started_at < self._first_started_at:
            self._first_started_at = summary.started_at
        if summary.started_at > self._last_started_at:
            self._last_started_at = summary.started_at
        if self._search is None or self._search.matches_call(summary, record):
            self.pending_summaries.append(summary)

    def flush_summaries(self) -> None:
        get_target_id, get_caller_id = self._get_target_id, self._get_caller_id
        rows = [
            (
                call.id,
                call.started_at,
                call.duration_seconds,
                get_target_id(call.server, call.method, call.tool),
                get_caller_id(call.sender, call.session, call.client, call.address, call.credential),
                call.status,
                int(call.is_failed),
                call.http_status or 0,  # sqlite3 binds None and bool several times slower than int
                call.request_bytes,
                call.response_bytes,
            )
            for call in self.pending_summaries
        ]
        self._connection.executemany("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self.pending_summaries.clear()

    def finish_index(self, notes: list[str]) -> None:
        self.flush_summaries()
        totals = self._call_count, min(self._first_started_at, self._last_started_at), self._last_started_at
        self._connection.execute("INSERT INTO totals VALUES (?, ?, ?)", totals)
        self._connection.executemany(
            "INSERT INTO notes VALUES (?)", [(escape_control_characters(note),) for note in notes]
        )
        self._connection.execute(_DURATION_INDEX)
        self._connection.commit()

    def _find_or_insert_target(self, *names: str | None) -> int | None:
        execute = self._connection.execute
        row = execute("SELECT id FROM targets WHERE server = ? AND method = ? AND tool IS ?", names).fetchone()
        return row[0] if row else execute("INSERT INTO targets VALUES (NULL, ?, ?, ?)", names).lastrowid

    def _insert_caller(self, sender: str, session: str, *labels: str) -> int | None:
        """A caller that was evicted from the cache gets a second row, which no query can distinguish."""
        if session.startswith(ANONYMOUS_SESSION_PREFIX):  # its serial number differs in an audit that has rules
            session = ""
        values = sender, session, *labels
        return self._connection.execute("INSERT INTO callers VALUES (NULL, ?, ?, ?, ?, ?)", values).lastrowid


def build_index(
    connection: sqlite3.Connection, paths: Sequence[Path], settings: Settings, search_text: str | None = None
) -> None:
    """Write the calls in `paths` to the empty database `connection`: all, or those that contain `search_text`."""
    audit = create_audit(settings, rules=RuleSet({}, ()))
    writer = _IndexWriter(connection, None if search_text is None else TextSearch(audit, search_text))
    watch_calls(audit, writer.add_call)
    feed = PlainCallReader(audit).feed if search_text is None and all(map(is_recording, paths)) else audit.feed
    context, pending_summaries = audit.context, writer.pending_summaries
    tune_gc()
    with show_read_progress(paths) as opener:
        for observation in read_observations(paths, context.add_note, opener, context.recording_failures.append):
            feed(observation)
            if len(pending_summaries) >= _BATCH_ROWS:
                writer.flush_summaries()
    if not audit.tracker.exchange_count:
        raise UserError("no MCP traffic was seen")
    writer.finish_index(_list_notes(audit))


def _list_notes(audit: Audit) -> list[str]:
    """Return the masked reasons why the index may lack calls."""
    context = audit.context
    notes = [
        *context.notes,
        *context.recording_failures,
        *(
            f"calls may be missing: {describe_reason(reason)} ({format_count(count, 'time')})"
            for reason, count in context.unaudited.items()
        ),
        *(f"calls may be missing: internal error in {name}: {error}" for name, error in audit.internal_errors.items()),
    ]
    return [audit.masker.mask_text(note) for note in notes]
