"""Scenarios that cut and resume a stream. Each cut is emitted as a fault, so the audit reports its outcome."""

from collections.abc import Callable
from dataclasses import dataclass

from mcp_audit.exercise.probe.budget import InconclusiveError, SkipError
from mcp_audit.exercise.probe.client import SHORT_TIMEOUT_SECONDS, Client
from mcp_audit.exercise.probe.response_reader import ResponseReader
from mcp_audit.exercise.probe.scenario import (
    NAME_PREFIX,
    ScenarioRun,
    define_scenario,
    get_list_method,
    run_concurrently,
)
from mcp_audit.exercise.probe.scenarios.tools import Baseline, build_progress_request, measure_baseline, prepare_call
from mcp_audit.exercise.probe.scenarios.transport import SESSION_REVISIONS, read_stream_briefly
from mcp_audit.observations.types import FaultArmed, FaultFired
from mcp_audit.protocol.revisions import V2025_11
from mcp_audit.rules.probing.intents import CONCURRENT, PLAIN, UNKNOWN_EVENT
from mcp_audit.wire.headers import LAST_EVENT_ID_HEADER
from mcp_audit.wire.jsonrpc import JsonObject

_CLOSING_TOOL = "test_reconnection"  # the official conformance suite's fixture
_RESUME_RISK = "without a session of its own, a resume may take over the stream of another client"
_PROGRESS_HINT = "name a tool that reports progress with --call TOOL [--args JSON]"


@dataclass(slots=True)
class _ActiveCall:
    """A call in progress."""

    client: Client
    request: JsonObject
    response: ResponseReader

    async def read_events(self, until: Callable[[], object]) -> None:
        """Read until `until()` is true, but stop before the JSON-RPC response."""
        await self.response.read(
            self.client.get_timeout(self.request, PLAIN), until, should_extend_timeout=True, should_read_response=False
        )

    async def read_response(self, intent: str = PLAIN) -> None:
        await self.client.finish_request(self.response, self.request, intent)


class _StreamCutter:
    def __init__(self, run: ScenarioRun, spec: str) -> None:
        self._context, self._spec = run.context, f"{spec} ({run.name}, {run.revision})"
        self._fault_id: int | None = None

    async def cut_stream(self, response: ResponseReader, half_open_seconds: float = 0) -> None:
        """Cut the stream of `response`, after discarding its events for `half_open_seconds`."""
        if response.ended_by is not None:  # the server closed the stream first; it can be resumed all the same
            return
        if self._fault_id is None:
            self._fault_id = self._context.allocate_id()
            self._context.emit_observation(FaultArmed, self._fault_id, self._spec)
        self._context.emit_observation(FaultFired, response.exchange_id, self._fault_id, "breaks")
        await response.discard_events(half_open_seconds)
        await response.close("proxy")


async def _require_resumable(run: ScenarioRun) -> Baseline:
    """Return the call's baseline. Raise SkipError unless its stream can be cut and resumed."""
    baseline = await measure_baseline(run)
    if baseline.last_event_id is None:
        hint = "" if run.probe.call or run.revision == V2025_11 else f": {_PROGRESS_HINT}"
        raise SkipError(f"no event with an ID comes before the response, so there is nothing to resume from{hint}")
    if baseline.retry_seconds > run.context.budget.timeout:
        raise InconclusiveError(
            f"the server asks for {baseline.retry_seconds:g} s before a resume (--timeout allows more)"
        )

    async def require_get_support() -> None:
        response = await read_stream_briefly(
            await run.open_client(), UNKNOWN_EVENT, {LAST_EVENT_ID_HEADER: f"{NAME_PREFIX}-no-such-event"}
        )
        if response.status == 405:
            raise SkipError("the server offers no GET (405), so its streams cannot be resumed")

    await run.probe.compute_once("takes GET", require_get_support)
    return baseline


async def _start_call(client: Client, request: JsonObject, intent: str = PLAIN) -> _ActiveCall:
    """Send `request`, and read up to the first event ID."""
    call = _ActiveCall(client, request, await client.start_request(request, intent))
    await call.read_events(lambda: call.response.last_event_id)
    return call


async def _start_resumable_call(run: ScenarioRun) -> _ActiveCall:
    client, method, params = await prepare_call(run)
    call = await _start_call(client, build_progress_request(client, method, params))
    if call.response.last_event_id is None:
        await call.read_response()
        raise SkipError("this time, no event with an ID came before the response")
    return call


@define_scenario(
    "unknown-event-id",
    SESSION_REVISIONS,
    is_concurrent=True,
    risk="a guessed or malformed event ID may replay the events of another client, or crash the server",
)
async def resume_from_unknown_event(run: ScenarioRun) -> None:
    """Resume from a nonexistent event ID, and from a malformed ID."""
    client = await run.open_client()
    await client.call_method(get_list_method(client))
    for event_id in (f"{NAME_PREFIX}-no-such-event", "_-:/%?"):
        await read_stream_briefly(client, UNKNOWN_EVENT, {LAST_EVENT_ID_HEADER: event_id})


