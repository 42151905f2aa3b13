"""Listings that a client knows only in part or in an outdated state, and listings that never end."""

from dataclasses import dataclass, field

from mcp_audit.protocol.revisions import HTTP
from mcp_audit.rules import (
    ADVICE,
    ANY_REVISION,
    CLIENT,
    OK,
    SERVER,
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
from mcp_audit.rules.features.listings import LIST_METHODS
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.traits import SessionTrait
from mcp_audit.wire.jsonrpc import NOTIFICATION, REQUEST, RESULT

_PAGINATION_SPEC = "2026-07-28/server/utilities/pagination#implementation-guidelines"
_LIST_METHOD_BY_USE = {"tools/call": "tools/list", "prompts/get": "prompts/list", "resources/read": "resources/list"}
_LIST_METHOD_BY_NOTIFICATION = {
    f"notifications/{kind}/list_changed": f"{kind}/list" for kind in ("tools", "prompts", "resources")
}
_USE_HOOK = on.message(sender=CLIENT, kind=REQUEST, method=_LIST_METHOD_BY_USE)
_MIN_STALE_SECONDS = 30.0
_MIN_STALE_USE_COUNT = 2
_MAX_TRACKED_CURSORS = 64  # of one listing


@dataclass(slots=True)
class _OpenListings:
    """The listings that the client of a session has yet to continue or repeat, by method."""

    truncated_at: dict[str, float] = field(default_factory=dict)
    changes: dict[str, tuple[float, int]] = field(default_factory=dict)  # the time, and the number of later uses


@dataclass(slots=True)
class _ListRequests:
    """A client's list requests, by method."""

    requested_at: dict[str, float] = field(default_factory=dict)
    paginated_methods: frozenset[str] = frozenset()


def _get_list_requests(session: Session) -> _ListRequests:
    """Without a session ID, a request may be attributed to the wrong client, so all of the server's requests count."""
    return (session.server if session.transport == HTTP and session.id is None else session).state(_ListRequests)


@track(on.message(sender=CLIENT, kind=REQUEST, method=LIST_METHODS))
def _track_list_request(message: Message) -> None:
    requests = _get_list_requests(message.session)
    requests.requested_at[message.method] = message.t
    if message.params.get("cursor") is not None:
        requests.paginated_methods |= {message.method}


@track(on.message(sender=SERVER, kind=RESULT, method=tuple(_LIST_METHOD_BY_USE.values())))
def _track_next_cursor(message: Message) -> None:
    session, cursor = message.session, message.result.get("nextCursor")
    if type(cursor) is str and cursor and message.exchange.request.intent is None:
        session.state(_OpenListings).truncated_at[message.method] = message.t
        session.traits |= SessionTrait.OPEN_LISTING
    elif session.traits & SessionTrait.OPEN_LISTING:
        session.state(_OpenListings).truncated_at.pop(message.method, None)


@track(on.message(sender=SERVER, kind=NOTIFICATION, method=_LIST_METHOD_BY_NOTIFICATION))
def _track_list_changed(message: Message) -> None:
    method, changes = _LIST_METHOD_BY_NOTIFICATION[message.method], message.session.state(_OpenListings).changes
    requested_at = _get_list_requests(message.session).requested_at.get(method)
    if requested_at is None or message.t - requested_at <= message.exchange.context.deadlines.race:
        return  # the client has no listing, or its request may have crossed the notification
    if method not in changes or changes[method][0] <= requested_at:
        changes[method] = message.t, 0
        message.session.traits |= SessionTrait.OPEN_LISTING


@rule("pagination-not-followed", ADVICE, CLIENT, _USE_HOOK, revisions=ANY_REVISION, spec=_PAGINATION_SPEC)
@applies_only_if(SessionTrait.OPEN_LISTING)
def check_pagination_not_followed(message: Message) -> Verdict:
    """A client that uses a paginated listing requests its further pages.

    Why: The entries after the first page are missing, without any error.

    Fix: Repeat the request with `cursor` set to each `nextCursor`, until a page has none.

    Legal: A client that follows a cursor later, and one that uses no entry of that kind.
    """
    session = message.exchange.session
    truncated_at = session.state(_OpenListings).truncated_at
    if not truncated_at or (listed_at := truncated_at.pop(method := _LIST_METHOD_BY_USE[message.method], None)) is None:
        return None
    requests = _get_list_requests(session)

    def is_followed() -> bool:
        return method in requests.paginated_methods

    def check_deferred() -> Verdict:
        if is_followed():
            return OK
        if session.server.last_gap_at >= listed_at:
            return None
        return Violation(
            f"The result of {method} has a nextCursor that the client never followed, so it knows only the first page "
            f"of {method.partition('/')[0]}.",
            group=method,
            withdraw_if=is_followed,
        )

    return Later(message.exchange.context.deadlines.grace, check_deferred, at_stop=True)


@rule(
    "pagination-loop",
    ADVICE,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method=(*LIST_METHODS, "tasks/list")),
    revisions=ANY_REVISION,
    spec=_PAGINATION_SPEC,
)
def check_pagination_loop(message: Message) -> Verdict:
    """A page's nextCursor is not a cursor that was already followed in the same listing.

    Why: A client that follows every cursor requests the same pages indefinitely.

    Fix: Read `params.cursor`, advance it with each page, and omit `nextCursor` from the last page.

    Legal: The same cursors in a later listing, and a page that is requested again.
    """
    if message.call is None or type(cursor := message.call.request.params.get("cursor")) is not str:
        return None
    cache, key = message.exchange.context.rule_cache, ("cursor chain", message.session.serial_number, message.method)
    next_cursor = message.result.get("nextCursor")
    if type(next_cursor) is not str:
        cache.discard(key)
        return OK
    chain: tuple[int, ...] = cache.get(key) or ()  # cursor hashes; the last is the latest nextCursor
    if chain[-1:] != (hash(cursor),):
        chain = (hash(cursor),)
    if hash(next_cursor) in chain:
        cache.discard(key)
        text = f"A page of {message.method} has the nextCursor {show(next_cursor)}, which was already followed."
        return Violation(text, message.call, group=message.method)
    cache.put(key, (*chain[-_MAX_TRACKED_CURSORS:], hash(next_cursor)))
    return None


