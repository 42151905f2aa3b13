"""The order of the three handshake messages, and the messages that are allowed between them."""

from collections.abc import Hashable

from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, LEGACY_SSE, METHODS, STDIO
from mcp_audit.rules import (
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Later,
    Message,
    Session,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.http.predicates import TIMESTAMP_TOLERANCE_SECONDS, is_client_identified, is_stateful
from mcp_audit.rules.jsonrpc.history import has_sent_invalid_message
from mcp_audit.rules.lifecycle.handshake import Handshake
from mcp_audit.rules.preconditions import fails_only_if
from mcp_audit.rules.traits import MessageTrait, SessionTrait
from mcp_audit.wire.headers import JSON

_SPEC = "2025-11-25/basic/lifecycle#initialization"
_INITIALIZED_METHOD = "notifications/initialized"
_PRE_HANDSHAKE_METHODS = {"initialize", "ping", "server/discover"}
_POST_HANDSHAKE_METHODS = {on.OTHER, *METHODS} - _PRE_HANDSHAKE_METHODS
# Until the handshake ends, a session has no revision.
_REVISIONS = (*HANDSHAKE_REVISIONS, None)


def _make_endpoint_key(session: Session) -> Hashable:
    return "initialized endpoint", session.server.id, hash(session.endpoint)


@track(on.message(sender=CLIENT, method="initialize"), transports=[LEGACY_SSE])
def _track_initialized_endpoint(message: Message) -> None:
    """Record the endpoint, because a server that announces it again after a reconnect may have kept the session."""
    message.exchange.context.rule_cache.put(_make_endpoint_key(message.session), True)


@rule(
    "initialize-not-first",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=("request", "notification"), method=METHODS - _PRE_HANDSHAKE_METHODS),
    revisions=_REVISIONS,
    transports=[LEGACY_SSE, STDIO],
    spec=_SPEC,
    unless=["request-meta-missing"],
)
def check_initialize_not_first(message: Message) -> Verdict:
    """A client begins with `initialize`.

    Why: Until then the server knows neither the revision nor the client's capabilities, and most servers reject
    requests.

    Fix: Make the handshake on every new connection, also after HTTP+SSE reconnects.

    Legal: `ping`, requests of 2026-07-28, and Streamable HTTP, where the handshake may have been made elsewhere.
    """
    exchange, session = message.exchange, message.session
    if session.state(Handshake).is_started:
        return OK
    if not session.whole or exchange.is_stateless or has_sent_invalid_message(session, CLIENT):
        return None
    if exchange.context.rule_cache.get(_make_endpoint_key(session)):
        return None
    return Violation(f"{show(message.method)} was sent before any `initialize`.")


def _check_sent_before_result(message: Message, text: str) -> Verdict:
    """Return a deferred violation with `text` if later traffic proves that `message` preceded the initialize result."""
    session, context = message.session, message.exchange.context
    handshake = session.state(Handshake)
    initialize_call = session.calls.get((CLIENT, handshake.request_key))
    if (
        initialize_call is None
        or initialize_call.method != "initialize"
        or initialize_call.response is not None
        or not handshake.requested_revision
    ):
        return None
    if message.exchange.is_stateless or initialize_call.exchange.media == JSON:
        return None  # the result may be in a body whose end has not been observed yet
    tolerance_seconds = 0 if session.transport == STDIO else TIMESTAMP_TOLERANCE_SECONDS

    def check_deferred() -> Verdict:
        if not (session.whole and session.is_timed and is_stateful(session)):
            return None
        is_concurrent = (
            initialize_call.response is not None and initialize_call.response.t - message.t < tolerance_seconds
        )
        return None if is_concurrent else Violation(text, initialize_call)

    return Later(context.deadlines.grace, check_deferred, at_stop=True)


@rule(
    "request-before-initialize-result",
    SHOULD,
    CLIENT,
    on.message(sender=CLIENT, kind="request", method=_POST_HANDSHAKE_METHODS),
    revisions=_REVISIONS,
    spec=_SPEC,
)
@fails_only_if(MessageTrait.NO_HANDSHAKE)
def check_request_before_initialize_result(message: Message) -> Verdict:
    """A client sends no request but `ping` until `initialize` is answered.

    Why: It does not yet know the revision, the server's capabilities or its session ID, so the request may be rejected.

    Fix: Queue other requests until the handshake is complete.

    Legal: A repeat of `initialize`, and requests that may come from another client.
    """
    if message.exchange.session.negotiated_at is not None:
        return OK
    return _check_sent_before_result(message, f"{show(message.method)} was sent while `initialize` was unanswered.")


@rule(
    "initialized-missing",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind="request", method=_POST_HANDSHAKE_METHODS),
    revisions=_REVISIONS,
    spec=_SPEC,
)
@fails_only_if(SessionTrait.AWAITS_INITIALIZED)
def check_initialized_missing(message: Message) -> Verdict:
    """After the result of `initialize`, the client sends `notifications/initialized`.

    Why: The server defers its own requests until then, and some reject every call.

    Fix: Send the notification once the result has arrived, and before other requests.

    Legal: `ping`, a client that disconnects, and a notification that arrives after other requests.
    """
    exchange = message.exchange
    session, context = exchange.session, exchange.context
    handshake = session.state(Handshake)
    if handshake.is_confirmed:
        return OK
    if session.revision is None or not session.whole or not is_client_identified(exchange):
        return None

    def check_deferred() -> Verdict:
        is_finished = message.call is not None and message.call.status != "pending"
        if handshake.is_confirmed or not session.whole or has_sent_invalid_message(session, CLIENT):
            return None
        if not is_finished and context.now - message.t <= context.deadlines.race:
            return None
        return Violation(
            f"The client sent {show(message.method)} and did not send `{_INITIALIZED_METHOD}`.",
            withdraw_if=lambda: handshake.is_confirmed,
        )

    return Later(context.deadlines.grace, check_deferred, at_stop=True)


@check_initialized_missing.register_check(on.message(sender=CLIENT, method=_INITIALIZED_METHOD))
def _check_early_initialized(message: Message) -> Verdict:
    if message.session.negotiated_at is not None:
        return OK
    return _check_sent_before_result(message, f"`{_INITIALIZED_METHOD}` was sent before the result of `initialize`.")


@rule(
    "server-request-before-initialized",
    SHOULD,
    SERVER,
    on.message(sender=SERVER, kind="request", method=_POST_HANDSHAKE_METHODS),
    revisions=_REVISIONS,
    spec=_SPEC,
    timed=True,
)
def check_server_request_before_initialized(message: Message) -> Verdict:
    """A server sends no request but `ping` until it has `notifications/initialized`.

    Why: The client may not be ready to respond, so the request is lost or fails.

    Fix: Ask for roots, sampling or input only after the notification has arrived.

    Legal: Logs and other notifications, servers without sessions, and a client that continued without the notification.
    """
    session = message.session
    handshake = session.state(Handshake)
    if handshake.is_confirmed:
        return OK
    if (
        not (session.whole and is_stateful(session) and handshake.requested_revision)
        or handshake.requested_at is not None
    ):
        return None
    if message.exchange.is_stateless or session.is_altered:
        return None
    violation = Violation(f"The server sent {show(message.method)} before it had `{_INITIALIZED_METHOD}`.")
    if session.transport == STDIO:
        return violation
    return Later(TIMESTAMP_TOLERANCE_SECONDS, lambda: None if handshake.is_confirmed else violation, at_stop=True)
