"""Selects the server of a fast relay connection, with mitmproxy's options for upstream TLS."""

import asyncio
import re
import ssl
from functools import lru_cache
from typing import TYPE_CHECKING

import certifi
from mitmproxy import connection, ctx

from mcp_audit.transports import hosts
from mcp_audit.transports.http1.upstream_config import ReverseOptions, UpstreamConfig
from mcp_audit.transports.mitm import compat
from mcp_audit.transports.proxy_environment import ForwardProxy, ProxyEnvironment
from mcp_audit.util.bounded_cache import BoundedCache

if TYPE_CHECKING:
    import httpx

_ABSOLUTE_REQUEST_LINE = re.compile(
    rb"[A-Z]{3,} (https?)://([\w.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(?::(\d{1,5}))?(?:[/?][!-~]*)? HTTP/1\.[01]\r\n"
)
_MAX_CACHED_SERVERS = 256
_MAX_PORT = 65535
_ALPN_PROBE_TIMEOUT_SECONDS = 3.0

_get_upstream_config = lru_cache(_MAX_CACHED_SERVERS)(UpstreamConfig)
_http1_servers: BoundedCache[bool] = BoundedCache(_MAX_CACHED_SERVERS)


def route_connection(
    client: connection.Client, server: connection.Server, rewrites_host: bool, proxies: ProxyEnvironment
) -> UpstreamConfig | None:
    """Return the server of a reverse proxy or a CONNECT tunnel, or None if mitmproxy must serve the connection."""
    mode, reverse, uses_tls = client.proxy_mode, None, client.tls
    if server.address is None or _is_served_by_mitmproxy(*server.address[:2]):
        return None
    if isinstance(mode, compat.ReverseMode):
        uses_tls = mode.scheme == "https"
        reverse = ReverseOptions(
            rewrites_host, hosts.is_loopback(client.sockname[0]), "https" if client.tls else "http"
        )
    tls, server_name = (get_tls_context(), server.sni or client.sni) if uses_tls else (None, None)
    host, port = server.address[:2]
    proxy = proxies.find_proxy("https" if uses_tls else "http", host, port)
    return _get_upstream_config(host, port, tls, server_name, reverse, proxy, _get_proxy_tls_context(proxy))


def route_oauth_request(proxies: ProxyEnvironment, scheme: str, host: str, port: int) -> UpstreamConfig:
    tls, proxy = get_tls_context() if scheme == "https" else None, proxies.find_proxy(scheme, host, port)
    return UpstreamConfig(host, port, tls, None, None, proxy, _get_proxy_tls_context(proxy))


def create_http_transport(proxies: ProxyEnvironment, scheme: str, host: str, port: int) -> httpx.AsyncHTTPTransport:
    """Return a transport for the relay's own requests to one server."""
    import httpx

    if (proxy := proxies.find_proxy(scheme, host, port)) is None:
        return httpx.AsyncHTTPTransport(verify=get_tls_context())
    headers = {"Proxy-Authorization": proxy.authorization} if proxy.authorization else {}
    httpx_proxy = httpx.Proxy(proxy.url, ssl_context=_get_proxy_tls_context(proxy), headers=headers)
    return httpx.AsyncHTTPTransport(verify=get_tls_context(), proxy=httpx_proxy)


def route_request(raw_head: bytes) -> UpstreamConfig | None:
    """Return the server in the absolute-form target of `raw_head`, or None if mitmproxy must serve the request."""
    if (line := _ABSOLUTE_REQUEST_LINE.match(raw_head)) is None:
        return None
    uses_tls, host = line[1] == b"https", line[2].decode().strip("[]")
    port = int(line[3] or (443 if uses_tls else 80))
    if not 0 < port <= _MAX_PORT or _is_served_by_mitmproxy(host, port):
        return None
    return _get_upstream_config(host, port, get_tls_context() if uses_tls else None, None, None)


async def probe_http1_support(config: UpstreamConfig) -> bool:
    """Return whether the server selects HTTP/1.1 in a TLS handshake. Only a positive result is cached."""
    key = f"{config.host} {config.port} {config.server_name}"
    if config.tls is None or _http1_servers.get(key):
        return True
    try:
        async with asyncio.timeout(_ALPN_PROBE_TIMEOUT_SECONDS):
            transport = await config.open_connection(asyncio.Protocol())
    except OSError, ValueError:
        return False
    ssl_object = transport.get_extra_info("ssl_object")
    is_supported = ssl_object is not None and ssl_object.selected_alpn_protocol() == "http/1.1"
    transport.close()
    if is_supported:
        _http1_servers.put(key, True)
    return is_supported


def _is_served_by_mitmproxy(host: str, port: int) -> bool:
    """mitmproxy serves its certificate page, and rejects a connection to one of its own listeners."""
    return host.lower() == compat.get_onboarding_host() or any(
        port == listen_port and (host in (listen_host, "0.0.0.0", "::") or hosts.is_loopback(host))
        for listen_host, listen_port, *_ in compat.list_listen_addresses()
    )


def get_tls_context() -> ssl.SSLContext:
    options = ctx.options
    trusted_cas = options.ssl_verify_upstream_trusted_ca, options.ssl_verify_upstream_trusted_confdir
    return _create_tls_context(options.ssl_insecure, *trusted_cas)


def _get_proxy_tls_context(proxy: ForwardProxy | None) -> ssl.SSLContext | None:
    return get_tls_context() if proxy is not None and proxy.scheme == "https" else None


@lru_cache(4)
def _create_tls_context(is_insecure: bool, ca_file: str | None, ca_directory: str | None) -> ssl.SSLContext:
    """The context accepts the same certificates and ciphers as mitmproxy."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(ca_file if ca_file or ca_directory else certifi.where(), ca_directory)
    context.hostname_checks_common_name = False
    context.set_ciphers(":".join(compat.DEFAULT_CIPHERS))
    context.set_alpn_protocols(["http/1.1"])
    if is_insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.options |= ssl.OP_LEGACY_SERVER_CONNECT
    return context
