"""The allowlist of OAuth endpoints behind one MCP server, and the path at which the proxy serves each."""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote, urlsplit

from mcp_audit.protocol.oauth.urls import (
    OPENID_METADATA_PATH,
    RESOURCE_METADATA_PATH,
    SERVER_METADATA_PATH,
    get_origin,
    split_url,
)
from mcp_audit.relay.oauth.url_policy import find_url_problem
from mcp_audit.util.bounded_cache import BoundedCache

type EndpointKind = Literal["resource-metadata", "server-metadata", "register", "authorize", "token"]

PATH_PREFIX = "/.mcp-audit/oauth"
_MAX_ENDPOINTS = 256
_DEFAULT_PATHS: dict[str, EndpointKind] = {"/register": "register", "/authorize": "authorize", "/token": "token"}


@dataclass(frozen=True, slots=True)
class Endpoint:
    kind: EndpointKind
    url: str  # the real one, without a query
    is_origin_issuer: bool = False  # found at the MCP server's origin without resource metadata, as in 2025-03-26
    has_iss_parameter: bool = False  # the authorization response names its issuer (RFC 9207)


def encode_url(url: str) -> str:
    """Return the proxy path and query for `url`. It has the real origin, so distinct issuers stay distinct."""
    parts = urlsplit(url)
    path = quote(f"{parts.scheme}/{parts.netloc}".replace("[", "_").replace("]", "_") + parts.path, "/%:@!$&'()*+,;=")
    return f"{PATH_PREFIX}/{path}" + (f"?{parts.query}" if parts.query else "")


class EndpointTable:
    def __init__(self, upstream_origin: str, warn: Callable[[str], None]) -> None:
        self.upstream_origin = upstream_origin
        self.challenge_url = ""  # `resource_metadata` of the latest challenge, if it is allowed
        self.resource_origin = upstream_origin  # as the resource metadata spells it
        self._warn = warn
        self._endpoints: BoundedCache[Endpoint] = BoundedCache(_MAX_ENDPOINTS)

    def is_upstream_url(self, url: str) -> bool:
        return get_origin(url) == get_origin(self.upstream_origin)

    def find_endpoint(self, path: str) -> Endpoint | None:
        if (endpoint := self._endpoints.get_and_touch(path)) is not None or PATH_PREFIX in path:
            return endpoint
        if path.startswith(RESOURCE_METADATA_PATH):
            return Endpoint("resource-metadata", self.upstream_origin + path)
        if path.startswith((SERVER_METADATA_PATH, OPENID_METADATA_PATH)):
            for default_path, kind in _DEFAULT_PATHS.items():  # the client falls back to these after a 404
                self._endpoints.put(default_path, Endpoint(kind, self.upstream_origin + default_path))
            return Endpoint("server-metadata", self.upstream_origin + path, is_origin_issuer=True)
        return None

    def add_endpoint(self, endpoint: Endpoint) -> str | None:
        """Allow `endpoint`, whose URL may have a query. Return its proxy path and query, or None if it is refused."""
        if not self._validate_url(endpoint.url, f"the {endpoint.kind} endpoint"):
            return None
        target = encode_url(endpoint.url)
        self._endpoints.put(target.partition("?")[0], replace(endpoint, url="".join(split_url(endpoint.url))))
        return target

    def add_issuer(self, issuer: str) -> str | None:
        """Allow the well-known URLs of `issuer`. Return its proxy path, or None if it is refused."""
        if not self._validate_url(issuer, "an authorization server"):
            return None
        origin, path = split_url(issuer)
        path, proxy_path = path.rstrip("/"), encode_url(issuer).partition("?")[0].rstrip("/")
        for well_known in (SERVER_METADATA_PATH, OPENID_METADATA_PATH):
            self._endpoints.put(well_known + proxy_path, Endpoint("server-metadata", origin + well_known + path))
        appended = Endpoint("server-metadata", origin + path + OPENID_METADATA_PATH)
        self._endpoints.put(proxy_path + OPENID_METADATA_PATH, appended)
        return encode_url(issuer)

    def _validate_url(self, url: str, label: str) -> bool:
        if problem := find_url_problem(url, self.upstream_origin):
            self._warn(f"--oauth does not forward to {label} of {self.upstream_origin}, because {problem}")
        return not problem
