"""The body decoder, directly and through the audit's reader and the faults' splitter."""

import gzip
import zlib
from functools import partial

import pytest

from mcp_audit.config.limits import Limits
from mcp_audit.faults.body_splitter import BodySplitter
from mcp_audit.observations.types import ResponseHead
from mcp_audit.protocol.body_reader import BodyReader
from mcp_audit.wire.body_decoder import BodyDecoder
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.headers import JSON, SSE

STREAM = b"data: 1\n\ndata: 2\r\n\r\ndata: 3\n\n"
compress_raw_deflate = partial(zlib.compress, wbits=-15)
ENCODINGS = {
    "none": ("", bytes),
    "identity": ("identity", bytes),
    "gzip": ("gzip", gzip.compress),
    "zlib": ("deflate", zlib.compress),
    "zlib-small-window": ("deflate", partial(zlib.compress, wbits=9)),
    "gzip-labelled-deflate": ("deflate", gzip.compress),
    "raw-deflate": ("deflate", compress_raw_deflate),
    "raw-deflate-stored": ("deflate", partial(compress_raw_deflate, level=0)),
}


@pytest.fixture(params=[(name, size) for name in ENCODINGS for size in (1, 9, 1000)], ids=str)
def encoded_stream(request):
    """Return the Content-Encoding and the chunks of the encoded STREAM."""
    name, chunk_size = request.param
    encoding, compress = ENCODINGS[name]
    body = compress(STREAM)
    return encoding, [body[offset : offset + chunk_size] for offset in range(0, len(body), chunk_size)]


def test_feed_returns_decoded_bytes_and_frames(encoded_stream):
    encoding, chunks = encoded_stream
    results = list(map(BodyDecoder(encoding, 1000, is_event_stream=True).feed, chunks))
    assert b"".join(data for data, _ in results) == STREAM
    assert [frame.data for _, frames in results for frame in frames] == [b"1", b"2", b"3"]


def test_reader_returns_frames_of_stream_and_buffers_other_body(encoded_stream):
    encoding, chunks = encoded_stream
    head = ResponseHead(0, 1, 200, {"content-encoding": encoding})
    stream_reader, json_reader = BodyReader(head, True, Limits()), BodyReader(head, False, Limits())
    assert [frame.data for chunk in chunks for frame in stream_reader.feed(chunk)] == [b"1", b"2", b"3"]
    assert [frame for chunk in chunks for frame in json_reader.feed(chunk)] == []
    assert json_reader.get_body() == STREAM


@pytest.mark.parametrize("max_bytes", [4, 1000])
@pytest.mark.parametrize("content_type", [SSE, JSON])
def test_splitter_delivers_every_decoded_byte(encoded_stream, content_type, max_bytes):
    encoding, chunks = encoded_stream
    splitter = BodySplitter(200, {"content-type": content_type, "content-encoding": encoding}, max_bytes)
    outputs = [*(output for chunk in chunks for output in splitter.feed(chunk)), *splitter.close(True)]
    assert b"".join(output.raw for output in outputs) == STREAM
    assert splitter.head.headers.get("content-encoding", "") in ("", "identity")


def test_splitter_passes_unsupported_encoding_through():
    splitter = BodySplitter(200, {"content-type": SSE, "content-encoding": "compress"}, 1000)
    assert [chunk.raw for chunk in splitter.feed(STREAM)] == [STREAM]
    assert splitter.head.headers["content-encoding"] == "compress"


def test_raw_deflate_over_size_limit_is_rejected_unless_for_delivery():
    body = compress_raw_deflate(bytes(1001))
    with pytest.raises(UndecodableError, match="decompression-limit"):
        BodyDecoder("deflate", 1000).decode_content(body)
    assert BodyDecoder("deflate", 1000, is_for_delivery=True).decode_content(body) == bytes(1001)
