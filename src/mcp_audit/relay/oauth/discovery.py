"""Fills an empty allowlist for a client that cached the metadata from an earlier run of the proxy."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import httpx

from mcp_audit.protocol.oauth.urls import RESOURCE_METADATA_PATH, list_metadata_urls, split_url
from mcp_audit.relay.oauth.endpoints import Endpoint
from mcp_audit.relay.oauth.rewriter import OAuthRewriter
from mcp_audit.relay.oauth.url_policy import find_url_problem
from mcp_audit.relay.oauth.writer import MAX_DOCUMENT_BYTES, parse_document
from mcp_audit.wire.jsonrpc import JsonObject

_TIMEOUT_SECONDS = 10.0
_MAX_ISSUERS = 4

type TransportFactory = Callable[[str, str, int], httpx.AsyncBaseTransport]


async def discover_endpoints(rewriter: OAuthRewriter, resource: str, create_transport: TransportFactory) -> None:
    """Add the endpoints in the server's metadata to `rewriter.table`. `resource` is the client's value, or ""."""
    origin = rewriter.upstream_origin
    root_url, path = origin + RESOURCE_METADATA_PATH, split_url(resource)[1].rstrip("/")
    urls = [rewriter.table.challenge_url, root_url + path if path.startswith("/") else "", root_url]
    with suppress(TimeoutError):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            document = await _fetch_first_document(create_transport, [url for url in dict.fromkeys(urls) if url])
            rewriter.rewrite_metadata(document, Endpoint("resource-metadata", root_url))
            listed = document.get("authorization_servers")
            for issuer in listed[:_MAX_ISSUERS] if type(listed) is list else [origin]:
                if type(issuer) is str and not find_url_problem(issuer, origin):
                    metadata = await _fetch_first_document(create_transport, list_metadata_urls(issuer))
                    rewriter.rewrite_metadata(metadata, Endpoint("server-metadata", issuer, type(listed) is not list))


async def _fetch_first_document(create_transport: TransportFactory, urls: list[str]) -> JsonObject:
    for url in urls:
        with suppress(httpx.HTTPError, httpx.InvalidURL, ValueError):
            target = httpx.URL(url)
            port = target.port or (443 if target.scheme == "https" else 80)
            async with (
                httpx.AsyncClient(transport=create_transport(target.scheme, target.host, port)) as client,
                client.stream("GET", url, headers={"accept-encoding": "identity"}) as response,
            ):
                body = bytearray()
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > MAX_DOCUMENT_BYTES:
                        break
                if response.status_code == 200 and (document := parse_document(bytes(body))):
                    return document
    return {}
