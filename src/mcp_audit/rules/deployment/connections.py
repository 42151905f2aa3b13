"""Long-lived connections: idle timeouts and repeated reconnects."""

from dataclasses import dataclass, field

from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, HTTP, LEGACY_SSE, V2025_11
from mcp_audit.rules import (
    ADVICE,
    ANY_REVISION,
    CLIENT,
    OK,
    SERVER,
    Event,
    Exchange,
    Verdict,
    Violation,
    on,
    rule,
    track,
)
from mcp_audit.rules.causes.descriptions import describe_intermediary, describe_request, find_intermediary
from mcp_audit.rules.http.predicates import GET_ROLES, is_client_identified
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.traits import MIN_IDLE_SECONDS, EndTrait, EventTrait
from mcp_audit.wire.headers import SSE

_SSE_SPEC = "https://html.spec.whatwg.org/multipage/server-sent-events.html#"
_COMMON_IDLE_TIMEOUT_SECONDS = 29.0  # just under the shortest idle timeout that is common on load balancers
_TIMER_JITTER_SECONDS = 0.1
_MIN_STORM_GET_COUNT = 10
_MAX_STORM_INTERVAL_SECONDS = 2.0


@dataclass(slots=True)
class _IdleCutHistory:
    """The time and idle duration of the session's latest cut of a POST stream (False) and a GET stream (True)."""

    latest: dict[bool, tuple[float, float]] = field(default_factory=dict)

    def record_and_match(self, cut_at: float, idle_seconds: float, *, is_get: bool) -> bool:
        """Record a cut, and return whether it repeats an earlier idle duration, which indicates an idle timeout.

        A crash cuts all streams at once, and a tool that fails after a fixed time cuts only POSTs. Neither matches.
        """
        is_repeated = any(
            (is_get or was_get)
            and cut_at - previous_cut_at > MIN_IDLE_SECONDS
            and abs(idle_seconds - previous_idle_seconds) < _TIMER_JITTER_SECONDS
            for was_get, (previous_cut_at, previous_idle_seconds) in self.latest.items()
        )
        self.latest[is_get] = cut_at, idle_seconds
        return is_repeated


@rule(
    "idle-stream-cut",
    ADVICE,
    SERVER,
    on.end(status=on.SUCCESS_STATUSES, media=SSE, by="server"),
    revisions=ANY_REVISION,
    transports=[HTTP, LEGACY_SSE],
    spec=_SSE_SPEC + "authoring-notes",
    timed=True,
)
@fails_only_if(EndTrait.IDLE)
def check_idle_stream_cut(exchange: Exchange) -> Verdict:
    """A stream on which a response is awaited is not cut for being idle.

    Why: A load balancer drops an idle connection after 30 to 60 s, so every slow call fails.

    Fix: Send a comment line every 15 s or so, or raise the idle timeout.

    Legal: A clean end, a server that sent `retry` and expects polling (unless `Server` or `Via` names an intermediary),
    and cuts by the client or this proxy. A cut after less than about 30 s may be a crash, and counts only if it repeats
    after the same idle time and no stream of the session stays idle that long.
    """
    end, stream, session = exchange.server_end, exchange.stream, exchange.session
    if end is None or stream is None or (idle_seconds := end.t - exchange.sent_at) < MIN_IDLE_SECONDS:
        return OK
    if end.is_clean or exchange.is_faulted or exchange.has_gap or session.is_terminated:
        return None
    if stream.has_sent_retry and not find_intermediary(exchange):
        return None
    if (
        not session.state(_IdleCutHistory).record_and_match(end.t, idle_seconds, is_get=exchange.role in GET_ROLES)
        and idle_seconds < _COMMON_IDLE_TIMEOUT_SECONDS
    ):
        return None

    def is_disproved() -> bool:
        return session.max_idle_seconds > idle_seconds - _TIMER_JITTER_SECONDS

    if idle_seconds < _COMMON_IDLE_TIMEOUT_SECONDS and is_disproved():
        return None
    for call in session.calls.values() if session.transport == LEGACY_SSE else stream.calls:
        if call.sender == CLIENT and call.response is None and call.cancelled_at is None:
            text = (
                f"A stream was cut after {idle_seconds:.0f} s of silence{describe_intermediary(exchange)}, "
                f"with {describe_request(call.request)} pending."
            )
            return Violation(text, withdraw_if=is_disproved if idle_seconds < _COMMON_IDLE_TIMEOUT_SECONDS else None)
    return None


@dataclass(slots=True)
class _ReconnectSequence:
    """A sequence of consecutive GETs that delivered no message."""

    retry_seconds: float | None = None  # the shortest `retry` that the session received
    request_count: int = 0
    began_at: float = 0.0  # of the latest GET
    closed_at: float = 0.0
    first_interval: float = 0.0

    def add_retry(self, milliseconds: int) -> None:
        seconds = milliseconds / 1000
        self.retry_seconds = seconds if self.retry_seconds is None else min(seconds, self.retry_seconds)


@track(on.event(), revisions=HANDSHAKE_REVISIONS, transports=[HTTP])
@applies_only_if(EventTrait.RETRY, EventTrait.NOT_CALL_STREAM)
def _track_reconnect_event(event: Event) -> None:
    if event.frame.retry is not None:
        event.exchange.session.state(_ReconnectSequence).add_retry(event.frame.retry)
    if event.messages and event.exchange.role in GET_ROLES:
        event.exchange.session.state(_ReconnectSequence).request_count = -1  # the close of this GET increments it to 0


@rule(
    "reconnect-storm",
    ADVICE,
    CLIENT,
    on.close(role=GET_ROLES),
    revisions=HANDSHAKE_REVISIONS,
    transports=[HTTP],
    spec=_SSE_SPEC + "sse-processing-model",
    despite_faults=True,
)
def check_reconnect_storm(exchange: Exchange) -> Verdict:
    """A client backs off when its GETs keep ending without a message.

    Why: Each such client costs the server a request a second or more, especially when the server is already overloaded.

    Fix: Double the delay after each attempt that delivered no message, and stop after a 405.

    Legal: Polling at the server's `retry`, delays that grow or reach two seconds, and different sessions.
    """
    sequence, began_at, stream = exchange.session.state(_ReconnectSequence), exchange.request.t, exchange.stream
    if stream is not None and stream.retry is not None:
        sequence.add_retry(stream.retry)
    if exchange.has_gap or not is_client_identified(exchange):
        return None
    interval = began_at - sequence.began_at
    # In 2025-11-25, retry-ignored reports a client that reconnects before `retry` has elapsed.
    if sequence.retry_seconds is not None and (
        exchange.revision == V2025_11 or interval >= sequence.retry_seconds - _TIMER_JITTER_SECONDS
    ):
        sequence.request_count, sequence.began_at = 0, began_at
        return None
    if sequence.request_count == 1:
        sequence.first_interval = interval
    has_backed_off = sequence.request_count > 1 and interval > 1.25 * sequence.first_interval + 0.05
    if sequence.request_count > 0 and (
        has_backed_off
        or interval >= _MAX_STORM_INTERVAL_SECONDS
        or began_at < sequence.closed_at - exchange.context.deadlines.race
    ):
        sequence.request_count = 0
    sequence.request_count += 1
    sequence.began_at, sequence.closed_at = began_at, exchange.context.now
    if sequence.request_count < _MIN_STORM_GET_COUNT:
        return OK if sequence.request_count == 1 else None
    return Violation(
        f"{sequence.request_count} consecutive GETs delivered no message; the last interval was {interval:.2f} s."
    )
