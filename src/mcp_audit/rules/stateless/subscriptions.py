"""Rules for subscriptions/listen, the only request on which a server sends unsolicited notifications."""

from dataclasses import dataclass

from mcp_audit.protocol.revisions import HTTP, META_PREFIX, METHODS, STDIO
from mcp_audit.rules import (
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Call,
    Exchange,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.combinators import add_hook
from mcp_audit.rules.stateless.clients import STATELESS_REVISIONS
from mcp_audit.rules.stateless.extensions import EVENTS_SPEC
from mcp_audit.wire.headers import SSE
from mcp_audit.wire.jsonrpc import ERROR, NOTIFICATION, REQUEST, RESULT, get_object_at, make_id_key

_SPEC_PAGE = "2026-07-28/basic/patterns/subscriptions"
_LISTEN = "subscriptions/listen"
_ACK = "notifications/subscriptions/acknowledged"
_CANCELLED = "notifications/cancelled"
_SUBSCRIPTION_ID_KEY = META_PREFIX + "subscriptionId"
_FILTERS = {
    "notifications/tools/list_changed": "toolsListChanged",
    "notifications/prompts/list_changed": "promptsListChanged",
    "notifications/resources/list_changed": "resourcesListChanged",
    "notifications/resources/updated": "resourceSubscriptions",
    "notifications/tasks": "taskIds",
    "notifications/events/list_changed": "eventsListChanged",
}
_SERVER_NOTIFICATION = on.message(sender=SERVER, kind=NOTIFICATION)
_LISTEN_RESULT = on.message(sender=SERVER, kind=RESULT, method=_LISTEN)
_MAX_TRACKED_SUBSCRIPTIONS = 32  # per client group


@dataclass(slots=True)
class _Subscription:
    acknowledged_at: float | None = None
    granted_filters: frozenset[str] = frozenset()
    is_ended: bool = False  # the server sent a cancellation


class _Subscriptions:
    """State of a session: the tracked subscriptions. A call that is absent from `by_call` is not tracked."""

    def __init__(self) -> None:
        self.by_call: dict[Call, _Subscription] = {}


def get_listen_call(exchange: Exchange) -> Call | None:
    return exchange.calls[0] if exchange.calls and exchange.calls[0].method == _LISTEN else None


def _get_subscription(exchange: Exchange) -> _Subscription | None:
    call = get_listen_call(exchange)
    return exchange.session.state(_Subscriptions).by_call.get(call) if call else None


def _is_stream_intact(call: Call) -> bool:
    exchange = call.exchange
    return call.status == "pending" and not (exchange.server_end or exchange.is_faulted or exchange.has_gap)


def is_subscribed_since(message: Message, notification: str, timestamp: float) -> bool:
    """Return whether the client of `message` has been subscribed to `notification` continuously since `timestamp`."""
    return any(
        _FILTERS.get(notification) in subscription.granted_filters
        and (subscription.acknowledged_at or timestamp) < timestamp
        and _is_stream_intact(call)
        for call, subscription in message.session.state(_Subscriptions).by_call.items()
        if not subscription.is_ended
    )


@track(on.message(sender=CLIENT, kind=REQUEST, method=_LISTEN), revisions=STATELESS_REVISIONS)
def _track_subscription_open(message: Message) -> None:
    state = message.session.state(_Subscriptions)
    state.by_call = {call: subscription for call, subscription in state.by_call.items() if call.status == "pending"}
    if message.call is not None and len(state.by_call) < _MAX_TRACKED_SUBSCRIPTIONS and len(message.raw) < 1 << 16:
        state.by_call[message.call] = _Subscription()


@track(on.close(role="call"), revisions=STATELESS_REVISIONS)
def _track_subscription_close(exchange: Exchange) -> None:
    if call := get_listen_call(exchange):
        exchange.session.state(_Subscriptions).by_call.pop(call, None)


@track(on.message(sender=SERVER, method=(_ACK, _CANCELLED)), revisions=STATELESS_REVISIONS)
def _track_subscription_status(message: Message) -> None:
    if (subscription := _get_subscription(message.exchange)) is None:
        return
    if message.method == _CANCELLED:
        subscription.is_ended = True
    elif subscription.acknowledged_at is None:
        granted_filters = get_object_at(message.params, "notifications")
        subscription.acknowledged_at, subscription.granted_filters = (
            message.t,
            frozenset(filter_name for filter_name in _FILTERS.values() if granted_filters.get(filter_name)),
        )


@add_hook(_LISTEN_RESULT)
@rule(
    "subscription-ack-not-first",
    MUST,
    SERVER,
    _SERVER_NOTIFICATION,
    revisions=STATELESS_REVISIONS,
    spec=f"{_SPEC_PAGE}#acknowledgment",
    unless=["log-not-requested"],
)
def check_subscription_ack_not_first(message: Message) -> Verdict:
    """The first message of a subscription is its acknowledgement.

    Why: Clients wait for it before they return from `listen`, and it lists the notifications that the server accepted.

    Fix: Send notifications/subscriptions/acknowledged at once, and flush it.

    Legal: A late acknowledgement, an error in response to the request, SSE comments, and on stdio the messages of other
    requests.
    """
    subscription = _get_subscription(message.exchange)
    if subscription is None or message.exchange.has_gap:
        return None
    if subscription.acknowledged_at is not None:
        return OK
    description = show(message.method) if message.kind == NOTIFICATION else "its result"
    return Violation(f"A subscription has {description} before any acknowledgement.")


@check_subscription_ack_not_first.register_check(on.waiting(sender=CLIENT, method=_LISTEN))
def _check_acknowledgement_timeout(call: Call) -> Verdict:
    exchange, subscription = call.exchange, _get_subscription(call.exchange)
    if subscription is None or subscription.acknowledged_at is not None or not _is_stream_intact(call):
        return None
    is_accepted = exchange.server.is_stateless if exchange.session.transport == STDIO else exchange.media == SSE
    started_at = exchange.head.t if exchange.head else call.request.t
    timeout_seconds = exchange.context.deadlines.reconnect
    if (
        not is_accepted
        or not exchange.session.is_timed
        or exchange.session.is_ended
        or exchange.context.now - started_at <= timeout_seconds
    ):
        return None
    return Violation(
        f"A subscription has no acknowledgement after {timeout_seconds:g} s.",
        withdraw_if=lambda: (
            subscription.acknowledged_at is not None or (call.response is not None and call.response.kind == ERROR)
        ),
    )


@add_hook(_LISTEN_RESULT)
@rule(
    "subscription-id-wrong",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=NOTIFICATION, method=(_ACK, *(_FILTERS.keys() & METHODS), on.OTHER)),
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/basic/index#_meta",
)
def check_subscription_id_wrong(message: Message) -> Verdict:
    """Each message of a subscription carries the ID of the request that opened it, as subscriptionId in `_meta`.

    Why: Clients route notifications by this ID, and discard those that match no subscription.

    Fix: Copy the request's ID, with its type, to `io.modelcontextprotocol/subscriptionId`.

    Legal: On stdio, the progress and logs of other requests.
    """
    call, session = get_listen_call(message.exchange), message.session
    if (
        call is not None
        and _SUBSCRIPTION_ID_KEY in message.meta
        and message.meta[_SUBSCRIPTION_ID_KEY] == call.request.id
    ):
        return OK
    if call is None:
        if message.method != _ACK and message.method not in _FILTERS and message.kind == NOTIFICATION:
            return None
        subscriptions = session.state(_Subscriptions).by_call
        if session.transport != STDIO or not session.whole or not subscriptions:
            return None
        if any(
            make_id_key(message.meta.get(_SUBSCRIPTION_ID_KEY)) == other.key for other in subscriptions
        ):  # that subscription has just ended
            return None
        for subscription in (
            subscriptions.values() if message.method == _ACK else ()
        ):  # avoid a second finding for its absence
            subscription.acknowledged_at = subscription.acknowledged_at or message.t
    return _report_subscription_id(message, call)


