"""A cache for parsers whose input usually repeats, but may be large or unique."""

from collections.abc import Callable


class _Results[V](dict[bytes, V]):
    __slots__ = ("_max_count", "_max_key_bytes", "_parse")

    def __init__(self, parse: Callable[[bytes], V], max_count: int, max_key_bytes: int) -> None:
        self._parse, self._max_count, self._max_key_bytes = parse, max_count, max_key_bytes

    def __missing__(self, key: bytes) -> V:
        value = self._parse(key)
        if len(key) <= self._max_key_bytes:
            if len(self) >= self._max_count:
                self.clear()
            self[key] = value
        return value


def memoize_bytes[V](parse: Callable[[bytes], V], max_count: int, max_key_bytes: int) -> Callable[[bytes], V]:
    """Like `lru_cache`, but an input above `max_key_bytes` is not stored, and a full cache is emptied."""
    return _Results(parse, max_count, max_key_bytes).__getitem__
