"""Spec pages, revision ranges and predicates that the OAuth rules share."""

from mcp_audit.config.severity import Severity
from mcp_audit.protocol.model import Server
from mcp_audit.protocol.oauth.model import OAuthExchange, ProtectedResource
from mcp_audit.protocol.oauth.urls import covers_url, make_endpoint_key
from mcp_audit.protocol.revisions import V2025_03, V2025_06, V2025_11, get_revisions_between
from mcp_audit.rules import ADVICE, show

AUTHORIZATION_PAGE = "2026-07-28/basic/authorization/index"
DISCOVERY_PAGE = "2026-07-28/basic/authorization/authorization-server-discovery"
SECURITY_PAGE = "2026-07-28/basic/authorization/security-considerations"

SINCE_2025_03 = get_revisions_between(V2025_03)
SINCE_2025_06 = get_revisions_between(V2025_06)
SINCE_2025_11 = get_revisions_between(V2025_11)
# For a requirement of an RFC that the spec repeats only from 2026-07-28.
ADVICE_BEFORE_2026: dict[str, Severity] = {V2025_06: ADVICE, V2025_11: ADVICE}


def describe_issuer(exchange: OAuthExchange) -> str:
    """Return "authorization server" and the issuer, because the party "server" does not say which server."""
    return f"authorization server {show(get_issuer(exchange))}"


def get_issuer(exchange: OAuthExchange) -> str:
    return exchange.authorization_server.issuer if exchange.authorization_server else ""


def describe_request(exchange: OAuthExchange) -> str:
    if exchange.endpoint == "token":
        return "refresh request" if exchange.grant_type == "refresh_token" else "token request"
    return "registration request" if exchange.endpoint == "register" else "authorization request"


def has_visible_parameters(exchange: OAuthExchange) -> bool:
    """Return False if the body was unreadable, or the parameters were pushed (RFC 9126) or signed (RFC 9101)."""
    if exchange.endpoint == "token":
        return bool(exchange.grant_type)
    return exchange.parameters.keys().isdisjoint(("request", "request_uri"))


def identifies_server(resource: str, server: Server) -> bool:
    """Return whether `resource` is the URL of `server`, an ancestor of it, or the identifier in its metadata."""
    identifier = server.state(ProtectedResource).identifier
    return covers_url(resource, server.url) or make_endpoint_key(resource) == make_endpoint_key(identifier)
