"""Requests with an unknown session ID or event ID, and requests that precede the handshake."""

from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, HTTP, METHODS, V2025_03, V2025_11, get_revisions_between
from mcp_audit.rules import ADVICE, OK, SERVER, Event, Exchange, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.probing import intents
from mcp_audit.rules.probing.response_checks import EVALUATED_STATUSES, include_unknown_revision
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS, RESULT

_SESSION_REVISIONS = get_revisions_between(V2025_03, V2025_11)


@rule(
    "unknown-session-not-404",
    ADVICE,
    SERVER,
    on.head(intent=intents.UNKNOWN_SESSION, status=EVALUATED_STATUSES),
    revisions=_SESSION_REVISIONS,
    transports=[HTTP],
    spec="2025-11-25/basic/transports#session-management",
)
def check_unknown_session_not_404(exchange: Exchange) -> Verdict:
    """A session ID that the server does not know gets HTTP 404.

    Why: After a restart every ID is unknown, and only a 404 tells clients to start a new session.

    Fix: Return 404 if the header is present and matches no active session. Use 400 only for a missing header.

    Legal: Servers without sessions, a 401, and 400 for an ID that is not in the server's format.
    """
    if exchange.status == 404:
        return OK
    return Violation(f"A well-formed session ID that was never issued got HTTP {exchange.status}, not 404.")


def _has_unknown_event_id(exchange: Exchange) -> bool:
    return exchange.request.intent == intents.UNKNOWN_EVENT and exchange.resumed_from is None


@rule(
    "unknown-event-id-replayed",
    ADVICE,
    SERVER,
    on.head(role="resume", status=EVALUATED_STATUSES),
    revisions=_SESSION_REVISIONS,
    transports=[HTTP],
    spec="2025-11-25/basic/transports#resumability-and-redelivery",
)
def check_unknown_event_id_replayed(exchange: Exchange) -> Verdict:
    """A Last-Event-ID that the server never issued gets neither a replay nor a server error.

    Why: The client receives messages that it has already processed, or keeps retrying a request that cannot succeed.

    Fix: Reject an ID that is not in your event store with a 4xx, or open a stream with no history.

    Legal: Any 4xx, and a new stream.
    """
    if not _has_unknown_event_id(exchange):
        return None
    if exchange.status < 500:
        return OK
    return Violation(f"A Last-Event-ID that was never issued got HTTP {exchange.status}.", group="server error")


@check_unknown_event_id_replayed.register_check(on.event(role="resume"))
def _check_replayed_event(event: Event) -> Verdict:
    if not event.messages or not _has_unknown_event_id(event.exchange):
        return None
    if event.is_replayed or event.messages[0].kind in RESPONSE_KINDS:
        return Violation("A Last-Event-ID that was never issued got a replay of earlier messages.", event.exchange)
    return None


@include_unknown_revision
@rule(
    "uninitialized-request-served",
    ADVICE,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method=METHODS - {"initialize", "ping", "server/discover"}),
    revisions=HANDSHAKE_REVISIONS,
    spec="2025-11-25/basic/lifecycle#initialization",
)
@applies_only_if(MessageTrait.NO_HANDSHAKE)
def check_uninitialized_request_served(message: Message) -> Verdict:
    """A server that keeps sessions serves no feature before `initialize`.

    Why: Nothing is negotiated yet, and a client that skips the handshake works with this server but fails with others.

    Fix: Until a session has been initialized, reject every request except `ping` with an error.

    Legal: HTTP servers without sessions, `ping`, requests of 2026-07-28, and requests just before `initialized`.
    """
    if message.exchange.session.negotiated_at is not None or message.call is None:
        return None
    exchange = message.call.exchange
    is_before_initialize = (
        exchange.request.intent == intents.NO_SESSION or "initialize-not-first" in exchange.violated_rule_ids
    )
    if (
        not is_before_initialize
        or exchange.is_stateless
        or (exchange.session.transport == HTTP and not exchange.server.has_issued_session_id)
    ):
        return None
    return Violation(f"{show(message.method)} was served before any `initialize`.", exchange)


@check_uninitialized_request_served.register_check(on.head(intent=intents.NO_SESSION, status=range(400, 500)))
def _check_uninitialized_rejection(exchange: Exchange) -> Verdict:
    return OK
