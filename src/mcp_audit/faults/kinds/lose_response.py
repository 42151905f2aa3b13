from collections.abc import Iterable, Iterator
from typing import Literal

from pydantic import Field

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import MAX_WAIT_SECONDS, Fault
from mcp_audit.faults.steps import CutStep, EndStep, HeadStep, MessageChunk, Step, WaitStep
from mcp_audit.observations.types import Effect


class LoseResponse(Fault):
    """Let the server run the call until its response or first request, and deliver nothing after the point."""

    kind = "lose-response"
    point = "before-headers"
    should_drop_raw_chunks = True

    how: Literal["abort", "reset", "hang"] = Field(
        "abort", description="Then close the connection, reset it, or leave it open."
    )

    def get_effect(self) -> Effect:
        return "slows" if self.how == "hang" else "breaks"

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        yield context.record_firing()

    def transform_head(self, context: FaultContext, head: HeadStep) -> Iterable[Step]:
        return ()

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterable[Step]:
        return self._create_final_steps() if chunk.may_be_last else ()

    def transform_end(self, context: FaultContext, end: EndStep) -> Iterable[Step]:
        return self._create_final_steps()

    def _create_final_steps(self) -> Iterable[Step]:
        return (WaitStep(MAX_WAIT_SECONDS), CutStep("abort")) if self.how == "hang" else (CutStep(self.how),)
