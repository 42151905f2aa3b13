"""The last lines that a process wrote to stderr."""

_MAX_BYTES = 16 << 10


class StderrTail:
    """A secret can be masked only if it is complete, so the tail always starts at the start of a line."""

    def __init__(self) -> None:
        self._data = b""
        self._is_midline = False  # the start of the current line was evicted

    def append(self, data: bytes) -> None:
        data = self._data + data
        if self._is_midline or len(data) > _MAX_BYTES:
            _, newline, data = data[-_MAX_BYTES:].partition(b"\n")
            self._is_midline = not newline
        self._data = data

    def get_text(self) -> str:
        return self._data.decode(errors="replace").rstrip()
