"""Suppresses repeats of a log message."""

from mcp_audit.util.clock import get_time

_INTERVAL_SECONDS = 60.0
_MAX_TEXTS = 100


class RepeatFilter:
    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}

    def should_log(self, text: str) -> bool:
        """Return True at most once a minute for each `text`."""
        if get_time() - self._logged_at.get(text, 0) < _INTERVAL_SECONDS:
            return False
        if len(self._logged_at) > _MAX_TEXTS:
            self._logged_at.clear()
        self._logged_at[text] = get_time()
        return True
