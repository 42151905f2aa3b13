"""Routes the OAuth requests that reach the reverse proxy: to a real endpoint, or to a local redirect or rejection."""

import asyncio
import json
from collections.abc import Callable
from copy import replace
from typing import Any
from urllib.parse import urlsplit

from mcp_audit.observations.types import DELIVERED, Request, ResponseEnd, ResponseHead
from mcp_audit.protocol.oauth.urls import is_loopback_url, split_url
from mcp_audit.relay.context import RelayContext
from mcp_audit.relay.oauth.callbacks import PendingAuthorization, make_callback_key, rewrite_redirect_uri
from mcp_audit.relay.oauth.discovery import TransportFactory, discover_endpoints
from mcp_audit.relay.oauth.endpoints import PATH_PREFIX, Endpoint, EndpointTable
from mcp_audit.relay.oauth.forms import parse_form, rewrite_form
from mcp_audit.relay.oauth.limitations import find_unsupported_feature
from mcp_audit.relay.oauth.rewriter import OAuthRewriter
from mcp_audit.relay.oauth.routes import ForwardedRequest, LocalResponse, create_forwarded_request
from mcp_audit.relay.oauth.writer import MAX_DOCUMENT_BYTES
from mcp_audit.relay.url_rewriter import UrlRewriter
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.util.clock import get_time
from mcp_audit.wire.headers import JSON

_MAX_ENTRIES = 256  # for each table
_DISCOVERY_INTERVAL_SECONDS = 5.0
_POST_ENDPOINTS = ("register", "token")


