"""A limit on the total size of the large messages that are buffered on all connections."""

import gc
from collections.abc import Callable
from weakref import WeakKeyDictionary

UNTRACKED_MAX_BYTES = 256 << 10  # a message up to this size is not counted, and is never rejected
_MIN_BYTES_TO_COLLECT = 8 << 20


class MemoryBudget:
    def __init__(self, capacity_bytes: int, on_exceeded: Callable[[], None]) -> None:
        self._capacity_bytes = capacity_bytes
        self._on_exceeded = on_exceeded
        self._reserved_bytes: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._released_bytes = 0

    def reserve(self, owner: object, size_bytes: int) -> bool:
        """Set the usage of `owner`. Return False if the other owners already exceed the capacity."""
        self._reserved_bytes[owner] = size_bytes
        return self.has_capacity(size_bytes)

    def has_capacity(self, excluded_bytes: int = 0) -> bool:
        if is_exceeded := sum(self._reserved_bytes.values()) - excluded_bytes > self._capacity_bytes:
            self._on_exceeded()
        return not is_exceeded

    def release(self, owner: object) -> None:
        self._released_bytes += self._reserved_bytes.pop(owner, 0)

    def collect_garbage(self) -> None:
        """Free the reference cycles that a burst left. Python's collector would wait for more allocations."""
        if self._released_bytes >= _MIN_BYTES_TO_COLLECT:
            self._released_bytes = 0
            gc.collect()
