from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.steps import CutStep, EndStep, MessageChunk, RawChunk, Step


class CutFault(Fault):
    """End the connection in the middle of a response. Other connections are unaffected."""

    kind = "cut"
    point = "before-response"
    should_drop_raw_chunks = True

    how: Literal["abort", "reset", "end"] = Field(
        "abort", description="Close the connection, reset it, or end the body cleanly. On HTTP/2 only the stream ends."
    )
    upstream: Literal["close", "keep"] = Field(
        "close",
        description="With keep, the server's connection stays open, and the audit observes what the client missed.",
    )
    withhold: int = Field(
        0, ge=0, description="First read this many more events from the server without delivering them."
    )

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        yield context.record_firing()
        if not self.withhold and context.point != "mid-event":
            yield self._create_cut_step()

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        if context.point == "mid-event" and not context.counter:
            yield RawChunk(chunk.raw[: len(chunk.raw.rstrip()) - max(1, len(chunk.data) // 2)])
        context.counter += chunk.is_event
        if context.counter >= self.withhold or chunk.may_be_last:
            yield self._create_cut_step()

    def transform_end(self, context: FaultContext, end: EndStep) -> Iterator[Step]:
        yield self._create_cut_step()

    def _create_cut_step(self) -> CutStep:
        return CutStep(self.how, keeps_upstream=self.upstream == "keep")
