"""Comparing resource identifiers, and deriving well-known URLs."""

import ipaddress
from urllib.parse import urlsplit

RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource"
SERVER_METADATA_PATH = "/.well-known/oauth-authorization-server"
OPENID_METADATA_PATH = "/.well-known/openid-configuration"

_DEFAULT_PORT_SUFFIXES = {"http": ":80", "https": ":443"}


def split_url(url: str) -> tuple[str, str]:
    """Return the normalized origin and the path of `url`. The origin is empty unless `url` is an HTTP(S) URL."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "", url
    if parts.scheme not in _DEFAULT_PORT_SUFFIXES or not parts.netloc:
        return "", url
    authority = parts.netloc.rpartition("@")[2].lower().removesuffix(_DEFAULT_PORT_SUFFIXES[parts.scheme])
    return f"{parts.scheme}://{authority}", parts.path or "/"


def get_origin(url: str) -> str:
    return split_url(url)[0]


def normalize_url(url: str) -> str:
    """Return the normalized origin and path of `url`. A trailing slash after a path segment is kept."""
    return "".join(split_url(url))


def make_endpoint_key(url: str) -> str:
    return normalize_url(url).rstrip("/")


def covers_url(resource: str, url: str) -> bool:
    """Return whether `resource` is `url` or one of its ancestors on the same origin."""
    return f"{make_endpoint_key(url)}/".startswith(f"{make_endpoint_key(resource)}/") and bool(get_origin(resource))


def is_loopback_url(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or host.endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def list_metadata_urls(issuer: str) -> list[str]:
    """Return the well-known URLs that a client must try for `issuer`, in order."""
    origin, path = split_url(issuer)
    path = path.rstrip("/")
    urls = (
        origin + SERVER_METADATA_PATH + path,
        origin + OPENID_METADATA_PATH + path,
        origin + path + OPENID_METADATA_PATH,
    )
    return list(dict.fromkeys(urls))
