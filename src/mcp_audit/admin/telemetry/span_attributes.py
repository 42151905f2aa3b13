"""The name, attributes and trace context of a call's span, by the OpenTelemetry conventions for an MCP server span.

https://github.com/open-telemetry/semantic-conventions-genai/blob/main/docs/mcp/registry/spans/mcp.server.md
"""

from collections.abc import Mapping
from typing import Any

from mcp_audit.audit.call_summary import CallSummary, mask_label
from mcp_audit.audit.evidence import find_exchange_secrets
from mcp_audit.observations.types import CLIENT
from mcp_audit.privacy.masking import Masker
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord
from mcp_audit.protocol.model import Call
from mcp_audit.protocol.revisions import STDIO

type Attributes = dict[str, str | int]
type TraceContext = dict[str, str]  # `traceparent`, and optionally `tracestate`

_CALLER_ERROR_CODES = frozenset({-32700, -32600, -32601, -32602, -32002})  # these do not fail a server span
_MAX_UNMASKED_ID = 99_999  # too short to be a secret, which saves the search for the secrets of the exchange
_MAX_TRACEPARENT_CHARS = 128
_MAX_TRACESTATE_CHARS = 512  # the size that W3C Trace Context asks vendors to propagate
# By method: the attribute, and the parameter that holds its value.
_TARGET_ATTRIBUTES = {
    "prompts/get": ("gen_ai.prompt.name", "name"),
    "resources/read": ("mcp.resource.uri", "uri"),
    "resources/subscribe": ("mcp.resource.uri", "uri"),
    "resources/unsubscribe": ("mcp.resource.uri", "uri"),
}


def build_attributes(summary: CallSummary, record: CallRecord, masker: Masker) -> Attributes:
    call = record.call
    request, exchange = call.request, call.exchange
    attributes: Attributes = {
        "mcp.method.name": on.get_method_label(record.method),
        "mcp_audit.call.id": summary.id,
        "mcp_audit.sender": summary.sender,
        "mcp_audit.status": summary.status,
    }
    if type(request.id) is int and abs(request.id) <= _MAX_UNMASKED_ID:
        attributes["jsonrpc.request.id"] = str(request.id)
    elif type(request.id) in (str, int, float):
        attributes["jsonrpc.request.id"] = mask_label(str(request.id), find_exchange_secrets(call), masker)
    if record.method == "tools/call":
        attributes["gen_ai.operation.name"] = "execute_tool"
        if summary.tool:
            attributes["gen_ai.tool.name"] = summary.tool
    elif record.method in _TARGET_ATTRIBUTES:
        attribute, parameter = _TARGET_ATTRIBUTES[record.method]
        if type(value := request.params.get(parameter)) is str:
            attributes[attribute] = mask_label(value, find_exchange_secrets(call), masker)
    if exchange.session.id:
        attributes["mcp.session.id"] = masker.get_pseudonym(exchange.session.id)
    if exchange.revision:
        attributes["mcp.protocol.version"] = exchange.revision
    if exchange.session.transport == STDIO:
        attributes["network.transport"] = "pipe"
    else:
        attributes["network.protocol.name"] = "http"
        if summary.sender == CLIENT and summary.address:
            attributes["client.address"] = summary.address
    if record.status != "result":
        attributes |= _build_error_attributes(record)
    return attributes


def get_span_name(attributes: Attributes) -> str:
    method, target = attributes["mcp.method.name"], attributes.get("gen_ai.tool.name")
    target = target or attributes.get("gen_ai.prompt.name")
    return f"{method} {target}" if target else str(method)


def list_trace_contexts(call: Call, masker: Masker) -> list[TraceContext]:
    """Return the contexts in the request's `_meta` and in its headers, in that order."""
    carriers: list[Mapping[str, Any]] = [call.request.meta]
    if call.sender == CLIENT:  # the server's request travels in the response to another request
        carriers.append(call.exchange.request.headers)
    contexts = []
    for carrier in carriers:
        if type(traceparent := carrier.get("traceparent")) is str:
            context = {"traceparent": traceparent[:_MAX_TRACEPARENT_CHARS]}
            if type(tracestate := carrier.get("tracestate")) is str:
                context["tracestate"] = _filter_tracestate(tracestate, call, masker)
            contexts.append(context)
    return contexts


def _filter_tracestate(tracestate: str, call: Call, masker: Masker) -> str:
    """Return `tracestate` without the members that hold a secret or end past _MAX_TRACESTATE_CHARS."""
    members = tracestate[: _MAX_TRACESTATE_CHARS + 1].split(",")
    if len(tracestate) > _MAX_TRACESTATE_CHARS:
        members.pop()
    secrets = find_exchange_secrets(call)
    return ",".join(member for member in map(str.strip, members) if masker.mask_text(member, secrets) == member)


def _build_error_attributes(record: CallRecord) -> Attributes:
    attributes: Attributes = {} if record.http_status is None else {"http.response.status_code": record.http_status}
    code = record.response.error.get("code") if record.response else None
    if type(code) is int and code.bit_length() <= 64:
        attributes["rpc.status_code"] = str(code)
        if code not in _CALLER_ERROR_CODES:
            attributes["error.type"] = str(code)
    elif record.http_status is not None:
        attributes["error.type"] = str(record.http_status)
    elif record.status in ("tool-error", "error"):
        attributes["error.type"] = "_OTHER"
    else:
        attributes["error.type"] = "broken" if record.is_stream_broken else record.status
    return attributes
