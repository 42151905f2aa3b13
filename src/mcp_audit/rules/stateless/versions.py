"""Version negotiation without a handshake, and request retries."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from mcp_audit.observations.types import ORDINARY_INTENTS
from mcp_audit.protocol.revisions import HTTP, META_PREFIX, META_VERSION, V2026_07
from mcp_audit.rules import (
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Exchange,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.combinators import register_check_for_all_revisions
from mcp_audit.rules.http.predicates import get_client_key
from mcp_audit.rules.probing.intents import DISCOVERY
from mcp_audit.rules.stateless.clients import STATELESS_REVISIONS, is_single_client
from mcp_audit.rules.stateless.mrtr_state import get_request_identity
from mcp_audit.wire.error_codes import METHOD_NOT_FOUND, UNSUPPORTED_VERSION
from mcp_audit.wire.jsonrpc import ERROR, REQUEST, RESULT, get_object_at, make_id_key


@dataclass(slots=True)
class _DiscoveryState:
    """State of a server: when it last rejected server/discover."""

    rejected_at: float | None = None


@rule(
    "discover-unimplemented",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT),
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/server/discover",
    unless=["result-type-invalid"],
)
def check_discover_unimplemented(message: Message) -> Verdict:
    """A server that serves 2026-07-28 requests implements server/discover.

    Why: Clients that also support earlier revisions treat the rejection as an older server, and send `initialize`.

    Fix: Implement server/discover.

    Legal: A rejection by an older server, or for a wrong version, header or credential.
    """
    discovery = message.exchange.server.state(_DiscoveryState)
    if message.method == "server/discover":
        discovery.rejected_at = None
        return OK
    if "resultType" not in message.result:
        return None
    rejected_at, discovery.rejected_at = discovery.rejected_at, None
    # After the reconnect deadline, the server may have been upgraded.
    if rejected_at is None or message.t - rejected_at > message.exchange.context.deadlines.reconnect:
        return None
    return Violation(f"The server rejected server/discover as unknown, yet serves {show(message.method)}.")


@register_check_for_all_revisions(
    check_discover_unimplemented, on.message(sender=SERVER, kind=ERROR, method="server/discover")
)
def _check_discover_rejection(message: Message) -> Verdict:
    exchange, call = message.exchange, message.call
    if call is None or message.error.get("code") != METHOD_NOT_FOUND or exchange.is_altered:
        return None
    if call.request.revision != V2026_07 or exchange.request.intent not in (*ORDINARY_INTENTS, DISCOVERY):
        return None
    if exchange.status in (401, 403) or "request-meta-missing" in exchange.violated_rule_ids:
        return None
    if exchange.server.is_stateless:
        return Violation("The server serves 2026-07-28 requests, but rejects server/discover as unknown.", call)
    exchange.server.state(_DiscoveryState).rejected_at = message.t
    return None


@dataclass(frozen=True, slots=True)
class _VersionRejection:
    t: float
    supported: tuple[str, ...]
    request: Hashable
    id: Hashable
    connection: str
    name: Hashable


@dataclass(slots=True)
class _RejectionState:
    """State of a server. Avoids a cache lookup per request until the server has rejected a version."""

    has_rejected_version: bool = False


def _make_rejection_key(exchange: Exchange) -> Hashable:
    """Return a cache key that also matches the client's `initialize`, which starts a different session."""
    return "version rejected", exchange.server.id, get_client_key(exchange)


def _get_client_name_key(client_info: Any) -> Hashable:
    return make_id_key(get_object_at(client_info).get("name"))


def _track_version_rejection(message: Message) -> None:
    supported, exchange = get_object_at(message.error, "data").get("supported"), message.exchange
    call = message.call or next(iter(exchange.calls), None)
    if message.error.get("code") != UNSUPPORTED_VERSION or call is None or type(supported) is not list:
        return
    if 0 < len(supported) <= 20 and all(type(version) is str and len(version) <= 40 for version in supported):
        request, name = call.request, _get_client_name_key(call.request.meta.get(META_PREFIX + "clientInfo"))
        rejection = _VersionRejection(
            message.t, tuple(supported), get_request_identity(request), call.key, exchange.request.connection, name
        )
        exchange.context.rule_cache.put(_make_rejection_key(exchange), rejection)
        exchange.server.state(_RejectionState).has_rejected_version = True


_server_rejection_tracker = track(on.message(sender=SERVER, kind=ERROR))(_track_version_rejection)
_injected_rejection_tracker = track(on.delivered_message(kind=ERROR))(_track_version_rejection)


