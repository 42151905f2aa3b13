"""Cookies, by which load balancers keep a session on one replica."""

import math
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz

from mcp_audit.protocol.revisions import HTTP, V2025_03, V2025_11, get_revisions_between
from mcp_audit.rules import ADVICE, CLIENT, OK, Exchange, Verdict, Violation, on, rule, show, track
from mcp_audit.rules.http.predicates import ENDPOINT_ROLES, is_client_identified
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.traits import HeadTrait, SessionTrait

_MAX_COOKIE_COUNT = 16
_MAX_NAME_CHARS = 100
_CLOCK_SKEW_SECONDS = 60.0
_INITIALIZED = "notifications/initialized"


@dataclass(slots=True)
class _CookieJar:
    required_from: dict[str, float] = field(default_factory=dict)  # by name: since when the client has the cookie
    expires: dict[str, float] = field(default_factory=dict)  # only for cookies whose Set-Cookie was observed


def _parse_expiry(attributes: list[str], now: float) -> float:
    values = {name.strip().lower(): value.strip() for name, _, value in (item.partition("=") for item in attributes)}
    try:
        if "max-age" in values:
            return now + int(values["max-age"])
        if "expires" in values:
            date = parsedate_tz(values["expires"])
            return mktime_tz(date) - _CLOCK_SKEW_SECONDS if date else now
    except ValueError, OverflowError:
        return now
    return math.inf


@track(on.head(), transports=[HTTP])
@applies_only_if(HeadTrait.SET_COOKIE)
def _track_set_cookie(exchange: Exchange) -> None:
    if exchange.head is None or (lines := exchange.head.headers.get("set-cookie")) is None:
        return
    jar = exchange.session.state(_CookieJar)
    for line in lines.split("\n"):
        pair, *attributes = line.split(";")
        name = pair.partition("=")[0].strip()[:_MAX_NAME_CHARS]
        if name in jar.expires or name in jar.required_from or len(jar.expires) < _MAX_COOKIE_COUNT:
            jar.expires[name] = _parse_expiry(attributes, exchange.head.t)


@rule(
    "cookie-dropped",
    ADVICE,
    CLIENT,
    on.request(role=ENDPOINT_ROLES),
    revisions=get_revisions_between(V2025_03, V2025_11),
    transports=[HTTP],
    spec="2025-11-25/basic/transports#streamable-http",
)
@applies_only_if(HeadTrait.COOKIE, SessionTrait.COOKIE_SENT)
def check_cookie_dropped(exchange: Exchange) -> Verdict:
    """A client that sends a cookie sends it with every request of the session.

    Why: A load balancer that routes by the cookie sends the request to another replica, which lacks the session.

    Fix: Make the POSTs, GETs and DELETE with one HTTP client, so that they share its cookies.

    Legal: A client that never sends cookies, a cookie that has expired or was removed, and another client.
    """
    request = exchange.request
    header, jar = request.headers.get("cookie"), exchange.session.state(_CookieJar)
    if (header is None and not jar.required_from) or not is_client_identified(exchange):
        return None
    exchange.session.traits |= SessionTrait.COOKIE_SENT
    pairs = (header or "").replace(",", ";").split(";")  # HTTP/2 may send one line for each cookie
    sent_names = dict.fromkeys(pair.partition("=")[0].strip()[:_MAX_NAME_CHARS] for pair in pairs if "=" in pair)
    # A cookie that is first sent in mid-session may be too new for a request that started at the same time.
    is_handshake = exchange.role == "initialize" or [message.method for message in exchange.messages] == [_INITIALIZED]
    for name in sent_names:
        if len(jar.required_from) < _MAX_COOKIE_COUNT:
            jar.required_from.setdefault(name, request.t + (0 if is_handshake else exchange.context.deadlines.race))
    for name, required_since in jar.required_from.items():
        # The expiry is unknown if Set-Cookie was not observed, so then only a non-POST request counts.
        expires = jar.expires.get(name, math.inf if request.http_method != "POST" else 0)
        if name not in sent_names and required_since <= request.t < expires and exchange.session.id is not None:
            return Violation(f"A {request.http_method} lacks the cookie {show(name)}, which earlier requests carried.")
        if name not in sent_names and request.http_method == "POST":
            jar.expires.setdefault(name, 0)
    return OK
