"""Responses that a gateway in front of the server has generated or modified. Most rules apply to any revision."""

import re

from mcp_audit.observations.types import ORDINARY_INTENTS
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, V2025_03, V2025_11, V2026_07
from mcp_audit.rules import ADVICE, ANY_REVISION, OK, SERVER, Exchange, Verdict, Violation, on, rule, show
from mcp_audit.rules.causes.descriptions import describe_intermediary, describe_request
from mcp_audit.rules.http.predicates import ENDPOINT_ROLES, POST_ROLES
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.traits import HeadTrait
from mcp_audit.wire.content_encoding import parse_content_encoding
from mcp_audit.wire.headers import SSE, parse_accepted_values

_HTTP_SPEC = "https://www.rfc-editor.org/rfc/rfc9110#"
_HTTP_TRANSPORTS = (HTTP, LEGACY_SSE)
_LOGIN_PATTERN = re.compile(r"auth|log-?[io]n|sign[-_]?in|sso|saml|oidc|redirect_ur|client_id", re.IGNORECASE)


@rule(
    "endpoint-redirected",
    ADVICE,
    SERVER,
    on.head(role=POST_ROLES, status=(301, 302, 303, 307, 308)),
    revisions=ANY_REVISION,
    transports=_HTTP_TRANSPORTS,
    spec=_HTTP_SPEC + "name-redirection-3xx",
)
def check_endpoint_redirected(exchange: Exchange) -> Verdict:
    """The MCP endpoint serves a POST directly, without a redirect.

    Why: Some clients follow no redirect, others drop the body or the credentials, and the rest send two requests.

    Fix: Serve the path with and without its trailing slash, and tell the framework its public scheme and host.

    Legal: A redirect to a login page.
    """
    location, status = exchange.reply_headers.get("location", ""), exchange.status
    if _LOGIN_PATTERN.search(location) and not _LOGIN_PATTERN.search(exchange.server.url):
        return None
    effect = ", which turns it into a GET" if status < 307 else ""
    return Violation(f"A POST was redirected to {show(location.partition('?')[0])} with HTTP {status}{effect}.")


@check_endpoint_redirected.register_check(on.head(role="initialize", status=on.SUCCESS_STATUSES))
def _check_initialize_served(exchange: Exchange) -> Verdict:
    return OK


@rule(
    "host-rejected",
    ADVICE,
    SERVER,
    on.head(role=ENDPOINT_ROLES, intent=ORDINARY_INTENTS, status=421),
    revisions=ANY_REVISION,
    transports=_HTTP_TRANSPORTS,
    spec=_HTTP_SPEC + "name-421-misdirected-request",
)
def check_host_rejected(exchange: Exchange) -> Verdict:
    """A server accepts the Host under which its clients reach it.

    Why: Protection against DNS rebinding that allows only localhost rejects every request through a gateway.

    Fix: Add the public name to the server's allowed hosts.

    Legal: A probe that sends a foreign Host on purpose.
    """
    return Violation("A request got HTTP 421: the server does not accept the Host that reaches it.")


check_host_rejected.register_check(on.head(role="initialize", status=on.SUCCESS_STATUSES))(_check_initialize_served)


@rule(
    "gateway-timeout",
    ADVICE,
    SERVER,
    on.head(role=("call", "initialize"), intent=ORDINARY_INTENTS, status=504),
    revisions=ANY_REVISION,
    transports=_HTTP_TRANSPORTS,
    spec=_HTTP_SPEC + "name-504-gateway-timeout",
)
def check_gateway_timeout(exchange: Exchange) -> Verdict:
    """A response begins before the gateway in front of the server times out.

    Why: Every call that is slower than the gateway's timeout fails, though the tool may run to completion.

    Fix: Raise the gateway's timeout, or begin an event stream immediately and keep it alive with progress or comments.

    Legal: A 504 from an injected fault, and a 504 for a call that the client had cancelled.
    """
    for call in exchange.calls:
        if call.cancelled_at is None:
            elapsed_seconds = exchange.context.now - exchange.request.t
            return Violation(
                f"{describe_request(call.request)} got HTTP 504 after {elapsed_seconds:.1f} s"
                f"{describe_intermediary(exchange)}: a gateway timed out."
            )
    return None


check_gateway_timeout.register_check(on.head(role="initialize", status=on.SUCCESS_STATUSES))(_check_initialize_served)


@rule(
    "challenge-header-missing",
    ADVICE,
    SERVER,
    on.head(role=ENDPOINT_ROLES, status=401),
    revisions=(V2025_03, V2025_11, V2026_07, None),
    transports=[HTTP],
    spec=_HTTP_SPEC + "name-401-unauthorized",
)
def check_challenge_header_missing(exchange: Exchange) -> Verdict:
    """A 401 has a WWW-Authenticate header.

    Why: Without it many clients never start to log in.

    Fix: Send a challenge, and ensure that no gateway strips or renames it.

    Legal: 2025-06-18, where resource-metadata-unavailable covers it, and a 401 from an injected fault.
    """
    headers = exchange.reply_headers
    if "www-authenticate" in headers:
        return OK
    renamed_header = next((name for name in headers if "www-authenticate" in name), None)
    return Violation(
        f"A 401 has no WWW-Authenticate header{f', only {show(renamed_header)}' if renamed_header else ''}."
    )


@rule(
    "sse-compressed",
    ADVICE,
    SERVER,
    on.head(status=on.SUCCESS_STATUSES, media=SSE),
    revisions=ANY_REVISION,
    transports=_HTTP_TRANSPORTS,
    spec=_HTTP_SPEC + "name-content-encoding",
    unless=["encoding-not-accepted"],
)
@fails_only_if(HeadTrait.CONTENT_ENCODING)
def check_sse_compressed(exchange: Exchange) -> Verdict:
    """An event stream is not compressed.

    Why: A compressor that does not flush after each event delays progress and requests until its buffer fills.

    Fix: Exempt `text/event-stream` from compression, or send `Cache-Control: no-transform`.

    Legal: `identity`, and compressed JSON responses.
    """
    encoding = exchange.reply_headers.get("content-encoding")
    if encoding is None or not parse_content_encoding(encoding):
        return OK
    return Violation(f"An event stream has the Content-Encoding {show(encoding)}.")


@rule(
    "encoding-not-accepted",
    ADVICE,
    SERVER,
    on.head(role=ENDPOINT_ROLES),
    revisions=ANY_REVISION,
    transports=_HTTP_TRANSPORTS,
    spec=_HTTP_SPEC + "name-accept-encoding",
)
@applies_only_if(HeadTrait.CONTENT_ENCODING)
def check_encoding_not_accepted(exchange: Exchange) -> Verdict:
    """A response uses only a Content-Encoding that the request offered.

    Why: The client cannot decode the body, and reports it as invalid JSON.

    Fix: Honour Accept-Encoding, and make caches vary by it.

    Legal: A request without Accept-Encoding, or with a wildcard.
    """
    encoding = exchange.reply_headers.get("content-encoding")
    if encoding is None or (accepted := exchange.request.headers.get("accept-encoding")) is None:
        return None
    names = {name.removeprefix("x-") for name in parse_accepted_values(accepted)}
    if "*" in names or names.issuperset(name.removeprefix("x-") for name in parse_content_encoding(encoding)):
        return OK
    return Violation(f"A response has the Content-Encoding {show(encoding)}, but the client offered {show(accepted)}.")
