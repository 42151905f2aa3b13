"""Routes the authorization response through the proxy, where its `iss` must match the rewritten issuer."""

import re
from dataclasses import dataclass
from hashlib import sha256
from urllib.parse import urlsplit

from mcp_audit.protocol.oauth.urls import is_loopback_url
from mcp_audit.relay.oauth.endpoints import PATH_PREFIX, Endpoint
from mcp_audit.relay.oauth.rewriter import OAuthRewriter

_URI_PATTERN = re.compile(r"[!-\[\]-~]{1,4096}")  # it becomes a Location header


@dataclass(frozen=True, slots=True)
class PendingAuthorization:
    client_uri: str  # the client's redirect URI
    proxy_uri: str  # the one that the authorization server got
    endpoint: Endpoint
    rewriter: OAuthRewriter  # of the client, whose name for the proxy may differ from the one in `proxy_uri`


def rewrite_redirect_uri(uri: str, proxy_origin: str) -> str:
    """Return the redirect URI at the proxy that replaces `uri`, or `uri` if it is invalid.

    A loopback URI changes only its port, which an existing registration allows (RFC 8252, section 7.3). Any other is
    replaced by its digest, so the authorization server's exact match still decides where a code may go.
    """
    try:
        parts, proxy = urlsplit(uri), urlsplit(proxy_origin)
        proxy_port = proxy.port
    except ValueError:
        return uri
    if not parts.scheme or parts.fragment or not _URI_PATTERN.fullmatch(uri):
        return uri
    if parts.scheme == "http" and not is_loopback_url(uri):
        return uri
    if parts.scheme == proxy.scheme == "http" and {parts.hostname, proxy.hostname} <= {"localhost", "127.0.0.1"}:
        return parts._replace(netloc=f"{parts.hostname}:{proxy_port or 80}").geturl()
    return f"{proxy_origin}{PATH_PREFIX}/callback/{sha256(uri.encode()).hexdigest()[:32]}"


def make_callback_key(upstream_origin: str, path: str, state: str) -> bytes:
    return sha256(f"{upstream_origin} {path or '/'} {state}".encode(errors="replace")).digest()
