"""Rules on whether the server completes a resumed call."""

import re
from dataclasses import dataclass

from mcp_audit.observations.types import ORDINARY_INTENTS
from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.rules import ADVICE, OK, SERVER, SHOULD, Call, Event, Exchange, Later, Verdict, Violation, on, rule, show
from mcp_audit.rules.jsonrpc.timeouts import is_server_busy
from mcp_audit.rules.resumption.common import RESUMABLE_REVISIONS, RESUMING_SPEC, SENDING_SPEC
from mcp_audit.wire.headers import SSE
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS

_ACCESS_CONTROL_STATUSES = (401, 403, 407, 429)
_TRANSIENT_STATUSES = (409, 502, 503, 504)
# Error messages of SDKs for a cancelled handler. A tool-specific reason does not match.
_CANCELLED_PATTERN = re.compile(
    r"(the )?((request|operation|task|call|context) )?(was |has been )?cancell?ed(\W*$|.*(connect|stream))",
    re.IGNORECASE,
)
_CANCELLED_CODE = -32800


@rule(
    "resume-refused",
    ADVICE,
    SERVER,
    on.end(role="resume", intent=ORDINARY_INTENTS, status=on.ERROR_STATUSES),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=RESUMING_SPEC,
    unless=[
        "session-id-missing",
        "get-accept-incomplete",
        "version-header-missing",
        "version-header-mismatch",
        "last-event-id-wrong",
        "authorization-header-dropped",
    ],
)
def check_resume_refused(exchange: Exchange) -> Verdict:
    """A server that issues event IDs accepts a resume from them.

    Why: The IDs tell the client that the stream can be resumed. When it cannot, the call's response is lost.

    Fix: Look the ID up in the event store and replay from it, or send no event IDs at all.

    Legal: An ended session, a rejection for authorization, a 409, 502, 503 or 504 if a later resume delivers the
    response, 405 from a server that never closes streams early, and a resume that comes minutes later.
    """
    origin, stream, session, status = exchange.resumed_from, exchange.stream, exchange.session, exchange.status
    deadlines, t = exchange.context.deadlines, exchange.request.t
    if origin is None or stream is None or session.is_terminated or status in _ACCESS_CONTROL_STATUSES:
        return None
    last_end, calls = stream.last_end, stream.calls
    if (not calls and stream.kind != "get") or t - (last_end.t if last_end else t) > deadlines.response:
        return None
    if status == 405 and not (
        last_end and last_end.ended_by == "server" and last_end.is_clean and stream.last_status == 200
    ):
        return None
    reason = f" ({show(exchange.error['message'])})" if "message" in exchange.error else ""
    violation = Violation(
        f"A resume from event {show(origin.id)}, which the server had issued, got HTTP {status}{reason}.",
        origin,
        withdraw_if=(lambda: all(call.answered_at for call in calls))
        if calls and status in _TRANSIENT_STATUSES
        else None,
    )
    if status == 404:  # correct if the session has ended; only a later POST can disprove that
        return Later(deadlines.reconnect, lambda: violation if (session.served_at or 0) > t else None, at_stop=True)
    if status == 409:
        if not calls or any(call.exchange.server_end is None or call.exchange.server_end.t > t for call in calls):
            return None
        resume_count = stream.resume_count

        def check_persistent_conflict() -> Verdict:
            is_persistent = resume_count > 1 or t - (last_end.t if last_end else t) > deadlines.grace
            return violation if stream.calls and stream.last_status == 409 and is_persistent else None

        return Later(deadlines.reconnect, check_persistent_conflict, at_stop=True)
    return violation


@check_resume_refused.register_check(on.head(role="resume", status=200))
def _check_resume_accepted(exchange: Exchange) -> Verdict:
    return OK if exchange.resumed_from else None


