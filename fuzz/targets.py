"""Fuzz targets. Each accepts arbitrary bytes, and raises if the code under test crashes or violates an invariant."""

import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import h11

from mcp_audit.audit.factory import create_audit
from mcp_audit.capture.files import audit_files
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.output import render_report
from mcp_audit.transports.http1.framing import (
    BodyDeframer,
    FramingError,
    HeadBuffer,
    edit_head,
    parse_request_head,
    parse_response_head,
)
from mcp_audit.wire.sse import SseParser


def _split_into_chunks(data: bytes, size: int) -> list[bytes]:
    return [data[offset : offset + size] for offset in range(0, len(data), size)]


def fuzz_sse(data: bytes) -> None:
    """The frames do not depend on how the stream is chunked, and their offsets are in order."""

    def parse_frames(chunks: list[bytes], max_bytes: int) -> list:
        parser = SseParser(max_bytes)
        return [*(frame for chunk in chunks for frame in parser.feed(chunk)), *filter(None, [parser.close()])]

    data = data.replace(b"@", b"x" * 1400)  # so that short inputs reach the limits
    for max_bytes in 1 << 20, 8:
        expected = parse_frames([data], max_bytes)
        for size in 1 + len(data) // 100, 7 + len(data) // 3:
            assert parse_frames(_split_into_chunks(data, size), max_bytes) == expected
        offsets = [offset for frame in expected for offset in (frame.start, frame.end)]
        assert offsets == sorted(offsets) and all(offset <= len(data) for offset in offsets)


def _parse_message(chunks: list[bytes], parse_head: Callable) -> tuple | None:
    """Return the first message's head, body and trailing bytes, or None if it is rejected or incomplete."""
    heads, raw, body, content, trailing_bytes = HeadBuffer(), b"", None, b"", b""
    with suppress(FramingError):
        for chunk in chunks:
            if body is None:
                raw, chunk = heads.feed(chunk)
                body = BodyDeframer(parse_head(raw).body_length) if raw else None
            if body is not None:
                decoded, consumed_bytes = (b"", 0) if body.is_done else body.feed(chunk)
                content, trailing_bytes = content + decoded, trailing_bytes + chunk[consumed_bytes:]
        return (raw, content, trailing_bytes) if body is not None and body.is_done else None
    return None


def fuzz_framing(data: bytes) -> None:
    """A message ends at the same byte however it is chunked. If h11 also accepts a request, it ends there for h11 too,
    so that no request can be smuggled past the audit."""
    for parse_head in parse_response_head, parse_request_head:
        expected = _parse_message([data], parse_head)
        assert (
            expected
            == _parse_message(_split_into_chunks(data, 1), parse_head)
            == _parse_message(_split_into_chunks(data, 13), parse_head)
        )
    if expected is None:
        return
    raw, content, trailing_bytes = expected
    assert edit_head(raw, {}) == raw
    assert parse_request_head(edit_head(raw, {"host": "other"})).headers == parse_request_head(raw).headers | {
        "host": "other"
    }
    server, h11_content = h11.Connection(h11.SERVER, 1 << 20), b""
    server.receive_data(data.lstrip(b"\r\n"))
    with suppress(h11.RemoteProtocolError):
        while type(event := server.next_event()) is not h11.EndOfMessage:
            assert event is not h11.NEED_DATA
            h11_content += getattr(event, "data", b"")
        assert (h11_content, server.trailing_data[0]) == (content, trailing_bytes)


def fuzz_files(data: bytes) -> None:
    """A file is rejected with a UserError, or audited and reported without an internal error."""
    settings = Settings()
    audit = create_audit(settings)
    reporter = Reporter(audit, settings, format="html")
    with tempfile.NamedTemporaryFile() as file, suppress(UserError):
        file.write(data)
        file.flush()
        audit_files(audit, [Path(file.name)])
        report = reporter.build_report()
        assert report.internal_errors == []
        json.loads(render_report(report, "json"))
        render_report(report, "text")


TARGETS = {"sse": fuzz_sse, "framing": fuzz_framing, "files": fuzz_files}
