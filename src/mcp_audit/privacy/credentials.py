"""The secrets in HTTP headers and URLs."""

import base64
import re
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote

from mcp_audit.privacy.detection import find_secret_spans
from mcp_audit.privacy.escapes import Span
from mcp_audit.privacy.searchable_secrets import is_searchable_field_value, is_searchable_secret, strip_quotes
from mcp_audit.privacy.secret_patterns import SECRET_NAMES
from mcp_audit.wire.headers import Headers

PARAM_HEADER_PREFIX = "mcp-param-"  # such a header repeats a tool argument, and is secret if the argument is

_SECRET_NAME = re.compile(
    rf"{SECRET_NAMES}|signature|assertion|authentication|(?:^|[-_])(?:key|auth|session|dpop|pat|pass|otp|totp|psk|sig|hmac|csrf|xsrf)$"
    r"|^x-(?:amzn-oidc-(?:data|identity)|ms-client-principal|vercel-protection-bypass|honeycomb-team|sentry-auth|auth-code)$"
)
_PUBLIC_NAME = re.compile(rf"access-control-|{PARAM_HEADER_PREFIX}|sec-|idempotency-|.*rate-?limit|.*-authenticate$")
_SCHEME = re.compile(r"(?:[A-Za-z]{1,16}|AWS4-[\w-]{1,24}) +|(?i:bearer|basic)$")
_COOKIE = re.compile(r'(?:^|;|, (?=[\w.-]+=)) *(?:[^=;]*=)?"?((?:[^;",]|,(?! [\w.-]+=))*)')
_SET_COOKIE = re.compile(r'^(?:[^=;\n]*=)?"?([^;"\n]*)', re.MULTILINE)
_URL_PART = re.compile(r"(?<=[/=])[\w.~%+-]{20,}")
_RANDOM_TOKEN = re.compile(r"(?<![^\W_])(?=[^\W_]*\d)(?=[^\W_]*[A-Za-z])[^\W_]{12}|(?:-[0-9a-fA-F]{4}){3}-")


@lru_cache(1024)
def is_secret_header(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _PUBLIC_NAME.match(name)


def find_header_spans(name: str, value: str) -> list[Span]:
    """Return the secret spans of a secret header's `value`, excluding the scheme and cookie names and attributes."""
    if name.endswith("cookie"):
        cookies = (_SET_COOKIE if name == "set-cookie" else _COOKIE).finditer(value)
        return [Span(*cookie.span(1), cookie[1]) for cookie in cookies]
    scheme = _SCHEME.match(value) if name.endswith("authorization") else None
    start = scheme.end() if scheme else 0
    return [Span(start, len(value), value[start:])]


def extract_header_secrets(name: str, value: str) -> list[str]:
    """Return the secrets in one header that are specific enough to search for in other text."""
    if not is_secret_header(name):
        if name.startswith(PARAM_HEADER_PREFIX) and _SECRET_NAME.search(name, len(PARAM_HEADER_PREFIX)):
            return [value] if is_searchable_field_value(value) else []
        return find_url_secrets(value) if name == "location" else []
    secrets = [span.secret for span in find_header_spans(name, value)]
    if name.endswith("cookie"):
        return [form for secret in secrets for form in {secret, unquote(secret)} if is_searchable_field_value(form)]
    secrets += [
        word for word in re.split("[, ]+", secrets[0]) if word != secrets[0] and is_searchable_field_value(word)
    ]
    with suppress(ValueError):
        if value[:6].lower() == "basic ":
            secrets.append(base64.b64decode(secrets[0]).decode().partition(":")[2])
        elif not value.isascii():
            secrets.append(secrets[0].encode("latin-1").decode())
    return list(filter(is_searchable_secret, map(strip_quotes, secrets)))


def find_url_secrets(url: str) -> list[str]:
    """Return the secret parameters, password and random-looking parts of `url`. A path may hold a key or session."""
    secrets = [part for span in find_secret_spans(url) for part in {span.secret, span.secret.partition(":")[2]}]
    path_start = url.find("/", url.find("://") + 3) if "://" in url else 0
    parts = _URL_PART.findall(url, path_start) if path_start >= 0 else []
    for part in parts:
        if part.lower().startswith(("http%3a%2f%2f", "https%3a%2f%2f")):  # such as the OAuth parameter `resource`
            secrets += find_url_secrets(unquote(part))
        elif _RANDOM_TOKEN.search(part):
            secrets.append(unquote(part))
    return list(filter(is_searchable_secret, map(strip_quotes, secrets)))


def find_header_secrets(headers: Headers, url: str = "") -> list[str]:
    """Return the secret values in `headers` and `url`."""
    secrets = [*_find_secrets_cached("", url)] if url else []
    for name in _select_secret_names(tuple(headers)):
        secrets += _find_secrets_cached(name, headers[name])
    return secrets


@lru_cache(1024)
def may_hold_secrets(name: str) -> bool:
    return is_secret_header(name) or name.startswith(PARAM_HEADER_PREFIX) or name == "location"


@lru_cache(128)
def _select_secret_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(may_hold_secrets, names))


@lru_cache(256)  # a session sends the same headers with every request
def _find_secrets_cached(name: str, value: str) -> list[str]:
    """Return the secrets of a header, or of a URL if `name` is empty."""
    return extract_header_secrets(name, value) if name else find_url_secrets(value)
