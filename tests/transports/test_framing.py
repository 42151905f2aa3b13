from contextlib import suppress
from itertools import pairwise

import httptools
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.transports.http1.framing import (
    CHUNKED,
    MAX_HEAD_BYTES,
    BodyDeframer,
    FramingError,
    HeadBuffer,
    edit_head,
    parse_request_head,
    parse_response_head,
)
from mcp_audit.wire.headers import fold_raw_headers


def split_at(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(edges)]


def deframe_parts(body, parts):
    content, rest = b"", b""
    for part in parts:
        decoded, consumed_bytes = (b"", 0) if body.is_done else body.feed(part)
        content, rest = content + decoded, rest + part[consumed_bytes:]
    return content, rest


CUTS = st.lists(st.integers(0, 500), max_size=8)
EXTENSIONS = st.sampled_from([b"", b";a=b", b';q="x y"'])


@given(st.lists(st.tuples(st.binary(min_size=1), EXTENSIONS)), st.booleans(), st.binary(), CUTS)
def test_any_split_of_chunked_body_gives_same_content_and_end(chunks, trailer, following, cuts):
    encoded = b"".join(b"%X%b\r\n%b\r\n" % (len(data), extension, data) for data, extension in chunks)
    encoded += b"0\r\n" + b"digest: x\r\n" * trailer + b"\r\n"
    body = BodyDeframer(CHUNKED)
    assert deframe_parts(body, split_at(encoded + following, cuts)) == (b"".join(data for data, _ in chunks), following)
    assert body.is_done


class ReferenceParser:
    def __init__(self, encoded):
        self.content, self.is_done = b"", False
        httptools.HttpResponseParser(self).feed_data(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n" + encoded)

    def on_body(self, data):
        self.content += data

    def on_message_complete(self):
        self.is_done = True


@given(
    st.lists(st.sampled_from([b"0", b"1", b"2", b"a", b"\r\n", b"\r\n", b"\n", b"\r", b"-", b"x", b"0\r\n\r\n"])), CUTS
)
def test_accepted_body_matches_llhttp(tokens, cuts):
    encoded, body = b"".join(tokens), BodyDeframer(CHUNKED)
    try:
        content, rest = deframe_parts(body, split_at(encoded, cuts))
    except FramingError:
        return
    if body.is_done:
        reference = ReferenceParser(encoded[: len(encoded) - len(rest)])
        assert (reference.content, reference.is_done) == (content, True)


@pytest.mark.parametrize("encoded", [b"1\nx\n0\n\n", b"-1\r\n", b"0x1\r\n", b"1\r\nxy\r\n", b" 1\r\n", b"f" * 20_000])
def test_malformed_chunks_are_rejected(encoded):
    with pytest.raises(FramingError):
        BodyDeframer(CHUNKED).feed(encoded)


@given(st.binary(), CUTS)
def test_any_split_of_head_gives_same_head(following, cuts):
    head, heads = b"POST /mcp HTTP/1.1\r\nHost: a\r\n\r\n", HeadBuffer()
    parts = split_at(b"\r\n" + head + following, cuts)
    while not (found := heads.feed(parts.pop(0)))[0]:
        pass
    assert (found[0], found[1] + b"".join(parts)) == (head, following)


FIELD_NAMES = st.sampled_from([b"Content-Length", b"x-a", b"X-A", b"Set-Cookie", b"x a", b"x-a ", b" x", b"", b"\xe4"])
FIELD_VALUE_PARTS = st.sampled_from([*(bytes([byte]) for byte in b"07a ,+-:\t\r\n\0\x0b\x1f\x7f\xb2\xff"), b"\r\n "])
FIELD_VALUES = st.one_of(st.just(b" 5"), st.lists(FIELD_VALUE_PARTS, max_size=4).map(b"".join))


class ReferenceHead:
    """`headers` is None if httptools rejects the head."""

    def __init__(self, parser_class, raw):
        self.fields, self.headers = [], None
        with suppress(httptools.HttpParserError):
            parser_class(self).feed_data(raw)

    def on_header(self, name, value):
        self.fields.append((name, value))

    def on_headers_complete(self):
        self.headers = fold_raw_headers(self.fields)


@pytest.mark.parametrize(
    ("start_line", "parse_head", "parser_class"),
    [
        (b"POST /mcp HTTP/1.1", parse_request_head, httptools.HttpRequestParser),
        (b"HTTP/1.1 200 OK", parse_response_head, httptools.HttpResponseParser),
    ],
    ids=["request", "response"],
)
@given(fields=st.lists(st.tuples(FIELD_NAMES, FIELD_VALUES), max_size=3))
def test_head_is_accepted_and_read_as_by_httptools(start_line, parse_head, parser_class, fields):
    raw = b"\r\n".join([start_line, *map(b":".join, fields), b"", b""])
    raw = raw[: raw.index(b"\r\n\r\n") + 4]
    for _ in range(2):  # the second pass reads the cache
        try:
            headers = parse_head(raw).headers
        except FramingError:
            headers = None
        assert headers == ReferenceHead(parser_class, raw).headers


@pytest.mark.parametrize(
    ("status_line", "expected_status"),
    [
        (b"HTTP/1.1 200", 200),
        (b"HTTP/1.1 404 ", 404),
        (b"HTTP/1.0 299 Gel\xf6scht\t!", 299),
        (b"HTTP/1.1 20 OK", None),
        (b"HTTP/1.1 2000", None),
        (b"HTTP/1.1  200 OK", None),
        (b"HTTP/1.1 200 OK\nx: 1", None),
        (b"SSH-2.0-OpenSSH", None),
    ],
)
def test_status_line_gives_status_or_is_rejected(status_line, expected_status):
    if expected_status is None:
        with pytest.raises(FramingError, match="no status line"):
            parse_response_head(status_line + b"\r\n\r\n")
    else:
        assert parse_response_head(status_line + b"\r\n\r\n").status == expected_status


@pytest.mark.parametrize(
    "fields",
    [
        b"Content-Length: 5\r\nContent-Length: 5",
        b"Content-Length: 5\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding:\r\n chunked",
        b"Content-Length: 1_0",
        b"Content-Length: " + b"9" * 5000,
    ],
    ids=lambda fields: fields[:60].decode(),
)
def test_ambiguous_body_length_is_rejected(fields):
    with pytest.raises(FramingError):
        parse_request_head(b"POST / HTTP/1.1\r\n%b\r\n\r\n" % fields)


def test_oversized_head_is_rejected():
    with pytest.raises(FramingError, match="larger than"):
        HeadBuffer().feed(b"GET / HTTP/1.1\r\nx: " + b"a" * MAX_HEAD_BYTES)


def test_edit_head_keeps_other_headers_unchanged():
    raw = b"GET / HTTP/1.1\r\nHOST: a\r\nX-Odd:  b \r\nExpect: c\r\n\r\n"
    edited = edit_head(raw, {"host": "z", "expect": None, "absent": None})
    assert edited == b"GET / HTTP/1.1\r\nHOST: z\r\nX-Odd:  b \r\n\r\n"
    assert parse_request_head(edited).headers == {"host": "z", "x-odd": "b"}
