"""Observers for the suite's client scenario sse-retry."""

from mcp_audit.audit.conformance.observer import is_from_client_under_test, observe_hook
from mcp_audit.audit.conformance.results import FAILURE, INFO, SUCCESS, WARNING, CheckResult, Results
from mcp_audit.protocol import hooks
from mcp_audit.protocol.model import NEVER, Exchange, LifecycleEvent
from mcp_audit.protocol.revisions import V2025_11
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.resumption.common import find_streams_awaiting_resume, get_retry_seconds, is_awaiting_resume
from mcp_audit.rules.traits import EndTrait

_TIMING_CHECK = "client-sse-retry-timing"
_RECONNECT_CHECK = "client-sse-graceful-reconnect"

_EARLY_TOLERANCE_SECONDS = 0.05
_LATE_TOLERANCE_SECONDS = 0.2


class _ClientActivity:
    last_plain_get_at = NEVER
    has_exited = False


@observe_hook(hooks.lifecycle_event(kind="client-exited"), [V2025_11])
def observe_client_exit(lifecycle_event: LifecycleEvent, results: Results) -> None:
    lifecycle_event.exchange.session.state(_ClientActivity).has_exited = True


@observe_hook(hooks.close(role="call", status=200, by=("server", "proxy")), [V2025_11])
@applies_only_if(EndTrait.PENDING_CALL)
def observe_graceful_close(exchange: Exchange, results: Results) -> None:
    stream, session, context = exchange.stream, exchange.session, exchange.context
    if (
        stream is None
        or not stream.calls
        or (end := stream.last_end) is None
        or not end.is_clean
        or not is_awaiting_resume(stream)
    ):
        return
    if not is_from_client_under_test(exchange) or session.is_ended or not session.has_single_client:
        return
    activity = session.state(_ClientActivity)

    def compute_result() -> CheckResult | None:
        if stream.resume_count or not stream.calls or max(activity.last_plain_get_at, session.last_gap_at) >= end.t:
            return None
        is_overdue = context.now - end.t > get_retry_seconds(stream) + context.deadlines.reconnect
        if session.lost_at is None and (is_overdue or activity.has_exited or session.closing_at is not None):
            return CheckResult(_RECONNECT_CHECK, FAILURE, "The client sent no GET after the server closed a stream.")
        return None

    results.defer_result(compute_result)


@observe_hook(hooks.request(role="listen"), [V2025_11])
def observe_plain_get(exchange: Exchange, results: Results) -> None:
    """Record a reconnect. The suite counts any GET as a reconnect, and warns if no GET has Last-Event-ID."""
    session = exchange.session
    if is_from_client_under_test(exchange) and session.has_single_client and find_streams_awaiting_resume(session):
        session.state(_ClientActivity).last_plain_get_at = exchange.request.t
        results.record_status(_RECONNECT_CHECK, SUCCESS)
        results.record_status("client-sse-last-event-id", WARNING, "A GET had no Last-Event-ID.", provisional=True)


@observe_hook(hooks.request(role="resume"), [V2025_11])
def observe_reconnect(exchange: Exchange, results: Results) -> None:
    """Check the reconnect delay. An early reconnect is handled by the rule `retry-ignored`, with the same tolerance."""
    stream = exchange.stream
    if exchange.request.intent is not None:
        return
    results.record_status("client-sse-last-event-id", SUCCESS)
    if stream is None or (end := stream.last_end) is None or end.ended_by == "client" or stream.last_status != 200:
        return
    if end.is_clean:
        results.record_status(_RECONNECT_CHECK, SUCCESS)
    if stream.retry is None or not exchange.session.is_timed or end.ended_by == "unknown":
        results.record_status(_TIMING_CHECK, INFO, "The `retry` value or the time of the close is unknown.")
        return
    delay_seconds, retry_seconds = exchange.request.t - end.t, stream.retry / 1000
    if retry_seconds - _EARLY_TOLERANCE_SECONDS <= delay_seconds <= retry_seconds + _LATE_TOLERANCE_SECONDS:
        results.record_status(_TIMING_CHECK, SUCCESS)
    elif (
        delay_seconds > retry_seconds and end.is_clean and stream.resume_count == 1
    ):  # later attempts may use exponential backoff
        message = f"The client reconnected after {delay_seconds * 1000:.0f} ms; `retry` was {stream.retry} ms."
        results.record_status(_TIMING_CHECK, FAILURE if delay_seconds > 2 * retry_seconds else WARNING, message)
