"""The fault pipeline, without a transport."""

import asyncio
import random
from unittest.mock import Mock

from mcp_audit.faults.armed_fault import ArmedFault
from mcp_audit.faults.execution import FaultExecution
from mcp_audit.faults.kinds.drop import Drop
from mcp_audit.faults.pipeline import FaultPipeline
from mcp_audit.faults.steps import CutStep, HeadStep
from mcp_audit.faults.target import FaultTarget


class RaisingFault(Drop):
    point = "before-headers"

    def transform_head(self, context, head):
        raise KeyError("internal")


def test_exception_in_hook_is_reported_and_aborts_response():
    armed_fault, host, writer = ArmedFault(1, "drop", RaisingFault(), random.Random(0)), Mock(), Mock()
    armed_fault.pending_executions.append(
        execution := FaultExecution(armed_fault, FaultTarget(1, "call", ()), host, {})
    )

    async def push_head():
        FaultPipeline([execution], writer).push_step(HeadStep(200, {}))

    asyncio.run(push_head())
    assert type(host.on_fault_error.call_args.args[0]) is KeyError
    writer.write_step.assert_called_once_with(CutStep("abort"))
