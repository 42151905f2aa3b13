"""Rules for request cancellation and for the behaviour of both parties afterwards."""

from collections.abc import Hashable
from dataclasses import dataclass

from mcp_audit.observations.types import Party
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, HTTP, STDIO, V2025_03, V2025_11, get_revisions_between
from mcp_audit.rules import (
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Exchange,
    Later,
    LifecycleEvent,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.http.predicates import is_client_identified, is_stateful
from mcp_audit.rules.jsonrpc.history import (
    MALFORMED_MESSAGE_RULES,
    PEER,
    SessionHistory,
    has_sent_invalid_message,
    is_call_unresolved,
)
from mcp_audit.rules.jsonrpc.redelivery import may_be_backlog
from mcp_audit.rules.lifecycle.handshake import Handshake
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.traits import EndTrait, MessageTrait
from mcp_audit.wire.headers import SSE
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS, make_id_key

_SPEC = "2025-11-25/basic/utilities/cancellation#behavior-requirements"
_LATEST_SPEC = "2026-07-28/basic/patterns/cancellation"
_CANCELLED_METHOD = "notifications/cancelled"


@dataclass(slots=True)
class _ResponseHistory:
    """The session state that detects a stale cancellation without a record of each finished call."""

    latest_at: float = 0.0  # the time of the latest response
    may_be_undelivered: bool = False  # a response may not have reached its caller
    unmatched_cancel_key: tuple[Party, Hashable] | None = None  # a cancelled ID that no request has had so far
    late_cancel_at: float | None = None  # the client cancelled a call that was already answered


@track(on.message(kind=RESPONSE_KINDS))
def _track_response(message: Message) -> None:
    exchange, call, event = message.exchange, message.call, message.event
    responses = exchange.session.state(_ResponseHistory)
    responses.latest_at = message.t
    if call is None:
        return
    if responses.late_cancel_at is not None and call.sender == CLIENT and call.request.t > responses.late_cancel_at:
        responses.late_cancel_at = None  # the server served a request after the cancellation
    if responses.unmatched_cancel_key is not None and responses.unmatched_cancel_key == (call.sender, call.key):
        responses.unmatched_cancel_key = None
    if event is not None:
        is_on_other_stream = call.stream is not None and call.stream is not exchange.stream
        responses.may_be_undelivered |= is_on_other_stream or event.frame.type not in (None, "", "message")


@track(on.close(role=("call", "resume"), status=200, by="server"), revisions=HANDSHAKE_REVISIONS, transports=[HTTP])
@applies_only_if(EndTrait.ABORTED)
def _track_aborted_stream(exchange: Exchange) -> None:
    """Record that a response may have been in flight when the server aborted the connection."""
    if exchange.client_end is not None and not exchange.client_end.is_clean:
        exchange.session.state(_ResponseHistory).may_be_undelivered = True


@rule(
    "initialize-cancelled",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind="notification", method=_CANCELLED_METHOD),
    revisions=(*HANDSHAKE_REVISIONS, None),  # until the handshake ends, a session has no revision
    spec=_SPEC,
)
def check_initialize_cancelled(message: Message) -> Verdict:
    """A client never cancels `initialize`.

    Why: The server cannot tell whether a session exists.

    Fix: When the handshake times out, close the connection.

    Legal: Closing the connection, and cancelling `server/discover`.
    """
    handshake, call = message.session.state(Handshake), message.call
    if not handshake.requested_revision or not message.session.has_single_client or message.exchange.is_stateless:
        return None
    if call.method == "initialize" if call else make_id_key(message.params.get("requestId")) == handshake.request_key:
        return Violation("The client cancelled `initialize`.", call)
    return OK


