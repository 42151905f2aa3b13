"""Classifies an HTTP request from its own bytes. It keeps no state, so the relay half may use it."""

from typing import Any, Literal

from mcp_audit.observations.types import Request
from mcp_audit.wire.headers import LAST_EVENT_ID_HEADER, SESSION_ID_HEADER, SSE, VERSION_HEADER
from mcp_audit.wire.jsonrpc import JsonObject

type Role = Literal[
    "initialize",
    "call",  # a POST with at least one request other than initialize
    "notify",  # a POST of notifications or responses only
    "listen",  # a GET for the standalone stream, or for the stream of HTTP+SSE
    "resume",  # a GET with Last-Event-ID
    "delete",
    "preflight",  # a CORS OPTIONS
    "metadata",  # a GET for OAuth protected resource metadata
    "other",  # any other HTTP method, or a POST without a readable message
]

_METADATA_PATH = "/.well-known/oauth-protected-resource"
_MAX_SCANNED_BYTES = 1 << 20  # at each end of a body, where the members around one large value are


def may_be_mcp(request: Request) -> bool:
    """Return whether `request` has a sign of MCP. Only the audit, which knows the servers, can decide for certain."""
    headers = request.headers
    if SESSION_ID_HEADER in headers or VERSION_HEADER in headers or "mcp-method" in headers:
        return True
    if SSE in headers.get("accept", ""):
        return True
    body = request.body or b""
    return b'"jsonrpc"' in body[:_MAX_SCANNED_BYTES] or b'"jsonrpc"' in body[-_MAX_SCANNED_BYTES:]


def may_open_legacy_stream(request: Request) -> bool:
    """Return whether `request` could be the GET that opens an HTTP+SSE session. Its first event decides."""
    headers = request.headers
    if request.http_method != "GET" or SESSION_ID_HEADER in headers or request.intent is not None:
        return False
    accept = headers.get("accept", "*/*")
    return (SSE in accept or "*/*" in accept) and "/.well-known/" not in request.url


def get_role(request: Request, body: Any, first_message: JsonObject) -> Role:
    """Return the purpose of `request`. `body` is its parsed JSON, and `first_message` the first object in that."""
    http_method = request.http_method
    if http_method == "POST":
        if "method" in first_message and "id" in first_message:
            return "initialize" if first_message["method"] == "initialize" else "call"
        if type(body) is list and any(type(item) is dict and "method" in item and "id" in item for item in body):
            return "call"
        return "other" if first_message.keys().isdisjoint(("method", "result", "error")) else "notify"
    if http_method == "GET":
        if _METADATA_PATH in request.url:
            return "metadata"
        return "resume" if request.headers.get(LAST_EVENT_ID_HEADER) else "listen"
    if http_method == "OPTIONS":
        return "preflight"
    return "delete" if http_method == "DELETE" else "other"
