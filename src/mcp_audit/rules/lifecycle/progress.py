"""Progress notifications and their tokens."""

import math
from dataclasses import dataclass

from mcp_audit.protocol.revisions import HTTP, STDIO
from mcp_audit.rules import (
    CLIENT,
    MUST,
    OK,
    SERVER,
    Call,
    Later,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
)
from mcp_audit.rules.http.predicates import TIMESTAMP_TOLERANCE_SECONDS, is_client_identified, is_stateful
from mcp_audit.rules.jsonrpc.history import MALFORMED_MESSAGE_RULES, PEER, SessionHistory, has_sent_invalid_message
from mcp_audit.rules.jsonrpc.redelivery import may_be_backlog
from mcp_audit.rules.lifecycle.progress_tokens import get_call_identity, get_token_lifetime, make_token_key
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import make_id_key

_FLOW_SPEC = "2026-07-28/basic/patterns/progress#progress-flow"
_PROGRESS_HOOK = on.message(kind="notification", method="notifications/progress")
_MAX_SAMPLES_PER_CALL = 4


@dataclass(frozen=True, slots=True)
class _Sample:
    """The latest progress value on one connection."""

    value: float
    t: float
    stream_id: int | None
    event_index: int | None  # None unless its SSE event had an ID


def _has_token(call: Call, token: object) -> bool:
    # Compare with ==, because JavaScript returns 1.0 as 1.
    return call.progress_token is not None and call.request.meta["progressToken"] == token


@rule(
    "progress-token-unknown",
    MUST,
    None,
    _PROGRESS_HOOK,
    spec="2026-07-28/basic/patterns/progress#behavior-requirements",
    unless=[
        *MALFORMED_MESSAGE_RULES,
        "params-schema-invalid",
        "replay-from-other-stream",
        "replay-from-other-session",
        "response-for-other-client",
    ],
)
def check_progress_token_unknown(message: Message) -> Verdict:
    """Progress carries the token of a request that asked for it and is still running.

    Why: The peer has no listener for the token, and the official SDKs report each such message as an error.

    Fix: Send progress only if the request has `_meta.progressToken`, copy that value exactly, and stop at the response
    or when the request's task ends.

    Legal: Progress that races the response on another connection, follows a cancellation, was queued for a resumed
    stream, or belongs to a running task of 2025-11-25, and a session whose start was not observed.
    """
    if message.call is not None:
        return OK
    exchange, session, caller = message.exchange, message.session, PEER[message.sender]
    context, token = exchange.context, message.params.get("progressToken")
    if token is None or session.is_altered or has_sent_invalid_message(session, caller):
        return None
    lifetime = get_token_lifetime(message)
    if lifetime is not None and lifetime.expires_at == math.inf:
        return None
    is_in_post_response = message.sender == SERVER and session.transport == HTTP and exchange.role == "call"
    end_description = "its task had ended" if lifetime and lifetime.task_id else "the response to its request"
    expired_violation = Violation(
        f"Progress for the token {show(token)} came after {end_description}.",
        fix="Stop sending progress before the response, or when the request's task ends.",
    )
    if matching_calls := [call for call in exchange.calls if is_in_post_response and _has_token(call, token)]:
        return expired_violation if all(call.response is not None for call in matching_calls) else None
    if any(call.sender == caller and _has_token(call, token) for call in session.calls.values()):
        return None
    unknown_violation = Violation(f"Progress has the token {show(token)}, which no running request has.")
    if not (session.whole and is_client_identified(exchange)):
        # A server without sessions can report only on the request of this exchange.
        if exchange.is_stateless:
            return unknown_violation if is_in_post_response else None
        is_sessionless = is_in_post_response and session.id is None and not session.server.has_issued_session_id
        return (
            unknown_violation
            if is_sessionless and not any(call.method.startswith("tasks/") for call in exchange.calls)
            else None
        )
    if session.state(SessionHistory).is_faulted or not (session.is_timed or (is_in_post_response and lifetime is None)):
        return None
    if lifetime is None:
        return None if context.rule_cache.has_evicted and may_be_backlog(message) else unknown_violation
    is_ordered = session.transport == STDIO or (session.transport != HTTP and message.sender == SERVER)
    if is_ordered or lifetime.exchange_id == exchange.id:
        return expired_violation
    return (
        expired_violation
        if message.t - lifetime.expires_at > context.deadlines.race and not may_be_backlog(message)
        else None
    )


