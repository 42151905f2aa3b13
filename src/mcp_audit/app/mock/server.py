"""The mock's MCP behaviour, in both eras. It knows no transport."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from mcp_audit import __version__
from mcp_audit.app.mock.call_index import CallIndex
from mcp_audit.capture.transcript import RecordedCall, Transcript
from mcp_audit.protocol.revisions import (
    LOG_LEVELS,
    META_CAPABILITIES,
    META_PREFIX,
    META_VERSION,
    REQUEST_METHODS,
    V2025_11,
    V2026_07,
)
from mcp_audit.wire.error_codes import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    RESOURCE_NOT_FOUND,
    UNSUPPORTED_VERSION,
)
from mcp_audit.wire.jsonrpc import (
    NOTIFICATION,
    REQUEST,
    RESPONSE_KINDS,
    Envelope,
    JsonObject,
    get_object_at,
    make_id_key,
)

_META_SUBSCRIPTION = META_PREFIX + "subscriptionId"
_SERVER_INFO = {"name": "mcp-audit mock", "version": __version__}
_CAPABILITY_NAMES = {"completion": "completions"}  # where the prefix of a method is not its capability
_ANSWER_TIMEOUT_SECONDS = 60.0

type Send = Callable[[JsonObject], None]


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: Any = None, *, is_malformed: bool = False) -> None:
        self.is_malformed = is_malformed or code in (INVALID_REQUEST, UNSUPPORTED_VERSION)  # it gets HTTP 400
        self.code, self.error = code, {"code": code, "message": message} | ({} if data is None else {"data": data})

    def build_response(self, request_id: Any = None) -> JsonObject:
        return {"jsonrpc": "2.0", "id": request_id if type(request_id) in (int, str) else None, "error": self.error}


@dataclass(eq=False)
class MockSession:
    revision: str | None = None  # None before the handshake, and for stateless requests
    capabilities: JsonObject = field(default_factory=dict)
    log_level: Any = "debug"
    call_counts: Counter[RecordedCall] = field(default_factory=Counter)  # by the first of the matching calls
    tasks: dict[Hashable, asyncio.Task[None]] = field(default_factory=dict)  # by request ID
    answers: dict[Hashable, asyncio.Future[None]] = field(default_factory=dict)  # by the ID of our request

    def cancel_calls(self) -> None:
        for task in list(self.tasks.values()):
            task.cancel()


@dataclass(frozen=True, slots=True)
class Reply:
    """What a request gets: a recorded call, or else `result`. With neither, it stays open as a subscription."""

    call: RecordedCall | None = None
    result: JsonObject | None = None


class MockServer:
    def __init__(self, transcript: Transcript, is_paced: bool) -> None:
        self._is_paced = is_paced
        self._allocate_request_id = count(1).__next__
        self._stateless_counts: Counter[RecordedCall] = Counter()
        answered = [call for call in transcript.calls if call.response is not None]
        successful = [call for call in answered if call.response and call.response.message.result]
        self.supports_stateless = any(call.is_stateless for call in successful)
        self._indexes = {era: CallIndex(call for call in answered if call.is_stateless == era) for era in (False, True)}
        self._handshakes = {
            str(result.get("protocolVersion")): result for result in _list_results(successful, "initialize")
        }
        self._discovery = next(iter(_list_results(successful, "server/discover")), None)
        self.tools = {
            tool.get("name"): tool
            for result in _list_results(successful, "tools/list")
            for tool in map(get_object_at, result["tools"] if type(result.get("tools")) is list else ())
            if type(tool.get("name")) is str
        }
        # A capture may start after the handshake.
        prefixes = {call.request.method.partition("/")[0] for call in successful}
        self._capabilities: JsonObject = {name: {} for name in ("tools", "prompts", "resources") if name in prefixes}
        if not self._handshakes and (call := next((call for call in successful if not call.is_stateless), None)):
            version = call.revision or V2025_11
            self._handshakes[version] = {
                "protocolVersion": version,
                "capabilities": self._capabilities,
                "serverInfo": _SERVER_INFO,
            }

    @property
    def revisions(self) -> list[str]:
        return sorted([*self._handshakes, *[V2026_07] * self.supports_stateless])

    def is_stateless(self, message: Envelope, version_header: str | None = None) -> bool:
        """A mock of a server with sessions treats every request as that server would."""
        if not self.supports_stateless or message.method == "initialize":
            return False
        if not self._handshakes or message.method == "server/discover":
            return True
        return META_VERSION in message.meta or version_header not in (None, *self._handshakes)

    def select_reply(self, session: MockSession, request: Envelope, is_stateless: bool) -> Reply:
        """Raise RpcError if there is no reply."""
        if type(request.id) not in (int, str) or request.body.get("jsonrpc") != "2.0":
            raise RpcError(INVALID_REQUEST, 'A request needs "jsonrpc": "2.0", and a string or an integer as its id.')
        if type(request.body.get("params", {})) is not dict:
            raise RpcError(INVALID_PARAMS, "params must be an object.")
        reply = self._select_stateless_reply(request) if is_stateless else self._select_session_reply(session, request)
        if reply is not None:
            return reply
        index = self._indexes[is_stateless]
        if not (calls := index.find_calls(request)):
            raise self._create_unmatched_error(index, request, is_stateless)
        counts = self._stateless_counts if is_stateless else session.call_counts
        counts[calls[0]] += 1
        return Reply(calls[min(counts[calls[0]], len(calls)) - 1])

    def start_reply(self, session: MockSession, request: Envelope, reply: Reply, send: Send) -> asyncio.Task[None]:
        key = make_id_key(request.id)
        task = session.tasks[key] = asyncio.create_task(self._send_reply(session, request, reply, send))
        task.add_done_callback(lambda _: session.tasks.get(key) is task and session.tasks.pop(key))
        return task

    def handle_message(self, session: MockSession, message: Envelope) -> None:
        """Handle a notification or a response. Raise RpcError for anything else."""
        if message.kind in RESPONSE_KINDS:
            if (answer := session.answers.pop(make_id_key(message.id), None)) is not None and not answer.done():
                answer.set_result(None)
        elif message.kind != NOTIFICATION or message.method in REQUEST_METHODS:
            raise RpcError(INVALID_REQUEST, "This is not a JSON-RPC message, or it lacks its id.")
        elif message.method == "notifications/cancelled" and (
            task := session.tasks.get(make_id_key(message.params.get("requestId")))
        ):
            task.cancel()

    def _select_session_reply(self, session: MockSession, request: Envelope) -> Reply | None:
        if request.method == "initialize":
            requested = request.params.get("protocolVersion")
            if not self._handshakes:
                raise self._create_version_error(requested)
            if type(requested) is not str:
                raise RpcError(INVALID_PARAMS, "initialize needs a protocolVersion.")
            session.revision = requested if requested in self._handshakes else max(self._handshakes)
            session.capabilities = get_object_at(request.params, "capabilities")
            return Reply(result=self._handshakes[session.revision])
        if request.method == "ping":
            return Reply(result={})
        if session.revision is None:
            raise RpcError(
                METHOD_NOT_FOUND if request.method == "server/discover" else INVALID_REQUEST, "Send initialize first."
            )
        if request.method == "logging/setLevel" and self._has_capability(request.method, False):
            if request.params.get("level") not in LOG_LEVELS:
                raise RpcError(INVALID_PARAMS, "The log level is unknown.")
            session.log_level = request.params["level"]
            return Reply(result={})
        return None

    def _select_stateless_reply(self, request: Envelope) -> Reply | None:
        if (
            type(version := request.meta.get(META_VERSION)) is not str
            or type(request.meta.get(META_CAPABILITIES)) is not dict
        ):
            raise RpcError(INVALID_PARAMS, f"_meta needs {META_VERSION} and {META_CAPABILITIES}.", is_malformed=True)
        if version != V2026_07:
            raise self._create_version_error(version)
        if request.meta.get(META_PREFIX + "logLevel", "debug") not in LOG_LEVELS:
            raise RpcError(INVALID_PARAMS, "The log level is unknown.")
        if request.method == "server/discover":
            self._stateless_counts.clear()  # without sessions, this is the only sign of a new client
            default = {
                "resultType": "complete",
                "capabilities": self._capabilities,
                "ttlMs": 0,
                "cacheScope": "private",
            }
            return Reply(result=(self._discovery or default) | {"supportedVersions": self.revisions})
        return Reply() if request.method == "subscriptions/listen" else None

    def _create_version_error(self, requested: Any) -> RpcError:
        data = {"supported": self.revisions, "requested": str(requested)}
        return RpcError(UNSUPPORTED_VERSION, f"The capture has only the revisions {', '.join(self.revisions)}.", data)

    def _has_capability(self, method: str, is_stateless: bool) -> bool:
        prefix = method.partition("/")[0]
        results = [self._discovery] if is_stateless else self._handshakes.values()
        return any(_CAPABILITY_NAMES.get(prefix, prefix) in get_object_at(result, "capabilities") for result in results)

    def _create_unmatched_error(self, index: CallIndex, request: Envelope, is_stateless: bool) -> RpcError:
        method, nearest = request.method, index.describe_nearest(request)
        message = "The capture has no such call." + (f" The nearest recorded call is: {nearest}" if nearest else "")
        is_removed = is_stateless and method in ("logging/setLevel", "resources/subscribe", "resources/unsubscribe")
        is_declared = method in REQUEST_METHODS and not is_removed and self._has_capability(method, is_stateless)
        if not is_declared and not index.has_method(method):
            return RpcError(METHOD_NOT_FOUND, message)
        if method == "resources/read":
            return RpcError(
                INVALID_PARAMS if is_stateless else RESOURCE_NOT_FOUND, message, {"uri": request.params.get("uri")}
            )
        return RpcError(INVALID_PARAMS, message)

    async def _send_reply(self, session: MockSession, request: Envelope, reply: Reply, send: Send) -> None:
        if reply.result is not None:
            send({"jsonrpc": "2.0", "id": request.id, "result": reply.result})
        elif reply.call is None:
            params = {"notifications": {}, "_meta": {_META_SUBSCRIPTION: request.id}}
            send({"jsonrpc": "2.0", "method": "notifications/subscriptions/acknowledged", "params": params})
            await asyncio.Event().wait()
        else:
            previous_offset = 0.0
            for step in filter(None, [*reply.call.steps, reply.call.response]):
                if self._is_paced:
                    await asyncio.sleep(step.offset_seconds - previous_offset)
                    previous_offset = step.offset_seconds
                if step is reply.call.response:
                    send(step.message.body | {"id": request.id})
                elif step.message.kind == REQUEST:
                    await self._send_request(session, step.message, send)
                elif (notification := _adapt_notification(session, request, step.message)) is not None:
                    send(notification)

    async def _send_request(self, session: MockSession, recorded: Envelope, send: Send) -> None:
        """The recorded result follows whatever the client answers."""
        if recorded.method == "ping" or recorded.method.partition("/")[0] in session.capabilities:
            request_id = self._allocate_request_id()
            answer = session.answers[request_id] = asyncio.get_running_loop().create_future()
            send(recorded.body | {"id": request_id})
            try:
                await asyncio.wait([answer], timeout=_ANSWER_TIMEOUT_SECONDS)
            finally:
                session.answers.pop(request_id, None)


def _list_results(calls: list[RecordedCall], method: str) -> list[JsonObject]:
    return [call.response.message.result for call in calls if call.request.method == method and call.response]


def _adapt_notification(session: MockSession, request: Envelope, recorded: Envelope) -> JsonObject | None:
    """Return None for a notification that this client did not ask for."""
    if recorded.method == "notifications/progress":
        if "progressToken" not in request.meta:
            return None
        return recorded.body | {"params": recorded.params | {"progressToken": request.meta["progressToken"]}}
    if recorded.method == "notifications/message" and recorded.params.get("level") in LOG_LEVELS:
        level = session.log_level if session.revision else request.meta.get(META_PREFIX + "logLevel")
        if level is None or LOG_LEVELS.index(recorded.params["level"]) < LOG_LEVELS.index(level):
            return None
    return None if recorded.method == "notifications/cancelled" else recorded.body
