"""Replays a transcript as the only scenario of a probe, which provides discovery, login, the audit and cleanup."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import count

from mcp_audit.app.diff.interface import compare_interfaces
from mcp_audit.app.diff.runner import add_changes
from mcp_audit.app.diff.summary import HANDSHAKE_METHODS, LISTINGS, Catalog, ServerSummary
from mcp_audit.capture.transcript import RecordedCall, Transcript
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.exercise.probe.budget import InconclusiveError
from mcp_audit.exercise.probe.client import UNLIMITED_SECONDS, Client
from mcp_audit.exercise.probe.oauth.options import LoginOptions
from mcp_audit.exercise.probe.runner import ProbePlan, run_probe
from mcp_audit.exercise.probe.scenario import ALL_TRANSPORTS, ProbeState, ScenarioRun, define_scenario
from mcp_audit.exercise.probe.server_requests import build_response
from mcp_audit.exercise.probe.target import Target
from mcp_audit.exercise.replay.results import Comparison, is_successful
from mcp_audit.privacy.pseudonyms import is_masked
from mcp_audit.protocol.revisions import META_CAPABILITIES, V2025_11, V2026_07
from mcp_audit.reports.escaping import format_count
from mcp_audit.reports.model import Change, Report, Skipped
from mcp_audit.rules.quoting import shorten_quotes, show
from mcp_audit.wire.jsonrpc import RESULT, Envelope, JsonObject, get_object_at

_SAFE_METHODS = frozenset({*LISTINGS, "resources/read", "prompts/get", "completion/complete", "ping"})
_MAX_PAGES = 1000
_MAX_CHANGES_PER_CALL = 20


@dataclass(frozen=True, slots=True)
class ReplayPlan:
    target: Target
    login: LoginOptions | None
    transcript: Transcript
    allowed_tools: Collection[str]
    call_ids: Collection[str]  # empty: all calls
    comparison: Comparison
    timeout: float


def run_replay(plan: ReplayPlan, settings: Settings, format: str, log: Callable[[str], None]) -> Report:
    replay = _Replay(plan)

    @define_scenario("replay", transports=ALL_TRANSPORTS)
    async def replay_once(run: ScenarioRun) -> None:
        """Send the recorded calls."""
        await run.probe.compute_once(replay, lambda: replay.send_calls(run.probe))

    probe_plan = ProbePlan(
        plan.target, [replay_once], timeout=plan.timeout, max_time=UNLIMITED_SECONDS, login=plan.login
    )
    report = run_probe(probe_plan, settings, format, log)
    add_changes(report, replay.list_entries(), replay.mask_text)
    report.notes += [f"In the capture: {gap}" for gap in plan.transcript.gaps]
    report.notes.append(f"{replay.sent_count:,} of {format_count(len(replay.calls), 'recorded call')} were sent.")
    report.incomplete = (
        report.incomplete or replay.failure or ("" if replay.sent_count else "every recorded call was skipped")
    )
    return report


class _Replay:
    def __init__(self, plan: ReplayPlan) -> None:
        self.calls = _select_calls(plan)
        self.sent_count = 0
        self.failure = ""
        self.mask_text: Callable[[str], str] = str  # nothing is added to the report before the probe provides it
        self._plan = plan
        self._clients: dict[str, Client] = {}  # by recorded revision
        self._summaries: dict[Client, tuple[ServerSummary, ServerSummary]] = {}  # recorded and live
        self._changes: dict[tuple[str, str], Change] = {}
        self._skipped_counts: Counter[tuple[str, str]] = Counter()
        self._input_states: dict[tuple[str, str], JsonObject] = {}  # of the latest live request for input
        self._allocate_token = count(1).__next__

    async def send_calls(self, probe: ProbeState) -> None:
        self.mask_text = probe.context.mask_text
        for call in self.calls:
            revision = call.revision or V2025_11
            client = self._clients.get(revision) or await self._open_client(probe, revision)
            probe.context.budget.max_requests = probe.context.budget.request_count + 2 * _MAX_PAGES
            try:
                await self._replay_call(client, call)
            except InconclusiveError as error:
                self.failure = self.failure or self.mask_text(f"call {call.id} could not be compared: {error}")

    def list_entries(self) -> list[Change | Skipped]:
        entries: list[Change | Skipped] = []
        for recorded, live in self._summaries.values():
            live.catalogs = {method: live.catalogs[method] for method in recorded.catalogs if method in live.catalogs}
            entries += compare_interfaces(recorded, live)
        entries += self._changes.values()
        for (name, reason), call_count in self._skipped_counts.items():
            entries.append(Skipped(check=f"{name} ({format_count(call_count, 'call')})", reason=reason))
        return entries

    async def _open_client(self, probe: ProbeState, revision: str) -> Client:
        """Make a fresh handshake with the capabilities of the recorded client, on which listings may depend."""
        same_era = [other for other in probe.revisions if (other == V2026_07) == (revision == V2026_07)]
        if not same_era:
            message = f"the server no longer supports the revision {revision}"
            self._changes[revision, ""] = Change(name=revision, kind="revision-removed", breaking=True, message=message)
        client = self._clients[revision] = ScenarioRun(
            probe, revision if same_era else probe.revisions[0]
        ).create_client()
        recorded, live = self._summaries[client] = ServerSummary(), ServerSummary()
        calls = [call for call in self._plan.transcript.calls if (call.revision or V2025_11) == revision]
        handshake = next(
            (
                call
                for call in calls
                if call.request.method in HANDSHAKE_METHODS and call.response and call.response.message.result
            ),
            None,
        )
        first_request = (handshake or calls[0]).request
        client.client_capabilities = first_request.params.get("capabilities", first_request.meta.get(META_CAPABILITIES))
        if client.revision == V2026_07:
            response = await client.call_method("server/discover")
        elif (response := await client.initialize()).rpc_response.kind == RESULT:
            await client.send_notification("initialized")
            await client.open_standalone_stream()
        else:
            raise probe.context.budget.record_halt(f"the server rejected a handshake for {revision}")
        if same_era and handshake and handshake.response and response.rpc_response.result:
            key = handshake.request.method, revision
            recorded.handshakes[key], live.handshakes[key] = (
                handshake.response.message.result,
                response.rpc_response.result,
            )
        return client

    async def _replay_call(self, client: Client, call: RecordedCall) -> None:
        request, (recorded, live) = call.request, self._summaries[client]
        method, params = request.method, {key: value for key, value in request.params.items() if key != "_meta"}
        name = str(params.get("name") or params.get("uri") or method)
        if method in LISTINGS and call.response:
            recorded.add_page(method, params.get("cursor"), call.response.message.result)
            if params.get("cursor") is not None and method in live.catalogs:  # it was sent, with the live cursor
                self.sent_count += 1
                return
        if method == "tools/call" and "tools/list" not in live.catalogs:
            await self._read_listing(client, "tools/list")
        if is_retry := "requestState" in params or "inputResponses" in params:
            params.pop("requestState", None)
        if reason := self._find_skip_reason(client, call, params, name, is_retry):
            self._skipped_counts[name, reason] += 1
            return
        self.sent_count += 1
        params |= self._input_states.pop((method, name), {}) if is_retry else {}
        if "progressToken" in request.meta:
            params["_meta"] = {"progressToken": f"replay-{self._allocate_token()}"}
        client.set_responder(_create_responder(call))
        response = await (
            self._read_listing(client, method) if method in LISTINGS else _call_method(client, method, params)
        )
        if response.result.get("resultType") == "input_required":
            self._input_states[method, name] = {
                key: value for key, value in response.result.items() if key == "requestState"
            }
        # `compare_interfaces` covers the content of listings.
        if call.response and not (
            method in LISTINGS and is_successful(response) and is_successful(call.response.message)
        ):
            self._add_result_changes(call, name, call.response.message, response)

    def _add_result_changes(self, call: RecordedCall, name: str, recorded: Envelope, live: Envelope) -> None:
        changes = self._plan.comparison.compare_responses(recorded, live)
        for _, (kind, is_breaking, text) in zip(range(_MAX_CHANGES_PER_CALL), changes, strict=False):
            message = f"{show(name)} (call {call.id}) {text}"
            self._changes.setdefault((name, text), Change(name=name, kind=kind, breaking=is_breaking, message=message))

    async def _read_listing(self, client: Client, method: str) -> Envelope:
        """Follow the live cursors, and return the response of the last page."""
        live = self._summaries[client][1]
        params: JsonObject = {}
        live.catalogs.setdefault(method, Catalog())
        for _ in range(_MAX_PAGES):
            response = await _call_method(client, method, params)
            live.add_page(method, params.get("cursor"), response.result)
            if response.result.get("nextCursor") in (None, params.get("cursor")):
                break
            params = {"cursor": response.result["nextCursor"]}
        return response

    def _find_skip_reason(
        self, client: Client, call: RecordedCall, params: JsonObject, name: str, is_retry: bool
    ) -> str:
        method = call.request.method
        if method == "tools/call":
            catalog = self._summaries[client][1].catalogs["tools/list"]
            client.tool = catalog.items.get(name, {})
            if not client.tool and catalog.is_complete and call.response and is_successful(call.response.message):
                message = f"the tool {show(name)} was removed"
                self._changes[name, ""] = Change(name=name, kind="tool-removed", breaking=True, message=message)
                return "the server no longer lists the tool"
            if (
                name not in self._plan.allowed_tools
                and get_object_at(client.tool, "annotations").get("readOnlyHint") is not True
            ):
                return "the server does not mark the tool as read-only; allow it with --call"
        elif method not in _SAFE_METHODS:
            return "it may change the server's state, or depends on that of the recorded session"
        if method not in LISTINGS and is_masked(params):
            return "its arguments hold a masked secret"
        if "task" in params:
            return "it starts a task"
        if is_retry and (method, name) not in self._input_states:
            return "it answers a request for input that the server did not make"
        return ""


def _select_calls(plan: ReplayPlan) -> list[RecordedCall]:
    calls = [call for call in plan.transcript.calls if call.request.method not in HANDSHAKE_METHODS]
    if unknown_ids := set(plan.call_ids) - {call.id for call in calls}:
        raise UserError(f"the capture has no call {min(unknown_ids)} to replay; `mcp-audit calls` lists the IDs")
    tool_names = {str(call.request.params.get("name")) for call in calls if call.request.method == "tools/call"}
    if unknown_names := set(plan.allowed_tools) - tool_names:
        raise UserError(shorten_quotes(f"--call: the capture has no call of the tool {show(min(unknown_names))}"))
    return [call for call in calls if not plan.call_ids or call.id in plan.call_ids]


async def _call_method(client: Client, method: str, params: JsonObject) -> Envelope:
    response = await client.call_method(method, params)
    if not response.rpc_responses:
        raise InconclusiveError(f"{method} got HTTP {response.status} without a JSON-RPC response")
    return response.rpc_response


def _create_responder(call: RecordedCall) -> Callable[[Envelope], JsonObject]:
    """The server's requests get the recorded answers in order. Without one, or if it is masked, they are declined."""
    steps = [step for step in call.steps if step.answer is not None]

    def answer_request(request: Envelope) -> JsonObject:
        if (step := next((step for step in steps if step.message.method == request.method), None)) is not None:
            steps.remove(step)
            if step.answer is not None and not is_masked(step.answer.value):
                return step.answer.body | {"id": request.id}
        return build_response(request)

    return answer_request
