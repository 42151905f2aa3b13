"""The part of a sweep that runs in the audit process, once for each run."""

from collections.abc import Sequence
from typing import NamedTuple

from mcp_audit.audit.engine import Audit
from mcp_audit.exercise.sweep.call_profiler import CallProfile, CallProfiler
from mcp_audit.exercise.sweep.hang_detector import ActivityTracker, is_hung
from mcp_audit.exercise.sweep.repro_command import ShellQuoter


class RunProfile(NamedTuple):
    duration_seconds: float
    max_pause: float
    max_idle: float
    has_open_calls: bool
    calls: dict[str, CallProfile]


class RunObserver:
    """An extension of the audit process. The sweep calls its methods remotely, `mark_start` first."""

    _activity: ActivityTracker

    def __init__(self, audit: Audit, _send_event: object) -> None:
        self._audit = audit
        self._profiler = CallProfiler(audit)

    async def mark_start(self, started_at: float) -> None:
        self._activity = ActivityTracker(self._audit, started_at)

    async def is_hung(self, baseline_pause: float, now: float) -> bool:
        return is_hung(self._audit, self._activity, baseline_pause, now)

    async def get_profile(self) -> RunProfile:
        """Return the profile of the run. Call this after the audit has stopped."""
        activity, has_open_calls = self._activity, bool(self._audit.tracker.calls.open_calls)
        activity.record_activity()
        duration_seconds = activity.last_activity_at - activity.started_at
        return RunProfile(duration_seconds, activity.max_pause, activity.max_idle, has_open_calls, self._profiler.calls)

    async def mask_text(self, text: str) -> str:
        return self._audit.masker.mask_text(text)

    async def quote_commands(self, *commands: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return each command as a shell line without credentials, and the variables that the user must set."""
        quoter = ShellQuoter(self._audit.masker)
        return [quoter.quote_command(command) for command in commands], quoter.missing_variables