@rule(
    "cancel-unknown-request",
    MUST,
    None,
    on.message(kind="notification", method=_CANCELLED_METHOD),
    spec=f"{_LATEST_SPEC}#behavior-requirements",
    unless=[
        *MALFORMED_MESSAGE_RULES,
        "initialize-cancelled",
        "params-schema-invalid",
        "reply-mode-unsupported",
        "server-cancel-misused",
        "task-cancelled-by-notification",
    ],
)
def check_cancel_unknown_request(message: Message) -> Verdict:
    """A cancellation names a request that its sender made and still waits for.

    Why: It cancels nothing, so the intended request keeps running.

    Fix: Send the request's own ID, with the same JSON type, and stop tracking a request after its response.

    Legal: A cancellation that races the response, arrives before its request or was queued for a resumed stream, and a
    session whose start was not observed.
    """
    exchange, session, sender = message.exchange, message.session, message.sender
    if message.call is not None:
        return OK
    if exchange.is_stateless and sender == SERVER:
        return None
    request_id = message.params.get("requestId")
    if request_id is None:
        return Violation("A cancellation names no request.", fix="Put the ID of the request in `params.requestId`.")
    if not is_client_identified(exchange) or not session.is_timed or session.state(SessionHistory).is_faulted:
        return None
    responses, grace = session.state(_ResponseHistory), exchange.context.deadlines.grace
    if is_call_unresolved(exchange, sender, request_id) or has_sent_invalid_message(session, sender):
        return None
    if message.is_duplicate:
        if may_be_backlog(message):
            return None
        if (
            message.t - responses.latest_at <= grace
            or responses.may_be_undelivered
            or has_sent_invalid_message(session, PEER[sender])
        ):
            return None
        return Violation(
            f"The request with id {show(request_id)} was cancelled long after its response.",
            fix="Stop a request's timer when its response arrives.",
        )
    request_key = responses.unmatched_cancel_key = sender, make_id_key(request_id)

    def check_deferred() -> Verdict:
        if not session.whole or responses.unmatched_cancel_key != request_key or request_key in session.calls:
            return None
        if is_call_unresolved(exchange, sender, request_id):
            return None
        return Violation(f"A cancellation names the id {show(request_id)}, which no request from the {sender} had.")

    return Later(exchange.context.deadlines.race, check_deferred, at_stop=True)


@rule(
    "response-after-cancel",
    SHOULD,
    None,
    on.message(kind=RESPONSE_KINDS),
    revisions=HANDSHAKE_REVISIONS,
    spec=_SPEC,
    timed=True,
)
@applies_only_if(MessageTrait.CANCELLED)
def check_response_after_cancel(message: Message) -> Verdict:
    """A cancelled request is dropped, and gets no response.

    Why: The work continued although its result was not needed, and the caller may report the response as an error.

    Fix: Pass the cancellation on to the handler, and discard its result.

    Legal: A response within the grace period or queued for a resumed stream, a task-augmented request, and a
    cancellation that was rejected in transit. Work that cannot be stopped may continue, so this is only a warning.
    """
    call = message.call
    if call is None or call.cancelled_at is None:
        return None
    exchange, session, delay_seconds = message.exchange, message.session, message.t - call.cancelled_at
    if delay_seconds <= exchange.context.deadlines.grace:
        return OK
    if message.is_duplicate or not session.has_single_client or may_be_backlog(message) or call.method == "initialize":
        return None
    if message.revision == V2025_11 and "task" in call.request.params:  # only tasks/cancel cancels such a request
        return None
    if session.state(SessionHistory).is_faulted or is_call_unresolved(exchange, call.sender, message.id):
        return None
    return Violation(f"{show(call.method)} was answered {delay_seconds:.1f} s after it was cancelled.", call)


