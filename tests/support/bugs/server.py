"""The server's HTTP endpoint. A bug's name is the ID of the rule that it violates, optionally with `:variant`."""

import inspect
from collections import Counter
from dataclasses import dataclass, field

from support.bugs.features import META_PREFIX, SERVER_INFO, STATELESS_REVISION, Features
from support.bugs.sessions import Session, Stream
from support.bugs.stateless import handle_stateless_request
from support.bugs.web import JSON, SSE, Response

HANDSHAKE_REVISIONS = ("2025-11-25", "2025-06-18", "2025-03-26")
SESSION_ID_HEADER, VERSION_HEADER = "mcp-session-id", "mcp-protocol-version"


def build_rejection(status, text="Refused", code=-32600):
    return Response(status, {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": text}})


def override_requests(server, predicate, respond):
    """Return a handler that passes requests that match `predicate` to `respond`, and all others to `server`."""

    async def handle_request(request):
        if not predicate(request):
            return await server(request)
        server.requests.append(request)
        response = respond(request)
        return await response if inspect.isawaitable(response) else response

    return handle_request


@dataclass
class Server:
    bug: str = ""
    revisions: tuple = (STATELESS_REVISION, *HANDSHAKE_REVISIONS)
    token: str = ""
    is_stateless: bool = False
    is_json_only: bool = False
    supports_delete: bool = True
    retry: int = 10
    requests: list = field(default_factory=list)
    sessions: dict = field(default_factory=dict)  # open sessions, by ID
    deleted_sessions: dict = field(default_factory=dict)
    streams: list = field(default_factory=list)
    cancelled_streams: list = field(default_factory=list)
    _active_post_counts: Counter = field(default_factory=Counter)

    def __post_init__(self):
        self.features = Features(self.bug)
        self._handshake_revisions = [revision for revision in self.revisions if revision != STATELESS_REVISION]

    async def __call__(self, request):
        self.requests.append(request)
        if request.path == "/.well-known/oauth-protected-resource/mcp":
            origin = f"http://{request.headers['host']}"
            return Response(200, {"resource": f"{origin}/mcp", "authorization_servers": ["https://auth.invalid"]})
        if rejection := self._check_access(request):
            return rejection
        if request.http_method in ("GET", "DELETE") and not self._handshake_revisions:
            return build_rejection(400 if self.bug == "legacy-mechanism-honored:verbs" else 405)
        if request.http_method in ("GET", "DELETE"):
            return build_rejection(405) if self.is_stateless else await self._handle_session_request(request, None)
        if request.http_method != "POST":
            return build_rejection(404 if self.bug == "unsupported-http-method-not-405" else 405)
        client = request.headers.get("user-agent")
        if self._active_post_counts[client] and self.bug == "concurrent-posts-rejected":
            return build_rejection(409, "Busy")
        self._active_post_counts[client] += 1
        try:
            return await self._handle_post(request)
        finally:
            self._active_post_counts[client] -= 1

    def _check_access(self, request):
        headers, bug = request.headers, self.bug
        if "origin" in headers and bug != "origin-not-validated":
            return build_rejection(400 if bug == "origin-rejection-not-403" else 403)
        if not self.token or headers.get("authorization") == f"Bearer {self.token}":
            return None
        if bug == "invalid-token-not-401:session" and headers.get(SESSION_ID_HEADER) in self.sessions:
            return None
        if bug == "invalid-token-not-401:any" and "authorization" in headers:
            return None
        metadata = f"http://{headers['host']}/.well-known/oauth-protected-resource/mcp"
        return Response(401, None, {"www-authenticate": f'Bearer resource_metadata="{metadata}", scope="mcp"'})

    async def _handle_post(self, request):
        message, bug, accept = request.json, self.bug, request.headers.get("accept", "")
        if accept == "*/*" and bug == "accept-negotiation-wrong:wildcard":
            return build_rejection(406)
        # None if the Accept header allows both JSON and SSE.
        should_stream = None if bug == "accept-negotiation-wrong:excluded" else {SSE: True, JSON: False}.get(accept)
        if should_stream and self.is_json_only:
            return build_rejection(406)
        should_stream = False if self.is_json_only else should_stream
        first = message[0] if isinstance(message, list) else message
        if not isinstance(first, dict) or "jsonrpc" not in first:
            return build_rejection(500 if bug == "malformed-input-accepted:crash" else 400, "Parse error", -32700)
        if "id" not in first and not first["method"].startswith("notifications/"):
            return Response(202) if bug == "malformed-input-accepted:no-id" else build_rejection(400)
        has_meta_version = META_PREFIX + "protocolVersion" in first.get("params", {}).get("_meta", {})
        if STATELESS_REVISION in self.revisions and (
            has_meta_version
            or request.headers.get(VERSION_HEADER) == STATELESS_REVISION
            or not self._handshake_revisions
        ):
            return await handle_stateless_request(self, request, should_stream)
        if request.method == "initialize":
            return self._handle_initialize(message)
        return await self._handle_session_request(request, should_stream)

    def _handle_initialize(self, message):
        requested, newest = message["params"]["protocolVersion"], self._handshake_revisions[0]
        revision = requested if requested in self._handshake_revisions else newest
        if self.bug == "version-negotiation-wrong:swap" and requested == newest:
            revision = self._handshake_revisions[1]
        session = Session(self, revision, message["params"]["capabilities"])
        if self.bug == "version-negotiation-wrong:echo" and requested < "2024":
            revision = requested
        result = {
            "protocolVersion": revision,
            "capabilities": self.features.get_capabilities(revision),
            "serverInfo": SERVER_INFO,
        }
        headers = {} if self.is_stateless else {SESSION_ID_HEADER: self.sessions.setdefault(session.id, session).id}
        return Response(200, {"jsonrpc": "2.0", "id": message["id"], "result": result}, headers)

    async def _handle_session_request(self, request, should_stream):
        bug, session_id, header_version = (
            self.bug,
            request.headers.get(SESSION_ID_HEADER),
            request.headers.get(VERSION_HEADER),
        )
        if header_version not in (None, *self._handshake_revisions) and bug != "bad-version-header-accepted":
            return build_rejection(400, "Unsupported protocol version")
        if header_version is None and bug == "absent-version-header-rejected":
            return build_rejection(400, "No protocol version")
        if self.is_stateless or (
            session_id is None and request.http_method == "POST" and bug == "uninitialized-request-served"
        ):
            session = Session(self, header_version if header_version in self._handshake_revisions else "2025-03-26", {})
        elif session_id is None:
            return build_rejection(
                422 if bug == "sessionless-request-not-400" and request.method != "server/discover" else 400
            )
        elif session_id in self.deleted_sessions:
            if bug != "terminated-session-served":
                return build_rejection(400 if bug == "terminated-session-wrong-status" else 404, "Session not found")
            session = self.deleted_sessions[session_id]
        elif (session := self.sessions.get(session_id)) is None:
            return build_rejection(400 if bug == "unknown-session-not-404" else 404, "Session not found")
        if request.http_method == "GET":
            return self._handle_get(session, request.headers.get("last-event-id"))
        if request.http_method == "DELETE":
            return self._handle_delete(session)
        return await self._handle_messages(session, request.json, should_stream)

    def _handle_get(self, session, last_event_id):
        if self.bug == "get-reply-invalid" and last_event_id is None:
            return Response(200, {"status": "ok"})
        events = (
            session.standalone_stream.iter_events() if last_event_id is None else session.resume_stream(last_event_id)
        )
        if events is None:
            return build_rejection(500 if self.bug == "unknown-event-id-replayed:crash" else 400, "Unknown event")
        return Response(200, events)

    def _handle_delete(self, session):
        if not self.supports_delete or self.bug == "delete-status-unexpected":
            return build_rejection(500 if self.supports_delete else 405)
        self.deleted_sessions[session.id] = self.sessions.pop(session.id)
        return Response(204)

    async def _handle_messages(self, session, message, should_stream):
        if is_batch := isinstance(message, list):
            if session.revision != "2025-03-26" or self.bug == "batch-rejected:refused":
                return build_rejection(400)
        elif not {"id", "method"} <= message.keys():
            session.handle_client_message(message)
            return Response(200 if self.bug == "notification-status-not-202" else 202)
        requests = message[: 1 if self.bug == "batch-rejected:partly" else None] if is_batch else [message]
        if should_stream is not False and not is_batch:
            return Response(200, session.start_requests(requests).iter_events())
        responses = [(await self.features.handle_request(request, Stream(session)))[0] for request in requests]
        return Response(200, responses if is_batch else responses[0])
