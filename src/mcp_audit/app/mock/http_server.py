"""Serves a MockServer over Streamable HTTP, on loopback."""

import asyncio
import contextlib
import json
import re
import secrets
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from tornado.httpserver import HTTPServer
from tornado.iostream import StreamClosedError
from tornado.web import Application, RequestHandler

from mcp_audit.app.mock.event_stream import EventStream
from mcp_audit.app.mock.server import MockServer, MockSession, Reply, RpcError
from mcp_audit.config.limits import Limits
from mcp_audit.protocol.revisions import META_VERSION, NAME_PARAMETERS, REVISIONS, V2025_03, V2025_11
from mcp_audit.rules.stateless.mirroring import get_mirrored_parameters, header_matches_value
from mcp_audit.transports.hosts import is_loopback
from mcp_audit.transports.listener import LOOPBACK
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.error_codes import (
    HEADER_MISMATCH,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_CAPABILITY,
    PARSE_ERROR,
    UNSUPPORTED_VERSION,
)
from mcp_audit.wire.headers import (
    JSON,
    LAST_EVENT_ID_HEADER,
    SESSION_ID_HEADER,
    SSE,
    VERSION_HEADER,
    parse_accepted_values,
    parse_media_type,
)
from mcp_audit.wire.jsonrpc import REQUEST, Envelope, JsonObject, get_object_at, parse_with_depth_limit

MAX_SESSIONS = 20_000
MAX_RESUMABLE_STREAMS = 20_000
_EVENT_ID = re.compile(r"([0-9a-f]+)-([0-9]{1,9})")


@dataclass(eq=False)
class _HttpSession(MockSession):
    id: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    standalone_streams: set[EventStream] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class _State:
    server: MockServer
    sessions: BoundedCache[_HttpSession]
    streams: BoundedCache[EventStream]  # by session ID and stream ID


class _HttpError(RpcError):
    def __init__(self, status: int, message: str, code: int = INVALID_REQUEST) -> None:
        super().__init__(code, message)
        self.status = status


