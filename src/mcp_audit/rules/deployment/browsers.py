"""CORS, without which a client in a browser cannot use a server."""

from urllib.parse import urlsplit

from mcp_audit.protocol.revisions import HTTP, V2025_03, get_revisions_between
from mcp_audit.rules import ADVICE, OK, SERVER, Exchange, Verdict, Violation, on, rule, show
from mcp_audit.wire.headers import LAST_EVENT_ID_HEADER, SESSION_ID_HEADER, parse_accepted_values


def _allows_foreign_origin(exchange: Exchange) -> bool:
    request = exchange.request
    origin = request.headers.get("origin")
    if origin is None or request.headers.get("sec-fetch-site") == "same-origin":
        return False
    url = urlsplit(request.url)
    if origin in (f"{url.scheme}://{url.netloc}", f"{url.scheme}://{request.headers.get('host')}"):
        return False
    return exchange.reply_headers.get("access-control-allow-origin") in ("*", origin)


def _find_unlisted_headers(exchange: Exchange, header: str, names: list[str]) -> list[str]:
    listed = parse_accepted_values(exchange.reply_headers.get(header, ""))
    if "*" in listed and "cookie" not in exchange.request.headers:  # with credentials, a wildcard is a literal name
        return []
    return [name for name in names if name not in listed]


@rule(
    "cors-blocks-client",
    ADVICE,
    SERVER,
    on.head(role="initialize", status=on.SUCCESS_STATUSES),
    revisions=(*get_revisions_between(V2025_03), None),  # a preflight has no revision
    transports=[HTTP],
    spec="https://fetch.spec.whatwg.org/#http-cors-protocol",
)
def check_cors_blocks_client(exchange: Exchange) -> Verdict:
    """A server that allows another origin also lets it read and send the MCP headers.

    Why: The browser hides the session ID from the client, or blocks its requests, while non-browser clients
    work.

    Fix: List `Mcp-Session-Id` in Access-Control-Expose-Headers, and every `Mcp-` header and `Last-Event-ID` in
    Access-Control-Allow-Headers.

    Legal: Requests without an Origin or from the same origin, an origin that is rejected, and a wildcard without
    cookies.
    """
    if SESSION_ID_HEADER not in exchange.reply_headers or not _allows_foreign_origin(exchange):
        return None
    if not _find_unlisted_headers(exchange, "access-control-expose-headers", [SESSION_ID_HEADER]):
        return OK
    return Violation(
        "Mcp-Session-Id is not in Access-Control-Expose-Headers, so a browser hides it.",
        group="expose",
        fix="List `Mcp-Session-Id` in Access-Control-Expose-Headers.",
    )


@check_cors_blocks_client.register_check(on.head(role="preflight", status=on.SUCCESS_STATUSES))
def _check_preflight(exchange: Exchange) -> Verdict:
    requested_headers = parse_accepted_values(exchange.request.headers.get("access-control-request-headers", ""))
    mcp_headers = sorted(name for name in requested_headers if name.startswith("mcp-") or name == LAST_EVENT_ID_HEADER)
    if not mcp_headers or not _allows_foreign_origin(exchange):
        return None
    missing = _find_unlisted_headers(exchange, "access-control-allow-headers", mcp_headers)
    return (
        Violation(
            f"A preflight does not allow the headers {show(missing)}.",
            group="allow",
            fix="Add these headers to Access-Control-Allow-Headers.",
        )
        if missing
        else OK
    )
