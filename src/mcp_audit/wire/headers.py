"""Parsing and normalization of HTTP headers."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Final

# Names are lower-case. Repeated headers are joined with ", ", except Set-Cookie, which is joined with a newline.
type Headers = dict[str, str]

JSON: Final = "application/json"
SSE: Final = "text/event-stream"

SESSION_ID_HEADER: Final = "mcp-session-id"
VERSION_HEADER: Final = "mcp-protocol-version"
LAST_EVENT_ID_HEADER: Final = "last-event-id"

BODILESS_STATUSES: Final = (204, 304)  # statuses that never have a body, regardless of their headers


def fold_headers(fields: Iterable[tuple[str, str]]) -> Headers:
    """Return `fields` as a mapping with lower-case names, in which repeated headers are joined."""
    headers: Headers = {}
    for name, value in fields:
        name, value = name.lower(), value.strip(" \t")
        if name in headers:
            value = headers[name] + ("\n" if name == "set-cookie" else ", ") + value
        headers[name] = value
    return headers


def fold_raw_headers(fields: Iterable[tuple[bytes, bytes]]) -> Headers:
    return fold_headers((name.decode("latin-1"), value.decode("latin-1")) for name, value in fields)


def unfold_headers(headers: Headers) -> list[tuple[str, str]]:
    return [(name, line) for name, value in headers.items() for line in value.split("\n")]


def remove_framing_headers(headers: Headers) -> Headers:
    return {name: value for name, value in headers.items() if name not in ("content-length", "transfer-encoding")}


@lru_cache(256)
def parse_media_type(content_type: str) -> str:
    """Return the lower-case media type without parameters: `text/html` for `Text/HTML; charset=x`."""
    return content_type.partition(";")[0].strip().lower()


@lru_cache(256)
def parse_accepted_values(header: str) -> frozenset[str]:
    """Return the values that an Accept or Accept-Encoding header lists, without their parameters."""
    return frozenset(parse_media_type(item) for item in header.split(",")) - {""}