class OAuthGateway:
    """For each request in reverse mode, call `bind_rewriter`. If `is_oauth_request`, await `route_request`."""

    # The transport sets these two. Their parameters are a scheme, a host and a port.
    get_upstream_config: Callable[[str, str, int], Any]
    create_http_transport: TransportFactory

    def __init__(self, context: RelayContext) -> None:
        self._context = context
        self._tables: dict[str, EndpointTable] = {}  # by upstream origin, of which each listener has one
        self._discoveries: dict[str, tuple[float, asyncio.Task[None]]] = {}  # with the start time, by upstream origin
        self._pending: BoundedCache[PendingAuthorization] = BoundedCache(_MAX_ENTRIES)
        self._server_credentials: BoundedCache[bool] = BoundedCache(_MAX_ENTRIES)  # by hash of the Basic header

    def bind_rewriter(self, request: Request, rewriter: UrlRewriter) -> UrlRewriter:
        """Return an OAuthRewriter, or `rewriter` unless both the client's address and its Host are loopback."""
        address = f"[{request.address}]" if ":" in request.address else request.address
        urls = f"//{address}", f"//{request.headers.get('host', '')}", rewriter.proxy_origin
        if not all(map(is_loopback_url, urls)):
            return rewriter
        origin = rewriter.upstream_origin
        if (table := self._tables.get(origin)) is None:
            table = self._tables[origin] = EndpointTable(origin, self._context.warn)
        return OAuthRewriter(origin, rewriter.proxy_origin, table)

    def is_oauth_request(self, request: Request, rewriter: UrlRewriter) -> bool:
        path, query = _split_target(request, rewriter)
        if PATH_PREFIX in path:
            return True
        if not isinstance(rewriter, OAuthRewriter):
            return False
        if self._find_pending(request, rewriter) or rewriter.table.find_endpoint(path):
            return True
        if query and parse_form(query).keys() >= {"code", "iss"}:  # an unexpected callback, not for the MCP server
            return True
        if _has_basic_credentials(request):
            self._server_credentials.put(hash(request.headers["authorization"]), True)
        return False

    async def route_request(self, request: Request, rewriter: UrlRewriter) -> ForwardedRequest | LocalResponse:
        if not isinstance(rewriter, OAuthRewriter):
            return self._reject_request(403, "--oauth serves only loopback clients that use a loopback host name")
        if request.body is None or len(request.body) > MAX_DOCUMENT_BYTES:
            return self._reject_request(413, f"the body of an OAuth request exceeds {MAX_DOCUMENT_BYTES} bytes")
        path, query = _split_target(request, rewriter)
        if (pending := self._find_pending(request, rewriter)) is not None:
            return self._redirect_to_client(request, query, pending)
        form = request.body.decode("latin-1")
        parameters = parse_form(query) | parse_form(form)
        if rewriter.table.find_endpoint(path) is None:
            await self._discover_endpoints(rewriter, parameters.get("resource", ""))
        if (endpoint := rewriter.table.find_endpoint(path)) is None:
            reason = f"--oauth forwards only to the endpoints in the metadata of {rewriter.upstream_origin}"
            return self._reject_request(404, reason)
        is_post_endpoint = endpoint.kind in _POST_ENDPOINTS
        if not is_post_endpoint and request.http_method not in ("GET", "HEAD", "OPTIONS"):
            return self._reject_request(405, f"--oauth forwards only GET to the {endpoint.kind} endpoint")
        if feature := find_unsupported_feature(
            parameters, request.headers, rewriter.proxy_origin, endpoint.has_iss_parameter
        ):
            return self._reject_request(400, f"--oauth cannot forward {feature}; use forward mode")
        if endpoint.kind == "authorize":
            query = self._rewrite_parameters(query, endpoint, rewriter)
        elif endpoint.kind == "token":
            request = replace(request, body=self._rewrite_parameters(form, endpoint, rewriter).encode("latin-1"))
        request = replace(request, url=endpoint.url + (f"?{query}" if query else ""))
        if endpoint.kind == "authorize":  # the browser must visit the real origin, which has the user's cookies
            return self._redirect_browser(request, request.url)
        has_client_credentials = (
            is_post_endpoint
            and _has_basic_credentials(request)
            and not self._server_credentials.get(hash(request.headers["authorization"]))
        )
        return create_forwarded_request(request, endpoint, rewriter, has_client_credentials)

    async def _discover_endpoints(self, rewriter: OAuthRewriter, resource: str) -> None:
        started_at, task = self._discoveries.get(rewriter.upstream_origin, (0.0, None))
        if task is None or (task.done() and get_time() - started_at > _DISCOVERY_INTERVAL_SECONDS):
            task = asyncio.Task(discover_endpoints(rewriter, resource, self.create_http_transport))
            self._discoveries[rewriter.upstream_origin] = get_time(), task
        await asyncio.shield(task)

    def _rewrite_parameters(self, form: str, endpoint: Endpoint, rewriter: OAuthRewriter) -> str:
        parameters = parse_form(form)
        client_uri = parameters.get("redirect_uri", "")
        proxy_uri = (
            rewrite_redirect_uri(client_uri, rewriter.proxy_origin) if endpoint.has_iss_parameter else client_uri
        )
        if proxy_uri != client_uri and "response_type" in parameters:
            key = make_callback_key(rewriter.upstream_origin, urlsplit(proxy_uri).path, parameters.get("state", ""))
            self._pending.put(key, PendingAuthorization(client_uri, proxy_uri, endpoint, rewriter))
            if PATH_PREFIX in proxy_uri:
                self._context.warn(f"the authorization server must accept the redirect URI {proxy_uri} for this client")
        replace_uri = lambda uri: proxy_uri if uri == client_uri else uri  # noqa: E731
        return rewrite_form(form, {"resource": rewriter.restore_resource, "redirect_uri": replace_uri})

    def _find_pending(self, request: Request, rewriter: UrlRewriter) -> PendingAuthorization | None:
        path, query = _split_target(request, rewriter)
        if not query or request.http_method != "GET":
            return None
        parameters = parse_form(query)
        if parameters.keys().isdisjoint(("code", "error")):
            return None
        return self._pending.get(make_callback_key(rewriter.upstream_origin, path, parameters.get("state", "")))

    def _redirect_to_client(self, request: Request, query: str, pending: PendingAuthorization) -> LocalResponse:
        rewriter = pending.rewriter
        client_query = rewrite_form(query, {"iss": lambda issuer: rewriter.rewrite_issuer(issuer, pending.endpoint)})
        client_base, _, own_query = pending.client_uri.partition("?")
        if own_query and "?" not in pending.proxy_uri:
            client_query = f"{own_query}&{client_query}"
        observed = replace(request, url=f"{pending.proxy_uri.partition('?')[0]}?{query}")
        return self._redirect_browser(observed, f"{client_base}?{client_query}")

    def _redirect_browser(self, request: Request, location: str) -> LocalResponse:
        """Emit `request`. The response of its real recipient is not observed, and the redirect is the proxy's."""
        sink, t = self._context.sink, get_time()
        sink.emit(replace(request, headers={"host": split_url(request.url)[0].partition("//")[2]}))
        sink.emit(ResponseHead(t, request.exchange_id, 302, {}, DELIVERED))
        sink.emit(ResponseEnd(t, request.exchange_id, "proxy", True))
        return LocalResponse(302, {"location": location, "cache-control": "no-store"})

    def _reject_request(self, status: int, reason: str) -> LocalResponse:
        self._context.warn(f"{reason}; the client gets {status}")
        error = {"error": "invalid_request", "error_description": f"mcp-audit: {reason}"}  # clients show this format
        return LocalResponse(status, {"content-type": JSON}, json.dumps(error).encode())


def _split_target(request: Request, rewriter: UrlRewriter) -> tuple[str, str]:
    path, _, query = request.url.removeprefix(rewriter.upstream_origin).partition("?")
    return path, query


def _has_basic_credentials(request: Request) -> bool:
    return request.headers.get("authorization", "")[:6].lower() == "basic "
