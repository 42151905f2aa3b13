"""Scenarios that call the tool named by `--call`."""

import asyncio
from dataclasses import dataclass
from itertools import islice

from mcp_audit.exercise.probe.budget import InconclusiveError, SkipError
from mcp_audit.exercise.probe.client import SHORT_TIMEOUT_SECONDS, Client
from mcp_audit.exercise.probe.response_reader import ResponseReader
from mcp_audit.exercise.probe.scenario import ALL_TRANSPORTS, NAME_PREFIX, ScenarioRun, define_scenario, get_list_method
from mcp_audit.exercise.probe.scenarios.stateless import STATELESS_REVISIONS
from mcp_audit.exercise.probe.scenarios.transport import CANCELLATION_RISK, STREAMABLE_REVISIONS
from mcp_audit.exercise.probe.server_requests import get_canned_result
from mcp_audit.exercise.probe.stateless_client import encode_base64_header, iter_param_headers
from mcp_audit.protocol.revisions import HTTP, META_CAPABILITIES, STDIO, V2025_11
from mcp_audit.rules.probing import intents
from mcp_audit.rules.probing.response_checks import is_completed
from mcp_audit.rules.probing.tools import get_required_arguments
from mcp_audit.rules.stateless.mirroring import decode_header_value
from mcp_audit.wire.jsonrpc import RESULT, Envelope, JsonObject, get_object_at

_DECLINED = {"action": "decline"}


@dataclass(frozen=True, slots=True)
class Baseline:
    """Measurements of the call without a fault."""

    duration_seconds: float
    last_event_id: str | None  # the last event ID before the response
    message_count: int  # before the response
    retry_seconds: float
    is_closed_early: bool


async def prepare_call(run: ScenarioRun) -> tuple[Client, str, JsonObject]:
    """Return a client, and the method and parameters to cut or cancel: the tool call, or else a list request."""
    if run.probe.call is None:
        client = await run.open_client()
        return client, get_list_method(client), {}
    client, params = await run.open_non_task_client()
    return client, "tools/call", params


def build_progress_request(client: Client, method: str, params: JsonObject) -> JsonObject:
    request = client.build_request(method, params)
    request["params"].setdefault("_meta", {})["progressToken"] = f"progress-{request['id']}"
    return request


async def measure_baseline(run: ScenarioRun) -> Baseline:
    async def measure_call() -> Baseline:
        client, method, params = await prepare_call(run)
        clock, request = asyncio.get_running_loop().time, build_progress_request(client, method, params)
        started_at, first_response = clock(), await client.start_request(request)
        await first_response.read(
            client.get_timeout(request, intents.PLAIN), should_extend_timeout=True, should_read_response=False
        )
        duration_seconds, last_event_id = clock() - started_at, first_response.last_event_id
        last_response = await client.finish_request(first_response, request)
        if last_response.rpc_response.id is None:  # an error without an ID is no response to this request
            raise InconclusiveError(f"{method} gets no response even without a fault")
        if run.probe.call and (
            last_response.rpc_response.kind != RESULT or last_response.rpc_response.result.get("isError") is True
        ):
            run.context.audit_context.add_note(
                "The named call ends in an error, which limits what the probe can test: check --args."
            )
        await run.close()
        duration_seconds = duration_seconds if last_response is first_response else clock() - started_at
        return Baseline(
            duration_seconds,
            last_event_id,
            last_response.other_message_count,
            last_response.retry_seconds or 0,
            last_response is not first_response,
        )

    return await run.probe.compute_once(("sample", run.revision), measure_call)


@define_scenario("call", should_run_per_revision=True, needs_call=True, transports=ALL_TRANSPORTS, is_concurrent=True)
async def call_tool(run: ScenarioRun) -> None:
    """Call the tool with a progress token, and respond to the server's requests."""
    await measure_baseline(run)


@define_scenario(
    "missing-argument",
    needs_call=True,
    transports=ALL_TRANSPORTS,
    is_concurrent=True,
    risk="a tool that does not validate its input may act on other data than --args selects",
)
async def omit_tool_argument(run: ScenarioRun) -> None:
    """Call the tool without one of its required arguments."""
    client, params = await run.open_non_task_client()
    required = get_required_arguments(client.tool)
    if not required:
        raise SkipError("the tool requires no argument")
    if get_object_at(client.tool, "annotations").get("destructiveHint") is True:
        raise SkipError("the tool is marked destructive, so it gets only the arguments that you gave")
    arguments = {name: value for name, value in params["arguments"].items() if name != required[0]}
    await client.call_method("tools/call", params | {"arguments": arguments}, intents.UNUSUAL)


@define_scenario(
    "cancel-call",
    STREAMABLE_REVISIONS,
    transports=[HTTP, STDIO],
    needs_call=True,
    is_concurrent=True,
    risk_without_session=CANCELLATION_RISK,
)
async def cancel_call(run: ScenarioRun) -> None:
    """Cancel the call while it runs, then send another request."""
    duration_seconds = (await measure_baseline(run)).duration_seconds
    if duration_seconds < 3 * SHORT_TIMEOUT_SECONDS:
        raise SkipError("the tool finishes before it can be cancelled")
    client, params = await run.open_non_task_client()
    request = build_progress_request(client, "tools/call", params)
    is_cancelled_by_close = run.is_stateless and not run.context.is_stdio
    # A JSON response has no head until the call ends, so the cancellation cannot wait for the head.
    start_task = asyncio.create_task(
        client.start_request(
            request,
            timeout=SHORT_TIMEOUT_SECONDS if is_cancelled_by_close else duration_seconds + 5 * SHORT_TIMEOUT_SECONDS,
        )
    )
    try:
        await asyncio.sleep(SHORT_TIMEOUT_SECONDS)
        if not is_cancelled_by_close:
            await client.send_notification("cancelled", {"requestId": request["id"]})
        await (await start_task).read(
            SHORT_TIMEOUT_SECONDS
            if is_cancelled_by_close
            else min(duration_seconds + 5 * SHORT_TIMEOUT_SECONDS, run.context.budget.timeout)
        )
    finally:
        start_task.cancel()
    await client.call_method(client.noop_method)


