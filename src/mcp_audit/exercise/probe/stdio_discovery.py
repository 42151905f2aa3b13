"""Detects the revisions of a stdio server. Each handshake needs its own process, which the scenarios then reuse."""

import asyncio
import time

from mcp_audit.errors import UserError
from mcp_audit.exercise.probe.client import UNLIMITED_SECONDS, Client
from mcp_audit.exercise.probe.response_reader import ResponseReader
from mcp_audit.exercise.probe.scenario import NONEXISTENT_VERSION, ProbeState, ScenarioRun, run_concurrently
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, V2026_07
from mcp_audit.rules.probing.intents import DISCOVERY, UNUSUAL
from mcp_audit.rules.quoting import truncate_text
from mcp_audit.wire.jsonrpc import RESULT, get_object_at

# A legacy server may ignore server/discover. The wait allows for several processes that start at the same time.
_START_TIME_MULTIPLIER = 4
_MIN_DISCOVER_SECONDS = 1.0


async def detect_stdio_revisions(probe: ProbeState) -> set[str]:
    """Return the supported revisions. Raise UserError if there is none."""
    supported: set[str] = set()
    revisions = [*reversed(HANDSHAKE_REVISIONS)]
    # The first process starts alone, because a launcher such as npx may have to install the server.
    if probe.opens_with_nonexistent_version:  # the server offers its newest revision, which saves one process
        first_response = await _try_revision(probe, NONEXISTENT_VERSION, supported)
    if not supported:
        first_response = await _try_revision(probe, revisions.pop(0), supported)
    revisions = [V2026_07, *(revision for revision in revisions if revision not in supported)]
    conflicts: list[str] = []

    async def try_concurrently(revision: str) -> None:
        if await _try_revision(probe, revision, supported) is None:
            conflicts.append(revision)

    assert first_response is not None
    if first_response.rpc_response.kind == RESULT:
        await run_concurrently(*map(try_concurrently, revisions))
    else:
        conflicts += revisions if first_response.rpc_responses else [V2026_07]
    for revision in conflicts:
        if await _try_revision(probe, revision, supported) is None:
            await _try_revision(probe, revision, supported)
    if not supported:
        raise UserError(_describe_failure(probe.context.target.name, first_response))
    if probe.context.is_single_process:
        probe.context.audit_context.add_note(
            "A process of the server exited while another was running, so the probe started one at a time."
        )
    return supported


async def _try_revision(probe: ProbeState, revision: str, supported: set[str]) -> ResponseReader | None:
    """Open `revision` in a new process, and update `supported`. Return None if another process prevented its start."""
    run = ScenarioRun(probe, revision)
    client = run.create_client()
    if run.is_stateless:
        response = await _send_discover_request(probe, client)
        result, error_data = response.rpc_response.result, get_object_at(response.rpc_response.error, "data")
        versions = result.get("supportedVersions", error_data.get("supported"))
        is_accepted = type(versions) is list and V2026_07 in versions
        client.capabilities = get_object_at(result, "capabilities")
    else:
        started_at = time.monotonic()
        request_intent = UNUSUAL if revision == NONEXISTENT_VERSION else DISCOVERY
        response = await client.initialize(request_intent)
        if not supported:
            probe.start_seconds = time.monotonic() - started_at
        is_accepted = response.rpc_response.result.get("protocolVersion") in HANDSHAKE_REVISIONS
        if is_accepted:
            await client.send_notification("initialized")
    if is_accepted:
        supported.add(client.revision)
        probe.idle_clients.setdefault(client.revision, []).append(client)
        return response
    await run.close()
    if client.stdio_transport.process.has_start_conflict:
        return None
    if response.is_missing and revision in HANDSHAKE_REVISIONS:
        probe.undetermined_revisions.add(revision)
    return response


async def _send_discover_request(probe: ProbeState, client: Client) -> ResponseReader:
    """Call `server/discover`. Silence shows a legacy server only if the same process then responds to `initialize`."""
    response = await client.start_request(client.build_request("server/discover"), DISCOVERY)
    read_task = asyncio.create_task(response.read(UNLIMITED_SECONDS))
    timeout = min(probe.context.budget.timeout, _MIN_DISCOVER_SECONDS + probe.start_seconds * _START_TIME_MULTIPLIER)
    await asyncio.wait([read_task], timeout=timeout)
    if not read_task.done():
        fallback_client = Client(probe.context, HANDSHAKE_REVISIONS[-1])
        fallback_client.transport = client.transport
        if (await fallback_client.initialize(DISCOVERY)).is_missing:
            probe.undetermined_revisions.add(V2026_07)
        await client.close()  # after both openings, the process belongs to neither era
    client.stdio_transport.is_exit_required = response.rpc_response.kind == RESULT
    return response


def _describe_failure(name: str, response: ResponseReader) -> str:
    rpc_response = response.rpc_response
    if not response.rpc_responses:
        hint = " (--timeout allows more; each message must end with a newline)" if response.status else ""
        return f"cannot probe {name}: {response.error_message}{hint}"
    if "protocolVersion" in rpc_response.result:
        version = truncate_text(ascii(rpc_response.result["protocolVersion"]), 40)
        return f"{name} supports only {version}, which is an unknown revision"
    if "message" in rpc_response.error:
        return f"{name} rejected initialize: {ascii(rpc_response.error['message'])[:2000]}"
    return f"{name} is not an MCP server: its response to initialize has no protocolVersion"
