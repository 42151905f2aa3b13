"""Rules on the discovery documents of an MCP server and its authorization server."""

from mcp_audit.protocol.oauth.directory import ENDPOINT_FIELDS
from mcp_audit.protocol.oauth.hooks import oauth_exchange
from mcp_audit.protocol.oauth.messages import get_string, get_strings
from mcp_audit.protocol.oauth.model import OAuthExchange, ServerMetadata
from mcp_audit.protocol.oauth.urls import (
    OPENID_METADATA_PATH,
    RESOURCE_METADATA_PATH,
    covers_url,
    get_origin,
    is_loopback_url,
    list_metadata_urls,
    make_endpoint_key,
    normalize_url,
)
from mcp_audit.rules import ADVICE, ANY_REVISION, MUST, OK, SERVER, Later, Verdict, Violation, rule, show
from mcp_audit.rules.oauth.common import (
    ADVICE_BEFORE_2026,
    DISCOVERY_PAGE,
    SECURITY_PAGE,
    SINCE_2025_03,
    SINCE_2025_06,
    SINCE_2025_11,
    describe_issuer,
    get_issuer,
)

_SERVER_METADATA_HOOK = oauth_exchange(endpoint="server-metadata")
_METADATA_DISCOVERY_SPEC = f"{DISCOVERY_PAGE}#authorization-server-metadata-discovery"


def _has_document(exchange: OAuthExchange) -> bool:
    return exchange.status == 200 and exchange.document is not None and not exchange.oauth_error


def _get_fetched_metadata(exchange: OAuthExchange) -> ServerMetadata | None:
    return exchange.login.metadata if _has_document(exchange) else None


@rule(
    "resource-metadata-mismatch",
    MUST,
    SERVER,
    oauth_exchange(endpoint="resource-metadata"),
    revisions=SINCE_2025_06,
    spec=f"{DISCOVERY_PAGE}#authorization-server-location",
)
def check_resource_metadata_mismatch(exchange: OAuthExchange) -> Verdict:
    """The `resource` in protected resource metadata is the URL of the MCP server.

    Why: RFC 9728 makes a client discard any other document, so the login stops before the browser opens.

    Fix: Set `resource` to the exact URL that clients connect to, including the path and any trailing slash.

    Legal: Another case in the scheme or host, a default port, the origin in the document at the root well-known URL,
    and the public URL of a server that this proxy reaches behind a gateway.
    """
    if exchange.document is None or not _has_document(exchange):
        return None
    challenge, request = exchange.login.challenge, exchange.request
    server_url = challenge.url if challenge else exchange.server.url
    if not (resource := get_string(exchange.document, "resource")):
        return Violation(f"The protected resource metadata of {show(server_url)} has no `resource`.")
    implied_resource = normalize_url(request.url.replace(RESOURCE_METADATA_PATH, "", 1))
    if "#" not in resource and (
        normalize_url(resource) in (normalize_url(server_url), normalize_url(exchange.server.url))
        or (normalize_url(resource) == implied_resource and covers_url(resource, server_url))
    ):
        return OK
    advertised_origin = get_origin(challenge.metadata_url) if challenge else ""
    if get_origin(resource) != get_origin(server_url) and (
        not request.headers.keys().isdisjoint(("forwarded", "x-forwarded-host", "x-forwarded-proto"))
        or get_origin(resource) == advertised_origin != get_origin(request.url)
    ):
        return None  # the client uses a public URL, which is not observable here
    return Violation(
        f"The protected resource metadata names the resource {show(resource)}, but the MCP server is"
        f" {show(server_url)}. A strict client must discard the document."
    )


@rule(
    "as-metadata-unavailable",
    MUST,
    SERVER,
    _SERVER_METADATA_HOOK,
    revisions=SINCE_2025_11,
    spec=_METADATA_DISCOVERY_SPEC,
)
def check_as_metadata_unavailable(exchange: OAuthExchange) -> Verdict:
    """An authorization server that the resource metadata lists serves its own metadata.

    Why: The client cannot find the authorization and token endpoints.

    Fix: Serve RFC 8414 or OpenID Connect metadata, or correct the issuer in `authorization_servers`.

    Legal: A 404 at some of the well-known URLs, and a client that does not try all of them.
    """
    authorization_server = exchange.authorization_server
    if _has_document(exchange):
        return OK
    if authorization_server is None or not authorization_server.is_listed or exchange.login.metadata is not None:
        return None
    urls = list_metadata_urls(authorization_server.issuer)
    if not authorization_server.missing_urls.issuperset(map(make_endpoint_key, urls)):
        return None
    return Violation(
        f"The {describe_issuer(exchange)} has no metadata at any of its {len(urls)} well-known URLs.",
        group=get_issuer(exchange),
        withdraw_if=lambda: exchange.login.metadata is not None and not authorization_server.missing_urls,
    )


