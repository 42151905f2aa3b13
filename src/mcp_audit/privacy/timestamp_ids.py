"""Recognising session IDs that are derived from a clock."""

import re

_UUID_V1 = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-1[0-9a-f]{3}-[89ab][0-9a-f]{3}-([0-9a-f]{12})", re.IGNORECASE)
_NUMBER_FORMATS = (
    (re.compile(r"([0-9]{1,32})"), 10),
    (re.compile(r"([0-9a-fA-F]{1,32})"), 16),
    (re.compile(r"([0-9a-z]{1,32})"), 36),
)
_FRACTION = re.compile(r"(?<=[0-9]{10})\.[0-9]{1,9}")
_TICKS_PER_SECOND = (1, 10**3, 10**6, 10**9)
_MIN_EPOCH_SECONDS, _MAX_EPOCH_SECONDS = 1_500_000_000, 4_000_000_000
_MAX_STEP_SECONDS = 86_400


def is_timestamp_sequence(previous_id: str, session_id: str) -> bool:
    """Return whether consecutive IDs differ only in a Unix timestamp, or are version 1 UUIDs of the same node."""
    old_uuid, new_uuid = _UUID_V1.fullmatch(previous_id), _UUID_V1.fullmatch(session_id)
    if old_uuid and new_uuid:
        return old_uuid[1] == new_uuid[1]
    for pattern, base in _NUMBER_FORMATS:
        old, new = (pattern.split(_FRACTION.sub("", text)) for text in (previous_id, session_id))
        if old[::2] == new[::2]:
            changes = [(int(a, base), int(b, base)) for a, b in zip(old[1::2], new[1::2], strict=True) if a != b]
            if len(changes) == 1 and _is_clock_step(*changes[0]):
                return True
    return False


def _is_clock_step(before: int, after: int) -> bool:
    return any(
        _MIN_EPOCH_SECONDS * ticks <= before < after <= _MAX_EPOCH_SECONDS * ticks
        and after - before <= _MAX_STEP_SECONDS * ticks
        for ticks in _TICKS_PER_SECOND
    )
