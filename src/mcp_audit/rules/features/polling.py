"""The check of a task's poll interval, which the tasks of 2025-11-25 and the tasks extension share."""

from typing import Protocol

from mcp_audit.rules import OK, Verdict, Violation

_MIN_EARLY_POLLS = 3


class PolledTask(Protocol):
    polled_at: float | None  # None if an immediate poll is justified
    early_poll_count: int  # consecutive

    @property
    def poll_interval_seconds(self) -> float | None: ...


def judge_poll(task: PolledTask | None, t: float, field_name: str) -> Verdict:
    """Record a poll at the time `t`. `field_name` is that of the interval in this revision."""
    if task is None:
        return None
    previous_poll_at, task.polled_at, interval_seconds = task.polled_at, t, task.poll_interval_seconds
    if previous_poll_at is None or not interval_seconds or t - previous_poll_at >= interval_seconds / 2:
        task.early_poll_count = 0
        return OK if previous_poll_at and interval_seconds else None
    task.early_poll_count += 1
    if task.early_poll_count < _MIN_EARLY_POLLS:
        return None
    elapsed_ms, interval_ms = (t - previous_poll_at) * 1000, interval_seconds * 1000
    return Violation(f"A task was polled after {elapsed_ms:.0f} ms; its {field_name} is {interval_ms:g}.")