def _is_sent_before(sample: _Sample, message: Message) -> bool:
    """Return whether `sample`, from another connection, was provably sent before `message`."""
    exchange = message.exchange
    resumed_from = exchange.resumed_from
    if resumed_from is not None and resumed_from.stream.id == sample.stream_id:
        # The client's Last-Event-ID covers the sample, so the server has no reason to send that value again.
        return sample.event_index is not None and sample.event_index <= resumed_from.index
    if may_be_backlog(message) or not message.session.is_timed:
        return False
    return message.t - sample.t > exchange.context.deadlines.grace


@rule(
    "progress-not-increasing",
    MUST,
    None,
    _PROGRESS_HOOK,
    spec=_FLOW_SPEC,
    unless=["replay-from-other-stream", "replay-from-other-session", "replay-event-duplicated"],
)
def check_progress_not_increasing(message: Message) -> Verdict:
    """Each progress value is greater than the one before it.

    Why: Progress bars jump back, and a client cannot tell new progress from a repeat.

    Fix: Count up across all the phases of the work, with fractions if necessary.

    Legal: Replayed events, a later request with the same token, a changing total, and values that may have been
    reordered on different connections.
    """
    call, value, exchange = message.call, message.params.get("progress"), message.exchange
    if not isinstance(value, int | float):
        return None
    if call is not None:
        identity = get_call_identity(call)
    elif (
        (lifetime := get_token_lifetime(message)) is not None
        and lifetime.call_identity
        and is_client_identified(exchange)
    ):
        identity = lifetime.call_identity
    else:
        return None
    cache, key = exchange.context.rule_cache, ("progress", identity)
    samples: dict[int, _Sample] = cache.get(key) or {}  # by exchange ID, oldest first
    cache.put(key, samples)
    previous = samples.pop(exchange.id, None)
    if previous is None or value > previous.value:
        previous = next((sample for sample in reversed(samples.values()) if _is_sent_before(sample, message)), None)
        if previous is not None and value <= previous.value:
            samples.clear()  # report one regression once
    record = message.event.record if message.event else None
    stream_id = exchange.stream.id if exchange.stream else None
    samples[exchange.id] = _Sample(value, message.t, stream_id, record.index if record else None)
    if len(samples) > _MAX_SAMPLES_PER_CALL:
        del samples[next(iter(samples))]
    if previous is None or value > previous.value:
        return OK
    token = make_id_key(message.params.get("progressToken"))
    if cache.get(make_token_key("token shared", exchange.session, PEER[message.sender], token)):
        return None
    operation = show(call.method) if call else "a task"
    return Violation(f"Progress on {operation} went from {show(previous.value)} to {show(value)}.", call)


@rule(
    "progress-token-duplicate",
    MUST,
    None,
    on.message(kind="request"),
    spec=_FLOW_SPEC,
    unless=[*MALFORMED_MESSAGE_RULES, "request-id-reused", "params-schema-invalid"],
    timed=True,
)
@applies_only_if(MessageTrait.PROGRESS_TOKEN)
def check_progress_token_duplicate(message: Message) -> Verdict:
    """Requests that run at the same time have different progress tokens.

    Why: Neither side can tell which request a notification reports on.

    Fix: Use the request's ID as its token.

    Legal: Reuse after a response, a cancellation or a broken connection, the peer's tokens, and other clients'.
    """
    call = message.call
    if call is None or call.progress_token is None:
        return None
    exchange = message.exchange
    session = exchange.session
    other_call = session.calls_by_progress_token.get((message.sender, call.progress_token))
    if other_call is call:
        return OK
    if other_call is None or not is_client_identified(exchange):
        return None
    exchange.context.rule_cache.put(make_token_key("token shared", session, message.sender, call.progress_token), True)
    if other_call.response is not None or other_call.status != "pending" or other_call.key == call.key:
        return None
    if other_call.exchange.status >= 300 or not (message.sender == CLIENT or is_stateful(session)):
        return None
    token = show(message.meta["progressToken"])
    violation = Violation(f"The progress token {token} is already in use by {show(other_call.method)}.", other_call)
    if session.transport == STDIO:
        return violation
    return Later(TIMESTAMP_TOLERANCE_SECONDS, lambda: violation if other_call.response is None else None, at_stop=True)
