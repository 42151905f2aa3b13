from collections.abc import Iterator

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.steps import MessageChunk, Step
from mcp_audit.observations.types import Effect


class Reorder(Fault):
    """Swap the next two events."""

    kind = "reorder"
    point = "first-message"
    supports_endpoint = False

    def get_effect(self) -> Effect:
        return "alters"

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        if chunk.is_event and context.buffered_steps:
            context.is_done = True
            yield from (context.record_firing(), chunk, context.buffered_steps.pop())
        elif chunk.is_event and not chunk.is_response:
            context.buffered_steps.append(chunk)
        else:
            yield chunk
