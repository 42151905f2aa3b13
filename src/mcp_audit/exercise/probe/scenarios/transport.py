"""Scenarios for the HTTP methods, media types, headers and streams of Streamable HTTP."""

from mcp_audit.exercise.probe.budget import SkipError
from mcp_audit.exercise.probe.client import SHORT_TIMEOUT_SECONDS, Client
from mcp_audit.exercise.probe.http_transport import HeaderOverrides
from mcp_audit.exercise.probe.response_reader import ResponseReader
from mcp_audit.exercise.probe.scenario import (
    ALL_TRANSPORTS,
    NAME_PREFIX,
    NONEXISTENT_VERSION,
    ScenarioRun,
    define_scenario,
    get_list_method,
    run_concurrently,
)
from mcp_audit.protocol.revisions import (
    HANDSHAKE_REVISIONS,
    HTTP,
    STDIO,
    V2025_03,
    V2025_06,
    V2025_11,
    get_revisions_between,
)
from mcp_audit.rules.probing.intents import AFTER_BATCH, CONCURRENT, PLAIN, UNUSUAL
from mcp_audit.wire.headers import JSON, SSE, VERSION_HEADER
from mcp_audit.wire.jsonrpc import EMPTY_OBJECT, RESULT

STREAMABLE_REVISIONS = get_revisions_between(V2025_03)
SESSION_REVISIONS = get_revisions_between(V2025_03, V2025_11)
CANCELLATION_RISK = "without a session of its own, a cancellation may reach the call of another client"


async def read_stream_briefly(
    client: Client, intent: str = PLAIN, headers: HeaderOverrides = EMPTY_OBJECT
) -> ResponseReader:
    """GET a stream, and close it after a short timeout. Some servers delay the head until the first event."""
    response = await client.start_request(None, intent, headers, "GET", timeout=SHORT_TIMEOUT_SECONDS * 10)
    await response.read(SHORT_TIMEOUT_SECONDS if response.is_stream else client.get_timeout(None, UNUSUAL))
    return response


@define_scenario("concurrent-posts", STREAMABLE_REVISIONS, transports=[HTTP, STDIO])
async def send_concurrent_posts(run: ScenarioRun) -> None:
    """Send three requests at the same time."""
    client = await run.open_client()
    if (await client.call_method(get_list_method(client))).rpc_response.kind != RESULT:
        raise SkipError("the request fails even without concurrency")
    await run_concurrently(*(client.call_method(get_list_method(client), intent=CONCURRENT) for _ in range(3)))


@define_scenario(
    "standalone-get",
    SESSION_REVISIONS,
    is_concurrent=True,
    risk_without_session="without a session of its own, a GET may take over the stream of another client",
)
async def open_standalone_stream(run: ScenarioRun) -> None:
    """Open the standalone stream, and send a request while it is open."""
    client = await run.open_client()
    stream = await client.start_request(None, http_method="GET", timeout=SHORT_TIMEOUT_SECONDS * 10)
    if stream.is_stream:
        await client.call_method(get_list_method(client))
    await stream.read(SHORT_TIMEOUT_SECONDS if stream.is_stream else client.get_timeout(None, UNUSUAL))


@define_scenario("late-cancel", HANDSHAKE_REVISIONS, transports=ALL_TRANSPORTS, risk_without_session=CANCELLATION_RISK)
async def cancel_completed_request(run: ScenarioRun) -> None:
    """Cancel a request that has just completed, then send another."""
    client = await run.open_client()
    await client.cancel_request(await client.call_method(get_list_method(client)))
    await client.call_method(client.noop_method)


@define_scenario("accept", STREAMABLE_REVISIONS)
async def vary_accept_header(run: ScenarioRun) -> None:
    """Accept only JSON, only an event stream, and anything."""
    client = await run.open_client()
    for media_type in (JSON, SSE, "*/*"):
        await client.call_method(client.noop_method, intent=UNUSUAL, headers={"accept": media_type})


@define_scenario(
    "http-methods",
    STREAMABLE_REVISIONS,
    risk="a DELETE without a session ID may close a transport that all clients share",
)
async def send_unsupported_http_methods(run: ScenarioRun) -> None:
    """Send a PUT, and a DELETE without a session ID."""
    client = await run.open_client()
    await client.send_payload(client.build_request(client.noop_method), UNUSUAL, http_method="PUT")
    await run.create_client().send_payload(None, UNUSUAL, http_method="DELETE")


@define_scenario("malformed-input", STREAMABLE_REVISIONS, risk="a body that is not valid JSON-RPC may crash the server")
async def send_malformed_bodies(run: ScenarioRun) -> None:
    """Send a request without an ID, JSON that is not JSON-RPC, and a body that is not JSON."""
    client = await run.open_client()
    request = client.build_request(get_list_method(client))
    headers = client.build_headers(request)
    del request["id"]
    for payload in (request, {NAME_PREFIX: True}, b'{"jsonrpc": "2.0", "method":'):
        await client.send_payload(payload, UNUSUAL, headers)


@define_scenario("version-header", [V2025_06, V2025_11], should_run_per_revision=True)
async def vary_version_header(run: ScenarioRun) -> None:
    """Omit the version header, then send a nonexistent version."""
    client = await run.open_client()
    for version in (None, NONEXISTENT_VERSION):
        await client.call_method(client.noop_method, intent=UNUSUAL, headers={VERSION_HEADER: version})


@define_scenario("batch", [V2025_03], transports=[HTTP, STDIO])
async def send_batch(run: ScenarioRun) -> None:
    """Send two requests in one batch."""
    client = await run.open_client()
    methods = client.noop_method, get_list_method(client)
    batch = [client.build_request(method) for method in methods]
    if not run.context.is_stdio:
        await client.send_payload(batch, UNUSUAL)
        return
    # Many stdio servers ignore a batch. Responses to later requests show that without a wait for the timeout.
    response = await client.start_request(batch, UNUSUAL)
    for method in methods:
        await client.call_method(method, intent=AFTER_BATCH)
    await response.read(2 * SHORT_TIMEOUT_SECONDS)
    if not response.is_answered:
        await client.close()
