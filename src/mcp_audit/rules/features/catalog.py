"""The tools that were listed to each client. Sessions store only digests, so equal listings are stored once."""

import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from mcp_audit.protocol.model import NEVER, Exchange, Message
from mcp_audit.rules import SERVER, on, track
from mcp_audit.wire.jsonrpc import RESULT, JsonObject

_MAX_CATALOG_BYTES = 16 << 20  # of all pages, as JSON
_PAGE_OVERHEAD_BYTES = 200
_MAX_LISTING_PAGES = 200  # of one listing
_TOOL_LIST_HOOK = on.message(sender=SERVER, kind=RESULT, method="tools/list")


@dataclass(slots=True, eq=False)
class Page:
    """The tools of one tools/list result."""

    digest: int
    size_bytes: int
    may_have_references: bool  # its JSON contains `$ref`
    tools: Any  # the `tools` member, unvalidated
    tools_with_name: list[JsonObject]  # including duplicates
    by_name: dict[str, JsonObject]  # without the names that have conflicting definitions
    _derived: dict[Callable[[Page], Any], Any] = field(default_factory=dict)

    def get_derived[V](self, function: Callable[[Page], V]) -> V:
        """Return `function(self)`, computed once for all sessions that share this page."""
        if function not in self._derived:
            self._derived[function] = function(self)
        value: V = self._derived[function]
        return value


class _PageStore:
    def __init__(self) -> None:
        self._pages: OrderedDict[int, Page] = OrderedDict()
        self._size_bytes = 0
        self._latest: tuple[Any, Page] | None = None  # several rules query the same message consecutively

    def get(self, digest: int) -> Page | None:
        return self._pages.get(digest)

    def find_page(self, listing: Listing, name: str) -> Page | None:
        """Return the latest page of `listing` that contains the tool `name`, or None."""
        for digest in listing.page_digests[::-1]:
            if (page := self._pages.get(digest)) is not None and name in page.by_name:
                return page
        return None

    def add(self, message: Message) -> Page:
        """Return the page of `message`. If it is already stored, `message` shares its tools from now on."""
        tools = message.result.get("tools")
        if self._latest is not None and self._latest[0] is tools:
            return self._latest[1]
        text = to_canonical_json(tools)
        page = self._pages.get(hash(text))
        if page is None:
            page = self._pages[hash(text)] = _make_page(text, tools)
            self._size_bytes += page.size_bytes
        elif type(tools) is list and (b"null" not in text or tools == page.tools):  # orjson also writes 1e999 as null
            # Free the duplicate now. Its message is in a reference cycle, and the collector would traverse every tool.
            tools = message.result["tools"] = page.tools
        self._pages.move_to_end(page.digest)
        while self._size_bytes > _MAX_CATALOG_BYTES and len(self._pages) > 1:
            self._size_bytes -= self._pages.popitem(last=False)[1].size_bytes
        self._latest = tools, page
        return page


@dataclass(slots=True)
class Listing:
    """The latest tool listing that a session received or a server sent."""

    page_digests: tuple[int, ...] = ()
    listed_at: float = 0.0
    changed_at: float = 0.0  # a listing differed from the one before
    announced_at: float = 0.0  # the server sent notifications/tools/list_changed


def to_canonical_json(value: Any) -> bytes:
    """Serialize `value` with sorted keys, so that equal JSON values give equal bytes."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:  # a lone surrogate, or a huge integer
        return json.dumps(value, sort_keys=True).replace("Infinity", "1e999").encode()


def get_page(message: Message) -> Page:
    """Return the page in the tools/list result `message`."""
    return message.exchange.context.state(_PageStore).add(message)


def find_tool(exchange: Exchange, name: object) -> JsonObject | None:
    """Return the tool `name` as listed to this client, or None if it was not observed or may have changed since."""
    page = find_page_with_tool(exchange, name)
    return page.by_name[name] if page is not None and type(name) is str else None


def find_page_with_tool(exchange: Exchange, name: object) -> Page | None:
    """Return the page from which `find_tool` reads the definition of `name`, or None."""
    session_listing = exchange.session.state(Listing)
    if not session_listing.page_digests or type(name) is not str or session_listing.changed_at > exchange.request.t:
        return None
    last_gap_at = exchange.session.last_gap_at  # the gap may contain a listing or a list_changed notification
    if last_gap_at != NEVER and not last_gap_at < session_listing.listed_at <= exchange.request.t:
        return None
    store = exchange.context.state(_PageStore)
    page, server_listing = store.find_page(session_listing, name), exchange.session.server.state(Listing)
    if (
        page is not None and server_listing.page_digests != session_listing.page_digests
    ):  # another client may have received a later definition
        server_page = store.find_page(server_listing, name)
        if server_page is not None and server_page is not page and server_page.by_name[name] != page.by_name[name]:
            return None
    return page


def _make_page(text: bytes, tools: Any) -> Page:
    tools_with_name = (
        [tool for tool in tools if type(tool) is dict and type(tool.get("name")) is str] if type(tools) is list else []
    )
    by_name = {tool["name"]: tool for tool in tools_with_name}
    for tool in tools_with_name:
        if by_name.get(tool["name"], tool) != tool:
            del by_name[tool["name"]]
    return Page(hash(text), len(text) + _PAGE_OVERHEAD_BYTES, b"$ref" in text, tools, tools_with_name, by_name)


@track(_TOOL_LIST_HOOK)
def _track_tool_list(message: Message) -> None:
    session_listing, call = message.session.state(Listing), message.call
    if call is None or call.request.t < session_listing.announced_at:  # it raced list_changed, so the list may be stale
        return
    digest = get_page(message).digest
    for listing in (session_listing, message.exchange.server.state(Listing)):
        if call.request.params.get("cursor") is None:
            if listing.page_digests and listing.page_digests[0] != digest:
                listing.changed_at = message.t
            listing.page_digests = (digest,)
        elif digest not in listing.page_digests:
            listing.page_digests = (*listing.page_digests[-_MAX_LISTING_PAGES:], digest)
        listing.listed_at = message.t


@track(on.message(sender=SERVER, method="notifications/tools/list_changed"))
def _track_list_changed(message: Message) -> None:
    session_listing = message.session.state(Listing)
    if session_listing.page_digests:
        session_listing.changed_at = message.t
    session_listing.page_digests, session_listing.announced_at = (), message.t
