from collections.abc import Iterator

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.steps import MessageChunk, Step
from mcp_audit.observations.types import Effect


class Duplicate(Fault):
    """Deliver the next event twice."""

    kind = "duplicate"
    point = "first-message"
    supports_endpoint = False

    def get_effect(self) -> Effect:
        return "alters"

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        if chunk.is_event and (context.is_event_stream or context.target.is_stdio):
            context.is_done = True
            yield from (context.record_firing(), chunk)
        yield chunk
