"""Incremental decoding of a Content-Encoding, with size limits against decompression bombs."""

import zlib
from collections.abc import Callable
from compression import zstd
from functools import partial
from typing import Protocol

import brotli

from mcp_audit.config.limits import MAX_DECOMPRESSION_RATIO
from mcp_audit.wire.unaudited import UnauditedReason


class UndecodableError(Exception):
    """The rest of the body cannot be decoded. The message gives the reason."""


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class _BrotliDecompressor:
    eof, unused_data = False, b""

    def __init__(self) -> None:
        self._inner = brotli.Decompressor()

    def decompress(self, data: bytes, max_length: int, /) -> bytes:
        output = bytearray(self._inner.process(data, output_buffer_limit=max_length))
        while len(output) < max_length and (chunk := self._inner.process(b"", output_buffer_limit=max_length)):
            output += chunk
        return bytes(output)


_create_zlib_decompressor = partial(zlib.decompressobj, zlib.MAX_WBITS | 32)  # accepts a gzip or a zlib header


class _DeflateDecompressor:
    """Accepts zlib data, as RFC 9110 requires, and the raw deflate data that some servers send instead."""

    eof, unused_data = False, b""
    _inner: _Decompressor | None = None

    def decompress(self, data: bytes, max_length: int, /) -> bytes:
        if self._inner is None:
            # In raw data, a zlib header would start a stored block with nonzero padding, and 0x1F (gzip) is invalid.
            has_header = data[0] & 0x8F == zlib.DEFLATED or data[0] == 0x1F
            self._inner = _create_zlib_decompressor() if has_header else zlib.decompressobj(-zlib.MAX_WBITS)
        output = self._inner.decompress(data, max_length)
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return output


_CODECS: dict[str, Callable[[], _Decompressor]] = {
    "gzip": _create_zlib_decompressor,
    "x-gzip": _create_zlib_decompressor,
    "deflate": _DeflateDecompressor,
    "br": _BrotliDecompressor,
    "zstd": zstd.ZstdDecompressor,
}
_MAX_ENCODING_COUNT = 4


def parse_content_encoding(content_encoding: str) -> list[str]:
    """Return the encodings that a Content-Encoding header lists, in the order in which they were applied."""
    return [name for part in content_encoding.lower().split(",") if (name := part.strip()) not in ("", "identity")]


class ContentDecoder:
    """Decodes one body. A chunk may expand to `max_bytes`; further output is limited to `max_ratio` per input byte."""

    def __init__(self, content_encoding: str, max_bytes: int, max_ratio: int = MAX_DECOMPRESSION_RATIO) -> None:
        self._encodings = parse_content_encoding(content_encoding)[::-1]
        if len(self._encodings) > _MAX_ENCODING_COUNT or not _CODECS.keys() >= set(self._encodings):
            raise UndecodableError(UnauditedReason.ENCODING_UNKNOWN)
        self._stages = [_CODECS[name]() for name in self._encodings]
        self._max_bytes = self._budget_bytes = max_bytes
        self._max_ratio = max_ratio

    def feed(self, data: bytes) -> bytes:
        self._budget_bytes = min(self._max_bytes, self._budget_bytes + len(data) * self._max_ratio)
        for index in range(len(self._stages)):
            try:
                data = self._decompress_stage(index, data)
            except (zlib.error, brotli.error, zstd.ZstdError) as error:
                raise UndecodableError(UnauditedReason.ENCODING_INVALID) from error
        self._budget_bytes -= len(data)
        return data

    def _decompress_stage(self, index: int, data: bytes) -> bytes:
        chunks, remaining_bytes = [], self._budget_bytes
        while data:
            if self._stages[index].eof:  # gzip members and zstd frames may be concatenated
                self._stages[index] = _CODECS[self._encodings[index]]()
            stage = self._stages[index]
            chunks.append(stage.decompress(data, remaining_bytes + 1))
            remaining_bytes -= len(chunks[-1])
            if remaining_bytes < 0:
                raise UndecodableError(UnauditedReason.DECOMPRESSION_LIMIT)
            data = stage.unused_data if stage.eof else b""
        return b"".join(chunks)
