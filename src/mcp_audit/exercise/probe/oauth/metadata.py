"""Fetches and validates protected resource metadata (RFC 9728) and authorization server metadata (RFC 8414)."""

from dataclasses import dataclass
from typing import Any

from mcp_audit.exercise.probe.oauth.options import OAuthError
from mcp_audit.exercise.probe.oauth.transport import OAuthTransport, format_url
from mcp_audit.exercise.probe.oauth.url_policy import is_resource_of, quote_value, validate_url
from mcp_audit.exercise.probe.target import Target
from mcp_audit.protocol.oauth.urls import RESOURCE_METADATA_PATH, get_origin, list_metadata_urls, split_url
from mcp_audit.protocol.revisions import V2025_11
from mcp_audit.wire.headers import VERSION_HEADER
from mcp_audit.wire.jsonrpc import JsonObject

_MAX_ISSUERS = 5


class MetadataNotFoundError(OAuthError):
    """No candidate URL returned a JSON object."""


@dataclass(frozen=True, slots=True)
class ProtectedResource:
    identifier: Any  # the `resource` value as published; see `validate_resource`
    issuers: list[str]
    scopes: list[str]  # that a login requests
    has_metadata: bool = True  # False for a 2025-03-26 server, whose origin is the issuer


def get_strings(document: JsonObject, key: str) -> list[str]:
    """Return the strings in the array `document[key]`."""
    values = document.get(key)
    return [value for value in values if type(value) is str] if type(values) is list else []


def list_resource_metadata_urls(target: Target, challenge: dict[str, str]) -> list[str]:
    if "resource_metadata" in challenge:
        return [challenge["resource_metadata"]]
    origin, path = split_url(target.name)
    return list(dict.fromkeys([origin + RESOURCE_METADATA_PATH + path.rstrip("/"), origin + RESOURCE_METADATA_PATH]))


async def fetch_resource(transport: OAuthTransport) -> ProtectedResource:
    """Follow the challenge in `transport.context`, or else the well-known URLs, to the resource metadata."""
    target, challenge = transport.context.target, transport.context.challenge or {}
    scopes = challenge.get("scope", "").split()
    try:
        document = await _fetch_first(transport, "resource metadata", list_resource_metadata_urls(target, challenge))
    except MetadataNotFoundError:
        if "resource_metadata" in challenge:
            raise
        return ProtectedResource(target.name, [get_origin(target.name)], scopes, has_metadata=False)
    if not (issuers := get_strings(document, "authorization_servers")):
        raise OAuthError("the resource metadata lists no authorization_servers")
    scopes = scopes or get_strings(document, "scopes_supported")
    return ProtectedResource(document.get("resource"), issuers[:_MAX_ISSUERS], scopes)


def validate_resource(resource: ProtectedResource, target: Target) -> None:
    """Raise OAuthError unless `resource` is `target`, which could otherwise obtain a token for another server."""
    if not is_resource_of(resource.identifier, target):
        raise OAuthError(
            f"the resource metadata has resource {quote_value(resource.identifier)}, which is not {target.name}"
        )


async def fetch_issuer_metadata(transport: OAuthTransport, resource: ProtectedResource, issuer: str) -> JsonObject:
    """Return the metadata of `issuer`. Raise OAuthError if there is none, or if it names another issuer."""
    urls = list_metadata_urls(str(validate_url(issuer, "the issuer", transport.context.target)))
    try:
        document = await _fetch_first(transport, "authorization server metadata", urls)
    except MetadataNotFoundError as error:
        if resource.has_metadata:
            raise
        raise OAuthError("the server publishes no OAuth metadata at its well-known URLs") from error
    if document.get("issuer") not in ((issuer,) if resource.has_metadata else (issuer, f"{issuer}/")):
        raise OAuthError(
            f"the authorization server metadata has issuer {quote_value(document.get('issuer'))}, "
            f"but was fetched for {quote_value(issuer)}"
        )
    return document


def validate_browser_login(document: JsonObject, target: Target) -> None:
    """Raise OAuthError unless the issuer metadata `document` permits an authorization code grant with PKCE."""
    for name in ("authorization_endpoint", "token_endpoint"):
        validate_url(document.get(name), name, target)
    if "S256" not in get_strings(document, "code_challenge_methods_supported"):
        raise OAuthError("the authorization server does not list S256 in code_challenge_methods_supported")


async def _fetch_first(transport: OAuthTransport, label: str, urls: list[str]) -> JsonObject:
    failures = []
    for url in urls:
        response = await transport.request_json(f"the {label} URL", url, headers={VERSION_HEADER: V2025_11})
        if response.is_success:
            return response.document
        failures.append(f"{format_url(url)} returned {response.describe_failure()}")
    raise MetadataNotFoundError(f"no {label} was found: {'; '.join(failures)}")
