"""Detects from the traffic that a command hangs."""

from mcp_audit.audit.engine import Audit
from mcp_audit.audit.outcomes import Outcome
from mcp_audit.observations.types import CLIENT
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.model import Call, Event, Exchange, LifecycleEvent, Message, Stream
from mcp_audit.protocol.oauth.hooks import oauth_exchange
from mcp_audit.wire.jsonrpc import NOTIFICATION, RESPONSE_KINDS

_PAUSE_MULTIPLIER = 2  # a pause may be this multiple of the longest observed pause
_PENDING_CALL_MULTIPLIER = 3  # an additional multiplier while a tool may be running


class ActivityTracker:
    """Tracks when a conversation last made progress. Pings, keep-alives and unrelated notifications do not count."""

    def __init__(self, audit: Audit, started_at: float) -> None:
        self._audit = audit
        self.started_at = self.last_activity_at = started_at
        self.max_pause = 0.0
        self.max_idle = 0.0  # the longest pause with no pending call
        self._is_idle = False
        self.max_retry_seconds = 0.0  # the longest `retry` that a stream has sent
        audit.add_listener(on.message(), self._on_message)
        audit.add_listener(on.request(role=("resume", "delete")), self._on_exchange)
        audit.add_listener(on.close(role=("call", "initialize", "resume")), self._on_exchange)
        audit.add_listener(on.event(role="resume", position="known"), self._on_replay)
        audit.add_listener(on.lifecycle_event(kind="fired"), self._on_activity)
        audit.add_listener(oauth_exchange(), self._on_activity)

    def record_activity(self) -> None:
        pause = max(0, self._audit.context.now - self.last_activity_at)
        self.max_pause, self.last_activity_at = max(self.max_pause, pause), self.last_activity_at + pause
        if self._is_idle:
            self.max_idle = max(self.max_idle, pause)
        self._is_idle = not any(map(_is_awaiting_server, self._audit.tracker.calls.open_calls))

    def _on_activity(self, subject: LifecycleEvent | Exchange) -> None:
        self.record_activity()

    def _on_message(self, message: Message) -> None:
        is_unrelated = message.kind == NOTIFICATION and message.exchange.role == "listen" and message.call is None
        if message.method != "ping" and not is_unrelated and (message.call or message.kind not in RESPONSE_KINDS):
            self.record_activity()

    def _on_exchange(self, exchange: Exchange) -> None:
        stream = exchange.stream
        if stream is not None and stream.retry:
            self.max_retry_seconds = max(self.max_retry_seconds, stream.retry / 1000)
        if exchange.role == "delete" or _is_call_stream(stream):
            self.record_activity()

    def _on_replay(self, event: Event) -> None:
        if event.messages and _is_call_stream(event.exchange.stream):
            self.record_activity()


def _is_call_stream(stream: Stream | None) -> bool:
    return stream is not None and stream.kind != "get" and stream.method != "ping"


def is_hung(audit: Audit, activity: ActivityTracker, baseline_pause: float, now: float) -> bool:
    """Return whether a fault has fired, and the client loops or has been idle for longer than either side can need."""
    outcomes = list(map(audit.recovery_tracker.get_outcome, audit.recovery_tracker.faults.values()))
    if any(now - (outcome.looping_since or now) > audit.context.deadlines.reconnect for outcome in outcomes):
        return True
    has_fired = any(record.fired_count for record in audit.recovery_tracker.faults.values())
    return has_fired and now - activity.last_activity_at >= _get_idle_timeout(audit, activity, baseline_pause, outcomes)


def _get_idle_timeout(audit: Audit, activity: ActivityTracker, baseline_pause: float, outcomes: list[Outcome]) -> float:
    deadlines = audit.context.deadlines
    if any(outcome.failed and outcome.result != "silent" for outcome in outcomes):  # the outcome is final
        return deadlines.silence + activity.max_retry_seconds
    # Pauses of this run count too, so that the timeout grows with a client's exponential backoff.
    timeout = (
        deadlines.reconnect + activity.max_retry_seconds + _PAUSE_MULTIPLIER * max(baseline_pause, activity.max_pause)
    )
    pending_calls = [call for call in audit.tracker.calls.open_calls if _is_awaiting_server(call)]
    if any(not call.exchange.is_faulted for call in pending_calls):
        return max(timeout, deadlines.response)
    return timeout * _PENDING_CALL_MULTIPLIER if pending_calls else timeout


def _is_awaiting_server(call: Call) -> bool:
    """Return whether `call` has no response yet and the client is still waiting for it."""
    if call.sender != CLIENT or call.method in SUBSCRIPTION_METHODS or call.exchange.session.is_ended:
        return False
    return call.status == "pending" and call.response is None
