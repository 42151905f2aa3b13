import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator

from mcp_audit.faults import json_text, sse_text
from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.steps import EndStep, HeadStep, MessageChunk, RawChunk, Step, WaitStep
from mcp_audit.observations.types import Effect
from mcp_audit.protocol.revisions import V2025_11
from mcp_audit.wire.headers import JSON, SSE, parse_media_type
from mcp_audit.wire.jsonrpc import get_object_at
from mcp_audit.wire.sse import Frame

STDIO_FORMS = ("crlf", "split-character")
_MULTIBYTE_LEAD = re.compile(rb"[\xc2-\xf4]")
_SPLIT_DELAY_SECONDS = 0.05  # between the halves of a character, so that they arrive in separate reads
_MAX_BUFFERED_BYTES = 1 << 20  # of a stream that is being converted to a JSON response
_PRIMING_EVENT = MessageChunk(b"id: mcp-audit-priming\ndata:\n\n", Frame(0, id="mcp-audit-priming", data=b""))
_COMMENTS = b": a comment\n\n:\n: data: not this\n"


def _split_character(raw: bytes) -> tuple[RawChunk | WaitStep, ...]:
    match = _MULTIBYTE_LEAD.search(raw)
    return (
        (RawChunk(raw),)
        if match is None
        else (RawChunk(raw[: match.end()]), WaitStep(_SPLIT_DELAY_SECONDS), RawChunk(raw[match.end() :]))
    )


class Reframe(Fault):
    """Send the same response in a valid but unusual framing. A client must accept every form."""

    kind = "reframe"
    point = "before-headers"
    supports_endpoint = False

    form: Literal["crlf", "cr", "comments", "bom", "multiline", "split-character", "priming", "sse", "json"] = Field(
        alias="as",
        description="Lines that end in CRLF or CR; comments; a BOM; data on several lines; a character split across "
        "chunks; an empty priming event; a JSON response as an event stream; or an event stream as a JSON response.",
    )

    @model_validator(mode="after")
    def _validate_form(self) -> Self:
        if self.form in ("bom", "priming", "sse", "json") and (self.after is not None or self.at is not None):
            raise ValueError(f"as={self.form} changes the start of a response, so after= and at= do not apply")
        return self

    def get_effect(self) -> Effect:
        return "reframes"

    def applies_to(self, context: FaultContext) -> bool:
        if context.target.is_stdio:
            return self.form in STDIO_FORMS
        if self.form == "priming":
            return context.target.revision == V2025_11 and context.target.role == "call"
        return self.form not in ("sse", "json") or context.target.role in ("call", "initialize")

    def transform_head(self, context: FaultContext, head: HeadStep) -> Iterator[Step]:
        if self.form == "json" and context.is_event_stream:
            context.buffered_steps.append(head)
            return
        if self.form == "sse" and parse_media_type(head.headers.get("content-type", "")) == JSON:
            context.buffered_steps.append(head)
            return
        yield head
        if context.is_event_stream and self.form in ("bom", "priming"):
            yield context.record_firing()
            yield RawChunk(b"\xef\xbb\xbf") if self.form == "bom" else _PRIMING_EVENT

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterable[Step]:
        if context.buffered_steps:
            return self._convert_media_type(context, chunk)
        steps = self._split_message(chunk) if self.form == "split-character" else self._reformat_message(context, chunk)
        return (chunk,) if steps is None else (context.record_firing(), *steps)

    def _reformat_message(self, context: FaultContext, chunk: MessageChunk) -> tuple[Step, ...] | None:
        if chunk.frame is None:
            return (replace(chunk, raw=chunk.raw.rstrip(b"\r\n") + b"\r\n"),) if context.target.is_stdio else None
        if self.form in ("crlf", "cr"):
            # A parser may wait to see whether LF follows a CR, so the last one is followed by a comment.
            ending, suffix = (b"\r\n", b"") if self.form == "crlf" else (b"\r", b":\r")
            return (replace(chunk, raw=sse_text.replace_line_endings(chunk.raw, ending) + suffix),)
        if self.form == "comments":
            return (replace(chunk, raw=sse_text.prepend_lines(chunk.raw, _COMMENTS)),)
        if self.form == "multiline" and chunk.message is not None:
            return (chunk.replace_data(json_text.break_lines_after_commas(chunk.data)),)
        return None

    @staticmethod
    def _split_message(chunk: MessageChunk) -> tuple[Step, ...] | None:
        raw = chunk.raw
        if not _MULTIBYTE_LEAD.search(raw) and chunk.message is not None:
            raw = chunk.replace_data(json_text.unescape_first_multibyte_character(chunk.data)).raw
            if chunk.frame is not None and not _MULTIBYTE_LEAD.search(raw):
                raw = sse_text.prepend_lines(chunk.raw, ": 世界\n".encode())
        return (replace(chunk, raw=raw, split_for_delivery=_split_character),) if _MULTIBYTE_LEAD.search(raw) else None

    def _convert_media_type(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        head = context.buffered_steps[0]
        assert isinstance(head, HeadStep)
        if chunk.is_response:
            context.is_done = True
            yield context.record_firing()
            yield HeadStep(head.status, head.headers | {"content-type": SSE if self.form == "sse" else JSON})
            yield (
                MessageChunk.from_frame(Frame(0, data=b"\n".join(chunk.data.splitlines())))
                if self.form == "sse"
                else MessageChunk(chunk.data)
            )
            yield EndStep(True)
            return
        context.buffered_steps.append(chunk)
        context.counter += len(chunk.raw)
        # A request from the server can only be delivered on a stream.
        if "id" in get_object_at(chunk.message) or self.form == "sse" or context.counter > _MAX_BUFFERED_BYTES:
            yield from context.deactivate()
