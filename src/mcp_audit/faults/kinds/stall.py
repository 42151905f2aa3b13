from collections.abc import Iterator

from pydantic import Field

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault, Seconds
from mcp_audit.faults.steps import CutStep, Step, WaitStep
from mcp_audit.observations.types import Effect


class Stall(Fault):
    """Keep the connection open and send nothing more, as a dead peer behind a load balancer does."""

    kind = "stall"
    point = "before-response"

    duration: Seconds = Field(600.0, alias="for", description="The time until the connection is cut.")

    def get_effect(self) -> Effect:
        return "slows"

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        yield context.record_firing()
        yield WaitStep(self.duration)
        yield CutStep("abort")
