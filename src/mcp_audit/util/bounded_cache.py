"""A size-limited mapping for state that grows with traffic."""

from collections.abc import Callable, Hashable


class BoundedCache[V]:
    """Holds at most `capacity` values, and evicts the older half at once, which needs no per-entry bookkeeping."""

    __slots__ = ("_generation_size", "_old", "_try_evict", "_young", "has_evicted")

    def __init__(self, capacity: int, try_evict: Callable[[V], bool] | None = None) -> None:
        self._try_evict = try_evict  # called for each eviction candidate; returns False if it is still in use
        self._generation_size = max(1, capacity // 2)
        self._young: dict[Hashable, V] = {}
        self._old: dict[Hashable, V] = {}
        self.has_evicted = False  # once true, a missing key may have been evicted

    def get(self, key: Hashable) -> V | None:
        value = self._young.get(key)
        return self._old.get(key) if value is None else value

    def get_and_touch(self, key: Hashable) -> V | None:
        """Like `get`, and exempt the value from the next eviction."""
        value = self._young.get(key)
        if value is None and (value := self._old.pop(key, None)) is not None:
            self.put(key, value)
        return value

    def put(self, key: Hashable, value: V) -> None:
        if len(self._young) >= self._generation_size:
            self.has_evicted = self.has_evicted or bool(self._old)
            try_evict = self._try_evict
            retained = (
                {key: candidate for key, candidate in self._old.items() if not try_evict(candidate)}
                if try_evict
                else None
            )
            self._old, self._young = retained | self._young if retained else self._young, {}
        self._young[key] = value

    def discard(self, key: Hashable) -> None:
        self._young.pop(key, None)
        self._old.pop(key, None)

    def values(self) -> list[V]:
        return list((self._old | self._young).values())
