from collections.abc import Iterator

from pydantic import Field

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault, Seconds
from mcp_audit.faults.steps import CutStep, HeadStep, MessageChunk, Step
from mcp_audit.wire.sse import Frame


class Poll(Fault):
    """Send `retry`, then end the connection cleanly, as a polling server does. It waits for an event ID first."""

    kind = "poll"
    point = "before-headers"
    supports_endpoint = False
    supports_stdio = False

    retry: Seconds = Field(0.5, description="The reconnection delay to send to the client.")

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        if context.has_event_id and context.is_event_stream and context.is_head_sent:
            yield from self._close_stream(context)

    def transform_head(self, context: FaultContext, head: HeadStep) -> Iterator[Step]:
        yield head
        if context.has_event_id and context.is_event_stream:
            yield from self._close_stream(context)

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        yield chunk
        if chunk.is_response:
            context.is_done = True
        elif chunk.frame is not None and chunk.frame.id:
            yield from self._close_stream(context)

    def _close_stream(self, context: FaultContext) -> Iterator[Step]:
        yield context.record_firing()
        yield MessageChunk.from_frame(Frame(0, retry=round(self.retry * 1000)))
        yield CutStep("end")
