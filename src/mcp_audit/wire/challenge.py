"""Parsing and formatting a WWW-Authenticate header."""

import re

from mcp_audit.wire.headers import Headers

# A scheme, or a parameter with a quoted or bare value.
_CHALLENGE_PART_PATTERN = re.compile(r'([^\s,="]++)(?:\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"?|([^\s,]*+)))?')
_QUOTABLE_PATTERN = re.compile(r"[ !#-\[\]-~]+")  # RFC 6750, section 3


def is_quotable(value: str) -> bool:
    return _QUOTABLE_PATTERN.fullmatch(value) is not None


def format_bearer_challenge(**parameters: str) -> str:
    """Return a Bearer challenge. Omit each parameter whose value is empty or has an invalid character."""
    return "Bearer " + ", ".join(f'{name}="{value}"' for name, value in parameters.items() if is_quotable(value))


def parse_bearer_challenge(headers: Headers) -> dict[str, str] | None:
    """Return the parameters of the Bearer challenge, or None if there is none."""
    parameters: dict[str, str] | None = None
    is_in_bearer = False
    for part in _CHALLENGE_PART_PATTERN.finditer(headers.get("www-authenticate", "")):
        name, value = part[1].lower(), part[2] if part[2] is not None else part[3]
        if value is None:
            is_in_bearer = name == "bearer"
            if is_in_bearer and parameters is None:
                parameters = {}
        elif is_in_bearer and parameters is not None:
            parameters[name] = value
    return parameters
