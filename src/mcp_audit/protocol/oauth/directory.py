"""Maps URLs to the OAuth endpoints that an MCP server's challenge or metadata leads to."""

from dataclasses import dataclass

from mcp_audit.protocol.model import Server
from mcp_audit.protocol.oauth.messages import get_string, get_strings
from mcp_audit.protocol.oauth.model import (
    MAX_VALUE_CHARS,
    AuthorizationServer,
    Endpoint,
    ProtectedResource,
    ServerMetadata,
)
from mcp_audit.protocol.oauth.urls import get_origin, list_metadata_urls, make_endpoint_key
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.jsonrpc import JsonObject

ENDPOINT_FIELDS: dict[str, Endpoint] = {
    "registration_endpoint": "register",
    "authorization_endpoint": "authorize",
    "token_endpoint": "token",
}
_MAX_ROUTES = 4000
_MAX_AUTHORIZATION_SERVERS = 400
_MAX_SERVERS_PER_ISSUER = 16


@dataclass(frozen=True, slots=True)
class Route:
    endpoint: Endpoint
    authorization_server: AuthorizationServer | None = None
    server: Server | None = None  # for resource metadata


class EndpointDirectory:
    def __init__(self) -> None:
        self._routes: BoundedCache[Route] = BoundedCache(_MAX_ROUTES)
        self._authorization_servers: BoundedCache[AuthorizationServer] = BoundedCache(_MAX_AUTHORIZATION_SERVERS)

    def find_route(self, url: str) -> Route | None:
        return self._routes.get_and_touch(make_endpoint_key(url))

    def add_route(self, url: str, route: Route) -> None:
        if get_origin(url) and len(url) <= MAX_VALUE_CHARS:
            self._routes.put(make_endpoint_key(url), route)

    def add_challenge(self, server: Server, metadata_url: str) -> None:
        self.add_route(metadata_url, Route("resource-metadata", server=server))
        if not server.state(ProtectedResource).issuers:
            self._add_issuer(get_origin(server.url), server, is_listed=False)

    def add_resource_metadata(self, server: Server, document: JsonObject) -> None:
        resource = server.state(ProtectedResource)
        resource.identifier = get_string(document, "resource")
        resource.issuers = get_strings(document, "authorization_servers")
        resource.supported_scopes = get_strings(document, "scopes_supported")
        for issuer in resource.issuers:
            self._add_issuer(issuer, server, is_listed=True)

    def add_server_metadata(self, authorization_server: AuthorizationServer, document: JsonObject) -> None:
        authorization_server.metadata = ServerMetadata(
            issuer=get_string(document, "issuer"),
            has_pkce=bool(document.get("code_challenge_methods_supported")),
            has_iss_parameter=document.get("authorization_response_iss_parameter_supported") is True,
            has_registration=bool(document.get("registration_endpoint"))
            or document.get("client_id_metadata_document_supported") is True,
            supported_scopes=get_strings(document, "scopes_supported"),
        )
        authorization_server.missing_urls.clear()
        for name, endpoint in ENDPOINT_FIELDS.items():
            self.add_route(get_string(document, name), Route(endpoint, authorization_server))

    def add_missing_metadata(self, authorization_server: AuthorizationServer, url: str) -> None:
        """Record a 404 for `url`. Without metadata, clients fall back to the default paths of 2025-03-26."""
        authorization_server.missing_urls.add(make_endpoint_key(url))
        if authorization_server.metadata is None:
            for endpoint in ENDPOINT_FIELDS.values():
                if self.find_route(default_url := f"{get_origin(url)}/{endpoint}") is None:
                    self.add_route(default_url, Route(endpoint, authorization_server))

    def _add_issuer(self, issuer: str, server: Server, *, is_listed: bool) -> None:
        authorization_server = self._authorization_servers.get_and_touch((issuer, is_listed))
        if authorization_server is None:
            authorization_server = AuthorizationServer(issuer, is_listed)
            self._authorization_servers.put((issuer, is_listed), authorization_server)
        other_servers = [other for other in authorization_server.servers if other is not server]
        authorization_server.servers = [*other_servers[-_MAX_SERVERS_PER_ISSUER:], server]
        for url in list_metadata_urls(issuer):
            if is_listed or self.find_route(url) is None:
                self.add_route(url, Route("server-metadata", authorization_server))
