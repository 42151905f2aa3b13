"""The mitmproxy addon that passes traffic to a RelayService, through flows or through the fast relay."""

import asyncio
from collections.abc import Callable
from functools import partial

from mitmproxy import connection, ctx, http

from mcp_audit.faults.response_writer import ResponseWriter
from mcp_audit.observations.types import Request, Unaudited
from mcp_audit.relay.exchange import Relay
from mcp_audit.relay.oauth.routes import ForwardedRequest, LocalResponse
from mcp_audit.relay.request_decoder import decode_request_body
from mcp_audit.relay.service import RelayService, allocate_exchange_id
from mcp_audit.relay.url_rewriter import UrlRewriter
from mcp_audit.transports import hosts, socket_options
from mcp_audit.transports.forwarded import get_client_origin
from mcp_audit.transports.hop_by_hop import apply_hop_by_hop_changes
from mcp_audit.transports.mitm import compat
from mcp_audit.transports.mitm.fast_layer import select_layer
from mcp_audit.transports.mitm.fast_routing import create_http_transport, route_oauth_request
from mcp_audit.transports.mitm.http_layers import install_http_layers
from mcp_audit.transports.mitm.proxy_layers import route_flow
from mcp_audit.transports.mitm.stream_interceptor import StreamInterceptor
from mcp_audit.transports.proxy_environment import ProxyEnvironment
from mcp_audit.util.clock import get_time
from mcp_audit.util.memory_budget import UNTRACKED_MAX_BYTES
from mcp_audit.wire.headers import SSE, VERSION_HEADER, Headers, fold_raw_headers, parse_media_type
from mcp_audit.wire.unaudited import UnauditedReason

# Keys of flow.metadata.
EXCHANGE_ID_KEY = "mcp_exchange"
_CLIENT_HOST_KEY = "mcp_host"

_IDLE_TIMEOUT_SECONDS = 365 * 24 * 3600  # a tcp_timeout of 0 does not disable it
_HALF_OPEN_POLL_SECONDS = 0.05
_BODY_OPTIONS = ("body_size_limit", "intercept", "modify_body")  # they cannot act on a streamed body
_BODY_FLOW_DETAIL = 3  # from this level, mitmdump prints bodies