@define_scenario("task", [V2025_11], transports=[HTTP, STDIO], needs_call=True, is_concurrent=True)
async def call_tool_as_task(run: ScenarioRun) -> None:
    """Run the call as a task: get it, list it, and cancel it twice."""
    client, params = await run.open_tool_client()
    capabilities = get_object_at(client.capabilities, "tasks")
    is_supported = get_object_at(client.tool, "execution").get("taskSupport") in ("optional", "required")
    if not is_supported or "call" not in get_object_at(capabilities, "requests", "tools"):
        raise SkipError("the tool does not run as a task")
    created = await client.call_method("tools/call", params | {"task": {"ttl": 60_000}})
    if "taskId" not in get_object_at(created.rpc_response.result, "task"):
        raise SkipError("the call made no task")
    task_params = {"taskId": created.rpc_response.result["task"]["taskId"]}
    await client.call_method("tasks/get", task_params)
    if "list" in capabilities:
        await client.list_items("tasks/list", "tasks")
        await client.call_method("tasks/get", task_params)
    if "cancel" in capabilities:
        for _ in range(2):
            await client.call_method("tasks/cancel", task_params, intents.UNUSUAL)


@define_scenario("tool-headers", STATELESS_REVISIONS, needs_call=True, is_concurrent=True)
async def vary_tool_headers(run: ScenarioRun) -> None:
    """Call the tool with name and parameter headers that are in Base64, missing, or different from the body."""
    client, params = await run.open_non_task_client()
    headers = [("mcp-name", params["name"]), *islice(iter_param_headers(client.tool, params["arguments"]), 1)]
    encoded_headers = {name: encode_base64_header(decode_header_value(value) or "") for name, value in headers}
    await client.call_method("tools/call", params, intents.VALID_HEADERS, encoded_headers)
    for name, _ in headers:
        intent = intents.UNUSUAL if name == "mcp-name" else intents.WRONG_PARAM
        for value in (None, f"{NAME_PREFIX}-other"):
            await client.call_method("tools/call", params, intent, {name: value})


@define_scenario(
    "input-rounds",
    STATELESS_REVISIONS,
    transports=[HTTP, STDIO],
    needs_call=True,
    is_concurrent=True,
    risk="an altered requestState may refer to the request of another client",
)
async def vary_input_responses(run: ScenarioRun) -> None:
    """If the tool requests input, retry with extra, missing and malformed responses, and with altered state."""
    client, params = await run.open_non_task_client()

    async def start_round() -> JsonObject:
        """Start a new round and return its retry parameters. A server may accept each state only once."""
        response = await client.call_method("tools/call", params)
        if response.rpc_response.result.get("resultType") != "input_required":
            raise SkipError("the tool asks for no input")
        return _build_retry_params(params, response)

    async def send_retry(retry_params: JsonObject, intent: str, **changes: object) -> Envelope:
        return (await client.call_method("tools/call", retry_params | changes, intent)).rpc_response

    retry_params = await start_round()
    if (await send_retry(retry_params, intents.PLAIN)).kind != RESULT:
        raise SkipError("the tool fails on the probe's input responses")
    if retry_params.get("inputResponses"):
        await send_retry(params, intents.NO_CAPABILITY, _meta={META_CAPABILITIES: {}})
        retry_params = await start_round()
        await send_retry(
            retry_params,
            intents.EXTRA_INPUT,
            inputResponses=get_object_at(retry_params, "inputResponses") | {NAME_PREFIX: _DECLINED},
        )
        if not is_completed(
            await send_retry(await start_round(), intents.MISSING_INPUT, inputResponses={})
        ):  # the responses are required
            retry_params = await start_round()
            await send_retry(
                retry_params,
                intents.MALFORMED_INPUT,
                inputResponses=dict.fromkeys(get_object_at(retry_params, "inputResponses"), 5),
            )
    if (
        retry_params.get("requestState")
        and type(state := (retry_params := await start_round()).get("requestState")) is str
    ):
        middle = len(state) // 2
        altered = state[:middle] + ("B" if state[middle : middle + 1] in "aA" else "A") + state[middle + 1 :]
        await send_retry(retry_params, intents.TAMPERED_STATE, requestState=altered)


def _build_retry_params(params: JsonObject, response: ResponseReader) -> JsonObject:
    """Return the parameters with which a conforming client retries after the input request in `response`."""
    result, retry_params = response.rpc_response.result, dict(params)
    if requests := get_object_at(result, "inputRequests"):
        retry_params["inputResponses"] = {
            key: get_canned_result(Envelope(request)) or {} for key, request in requests.items()
        }
    if "requestState" in result:
        retry_params["requestState"] = result["requestState"]
    return retry_params
