"""The properties of a session ID that rules check. A recording stores these flags instead of the ID."""

import re

from mcp_audit.privacy.timestamp_ids import is_timestamp_sequence

_MIN_ID_CHARS = 8
_MAX_COUNTER_STEP = 100  # other clients may have been given the numbers in between
_VISIBLE_ASCII = re.compile(r"[\x21-\x7e]*")
_NUMBER_FORMATS = ((re.compile(r"([0-9]{1,64})"), 10), (re.compile(r"([0-9a-fA-F]{1,64})"), 16))


def get_session_id_flags(session_id: str, previous_id: str | None) -> tuple[str, ...]:
    """Return those that apply of "invalid-characters", "empty", "short", "counting" and "timestamp".

    previous_id: the last ID that the same server issued.
    """
    if not session_id:
        return ("empty",)
    flags = {
        "invalid-characters": not _VISIBLE_ASCII.fullmatch(session_id),
        "short": len(session_id) < _MIN_ID_CHARS,
        "counting": bool(previous_id) and _is_counter_sequence(previous_id or "", session_id),
        "timestamp": bool(previous_id) and is_timestamp_sequence(previous_id or "", session_id),
    }
    return tuple(flag for flag, is_set in flags.items() if is_set)


def _is_counter_sequence(previous_id: str, session_id: str) -> bool:
    """Return whether the IDs differ only in one number, which increased by at most _MAX_COUNTER_STEP."""
    for pattern, base in _NUMBER_FORMATS:
        old, new = pattern.split(previous_id), pattern.split(session_id)
        if old[::2] == new[::2]:
            steps = [int(b, base) - int(a, base) for a, b in zip(old[1::2], new[1::2], strict=True) if a != b]
            if len(steps) == 1 and 0 < steps[0] <= _MAX_COUNTER_STEP:
                return True
    return False