class RelayAddon:
    _service: RelayService

    def __init__(self, proxies: ProxyEnvironment | None = None) -> None:
        """`proxies` is None under mitmproxy's own commands, where the proxy variables usually name mitmproxy itself."""
        self._proxies = proxies or ProxyEnvironment({})
        self._has_proxies = bool(proxies)
        self.uses_fast_relay = False
        self.exchange_listeners: list[Callable[[int, http.HTTPFlow], None]] = []  # each gets the ID of every flow
        self._rewrites_host = True
        self._needs_whole_bodies = False
        self._faulted_relays: dict[str, list[Relay]] = {}  # by client connection

    def override_default_options(self) -> None:
        """Change the options whose defaults break MCP, unless the user has set them."""
        self._rewrites_host = not ctx.options.keep_host_header
        values = {"tcp_timeout": _IDLE_TIMEOUT_SECONDS, "connection_strategy": "lazy", "keep_host_header": True}
        ctx.options.update(**{name: value for name, value in values.items() if not ctx.options.has_changed(name)})

    def set_relay(self, service: RelayService, uses_fast_relay: bool) -> None:
        """Serve all new connections with `service`."""
        self._service, self.uses_fast_relay = service, uses_fast_relay
        if service.oauth is not None:
            if self._has_proxies:  # report an unusable URL now, because a login may involve any host
                self._proxies.get_proxy("https")
            service.oauth.get_upstream_config = partial(route_oauth_request, self._proxies)
            service.oauth.create_http_transport = partial(create_http_transport, self._proxies)
        self.configure(set())
        install_http_layers()
        if not ctx.options.has_changed("stream_large_bodies"):  # or mitmproxy would buffer a body of any size
            ctx.options.update(stream_large_bodies=str(service.context.limits.message_bytes))

    def configure(self, updated: set[str]) -> None:
        options = ctx.options
        self._needs_whole_bodies = (
            any(getattr(options, name, None) for name in _BODY_OPTIONS)
            or getattr(options, "flow_detail", 0) >= _BODY_FLOW_DETAIL
            or len(getattr(options, "scripts", ())) > 1
            or compat.has_third_party_hooks()
        )

    def client_connected(self, client: connection.Client) -> None:
        if (handler := compat.find_client_handler(client)) is not None:
            handler.raise_connection_limit()
            socket_options.enable_keepalive(handler.get_transport())

    async def client_disconnected(self, client: connection.Client) -> None:
        """mitmproxy closes the upstream connections when this returns, so it waits for the end of half-open cuts."""
        relays = self._faulted_relays.pop(client.id, [])
        while any(relay.is_server_open and not relay.is_client_open for relay in relays):
            await asyncio.sleep(_HALF_OPEN_POLL_SECONDS)

    async def next_layer(self, choice: compat.NextLayer) -> None:
        mode = choice.context.client.proxy_mode
        if self._rewrites_host and isinstance(mode, compat.ReverseMode) and mode.scheme == "https":
            choice.context.server.sni = mode.address[0]  # with keep_host_header, it would be the name of the proxy
        if self.uses_fast_relay and choice.layer is None:
            choice.layer = await select_layer(choice, self._service, self._rewrites_host, self._proxies)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        request, client, budget = flow.request, flow.client_conn, self._service.context.budget
        if not flow.live:
            return
        self._service.uploads.add(flow)
        headers = fold_raw_headers(request.headers.fields)
        _remove_hop_by_hop_headers(flow, headers)
        if self._rewrites_host and isinstance(client.proxy_mode, compat.ReverseMode):
            client_host = flow.metadata[_CLIENT_HOST_KEY] = request.host_header or ""
            authority = hosts.format_authority(request.scheme, request.host, request.port)
            request.host_header = hosts.select_upstream_host(
                client_host, authority, hosts.is_loopback(client.sockname[0])
            )
        if self._has_proxies:
            route_flow(flow, self._proxies)
        if _may_have_large_body(request, headers) and (stream := compat.find_flow_stream(flow)):
            stream.evict_failed_connections()  # it may connect before its body is complete
            stream.limit_request_buffer(lambda size: size <= UNTRACKED_MAX_BYTES or budget.reserve(flow, size))

    async def request(self, flow: http.HTTPFlow) -> None:
        service, raw_body = self._service, flow.request.raw_content
        if not flow.live or flow.response is not None:
            service.uploads.discard(flow)
            return
        headers, body = _get_client_headers(flow), raw_body
        if body and "content-encoding" in headers:
            body = await decode_request_body(body, headers["content-encoding"], service.context.limits.message_bytes)
        service.uploads.discard(flow)
        if (stream := compat.find_flow_stream(flow)) is None:
            if flow.client_conn.connected:
                self._count_unaudited(UnauditedReason.FLOW_NOT_FOUND)
            return
        stream.evict_failed_connections()
        rewriter = _create_rewriter(flow, headers)
        request = _create_observation(flow, headers, body, rewriter)
        route: ForwardedRequest | None = None
        if service.oauth is not None and rewriter is not None:
            rewriter = service.oauth.bind_rewriter(request, rewriter)
            if service.oauth.is_oauth_request(request, rewriter):
                result = await service.oauth.route_request(request, rewriter)
                if isinstance(result, LocalResponse):
                    flow.response = http.Response.make(result.status, result.body, result.headers)
                    return
                _retarget_flow(flow, result)
                route_flow(flow, self._proxies)
                route, request, rewriter = result, result.request, None
        interceptor = StreamInterceptor(flow, stream, rewriter)
        writer: ResponseWriter = interceptor if route is None else route.wrap_writer(interceptor)
        if is_large := len(raw_body or b"") > UNTRACKED_MAX_BYTES:
            service.context.budget.release(flow)
        relay = interceptor.relay = (
            service.open_exchange(request, writer, rewriter)
            if route is None
            else service.open_oauth_exchange(request, writer)
        )
        if is_large and request.body is None:  # otherwise the relay counts it
            service.context.budget.reserve(flow, len(raw_body or b""))
        flow.metadata[EXCHANGE_ID_KEY] = request.exchange_id
        for listener in self.exchange_listeners:
            listener(request.exchange_id, flow)
        # The server already has a streamed request. If a fault rejected it, the client's retry would run it twice.
        if raw_body is not None and service.must_wait(request):
            relay = interceptor.relay = await service.prepare_exchange(relay, request, writer, rewriter)
            if not relay.is_passthrough:
                self._apply_request_faults(flow, relay)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        response = flow.response
        if response is None or not flow.live:
            return
        relay = self._service.relays.get(flow.metadata.get(EXCHANGE_ID_KEY, 0))
        is_redirect = relay is None and "location" in response.headers  # otherwise the interceptor rewrites it
        if is_redirect and (rewriter := _create_rewriter(flow, _get_client_headers(flow))):
            response.headers["location"] = rewriter.rewrite_url(response.headers["location"])
        is_streamed = not self._needs_whole_bodies or (relay is not None and relay.may_be_mcp)
        if is_streamed or parse_media_type(response.headers.get("content-type", "")) == SSE:
            response.stream = response.stream or True

    def response(self, flow: http.HTTPFlow) -> None:
        self._service.uploads.discard(flow)
        if flow.live:
            self._service.context.budget.release(flow)
            if flow.request.stream and EXCHANGE_ID_KEY not in flow.metadata and VERSION_HEADER in flow.request.headers:
                self._count_unaudited(UnauditedReason.REQUEST_INCOMPLETE)

    error = response

    def _apply_request_faults(self, flow: http.HTTPFlow, relay: Relay) -> None:
        earlier_relays = self._faulted_relays.get(flow.client_conn.id, ())
        self._faulted_relays[flow.client_conn.id] = [
            *(other for other in earlier_relays if other.is_server_open),
            relay,
        ]
        for name in relay.removed_headers:
            del flow.request.headers[name]
        if not relay.forwards_request:
            flow.response = http.Response.make(503, b"A fault of mcp-audit replaced the server's response.")

    def _count_unaudited(self, reason: UnauditedReason) -> None:
        self._service.context.sink.emit(Unaudited(get_time(), reason.value))


