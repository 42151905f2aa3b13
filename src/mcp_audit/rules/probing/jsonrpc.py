"""Batches, unknown methods, and bodies that are not JSON-RPC."""

import re
from dataclasses import dataclass

from mcp_audit.protocol.model import NEVER
from mcp_audit.protocol.revisions import HTTP, REQUEST_METHODS, STDIO, V2025_03, V2026_07, get_revisions_between
from mcp_audit.rules import (
    ADVICE,
    MUST,
    OK,
    SERVER,
    Call,
    Exchange,
    LifecycleEvent,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.probing import intents
from mcp_audit.rules.probing.response_checks import (
    EVALUATED_STATUSES,
    PRECONDITION_ERRORS,
    error_message_matches,
    get_error_code,
    include_unknown_revision,
    is_handled_as_stateless,
    make_response_violation,
    response_rule,
)
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.error_codes import METHOD_NOT_FOUND
from mcp_audit.wire.headers import JSON, SSE
from mcp_audit.wire.jsonrpc import ERROR, NOTIFICATION, RESPONSE_KINDS, RESULT, Envelope

_NO_SUCH_METHOD = re.compile(r"^\W*(method not found|unknown method)", re.IGNORECASE)
# A tool may forward the error of an upstream server, and tasks/result returns the error of its tool.
_FORWARDING_METHODS = ("tools/call", "tasks/result")
_REMOVED_METHODS = ("ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe")


def _is_batch(messages: tuple[Message, ...]) -> bool:
    return bool(messages) and messages[0].raw[:100].lstrip().startswith(b"[")


@rule(
    "batch-rejected",
    MUST,
    None,
    on.end(role=("call", "notify"), status=(*on.SUCCESS_STATUSES, 400, 422, 500, 501), by="server"),
    revisions=[V2025_03],
    spec="2025-03-26/basic/index#batching",
)
def check_batch_rejected(exchange: Exchange) -> Verdict:
    """In 2025-03-26, a party accepts a JSON-RPC batch and responds to each request in it.

    Why: That revision allows the peer to send a batch at any time, and the calls in it then fail or hang.

    Fix: Accept an array wherever you accept a message, or stop agreeing to 2025-03-26.

    Legal: Other revisions, responses spread over several events, an error for each request, and 202 for a batch
    without requests.
    """
    if not _is_batch(exchange.messages) or exchange.has_gap or exchange.session.is_ended:
        return None
    pending_calls = [call for call in exchange.calls if call.response is None and call.cancelled_at is None]
    if exchange.status >= 300:
        if exchange.violated_rule_ids - {"error-id-missing"}:
            return None
        return Violation(f"A valid batch was rejected with HTTP {exchange.status}.")
    if not pending_calls:
        return OK
    is_resumable = exchange.stream is not None and exchange.stream.event_records
    if exchange.media not in (JSON, SSE) or is_resumable or not (exchange.server_end and exchange.server_end.is_clean):
        return None
    return Violation(
        f"The response to a batch left {len(pending_calls)} of its {len(exchange.calls)} requests unanswered."
    )


@check_batch_rejected.register_check(on.message(kind=ERROR))
def _check_batch_error_response(message: Message) -> Verdict:
    """Check for a rejection without an HTTP error status, which is a JSON-RPC error without an ID."""
    if message.id is not None or get_error_code(message) not in (-32600, -32700) or message.exchange.status >= 300:
        return None
    pending_calls = [call for call in message.session.calls.values() if call.sender != message.sender]
    pending_calls = [call for call in pending_calls if call.exchange.request.intent != intents.AFTER_BATCH]
    if not pending_calls or not all(
        _is_batch((call.request,)) and not call.exchange.violated_rule_ids for call in pending_calls
    ):
        return None
    return Violation(f"A valid batch was rejected with error {show(get_error_code(message))}.", pending_calls[0])


@check_batch_rejected.register_check(on.lifecycle_event(kind="stdin-closed"))
def _check_ignored_batch(closing: LifecycleEvent) -> Verdict:
    """Check the probe's batch on stdio. The probe closes stdin only after responses to the same methods sent singly."""
    session = closing.exchange.session
    calls = [call for call in session.calls.values() if _is_batch((call.request,)) and call.response is None]
    if (
        not calls
        or "batch-rejected" in calls[0].exchange.violated_rule_ids
        or not session.whole
        or session.state(_BatchFollowUp).answered_at <= calls[0].request.t
    ):
        return None
    return Violation(
        f"A valid batch left {len(calls)} requests unanswered, while the same requests sent singly got responses.",
        calls[0],
        withdraw_if=lambda: all(call.response is not None for call in calls),
    )


@dataclass(slots=True)
class _BatchFollowUp:
    answered_at: float = NEVER


@track(on.message(sender=SERVER, kind=RESPONSE_KINDS), revisions=[V2025_03], transports=[STDIO])
def _track_batch_follow_up(message: Message) -> None:
    if message.exchange.request.intent == intents.AFTER_BATCH:
        message.session.state(_BatchFollowUp).answered_at = message.t


@response_rule("unknown-method-wrong-error", ADVICE, None, spec="2026-07-28/basic/index#messages")
@applies_only_if(MessageTrait.NOT_RESULT, MessageTrait.PROBE)
def check_unknown_method_wrong_error(call: Call, response: Envelope) -> Verdict:
    """A request for a method that does not exist gets error -32601.

    Why: Callers use that code to distinguish a missing feature from a failure, and to fall back.

    Fix: Make the dispatcher return -32601 if it finds no handler.

    Legal: A bare HTTP 400, errors before the handshake, and methods of extensions. For 2026-07-28 over HTTP, see
    unknown-method-not-404.
    """
    exchange = call.exchange
    if exchange.request.intent != intents.UNKNOWN_METHOD and (
        response.kind == RESULT
        or call.method in _FORWARDING_METHODS
        or not error_message_matches(response, _NO_SUCH_METHOD)
    ):
        return None
    if exchange.status if exchange.is_stateless else exchange.session.negotiated_at is None:
        return None
    if get_error_code(response) == METHOD_NOT_FOUND:
        return OK
    if response.kind not in (RESULT, ERROR) and exchange.status < 500:
        return None
    return make_response_violation(f"The unknown method {show(call.method)}", call, response, "error -32601")


@response_rule(
    "unknown-method-not-404",
    MUST,
    SERVER,
    revisions=[V2026_07],
    transports=[HTTP],
    spec="2026-07-28/basic/transports/streamable-http#protocol-version-header",
    unless=["routing-header-wrong", "request-meta-missing", "version-header-missing", "version-header-mismatch"],
)
@applies_only_if(MessageTrait.NOT_RESULT, MessageTrait.PROBE)
def check_unknown_method_not_404(call: Call, response: Envelope) -> Verdict:
    """A request for a method that the server does not implement gets HTTP 404 with error -32601.

    Why: Clients and gateways need both parts: the status for routing, and the error to distinguish it from a wrong URL.

    Fix: Look for the handler before you send the status line.

    Legal: `initialize` at a server that also supports earlier revisions, an unknown tool or resource, errors about the
    headers or `_meta`, and serving a method that 2026-07-28 removed. The official conformance suite fails the last, so
    the probe reports it as advice.
    """
    exchange, method = call.exchange, call.request.method
    if method in _FORWARDING_METHODS:
        return None
    code = get_error_code(response)
    intent = exchange.request.intent
    is_unimplemented = (
        code == METHOD_NOT_FOUND or intent == intents.UNKNOWN_METHOD or error_message_matches(response, _NO_SUCH_METHOD)
    )
    is_removed_method_probe = method in _REMOVED_METHODS and intent is not None
    if (
        not (is_unimplemented or is_removed_method_probe)
        or code in PRECONDITION_ERRORS
        or not is_handled_as_stateless(call, response)
    ):
        return None
    if code == METHOD_NOT_FOUND and exchange.status == 404:
        return OK
    violation = make_response_violation(f"The method {show(method)}", call, response, "HTTP 404 with error -32601")
    if not is_unimplemented:
        violation.severity, violation.group = ADVICE, "removed method"
    return violation


@include_unknown_revision
@rule(
    "malformed-input-accepted",
    ADVICE,
    SERVER,
    on.end(role=("other", "notify"), status=EVALUATED_STATUSES, by="server"),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec="2026-07-28/basic/transports/streamable-http#sending-messages",
)
def check_malformed_input_accepted(exchange: Exchange) -> Verdict:
    """A POST that is not JSON-RPC, or a request without an ID, is rejected as a client error.

    Why: After a 2xx the client waits indefinitely for a response, and after a 5xx it retries.

    Fix: Return 400 with error -32700 or -32600.

    Legal: Any 4xx, a JSON-RPC error, and 202 for a well-formed notification that the server does not know.
    """
    if exchange.request.http_method != "POST" or exchange.has_gap:
        return None
    if exchange.role == "other":
        subject, group = "A body that is not JSON-RPC", "not JSON-RPC"
    elif (first := exchange.messages[0]).kind == NOTIFICATION and first.method in REQUEST_METHODS:
        subject, group = f"{show(first.method)} without an ID", "no ID"
    else:
        return None
    if 400 <= exchange.status < 500 or (exchange.status < 300 and b'"error"' in exchange.body):
        return OK
    if exchange.event_count:  # the error may be in the stream
        return None
    return Violation(f"{subject} got HTTP {exchange.status}.", group=group)
