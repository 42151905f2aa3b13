"""Detects the requests that cannot work through the proxy. Forwarding one would blame a party for the rewriting."""

import base64
from contextlib import suppress

from mcp_audit.relay.oauth.writer import parse_document
from mcp_audit.wire.headers import Headers


def find_unsupported_feature(
    parameters: dict[str, str], headers: Headers, proxy_origin: str, has_callback: bool
) -> str:
    """Return a description of the feature, or "". `has_callback`: the authorization response passes the proxy."""
    signed_values = (
        ("a client assertion (private_key_jwt)", parameters.get("client_assertion", ""), "aud"),
        ("a signed request object", parameters.get("request", ""), "aud"),
        ("a DPoP proof", headers.get("dpop", ""), "htu"),
    )
    for description, token, claim in signed_values:
        if f"{proxy_origin}/" in f"{_get_claim(token, claim)}/":
            return f"{description} whose signed `{claim}` is the proxy's URL"
    if has_callback and parameters.get("response_mode", "query") != "query":
        return "a response_mode other than query"
    return ""


def _get_claim(token: str, name: str) -> object:
    with suppress(ValueError, IndexError):
        return (parse_document(base64.urlsafe_b64decode(token.split(".")[1] + "==")) or {}).get(name)
    return None
