"""Decides which URLs from a server's challenge and metadata may be used."""

import httpx

from mcp_audit.exercise.probe.oauth.options import OAuthError
from mcp_audit.exercise.probe.target import Target
from mcp_audit.protocol.oauth.urls import covers_url
from mcp_audit.relay.oauth.url_policy import find_url_problem
from mcp_audit.rules.quoting import truncate_text


def quote_value(value: object) -> str:
    """Return a value from a server as bounded ASCII text, for an error message."""
    return truncate_text(ascii(value), 300)


def validate_url(value: object, label: str, target: Target) -> httpx.URL:
    """Return `value` as a URL if it is https, or loopback for a loopback `target`. Otherwise raise OAuthError."""
    if value is None:
        raise OAuthError(f"the metadata has no {label}")
    try:
        url = httpx.URL(value if type(value) is str else "")
        is_valid = bool(url.host) and 0 <= (url.port or 0) <= 65535
    except httpx.InvalidURL, ValueError:
        is_valid = False
    if not is_valid:
        raise OAuthError(f"{label} is not an absolute URL: {quote_value(value)}")
    if problem := _find_problem(url, target):
        shown_url = quote_value(str(url.copy_with(userinfo=b"", query=None, fragment=None)))
        raise OAuthError(f"{label} {shown_url} was not used, because {problem}")
    return url


def _find_problem(url: httpx.URL, target: Target) -> str:
    if target.is_loopback and target.is_same_origin(url) and not url.userinfo:  # the host may be 0.0.0.0
        return ""
    return find_url_problem(str(url), "http://localhost" if target.is_loopback else target.name)


def is_resource_of(resource: object, target: Target) -> bool:
    """Return whether `resource` identifies `target`: it has the same origin, and the same path or a parent path."""
    try:
        url = httpx.URL(resource if type(resource) is str else "")
    except httpx.InvalidURL, ValueError:
        return False
    return covers_url(str(url), target.name) and not (url.userinfo or url.fragment)
