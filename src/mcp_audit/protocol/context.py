"""State that the whole audit shares: limits, deadlines and the current time."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from mcp_audit.config.limits import Deadlines, Limits
from mcp_audit.protocol.rule_state import StateGetter, create_state_getter
from mcp_audit.util.bounded_cache import BoundedCache

_MAX_NOTES = 100


@dataclass(slots=True)
class Context:
    limits: Limits
    deadlines: Deadlines
    # Called as emit(topic, subject) for each protocol event. hooks.py lists the topics.
    emit: Callable[[tuple[Hashable, ...], Any], None]
    now: float = 0.0
    unaudited: Counter[str] = field(default_factory=Counter)  # by reason
    notes: list[str] = field(default_factory=list)
    recording_failures: list[str] = field(default_factory=list)  # why a recording ends before its run does
    next_id: Callable[[], int] = field(default_factory=lambda: count(1).__next__)
    # Rule state per call or per message. Begin each key with a name and a session's serial number.
    rule_cache: BoundedCache[Any] = field(init=False)
    state: StateGetter = field(default_factory=create_state_getter)  # audit-wide

    def __post_init__(self) -> None:
        self.rule_cache = BoundedCache(self.limits.remembered)

    def add_note(self, text: str) -> None:
        """Add `text`, a remark that is not a violation, to the report. Ignore duplicates."""
        if text not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(text)
