from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator

from mcp_audit.faults import sse_text
from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.steps import HeadStep, MessageChunk, Step
from mcp_audit.observations.types import Effect


class Strip(Fault):
    """Remove a header, or the IDs of events, as a misconfigured gateway does."""

    kind = "strip"
    point = "request"
    supports_stdio = False

    header: str | None = Field(None, description="The header to remove.")
    side: Literal["response", "request"] = Field(
        "response", alias="from", description="The HTTP message to remove the header from."
    )
    ids: bool = Field(False, description="Remove the `id` line of every event.")

    @model_validator(mode="after")
    def _validate_operation(self) -> Self:
        if self.ids == (self.header is not None):
            raise ValueError("give either header=NAME or ids")
        if self.header is not None and (self.after is not None or self.at is not None):
            raise ValueError("after= and at= do not apply to header=")
        if (self.header or "").lower() in ("content-length", "transfer-encoding", "host"):
            raise ValueError(f"header={self.header} cannot be removed, because HTTP requires it")
        return self

    def get_effect(self) -> Effect:
        return "alters-request" if self.side == "request" else "alters"

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        if self.header and self.side == "request":
            context.is_done = True
            if context.request_headers.pop(self.header.lower(), None) is not None:
                yield context.record_firing()
            context.release_reservation()

    def transform_head(self, context: FaultContext, head: HeadStep) -> Iterator[Step]:
        if self.header and self.header.lower() in head.headers:
            yield context.record_firing()
            head = HeadStep(
                head.status, {name: value for name, value in head.headers.items() if name != self.header.lower()}
            )
        yield head

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        if self.ids and chunk.frame is not None and chunk.frame.id is not None:
            yield context.record_firing()
            chunk = replace(
                chunk, raw=sse_text.replace_field(chunk.raw, b"id", []), frame=replace(chunk.frame, id=None)
            )
        yield chunk