@rule(
    "as-issuer-mismatch",
    MUST,
    SERVER,
    _SERVER_METADATA_HOOK,
    revisions=SINCE_2025_06,
    severities=ADVICE_BEFORE_2026,
    spec=_METADATA_DISCOVERY_SPEC,
)
def check_as_issuer_mismatch(exchange: OAuthExchange) -> Verdict:
    """The `issuer` in authorization server metadata is identical to the issuer that the resource metadata lists.

    Why: RFC 8414 makes a client discard any other document. Even a trailing slash is a difference.

    Fix: Use the same string in `issuer` and in the MCP server's `authorization_servers`.

    Legal: Metadata at the MCP server's origin, where no resource metadata lists an issuer.
    """
    metadata, authorization_server = _get_fetched_metadata(exchange), exchange.authorization_server
    if metadata is None or authorization_server is None or not authorization_server.is_listed:
        return None
    if metadata.issuer == authorization_server.issuer:
        return OK
    problem = f"has the issuer {show(metadata.issuer)}" if metadata.issuer else "has no `issuer`"
    return Violation(f"The metadata of the {describe_issuer(exchange)} {problem}.", group=get_issuer(exchange))


@rule(
    "pkce-not-advertised",
    MUST,
    SERVER,
    _SERVER_METADATA_HOOK,
    revisions=SINCE_2025_11,
    spec=f"{SECURITY_PAGE}#authorization-code-protection",
)
def check_pkce_not_advertised(exchange: OAuthExchange) -> Verdict:
    """An OpenID configuration has `code_challenge_methods_supported`.

    Why: A client must refuse to log in without it.

    Fix: Add `"code_challenge_methods_supported": ["S256"]` to the authorization server's metadata.

    Legal: A server without an authorization endpoint. In RFC 8414 metadata the field is optional, so its absence there
    is only advice.
    """
    if (metadata := _get_fetched_metadata(exchange)) is None:
        return None
    if metadata.has_pkce:
        return OK
    if not get_string(exchange.document or {}, "authorization_endpoint"):
        return None
    return Violation(
        f"The metadata of the {describe_issuer(exchange)} has no `code_challenge_methods_supported`.",
        severity=None if OPENID_METADATA_PATH in exchange.request.url else ADVICE,
        group=get_issuer(exchange),
    )


@rule(
    "oauth-endpoint-not-https",
    MUST,
    SERVER,
    oauth_exchange(endpoint=("resource-metadata", "server-metadata")),
    revisions=SINCE_2025_03,
    spec=f"{SECURITY_PAGE}#communication-security",
)
def check_oauth_endpoint_not_https(exchange: OAuthExchange) -> Verdict:
    """The issuer and the endpoints of an authorization server use HTTPS.

    Why: Codes, tokens and client secrets cross the network unencrypted, and clients refuse such URLs.

    Fix: Advertise `https` URLs. Behind a gateway that terminates TLS, configure the public base URL.

    Legal: `http` on a loopback host.
    """
    if exchange.document is None or not _has_document(exchange):
        return None
    is_resource = exchange.endpoint == "resource-metadata"
    for name in ("authorization_servers",) if is_resource else (*ENDPOINT_FIELDS, "issuer"):
        for url in get_strings(exchange.document, name):
            if get_origin(url).startswith("http:") and not is_loopback_url(url):
                if "oauth-endpoint-not-https" in exchange.login.violated_rule_ids:
                    return None
                owner = "MCP server" if is_resource else describe_issuer(exchange)
                return Violation(f"The metadata of the {owner} has the unencrypted URL {show(url)} in `{name}`.")
    return OK


@rule(
    "client-registration-unavailable",
    ADVICE,
    SERVER,
    _SERVER_METADATA_HOOK,
    revisions=ANY_REVISION,
    spec="2025-11-25/basic/authorization#client-registration-approaches",
    unless=["as-issuer-mismatch", "pkce-not-advertised", "oauth-endpoint-not-https"],
)
def check_client_registration_unavailable(exchange: OAuthExchange) -> Verdict:
    """An authorization server lets a new client obtain a client ID.

    Why: A client without a configured client ID cannot start the login.

    Fix: Support client ID metadata documents or dynamic registration, or document how users obtain a client ID.

    Legal: A client that continues with a pre-registered client ID.
    """
    metadata, authorization_server = _get_fetched_metadata(exchange), exchange.authorization_server
    if metadata is None or authorization_server is None:
        return None
    if metadata.has_registration:
        return OK
    if exchange.request.intent is not None:
        return None  # the probe may stop after discovery by design

    def has_continued() -> bool:
        return authorization_server.has_client or exchange.login.is_completed

    def evaluate() -> Verdict:
        if has_continued() or exchange.login.is_ambiguous:
            return None
        return Violation(
            f"The {describe_issuer(exchange)} offers neither dynamic registration nor client ID metadata documents, and"
            " the login stopped there. This server can be used only with a client ID obtained by hand.",
            group=get_issuer(exchange),
            withdraw_if=has_continued,
        )

    return Later(exchange.context.deadlines.response, evaluate, at_stop=True)
