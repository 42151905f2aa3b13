"""Parses OAuth messages, and masks their secrets by parameter name, whatever their length or format.

The tracker reads only masked messages, so a recording gives it the same input as the live traffic.
"""

import base64
import json
import re
from contextlib import suppress
from copy import replace
from typing import Any
from urllib.parse import parse_qsl, unquote_plus

from mcp_audit.observations.types import Request, ResponseHead, TokenClaims
from mcp_audit.privacy.masking import Masker
from mcp_audit.protocol.oauth.model import MAX_VALUE_CHARS
from mcp_audit.wire.headers import remove_framing_headers
from mcp_audit.wire.jsonrpc import JsonObject, parse_json

_SECRET_NAME = re.compile(r"(?:token|secret|assertion|verifier|password|token_hint|(?:device|user)_?code)$", re.I)
_SECRET_PARAMETERS = frozenset({"code", "code_challenge", "state", "nonce"})  # a plain challenge is the verifier
_PARAMETER = re.compile(r"(?<![^?&#])([^=?&#]{1,64})=([^&#]+)")
_FORM = re.compile(r"[\w.%-]{1,64}=\S*\s*")
MAX_LIST_ITEMS = 32
_MAX_PARAMETERS = 32
_MAX_JSON_DEPTH = 8
_MAX_JWT_CHARS = 1 << 15
_MAX_EXPIRY = 1e11


def parse_object(body: bytes | None) -> JsonObject | None:
    with suppress(ValueError, RecursionError):
        if body and type(value := parse_json(body)) is dict:
            return value
    return None


def get_string(document: JsonObject, name: str) -> str:
    """Return the member `name` of `document`, or "" unless it is a string of at most MAX_VALUE_CHARS."""
    value = document.get(name)
    return value if type(value) is str and len(value) <= MAX_VALUE_CHARS else ""


def get_strings(document: JsonObject, name: str) -> tuple[str, ...]:
    """Return the strings in the array `name` of `document`. A single string counts as an array of one."""
    value = document.get(name)
    items = value[:MAX_LIST_ITEMS] if type(value) is list else [value]
    return tuple(item for item in items if type(item) is str and 0 < len(item) <= MAX_VALUE_CHARS)


def get_seconds(document: JsonObject, name: str) -> float | None:
    """Return the member `name` of `document` if it is a positive number, or a string of one."""
    with suppress(ValueError, TypeError, OverflowError):
        if type(value := document.get(name, "")) is not bool and 0 < (seconds := float(value)) < _MAX_EXPIRY:
            return seconds
    return None


def parse_parameters(url: str, body: bytes | None = b"") -> dict[str, str]:
    """Return the non-empty parameters in the query of `url`, and in `body`, which is a form or a JSON object."""
    pairs = parse_qsl(url.partition("#")[0].partition("?")[2])
    if (document := parse_object(body)) is not None:
        pairs += [(name, value) for name, value in document.items() if type(value) is str and value]
    elif body:
        pairs += parse_qsl(body.decode(errors="replace").strip())
    parameters: dict[str, str] = {}
    for name, value in pairs[:_MAX_PARAMETERS]:
        joined = f"{parameters[name]} {value}" if parameters.get(name, value) != value else value
        parameters[name[:MAX_VALUE_CHARS]] = joined[:MAX_VALUE_CHARS]
    return parameters


def describe_error(fields: JsonObject) -> str:
    """Return the OAuth error code and description in `fields`, or "" if there is no code."""
    code, description = get_string(fields, "error"), get_string(fields, "error_description")
    return f"{code}: {description}" if code and description else code


def parse_claims(t: float, token: str, pseudonym: str) -> TokenClaims | None:
    """Return the unverified claims of `token`, or None if it is not a readable JWT."""
    if token.count(".") != 2 or not token.startswith("ey") or len(token) > _MAX_JWT_CHARS:
        return None
    with suppress(ValueError):
        if (claims := parse_object(base64.urlsafe_b64decode(token.split(".")[1] + "=="))) is not None:
            audience = " ".join(get_strings(claims, "aud"))
            scope = " ".join(get_strings(claims, "scope") or get_strings(claims, "scp"))[:MAX_VALUE_CHARS]
            audience = audience if len(audience) <= MAX_VALUE_CHARS else ""
            return TokenClaims(t, pseudonym, get_string(claims, "iss"), audience, scope, get_seconds(claims, "exp"))
    return None


class MessageMasker:
    def __init__(self, masker: Masker) -> None:
        self._masker = masker

    def mask_request(self, request: Request) -> Request:
        body = self.mask_body(request.body, is_request=True) if request.body else request.body
        headers = {name: value for name, value in remove_framing_headers(request.headers).items() if name != "referer"}
        return replace(request, url=self._mask_parameters(request.url), headers=headers, body=body)

    def mask_head(self, head: ResponseHead) -> ResponseHead:
        headers = remove_framing_headers(head.headers)
        if "location" in headers:
            headers["location"] = self._mask_parameters(headers["location"])
        return replace(head, headers=headers, is_decoded=True)

    def mask_body(self, body: bytes, *, is_request: bool = False) -> bytes | None:
        """Return `body` masked, or None unless it is a JSON object or a form: other content may hide any secret."""
        if (document := parse_object(body)) is not None:
            masked = self._mask_value(document, is_request, _MAX_JSON_DEPTH)
            return body if masked == document else json.dumps(masked, default=str).encode()
        text = body.decode(errors="replace")
        return self._mask_parameters(text.strip()).encode() if _FORM.fullmatch(text.replace(" ", "+")) else None

    def _mask_value(self, value: Any, is_request: bool, depth: int, name: str = "") -> Any:
        if type(value) is dict:
            return {key: self._mask_value(item, is_request, depth - 1, key) for key, item in value.items() if depth > 0}
        if type(value) is list:
            return [self._mask_value(item, is_request, depth - 1, name) for item in value if depth > 0]
        if type(value) is not str:
            return value
        if _SECRET_NAME.search(name) or (is_request and name in _SECRET_PARAMETERS):
            return self._mask_secret(value)
        if name == "client_id" or value.startswith("http"):
            # A random-looking part of a later request's URL is masked, so it must be masked here too.
            self._masker.learn_headers({}, value if value.startswith("http") else f"/{value}")
        return value

    def _mask_parameters(self, text: str) -> str:
        def mask_parameter(match: re.Match[str]) -> str:
            name = unquote_plus(match[1])
            if name in _SECRET_PARAMETERS or _SECRET_NAME.search(name):
                return f"{match[1]}={self._mask_secret(unquote_plus(match[2]))}"
            return match[0]

        return _PARAMETER.sub(mask_parameter, text)

    def _mask_secret(self, secret: str) -> str:
        self._masker.learn_fields(json.dumps({"secret": secret}).encode())  # an error description may quote it
        return self._masker.get_pseudonym(secret)
