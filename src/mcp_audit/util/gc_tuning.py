"""Garbage collector scheduling: by object count for small messages, and soon after large ones."""

import gc

LARGE_MESSAGE_BYTES = 4 << 10
_THRESHOLD_BYTES = (4 << 20, 16 << 20, 64 << 20)  # of large messages between collections, by generation
# Finished calls are collected while they are still in the CPU cache. The older generations hold mostly live index
# entries, so they are traversed only every 100,000 and 1,000,000 objects.
_GENERATION_THRESHOLDS = (1000, 100, 10)


def tune_gc() -> None:
    """Exclude all existing objects from collection and set the thresholds. Call it before a long audit."""
    gc.freeze()
    gc.set_threshold(*_GENERATION_THRESHOLDS)


class GcScheduler:
    """Triggers collections by payload size. Exchanges, calls and messages form reference cycles, and Python's
    thresholds count objects, not bytes, so hundreds of large payloads would otherwise accumulate."""

    def __init__(self) -> None:
        self._uncollected_bytes = [0] * len(_THRESHOLD_BYTES)
        self._is_idle = False

    def collect_if_idle(self) -> None:
        """Run a full collection if no large message has arrived since the previous call. Call it periodically."""
        if self._is_idle and self._uncollected_bytes[-1] >= _THRESHOLD_BYTES[0]:
            self._uncollected_bytes = [0] * len(_THRESHOLD_BYTES)
            gc.collect()
        self._is_idle = True

    def collect_if_due(self, size_bytes: int) -> None:
        """Count `size_bytes`, and collect the generations that are due. Call it before parsing a large message."""
        self._is_idle = False
        self._uncollected_bytes = [total + size_bytes for total in self._uncollected_bytes]
        if due_generations := [
            generation
            for generation, threshold in enumerate(_THRESHOLD_BYTES)
            if self._uncollected_bytes[generation] >= threshold
        ]:
            gc.collect(due_generations[-1])
            self._uncollected_bytes[: due_generations[-1] + 1] = [size_bytes] * (due_generations[-1] + 1)
