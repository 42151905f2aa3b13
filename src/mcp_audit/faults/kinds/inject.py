import json
from collections.abc import Iterator

from pydantic import Field

from mcp_audit.faults import json_text
from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.steps import MessageChunk, Step
from mcp_audit.observations.types import Effect
from mcp_audit.wire.sse import Frame


class Inject(Fault):
    """Insert a custom message into the server's stream, before the next message."""

    kind = "inject"
    point = "first-message"
    supports_endpoint = False

    message: str = Field(description="The message, as JSON.")

    def get_effect(self) -> Effect:
        return "alters"

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        if context.target.is_stdio or (context.is_event_stream and context.is_head_sent):
            context.is_done = True
            data = self._encode_message()
            yield context.record_firing()
            yield (
                MessageChunk(data + b"\n") if context.target.is_stdio else MessageChunk.from_frame(Frame(0, data=data))
            )

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        yield from self.start_injection(context)
        yield chunk

    def _encode_message(self) -> bytes:
        """JSON is sent as written, on one line. A JSON string stands for its content, which need not be JSON."""
        data = json_text.encode_text(self.message)
        if not json_text.is_json(self.message):
            return data
        is_string = self.message.startswith('"')
        return json_text.encode_text(json.loads(data)) if is_string else json_text.remove_line_breaks(data)
