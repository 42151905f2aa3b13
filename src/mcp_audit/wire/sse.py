"""An incremental parser of server-sent events: https://html.spec.whatwg.org/multipage/server-sent-events.html

Unlike a client's parser it also reports what a client ignores: offsets, comments, blocks without data, and truncation.
"""

import re
from dataclasses import dataclass

_BOM = b"\xef\xbb\xbf"
_MAX_COMMENT_COUNT = 16
_MAX_NAME_BYTES = 16  # enough for a BOM and a field name
_MAX_RETRY_DIGITS = 18
_MAX_FIELD_BYTES = 4096  # allowance above the data limit for the field's name, and for an `id` line after oversize data
_DATA_PREFIX = b"data: "
_LF, _CR = b"\n\r"
# The start of the block that SDKs send: `event` and `id` in any order, each optional, and then the name of `data`.
_match_simple_block_start = re.compile(
    rb"(?:event: ([^\r\n]{0,256})\r?\n|id: ([^\r\n\0]{0,1024})\r?\n){0,2}" + _DATA_PREFIX
).match


@dataclass(slots=True)
class Frame:
    """One block of lines. A field is None if the block has no valid line for it."""

    start: int
    end: int = 0  # just past the byte at which a client dispatches the block: the CR, where lines end in CRLF
    data: bytes | None = None
    id: str | None = None
    type: str | None = None
    retry: int | None = None
    comments: tuple[bytes, ...] = ()
    unknown_line: bytes | None = None  # the first line that is not a standard field
    is_oversize: bool = False  # its data exceeded the limit and was discarded
    is_truncated: bool = False  # the stream ended inside it, so a client drops it


