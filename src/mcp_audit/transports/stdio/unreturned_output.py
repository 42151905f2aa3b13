"""The part of a server's stdout that a wrapper has sent to an interceptor in another process, and not got back."""

import re

_LINE = re.compile(rb"[^\n]*\n|[^\n]+")


class UnreturnedOutput:
    """If that process ends, the wrapper delivers these bytes itself. It holds one chunk and one incomplete line."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._is_faulted_line_open = False  # a fault has delivered only the start of a line

    def add_submitted(self, data: bytes) -> None:
        self._data += data

    def remove_returned(self, data: bytes) -> None:
        """Remove the lines of `data`. Those that a fault wrote have no match."""
        for line in _LINE.findall(data):
            is_complete, is_faulted = line.endswith(b"\n"), False
            if self._data.startswith(line) and (is_complete or len(line) == len(self._data)):
                del self._data[: len(line)]
            elif is_complete and (index := self._data.find(b"\n" + line)) >= 0:
                del self._data[index + 1 : index + 1 + len(line)]
            else:
                is_faulted = True
            self._is_faulted_line_open = is_faulted and not is_complete

    def remove_complete_lines(self) -> None:
        """The interceptor has processed every chunk, so a fault has dropped, changed or delayed these lines."""
        del self._data[: self._data.rfind(b"\n") + 1]

    def take_remainder(self) -> bytes:
        data = b"\n" * self._is_faulted_line_open + self._data
        self._data, self._is_faulted_line_open = bytearray(), False
        return data
