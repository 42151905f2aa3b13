"""HTTP/1.1 message framing. Anything that two parsers could read differently is rejected."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Final

from msgspec import Struct

from mcp_audit.util.memoize import memoize_bytes
from mcp_audit.wire.headers import Headers, fold_headers

# Special values of a body length.
CHUNKED: Final = -1
UNTIL_CLOSE: Final = -2
MAX_HEAD_BYTES: Final = 256 << 10

_TOKEN = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]++"
_REQUEST_LINE = re.compile(rb"(%b) (/[!-~]*|\*) HTTP/1\.([01])" % _TOKEN)
_STATUS_LINE = re.compile(rb"HTTP/([0-9]\.[0-9]) ([0-9]{3})(?: [^\r\n]*+)?")
_FIELD_LINE = re.compile(rb"%b:[\t -~\x80-\xff]*+" % _TOKEN)
_CONTENT_LENGTH = re.compile(r"0{0,64}[0-9]{1,18}")
_CHUNK_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,15}+)(?:\r\n|[ \t]{0,16}(?:;[^\r\n\0]{0,4096})?\r\n)")
_match_chunk_size = _CHUNK_SIZE_LINE.match
_TRAILER_LINE = re.compile(rb"%b:[^\r\n\0]*\r\n" % _TOKEN)
_MAX_CACHED_LINES = 512  # unique lines fill the cache, and a larger one no longer fits the CPU cache
_MAX_CACHED_LINE_BYTES = 2048
_MAX_LINE_BYTES = 16 << 10  # of a chunk size or a trailer


class FramingError(Exception):
    """The message names the problem and quotes no traffic."""


class ParsedRequest(Struct, frozen=True, gc=False):
    method: str
    target: str
    is_http11: bool
    headers: Headers
    body_length: int
    keep_alive: bool


class ParsedResponse(Struct, frozen=True, gc=False):
    status: int
    headers: Headers
    body_length: int
    keep_alive: bool


def _parse_request_line(line: bytes) -> tuple[str, str, bool]:
    if (match := _REQUEST_LINE.fullmatch(line)) is None:
        raise FramingError("the request line is not HTTP/1.1 with a path of printable ASCII")
    return match[1].decode(), match[2].decode(), match[3] == b"1"


def _parse_status_line(line: bytes) -> tuple[int, bool]:
    if (match := _STATUS_LINE.fullmatch(line)) is None:
        raise FramingError("its head is not valid HTTP/1.1 (it has no status line)")
    return int(match[2]), match[1] == b"1.1"


def _parse_field_line(line: bytes) -> tuple[str, str]:
    if _FIELD_LINE.fullmatch(line) is None:
        raise FramingError("its head is not valid HTTP/1.1 (a header is folded, or has an invalid character)")
    name, _, value = line.decode("latin-1").partition(":")
    name, value = name.lower(), value.strip(" \t")
    if name == "content-length" and _CONTENT_LENGTH.fullmatch(value) is None:
        raise FramingError("its head is not valid HTTP/1.1 (Content-Length is not a number of up to 18 digits)")
    return name, value


# Even heads that all differ share nearly all their lines, so each line is validated once. That is cheaper than a
# parser of whole heads. tests/transports/test_framing.py compares the results with those of httptools.
_get_request_line = memoize_bytes(_parse_request_line, _MAX_CACHED_LINES, _MAX_CACHED_LINE_BYTES)
_get_status_line = memoize_bytes(_parse_status_line, _MAX_CACHED_LINES, _MAX_CACHED_LINE_BYTES)
_get_field = memoize_bytes(_parse_field_line, _MAX_CACHED_LINES, _MAX_CACHED_LINE_BYTES)


def parse_request_head(raw: bytes) -> ParsedRequest:
    lines = raw.split(b"\r\n")
    method, target, is_http11 = _get_request_line(lines[0])
    headers = _parse_fields(lines[1:-2])
    if "," in headers.get("host", ""):
        raise FramingError("the request has more than one Host")
    body_length, keep_alive = _get_framing(headers, is_http11, 0)
    return ParsedRequest(method, target, is_http11, headers, body_length, keep_alive)


def parse_response_head(raw: bytes) -> ParsedResponse:
    lines = raw.split(b"\r\n")
    status, is_http11 = _get_status_line(lines[0])
    headers = _parse_fields(lines[1:-2])
    body_length, keep_alive = _get_framing(headers, is_http11, UNTIL_CLOSE)
    return ParsedResponse(status, headers, body_length, keep_alive)


def _parse_fields(lines: list[bytes]) -> Headers:
    headers = dict(map(_get_field, lines))
    if len(headers) < len(lines):
        headers = fold_headers(map(_get_field, lines))
        if "," in headers.get("content-length", ""):
            raise FramingError("its head is not valid HTTP/1.1 (it has more than one Content-Length)")
    return headers


def _get_framing(headers: Headers, is_http11: bool, default_length: int) -> tuple[int, bool]:
    """Return the body length, and whether the connection stays open after the message."""
    length = int(headers["content-length"]) if "content-length" in headers else default_length
    if "transfer-encoding" in headers:
        if headers["transfer-encoding"].lower() != "chunked" or not is_http11 or "content-length" in headers:
            raise FramingError("its Transfer-Encoding is ambiguous or unknown")
        length = CHUNKED
    if "connection" not in headers:
        return length, is_http11
    connection = headers["connection"].lower()
    return length, "close" not in connection if is_http11 else "keep-alive" in connection


def edit_head(raw: bytes, changes: Mapping[str, str | None]) -> bytes:
    """Return `raw` with each header in `changes` set, or removed if its value is None. All other bytes stay."""
    for name, value in changes.items():
        pattern = _compile_field_pattern(name)
        match = None if value is None else pattern.search(raw)
        if value is None:
            raw = pattern.sub(b"", raw)
        elif match is None:
            raw = raw[:-2] + f"{name}: {value}\r\n\r\n".encode("latin-1")
        else:
            raw = raw[: match.end(1)] + b" " + value.encode("latin-1") + pattern.sub(b"", raw[match.end() :])
    return raw


def replace_host(raw: bytes, host: str) -> bytes:
    """Like `edit_head`, but faster for the usual spelling. `raw` must have at most one Host."""
    if (start := raw.find(b"\r\nHost:") + 7) < 7 and (start := raw.find(b"\r\nhost:") + 7) < 7:
        return edit_head(raw, {"host": host})
    return b"%b %b%b" % (raw[:start], host.encode("latin-1"), raw[raw.index(b"\r", start) :])


@lru_cache(256)
def _compile_field_pattern(name: str) -> re.Pattern[bytes]:
    return re.compile(rb"(\r\n%b:)[^\r]*" % re.escape(name.encode("latin-1")), re.IGNORECASE)


class HeadBuffer:
    """Collects a message head that may arrive in several reads. It can be reused after a complete head."""

    __slots__ = ("buffer",)

    def __init__(self) -> None:
        self.buffer = bytearray()

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the head (empty until it is complete) and the bytes after it."""
        buffer = self.buffer
        if not buffer:
            data = data.lstrip(b"\r\n")
            if 4 <= (end := data.find(b"\r\n\r\n") + 4) <= MAX_HEAD_BYTES:
                return data[:end], data[end:]
        start = max(0, len(buffer) - 3)
        buffer += data
        if 4 <= (end := buffer.find(b"\r\n\r\n", start) + 4) <= MAX_HEAD_BYTES:
            self.buffer = bytearray()
            return bytes(buffer[:end]), bytes(buffer[end:])
        if len(buffer) > MAX_HEAD_BYTES:
            raise FramingError(f"its head is larger than {MAX_HEAD_BYTES >> 10} KiB")
        if buffer.find(b"\n\n", start) >= 0:
            raise FramingError("its lines end in LF, where HTTP needs CRLF")
        return b"", b""


