"""Creates the Exchange for an HTTP request: decides whether it is MCP, its role, and its session."""

from typing import Any

from mcp_audit.observations.types import Request
from mcp_audit.protocol.calls import UnreadablePayload, add_unknown_revision_note
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.model import Exchange, Session
from mcp_audit.protocol.request_classifier import Role, get_role
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, HTTP, META_VERSION, METHODS, V2026_07, get_known_revision
from mcp_audit.protocol.sessions import SessionRegistry
from mcp_audit.wire.headers import JSON, SESSION_ID_HEADER, SSE, VERSION_HEADER
from mcp_audit.wire.jsonrpc import EMPTY_OBJECT, JsonObject, get_object_at
from mcp_audit.wire.unaudited import UnauditedReason

_MAX_URL_AND_SESSION_ID_CHARS = 8192  # both are stored for the lifetime of the session
# Other JSON-RPC protocols have a `ping` and an `initialize` too.
_MCP_SPECIFIC_METHODS = METHODS - {"ping", "initialize"}


def create_exchange(context: Context, sessions: SessionRegistry, request: Request, value: Any) -> Exchange | None:
    """Return the exchange for `request`, whose body parsed to `value`, or None if it is not identifiably MCP."""
    headers = request.headers
    first_message: JsonObject = (
        value if type(value) is dict else get_object_at(value[0]) if type(value) is list and value else EMPTY_OBJECT
    )
    role = get_role(request, value, first_message)
    session_id = headers.get(SESSION_ID_HEADER)
    session = None
    if session_id is not None:
        session = sessions.get_by_id(request, session_id)
    elif request.http_method != "GET":
        session = sessions.get_by_endpoint(request) if sessions.has_endpoints else None
    if session is not None and session.revision and role != "initialize":
        return Exchange(request.exchange_id, context, request, session, role, session.revision)

    if role == "metadata":
        server = sessions.find_server_by_origin(request.url)
        return (
            Exchange(request.exchange_id, context, request, sessions.create_placeholder(server), role, None)
            if server
            else None
        )
    if session is None and not _is_mcp(sessions, request, role, first_message):
        if role == "other" and request.http_method == "POST" and _may_be_mcp(request, value):
            context.unaudited[UnauditedReason.REQUEST_UNCLASSIFIED] += 1
        return None
    if session is None and len(request.url) + len(session_id or "") > _MAX_URL_AND_SESSION_ID_CHARS:
        context.unaudited[UnauditedReason.URL_LIMIT] += 1
        return None
    if role == "preflight":
        return Exchange(
            request.exchange_id,
            context,
            request,
            sessions.create_placeholder(sessions.get_or_create_server(request.url)),
            role,
            None,
        )
    if session is None and session_id is None and request.http_method == "POST":
        session = sessions.create_midstream_legacy(request)
    if role == "initialize":
        if session is None or session.transport == HTTP:
            session = sessions.create_for_handshake(request)
        requested_version = get_object_at(first_message, "params").get("protocolVersion")
        revision = requested_version if requested_version in HANDSHAKE_REVISIONS else None
        return Exchange(request.exchange_id, context, request, session, role, revision)

    header_version = headers.get(VERSION_HEADER)
    meta = get_object_at(first_message, "params", "_meta")
    if (session is None or session.negotiated_at is None) and (
        META_VERSION in meta or (header_version == V2026_07 and not sessions.has_negotiated(request, V2026_07))
    ):
        revision = get_stateless_revision(
            context, meta.get(META_VERSION), header_version, is_probe=request.intent is not None
        )
        session = sessions.get_stateless_session(request)
        return Exchange(request.exchange_id, context, request, session, role, revision, is_stateless=True)
    if session is None:
        session = (
            sessions.infer_session(request) if session_id is None else sessions.create_midstream(request, session_id)
        )
    return Exchange(
        request.exchange_id, context, request, session, role, _get_session_revision(context, session, request)
    )


def get_stateless_revision(
    context: Context, body_version: object, header_version: str | None = None, is_probe: bool = False
) -> str | None:
    """Return the revision of a stateless request. Add a note for an unknown version, unless `is_probe`."""
    if V2026_07 in (body_version, header_version):
        return V2026_07
    if type(body_version) is str and not get_known_revision(body_version) and not is_probe:
        add_unknown_revision_note(context, body_version)
    return None


def _get_session_revision(context: Context, session: Session, request: Request) -> str | None:
    if session.negotiated_at is not None and session.has_single_client:
        return session.revision
    header_version = request.headers.get(VERSION_HEADER)
    if header_version and not get_known_revision(header_version) and request.intent is None:
        add_unknown_revision_note(context, header_version)
    return header_version if header_version in HANDSHAKE_REVISIONS else None


def _may_be_mcp(request: Request, value: Any) -> bool:
    """Return whether `request` has the Accept header of MCP, and a body that could not be read."""
    accept, body = request.headers.get("accept", ""), request.body
    return (
        SSE in accept and JSON in accept and (body is None or (type(value) is UnreadablePayload and b"jsonrpc" in body))
    )


def _is_mcp(sessions: SessionRegistry, request: Request, role: Role, first_message: JsonObject) -> bool:
    headers = request.headers
    if "/.well-known/" in request.url:
        return False
    if SESSION_ID_HEADER in headers or "mcp-method" in headers or request.intent is not None:
        return True
    method = first_message.get("method")
    if type(method) is str and (
        method in _MCP_SPECIFIC_METHODS or "protocolVersion" in get_object_at(first_message, "params")
    ):
        return "jsonrpc" in first_message or VERSION_HEADER in headers or SSE in headers.get("accept", "")
    if role == "preflight" and "mcp-" in headers.get("access-control-request-headers", "").lower():
        return True
    # SDKs also send the version header to OAuth endpoints, so it is not sufficient alone.
    if VERSION_HEADER in headers and ("jsonrpc" in first_message or SSE in headers.get("accept", "")):
        return True
    if sessions.find_server(request.url) is None:
        return False
    return request.http_method != "HEAD" and (
        request.http_method != "GET" or SSE in headers.get("accept", "") or VERSION_HEADER in headers
    )
