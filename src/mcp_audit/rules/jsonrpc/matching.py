"""Matching responses to requests by their IDs."""

from mcp_audit.observations.types import ORDINARY_INTENTS
from mcp_audit.protocol.model import NEVER
from mcp_audit.protocol.revisions import HTTP, V2026_07
from mcp_audit.rules import (
    ANY_REVISION,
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
from mcp_audit.rules.causes.unsafe_ids import explain_unsafe_id
from mcp_audit.rules.http.predicates import is_client_identified, is_stateful
from mcp_audit.rules.jsonrpc.history import (
    MALFORMED_MESSAGE_RULES,
    PEER,
    SessionHistory,
    has_sent_invalid_message,
    is_call_unresolved,
    mark_call_unresolved,
    record_invalid_message,
)
from mcp_audit.rules.jsonrpc.redelivery import may_be_redelivered
from mcp_audit.rules.lifecycle.handshake import is_on_handshake_connection
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.headers import LAST_EVENT_ID_HEADER
from mcp_audit.wire.jsonrpc import ERROR, NOTIFICATION, REQUEST, RESPONSE_KINDS, RESULT, make_id_key

_RESPONSES_SPEC = "2026-07-28/basic/index#responses"
_MISROUTING_RULES = (
    "replay-from-other-stream",
    "replay-from-other-session",
    "response-on-get-stream",
    "message-broadcast",
)
# In 2026-07-28 these codes have an HTTP error status, but are sent only after the request has been parsed.
_POST_PARSE_ERROR_CODES = (-32020, -32021, -32022, -32601, -32602)


def _is_in_post_response(message: Message) -> bool:
    """Return whether `message` is in the response to a POST, which identifies its request."""
    exchange = message.exchange
    return message.sender == SERVER and exchange.session.transport == HTTP and exchange.request.http_method == "POST"


def _is_http_error_body(message: Message) -> bool:
    """Return whether `message` is the body of an HTTP error, where servers use arbitrary IDs."""
    return message.sender == SERVER and message.exchange.status >= 300


def _find_call_in_exchange(message: Message) -> Call | None:
    key = make_id_key(message.id)
    return (
        next((call for call in message.exchange.calls if call.key == key), None)
        if _is_in_post_response(message)
        else None
    )


@rule(
    "request-id-reused",
    MUST,
    None,
    on.message(kind=REQUEST),
    revisions=ANY_REVISION,
    spec="2026-07-28/basic/index#requests",
    unless=[*MALFORMED_MESSAGE_RULES, *_MISROUTING_RULES, "mrtr-retry-id-reused", "server-sent-request"],
)
@fails_only_if(MessageTrait.UNMATCHED)
def check_request_id_reused(message: Message) -> Verdict:
    """A sender uses a request ID once in a session or, in 2026-07-28, for one open request at a time.

    Why: Responses are matched by ID alone, so one call may get the response to another call.

    Fix: Take IDs from one counter that lasts as long as the session.

    Legal: The peer using the same ID, 1 beside "1", another connection to a server without sessions, redelivery on a
    resumed stream, and a request that is sent again after an HTTP error, a redirect, a failed connection or a fallback
    to `initialize`.
    """
    exchange = message.exchange
    if not message.is_duplicate:
        return OK if exchange.session.has_single_client else None
    is_exempt = is_call_unresolved(exchange, message.sender, message.id) and not exchange.is_stateless
    mark_call_unresolved(exchange, message.sender, message.id)
    if is_exempt or message.method == "initialize" or not is_client_identified(exchange):
        return None
    if message.sender == CLIENT and LAST_EVENT_ID_HEADER in exchange.request.headers:  # an attempt to resume
        return None
    session = exchange.session
    if message.sender == SERVER and (may_be_redelivered(message) or not is_stateful(session)):
        return None
    if not is_stateful(session) and not is_on_handshake_connection(exchange):
        # A second client, whose handshake was not captured, explains the ID.
        session.has_single_client = session.whole = False
        return None
    return Violation(f"The request {show(message.method)} has the id {show(message.id)}, which was already used.")


@rule(
    "response-id-unknown",
    MUST,
    None,
    on.message(kind=RESPONSE_KINDS),
    revisions=ANY_REVISION,
    spec="2026-07-28/basic/index#result-responses",
    unless=[*MALFORMED_MESSAGE_RULES, *_MISROUTING_RULES, "client-sent-response", "stdout-not-mcp", "stdin-not-mcp"],
)
@fails_only_if(MessageTrait.UNMATCHED)
def check_response_id_unknown(message: Message) -> Verdict:
    """A response has the ID of a request that the peer sent, with the same JSON type.

    Why: The peer drops a response that it cannot match, and its call waits until the timeout.

    Fix: Copy the request's `id` as it is. Do not turn a string into a number, or a number into a string.

    Legal: A session whose start was not observed, a late response to a cancelled request, and the body of an HTTP
    error.
    """
    if message.call is not None:
        return OK
    exchange, session, caller = message.exchange, message.session, PEER[message.sender]
    if (
        message.is_duplicate
        or _is_http_error_body(message)
        or _find_call_in_exchange(message)
        or (exchange.is_stateless and message.revision is None)
    ):
        return None
    if message.id is None:
        return _check_response_without_id(message, "response-id-unknown") if message.kind == RESULT else None
    if (
        is_call_unresolved(exchange, caller, message.id)
        or has_sent_invalid_message(session, caller)
        or session.is_altered
    ):
        return None
    is_fully_observed = session.whole and is_client_identified(exchange)
    violation = Violation(f"A response has the id {show(message.id)}, which no request had.")
    if _is_in_post_response(message) and len(exchange.calls) == 1:
        request_id = exchange.calls[0].request.id
        if is_fully_observed or message.event is None or exchange.is_stateless or str(request_id) == str(message.id):
            text = f"The request with id {show(request_id)} was answered with id {show(message.id)}."
            mismatch = Violation(text, exchange.calls[0])
            return mismatch if type(message.id) is str else explain_unsafe_id(mismatch, request_id)
    if not is_fully_observed or (message.sender == CLIENT and not session.is_timed):
        return None
    record_invalid_message(message)
    if message.sender == SERVER:
        return violation
    request_key = SERVER, make_id_key(message.id)  # rounded timestamps may order the request after its response
    return Later(
        exchange.context.deadlines.race, lambda: None if request_key in session.calls else violation, at_stop=True
    )


@rule(
    "error-id-missing",
    MUST,
    None,
    on.message(kind=ERROR),
    revisions=ANY_REVISION,
    spec="2026-07-28/basic/index#error-responses",
    unless=[*MALFORMED_MESSAGE_RULES, "client-sent-response"],
)
def check_error_id_missing(message: Message) -> Verdict:
    """An error response to a well-formed request has that request's ID.

    Why: The caller cannot tell which call failed, so the call waits until its timeout.

    Fix: Copy the request's `id` into the error. Null is only for input whose ID could not be read.

    Legal: Errors about unreadable input or a notification, and HTTP rejections that are made before the body is read.
    """
    exchange = message.exchange
    if message.id is not None:
        return OK if message.call is not None else None
    if (exchange.is_stateless and message.revision is None) or exchange.request.intent not in ORDINARY_INTENTS:
        return None
    if _is_http_error_body(message) and not (
        message.revision == V2026_07 and message.error.get("code") in _POST_PARSE_ERROR_CODES
    ):
        return None
    return _check_response_without_id(message, "error-id-missing")


@rule(
    "notification-answered",
    MUST,
    None,
    on.message(kind=RESPONSE_KINDS),
    revisions=ANY_REVISION,
    spec="2026-07-28/basic/index#notifications",
    unless=[*MALFORMED_MESSAGE_RULES, "client-sent-response"],
)
@applies_only_if(MessageTrait.UNUSUAL_ID)
def check_notification_answered(message: Message) -> Verdict:
    """A notification gets no response.

    Why: The sender has nothing to match it to. Strict clients treat it as a protocol error.

    Fix: Check for an `id` before responding, and ignore notifications that are unknown.

    Legal: An error in the body of an HTTP rejection, and the response to the request that a cancellation named.
    """
    if (
        message.id is not None
        or _is_http_error_body(message)
        or message.exchange.request.intent not in ORDINARY_INTENTS
    ):
        return None
    return _check_response_without_id(message, "notification-answered")


def _check_response_without_id(message: Message, rule_id: str) -> Verdict:
    """Return the verdict of `rule_id` on a response without an ID.

    Such a response violates one of three rules, depending on the message that it responds to.
    """
    exchange, session, caller = message.exchange, message.session, PEER[message.sender]
    grace = exchange.context.deadlines.grace
    request_rule_id = "error-id-missing" if message.kind == ERROR else "response-id-unknown"

    def make_verdict(call: Call | None, has_recent_notification: bool) -> Verdict:
        if call is not None and rule_id == request_rule_id:
            return Violation(f"A response to {show(call.method)} (id {show(call.request.id)}) has no id.", call)
        if call is None and has_recent_notification and rule_id == "notification-answered":
            return Violation("A notification was answered with a response.")
        return None

    if _is_in_post_response(message):
        if len(exchange.messages) != 1:
            return None
        return make_verdict(exchange.calls[0] if exchange.calls else None, exchange.messages[0].kind == NOTIFICATION)
    if not (session.whole and session.is_timed) or session.is_altered or has_sent_invalid_message(session, caller):
        return None
    pending_calls = [call for (sender, _), call in session.calls.items() if sender == caller and call.response is None]
    if any(call.exchange.is_stateless for call in pending_calls) and not session.server.is_stateless:
        return None  # an older server may reject a stateless request in any format
    if pending_calls:
        record_invalid_message(message)
    has_recent_notification = message.t - session.state(SessionHistory).notified_at.get(caller, 0.0) <= grace
    # A request that gets another response within `grace` was not the target of this response.
    return Later(
        grace,
        lambda: make_verdict(
            next((pending for pending in pending_calls if pending.response is None), None), has_recent_notification
        ),
        at_stop=True,
    )


@rule(
    "response-duplicated",
    MUST,
    None,
    on.message(kind=RESPONSE_KINDS),
    revisions=ANY_REVISION,
    spec=_RESPONSES_SPEC,
    unless=[*MALFORMED_MESSAGE_RULES, *_MISROUTING_RULES, "request-id-reused", "client-sent-response"],
)
@fails_only_if(MessageTrait.UNMATCHED)
def check_response_duplicated(message: Message) -> Verdict:
    """A request gets one response.

    Why: The caller acts on the first and reports the second as an error, even where the second is the actual outcome.

    Fix: Mark a request as answered when its response is written, also on the paths for errors and cancellation.

    Legal: Redelivery on a resumed stream, a request ID that was used twice, and a failed POST that is sent again.
    """
    if message.call is not None and not message.is_duplicate:
        return OK
    if message.id is None:
        return None
    exchange, exchange_call = message.exchange, _find_call_in_exchange(message)
    if exchange_call is None or exchange_call.response is None:
        if (
            not message.is_duplicate
            or _is_http_error_body(message)
            or may_be_redelivered(message)
            or not is_client_identified(exchange)
        ):
            return None
        if is_call_unresolved(exchange, PEER[message.sender], message.id) or message.session.is_altered:
            return None
        if message.session.last_gap_at != NEVER:  # its ID may have been used again
            return None
        if message.sender == CLIENT and (
            message.session.state(SessionHistory).is_faulted or not message.session.is_timed
        ):
            return None
    return Violation(
        f"The request with id {show(message.id)} was answered twice.", exchange_call.response if exchange_call else None
    )