@check_subscription_id_wrong.register_check(on.message(sender=SERVER, kind=NOTIFICATION, method=on.OTHER))
def _check_event_stream_id(message: Message) -> Verdict:
    """Check that a notification of events/stream carries the ID of that request as its subscriptionId."""
    if not message.method.startswith("notifications/events/") or message.method in _FILTERS:
        return None
    is_stdio = message.session.transport == STDIO
    calls = message.session.calls.values() if is_stdio else message.exchange.calls
    streams = [call for call in calls if call.method == "events/stream"]
    if not streams:
        return None
    if any(call.request.id == message.meta.get(_SUBSCRIPTION_ID_KEY) for call in streams):
        return OK
    if is_stdio and _SUBSCRIPTION_ID_KEY in message.meta:  # the ID may belong to a stream that has just ended
        return None
    return _report_subscription_id(message, streams[0], f"{EVENTS_SPEC}#event-delivery")


def _report_subscription_id(message: Message, call: Call | None, spec: str = "") -> Violation:
    subject = "The result" if message.kind == RESULT else show(message.method)
    if _SUBSCRIPTION_ID_KEY not in message.meta:
        return Violation(f"{subject} has no subscriptionId.", call, spec=spec)
    text = (
        f"{subject} has the subscriptionId {show(message.meta[_SUBSCRIPTION_ID_KEY])}, which is not its request's ID."
    )
    return Violation(text, call, spec=spec)


