"""The probe's responses to server requests. They disclose no data and decline every elicitation."""

from mcp_audit.protocol.revisions import V2025_06, get_revisions_between
from mcp_audit.wire.error_codes import METHOD_NOT_FOUND
from mcp_audit.wire.jsonrpc import Envelope, JsonObject

_RESULTS: dict[str, JsonObject] = {
    "ping": {},
    "roots/list": {"roots": []},
    "elicitation/create": {"action": "decline"},
    "sampling/createMessage": {
        "role": "assistant",
        "content": {"type": "text", "text": "This is the probe of mcp-audit. It has no model."},
        "model": "none",
        "stopReason": "endTurn",
    },
}


def get_client_capabilities(revision: str) -> JsonObject:
    """Return only the capabilities that exist in `revision`, so that the server uses no method outside it."""
    return {"roots": {}, "sampling": {}} | ({"elicitation": {}} if revision in get_revisions_between(V2025_06) else {})


def get_canned_result(request: Envelope) -> JsonObject | None:
    return _RESULTS.get(request.method)


def build_response(request: Envelope) -> JsonObject:
    result = get_canned_result(request)
    error = {"error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}}
    return {"jsonrpc": "2.0", "id": request.id} | (error if result is None else {"result": result})