class _McpHandler(RequestHandler):
    def initialize(self, state: _State) -> None:
        self._state, self._server = state, state.server
        self._request_id: Any = None
        self._task: asyncio.Task[Any] | None = None

    async def _serve_request(self) -> None:
        self._task = asyncio.current_task()
        try:
            origin = self.request.headers.get("origin")
            if not is_loopback(self.request.host_name) or (origin and not _is_loopback_origin(origin)):
                raise _HttpError(403, "The mock serves only loopback hosts and origins.")
            await {"POST": self._serve_post, "GET": self._serve_get, "DELETE": self._serve_delete}[
                self.request.method or ""
            ]()
        except RpcError as error:
            self._write_json(error.build_response(self._request_id), getattr(error, "status", 400))
        except asyncio.CancelledError, StreamClosedError:
            pass  # the client has disconnected

    get = post = delete = _serve_request

    def on_connection_close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _serve_post(self) -> None:
        headers = self.request.headers
        if parse_media_type(headers.get("content-type", "")) != JSON:
            raise _HttpError(415, f"Content-Type must be {JSON}.")
        accepted = parse_accepted_values(headers.get("accept", "*/*"))
        if "*/*" not in accepted and not accepted >= {JSON, SSE}:
            raise _HttpError(406, f"Accept must list {JSON} and {SSE}.")
        try:
            value = parse_with_depth_limit(self.request.body)
        except ValueError:
            raise _HttpError(400, "The body is not JSON.", PARSE_ERROR) from None
        messages = [Envelope(item) for item in (value if type(value) is list and value else [value])]
        first = messages[0]
        self._request_id = first.id if first.kind == REQUEST and type(value) is dict else None
        is_stateless = self._server.is_stateless(first, headers.get(VERSION_HEADER))
        session = _HttpSession() if is_stateless or first.method == "initialize" else self._find_session()
        if type(value) is list and session.revision != V2025_03:
            raise _HttpError(400, "This revision has no batches.")
        if is_stateless and first.kind == REQUEST:
            self._validate_mirrored_headers(first)
        for message in messages:
            if message.kind != REQUEST:
                self._server.handle_message(session, message)
        if requests := [message for message in messages if message.kind == REQUEST]:
            await self._serve_calls(session, requests, is_stateless, is_batch=type(value) is list)
        else:
            self.set_status(202)
            self.clear_header("content-type")

    async def _serve_calls(
        self, session: _HttpSession, requests: list[Envelope], is_stateless: bool, is_batch: bool
    ) -> None:
        replies: list[tuple[Envelope, Reply]] = []
        errors: list[JsonObject] = []
        for request in requests:
            try:
                replies.append((request, self._server.select_reply(session, request, is_stateless)))
            except RpcError as error:
                if not is_batch:
                    status = 400 if error.is_malformed else _get_status(error.code, is_stateless)
                    self._write_json(error.build_response(request.id), status)
                    return
                errors.append(error.build_response(request.id))
        if requests[0].method == "initialize":
            self._state.sessions.put(session.id, session)
            self.set_header(SESSION_ID_HEADER, session.id)
        if not is_batch and not _needs_stream(reply := replies[0][1]):
            responses: list[JsonObject] = []
            await asyncio.wait([self._server.start_reply(session, requests[0], reply, responses.append)])
            if responses:
                self._write_json(
                    responses[0], _get_status(get_object_at(responses[0], "error").get("code"), is_stateless)
                )
            else:  # it was cancelled, so it gets no response
                self.set_header("content-type", SSE)
            return
        is_resumable = not is_stateless and any(reply.call and reply.call.is_resumable for _, reply in replies)
        stream = self._create_stream(session, is_resumable)
        for response in errors:
            stream.send_message(response)
        tasks = [self._server.start_reply(session, request, reply, stream.send_message) for request, reply in replies]
        asyncio.gather(*tasks, return_exceptions=True).add_done_callback(lambda _: stream.end())
        try:
            await self._write_events(stream, 0)
        finally:
            if is_stateless:  # a disconnect cancels the call
                session.cancel_calls()

    async def _serve_get(self) -> None:
        session = self._find_session()
        if last_event_id := self.request.headers.get(LAST_EVENT_ID_HEADER):
            match = _EVENT_ID.fullmatch(last_event_id)
            stream = self._state.streams.get((session.id, match[1])) if match else None
            if match is None or stream is None or not stream.has_event(int(match[2])):
                raise _HttpError(400, "This session has no event with that Last-Event-ID.")
            await self._write_events(stream, int(match[2]) + 1)
            return
        session.standalone_streams.add(stream := EventStream(has_event_ids=False, is_primed=False))
        try:
            await self._write_events(stream, 0)
        finally:
            session.standalone_streams.discard(stream)

    async def _serve_delete(self) -> None:
        session = self._find_session()
        self._state.sessions.discard(session.id)
        session.cancel_calls()
        for stream in session.standalone_streams:
            stream.end()

    def _find_session(self) -> _HttpSession:
        headers = self.request.headers
        if not (session_id := headers.get(SESSION_ID_HEADER)) or self._server.revisions[0] > V2025_11:
            if self.request.method != "POST" and self._server.supports_stateless:
                self.set_header("allow", "POST")
                raise _HttpError(405, "Without a session, only POST is allowed.")
            raise _HttpError(400, "Send initialize first, and then its Mcp-Session-Id.")
        if (session := self._state.sessions.get_and_touch(session_id)) is None:
            raise _HttpError(404, "The session does not exist.")
        if headers.get(VERSION_HEADER, V2025_11) not in (*REVISIONS[:-1], session.revision):
            raise _HttpError(400, "The MCP-Protocol-Version is not supported.")
        return session

    def _validate_mirrored_headers(self, request: Envelope) -> None:
        expected: JsonObject = {"mcp-method": request.method}
        if META_VERSION in request.meta:
            expected[VERSION_HEADER] = request.meta[META_VERSION]
        if request.method in NAME_PARAMETERS:
            expected["mcp-name"] = request.params.get(NAME_PARAMETERS[request.method])
        if request.method == "tools/call" and type(name := request.params.get("name")) is str:
            schema = get_object_at(self._server.tools.get(name), "inputSchema")
            for header, path in get_mirrored_parameters(schema).headers.items():
                expected[header] = get_object_at(request.params, "arguments", *path[:-1]).get(path[-1])
        for header, value in expected.items():
            sent = self.request.headers.get(header)
            if type(value) in (str, int, bool) and (sent is None or not header_matches_value(sent, value)):
                raise _HttpError(400, f"The header {header} does not match the body.", HEADER_MISMATCH)

    def _create_stream(self, session: _HttpSession, is_resumable: bool) -> EventStream:
        stream = EventStream(is_resumable, is_primed=is_resumable and session.revision == V2025_11)
        if is_resumable:
            self._state.streams.put((session.id, stream.id), stream)
        return stream

    async def _write_events(self, stream: EventStream, start_index: int) -> None:
        for name, value in {"content-type": SSE, "cache-control": "no-cache", "x-accel-buffering": "no"}.items():
            self.set_header(name, value)
        await self.flush()
        async for event in stream.iter_events(start_index):
            self.write(event)
            await self.flush()

    def _write_json(self, message: JsonObject, status: int) -> None:
        self.set_status(status)
        self.set_header("content-type", JSON)
        self.write(json.dumps(message, separators=(",", ":")))


def _is_loopback_origin(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False


def _needs_stream(reply: Reply) -> bool:
    if reply.call is None:
        return reply.result is None
    return reply.call.is_streamed or bool(reply.call.steps)


def _get_status(error_code: Any, is_stateless: bool) -> int:
    if not is_stateless:
        return 200
    if error_code == METHOD_NOT_FOUND:
        return 404
    return 400 if error_code in (HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION) else 200


@contextlib.contextmanager
def serve_http(server: MockServer) -> Iterator[str]:
    """Serve on the running event loop, and yield the URL."""
    state = _State(server, BoundedCache(MAX_SESSIONS), BoundedCache(MAX_RESUMABLE_STREAMS))
    application = Application([("/mcp/?", _McpHandler, {"state": state})], log_function=lambda _: None)
    http_server = HTTPServer(application, max_body_size=Limits().message_bytes, idle_connection_timeout=0)
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    http_server.add_socket(listener)
    try:
        yield f"http://{LOOPBACK}:{listener.getsockname()[1]}/mcp"
    finally:
        http_server.stop()
