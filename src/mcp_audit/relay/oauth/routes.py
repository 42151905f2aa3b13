"""The two results of routing an OAuth request: a local response, or a request to the real endpoint."""

import json
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from urllib.parse import urljoin, urlsplit

from mcp_audit.faults.response_writer import ResponseWriter
from mcp_audit.observations.types import Request
from mcp_audit.protocol.oauth.urls import get_origin
from mcp_audit.relay.oauth.callbacks import rewrite_redirect_uri
from mcp_audit.relay.oauth.endpoints import Endpoint
from mcp_audit.relay.oauth.rewriter import OAuthRewriter
from mcp_audit.relay.oauth.writer import OAuthResponseWriter, parse_document
from mcp_audit.wire.headers import VERSION_HEADER, Headers
from mcp_audit.wire.jsonrpc import JsonObject

# The only request headers that go to an origin other than the MCP server's, besides client authentication.
_CROSS_ORIGIN_HEADERS = frozenset(
    (
        *("accept", "accept-language", "content-type", "dpop", "user-agent", VERSION_HEADER),
        *("origin", "access-control-request-headers", "access-control-request-method"),
    )
)
_REMOVED_REQUEST_HEADERS = frozenset(
    ("content-encoding", "content-length", "transfer-encoding", "expect", "if-none-match", "if-modified-since", "range")
)
# These would apply to the proxy's origin or connection.
_REMOVED_RESPONSE_HEADERS = frozenset(
    ("set-cookie", "alt-svc", "strict-transport-security", "connection", "keep-alive")
)


@dataclass(frozen=True, slots=True)
class LocalResponse:
    status: int
    headers: Headers
    body: bytes = b""


@dataclass(frozen=True, slots=True)
class ForwardedRequest:
    """The transport sends `request` in place of the client's, and the audit observes it."""

    request: Request
    endpoint: Endpoint
    rewriter: OAuthRewriter
    rewrite_document: Callable[[JsonObject], JsonObject] | None

    def get_address(self) -> tuple[str, str, int]:
        """Return the scheme, host and port of the endpoint."""
        parts = urlsplit(self.endpoint.url)
        return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)

    def get_target(self) -> str:
        return "/" + self.request.url.split("/", 3)[3]

    def wrap_writer(self, writer: ResponseWriter) -> ResponseWriter:
        return OAuthResponseWriter(writer, self._rewrite_headers, self.rewrite_document)

    def _rewrite_headers(self, headers: Headers) -> Headers:
        headers = {name: value for name, value in headers.items() if name not in _REMOVED_RESPONSE_HEADERS}
        if "location" in headers:
            try:  # a relative URL would lead to the MCP server
                location = urljoin(self.request.url, headers["location"])
            except ValueError:
                return headers
            is_same_origin = get_origin(location) == get_origin(self.endpoint.url)
            moved = replace(self.endpoint, url=location)
            headers["location"] = self.rewriter.rewrite_endpoint(moved) if is_same_origin else location
        return headers


def create_forwarded_request(
    request: Request, endpoint: Endpoint, rewriter: OAuthRewriter, has_client_credentials: bool
) -> ForwardedRequest:
    """`request` has the real URL. `has_client_credentials`: its Authorization header is meant for `endpoint`."""
    body = request.body or b""
    rewrite_document: Callable[[JsonObject], JsonObject] | None = None
    if endpoint.kind in ("resource-metadata", "server-metadata"):
        rewrite_document = lambda document: rewriter.rewrite_metadata(document, endpoint)  # noqa: E731
    elif endpoint.kind == "register" and endpoint.has_iss_parameter and (registration := parse_document(body)):
        client_uris: dict[str, str] = {}

        def replace_uri(uri: str) -> str:
            client_uris.setdefault(proxy_uri := rewrite_redirect_uri(uri, rewriter.proxy_origin), uri)
            return proxy_uri

        body = json.dumps(_map_redirect_uris(registration, replace_uri)).encode()
        rewrite_document = lambda document: _map_redirect_uris(document, lambda uri: client_uris.get(uri, uri))  # noqa: E731
    if rewriter.table.is_upstream_url(endpoint.url):
        names = request.headers.keys() - _REMOVED_REQUEST_HEADERS
    else:
        names = {*_CROSS_ORIGIN_HEADERS, *["authorization"] * has_client_credentials}
    headers = {name: value for name, value in request.headers.items() if name in names}
    headers |= {"host": urlsplit(endpoint.url).netloc, "accept-encoding": "identity"}
    if body or request.http_method == "POST":
        headers["content-length"] = str(len(body))
    return ForwardedRequest(replace(request, headers=headers, body=body), endpoint, rewriter, rewrite_document)


def _map_redirect_uris(document: JsonObject, rewrite: Callable[[str], str]) -> JsonObject:
    if type(uris := document.get("redirect_uris")) is not list:
        return document
    return document | {"redirect_uris": [rewrite(uri) if type(uri) is str else uri for uri in uris]}
