from collections.abc import Iterator
from dataclasses import replace

from pydantic import Field

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.steps import MessageChunk, RawChunk, Step, WaitStep
from mcp_audit.observations.types import Effect

_WRITES_PER_SECOND = 20
_MAX_WRITE_COUNT = 10_000  # per message


class Throttle(Fault):
    """Deliver the response at a limited rate, in small chunks."""

    kind = "throttle"
    point = "before-headers"

    bps: int = Field(1000, ge=1, description="Bytes per second.")

    def get_effect(self) -> Effect:
        return "slows"

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterator[Step]:
        yield context.record_firing()
        yield replace(chunk, split_for_delivery=self._split_with_delays)

    def _split_with_delays(self, raw: bytes) -> Iterator[RawChunk | WaitStep]:
        size = max(1, self.bps // _WRITES_PER_SECOND, len(raw) // _MAX_WRITE_COUNT)
        for offset in range(0, len(raw), size):
            fragment = raw[offset : offset + size]
            yield WaitStep(len(fragment) / self.bps)
            yield RawChunk(fragment)
