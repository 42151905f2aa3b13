"""Scenarios for the process and the pipes of a stdio server."""

import asyncio
import json

from mcp_audit.exercise.probe.attribution import START_UP_SCENARIO
from mcp_audit.exercise.probe.client import SHORT_TIMEOUT_SECONDS
from mcp_audit.exercise.probe.scenario import NAME_PREFIX, ScenarioRun, define_scenario, get_list_method
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, STDIO
from mcp_audit.rules.probing.intents import AFTER_MALFORMED, PLAIN, UNUSUAL

_LARGE_MESSAGE_CHARS = 200_000  # several times the capacity of a pipe


@define_scenario(START_UP_SCENARIO, transports=[STDIO])
async def measure_start_up(run: ScenarioRun) -> None:
    """Send the opening request as soon as the process starts, and report the time until its response."""
    client = await run.open_client()
    await client.call_method(client.noop_method)
    run.context.audit_context.add_note(
        f"The server sent its first response {run.probe.start_seconds:.1f} s after it was started."
    )


@define_scenario("stray-output", transports=[STDIO])
async def wait_for_stray_output(run: ScenarioRun) -> None:
    """Leave the server idle between two requests, and read all that it writes to stdout."""
    client = await run.open_client()
    await client.call_method(get_list_method(client))
    await asyncio.sleep(SHORT_TIMEOUT_SECONDS)
    await client.call_method(client.noop_method)


@define_scenario("crash", transports=[STDIO])
async def send_uncommon_messages(run: ScenarioRun) -> None:
    """Send valid input that often crashes a server: unknown notifications, a large message, a split write."""
    client = await run.open_client()
    await client.send_notification(f"{NAME_PREFIX}/unknown")
    await client.send_notification("cancelled", {"requestId": f"{NAME_PREFIX}-no-such-request"})
    await client.call_method(client.noop_method)
    await client.call_method(client.noop_method, {"_meta": {f"{NAME_PREFIX}-padding": "x" * _LARGE_MESSAGE_CHARS}})
    request = client.build_request(client.noop_method) | {"id": f"{NAME_PREFIX}-\u00e9\u2028\U0001f50d"}
    line = json.dumps(request, ensure_ascii=False).encode()
    split_index = line.index("\u00e9".encode()) + 1  # inside a UTF-8 sequence
    client.stdio_transport.process.write(line[:split_index], PLAIN)
    await asyncio.sleep(SHORT_TIMEOUT_SECONDS / 5)
    await client.finish_request(await client.start_split_request(request, line[split_index:]), request)


@define_scenario("malformed-lines", transports=[STDIO])
async def send_malformed_lines(run: ScenarioRun) -> None:
    """Send a line that is not JSON and one that is not JSON-RPC, then a valid request."""
    client = await run.open_client()
    for payload in (NAME_PREFIX.encode(), {NAME_PREFIX: True}):
        await client.start_request(payload, UNUSUAL)
    await client.call_method(client.noop_method, intent=AFTER_MALFORMED)


@define_scenario("shutdown", transports=[STDIO])
async def close_stdin(run: ScenarioRun) -> None:
    """Close stdin and wait for the exit. Send SIGTERM and SIGKILL only if the server keeps running."""
    client = await run.open_client()
    await client.call_method(client.noop_method)
    client.stdio_transport.is_exit_required = True
    await client.close()
    if run.revision in HANDSHAKE_REVISIONS and client.stdio_transport.process.was_signalled:
        run.context.audit_context.add_note(
            "The server kept running after its stdin was closed, and was stopped with a signal. Revisions before "
            "2026-07-28 allow that."
        )
