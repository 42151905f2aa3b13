"""Rewrites the URLs in challenges and metadata to the proxy's, and `resource` values back to the server's."""

import re
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from typing import Any

from mcp_audit.protocol.oauth.urls import RESOURCE_METADATA_PATH, get_origin, split_url
from mcp_audit.relay.oauth.endpoints import Endpoint, EndpointKind, EndpointTable, encode_url
from mcp_audit.relay.url_rewriter import UrlRewriter
from mcp_audit.wire.challenge import parse_bearer_challenge
from mcp_audit.wire.headers import Headers
from mcp_audit.wire.jsonrpc import JsonObject

_ORIGIN_PATTERN = re.compile(r"https?://[^/?#@]*(?=[/?#]|\Z)", re.IGNORECASE)
_MAX_ISSUERS = 16
# The endpoints that receive `resource` or a redirect URI. The client reaches all others directly.
_ENDPOINT_FIELDS: dict[str, EndpointKind] = {
    "registration_endpoint": "register",
    "authorization_endpoint": "authorize",
    "token_endpoint": "token",
    "pushed_authorization_request_endpoint": "token",
    "device_authorization_endpoint": "token",
}


@dataclass(frozen=True, slots=True)
class OAuthRewriter(UrlRewriter):
    """Each endpoint that it rewrites is added to `table`. A value that a client would reject stays invalid."""

    table: EndpointTable

    def get_header_changes(self, headers: Headers) -> Headers:
        changes = super().get_header_changes(headers)
        url = (parse_bearer_challenge(headers) or {}).get("resource_metadata")
        if url is not None and get_origin(url) != get_origin(self.proxy_origin):
            if self.table.is_upstream_url(url) and split_url(url)[1].startswith(RESOURCE_METADATA_PATH):
                proxy_url = self.rewrite_url(url)
            else:
                proxy_url = self.rewrite_endpoint(Endpoint("resource-metadata", url))
            if proxy_url != url:
                self.table.challenge_url = url
                changes["www-authenticate"] = headers["www-authenticate"].replace(url, proxy_url)
        return changes

    def rewrite_endpoint(self, endpoint: Endpoint) -> str:
        target = self.table.add_endpoint(endpoint)
        return endpoint.url if target is None else self.proxy_origin + target

    def rewrite_metadata(self, document: JsonObject, endpoint: Endpoint) -> JsonObject:
        """Return the client's version of `document`, which `endpoint` has served."""
        if endpoint.kind == "resource-metadata":
            return self._rewrite_resource_metadata(document)
        has_iss_parameter = document.get("authorization_response_iss_parameter_supported") is True
        template = replace(endpoint, has_iss_parameter=has_iss_parameter)
        changes = {
            name: self.rewrite_endpoint(replace(template, kind=kind, url=url))
            for name, kind in _ENDPOINT_FIELDS.items()
            if type(url := document.get(name)) is str
        }
        if type(issuer := document.get("issuer")) is str:
            changes["issuer"] = self.rewrite_issuer(issuer, endpoint)
        return document | changes

    def rewrite_issuer(self, issuer: str, endpoint: Endpoint) -> str:
        """The mapping is injective, so the client's issuer comparisons give the same results as without the proxy."""
        if endpoint.is_origin_issuer and self.table.is_upstream_url(issuer):
            return self.rewrite_url(issuer)
        with suppress(ValueError):
            if get_origin(issuer) and "#" not in issuer:
                return self.proxy_origin + encode_url(issuer)
        return issuer

    def restore_resource(self, resource: str) -> str:
        origin = _ORIGIN_PATTERN.match(resource)
        is_proxy = origin is not None and get_origin(resource) == get_origin(self.proxy_origin)
        return self.table.resource_origin + resource[origin.end() :] if origin and is_proxy else resource

    def _rewrite_resource_metadata(self, document: JsonObject) -> JsonObject:
        changes: JsonObject = {}
        resource, issuers = document.get("resource"), document.get("authorization_servers")
        if type(resource) is str and (origin := _ORIGIN_PATTERN.match(resource)):
            if self.table.is_upstream_url(resource):
                changes["resource"] = self.proxy_origin + resource[origin.end() :]
            if changes or get_origin(resource) == get_origin(self.proxy_origin):
                self.table.resource_origin = origin[0]
        if type(issuers) is list:
            changes["authorization_servers"] = [*map(self._add_issuer, issuers[:_MAX_ISSUERS]), *issuers[_MAX_ISSUERS:]]
        return document | changes

    def _add_issuer(self, issuer: Any) -> Any:
        path = self.table.add_issuer(issuer) if type(issuer) is str else None
        return issuer if path is None else self.proxy_origin + path
