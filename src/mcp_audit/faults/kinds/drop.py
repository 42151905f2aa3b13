from collections.abc import Iterator

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.steps import MessageChunk, Step
from mcp_audit.observations.types import Effect


class Drop(Fault):
    """Drop the next event."""

    kind = "drop"
    point = "first-message"

    def get_effect(self) -> Effect:
        return "alters"

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        context.is_done = chunk.is_event
        yield context.record_firing() if chunk.is_event else chunk
