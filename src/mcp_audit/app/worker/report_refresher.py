"""Rewrites the report files while a live audit runs."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from mcp_audit.audit.snapshot import take_snapshot
from mcp_audit.errors import UserError
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.model import Report
from mcp_audit.reports.output import is_stream, write_reports
from mcp_audit.util.clock import get_time

_MIN_INTERVAL_SECONDS = 3.0  # unless there is a new finding or fault
_IDLE_TO_WORK_RATIO = 30  # so that a large report takes about 3% of the time


class ReportRefresher:
    def __init__(
        self,
        reporter: Reporter,
        paths: Sequence[Path],
        on_report: Callable[[Report], None],
        warn: Callable[[str], None],
    ) -> None:
        self._reporter, self._paths, self._on_report, self._warn = reporter, paths, on_report, warn
        self._major_state: object = None
        self._minor_state: object = None
        self._refreshed_at = self._idle_until = 0.0
        self._write_task: asyncio.Task[None] | None = None

    def refresh_if_due(self) -> None:
        if get_time() < self._idle_until or (self._write_task is not None and not self._write_task.done()):
            return
        major_state, minor_state = self._get_states()
        is_due = minor_state != self._minor_state and get_time() - self._refreshed_at >= _MIN_INTERVAL_SECONDS
        if is_due or major_state != self._major_state:
            self._major_state, self._minor_state, self._refreshed_at = major_state, minor_state, get_time()
            self._write_task = asyncio.create_task(self._write_files())

    async def wait_for_write(self) -> None:
        if self._write_task is not None:
            await self._write_task

    async def _write_files(self) -> None:
        report = self._reporter.build_report()
        self._on_report(report)
        try:
            await asyncio.to_thread(write_reports, report, [path for path in self._paths if not is_stream(path)])
        except UserError as error:
            self._warn(str(error))
        self._idle_until = get_time() + _IDLE_TO_WORK_RATIO * (get_time() - self._refreshed_at)

    def _get_states(self) -> tuple[object, object]:
        """Return two values: one changes with a new finding or fault, the other whenever the report would."""
        snapshot = take_snapshot(self._reporter.audit)
        outcomes = [fault.outcome.result for fault in snapshot.faults]
        counts = snapshot.totals, snapshot.active_exchange_count
        violation_count = sum(finding.count for finding in snapshot.findings)
        gaps = len(snapshot.recording_failures), sum(snapshot.unaudited_counts.values())
        return (len(snapshot.findings), len(outcomes)), (counts, violation_count, outcomes, gaps)
