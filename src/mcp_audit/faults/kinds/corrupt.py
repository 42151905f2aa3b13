from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.steps import MessageChunk, Step
from mcp_audit.observations.types import Effect


class Corrupt(Fault):
    """Corrupt the next message, and leave its framing intact."""

    kind = "corrupt"
    point = "first-message"

    how: Literal["truncate", "utf8"] = Field(
        "truncate", description="Truncate its JSON to half, or insert a byte that is invalid in UTF-8."
    )

    def get_effect(self) -> Effect:
        return "alters"

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        if chunk.message is None:
            yield chunk
            return
        context.is_done = True
        data = chunk.data.strip()
        yield context.record_firing()
        yield chunk.replace_data(data[: len(data) // 2] if self.how == "truncate" else data.replace(b'"', b'"\xff', 1))