class SseParser:
    """The frames are independent of chunk boundaries. Time is linear, and memory is bounded by `max_bytes`."""

    __slots__ = (
        "_data_bytes",
        "_data_lines",
        "_frame",
        "_is_after_cr",
        "_max_bytes",
        "_offset",
        "_partial_bytes",
        "_partial_line",
    )

    def __init__(self, max_bytes: int = 1 << 26) -> None:
        self._max_bytes = max_bytes
        self._offset = 0
        self._is_after_cr = False
        self._frame: Frame | None = None
        self._data_lines: list[bytes] = []
        self._data_bytes = 0
        self._partial_line: list[bytes] = []
        self._partial_bytes = 0

    def feed(self, chunk: bytes) -> list[Frame]:
        """Return the frames that `chunk` completes."""
        frames: list[Frame] = []
        index, size = 0, len(chunk)
        if self._frame is None and not self._partial_bytes:
            # A fast path for complete blocks with one `data` line. `_parse_lines` gives the same frames.
            while index < size and (match := _match_simple_block_start(chunk, index)):
                data_start = match.end()
                newline_index = chunk.find(_LF, data_start)
                has_cr = chunk[newline_index - 1] == _CR
                if newline_index < 0 or not chunk.startswith(b"\n\r\n" if has_cr else b"\n\n", newline_index):
                    break
                data = chunk[data_start : newline_index - has_cr]
                if _CR in data or len(data) > self._max_bytes:
                    break
                event_type, event_id = match.groups()
                frame = Frame(self._offset + index, self._offset + newline_index + 2, data)
                if event_id is not None:
                    frame.id = event_id.decode("utf-8", "replace")
                if event_type is not None:
                    frame.type = event_type.decode("utf-8", "replace")
                frames.append(frame)
                index, self._is_after_cr = newline_index + 2 + has_cr, False
            self._offset += index
        if index < size:
            self._parse_lines(chunk[index:], frames)
        return frames

    def _parse_lines(self, chunk: bytes, frames: list[Frame]) -> None:
        """Append the frames that `chunk`, which is not empty, completes to `frames`."""
        offset, frame = self._offset, self._frame
        lines = chunk.splitlines(True) if _LF in chunk or _CR in chunk else [chunk]  # `in` is much faster
        if self._is_after_cr and chunk[0] == _LF:
            offset += len(lines.pop(0))
        self._offset += len(chunk)
        last_byte = chunk[-1]
        self._is_after_cr = last_byte == _CR
        remainder = b"" if last_byte in (_LF, _CR) else lines.pop()
        for line in lines:
            start, text, is_complete = offset, line.rstrip(b"\r\n"), True
            offset += len(line)
            if self._partial_bytes:
                start -= self._partial_bytes
                is_complete = self._partial_bytes <= self._max_bytes + _MAX_FIELD_BYTES
                parts = [*self._partial_line, text]
                self._partial_line, self._partial_bytes = [], 0
                if is_complete and parts[0].startswith(_DATA_PREFIX):  # copies a large message only once
                    frame, parts[0] = frame or Frame(start), parts[0].removeprefix(_DATA_PREFIX)
                    self._append_data(frame, b"".join(parts))
                    continue
                text = b"".join(parts)
            if not start:
                text = text.removeprefix(_BOM)
            if text:
                if frame is None:
                    frame = Frame(start)
                self._parse_field(frame, text, is_complete)
            elif frame is not None:
                frame.end = offset - line.endswith(b"\r\n")
                frames.append(self._finalize_frame(frame))
                frame = None
        self._frame = frame
        if remainder:
            self._partial_line.append(remainder)
            self._partial_bytes += len(remainder)
            if self._partial_bytes > self._max_bytes + _MAX_FIELD_BYTES:  # only the name of its field is still needed
                self._partial_line = [
                    b"".join(part[:_MAX_NAME_BYTES] for part in self._partial_line[:_MAX_NAME_BYTES])[:_MAX_NAME_BYTES]
                ]

    @property
    def buffered_bytes(self) -> int:
        """The size of the incomplete block, up to the limit."""
        return min(self._data_bytes + self._partial_bytes, self._max_bytes)

    @property
    def is_overflowing(self) -> bool:
        """Whether the incomplete block, which may never end, has exceeded the limit."""
        return self._partial_bytes > self._max_bytes + _MAX_FIELD_BYTES or (
            self._frame is not None and self._frame.is_oversize
        )

    def close(self) -> Frame | None:
        """Return the incomplete block at the end of the stream, or None if there is none."""
        frame = self._frame
        if self._partial_bytes:
            start, text = self._offset - self._partial_bytes, b"".join(self._partial_line)
            if text := (text if start else text.removeprefix(_BOM)):
                frame = frame or Frame(start)
                if not text.startswith(b"retry"):  # a client acts on `retry` at the end of its line, which never came
                    self._parse_field(frame, text, self._partial_bytes <= self._max_bytes + _MAX_FIELD_BYTES)
            self._partial_line, self._partial_bytes = [], 0
        if frame is None:
            return None
        self._frame = None
        frame.end, frame.is_truncated = self._offset, True
        return self._finalize_frame(frame)

    def _parse_field(self, frame: Frame, line: bytes, is_complete: bool) -> None:
        if line.startswith(_DATA_PREFIX):  # avoids a copy of what may be a large message
            name, value = b"data", line.removeprefix(_DATA_PREFIX)
        else:
            name, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
        if name == b"data" and is_complete:
            self._append_data(frame, value)
        elif not is_complete or len(line) > self._max_bytes + _MAX_FIELD_BYTES:
            frame.is_oversize = True
        elif name == b"id":
            if 0 not in value:
                frame.id = value.decode("utf-8", "replace")
        elif name == b"event":
            frame.type = value.decode("utf-8", "replace")
        elif name == b"retry":
            if value.isdigit():
                frame.retry = int(value.lstrip(b"0")[:_MAX_RETRY_DIGITS] or b"0")
        elif name:
            frame.unknown_line = frame.unknown_line or line
        elif len(frame.comments) < _MAX_COMMENT_COUNT:
            frame.comments += (value[:_MAX_FIELD_BYTES],)

    def _append_data(self, frame: Frame, value: bytes) -> None:
        self._data_bytes += len(value) + 1
        if self._data_bytes <= self._max_bytes + 1:
            self._data_lines.append(value)
        else:
            frame.is_oversize = True

    def _finalize_frame(self, frame: Frame) -> Frame:
        if self._data_bytes:
            if not frame.is_oversize:
                frame.data = b"\n".join(self._data_lines)
            self._data_lines, self._data_bytes = [], 0
        return frame


def render_frame(frame: Frame, newline: bytes = b"\n") -> bytes:
    """Serialize `frame` as an SSE block."""
    lines = [b": " + comment for comment in frame.comments]
    fields = (("event", frame.type), ("id", frame.id), ("retry", frame.retry))
    lines += [f"{name}: {value}".encode() for name, value in fields if value is not None]
    if frame.data is not None:
        lines += [b"data: " + line for line in frame.data.split(b"\n")]
    return newline.join([*lines, b"", b""])
