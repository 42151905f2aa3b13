"""Detects whether a target is an MCP server, and which transport and revisions the server supports."""

from urllib.parse import urlsplit

from mcp_audit.errors import UserError
from mcp_audit.exercise.probe.budget import InconclusiveError
from mcp_audit.exercise.probe.client import Client
from mcp_audit.exercise.probe.legacy_sse import LegacySseClient
from mcp_audit.exercise.probe.response_reader import ResponseReader
from mcp_audit.exercise.probe.scenario import NONEXISTENT_VERSION, ProbeState, ScenarioRun
from mcp_audit.exercise.probe.stdio_discovery import detect_stdio_revisions
from mcp_audit.exercise.probe.target import TOKEN_VARIABLE, Target
from mcp_audit.exercise.probe.tool_selection import select_tool
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, REVISIONS, V2026_07
from mcp_audit.rules.probing.intents import DISCOVERY
from mcp_audit.rules.quoting import truncate_text
from mcp_audit.wire.headers import parse_media_type
from mcp_audit.wire.jsonrpc import RESULT, get_object_at

_MAX_REDIRECTS = 3


async def discover_server(probe: ProbeState) -> None:
    """Store the server's revisions, transport and tools in `probe`. Raise UserError if the server cannot be probed."""
    supported = await (detect_stdio_revisions if probe.context.is_stdio else _detect_http_revisions)(probe)
    probe.revisions = [revision for revision in reversed(REVISIONS) if revision in supported]
    run = ScenarioRun(probe, probe.revisions[0])
    client = await run.open_client()
    tools = await client.list_items("tools/list", "tools") if "tools" in client.capabilities or probe.call else []
    await run.close()
    select_tool(probe, tools)


async def _detect_http_revisions(probe: ProbeState) -> set[str]:
    supported = {V2026_07} if await _supports_stateless_revision(probe) else set()
    first_response = await _try_handshakes(probe, supported)
    if (
        not supported
        and first_response.status in (200, 400, 404, 405)
        and not (first_response.is_success and first_response.rpc_responses)
    ):
        probe.is_legacy_sse = await _has_legacy_endpoint(probe)
        if probe.is_legacy_sse:
            probe.undetermined_revisions.clear()  # those requests went to the URL of the event stream
            first_response = await _try_handshakes(probe, supported)
    if not supported:
        raise UserError(_describe_discovery_failure(probe.context.target, first_response))
    return supported


async def request_challenge(probe: ProbeState) -> None:
    """Send requests without a token, so that a protected server's 401 sets `ProbeContext.challenge`."""
    await _send_discover_request(probe)
    run = ScenarioRun(probe, HANDSHAKE_REVISIONS[-1])
    response = await _try_initialize(run.create_client())
    await run.close()
    if not response.status:
        raise UserError(_describe_discovery_failure(probe.context.target, response))


async def _try_initialize(client: Client) -> ResponseReader:
    """Send `initialize`. Repeat it as PLAIN if it needs a token, because only that 401 begins a login in the audit."""
    response = await client.initialize(DISCOVERY)
    if response.status == 401 and not response.authorization:
        try:
            return await client.initialize()
        except InconclusiveError:
            client.context.budget.failure_count -= 1  # this rejection is expected
    return response


async def _send_discover_request(probe: ProbeState) -> ResponseReader:
    """Call `server/discover`. Follow same-origin redirects, and update the target URL."""
    target, run = probe.context.target, ScenarioRun(probe, V2026_07)
    for _ in range(_MAX_REDIRECTS + 1):
        response = await run.create_client().call_method("server/discover", intent=DISCOVERY)
        await run.close()
        if not (300 <= response.status < 400 and "location" in response.headers):
            break
        if (url := target.resolve_url(response.headers["location"])) is None:
            location = truncate_text(response.headers["location"].partition("?")[0], 200)
            raise UserError(f"{target.name} redirects to another origin, which the probe does not follow: {location}")
        target.url = url
    return response


