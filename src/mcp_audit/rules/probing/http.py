"""Atypical HTTP requests: untrusted origins, invalid tokens, unsupported methods and other media types."""

import ipaddress
import re
from functools import lru_cache
from urllib.parse import urlsplit

from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, V2025_03, V2025_11, get_revisions_between
from mcp_audit.rules import ADVICE, MUST, OK, SERVER, Exchange, Verdict, Violation, on, rule, show
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.probing import intents
from mcp_audit.rules.probing.response_checks import EVALUATED_STATUSES, REJECTION_STATUSES, include_unknown_revision
from mcp_audit.rules.traits import HeadTrait
from mcp_audit.wire.headers import JSON, SESSION_ID_HEADER, SSE, parse_accepted_values, parse_media_type

_MCP_ROLES = ("initialize", "call", "notify", "listen", "resume", "delete")
_ORIGIN_SPEC = "2026-07-28/basic/transports/streamable-http#security--endpoint"
# Matches the host names that Origin tests use and no real site has. Any other origin may be on a server's allowlist.
_UNTRUSTED_ORIGIN = re.compile(r"(\.invalid|[/.](evil|attacker)\.(com|test|example(\.(com|net|org))?))(:\d+)?$")
_ZERO_QUALITY = re.compile(r";\s*q\s*=\s*0(\.0*)?\s*(;|$)", re.IGNORECASE)


def _get_untrusted_origin(exchange: Exchange) -> str | None:
    origin = exchange.request.headers.get("origin")
    return origin if origin is not None and _UNTRUSTED_ORIGIN.search(origin[-300:]) else None


def _is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


@include_unknown_revision
@rule(
    "origin-not-validated",
    MUST,
    SERVER,
    on.head(role=_MCP_ROLES, status=(*on.SUCCESS_STATUSES, 400, 403)),
    transports=[HTTP, LEGACY_SSE],
    spec=_ORIGIN_SPEC,
)
@applies_only_if(HeadTrait.ORIGIN)
def check_origin_not_validated(exchange: Exchange) -> Verdict:
    """A server rejects a request from an untrusted Origin.

    Why: Otherwise any web page that the user opens can call the server's tools, by way of DNS rebinding.

    Fix: If a request has an Origin header, compare it with an allowlist, and return 403 if it is not listed.

    Legal: No Origin, an origin that may be on the server's allowlist, and a public server whose CORS headers allow it.
    """
    if "origin" not in exchange.request.headers or (origin := _get_untrusted_origin(exchange)) is None:
        return None
    if exchange.status >= 400:
        return OK
    is_allowed = exchange.reply_headers.get("access-control-allow-origin") in ("*", origin)
    if is_allowed and not _is_local(exchange.request.url):
        return None
    return Violation(f"A request with Origin {show(origin)} was served with HTTP {exchange.status}.")


@rule(
    "origin-rejection-not-403",
    MUST,
    SERVER,
    on.head(role=_MCP_ROLES, status=REJECTION_STATUSES - {421} | {403}),
    revisions=get_revisions_between(V2025_11),
    transports=[HTTP],
    spec=_ORIGIN_SPEC,
)
def check_origin_rejection_not_403(exchange: Exchange) -> Verdict:
    """A request that is rejected for its Origin gets HTTP 403.

    Why: Clients interpret 400, 404 and 405 as an older server or an expired session, and retry needlessly.

    Fix: Return 403. The body may contain a JSON-RPC error without an ID.

    Legal: Any 4xx before 2025-11-25, a 401, and a rejection of the Host header or of another part of the request.
    """
    request = exchange.request
    if (origin := _get_untrusted_origin(exchange)) is None:
        return None
    if exchange.status == 403:
        return OK
    untrusted_host = _UNTRUSTED_ORIGIN.search("/" + request.headers.get("host", urlsplit(request.url).netloc))
    if untrusted_host or exchange.violated_rule_ids or (request.intent is None and exchange.status != 400):
        return None
    return Violation(f"A request with Origin {show(origin)} was rejected with HTTP {exchange.status}, not 403.")


@rule(
    "invalid-token-not-401",
    MUST,
    SERVER,
    on.head(intent=intents.BAD_TOKEN, status=EVALUATED_STATUSES - {400, 404} | {401, 403}),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP, LEGACY_SSE],
    spec="2026-07-28/basic/authorization/index#token-handling",
)
def check_invalid_token_not_401(exchange: Exchange) -> Verdict:
    """A request that needs authorization gets HTTP 401 if its token is missing or invalid, even in an active session.

    Why: Serving the request bypasses authorization, and any other status stops the client from getting a new token.

    Fix: Verify the token on every request. A session ID is no proof of identity.

    Legal: Public methods, servers with a scheme of their own, 400 for a malformed header, and 403 for lack of scope.
    """
    if exchange.status == 401:
        return OK
    if "insufficient_scope" in exchange.reply_headers.get("www-authenticate", ""):
        return None
    token = "an invalid token" if "authorization" in exchange.request.headers else "no token"
    return Violation(f"A request with {token} got HTTP {exchange.status}, not 401.")


