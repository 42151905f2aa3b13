"""Scenarios that check whether the messages of a call reach the right client, and in time."""

import asyncio

from mcp_audit.exercise.probe.budget import InconclusiveError, SkipError
from mcp_audit.exercise.probe.client import SHORT_TIMEOUT_SECONDS, Client
from mcp_audit.exercise.probe.context import RULE_CHECK_MARGIN_SECONDS
from mcp_audit.exercise.probe.scenario import ScenarioRun, define_scenario, run_concurrently
from mcp_audit.exercise.probe.scenarios.tools import build_progress_request, measure_baseline
from mcp_audit.exercise.probe.scenarios.transport import STREAMABLE_REVISIONS
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE
from mcp_audit.rules.causes.delivery import MIN_BURST_PROGRESS_COUNT, MIN_PROBE_SILENCE_SECONDS
from mcp_audit.wire.jsonrpc import JsonObject


@define_scenario("same-request-id", needs_call=True, transports=[HTTP, LEGACY_SSE], is_concurrent=True)
async def send_same_request_id(run: ScenarioRun) -> None:
    """Call the tool from two clients at once, with the same request ID and different progress tokens."""
    baseline = await measure_baseline(run)
    first_client, params = await run.open_non_task_client()
    second_client, _ = await run.open_non_task_client()
    assert run.probe.call is not None
    other_params = params | {"arguments": run.probe.call.other_arguments or params["arguments"]}
    first_request = build_progress_request(first_client, "tools/call", params)
    second_request = build_progress_request(second_client, "tools/call", other_params) | {"id": first_request["id"]}
    # The call alone has finished in time, so the probe waits until the audit reports a missing response.
    timeout = run.context.budget.timeout + RULE_CHECK_MARGIN_SECONDS

    async def call_tool(client: Client, request: JsonObject, delay_seconds: float) -> None:
        await asyncio.sleep(delay_seconds)
        response = await client.start_request(request, timeout=timeout)
        if response.is_stream and not baseline.is_closed_early:
            await response.read(timeout, lambda: response.is_answered, should_extend_timeout=True)
        if response.is_missing:
            raise InconclusiveError("one of two concurrent calls with the same request ID got no response")
        await client.finish_request(response, request)

    await run_concurrently(
        call_tool(first_client, first_request, 0),
        call_tool(second_client, second_request, min(baseline.duration_seconds / 10, SHORT_TIMEOUT_SECONDS)),
    )


@define_scenario("buffering", STREAMABLE_REVISIONS, needs_call=True, is_concurrent=True)
async def detect_buffering(run: ScenarioRun) -> None:
    """Time the progress of the call, to detect an intermediary that delivers it in one burst with the response."""
    baseline = await measure_baseline(run)
    if baseline.duration_seconds < MIN_PROBE_SILENCE_SECONDS or baseline.message_count < MIN_BURST_PROGRESS_COUNT:
        raise SkipError(
            f"it needs a call that takes {MIN_PROBE_SILENCE_SECONDS:g} s and reports progress "
            f"{MIN_BURST_PROGRESS_COUNT} times"
        )
    client, params = await run.open_non_task_client()
    await client.send_payload(build_progress_request(client, "tools/call", params))
