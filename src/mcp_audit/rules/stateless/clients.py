"""Without sessions, indistinguishable clients share a group. Detects when a group may contain several clients."""

from dataclasses import dataclass
from typing import Final

from mcp_audit.protocol.revisions import HTTP, V2026_07
from mcp_audit.rules import CLIENT, Exchange, Later, Message, Verdict, Violation, on, track
from mcp_audit.wire.jsonrpc import REQUEST

STATELESS_REVISIONS: Final = (V2026_07,)


@dataclass(slots=True)
class _ClientGroup:
    last_id: int | None = None
    has_requests: bool = False
    other_client_signal_count: int = 0  # requests that suggest another client
    last_signal_exchange_id: int = 0
    last_signal_at: float = 0.0


@track(on.message(sender=CLIENT, kind=REQUEST), revisions=STATELESS_REVISIONS, transports=[HTTP])
def _track_client_count(message: Message) -> None:
    """Count signals of another client: a single client increments its IDs and sends server/discover only first."""
    group, previous_id = message.session.state(_ClientGroup), None
    if type(message.id) is int:
        previous_id, group.last_id = group.last_id, message.id
    if (previous_id is not None and message.id <= previous_id) or (
        group.has_requests and message.method == "server/discover"
    ):
        group.other_client_signal_count += 1
        group.last_signal_exchange_id, group.last_signal_at = message.exchange.id, message.t
    group.has_requests = True


def is_same_client_since(exchange: Exchange, timestamp: float) -> bool:
    """Return whether no request after `timestamp` suggests that another client joined the group."""
    return exchange.session.state(_ClientGroup).last_signal_at <= timestamp


def defer_until_revision_known(exchange: Exchange, violation: Violation) -> Verdict:
    """Defer `violation` until the response shows whether the server handled the request under an earlier revision."""
    if exchange.server.is_stateless:
        return violation
    violation.withdraw_if = lambda: exchange.revision is None
    grace_seconds = exchange.context.deadlines.grace
    return Later(grace_seconds, lambda: violation if exchange.revision and not exchange.has_gap else None, at_stop=True)


def is_single_client(exchange: Exchange) -> bool:
    """Return whether no request before `exchange` suggested a second client."""
    group = exchange.session.state(_ClientGroup)
    return group.other_client_signal_count == 0 or (
        group.other_client_signal_count == 1 and group.last_signal_exchange_id == exchange.id
    )
