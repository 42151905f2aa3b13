from collections.abc import Iterator

from pydantic import Field

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault, Seconds
from mcp_audit.faults.steps import Step, WaitStep
from mcp_audit.observations.types import Effect


class Delay(Fault):
    """Pause the response for a duration, then continue."""

    kind = "delay"
    point = "before-headers"

    duration: Seconds = Field(alias="for", description="The duration of the pause.")

    def get_effect(self) -> Effect:
        return "slows"

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        yield context.record_firing()
        yield WaitStep(self.duration)
