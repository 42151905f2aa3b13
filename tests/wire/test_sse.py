from itertools import pairwise, product

import pytest
import sseclient
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_audit.wire.sse import Frame, SseParser, render_frame

BOM = b"\xef\xbb\xbf"
NEWLINES = st.sampled_from([b"\n", b"\r\n", b"\r"])
TOKENS = [b"data", b"id", b"event", b"retry", b":", b": ", b" ", b"\n", b"\r", b"\r\n", b"\n\n", b"12", b"\0", BOM]
ANY_STREAM = st.lists(st.sampled_from(TOKENS) | st.binary(max_size=3), max_size=40).map(b"".join)
SPLIT_OFFSETS = st.lists(st.integers(0, 150), max_size=12)
VALUES = st.text(" :a1{é😀\u2028\x85\x0b\x0c", max_size=6)
LINES = st.builds(str.__add__, st.sampled_from(["data:", "data: ", "id: ", "event:e", ":", "other: "]), VALUES)
BLOCKS = st.lists(st.lists(LINES | st.just("data"), min_size=1, max_size=5), max_size=5)
SIMPLE_LINES = [
    b"event: message",
    b"event: ",
    b"id: 1",
    b"id: ",
    b"id: \0",
    b"data: ",
    b"data: {}",
    b"data: 12345",
    b"",
]
SIMPLE_STREAM = st.lists(st.builds(bytes.__add__, st.sampled_from(SIMPLE_LINES), NEWLINES), max_size=12).map(b"".join)


def parse_stream(*chunks, **options):
    parser = SseParser(**options)
    frames = [frame for chunk in chunks for frame in parser.feed(chunk)]
    return [*frames, tail] if (tail := parser.close()) else frames


def split_stream(stream, split_offsets):
    return [stream[left:right] for left, right in pairwise([0, *sorted(split_offsets), None])]


@settings(max_examples=400)
@given(ANY_STREAM | SIMPLE_STREAM, SPLIT_OFFSETS, st.sampled_from([4, 1 << 20]))
def test_frames_are_independent_of_chunk_boundaries(stream, split_offsets, max_bytes):
    expected = parse_stream(stream, max_bytes=max_bytes)
    assert parse_stream(*split_stream(stream, split_offsets), max_bytes=max_bytes) == expected
    assert parse_stream(*split_stream(stream, range(len(stream))), max_bytes=max_bytes) == expected


@settings(max_examples=200)
@given(BLOCKS, NEWLINES, SPLIT_OFFSETS)
def test_parsed_events_match_sseclient(blocks, newline, split_offsets):
    stream = b"".join(newline.join([*(line.encode() for line in block), b"", b""]) for block in blocks)
    expected = [(event.event, event.id, event.data) for event in sseclient.SSEClient(iter([stream])).events()]
    frames = [frame for frame in parse_stream(*split_stream(stream, split_offsets)) if frame.data is not None]
    assert [(frame.type or "message", frame.id, frame.data.decode()) for frame in frames] == expected


@given(ANY_STREAM)
def test_frame_end_is_dispatch_offset(stream):
    frames = [frame for frame in parse_stream(stream) if not frame.is_truncated]
    for count, frame in enumerate(frames):
        assert len(SseParser().feed(stream[: frame.end])) == count + 1
        assert len(SseParser().feed(stream[: frame.end - 1])) == count
    assert all(left.start < left.end <= right.start for left, right in pairwise(frames))


@given(ANY_STREAM, NEWLINES)
def test_rendered_frame_round_trips(stream, newline):
    def get_fields(frame):
        return frame.data, frame.id, frame.type, frame.retry, frame.comments

    for frame in parse_stream(stream):
        if get_fields(frame) != get_fields(Frame(0)):
            assert [get_fields(reparsed) for reparsed in parse_stream(render_frame(frame, newline))] == [
                get_fields(frame)
            ]


@pytest.mark.parametrize(
    ("stream", "fields"),
    [
        (b"data: a\ndata\ndata:  b\n\n", {"data": b"a\n\n b"}),
        (BOM + b"data: a\n\n", {"data": b"a"}),
        (BOM + BOM + b"data: a\n\n", {"unknown_line": BOM + b"data: a"}),
        (b"id: 7\n\n", {"id": "7"}),
        (b"id: 7\ndata:\n\n", {"id": "7", "data": b""}),
        (b"id: 7\nid\n\n", {"id": ""}),
        (b"id: 7\nid: 8\0\n\n", {"id": "7"}),
        (b"id: \xff\n\n", {"id": "\ufffd"}),
        (b": one\n:two\n\n", {"comments": (b"one", b"two")}),
        (b"retry: 0500\n\n", {"retry": 500}),
        (b"retry: 5\nretry: 1.5\nretry: -1\nretry:\nretry: 7 \n\n", {"retry": 5}),
        (b"retry: " + b"9" * 5000 + b"\n\n", {"retry": 10**18 - 1}),
        (b"Data: a\n\n", {"unknown_line": b"Data: a"}),
        (b"id: 7\ndata: a\n", {"id": "7", "data": b"a", "is_truncated": True}),
        (b"id: 7\ndata: ha", {"id": "7", "data": b"ha", "is_truncated": True}),
        (b"retry: 5\nretry: 10", {"retry": 5, "is_truncated": True}),
    ],
    ids=lambda value: repr(value)[:30] if isinstance(value, bytes) else "",
)
def test_single_block_yields_expected_fields(stream, fields):
    assert parse_stream(stream) == [Frame(0, len(stream), **fields)]


def test_offsets_account_for_each_line_ending():
    frames = parse_stream(b"\n\ndata:a\n\ndata:b\r\n\r\ndata:c\r\r")
    assert [(frame.start, frame.end) for frame in frames] == [(2, 10), (10, 19), (20, 28)]


@pytest.mark.parametrize("stream", [b"", BOM, b"\n\r\n\r"])
def test_stream_without_block_yields_no_frames(stream):
    assert parse_stream(stream) == []


@pytest.mark.parametrize("data", [b"data: " + b"x" * 50_000 + b"\n", b"data: xxxxxxxx\n" * 200], ids=["line", "lines"])
def test_oversize_data_is_dropped_and_next_frame_is_parsed(data):
    stream = data + b"id: 1\n\ndata: " + b"y" * 1000 + b"\n\n"
    first, second = parse_stream(*split_stream(stream, range(0, len(stream), 512)), max_bytes=1000)
    assert (first.is_oversize, first.data, first.id) == (True, None, "1")
    assert (second.is_oversize, second.data) == (False, b"y" * 1000)


def test_large_event_in_small_chunks_is_reassembled():
    (frame,) = parse_stream(b"data: ", *[b"x" * 4096] * 4096, b"\n\n")
    assert frame.data == b"x" * (16 << 20)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("max_bytes", [4, 1 << 20])
def test_complete_blocks_yield_same_frames_as_single_bytes(newline, max_bytes):
    for lines in product(SIMPLE_LINES, repeat=3):
        stream = newline.join([*lines, b"", b""]) * 2
        single_bytes = split_stream(stream, range(len(stream)))
        assert parse_stream(stream, max_bytes=max_bytes) == parse_stream(*single_bytes, max_bytes=max_bytes)
