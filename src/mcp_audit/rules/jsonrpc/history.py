"""Earlier errors and faults in a session, which explain messages that would otherwise be violations."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Final

from mcp_audit.observations.types import Party
from mcp_audit.protocol.model import NEVER
from mcp_audit.protocol.revisions import STDIO, V2026_07
from mcp_audit.rules import CLIENT, SERVER, Event, Exchange, LifecycleEvent, Message, Payload, Session, on, track
from mcp_audit.wire.jsonrpc import INVALID, NOTIFICATION, REQUEST, RESPONSE_KINDS, make_id_key

PEER: Final[dict[Party, Party]] = {CLIENT: SERVER, SERVER: CLIENT}
# The rules that an unparsable message violates. The peer's reaction to that message is not a second finding.
MALFORMED_MESSAGE_RULES: Final = (
    "message-not-json",
    "envelope-invalid",
    "request-id-invalid",
    "notification-has-id",
    "batch-not-allowed",
    "batch-malformed",
)


@dataclass(slots=True)
class SessionHistory:
    is_faulted: bool = False  # an injected fault has acted on the session
    unmatched_resume_at: float = NEVER  # the latest resume whose Last-Event-ID matched no known stream
    may_have_lost_response: bool = False  # the server may still be waiting for a client response
    invalid_message_at: dict[Party, float] = field(default_factory=dict)  # the latest, per sender
    notified_at: dict[Party, float] = field(default_factory=dict)


def record_invalid_message(subject: Message | Payload) -> None:
    subject.exchange.session.state(SessionHistory).invalid_message_at[subject.sender] = subject.t


def has_sent_invalid_message(session: Session, party: Party, since: float = 0.0) -> bool:
    return session.state(SessionHistory).invalid_message_at.get(party, -1.0) >= since


def mark_call_unresolved(exchange: Exchange, caller: Party, request_id: Any) -> None:
    """Record that the expected number of requests and responses with `request_id` is no longer known."""
    exchange.context.rule_cache.put(_make_cache_key(exchange, caller, request_id), True)


def is_call_unresolved(exchange: Exchange, caller: Party, request_id: Any) -> bool:
    return exchange.context.rule_cache.get(_make_cache_key(exchange, caller, request_id)) is not None


def _make_cache_key(exchange: Exchange, caller: Party, request_id: Any) -> Hashable:
    return "unresolved", exchange.session.serial_number, caller, make_id_key(request_id)


def _record_undelivered_messages(exchange: Exchange) -> None:
    """Mark the IDs in a failed `exchange` as unresolved, because the client may resend its messages."""
    for message in exchange.messages if exchange.session.has_single_client else ():
        if message.kind == REQUEST:
            mark_call_unresolved(exchange, CLIENT, message.id)
        elif message.kind in RESPONSE_KINDS:
            mark_call_unresolved(exchange, SERVER, message.id)
            exchange.session.state(SessionHistory).may_have_lost_response |= exchange.head is None
        elif message.method == "notifications/cancelled":
            mark_call_unresolved(exchange, CLIENT, message.params.get("requestId"))


_track_http_error = track(on.head(status=range(300, 1000)))(_record_undelivered_messages)
_track_failed_exchange = track(on.close(status=(0, *range(300, 1000))))(_record_undelivered_messages)
_track_invalid_json = track(on.invalid_json())(record_invalid_message)
_track_invalid_message = track(on.message(kind=INVALID))(record_invalid_message)


@track(on.message(sender=CLIENT, kind=REQUEST), revisions=[V2026_07, None], transports=[STDIO])
def _track_request_before_fallback(message: Message) -> None:
    """Mark the request ID as unresolved, because a client that falls back to `initialize` may reset its ID counter."""
    if message.exchange.is_stateless and (
        message.method == "server/discover" or not message.exchange.server.is_stateless
    ):
        mark_call_unresolved(message.exchange, CLIENT, message.id)


@track(on.message(kind=NOTIFICATION))
def _track_notification(message: Message) -> None:
    message.exchange.session.state(SessionHistory).notified_at[message.sender] = message.t


@track(on.request(role="resume"))
def _track_unmatched_resume(exchange: Exchange) -> None:
    if exchange.stream is None or exchange.stream.kind == "unknown":
        exchange.session.state(SessionHistory).unmatched_resume_at = exchange.request.t


@track(on.event(role="resume"))
def _track_redelivered_requests(event: Event) -> None:
    """Mark redelivered requests as unresolved, because the client may respond twice."""
    for message in event.messages:
        if message.kind == REQUEST and (event.is_replayed or event.owner_stream is not None):
            mark_call_unresolved(event.exchange, SERVER, message.id)


@track(on.lifecycle_event(kind="fired"))
def _track_fired_fault(lifecycle_event: LifecycleEvent) -> None:
    lifecycle_event.exchange.session.state(SessionHistory).is_faulted = True