@rule(
    "subscription-filter-violated",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=NOTIFICATION, method=(*(_FILTERS.keys() & METHODS), on.OTHER)),
    revisions=STATELESS_REVISIONS,
    spec=f"{_SPEC_PAGE}#opening-a-stream",
    unless=["subscription-id-wrong"],
)
def check_subscription_filter_violated(message: Message) -> Verdict:
    """A subscription delivers only the notification types that its filter requested.

    Why: The client receives unrequested traffic, and may learn of changes that are irrelevant to it.

    Fix: Keep each subscription's filter, and test every notification against it.

    Legal: Updates of any resource if at least one is subscribed to, since it may be a sub-resource, and types from
    unofficial extensions.
    """
    if message.method not in _FILTERS:
        return None
    call, session = get_listen_call(message.exchange), message.session
    if call is None:
        if session.transport != STDIO or not session.whole or session.state(_Subscriptions).by_call:
            return None
        return Violation(
            f"{message.method} was sent to a client that has no subscription.",
            fix="Send this notification only on a subscriptions/listen stream that asked for it.",
        )
    if get_object_at(call.request.params, "notifications").get(_FILTERS[message.method]):
        return OK
    return Violation(f"{message.method} was sent on a subscription that did not ask for it.", call)


@rule(
    "subscription-end-unannounced",
    SHOULD,
    SERVER,
    on.end(role="call", status=200, media=SSE, by="server"),
    revisions=STATELESS_REVISIONS,
    transports=[HTTP],
    spec=f"{_SPEC_PAGE}#graceful-closure",
    unless=["sse-stream-broken"],
)
def check_subscription_end_unannounced(exchange: Exchange) -> Verdict:
    """A server ends a subscription with a result or a cancellation.

    Why: Otherwise the client cannot distinguish a shutdown from a broken connection, and reconnects needlessly.

    Fix: Respond to the subscriptions/listen request before closing its stream.

    Legal: A connection that breaks, and one that the client closes.
    """
    call, subscription = get_listen_call(exchange), _get_subscription(exchange)
    if (
        call is None
        or subscription is None
        or exchange.has_gap
        or not (exchange.server_end and exchange.server_end.is_clean)
    ):
        return None
    if call.response is not None or subscription.is_ended:
        return OK
    return Violation("The server closed a subscription with neither a result nor a cancellation.")


@rule(
    "server-cancel-misused",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=NOTIFICATION, method=_CANCELLED),
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/basic/patterns/cancellation#behavior-requirements",
)
def check_server_cancel_misused(message: Message) -> Verdict:
    """A server sends a cancellation only to end a subscription.

    Why: The server has no requests of its own to cancel. The client ignores the message and keeps waiting.

    Fix: End any other request with a result or an error.

    Legal: Cancellations in a session that began with `initialize`.
    """
    call, request_id, session = get_listen_call(message.exchange), message.params.get("requestId"), message.session
    if call is not None and call.key == make_id_key(request_id):
        return OK
    subscriptions = session.state(_Subscriptions).by_call
    if any(other.key == make_id_key(request_id) for other in subscriptions):
        return None
    if session.transport == STDIO and not session.whole:
        return None
    return Violation(f"The server cancelled the id {show(request_id)}, which is not that of a subscription.")