@define_scenario(
    "resume-after-first-event",
    SESSION_REVISIONS,
    should_run_per_revision=True,
    is_concurrent=True,
    risk_without_session=_RESUME_RISK,
)
async def resume_after_first_event(run: ScenarioRun) -> None:
    """Cut a stream after its first event, which primes it in 2025-11-25, wait for `retry`, and resume."""
    await _require_resumable(run)
    call = await _start_resumable_call(run)
    await _StreamCutter(run, "cut:after=1").cut_stream(call.response)
    await call.client.resume_until_response(call.response)


@define_scenario(
    "resume-after-message", SESSION_REVISIONS, needs_call=True, is_concurrent=True, risk_without_session=_RESUME_RISK
)
async def resume_after_message(run: ScenarioRun) -> None:
    """Cut a stream after a real message, and resume."""
    if not (await _require_resumable(run)).message_count:
        raise SkipError(f"the tool sends nothing before its response: {_PROGRESS_HINT}")
    call = await _start_resumable_call(run)
    await call.read_events(lambda: call.response.other_message_count)
    await _StreamCutter(run, f"cut:after={call.response.event_count}").cut_stream(call.response)
    await call.client.resume_until_response(call.response)


@define_scenario("resume-after-loss", SESSION_REVISIONS, is_concurrent=True, risk_without_session=_RESUME_RISK)
async def resume_after_loss(run: ScenarioRun) -> None:
    """Discard the rest of a stream on a half-open connection, and resume: all of it must be replayed."""
    seconds = (await _require_resumable(run)).duration_seconds
    call = await _start_resumable_call(run)
    await _StreamCutter(run, "cut:after=1").cut_stream(
        call.response, min(seconds + 10 * SHORT_TIMEOUT_SECONDS, run.context.budget.timeout / 2)
    )
    await call.client.resume_until_response(call.response)


@define_scenario("resume-twice", SESSION_REVISIONS, is_concurrent=True, risk_without_session=_RESUME_RISK)
async def resume_stream_twice(run: ScenarioRun) -> None:
    """Cut a stream, cut the resume too, and resume again."""
    await _require_resumable(run)
    call, cutter = await _start_resumable_call(run), _StreamCutter(run, "cut:after=1,times=2")
    await cutter.cut_stream(call.response)
    message_count = call.response.other_message_count
    call.response = await call.client.resume_stream(call.response)
    if call.response.is_stream:
        await call.read_events(lambda: call.response.other_message_count > message_count)
        if call.response.ended_by != "client":  # "client" means that the read timed out
            await cutter.cut_stream(call.response)
            await call.client.resume_until_response(call.response)


@define_scenario("resume-beside-call", SESSION_REVISIONS, is_concurrent=True, risk_without_session=_RESUME_RISK)
async def resume_during_other_call(run: ScenarioRun) -> None:
    """Cut and resume a stream while a second call of the same session is in flight."""
    await _require_resumable(run)
    call = await _start_resumable_call(run)
    request = build_progress_request(call.client, call.request["method"], _get_params_without_meta(call))
    other_call = await _start_call(call.client, request, CONCURRENT)
    await _StreamCutter(run, "cut:after=1").cut_stream(call.response)
    # A replay from the wrong stream is detectable only if the server has stored events of the other stream.
    message_count = other_call.response.other_message_count
    await other_call.read_events(lambda: other_call.response.other_message_count > message_count)
    await run_concurrently(other_call.read_response(CONCURRENT), call.client.resume_until_response(call.response))


@define_scenario("resume-beside-session", SESSION_REVISIONS, is_concurrent=True, risk_without_session=_RESUME_RISK)
async def resume_during_other_session(run: ScenarioRun) -> None:
    """Cut and resume a stream while a second session uses the same request ID."""
    await _require_resumable(run)
    other_client, _, _ = await prepare_call(run)
    call = await _start_resumable_call(run)
    await _StreamCutter(run, "cut:after=1").cut_stream(call.response)
    await other_client.send_payload(call.request)
    await call.client.resume_until_response(call.response)


@define_scenario("server-close", [V2025_11], is_concurrent=True)
async def poll_after_server_close(run: ScenarioRun) -> None:
    """Poll for a call whose stream the server itself closes early."""
    if run.probe.call is None or not (await measure_baseline(run)).is_closed_early:
        if _CLOSING_TOOL in run.probe.tool_names and not (run.probe.call and run.probe.call.name == _CLOSING_TOOL):
            raise SkipError(f"the server has a tool for it: allow it with --call {_CLOSING_TOOL}")
        raise SkipError("it needs --call with a tool that closes its own stream")


def _get_params_without_meta(call: _ActiveCall) -> JsonObject:
    return {name: value for name, value in call.request["params"].items() if name != "_meta"}
