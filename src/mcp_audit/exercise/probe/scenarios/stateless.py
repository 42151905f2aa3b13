"""Scenarios specific to 2026-07-28."""

from mcp_audit.exercise.probe.budget import SkipError
from mcp_audit.exercise.probe.client import SHORT_TIMEOUT_SECONDS, Client
from mcp_audit.exercise.probe.scenario import (
    NAME_PREFIX,
    NONEXISTENT_VERSION,
    ScenarioRun,
    define_scenario,
    get_list_method,
)
from mcp_audit.exercise.probe.scenarios.features import MISSING_URI
from mcp_audit.exercise.probe.scenarios.transport import read_stream_briefly
from mcp_audit.exercise.probe.stateless_client import encode_base64_header
from mcp_audit.protocol.revisions import HTTP, META_CAPABILITIES, META_PREFIX, META_VERSION, STDIO, V2026_07
from mcp_audit.rules.probing.intents import OLD_HEADERS, UNUSUAL, VALID_HEADERS
from mcp_audit.wire.headers import LAST_EVENT_ID_HEADER, SESSION_ID_HEADER, VERSION_HEADER
from mcp_audit.wire.jsonrpc import JsonObject, get_object_at

STATELESS_REVISIONS = [V2026_07]


def _build_named_request(client: Client) -> tuple[str, JsonObject, str] | None:
    """Return the method, parameters and name of a request that requires Mcp-Name and calls no tool, or None."""
    if "prompts" in client.capabilities:
        return "prompts/get", {"name": f"{NAME_PREFIX}-missing"}, f"{NAME_PREFIX}-missing"
    return ("resources/read", {"uri": MISSING_URI}, MISSING_URI) if "resources" in client.capabilities else None


@define_scenario("incomplete-meta", STATELESS_REVISIONS, transports=[HTTP, STDIO])
async def omit_meta_keys(run: ScenarioRun) -> None:
    """Omit each key of _meta in turn, then all of _meta."""
    client = await run.open_client()
    for key in (META_PREFIX + "clientInfo", META_CAPABILITIES, META_VERSION, None):
        request = client.build_request(get_list_method(client))
        if key is None:
            del request["params"]["_meta"]
        else:
            del request["params"]["_meta"][key]
        await (
            client.send_payload(request) if key == META_PREFIX + "clientInfo" else client.send_payload(request, UNUSUAL)
        )


@define_scenario("unsupported-version", STATELESS_REVISIONS, transports=[HTTP, STDIO])
async def send_unsupported_version(run: ScenarioRun) -> None:
    """Make a request in a version that does not exist."""
    client = await run.open_client()
    await client.call_method(
        get_list_method(client),
        {"_meta": {META_VERSION: NONEXISTENT_VERSION}},
        UNUSUAL,
        {VERSION_HEADER: NONEXISTENT_VERSION},
    )


@define_scenario(
    "removed-methods",
    STATELESS_REVISIONS,
    transports=[HTTP, STDIO],
    risk="a server that still has these methods may apply the log level or subscription to every client",
)
async def call_removed_methods(run: ScenarioRun) -> None:
    """Call the methods that 2026-07-28 removed."""
    client = await run.open_client()
    await client.call_method("ping", intent=UNUSUAL)
    await client.call_method(
        "logging/setLevel", {"level": NAME_PREFIX}, UNUSUAL
    )  # a real level might change the server's logging
    for method in ("resources/subscribe", "resources/unsubscribe"):
        await client.call_method(method, {"uri": MISSING_URI}, UNUSUAL)


@define_scenario("header-mismatch", STATELESS_REVISIONS)
async def send_mismatched_headers(run: ScenarioRun) -> None:
    """Send version, method and name headers that are missing or differ from the body."""
    client = await run.open_client()
    method = get_list_method(client)
    await client.call_method(method, {"_meta": {META_VERSION: NONEXISTENT_VERSION}}, UNUSUAL)
    await client.call_method(method, intent=UNUSUAL, headers={VERSION_HEADER: None})
    for value in (None, "completion/complete", method.upper()):
        await client.call_method(method, intent=UNUSUAL, headers={"mcp-method": value})
    if (named_request := _build_named_request(client)) is not None:
        for value in (None, f"{NAME_PREFIX}-other"):
            await client.call_method(named_request[0], named_request[1], UNUSUAL, {"mcp-name": value})


@define_scenario("header-spelling", STATELESS_REVISIONS)
async def vary_header_spelling(run: ScenarioRun) -> None:
    """Send valid headers with their names in upper case, and with a name in Base64."""
    client = await run.open_client()
    method = get_list_method(client)
    uppercase_headers = {
        "mcp-method": None,
        "MCP-METHOD": method,
        VERSION_HEADER: None,
        VERSION_HEADER.upper(): run.revision,
    }
    await client.call_method(method, intent=VALID_HEADERS, headers=uppercase_headers)
    if (named_request := _build_named_request(client)) is not None:
        await client.call_method(
            named_request[0], named_request[1], VALID_HEADERS, {"mcp-name": encode_base64_header(named_request[2])}
        )


@define_scenario("old-mechanisms", STATELESS_REVISIONS)
async def use_removed_mechanisms(run: ScenarioRun) -> None:
    """Send GET, a session ID and Last-Event-ID to a server that supports only 2026-07-28."""
    if run.probe.revisions != STATELESS_REVISIONS:
        raise SkipError("the server also supports earlier revisions, which have them")
    client = await run.open_client()
    await read_stream_briefly(client, UNUSUAL)
    legacy_headers = {
        SESSION_ID_HEADER: f"{NAME_PREFIX}-no-such-session",
        LAST_EVENT_ID_HEADER: f"{NAME_PREFIX}-no-such-event",
    }
    await client.call_method(client.noop_method, intent=OLD_HEADERS, headers=legacy_headers)


@define_scenario("two-connections", STATELESS_REVISIONS)
async def list_on_two_connections(run: ScenarioRun) -> None:
    """List each feature on two connections in turn."""
    clients = [await run.open_client(), await run.open_client()]
    for feature in ("tools", "prompts", "resources"):
        if feature in clients[0].capabilities:
            for client in clients * 2:
                await client.call_method(f"{feature}/list", headers={"user-agent": "mcp-audit"})


@define_scenario("subscription", STATELESS_REVISIONS, transports=[HTTP, STDIO], is_concurrent=True)
async def open_subscription(run: ScenarioRun) -> None:
    """Subscribe to list changes, then close the stream."""
    client = await run.open_client()
    features = [
        name
        for name in ("tools", "prompts", "resources")
        if get_object_at(client.capabilities, name).get("listChanged")
    ]
    if not features:
        raise SkipError("the server announces no changes to its lists")
    request = client.build_request(
        "subscriptions/listen", {"notifications": {f"{name}ListChanged": True for name in features}}
    )
    response = await client.start_request(request, timeout=client.get_timeout(request, UNUSUAL))
    await response.read(SHORT_TIMEOUT_SECONDS * 10, lambda: response.first_event or response.other_message_count)
    await (response.close() if response.is_answered else client.cancel_request(response))