class BodyDeframer:
    """Removes the framing of one body. A relay must know at which byte a message ends, which httptools cannot say."""

    __slots__ = ("_expected_line", "_partial_line", "_remaining_bytes", "is_done")

    def __init__(self, length: int) -> None:
        self._remaining_bytes = max(0, length) if length != UNTIL_CLOSE else 1 << 63
        self._expected_line = "size" if length == CHUNKED else ""  # "size", "separator" or "trailer"
        self._partial_line = b""
        self.is_done = length == 0

    @property
    def expects_chunk_size(self) -> bool:
        return self._expected_line == "size" and not self._partial_line and not self.is_done

    def feed(self, data: bytes) -> tuple[bytes, int]:
        """Return the content in `data`, and the number of bytes of `data` that belong to this body."""
        if not self._expected_line:
            content = data[: self._remaining_bytes]
            self._remaining_bytes -= len(content)
            self.is_done = not self._remaining_bytes
            return content, len(content)
        if self._expected_line == "size" and not self._partial_line and (match := _match_chunk_size(data)):
            start = match.end()
            end = start + int(match[1], 16)
            if end + 2 == len(data) and data.endswith(b"\r\n"):  # most reads hold exactly one chunk
                self.is_done = start == end
                return data[start:end], end + 2
        return self._feed_chunks(data)

    def _feed_chunks(self, data: bytes) -> tuple[bytes, int]:
        pieces: list[bytes] = []
        offset, size = 0, len(data)
        while offset < size and not self.is_done:
            if self._expected_line == "size" and not self._partial_line and (match := _match_chunk_size(data, offset)):
                start = match.end()
                end = start + int(match[1], 16)
                if data.startswith(b"\r\n", end):  # a complete chunk
                    offset, self.is_done = end + 2, start == end
                    pieces.append(data[start:end])
                    continue
            if self._remaining_bytes:
                piece = data[offset : offset + self._remaining_bytes]
                pieces.append(piece)
                offset += len(piece)
                self._remaining_bytes -= len(piece)
                continue
            end = data.find(b"\n", offset) + 1
            line, offset = self._partial_line + data[offset : end or size], end or size
            if len(line) > _MAX_LINE_BYTES:
                raise FramingError("a line of its chunk framing is too long")
            self._partial_line = b"" if end else line
            if end:
                self._parse_line(line)
        return b"".join(pieces), offset

    def _parse_line(self, line: bytes) -> None:
        if self._expected_line == "size" and (match := _CHUNK_SIZE_LINE.fullmatch(line)):
            self._remaining_bytes = int(match[1], 16)
            self._expected_line = "separator" if self._remaining_bytes else "trailer"
        elif self._expected_line != "size" and line == b"\r\n":
            self.is_done = self._expected_line == "trailer"
            self._expected_line = "size"
        elif self._expected_line != "trailer" or not _TRAILER_LINE.fullmatch(line):
            raise FramingError("its chunk framing is broken")
