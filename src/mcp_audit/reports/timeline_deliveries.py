"""Matches the frames that a server sent into a fault with the frames that the fault delivered to the client."""

from mcp_audit.wire.sse import Frame

_MAX_WITHHELD_COUNT = 10_000


def make_frame_key(exchange_id: int, content: Frame | bytes) -> int:
    """Return a hash of the parts of `content` that a client reads."""
    if isinstance(content, bytes):
        return hash((exchange_id, content.strip()))
    return hash((exchange_id, content.id, content.type or "message", content.data, content.retry))


class WithheldFrames:
    """The rows of sent frames that have not been delivered, by frame key. The oldest are evicted."""

    def __init__(self) -> None:
        self._row_indexes: dict[int, list[int]] = {}
        self._count = 0

    def add_row(self, key: int, row_index: int) -> None:
        self._row_indexes.setdefault(key, []).append(row_index)
        self._count += 1
        if self._count > _MAX_WITHHELD_COUNT:
            self.pop_row(next(iter(self._row_indexes)))

    def pop_row(self, key: int) -> int | None:
        """Remove and return the oldest row index for `key`, or return None."""
        if (row_indexes := self._row_indexes.get(key)) is None:
            return None
        if len(row_indexes) == 1:
            del self._row_indexes[key]
        self._count -= 1
        return row_indexes.pop(0)