def _get_recent_rejection(exchange: Exchange) -> _VersionRejection | None:
    if not exchange.server.state(_RejectionState).has_rejected_version:
        return None
    rejection: _VersionRejection | None = exchange.context.rule_cache.get(_make_rejection_key(exchange))
    return (
        rejection if rejection and 0 <= exchange.request.t - rejection.t <= exchange.context.deadlines.grace else None
    )


@rule(
    "version-retry-wrong",
    SHOULD,
    CLIENT,
    on.message(sender=CLIENT, kind=REQUEST),
    revisions=(V2026_07, None),
    spec="2026-07-28/basic/versioning#protocol-version-negotiation",
    despite_faults=True,
)
def check_version_retry_wrong(message: Message) -> Verdict:
    """After error -32022, a client retries with a version that the server listed, or stops.

    Why: The server rejects any other version, and also rejects `initialize` unless it lists an earlier revision.

    Fix: Choose from `data.supported`, and report the error if there is no version in common.

    Legal: `initialize` when the list has an older version, other requests, and requests already in flight.
    """
    exchange = message.exchange
    rejection = _get_recent_rejection(exchange) if exchange.is_stateless else None
    if rejection is None or rejection.request != get_request_identity(message):
        return None
    version = message.meta.get(META_VERSION)
    if version in rejection.supported:
        exchange.context.rule_cache.discard(_make_rejection_key(exchange))
        return OK
    connection = exchange.request.connection
    has_higher_id = type(message.id) is int and type(rejection.id) is int and message.id > rejection.id
    if not (exchange.session.has_single_client or has_higher_id or (connection and connection == rejection.connection)):
        return None  # possibly another client's first attempt
    return Violation(f"The client retried with {show(version)}; the server listed {show(rejection.supported)}.")


@register_check_for_all_revisions(
    check_version_retry_wrong, on.message(sender=CLIENT, kind=REQUEST, method="initialize")
)
def _check_initialize_fallback(message: Message) -> Verdict:
    rejection = _get_recent_rejection(message.exchange)
    if rejection is None or rejection.name != _get_client_name_key(message.params.get("clientInfo")):
        return None
    if any(version < V2026_07 for version in rejection.supported):
        return OK
    return Violation(
        f"The client fell back to initialize, although the server listed only {show(rejection.supported)}."
    )


@dataclass(slots=True)
class _BrokenStreamState:
    """State of a client group: when one of its streams last broke."""

    last_broken_at: float | None = None


@track(
    on.close(role="call", status=200, by=("server", "proxy", "unknown")),
    revisions=STATELESS_REVISIONS,
    transports=[HTTP],
)
def _track_broken_stream(exchange: Exchange) -> None:
    for call in exchange.calls:
        if call.answered_at is None and not exchange.has_gap:
            now = exchange.session.state(_BrokenStreamState).last_broken_at = exchange.context.now
            exchange.context.rule_cache.put(
                ("broken call", exchange.session.serial_number, get_request_identity(call.request)), (call.key, now)
            )


@rule(
    "broken-stream-not-reissued",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=REQUEST),
    revisions=STATELESS_REVISIONS,
    transports=[HTTP],
    spec="2026-07-28/changelog#major-changes",
    despite_faults=True,
)
def check_broken_stream_not_reissued(message: Message) -> Verdict:
    """A client that still needs the response to a broken call sends a new request with a new ID.

    Why: 2026-07-28 has no resumption. The server has cancelled the old request, and has no events to replay.

    Fix: Retry the request with a new ID, and never send Last-Event-ID.

    Legal: Abandoning the call, and retrying a request after an HTTP error such as 401.
    """
    exchange, context = message.exchange, message.exchange.context
    broken_at = exchange.session.state(_BrokenStreamState).last_broken_at
    if broken_at is None or message.t - broken_at > context.deadlines.grace:
        return None
    broken_call = context.rule_cache.get(("broken call", exchange.session.serial_number, get_request_identity(message)))
    if broken_call is None or message.t - broken_call[1] > context.deadlines.grace:
        return None
    if broken_call[0] != make_id_key(message.id):
        return OK
    if message.method == "server/discover" or not is_single_client(exchange):
        return None  # another client's request may have the same ID
    return Violation(f"After its stream broke, {show(message.method)} was sent again with the id {show(message.id)}.")


@check_broken_stream_not_reissued.register_check(on.request(role="resume"))
def _check_resume_attempt(exchange: Exchange) -> Verdict:
    return Violation(
        "The client tried to resume a stream with Last-Event-ID.",
        fix="Send the request again with a new ID: 2026-07-28 has no resumption.",
    )