@rule(
    "cancel-race-mishandled",
    MUST,
    SERVER,
    on.message(sender=CLIENT, kind="notification", method=_CANCELLED_METHOD),
    spec=f"{_LATEST_SPEC}#timing-considerations",
    withdrawn_by="session-flapping",
)
def check_cancel_race_mishandled(message: Message) -> Verdict:
    """A server tolerates the cancellation of a request that it has already answered.

    Why: A cancellation and a response can always race, so an ordinary timeout ends the whole session.

    Fix: Ignore a cancellation whose request is unknown.

    Legal: Ignoring it or rejecting that one POST, a session that the client ends, and a session that ends after the
    server has served a later request.
    """
    session, exchange = message.session, message.exchange
    if not message.is_duplicate or session.is_ended or not is_stateful(session):
        return None
    session.state(_ResponseHistory).late_cancel_at = message.t

    def check_deferred() -> Verdict:
        if session.served_at is not None and session.served_at > exchange.request.t:
            return OK
        if session.lost_at is None:
            return None if session.is_ended else OK
        is_ended_by_client = session.closing_at is not None and session.closing_at <= session.lost_at
        if not session.is_lost_by_server or is_ended_by_client or exchange.status == 404:
            return None
        return Violation("The session was lost right after the cancellation of a request that had been answered.")

    return Later(exchange.context.deadlines.grace, check_deferred, at_stop=True)


@check_cancel_race_mishandled.register_check(on.lifecycle_event(kind="exited"))
def _check_exit_after_cancel(lifecycle_event: LifecycleEvent) -> Verdict:
    session, context = lifecycle_event.exchange.session, lifecycle_event.exchange.context
    cancelled_at = session.state(_ResponseHistory).late_cancel_at
    if cancelled_at is None or session.transport != STDIO or session.is_ended or lifecycle_event.detail == "0":
        return None
    if lifecycle_event.t - cancelled_at > context.deadlines.grace or session.state(SessionHistory).is_faulted:
        return None
    return Violation("The server exited right after the cancellation of a request that it had answered.")


@rule(
    "abandoned-without-cancel",
    SHOULD,
    CLIENT,
    on.close(role=("call", "resume"), status=(0, 200), by="client"),
    revisions=get_revisions_between(V2025_03, V2025_11),
    transports=[HTTP],
    spec="2025-11-25/basic/transports#sending-messages-to-the-server",
    unless=[
        *MALFORMED_MESSAGE_RULES,
        "reconnect-missing",
        "response-id-unknown",
        "error-id-missing",
        "sse-stream-broken",
    ],
)
def check_abandoned_without_cancel(exchange: Exchange) -> Verdict:
    """A client that abandons a request cancels it.

    Why: Closing the connection is not a cancellation in these revisions, so the server keeps computing an unused
    result.

    Fix: Send `notifications/cancelled` when a call times out or is aborted.

    Legal: A client that resumes the stream or cancels, however late; one that ends the session or exits; requests about
    tasks; and disconnects by another party.
    """
    session, context, stream = exchange.session, exchange.context, exchange.stream
    calls = stream.calls if stream else ()
    call = next((call for call in calls if call.response is None and not call.method.startswith("tasks/")), None)
    if call is None or stream is None or exchange.is_faulted or exchange.has_gap or not is_client_identified(exchange):
        return None
    if exchange.response_bytes and exchange.media != SSE:
        return None  # the client may have read the complete response
    if stream.connection is not None:  # the client had already resumed on another connection
        return OK
    closed_at, resume_count = context.now, stream.resume_count

    def is_cancelled_or_resumed() -> bool:
        return call.cancelled_at is not None or stream.resume_count > resume_count

    def check_cancellation() -> Verdict:
        if is_cancelled_or_resumed():
            return OK
        if not session.has_single_client or session.state(SessionHistory).unmatched_resume_at >= call.request.t:
            return None
        if session.last_gap_at >= call.request.t or call.exchange.has_gap:  # the cancellation may have gone unaudited
            return None
        requested_at = session.state(Handshake).requested_at
        has_continued = requested_at is not None and requested_at > closed_at + context.deadlines.race
        if has_continued and context.now >= closed_at + (stream.retry or 0) / 1000:
            return Violation(
                f"The client closed the connection of {show(call.method)} and continued without cancelling it.",
                withdraw_if=is_cancelled_or_resumed,
            )
        is_pending = not session.is_ended and session.calls.get((CLIENT, call.key)) is call
        return Later(context.deadlines.reconnect, check_cancellation, at_stop=True) if is_pending else None

    return Later(context.deadlines.reconnect, check_cancellation, at_stop=True)
