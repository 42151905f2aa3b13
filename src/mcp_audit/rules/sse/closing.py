"""When a server may end a stream, and when it should."""

from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.revisions import HTTP, V2025_03, V2025_11, V2026_07, get_revisions_between
from mcp_audit.rules import ADVICE, OK, SERVER, SHOULD, Event, Exchange, Later, Verdict, Violation, on, rule, show
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.resumption.common import (
    INVALID_RESPONSE_RULE_IDS,
    RECEIVING_SPEC,
    SENDING_SPEC,
    UNUSABLE_RESPONSE_RULE_IDS,
)
from mcp_audit.rules.traits import EndTrait, EventTrait
from mcp_audit.wire.headers import SSE
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS


def _is_closed_with_pending_call(exchange: Exchange) -> bool:
    """Return whether the server cleanly closed a stream with a pending call. An abort may be a network failure."""
    stream = exchange.stream
    if stream is None or not stream.calls or exchange.has_gap or exchange.session.is_terminated:
        return False
    if exchange.server_end is None or not exchange.server_end.is_clean or stream.connection not in (exchange, None):
        return False
    return any(call.response is None and call.cancelled_at is None for call in stream.calls)


def _report_unless_explained(exchange: Exchange, violation: Violation) -> Verdict:
    """Defer `violation`: an expired session explains the close, but is visible only in the next request's 404."""
    calls = exchange.stream.calls if exchange.stream else ()

    def evaluate() -> Verdict:
        is_misrouted = all(call.response and call.response.exchange.stream is not exchange.stream for call in calls)
        return None if is_misrouted or exchange.session.lost_at is not None else violation

    return Later(exchange.context.deadlines.grace, evaluate, at_stop=True)


@rule(
    "retry-field-missing",
    SHOULD,
    SERVER,
    on.end(role=("call", "initialize", "resume"), status=on.SUCCESS_STATUSES, media=SSE, by="server"),
    revisions=[V2025_11],
    transports=[HTTP],
    spec=SENDING_SPEC,
    unless=INVALID_RESPONSE_RULE_IDS,
)
@applies_only_if(EndTrait.PENDING_CALL)
def check_retry_field_missing(exchange: Exchange) -> Verdict:
    """A server that closes an unfinished stream first sends `retry`.

    Why: The client is expected to reconnect, and without `retry` it does not know when.

    Fix: Send `retry: <milliseconds>` on the stream, for instance in its priming event.

    Legal: A stream that ended with its response, an ended session, and a close by the client, the network or this
    proxy. A server may terminate the standalone stream at any time, so that is advice, and only if it resumes the
    stream.
    """
    stream = exchange.stream
    if stream is None or not stream.event_records or not _is_closed_with_pending_call(exchange):
        return None
    if stream.has_sent_retry:
        return OK
    return _report_unless_explained(
        exchange, Violation(f"The server closed the unfinished stream of {show(stream.method)} without `retry`.")
    )


@check_retry_field_missing.register_check(on.head(role="resume", status=200, media=SSE))
def _check_standalone_close(exchange: Exchange) -> Verdict:
    """Only an accepted resume indicates that the server closed the connection without terminating the stream."""
    stream = exchange.stream
    if stream is None or stream.kind != "get" or stream.last_end is None or stream.last_status != 200:
        return None
    if stream.last_end.ended_by != "server" or not stream.last_end.is_clean or not exchange.session.whole:
        return None
    if stream.has_sent_retry:
        return OK
    message = "The server closed the standalone GET stream without `retry`, and then resumed it."
    return Violation(message, exchange.resumed_from, severity=ADVICE)


