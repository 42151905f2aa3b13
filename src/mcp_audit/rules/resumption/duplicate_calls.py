"""Running a tool again because its response was lost."""

from collections.abc import Iterable
from itertools import islice

from mcp_audit.protocol.context import Context
from mcp_audit.protocol.retries import CallAttempts, is_awaited, was_accepted
from mcp_audit.protocol.revisions import LEGACY_SSE, STDIO
from mcp_audit.rules import (
    ADVICE,
    CLIENT,
    OK,
    Call,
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
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.resumption.idempotency import get_repeat_safety
from mcp_audit.rules.traits import EndTrait
from mcp_audit.wire.jsonrpc import REQUEST

_MAX_CALLS = 128
_MAX_BYTES = 8 << 20
_EVICTION_INTERVAL_SECONDS = 1.0
_MAX_CALLS_PER_EVENT = 8  # the newest of a session's open calls, when one event may have lost any of them


class _InterruptedCalls:
    """The latest tool calls, of all sessions, whose response may have been lost."""

    def __init__(self) -> None:
        self.attempts: dict[Call, CallAttempts] = {}  # by the first attempt, oldest first
        self.next_eviction_at = 0.0

    def add(self, call: Call) -> None:
        self.attempts.setdefault(call, CallAttempts(call))
        size_bytes = 0
        for index, first in enumerate(reversed(list(self.attempts))):
            size_bytes += sum(attempt.exchange.size_bytes for attempt in (first, *self.attempts[first].retries))
            if index >= _MAX_CALLS or (index and size_bytes > _MAX_BYTES):
                del self.attempts[first]

    def add_retry(self, call: Call) -> list[CallAttempts]:
        """Add `call` to the attempts that it is a retry of, and return those."""
        retried = [attempts for attempts in self.attempts.values() if attempts.is_retry(call)]
        for attempts in retried:
            attempts.add_retry(call)
        return retried

    def evict_finished(self, now: float) -> None:
        self.next_eviction_at = now + _EVICTION_INTERVAL_SECONDS
        self.attempts = {
            call: attempts
            for call, attempts in self.attempts.items()
            if not (attempts.is_delivered or attempts.is_expired)
        }


def clear_interrupted_calls(context: Context) -> None:
    """Clear the state when the client command or the file ends, so that no later call counts as a retry."""
    context.state(_InterruptedCalls).attempts.clear()


def _add_pending_calls(calls: Iterable[Call]) -> None:
    for call in calls:
        if (
            (call.answered_at is None or call.http_error_status)
            and call.method == "tools/call"
            and call.sender == CLIENT
        ):
            call.exchange.context.state(_InterruptedCalls).add(call)


def _add_open_calls(exchange: Exchange) -> None:
    _add_pending_calls(islice(reversed(exchange.session.calls.values()), _MAX_CALLS_PER_EVENT))


@track(on.close(role="call"))
@applies_only_if(EndTrait.FAULTED, EndTrait.PENDING_CALL)
def _track_call_close(exchange: Exchange) -> None:
    if exchange.is_faulted or (exchange.stream is not None and exchange.stream.calls):
        _add_pending_calls(exchange.calls)


@track(on.message(sender=CLIENT, method="notifications/cancelled"))
def _track_cancellation(message: Message) -> None:
    if message.call is not None:
        _add_pending_calls([message.call])


@track(on.close(role="listen"), transports=[LEGACY_SSE])
def _track_shared_stream_close(exchange: Exchange) -> None:
    _add_open_calls(exchange)


@track(on.lifecycle_event(kind=("fired", "exited")), transports=[LEGACY_SSE, STDIO])
def _track_shared_stream_interruption(lifecycle_event: LifecycleEvent) -> None:
    _add_pending_calls(lifecycle_event.exchange.calls)
    _add_open_calls(lifecycle_event.exchange)


@rule(
    "tool-call-repeated",
    ADVICE,
    CLIENT,
    on.message(sender=CLIENT, kind=REQUEST, method="tools/call"),
    spec="2025-11-25/schema#toolannotations",
    unless=["resume-via-post"],
    despite_faults=True,
)
def check_tool_call_repeated(message: Message) -> Verdict:
    """A client whose response was lost calls the tool again only if that is safe.

    Why: The server received the first call, so the tool runs twice: two orders are placed, or two messages sent. A new
    session does not undo the first call, and neither does a broken connection in 2026-07-28.

    Fix: Resume the stream or report the failure. Repeat a call only for a tool with `readOnlyHint` or `idempotentHint`.

    Legal: A call that the server rejected or may not have received, a call whose response arrives late, a repeat after
    a delivered result, another client's equal call, the next round of a multi-round-trip request, and a tool that no
    observed listing describes.
    """
    context, retry = message.exchange.context, message.call
    interrupted = context.state(_InterruptedCalls)
    if not interrupted.attempts or retry is None:
        return None
    retried = interrupted.add_retry(retry)
    if message.t >= interrupted.next_eviction_at:
        interrupted.evict_finished(message.t)
    if not retried:
        return None
    attempts = retried[0]
    earlier_calls = [attempts.first, *attempts.retries[:-1]]

    def evaluate() -> Verdict:
        executed = next(filter(was_accepted, earlier_calls), None)
        safety = get_repeat_safety(attempts)
        if executed is None or safety == "unlisted":
            return None
        if safety == "safe":
            return OK
        if was_accepted(retry) and attempts.execution_count > 1:
            name = message.params["name"]
            text = f"The response of {show(name)} was lost, and the client called it again; it is not idempotent."
            return Violation(text, executed, group=name)
        may_be_accepted = is_awaited(retry) and context.now - retry.active_at <= context.deadlines.response
        return Later(context.deadlines.reconnect, evaluate, at_stop=True) if may_be_accepted else None

    return Later(context.deadlines.reconnect, evaluate, at_stop=True)
