"""A server behind the fast relay, and the changes to each request head that is forwarded to it."""

import asyncio
import re
import ssl
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from mcp_audit.relay.url_rewriter import UrlRewriter
from mcp_audit.transports import hosts
from mcp_audit.transports.forwarded import FORWARDED_HEADERS, get_client_origin
from mcp_audit.transports.hop_by_hop import HOP_BY_HOP_HEADERS, PERSISTENCE_OPTIONS, apply_hop_by_hop_changes
from mcp_audit.transports.http1.framing import (
    ParsedRequest,
    edit_head,
    parse_request_head,
    parse_response_head,
    replace_host,
)
from mcp_audit.transports.http1.proxy_tunnel import connect_to_proxy, open_tls_tunnel
from mcp_audit.transports.proxy_environment import ForwardProxy
from mcp_audit.util.memoize import memoize_bytes

_SPECIAL_HEADERS = HOP_BY_HOP_HEADERS | FORWARDED_HEADERS | {"expect"}
_MAX_CACHED_HEADS = 128
_MAX_CACHED_HEAD_BYTES = 4096
_ABSOLUTE_TARGET_START = re.compile(rb"(\S++ )https?://[^/?\s]++/?", re.IGNORECASE)


class OutboundRequest(Struct, frozen=True, gc=False):
    head: ParsedRequest  # as the client sent it, without hop-by-hop headers
    raw_head: bytes  # as the server receives it
    url: str
    rewriter: UrlRewriter | None  # None in forward mode
    expects_continue: bool


class ReverseOptions(NamedTuple):
    rewrites_host: bool
    listens_on_loopback: bool
    client_scheme: str


class UpstreamConfig:
    """`server_name` is the SNI, if it differs from `host`. `reverse` is None in forward mode.

    `proxy` is the forward proxy that leads to the server, and `proxy_tls` the context for an https:// proxy.
    """

    def __init__(
        self,
        host: str,
        port: int,
        tls: ssl.SSLContext | None,
        server_name: str | None,
        reverse: ReverseOptions | None,
        proxy: ForwardProxy | None = None,
        proxy_tls: ssl.SSLContext | None = None,
    ) -> None:
        self._proxy, self._proxy_tls = proxy, proxy_tls
        self.plain_http_proxy = None if tls else proxy  # it receives each request, not a CONNECT
        self.host, self.port, self.tls, self.server_name = host, port, tls, server_name
        self._reverse = reverse
        self._scheme = "https" if tls else "http"
        self._authority = hosts.format_authority(self._scheme, host, port)

    async def open_connection(self, protocol: asyncio.Protocol) -> asyncio.Transport:
        if self._proxy is None:
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: protocol, self.host, self.port, ssl=self.tls, server_hostname=self.server_name
            )
            return transport
        if self.tls is None:
            return await connect_to_proxy(self._proxy, self._proxy_tls, protocol)
        address, server_name = (self.host, self.port), self.server_name or self.host
        return await open_tls_tunnel(self._proxy, self._proxy_tls, address, self.tls, server_name, protocol)

    def convert_request_head(self, raw: bytes) -> bytes:
        """Return `raw` as the next hop expects it."""
        proxy = self.plain_http_proxy
        return raw if proxy is None else proxy.convert_request_head(raw, self._authority)

    def prepare_request(self, raw: bytes) -> OutboundRequest:
        return _prepare_cached_request(self, raw) if len(raw) <= _MAX_CACHED_HEAD_BYTES else self._prepare_request(raw)

    def _prepare_request(self, raw: bytes) -> OutboundRequest:
        if absolute_target := _ABSOLUTE_TARGET_START.match(raw):  # some servers accept only the origin form
            raw = absolute_target[1] + b"/" + raw[absolute_target.end() :]
        head = parse_request_head(raw)
        headers = head.headers
        upstream_host, origin, rewriter = _resolve_cached_host(self, headers.get("host", ""))
        if upstream_host is not None:
            raw = replace_host(raw, upstream_host)
        expects_continue = False
        if not _SPECIAL_HEADERS.isdisjoint(headers) or headers.get("connection", "close") not in PERSISTENCE_OPTIONS:
            changes = apply_hop_by_hop_changes(headers)
            expects_continue = headers.get("expect", "").lower() == "100-continue"
            if expects_continue:  # the proxy needs the body before it forwards the request, so it sends the 100 itself
                changes["expect"] = None
            raw = edit_head(raw, changes)
            if self._reverse is not None:
                rewriter = UrlRewriter(origin, get_client_origin(headers, self._reverse.client_scheme))
        raw = self.convert_request_head(raw)
        return OutboundRequest(head, raw, origin + head.target, rewriter, expects_continue and head.is_http11)

    def _resolve_host(self, client_host: str) -> tuple[str | None, str, UrlRewriter | None]:
        """Return the new Host header (None to keep it), the origin of the audited URL, and the rewriter."""
        if (reverse := self._reverse) is None:  # a CONNECT target may be an IP address, so Host names the server
            authority = client_host.removesuffix(":443" if self.tls else ":80") or self._authority
            return None, f"{self._scheme}://{authority}", None
        origin = f"{self._scheme}://{self._authority}"
        upstream_host = hosts.select_upstream_host(client_host, self._authority, reverse.listens_on_loopback)
        rewriter = UrlRewriter(origin, f"{reverse.client_scheme}://{client_host}")
        return upstream_host if reverse.rewrites_host else None, origin, rewriter


# A session repeats a few heads byte for byte. All servers share these caches, which bounds them in forward mode.
# The cached header dictionaries are shared: never modify them.
_prepare_cached_request = lru_cache(_MAX_CACHED_HEADS)(UpstreamConfig._prepare_request)
parse_cached_response = memoize_bytes(parse_response_head, _MAX_CACHED_HEADS, _MAX_CACHED_HEAD_BYTES)
_resolve_cached_host = lru_cache(64)(UpstreamConfig._resolve_host)
