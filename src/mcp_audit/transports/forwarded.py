"""The origin that the client used, which differs from the proxy's own behind a TLS terminator."""

import re

from mcp_audit.wire.headers import Headers

FORWARDED_HEADERS = frozenset(("forwarded", "x-forwarded-host", "x-forwarded-proto"))

_FORWARDED_PARAMETER = re.compile(r'(?:^|;)\s*(proto|host)="?([^";\s]*)', re.IGNORECASE)  # RFC 7239
_AUTHORITY = re.compile(r"[\w.:\[\]-]+", re.ASCII)


def get_client_origin(headers: Headers, listener_scheme: str) -> str:
    """In a list of values, the first is from the intermediary that is nearest to the client."""
    if FORWARDED_HEADERS.isdisjoint(headers):
        return f"{listener_scheme}://{headers.get('host', '')}"
    forwarded, host, scheme = (headers.get(name, "").partition(",")[0].strip() for name in sorted(FORWARDED_HEADERS))
    parameters = {name.lower(): value for name, value in _FORWARDED_PARAMETER.findall(forwarded)}
    scheme, host = parameters.get("proto", scheme).lower(), parameters.get("host", host)
    scheme = scheme if scheme in ("http", "https") else listener_scheme
    return f"{scheme}://{host if _AUTHORITY.fullmatch(host) else headers.get('host', '')}"
