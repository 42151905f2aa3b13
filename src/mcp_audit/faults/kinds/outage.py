from collections.abc import Iterator

from pydantic import Field

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault, Seconds
from mcp_audit.faults.steps import Callback, CutStep, Step


class Outage(Fault):
    """Cut every open stream, and reset the connection of every MCP request for a duration."""

    kind = "outage"
    point = "before-response"
    supports_stdio = False

    duration: Seconds = Field(2.0, alias="for", description="The duration of the outage.")

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        yield context.record_firing()
        yield Callback(lambda: context.start_outage(self.duration))
        yield CutStep("abort")
