"""The content view that shows an event stream as its events."""

import json
from collections.abc import Iterator
from contextlib import suppress

from mitmproxy.contentviews import Contentview, Metadata, SyntaxHighlight

from mcp_audit.reports.escaping import escape_control_characters, to_single_line
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.headers import SSE, parse_media_type
from mcp_audit.wire.sse import Frame, SseParser


class EventsView(Contentview):
    @property
    def name(self) -> str:
        return "MCP events"

    @property
    def syntax_highlight(self) -> SyntaxHighlight:
        return "yaml"

    def render_priority(self, data: bytes, metadata: Metadata) -> float:
        return 2 if parse_media_type(metadata.content_type or "") == SSE else -1

    def prettify(self, data: bytes, metadata: Metadata) -> str:
        parser = SseParser(len(data))
        frames = filter(None, [*parser.feed(data), parser.close()])
        return "\n\n".join("\n".join(_lines(number, frame)) for number, frame in enumerate(frames, 1))


def _lines(number: int, frame: Frame) -> Iterator[str]:
    data = (frame.data or b"").decode(errors="replace")
    what = "priming event" if frame.id and not data else "data" if data else "no data"
    with suppress(ValueError, RecursionError):
        value = jsonrpc.parse_json(frame.data or b"")
        what = ", ".join(map(_about, value if type(value) is list else [value])) or what
        # Indenting parses it, which must not hide a repeated key or change a number.
        same = {json.dumps(value, ensure_ascii=escaped).replace(" ", "") for escaped in (True, False)}
        if data.replace(" ", "").replace("\n", "") in same:
            data = json.dumps(value, indent=2, ensure_ascii=False)
    yield to_single_line(f"# {number}: {what}" + " (unfinished, so a client drops it)" * frame.is_truncated)
    for comment in frame.comments:
        yield to_single_line(f"comment: {comment.decode(errors='replace').strip()}")
    unknown = frame.unknown_line and frame.unknown_line.decode(errors="replace")
    for name, field in (("event", frame.type), ("id", frame.id), ("retry", frame.retry), ("ignored", unknown)):
        if field is not None:
            yield to_single_line(f"{name}: {field}")
    if data:
        yield escape_control_characters(f"data: {data}").replace("\n", "\n  ")


def _about(value: object) -> str:
    message = jsonrpc.Envelope(value)
    what = message.method or (message.kind if message.kind in jsonrpc.RESPONSE_KINDS else "not JSON-RPC")
    return what if message.id is None else f"{what} (id {json.dumps(message.id)})"
