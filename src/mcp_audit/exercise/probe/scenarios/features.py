"""Scenarios for the server's lists, and for names that are not in them."""

from mcp_audit.exercise.probe.attribution import TOOL_DEFINITIONS_SCENARIO
from mcp_audit.exercise.probe.budget import SkipError
from mcp_audit.exercise.probe.client import Client
from mcp_audit.exercise.probe.scenario import ALL_TRANSPORTS, NAME_PREFIX, ScenarioRun, define_scenario, get_list_method
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, V2025_11
from mcp_audit.rules.probing.intents import MISSING_ARGUMENT, UNKNOWN_METHOD, UNKNOWN_NAME, UNUSUAL
from mcp_audit.wire.jsonrpc import get_object_at

MISSING_URI = f"{NAME_PREFIX}://missing/resource"


@define_scenario("lists", should_run_per_revision=True, transports=ALL_TRANSPORTS)
async def list_features(run: ScenarioRun) -> None:
    """List the tools, prompts and resources that the server declares."""
    client = await run.open_client()
    await client.call_method(client.noop_method)
    for feature in ("tools", "prompts", "resources"):
        if feature in client.capabilities:
            await client.list_items(f"{feature}/list", feature)


@define_scenario(TOOL_DEFINITIONS_SCENARIO, transports=ALL_TRANSPORTS)
async def lint_tool_definitions(run: ScenarioRun) -> None:
    """List all tools, to find names and schemas that are invalid or that widely used hosts reject."""
    client = await run.open_client()
    if "tools" not in client.capabilities or not await client.list_items("tools/list", "tools"):
        raise SkipError("the server lists no tool")


@define_scenario("unknown-method", transports=ALL_TRANSPORTS)
async def call_unknown_method(run: ScenarioRun) -> None:
    """Call a method that does not exist."""
    await (await run.open_client()).call_method(f"{NAME_PREFIX}/no-such-method", intent=UNKNOWN_METHOD)


@define_scenario("unknown-names", transports=ALL_TRANSPORTS)
async def request_unknown_names(run: ScenarioRun) -> None:
    """Request a resource, prompt, page and task that do not exist."""
    client = await run.open_client()
    capabilities = client.capabilities
    if "resources" in capabilities and not await _has_wildcard_template(client):
        await client.call_method("resources/read", {"uri": MISSING_URI}, UNKNOWN_NAME)
    if "prompts" in capabilities:
        await client.call_method("prompts/get", {"name": f"{NAME_PREFIX}-missing"}, UNKNOWN_NAME)
        await _omit_prompt_argument(client)
    if get_list_method(client) != client.noop_method:
        await client.call_method(get_list_method(client), {"cursor": f"{NAME_PREFIX}-no-such-page"}, UNKNOWN_NAME)
    if run.revision == V2025_11 and "tasks" in capabilities:
        await client.call_method("tasks/get", {"taskId": f"{NAME_PREFIX}-missing"}, UNKNOWN_NAME)
        if "cancel" in get_object_at(capabilities, "tasks"):
            await client.call_method("tasks/cancel", {"taskId": f"{NAME_PREFIX}-missing"}, UNKNOWN_NAME)
        if "list" in get_object_at(capabilities, "tasks"):
            await client.call_method("tasks/list", {"cursor": f"{NAME_PREFIX}-no-such-page"}, UNKNOWN_NAME)


@define_scenario(
    "invalid-log-level",
    HANDSHAKE_REVISIONS,
    transports=ALL_TRANSPORTS,
    risk="a server may apply the log level to every client",
)
async def set_invalid_log_level(run: ScenarioRun) -> None:
    """Set a log level that does not exist."""
    client = await run.open_client()
    if "logging" not in client.capabilities:
        raise SkipError("the server does not declare the logging capability")
    await client.call_method("logging/setLevel", {"level": NAME_PREFIX}, UNUSUAL)


async def _has_wildcard_template(client: Client) -> bool:
    """Return whether a resource template has a variable scheme, and so could match MISSING_URI."""
    templates = await client.list_items("resources/templates/list", "resourceTemplates")
    return any("{" in str(template.get("uriTemplate")).partition(":")[0] for template in templates)


async def _omit_prompt_argument(client: Client) -> None:
    for prompt in await client.list_items("prompts/list", "prompts"):
        name, arguments = prompt.get("name"), prompt.get("arguments")
        if (
            type(name) is str
            and type(arguments) is list
            and any(get_object_at(argument).get("required") is True for argument in arguments)
        ):
            await client.call_method("prompts/get", {"name": name, "arguments": {}}, MISSING_ARGUMENT)
            return
