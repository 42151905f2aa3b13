"""Tracks a listing across its pages."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import reduce

from mcp_audit.rules import SERVER, Exchange, Message, on, track
from mcp_audit.rules.features.inputs import filter_objects
from mcp_audit.wire.jsonrpc import RESULT, make_id_key

# The member that contains each method's entries, and the field that identifies an entry.
LIST_METHODS = {
    "tools/list": ("tools", "name"),
    "prompts/list": ("prompts", "name"),
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}


@dataclass(frozen=True, slots=True)
class Pagination:
    """Digests of a listing, accumulated from its first page."""

    started_at: float
    credentials_hash: int
    scope: str | None  # the cacheScope of its first page
    entries_digest: int = 0  # the same for the same entries in any order
    order_digest: int = 0
    page_count: int = 0
    next_cursor: Hashable | None = None  # None once the listing is complete
    ended_at: float = 0.0


class _SessionListings:
    """The listings of a session, by method."""

    __slots__ = ("latest", "previous")

    def __init__(self) -> None:
        self.latest: dict[str, Pagination] = {}
        self.previous: dict[str, Pagination] = {}  # the last complete listing before the latest


def hash_credentials(exchange: Exchange) -> int:
    return hash(tuple(map(exchange.request.headers.get, ("authorization", "cookie", "x-api-key"))))


def get_pagination(message: Message) -> Pagination | None:
    """Return the listing whose latest page is `message`, or None if its first page was not observed."""
    return message.session.state(_SessionListings).latest.get(message.method)


def get_comparable_listings(message: Message) -> tuple[Pagination, Pagination] | None:
    """Return the previous listing and the listing that `message` completes, or None if they are not comparable."""
    previous, latest = message.session.state(_SessionListings).previous.get(message.method), get_pagination(message)
    if (
        previous is None
        or latest is None
        or latest.next_cursor is not None
        or previous.credentials_hash != latest.credentials_hash
    ):
        return None
    return previous, latest


@track(on.message(sender=SERVER, kind=RESULT, method=LIST_METHODS))
def _track_page(message: Message) -> None:
    listings, method, result = message.session.state(_SessionListings), message.method, message.result
    pagination = listings.latest.pop(method, None)
    if pagination is not None and pagination.next_cursor is None:
        listings.previous[method] = pagination
    entries_member, identifier = LIST_METHODS[method]
    if message.call is None or type(result.get(entries_member)) is not list:
        return
    request = message.call.request
    if (cursor := request.params.get("cursor")) is None:
        scope = result.get("cacheScope")
        pagination = Pagination(
            request.t, hash_credentials(request.exchange), scope if scope in ("public", "private") else None
        )
    elif pagination is None or pagination.next_cursor != make_id_key(cursor):
        return
    keys = [hash((make_id_key(entry.get(identifier)),)) for entry in filter_objects(result[entries_member])]
    next_cursor = result.get("nextCursor")
    listings.latest[method] = replace(
        pagination,
        entries_digest=pagination.entries_digest + sum(keys),
        order_digest=reduce(lambda digest, key: hash((digest, key)), keys, pagination.order_digest),
        page_count=pagination.page_count + 1,
        next_cursor=None if next_cursor is None else make_id_key(next_cursor),
        ended_at=message.t,
    )