@rule(
    "resumed-response-missing",
    SHOULD,
    SERVER,
    on.waiting(sender="client"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SENDING_SPEC,
    timed=True,
)
def check_resumed_response_missing(call: Call) -> Verdict:
    """A call's response arrives on the stream that resumes it.

    Why: The resume appears successful, and the client waits indefinitely.

    Fix: After the replay, attach the GET to the running request, so that later messages and the response go to it.

    Legal: A response that arrives after `deadlines.response`, slow work that sends events, logs or keep-alives, a wait
    for the client or a task, a subscription, a cancelled call, and an ended session.
    """
    resume = call.stream.connection if call.stream else None
    if resume is None or resume.role != "resume" or resume.status != 200 or resume.media != SSE:
        return None
    return _check_response_deadline(call, resume)


@check_resumed_response_missing.register_check(on.end(role="resume", status=200, media=SSE, by="server"))
def _check_empty_poll(resume: Exchange) -> Verdict:
    calls = resume.stream.calls if resume.stream else ()
    return next(filter(None, (_check_response_deadline(call, resume) for call in calls)), None)


@dataclass(slots=True)
class _PollingState:
    """The state of one call across the resumes of its stream."""

    active_at: float  # the first accepted resume, or the latest event or keep-alive since
    is_reported: bool = False


def _update_polling(call: Call, resume: Exchange) -> _PollingState:
    context, key = resume.context, ("polling", resume.stream and resume.stream.id, call.key)
    polling: _PollingState = context.rule_cache.get(key) or _PollingState(resume.request.t)
    context.rule_cache.put(key, polling)
    # A comment that only opens the response is not a keep-alive.
    is_active = resume.event_count or (resume.head and resume.sent_at - resume.head.t > context.deadlines.grace)
    if is_active and call.response is None:  # once the server has sent the response, it is not working on the call
        polling.active_at = max(polling.active_at, resume.sent_at)
    return polling


def _check_response_deadline(call: Call, resume: Exchange) -> Violation | None:
    context, session = resume.context, resume.session
    if call.method == "tasks/result" or call.method in SUBSCRIPTION_METHODS:
        return None
    polling, deadline = _update_polling(call, resume), context.deadlines.response
    if resume.is_faulted or resume.has_gap:
        polling.active_at = context.now
    if polling.is_reported or context.now - max(call.active_at, polling.active_at) <= deadline:
        return None
    if call.cancelled_at is not None or session.is_terminated or session.is_altered or resume.violated_rule_ids:
        return None
    if is_server_busy(resume):
        return None
    polling.is_reported = True
    message = f"A resume of {show(call.method)} was accepted, but no response came for {deadline:g} s."
    return Violation(message, resume, withdraw_if=lambda: call.answered_at is not None)


@check_resumed_response_missing.register_check(on.event(role="resume"))
def _check_response_received(event: Event) -> Verdict:
    return (
        OK if event.owner_stream is None and any(message.kind in RESPONSE_KINDS for message in event.messages) else None
    )


@rule(
    "disconnect-treated-as-cancel",
    SHOULD,
    SERVER,
    on.event(role="resume"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SENDING_SPEC,
)
def check_disconnect_treated_as_cancel(event: Event) -> Verdict:
    """A dropped connection does not cancel its request.

    Why: The client resumes to get the response, and finds that the work was discarded.

    Fix: Run a request independently of its connection, and stop it only for `notifications/cancelled`.

    Legal: 2026-07-28, where closing is how a client cancels, an ended session, a stream that the server closed
    itself, and a tool that fails for its own reasons.
    """
    stream, session = event.exchange.stream, event.exchange.session
    if stream is None or event.owner_stream or not session.whole or session.is_terminated:
        return None
    for message in event.messages:
        calls = [call for call in stream.calls if message.kind in RESPONSE_KINDS and call.request.id == message.id]
        if not calls or calls[0].cancelled_at is not None:
            continue
        server_end, text = calls[0].exchange.server_end, message.error.get("message")
        if (
            server_end is None
            or (server_end.ended_by == "server" and server_end.is_clean)
            or calls[0].response is not None
        ):
            return None  # the server had observed no connection drop
        if message.error.get("code") == _CANCELLED_CODE or (
            isinstance(text, str) and _CANCELLED_PATTERN.match(text[:200])
        ):
            return Violation(f"{show(calls[0].method)} was cancelled after its connection dropped: {show(text)}.")
        return OK
    return None