@rule(
    "stream-closed-before-response",
    SHOULD,
    SERVER,
    on.end(role=("call", "initialize", "resume"), status=on.SUCCESS_STATUSES, media=SSE, by="server"),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec=RECEIVING_SPEC,
    unless=UNUSABLE_RESPONSE_RULE_IDS,
)
@fails_only_if(EndTrait.PENDING_CALL)
def check_stream_closed_before_response(exchange: Exchange) -> Verdict:
    """A POST's stream stays open until its response is sent, unless 2025-11-25 lets the client poll for it.

    Why: The client has a pending call and no way to fetch its response.

    Fix: Respond to every request before ending its stream, with an error if necessary.

    Legal: A close after an event ID in 2025-11-25, a cancelled request, a subscription, an ended session, and a close
    by the client, the network or this proxy.
    """
    stream = exchange.stream
    if stream is None or not stream.calls:
        return OK
    if not _is_closed_with_pending_call(exchange) or stream.method in SUBSCRIPTION_METHODS:
        return None
    message = f"The server ended the stream of {show(stream.method)} without a response."
    # A server that has not shown that it implements 2026-07-28 may be serving the request as 2025-11-25.
    may_poll = exchange.revision == V2025_11 or (exchange.revision == V2026_07 and not exchange.server.is_stateless)
    if not (stream.event_records and may_poll):
        return _report_unless_explained(exchange, Violation(message))
    if exchange.truncated_frame is None or not (exchange.truncated_frame.data or b"").endswith(b"}"):
        return None
    resume_count = stream.resume_count  # the last message lacks only its blank line, so this is not a close for polling
    return _report_unless_explained(
        exchange, Violation(message, withdraw_if=lambda: stream.resume_count > resume_count)
    )


@rule(
    "stream-open-after-response",
    SHOULD,
    SERVER,
    on.event(role=("call", "initialize"), position="next"),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec=RECEIVING_SPEC,
)
@applies_only_if(EventTrait.NOT_RESULT)
def check_stream_open_after_response(event: Event) -> Verdict:
    """A POST's stream ends once its last response has been sent.

    Why: The open connection occupies the client's connection pool, and most clients have stopped reading it.

    Fix: End the stream right after writing the response. Send later notifications on the standalone stream.

    Legal: A batch with responses outstanding, the standalone stream, and a close by the client. On a GET that resumes a
    POST's stream this is advice, since the server may keep it as a standalone stream.
    """
    exchange = event.exchange
    if not event.messages or event.messages[0].kind not in ("request", "notification"):
        return None
    if any(call.response is None for call in exchange.calls):
        return None
    return Violation(f"{show(event.messages[0].method)} was sent on a stream after its response.")


@check_stream_open_after_response.register_check(on.open_exchange(role=("call", "initialize")))
def _check_stream_still_open(exchange: Exchange) -> Verdict:
    if exchange.media != SSE or exchange.is_faulted or not exchange.session.is_timed:
        return None
    responses = [call.response for call in exchange.calls]
    if not responses or not all(response and response.exchange is exchange for response in responses):
        return None
    grace = exchange.context.deadlines.grace
    if exchange.context.now - max(response.t for response in responses if response) <= grace:
        return None
    return Violation(f"The stream of {show(exchange.calls[0].method)} was still open {grace:g} s after its response.")


@check_stream_open_after_response.register_check(on.event(role="resume"))
def _check_resumed_stream(event: Event) -> Verdict:
    exchange, stream = event.exchange, event.exchange.stream
    if stream is None or stream.kind != "post" or event.owner_stream or not exchange.session.is_timed:
        return None
    if not any(message.kind in RESPONSE_KINDS for message in event.messages):
        return None
    grace = exchange.context.deadlines.grace

    def evaluate() -> Verdict:
        if stream.calls or exchange.server_end or exchange.is_faulted or exchange.has_gap:
            return None
        message = f"The resumed stream of {show(stream.method)} was still open {grace:g} s after its response."
        return Violation(message, severity=ADVICE)

    return Later(grace, evaluate)


@check_stream_open_after_response.register_check(
    on.end(role="call", status=on.SUCCESS_STATUSES, media=SSE, by="server")
)
@fails_only_if()
def _check_stream_ended(exchange: Exchange) -> Verdict:
    return OK