def _retarget_flow(flow: http.HTTPFlow, route: ForwardedRequest) -> None:
    request, headers = flow.request, route.request.headers
    request.scheme, request.host, request.port = route.get_address()
    request.path, request.raw_content = route.get_target(), route.request.body
    request.headers = http.Headers([(name.encode(), value.encode("latin-1")) for name, value in headers.items()])
    request.host_header = headers["host"]


def _remove_hop_by_hop_headers(flow: http.HTTPFlow, headers: Headers) -> None:
    request = flow.request
    for name, value in apply_hop_by_hop_changes(headers).items():
        if name == "te" and not (request.is_http10 or request.is_http11):
            continue  # in HTTP/2 it only announces support for trailers, which gRPC requires
        is_for_next_proxy = isinstance(flow.client_conn.proxy_mode, compat.UpstreamMode) and request.scheme == "http"
        if value is not None:
            request.headers[name] = value
        elif not (name == "proxy-authorization" and is_for_next_proxy):
            del request.headers[name]


def _may_have_large_body(request: http.Request, headers: Headers) -> bool:
    length = headers.get("content-length", "")
    is_small = length.isdecimal() and len(length) < 10 and int(length) <= UNTRACKED_MAX_BYTES
    return request.method != "GET" and not is_small


def _get_client_headers(flow: http.HTTPFlow) -> Headers:
    headers = fold_raw_headers(flow.request.headers.fields)
    headers["host"] = flow.metadata.get(_CLIENT_HOST_KEY) or flow.request.host_header or ""
    return headers


def _create_observation(
    flow: http.HTTPFlow, headers: Headers, body: bytes | None, rewriter: UrlRewriter | None
) -> Request:
    request, client = flow.request, flow.client_conn
    url = rewriter.upstream_origin + request.path if rewriter else request.pretty_url
    fields = request.method, url, headers, body, client.peername[0], client.id
    return Request(get_time(), allocate_exchange_id(), *fields)


def _create_rewriter(flow: http.HTTPFlow, headers: Headers) -> UrlRewriter | None:
    if not isinstance(flow.client_conn.proxy_mode, compat.ReverseMode):
        return None
    request = flow.request
    upstream_origin = f"{request.scheme}://{hosts.format_authority(request.scheme, request.host, request.port)}"
    return UrlRewriter(upstream_origin, get_client_origin(headers, "https" if flow.client_conn.tls else "http"))