async def _supports_stateless_revision(probe: ProbeState) -> bool:
    """Return whether the server supports 2026-07-28."""
    response, run = await _send_discover_request(probe), ScenarioRun(probe, V2026_07)
    versions = response.rpc_response.result.get("supportedVersions")
    if type(versions) is list:
        return V2026_07 in versions
    if not response.status:
        probe.undetermined_revisions.add(V2026_07)
        return False
    # A server may implement everything except server/discover. An older server may accept any version, so the
    # request uses a nonexistent version, against which the response is not evaluated.
    response = await run.create_client(NONEXISTENT_VERSION).call_method("tools/list", intent=DISCOVERY)
    await run.close()
    if response.is_missing:
        probe.undetermined_revisions.add(V2026_07)
    offered = get_object_at(response.rpc_response.error, "data").get("supported")
    return "resultType" in response.rpc_response.result or (type(offered) is list and V2026_07 in offered)


async def _try_handshakes(probe: ProbeState, supported: set[str]) -> ResponseReader:
    """Add each handshake revision that the server accepts or offers to `supported`. Return the first response."""
    responses = []
    for index, revision in reversed(list(enumerate(HANDSHAKE_REVISIONS))):
        run = ScenarioRun(probe, revision)
        client = run.create_client()
        responses.append(response := await _try_initialize(client))
        if (
            response.rpc_response.kind == RESULT
            and response.rpc_response.result.get("protocolVersion") in HANDSHAKE_REVISIONS
        ):
            supported.add(client.revision)
            await client.send_notification("initialized")
        if client.session_id is not None and not probe.has_session_ids:
            probe.has_session_ids = True
            await _detect_shared_session(run, client.revision)
        await run.close()
        if response.is_missing:
            probe.undetermined_revisions.update(HANDSHAKE_REVISIONS[: index + 1])
        if not (response.status == 400 or (response.is_success and response.rpc_responses)):
            break
    return responses[0]


async def _detect_shared_session(run: ScenarioRun, revision: str) -> None:
    """Open a second session before the first is deleted. Equal IDs set `ProbeContext.has_shared_session`."""
    client = run.create_client(revision)
    if (await client.initialize(DISCOVERY)).rpc_response.kind == RESULT:
        await client.send_notification("initialized")


async def _has_legacy_endpoint(probe: ProbeState) -> bool:
    target, client = probe.context.target, LegacySseClient(probe.context, HANDSHAKE_REVISIONS[0])
    probe.clients.append(client)
    endpoint = await client.open_event_stream()
    await client.close()
    if endpoint is not None and target.resolve_url(endpoint) is None:
        raise UserError(f"{target.name} is an HTTP+SSE server whose message endpoint is on another origin")
    return endpoint is not None


def _describe_discovery_failure(target: Target, response: ResponseReader) -> str:
    name, status, rpc_response = target.name, response.status, response.rpc_response
    if not status or (response.error_message and not response.rpc_responses):
        return f"cannot probe {name}: {response.error_message}"
    if status in (401, 403) and "authorization" in target.headers:
        return f"{name} rejected the credentials (HTTP {status})"
    if status in (401, 403):
        return f"{name} needs authorization (HTTP {status}): set {TOKEN_VARIABLE}, or pass --header 'Name: value'"
    if "protocolVersion" in rpc_response.result:
        version = truncate_text(ascii(rpc_response.result["protocolVersion"]), 40)
        return f"{name} supports only {version}, which is an unknown revision"
    if "jsonrpc" in rpc_response.body and "message" in rpc_response.error:
        return f"{name} rejected initialize (HTTP {status}): {ascii(rpc_response.error['message'])[:2000]}"
    media_type = truncate_text(parse_media_type(response.headers.get("content-type", "")), 60) or "no content type"
    hint = "; the path is often /mcp" if status == 404 and not urlsplit(name).path.strip("/") else ""
    return f"{name} is not an MCP endpoint: initialize got HTTP {status} with {media_type}{hint}"
