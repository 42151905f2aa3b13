import gzip
import zlib
from itertools import pairwise

import brotli
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_audit.wire.content_encoding import ContentDecoder, UndecodableError, parse_content_encoding, zstd

COMPRESSORS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": lambda data: brotli.compress(data, quality=3),
    "zstd": zstd.compress,
}
for_each_encoding = pytest.mark.parametrize("name", COMPRESSORS)


def create_streaming_compressor(name):
    """Return a function that compresses and flushes one chunk, as a server does for an event stream."""
    if name == "br":
        compressor = brotli.Compressor(quality=3)
        return lambda data: compressor.process(data) + compressor.flush()
    if name == "zstd":
        compressor = zstd.ZstdCompressor()
        return lambda data: compressor.compress(data, compressor.FLUSH_BLOCK)
    compressor = zlib.compressobj(wbits=31 if name == "gzip" else 15)
    return lambda data: compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)


@for_each_encoding
@settings(max_examples=40)
@given(st.binary(max_size=200), st.integers(1, 500), st.lists(st.integers(0, 250), max_size=8))
def test_output_is_independent_of_chunk_boundaries(name, seed, repeat_count, split_offsets):
    compressed, decoder = COMPRESSORS[name](seed * repeat_count), ContentDecoder(name, 1 << 20)
    assert (
        b"".join(decoder.feed(compressed[start:end]) for start, end in pairwise([0, *sorted(split_offsets), None]))
        == seed * repeat_count
    )


@for_each_encoding
def test_flushed_events_decode_immediately_without_total_limit(name):
    compress, decoder = create_streaming_compressor(name), ContentDecoder(name, 1000)
    for index in range(300):
        event = b"data: event number %d\n\n" % index
        assert decoder.feed(compress(event)) == event


@for_each_encoding
def test_output_one_byte_over_limit_is_rejected(name):
    assert len(ContentDecoder(name, 100_000).feed(COMPRESSORS[name](bytes(100_000)))) == 100_000
    with pytest.raises(UndecodableError, match="decompression-limit"):
        ContentDecoder(name, 100_000).feed(COMPRESSORS[name](bytes(100_001)))


@for_each_encoding
def test_decompression_bomb_in_small_chunks_is_rejected(name):
    compressed, decoder, sizes = COMPRESSORS[name](bytes(8 << 20)), ContentDecoder(name, 200_000), []
    with pytest.raises(UndecodableError, match="decompression-limit"):
        sizes.extend(len(decoder.feed(compressed[offset : offset + 8])) for offset in range(0, len(compressed), 8))
    assert sum(sizes) < 1 << 20


@for_each_encoding
def test_corrupt_data_is_rejected(name):
    with pytest.raises(UndecodableError, match="encoding-invalid"):
        ContentDecoder(name, 1000).feed(b"\xff" * 50)


@pytest.mark.parametrize("name", ["gzip", "zstd"])
def test_concatenated_members_are_decoded(name):
    decoder, compress = ContentDecoder(name, 1000), COMPRESSORS[name]
    assert decoder.feed(compress(b"a") + compress(b"b")) + decoder.feed(compress(b"c")) == b"abc"


def test_multiple_encodings_are_decoded_in_reverse_order():
    assert parse_content_encoding(" GZip, identity,, br") == ["gzip", "br"]
    assert ContentDecoder("gzip, br", 1000).feed(brotli.compress(gzip.compress(b"hello"))) == b"hello"


@pytest.mark.parametrize("header", ["compress", "gzip, " * 5])
def test_unsupported_encoding_is_rejected(header):
    with pytest.raises(UndecodableError, match="encoding-unknown"):
        ContentDecoder(header, 1000)