@rule(
    "list-change-ignored",
    ADVICE,
    CLIENT,
    _USE_HOOK,
    revisions=ANY_REVISION,
    spec="2026-07-28/server/tools#list-changed-notification",
    timed=True,
)
@applies_only_if(SessionTrait.OPEN_LISTING)
def check_list_change_ignored(message: Message) -> Verdict:
    """A client that keeps using a listing requests it again after a list_changed notification.

    Why: New entries stay invisible, and removed or changed ones fail, until the client is restarted.

    Fix: Handle the notification by requesting the listing again.

    Legal: A client that never listed, one that lists again later, and use within 30 s of the notification.
    """
    session = message.exchange.session
    changes = session.state(_OpenListings).changes
    if not changes or (method := _LIST_METHOD_BY_USE[message.method]) not in changes:
        return None
    (changed_at, use_count), requests = changes.pop(method), _get_list_requests(session)

    def has_listed_again() -> bool:
        return requests.requested_at[method] >= changed_at

    if has_listed_again():
        return OK
    if session.server.last_gap_at >= changed_at:
        return None
    if message.t - changed_at < _MIN_STALE_SECONDS or use_count + 1 < _MIN_STALE_USE_COUNT:
        changes[method] = changed_at, use_count + 1
        return None
    return Violation(
        f"The client still sends {message.method} {message.t - changed_at:.0f} s after list_changed, and has not "
        f"repeated {method}.",
        group=method,
        withdraw_if=has_listed_again,
    )
