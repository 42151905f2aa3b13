"""Rules on whether and when the client reconnects."""

from functools import partial

from mcp_audit.protocol.model import Stream
from mcp_audit.protocol.revisions import HTTP, V2025_11
from mcp_audit.rules import (
    ADVICE,
    CLIENT,
    MUST,
    OK,
    SHOULD,
    Call,
    Exchange,
    Later,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.http.predicates import is_client_identified
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.resumption.common import (
    INVALID_RESPONSE_RULE_IDS,
    RESUMABLE_REVISIONS,
    RESUMING_SPEC,
    SENDING_SPEC,
    find_streams_awaiting_resume,
    get_retry_seconds,
    is_awaiting_resume,
)
from mcp_audit.rules.traits import EndTrait, HeadTrait
from mcp_audit.wire.headers import LAST_EVENT_ID_HEADER, SSE

_EARLY_TOLERANCE_SECONDS = 0.05  # as the official conformance suite allows
_LATE_TOLERANCE_SECONDS = 0.5
_MAX_IDLE_SECONDS = 900.0  # how long reconnect-missing waits for evidence that a silent client is still running
# A client may stop reading the streams of these requests, and poll the task instead.
_TASK_POLL_METHODS = ("tasks/get", "tasks/result")


def _get_delay_and_retry(exchange: Exchange, stream: Stream | None) -> tuple[float, float] | None:
    """Return the delay from the end of `stream` to the GET `exchange`, and the stream's `retry`, in seconds."""
    if stream is None or stream.retry is None or stream.last_end is None or stream.last_status != 200:
        return None
    if stream.last_end.ended_by not in ("server", "proxy"):
        return None
    last_read_at = (exchange.resumed_from and exchange.resumed_from.delivered_at) or 0.0
    if not stream.last_end.is_clean and stream.retry_at > max(
        last_read_at, stream.last_end.t - exchange.context.deadlines.race
    ):
        return None  # an abrupt end may have discarded it
    return exchange.request.t - stream.last_end.t, get_retry_seconds(stream)


@rule(
    "retry-ignored",
    MUST,
    CLIENT,
    on.request(role="resume"),
    revisions=[V2025_11],
    transports=[HTTP],
    spec=SENDING_SPEC,
    timed=True,
    despite_faults=True,
)
def check_retry_ignored(exchange: Exchange) -> Verdict:
    """A client waits for the `retry` interval before it reconnects.

    Why: A server that closes streams to shed load receives every client's reconnect at once.

    Fix: Keep the last `retry` value of each stream, and sleep that many milliseconds before the GET.

    Legal: Up to 50 ms early, a GET for another stream, a `retry` that was never delivered, and a client that closed
    the connection itself.
    """
    return _check_retry_delay(exchange, exchange.stream)


@check_retry_ignored.register_check(on.request(role="listen"))
def _check_standalone_reconnect(exchange: Exchange) -> Verdict:
    """A standalone stream without event IDs is reconnected by a GET without Last-Event-ID."""
    session = exchange.session
    previous, get_state = session.standalone_stream, session.state(_StandaloneGetState)
    if previous is None or not is_client_identified(exchange):
        return None
    get_state.has_concurrent_streams |= previous.connection is not None
    if get_state.has_concurrent_streams or find_streams_awaiting_resume(session):  # the GET may replace another stream
        return None
    return _check_retry_delay(exchange, previous)


def _check_retry_delay(exchange: Exchange, stream: Stream | None) -> Verdict:
    if (delay_and_retry := _get_delay_and_retry(exchange, stream)) is None:
        return None
    delay, retry = delay_and_retry
    if delay >= retry - _EARLY_TOLERANCE_SECONDS:
        return OK
    message = f"The client reconnected after {max(0, delay) * 1000:.0f} ms, although `retry` was {retry * 1000:.0f} ms."
    return Violation(message, exchange.resumed_from)


@rule(
    "reconnect-late",
    ADVICE,
    CLIENT,
    on.request(role="resume"),
    revisions=[V2025_11],
    transports=[HTTP],
    spec=SENDING_SPEC,
    timed=True,
    despite_faults=True,
)
def check_reconnect_late(exchange: Exchange) -> Verdict:
    """A client's first reconnect follows soon after `retry` has elapsed.

    Why: The user waits longer than the server asked for, and its stored events may expire meanwhile.

    Fix: Let `retry` replace the client's own delay, not add to it.

    Legal: Up to 500 ms late, backing off after a failed attempt, and a cancelled request.
    """
    delay_and_retry, stream = _get_delay_and_retry(exchange, exchange.stream), exchange.stream
    if (
        delay_and_retry is None
        or stream is None
        or stream.resume_count > 1
        or any(call.cancelled_at for call in stream.calls)
    ):
        return None
    delay, retry = delay_and_retry
    if delay <= retry + _LATE_TOLERANCE_SECONDS:
        return OK
    message = f"The client reconnected after {delay * 1000:.0f} ms, although `retry` was {retry * 1000:.0f} ms."
    return Violation(message, exchange.resumed_from)


@rule(
    "reconnect-missing",
    SHOULD,
    CLIENT,
    on.close(role=("call", "initialize", "resume"), status=200, by=("server", "proxy")),
    revisions=RESUMABLE_REVISIONS,
    severities=dict.fromkeys(RESUMABLE_REVISIONS[:-1], ADVICE),
    transports=[HTTP],
    spec=SENDING_SPEC,
    despite_faults=True,
    unless=INVALID_RESPONSE_RULE_IDS,
)
@applies_only_if(EndTrait.PENDING_CALL)
def check_reconnect_missing(exchange: Exchange) -> Verdict:
    """A client resumes a stream that was closed while its call was pending.

    Why: The response is stored on the server, and the call hangs or fails without it.

    Fix: When a stream with an event ID ends early, wait for `retry`, then GET the endpoint with `Last-Event-ID`.

    Legal: A late resume, a stream without event IDs, a cancelled call, a request for a task's status or result, a
    client that has exited, and a server without GET. After an abrupt cut, resuming is optional, so this is only advice.
    """
    stream = exchange.stream
    if stream is None or not stream.calls or not is_awaiting_resume(stream) or not exchange.session.has_single_client:
        return None
    if stream.method in _TASK_POLL_METHODS or (exchange.head is not None and exchange.media != SSE):
        return None
    session, context = exchange.session, exchange.context
    last_end, resume_count, calls = stream.last_end, stream.resume_count, stream.calls
    assert last_end
    if exchange.is_faulted and session.is_altered:  # the client may have treated the altered response as a failure
        return None
    overdue_at = last_end.t + get_retry_seconds(stream) + context.deadlines.silence

    def defer_check(seconds: float) -> Later:
        return Later(seconds, partial(evaluate, context.now + seconds), at_stop=True)

    def evaluate(due_at: float) -> Verdict:
        if stream.resume_count > resume_count:
            return OK
        exempting_times = [session.closing_at, session.lost_at, *(call.cancelled_at for call in calls)]
        if not stream.calls or exchange.has_gap or any(t is not None and t < overdue_at for t in exempting_times):
            return None
        if session.last_gap_at >= calls[0].request.t:  # the client may have cancelled
            return None
        if (
            context.rule_cache.get(("invalid resume attempt", stream.id))
            or session.state(_StandaloneGetState).is_unsupported
        ):
            return None
        is_listening = session.standalone_stream is not None and session.standalone_stream.connection is not None
        if (context.now if is_listening else session.active_at) < overdue_at:
            # Before `due_at`, the capture has stopped, and a later capture may have missed the resume.
            may_continue = not session.is_ended and due_at <= context.now < overdue_at + _MAX_IDLE_SECONDS
            return defer_check(max(1.0, context.deadlines.reconnect)) if may_continue else None
        end_description = "ended" if last_end.is_clean else "was cut"
        message = (
            f"The stream of {show(stream.method)} {end_description} after event {show(stream.cursor)}, "
            "and was not resumed."
        )
        return Violation(
            message,
            severity=None if last_end.is_clean else ADVICE,
            withdraw_if=lambda: stream.resume_count > resume_count,
        )

    return defer_check(get_retry_seconds(stream) + context.deadlines.reconnect)


@check_reconnect_missing.register_check(on.request(role="resume"))
def _check_resume_sent(exchange: Exchange) -> Verdict:
    return OK if exchange.resumed_from else None


class _StandaloneGetState:
    """A session's GETs without Last-Event-ID."""

    __slots__ = ("has_concurrent_streams", "is_unsupported", "request_count")

    def __init__(self) -> None:
        self.request_count = 0
        self.has_concurrent_streams = False
        self.is_unsupported = False


@track(on.close(role=("listen", "resume"), status=405))
def _track_unsupported_get(exchange: Exchange) -> None:
    exchange.session.state(_StandaloneGetState).is_unsupported = True


@rule(
    "last-event-id-missing",
    SHOULD,
    CLIENT,
    on.request(role="listen"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=RESUMING_SPEC,
    despite_faults=True,
)
def check_last_event_id_missing(exchange: Exchange) -> Verdict:
    """A GET that is meant to resume a stream carries `Last-Event-ID`.

    Why: Without it the server opens a standalone stream or rejects a second one, and the call never gets its response.

    Fix: Keep each stream's last event ID across reconnects, also across one that delivered no event.

    Legal: The standalone GET after the handshake and its own reconnects, a stream that has its response, is resumed
    later or has no IDs, and a call that the client cancels instead.
    """
    session, t, deadlines = exchange.session, exchange.request.t, exchange.context.deadlines
    get_state = session.state(_StandaloneGetState)
    get_state.request_count += 1
    if not session.has_single_client or session.is_ended:
        return None
    is_listening = session.standalone_stream is not None and session.standalone_stream.connection is not None
    # A client that uses a standalone stream opens it with the handshake.
    is_first_get_after_handshake = (
        get_state.request_count == 1 and session.whole and t - (session.negotiated_at or t) > 2 * deadlines.race
    )
    for stream in find_streams_awaiting_resume(session):
        assert stream.last_end
        delay, retry = t - stream.last_end.t, get_retry_seconds(stream)
        if delay <= retry + deadlines.reconnect and (
            is_listening or (is_first_get_after_handshake and delay >= retry - _EARLY_TOLERANCE_SECONDS)
        ):
            return _report_unless_resumed(exchange, stream, "opened a GET without Last-Event-ID", stream.calls)
    return None


@check_last_event_id_missing.register_check(on.request(role="resume"))
def _check_last_event_id_sent(exchange: Exchange) -> Verdict:
    return OK


@rule(
    "resume-via-post",
    SHOULD,
    CLIENT,
    on.request(role=("call", "notify", "other")),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=RESUMING_SPEC,
    despite_faults=True,
)
@applies_only_if(HeadTrait.LAST_EVENT_ID)
def check_resume_via_post(exchange: Exchange) -> Verdict:
    """A stream is resumed with GET, not with POST.

    Why: Servers ignore `Last-Event-ID` on a POST, so the call runs a second time.

    Fix: Send a GET with `Last-Event-ID` to the same endpoint.

    Legal: Retrying the call under a new request ID, without `Last-Event-ID`.
    """
    if LAST_EVENT_ID_HEADER not in exchange.request.headers or exchange.request.http_method != "POST":
        return None
    cursor = exchange.request.headers[LAST_EVENT_ID_HEADER]
    for stream in find_streams_awaiting_resume(exchange.session):
        if any(record.id == cursor for record in stream.event_records):
            return _report_unless_resumed(exchange, stream, "sent Last-Event-ID on a POST")
    return None


def _report_unless_resumed(
    exchange: Exchange, stream: Stream, client_action: str, cancellable_calls: tuple[Call, ...] = ()
) -> Later:
    """Report a violation unless the client resumes `stream` or promptly cancels all `cancellable_calls`."""
    exchange.context.rule_cache.put(("invalid resume attempt", stream.id), True)
    resume_count, cursor_record = (
        stream.resume_count,
        next((record for record in reversed(stream.event_records) if record.id == stream.cursor), None),
    )
    message = (
        f"The stream of {show(stream.method)} disconnected after event {show(stream.cursor)}, "
        f"and the client {client_action}."
    )
    delay_seconds = get_retry_seconds(stream) + exchange.context.deadlines.grace

    def is_resumed() -> bool:
        return stream.resume_count > resume_count

    def evaluate() -> Verdict:
        if is_resumed() or (cancellable_calls and all(call.cancelled_at is not None for call in cancellable_calls)):
            return None
        return Violation(message, cursor_record, withdraw_if=is_resumed)

    return Later(delay_seconds, evaluate, at_stop=True)