@lru_cache(256)
def _accepts_media_type(accept: str, media: str) -> bool:
    """Return whether the most specific range in `accept` that matches `media` allows it."""
    ranges = {parse_media_type(item): _ZERO_QUALITY.search(item) is None for item in accept.split(",")}
    return next((ranges[name] for name in (media, media.partition("/")[0] + "/*", "*/*") if name in ranges), False)


@rule(
    "accept-negotiation-wrong",
    ADVICE,
    SERVER,
    on.head(role=("call", "initialize"), status=on.SUCCESS_STATUSES, media=(JSON, SSE)),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec="2026-07-28/basic/transports/streamable-http#sending-messages",
)
@fails_only_if(HeadTrait.UNUSUAL_ACCEPT)
def check_accept_negotiation_wrong(exchange: Exchange) -> Verdict:
    """A server responds in a media type that the POST's Accept header allows, and supports wildcards.

    Why: The client cannot parse a media type that it excluded, and many HTTP libraries send `*/*` by default.

    Fix: Match Accept as HTTP does, wildcards included. Return 406 if no supported type is acceptable.

    Legal: 400 or 406 for an Accept that lacks one of the two types, and a response in the listed type.
    """
    accept = exchange.request.headers.get("accept")
    if not accept or _accepts_media_type(accept, exchange.media):
        return OK
    return Violation(f"The response is {exchange.media}, which Accept {show(accept)} excludes.", group="excluded type")


@check_accept_negotiation_wrong.register_check(on.head(role=("call", "initialize", "notify"), status=406))
def _check_wildcard_rejection(exchange: Exchange) -> Verdict:
    accept = exchange.request.headers.get("accept", "")
    if parse_accepted_values(accept) >= {JSON, SSE} or not (
        _accepts_media_type(accept, JSON) and _accepts_media_type(accept, SSE)
    ):
        return None
    return Violation(f"Accept {show(accept)} covers both media types, yet got HTTP 406.", group="wildcard")


@include_unknown_revision
@rule(
    "unsupported-http-method-not-405",
    ADVICE,
    SERVER,
    on.head(role="other", status=EVALUATED_STATUSES),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec="2026-07-28/basic/transports/streamable-http",
)
def check_unsupported_http_method_not_405(exchange: Exchange) -> Verdict:
    """PUT and PATCH on the MCP endpoint get HTTP 405.

    Why: A gateway that guards only POST is bypassed if PUT works too, and a 404 indicates an expired session.

    Fix: Route only POST, GET and DELETE, and reject other methods with 405 and an Allow header.

    Legal: 401 and 403, OPTIONS and HEAD, and 400 or 404 for a request without an active session.
    """
    request, session = exchange.request, exchange.session
    if request.http_method not in ("PUT", "PATCH"):
        return None
    if exchange.status == 405:
        return OK
    if SESSION_ID_HEADER in request.headers:
        has_active_session = session.negotiated_at is not None and not session.is_ended
    else:
        has_active_session = exchange.is_stateless or (
            session.negotiated_at is not None and not exchange.server.has_issued_session_id
        )
    if exchange.status in (400, 404) and not has_active_session:
        return None
    return Violation(f"{request.http_method} got HTTP {exchange.status}, not 405.")


@rule(
    "concurrent-posts-rejected",
    ADVICE,
    SERVER,
    on.head(intent=intents.CONCURRENT, status=EVALUATED_STATUSES),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec="2026-07-28/basic/transports/streamable-http#sending-messages",
)
def check_concurrent_posts_rejected(exchange: Exchange) -> Verdict:
    """A server accepts concurrent POSTs from one client.

    Why: Agents call tools in parallel, and a client must be able to respond or cancel while a call runs.

    Fix: Give each POST its own response, and do not limit a session to a single request or stream.

    Legal: 429 and 503, a mix of JSON and SSE responses, and the rejection of a second standalone GET.
    """
    if exchange.status < 300:
        return OK
    return Violation(
        f"A request that succeeds alone got HTTP {exchange.status} while others were in flight.",
        spec="" if exchange.is_stateless else "2025-11-25/basic/transports#multiple-connections",
    )
