"""A client for revisions up to 2025-11-25, over HTTP or stdio. Scenarios can override its headers and payloads."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from mcp_audit import __version__
from mcp_audit.exercise.probe.budget import HaltError, InconclusiveError, SkipError
from mcp_audit.exercise.probe.context import RULE_CHECK_MARGIN_SECONDS, ProbeContext
from mcp_audit.exercise.probe.http_transport import HeaderOverrides, HttpTransport, OutgoingRequest
from mcp_audit.exercise.probe.response_reader import GATEWAY_STATUSES, ResponseReader
from mcp_audit.exercise.probe.server_requests import build_response, get_client_capabilities
from mcp_audit.exercise.probe.stdio_transport import StdioTransport
from mcp_audit.exercise.probe.target import TOKEN_VARIABLE
from mcp_audit.protocol.revisions import V2025_11
from mcp_audit.rules.probing.intents import PLAIN
from mcp_audit.rules.probing.versions import is_invented_version
from mcp_audit.rules.quoting import truncate_text
from mcp_audit.wire.challenge import parse_bearer_challenge
from mcp_audit.wire.headers import JSON, LAST_EVENT_ID_HEADER, SESSION_ID_HEADER, SSE, VERSION_HEADER
from mcp_audit.wire.jsonrpc import EMPTY_OBJECT, REQUEST, RESULT, Envelope, JsonObject, get_object_at

CLIENT_INFO = {"name": "mcp-audit", "version": __version__}
SHORT_TIMEOUT_SECONDS = 0.1  # for data that a server sends either immediately or never
UNLIMITED_SECONDS = 1e9

_MAX_SERVER_REQUESTS = 20
_MAX_POLLS = 50
_MAX_PAGES = 50
_CONFLICT_BACKOFF_SECONDS = (0.1, 0.5, 2.0)


class Client:
    def __init__(self, context: ProbeContext, revision: str) -> None:
        self.context = context
        self.revision = revision
        self.url = context.target.url
        self.session_id: str | None = None
        self.capabilities: JsonObject = EMPTY_OBJECT  # the server's
        self.tool: JsonObject = EMPTY_OBJECT  # the definition of the tool named by --call
        self.transport = StdioTransport(context, self.on_server_message) if context.is_stdio else HttpTransport(context)
        self.header_overrides: HeaderOverrides = EMPTY_OBJECT  # applied to every request
        # Request IDs are unique per client, so a server confuses clients only in the scenarios that test for that.
        self._id_counter = count(context.first_request_id + context.allocate_id() * 1000)
        self.has_unanswered_request = False  # a request that requires a response got none
        self.client_capabilities: JsonObject | None = None  # None: those of the probe
        self._build_response: Callable[[Envelope], JsonObject] = build_response
        self._server_request_count = 0
        self._initialize_task: asyncio.Task[ResponseReader] | None = None
        self._stream_task: asyncio.Task[None] | None = None

    @property
    def noop_method(self) -> str:
        """A method that every server implements and that has no side effects."""
        return "ping"

    @property
    def stdio_transport(self) -> StdioTransport:
        assert isinstance(self.transport, StdioTransport)
        return self.transport

    def get_client_capabilities(self) -> JsonObject:
        return get_client_capabilities(self.revision) if self.client_capabilities is None else self.client_capabilities

    def set_responder(self, build_response: Callable[[Envelope], JsonObject]) -> None:
        """Answer the server's next requests with `build_response`."""
        self._build_response, self._server_request_count = build_response, 0

    def build_request(self, method: str, params: JsonObject = EMPTY_OBJECT) -> JsonObject:
        return {"jsonrpc": "2.0", "id": next(self._id_counter), "method": method, "params": dict(params)}

    def build_headers(self, payload: Any) -> HeaderOverrides:
        """Return the headers that a conforming client sends with `payload`, which is None for no body."""
        content_headers = {"accept": f"{JSON}, {SSE}", "content-type": JSON} if payload is not None else {"accept": SSE}
        return content_headers | {VERSION_HEADER: self.revision, SESSION_ID_HEADER: self.session_id}

    def get_timeout(self, payload: Any, intent: str | None) -> float:
        """Return the timeout in seconds for `payload`.

        A PLAIN request waits until the audit reports it as unanswered. A tool call may only be slow, and a request
        with another `intent` requires no response, so both time out earlier.
        """
        timeout = self.context.budget.timeout
        if get_object_at(payload).get("method") == "tools/call":
            return timeout * 0.95
        if self.context.is_stdio and get_object_at(payload).get("method") == "initialize" and intent != PLAIN:
            return timeout * 0.95  # it includes the start of the process
        return timeout + RULE_CHECK_MARGIN_SECONDS if intent == PLAIN else timeout / 2

    async def start_request(
        self,
        payload: Any,
        intent: str | None = PLAIN,
        headers: HeaderOverrides = EMPTY_OBJECT,
        http_method: str = "POST",
        timeout: float | None = None,
    ) -> ResponseReader:
        """Send `payload`, and return when the response head has arrived."""
        outgoing_request = OutgoingRequest(
            http_method, self.url, {**self.build_headers(payload), **self.header_overrides, **headers}, payload, intent
        )
        response = await self.transport.send_request(outgoing_request, timeout or self.get_timeout(payload, intent))
        response.on_message = self.on_server_message
        return response

    async def start_split_request(self, request: JsonObject, remainder: bytes) -> ResponseReader:
        """On stdio, complete the line of `request`, whose first bytes have been written, with `remainder`."""
        response = await self.start_request(remainder)
        response.request_ids, response.ended_by = [request["id"]], None if response.status else "server"
        return response

    async def send_payload(
        self, payload: Any, intent: str = PLAIN, headers: HeaderOverrides = EMPTY_OBJECT, http_method: str = "POST"
    ) -> ResponseReader:
        """Send `payload` and read the whole response. Raise SkipError if a PLAIN request gets no response."""
        response = await self.start_request(payload, intent, headers, http_method)
        return await self.finish_request(response, payload, intent)

    async def call_method(
        self,
        method: str,
        params: JsonObject = EMPTY_OBJECT,
        intent: str = PLAIN,
        headers: HeaderOverrides = EMPTY_OBJECT,
    ) -> ResponseReader:
        return await self.send_payload(self.build_request(method, params), intent, headers)

    async def send_notification(self, name: str, params: JsonObject = EMPTY_OBJECT) -> ResponseReader:
        return await self.send_payload({"jsonrpc": "2.0", "method": f"notifications/{name}", "params": params})

    async def finish_request(self, response: ResponseReader, payload: Any, intent: str = PLAIN) -> ResponseReader:
        """Read up to the JSON-RPC response, polling if the server closes the stream first. Return the last reader."""
        timeout = self.get_timeout(payload, intent)
        await self._read_response(response, timeout)
        if (
            response.request_ids
            and response.last_event_id
            and response.ended_by == "server"
            and not response.is_answered
        ):
            response = await self.resume_until_response(response)
            self.has_unanswered_request |= not response.is_answered
            return response
        if response.request_ids and not response.is_answered and (intent == PLAIN or response.is_missing):
            self.has_unanswered_request = True
        if intent != PLAIN:
            return response
        budget, method = self.context.budget, get_object_at(payload).get("method", "a request")
        if response.status == 401 and self.context.token_source is not None:
            raise budget.record_failure(f"{method} got HTTP 401 with the token from the login")
        if response.status == 403 and method == "tools/call":
            challenge = parse_bearer_challenge(response.headers) or {}
            if challenge.get("error") == "insufficient_scope":
                scope = truncate_text(ascii(challenge.get("scope", "")), 200)
                raise InconclusiveError(f"the token lacks a scope that the tool needs: use --login --scope {scope}")
        if response.status == 401:
            raise budget.record_failure(
                f"{method} needs authorization (HTTP 401): use --login, or set {TOKEN_VARIABLE} to a valid token"
            )
        if response.status in GATEWAY_STATUSES:
            raise budget.record_failure(f"{method} got HTTP {response.status}")
        if response.error_message and not response.is_answered and (response.request_ids or not response.status):
            if method != "tools/call" or (self.context.is_stdio and not response.status):
                raise budget.record_failure(f"{method}: {response.error_message}")
            await self.cancel_request(response)
            raise InconclusiveError(f"the tool did not finish: {response.error_message} (--timeout allows more)")
        return response

    async def cancel_request(self, response: ResponseReader) -> None:
        await self.send_notification(
            "cancelled", {"requestId": response.request_ids[0], "reason": "The probe no longer needs it."}
        )

    async def resume_stream(self, interrupted: ResponseReader) -> ResponseReader:
        """Wait for the server's `retry` interval, then resume `interrupted`. Return when the head has arrived."""
        assert interrupted.last_event_id is not None
        if (interrupted.retry_seconds or 0) > self.context.budget.timeout:
            await self.cancel_request(interrupted)
            raise InconclusiveError(
                f"the server asks for {interrupted.retry_seconds:.0f} s before a resume (--timeout allows more)"
            )
        resume_headers = {LAST_EVENT_ID_HEADER: interrupted.last_event_id.encode().decode("latin-1")}
        # A 409 may only mean that the server has not yet detected that the previous connection is closed.
        for pause in (max(interrupted.retry_seconds or 0, SHORT_TIMEOUT_SECONDS / 2), *_CONFLICT_BACKOFF_SECONDS):
            await asyncio.sleep(max(pause, interrupted.retry_seconds or 0))
            response = await self.start_request(None, PLAIN, resume_headers, "GET")
            response.request_ids, response.last_event_id, response.retry_seconds = (
                interrupted.request_ids,
                interrupted.last_event_id,
                interrupted.retry_seconds,
            )
            response.other_message_count = interrupted.other_message_count
            if not response.is_stream:
                await response.read(self.context.budget.timeout / 2)
            if response.status != 409:
                break
        return response

    async def resume_until_response(self, response: ResponseReader) -> ResponseReader:
        """Resume the stream of `response` each time the server closes it, until the JSON-RPC response arrives."""
        clock, timeout = asyncio.get_running_loop().time, self.context.budget.timeout
        last_message_at, message_count = clock(), response.other_message_count
        for poll_count in range(_MAX_POLLS):
            response = resumed = await self.resume_stream(response)
            await resumed.read(
                timeout + RULE_CHECK_MARGIN_SECONDS,
                lambda: resumed.is_answered,  # noqa: B023
                should_extend_timeout=True,
            )
            await resumed.read(SHORT_TIMEOUT_SECONDS)  # a faulty replay may go on after the response
            if response.other_message_count > message_count:
                last_message_at, message_count = clock(), response.other_message_count
            is_done = (
                response.is_answered
                or not response.is_stream
                or response.ended_by != "server"
                or response.last_event_id is None
            )
            if is_done or clock() - last_message_at > timeout:
                break
            await asyncio.sleep(min(poll_count * SHORT_TIMEOUT_SECONDS, 1))
        return response

    async def list_items(self, method: str, key: str) -> list[JsonObject]:
        """Return the items under `key` on all pages of the list `method`."""
        items: list[JsonObject] = []
        params: JsonObject = {}
        for _ in range(_MAX_PAGES):
            result = (await self.call_method(method, params)).rpc_response.result
            items += [get_object_at(item) for item in result[key]] if type(result.get(key)) is list else []
            cursor = result.get("nextCursor")
            if type(cursor) is not str or not cursor or cursor == params.get("cursor"):
                break
            params = {"cursor": cursor}
        return items

    async def initialize(self, intent: str = PLAIN) -> ResponseReader:
        """Send `initialize`. On success, set `revision` to the version that the server returned."""
        params = {
            "protocolVersion": self.revision,
            "capabilities": self.get_client_capabilities(),
            "clientInfo": CLIENT_INFO,
        }
        request = self.build_request("initialize", params)
        # Shielded: even if the probe is cancelled now, it needs the session ID to delete the session.
        self._initialize_task = asyncio.create_task(self._send_initialize(request, intent))
        response = await self.finish_request(await asyncio.shield(self._initialize_task), request, intent)
        result = response.rpc_response.result
        self.capabilities = get_object_at(result, "capabilities")
        # A server may reject a version that it has just echoed or corrupted, and the DELETE must still succeed.
        versions = result.get("protocolVersion"), self.revision, V2025_11
        self.revision = next(
            version
            for version in versions
            if type(version) is str and version.isascii() and version.isprintable() and not is_invented_version(version)
        )
        return response

    async def open_session(self) -> None:
        response = await self.initialize()
        if response.rpc_response.kind != RESULT:
            status = "" if self.context.is_stdio else f" (HTTP {response.status})"
            raise self.context.budget.record_failure(f"the server rejected a new session{status}")
        await self.send_notification("initialized")

    async def open_standalone_stream(self) -> None:
        """Keep the standalone stream open, as real clients do, because a tool may send requests on it."""
        if self.session_id is None or self.context.has_shared_session or self._stream_task is not None:
            return
        opened = asyncio.Event()

        async def read_stream() -> None:
            with suppress(HaltError, SkipError):  # the scenario's next request raises the same error
                stream = await self.start_request(None, http_method="GET", timeout=UNLIMITED_SECONDS)
                opened.set()
                await stream.read(UNLIMITED_SECONDS)

        self._stream_task = asyncio.create_task(read_stream())
        with suppress(TimeoutError):  # some servers delay the response head until the first event
            await asyncio.wait_for(opened.wait(), SHORT_TIMEOUT_SECONDS * 5)

    async def close_streams(self) -> None:
        """Close all open streams."""
        if self._stream_task is not None:
            self._stream_task.cancel()
            await asyncio.wait([self._stream_task])
            self._stream_task = None
        await self.transport.close_streams()

    async def delete_session(self) -> ResponseReader | None:
        """Delete the session, unless there is none or another client may share it."""
        if self.session_id is None or self.context.has_shared_session:
            return None
        self.context.session_ids.discard(self.session_id)
        response = await self.start_request(
            None, PLAIN, {"accept": f"{JSON}, {SSE}"}, "DELETE", self.context.budget.timeout / 2
        )
        self.session_id = None
        self.context.open_session_count -= response.is_success or response.status == 404
        self.context.is_delete_unsupported |= response.status == 405
        await response.read(SHORT_TIMEOUT_SECONDS * 10)
        return response

    async def close(self) -> None:
        await self._wait_for_initialize()
        await self.close_streams()
        await self.delete_session()
        await self.transport.close()

    async def on_server_message(self, message: Envelope) -> None:
        """Respond to `message` if it is a server request."""
        if message.kind == REQUEST and self._server_request_count < _MAX_SERVER_REQUESTS:
            self._server_request_count += 1
            await (await self.start_request(self._build_response(message))).read(self.context.budget.timeout / 2)

    async def _wait_for_initialize(self) -> None:
        if self._initialize_task is not None:
            with suppress(HaltError):
                await asyncio.shield(self._initialize_task)

    async def _send_initialize(self, request: JsonObject, intent: str) -> ResponseReader:
        response = await self.start_request(
            request, intent, {VERSION_HEADER: None}, timeout=self.get_timeout(request, PLAIN)
        )
        if response.is_success and SESSION_ID_HEADER in response.headers:
            self.session_id = response.headers[SESSION_ID_HEADER]
            self.context.has_shared_session |= self.session_id in self.context.session_ids
            self.context.session_ids.add(self.session_id)
            self.context.open_session_count += 1
        return response

    async def _read_response(self, response: ResponseReader, timeout: float) -> None:
        if response.is_stream and not response.request_ids:
            await response.read(SHORT_TIMEOUT_SECONDS)
            return
        await response.read(timeout, lambda: response.is_answered, should_extend_timeout=True)
        if response.ended_by is None and not self.context.has_lingering_streams:  # measured once per probe
            await response.read(self.context.audit_context.deadlines.grace + RULE_CHECK_MARGIN_SECONDS)
            self.context.has_lingering_streams |= response.ended_by != "server"
        await response.close()
