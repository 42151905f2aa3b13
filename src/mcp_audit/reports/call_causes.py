"""Describes the most specific known cause of a failed or unanswered call. Traffic text is quoted, but not masked."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from mcp_audit.audit.engine import Audit
from mcp_audit.observations.types import CLIENT, SERVER
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord, RecordStatus
from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.model import Call, Exchange, Message
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.rules.causes.descriptions import find_intermediary, find_page_title, has_html_body
from mcp_audit.rules.features.inputs import CAPABILITY_BY_METHOD
from mcp_audit.rules.quoting import show
from mcp_audit.wire import jsonrpc

_MAX_BODY_BYTES = 64 << 10
_MAX_SCANNED_CALLS = 16
_ERROR_TEXT_KEYS = ("error_description", "message", "detail", "error", "title")


def _find_error_text(value: Any) -> str | None:
    """Return the explanation in a JSON-RPC, OAuth, RFC 9457 or framework error object."""
    for container in (jsonrpc.get_object_at(value, "error"), jsonrpc.get_object_at(value)):
        for key in _ERROR_TEXT_KEYS:
            if type(text := container.get(key)) is str and text:
                return text
    return None


def _describe_error_body(exchange: Exchange) -> str:
    if has_html_body(exchange):
        title = find_page_title(exchange)
        return f"the body is the HTML page {show(title)}" if title else "the body is an HTML page"
    body, text = exchange.body[:_MAX_BODY_BYTES].strip(), None
    with suppress(jsonrpc.NotJsonError, jsonrpc.TooDeepError):
        text = _find_error_text(jsonrpc.parse_json(body))
    return f"the body says {show(text or body.decode(errors='replace'))}" if body else ""


def describe_response(exchange: Exchange) -> str:
    """Describe the error body and the intermediary of the server's response, or return an empty string."""
    if exchange.is_faulted:
        return ""
    intermediary = find_intermediary(exchange)
    parts = (
        _describe_error_body(exchange) if exchange.status >= 300 else "",
        f"the response came through {show(intermediary)}" if intermediary else "",
    )
    return "; ".join(filter(None, parts))


@dataclass(slots=True)
class _InputRequest:
    method: str
    status: RecordStatus = "unanswered"


class InputRequests:
    """The latest sampling, elicitation or roots request that the server sent for each call."""

    def __init__(self, audit: Audit) -> None:
        # Each entry is keyed by the client's call and by the server's own, and lives no longer than they do.
        self._requests: WeakKeyDictionary[Call, _InputRequest] = WeakKeyDictionary()
        hook = on.message(sender=SERVER, kind=jsonrpc.REQUEST, method=CAPABILITY_BY_METHOD)
        audit.add_listener(hook, self._on_request)
        audit.add_listener(on.call_finished(sender=SERVER), self._on_finished)

    def _on_request(self, message: Message) -> None:
        stream, session = message.exchange.stream, message.session
        if stream is not None and stream.kind == "post":
            calls = list(stream.calls)
        elif session.has_single_client and len(session.calls) <= _MAX_SCANNED_CALLS:
            calls = [
                call
                for call in session.calls.values()
                if call.sender == CLIENT and not call.is_finished and call.method not in SUBSCRIPTION_METHODS
            ]
        else:
            return
        if len(calls) == 1 and message.call is not None:
            self._requests[calls[0]] = self._requests[message.call] = _InputRequest(message.method)

    def _on_finished(self, record: CallRecord) -> None:
        if (request := self._requests.get(record.call)) is not None:
            request.status = record.status

    def describe_latest(self, call: Call) -> str:
        """Describe the input request of the client's unanswered `call`, or return an empty string."""
        request, session = self._requests.get(call), call.exchange.session
        if request is None or call.sender != CLIENT or call.response is not None or request.status == "cancelled":
            return ""
        if request.status == "unanswered":
            if not session.has_single_client or session.last_gap_at >= call.request.t:
                return f"the server had sent it a {request.method} request"
            return f"the server was waiting for the client's response to {request.method}"
        description = f"the client had already sent its {'error' if request.status == 'error' else 'result'}"
        description += f" for {request.method}"
        if session.transport == HTTP and session.id is None:
            description += ", but no session ID ties that response to this call"
        return description
