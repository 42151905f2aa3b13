"""The time source of live observations."""

import time

# Rules measure durations, and the wall clock may be stepped, so it is read only once.
EPOCH_OFFSET = time.time() - time.monotonic()


def get_time() -> float:
    """Return monotonic seconds since the Unix epoch."""
    return EPOCH_OFFSET + time.monotonic()
