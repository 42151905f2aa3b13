"""Requests that get no response."""

from dataclasses import dataclass

from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, METHODS
from mcp_audit.rules import (
    ANY_REVISION,
    CLIENT,
    MUST,
    OK,
    SERVER,
    Call,
    Exchange,
    Later,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.causes.unsafe_ids import explain_unsafe_id
from mcp_audit.rules.jsonrpc.history import (
    MALFORMED_MESSAGE_RULES,
    PEER,
    SessionHistory,
    has_sent_invalid_message,
    is_call_unresolved,
)
from mcp_audit.rules.preconditions import fails_only_if
from mcp_audit.wire.headers import SSE
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS

# These methods wait for a user or a task, or last until the caller ends them. `ping` has a separate rule.
_METHODS_WITHOUT_DEADLINE = {
    *SUBSCRIPTION_METHODS,
    "tasks/result",
    "sampling/createMessage",
    "elicitation/create",
    "ping",
}
_POLL_INTERVAL_SECONDS = 1.0


@dataclass(slots=True)
class _ServerActivity:
    active_at: float = 0.0  # the latest server activity other than progress


def _record_server_activity(message: Message) -> None:
    message.session.state(_ServerActivity).active_at = message.t


_track_log_message = track(on.message(sender=SERVER, method="notifications/message"))(_record_server_activity)
_track_client_response = track(on.message(sender=CLIENT, kind=RESPONSE_KINDS, method=METHODS - {"ping"}))(
    _record_server_activity
)


def _is_open_without_fault(exchange: Exchange | None) -> bool:
    return (
        exchange is not None and exchange.server_end is None and exchange.client_end is None and not exchange.is_faulted
    )


def is_server_busy(exchange: Exchange) -> bool:
    """Return whether the server was recently active in the session of `exchange`, or is waiting for the client."""
    session, context = exchange.session, exchange.context
    if (
        context.now - session.state(_ServerActivity).active_at <= context.deadlines.response
        or session.state(SessionHistory).may_have_lost_response
    ):
        return True
    return any(sender == SERVER and other.cancelled_at is None for (sender, _), other in session.calls.items())


def is_overdue(call: Call) -> bool:
    """Return whether `call` was delivered, can still receive a response, and has exceeded `deadlines.response`."""
    exchange = call.exchange
    session, context = exchange.session, exchange.context
    if context.now - call.active_at <= context.deadlines.response:
        return False
    if call.response is not None or call.cancelled_at is not None or not session.is_timed:
        return False
    if session.is_terminated if call.sender == CLIENT else session.is_ended:
        return False
    if (
        exchange.has_gap
        or exchange.is_faulted
        or session.is_altered
        or (exchange.is_stateless and not session.server.is_stateless)
    ):
        return False
    if session.last_gap_at >= call.request.t:  # the gap may contain the response or a cancellation
        return False
    if has_sent_invalid_message(session, PEER[call.sender], call.request.t) or is_call_unresolved(
        exchange, call.sender, call.request.id
    ):
        return False
    if session.transport == HTTP:
        if call.sender == CLIENT:
            return _is_open_without_fault(exchange) and exchange.status < 300
        # The client responds by POST, so the response is still due after the stream that carried the request has ended.
        end = exchange.client_end
        was_delivered = end is not None and end.ended_by == "server" and end.is_clean
        is_client_active = session.active_at - call.active_at > context.deadlines.response
        return session.has_single_client and (_is_open_without_fault(exchange) or (was_delivered and is_client_active))
    if session.transport == LEGACY_SSE:
        stream = session.standalone_stream.connection if session.standalone_stream else None
        return session.whole and _is_open_without_fault(stream) and exchange.status in on.SUCCESS_STATUSES
    return session.whole


def _has_keep_alive(call: Call) -> bool:
    """Return whether the server wrote to the event stream of `call` within `deadlines.response`."""
    exchange = call.exchange
    if call.sender != CLIENT or exchange.media != SSE or not exchange.response_bytes:
        return False
    return exchange.context.now - exchange.sent_at <= exchange.context.deadlines.response


def _defer_until_abandoned(call: Call) -> Verdict:
    """Report an overdue call on a stream with keep-alives only if the client stops waiting for it."""
    exchange, context = call.exchange, call.exchange.context
    key = "overdue with keep-alive", exchange.id, call.key
    if context.rule_cache.get_and_touch(key):
        return None
    context.rule_cache.put(key, True)

    def check_abandoned() -> Verdict:
        is_closed_by_client = exchange.client_end is not None and exchange.client_end.ended_by == "client"
        if call.response is None and not exchange.is_faulted and (is_closed_by_client or call.cancelled_at is not None):
            return _make_violation(call, "the client stopped waiting; its stream carried keep-alives")
        if is_overdue(call) and _has_keep_alive(call):
            return Later(_POLL_INTERVAL_SECONDS, check_abandoned, at_stop=True)
        context.rule_cache.discard(key)
        return None

    return Later(_POLL_INTERVAL_SECONDS, check_abandoned, at_stop=True)


def _make_violation(call: Call, detail: str = "") -> Violation:
    context = call.exchange.context
    text = f"{show(call.method)} (id {show(call.request.id)}) had no response after "
    text += f"{context.now - call.request.t:.0f} s, when {detail}." if detail else f"{context.deadlines.response:g} s."
    violation = Violation(text, party=PEER[call.sender], withdraw_if=lambda: call.response is not None)
    return explain_unsafe_id(violation, call.request.id) if call.active_at == call.request.t else violation


@rule(
    "request-unanswered",
    MUST,
    None,
    on.waiting(method={on.OTHER, *METHODS} - _METHODS_WITHOUT_DEADLINE),
    revisions=ANY_REVISION,
    spec="2026-07-28/basic/index#responses",
    unless=[
        *MALFORMED_MESSAGE_RULES,
        "response-id-unknown",
        "error-id-missing",
        "sse-stream-broken",
        "server-sent-request",
    ],
)
def check_request_unanswered(call: Call) -> Verdict:
    """A request is answered. The spec sets no deadline: ours is the setting `deadlines.response`.

    Why: The caller waits until its own timeout, or indefinitely.

    Fix: Respond on every code path, with an error if necessary, and send progress during long work.

    Legal: A late response, which withdraws the finding; progress or logs; keep-alives, for as long as the client waits;
    a wait for a user or a task; subscriptions and event streams; cancellation and shutdown.
    """
    if call.method in _METHODS_WITHOUT_DEADLINE or not is_overdue(call):
        return None
    if call.sender == CLIENT and is_server_busy(call.exchange):
        return None
    return _defer_until_abandoned(call) if _has_keep_alive(call) else _make_violation(call)


@check_request_unanswered.register_check(on.message(kind=RESPONSE_KINDS))
@fails_only_if()
def _check_response_received(message: Message) -> Verdict:
    return OK
