"""Rules for successive listings: cursors, order and list_changed notifications."""

from dataclasses import dataclass, field

from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, HTTP
from mcp_audit.rules import CLIENT, MUST, OK, SERVER, SHOULD, Later, Message, Verdict, Violation, on, rule, show, track
from mcp_audit.rules.features.inputs import ROOTS, filter_objects
from mcp_audit.rules.features.listings import LIST_METHODS, get_comparable_listings
from mcp_audit.rules.stateless.clients import STATELESS_REVISIONS
from mcp_audit.rules.stateless.subscriptions import is_subscribed_since
from mcp_audit.wire.jsonrpc import REQUEST, RESULT, get_object_at, make_id_key

_PAGINATED_METHODS = (*LIST_METHODS, "tasks/list")
_LIST_CHANGED_METHODS = {
    f"{kind}/list": f"notifications/{kind}/list_changed" for kind in ("tools", "prompts", "resources", "roots")
}


@dataclass(slots=True)
class _ChangeNotifications:
    """The time at which each list_changed notification was last sent in a session."""

    sent_at: dict[str, float] = field(default_factory=dict)


@track(on.message(method=tuple(_LIST_CHANGED_METHODS.values())))
def _track_list_changed(message: Message) -> None:
    message.session.state(_ChangeNotifications).sent_at[message.method] = message.t


def _can_announce_change(message: Message, since: float) -> bool:
    """Return whether the sender of `message` declared listChanged and has had a stream to notify on since `since`."""
    session, method = message.session, message.method
    if message.exchange.is_stateless:
        return is_subscribed_since(message, _LIST_CHANGED_METHODS[method], since)
    feature = get_object_at(session.capabilities.get(message.sender), method.partition("/")[0])
    if not feature.get("listChanged") or not session.whole:
        return False
    if session.transport != HTTP or message.sender == CLIENT:
        return not session.is_ended
    stream = session.standalone_stream.connection if session.standalone_stream and session.id else None
    return bool(
        stream
        and stream.head
        and stream.head.t <= since
        and not (stream.server_end or stream.is_faulted or session.is_ended)
    )


def _check_change_announced(message: Message, since: float) -> Verdict:
    """Check that a change from the listing that was requested at `since` was announced."""
    deadlines, notification = message.exchange.context.deadlines, _LIST_CHANGED_METHODS[message.method]

    notifications = message.session.state(_ChangeNotifications)

    def was_sent() -> bool:
        return notifications.sent_at.get(notification, 0) >= since - deadlines.race

    def check_deferred() -> Verdict:
        if was_sent():
            return OK
        if not _can_announce_change(message, since):
            return None
        feature = message.method.partition("/")[0]
        return Violation(
            f"The result of {message.method} has changed, and no {notification} was sent.",
            spec="" if message.method == ROOTS else f"2026-07-28/server/{feature}#list-changed-notification",
            withdraw_if=was_sent,
        )

    return (
        OK if was_sent() else Later(deadlines.grace, check_deferred) if _can_announce_change(message, since) else None
    )


@rule(
    "list-change-unannounced",
    SHOULD,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method=("tools/list", "prompts/list", "resources/list")),
    spec="2026-07-28/server/tools#list-changed-notification",
    timed=True,
)
def check_list_change_unannounced(message: Message) -> Verdict:
    """A server that declares listChanged announces it when tools, prompts or resources are added or removed.

    Why: Clients trust the flag and do not list again, so they miss new entries and call removed ones.

    Fix: Send the list_changed notification whenever the set changes, or do not declare the flag.

    Legal: A change while no stream for notifications was open, a late notification, a change of order, and other
    credentials.
    """
    listings = get_comparable_listings(message)
    if listings is None or listings[0].entries_digest == listings[1].entries_digest:
        return None
    return _check_change_announced(message, listings[0].started_at)


@rule(
    "tool-order-unstable",
    SHOULD,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method="tools/list"),
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/server/tools#capabilities",
)
def check_tool_order_unstable(message: Message) -> Verdict:
    """The same tools are listed in the same order.

    Why: The listing goes into the model's prompt, and a new order invalidates the prompt cache.

    Fix: Sort the tools, or keep them in the order of registration, identically on every replica.

    Legal: A new order after the set has changed, and other credentials.
    """
    listings = get_comparable_listings(message)
    if listings is None or listings[0].entries_digest != listings[1].entries_digest:
        return None
    if listings[0].order_digest == listings[1].order_digest:
        return OK
    if (
        message.session.state(_ChangeNotifications).sent_at.get(_LIST_CHANGED_METHODS[message.method], 0)
        >= listings[0].started_at
    ):
        return None
    return Violation("Two listings hold the same tools in different orders.")


@dataclass(slots=True)
class _RootsState:
    digest: int | None = None
    requested_at: float = 0.0


@rule(
    "roots-change-unannounced",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=RESULT, method=ROOTS),
    revisions=HANDSHAKE_REVISIONS,
    spec="2025-11-25/client/roots#root-list-changes",
)
def check_roots_change_unannounced(message: Message) -> Verdict:
    """A client that declares listChanged for its roots announces it when they change.

    Why: The server does not ask again, and keeps working in directories that the user has closed.

    Fix: Send notifications/roots/list_changed whenever the roots change, or do not declare the flag.

    Legal: A change of order or of names.
    """
    if message.call is None or type(message.result.get("roots")) is not list:
        return None
    roots_state = message.session.state(_RootsState)
    previous_digest, since = roots_state.digest, roots_state.requested_at
    roots_state.digest = hash(
        frozenset(make_id_key(root.get("uri")) for root in filter_objects(message.result["roots"]))
    )
    roots_state.requested_at = message.call.request.t
    return None if previous_digest in (None, roots_state.digest) else _check_change_announced(message, since)


def _make_cursor_key(message: Message, cursor: object) -> tuple[object, ...]:
    return "cursor", message.session.serial_number, make_id_key(cursor)


def _record_cursor(message: Message) -> None:
    if (cursor := message.result.get("nextCursor")) is not None:
        message.exchange.context.rule_cache.put(_make_cursor_key(message, cursor), True)
        message.session.state(_CursorState).has_issued = True


@dataclass(slots=True)
class _CursorState:
    has_issued: bool = False


_track_issued_cursor = track(on.message(sender=SERVER, kind=RESULT, method=_PAGINATED_METHODS))(_record_cursor)


@rule(
    "cursor-not-issued",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=REQUEST, method=_PAGINATED_METHODS),
    spec="2026-07-28/server/utilities/pagination#implementation-guidelines",
    unless=["params-schema-invalid"],
)
def check_cursor_not_issued(message: Message) -> Verdict:
    """A client sends only cursors that the server issued in this session.

    Why: A cursor is opaque. One that is fabricated, modified or kept from another session fails or skips entries.

    Fix: Omit `cursor` for the first page, and pass each `nextCursor` on unchanged.

    Legal: Using an earlier cursor again. In 2026-07-28 a cursor may come from a cache, so a cursor whose origin was not
    observed is not reported.
    """
    cursor, session, cache = message.params.get("cursor"), message.session, message.exchange.context.rule_cache
    if type(cursor) is not str:
        return None
    if cache.get(_make_cursor_key(message, cursor)):
        return OK
    if (
        message.exchange.is_stateless
        or not session.whole
        or (cache.has_evicted and session.state(_CursorState).has_issued)
    ):
        return None
    return Violation(f"{message.method} has the cursor {show(cursor)}, which the server did not issue in this session.")
