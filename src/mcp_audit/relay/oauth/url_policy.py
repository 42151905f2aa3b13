"""Decides which URLs from a server's challenge and metadata mcp-audit itself may request."""

import ipaddress
import re
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from mcp_audit.protocol.oauth.urls import get_origin, is_loopback_url

_URL_PATTERN = re.compile(r"[!-\[\]-~]{1,4096}")  # printable ASCII, without the backslash that browsers read as "/"


def find_url_problem(url: str, server_url: str) -> str:
    """Return why `url` may not be requested, or "" if it is https, or loopback for a loopback `server_url`."""
    try:
        parts = urlsplit(url)
        is_valid = _URL_PATTERN.fullmatch(url) and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        return "it is not an absolute URL"
    if "@" in parts.netloc:
        return "it contains a user name or password"
    if parts.scheme not in ("http", "https"):
        return "it is not https"
    if is_loopback_url(server_url) and is_loopback_url(url):
        return ""
    if parts.scheme != "https":
        return "it is not https"
    if _is_local_address(parts.hostname or "") and get_origin(url) != get_origin(server_url):
        return "it is a loopback or link-local address of another origin"
    return ""


def _is_local_address(host: str) -> bool:
    host = host.rstrip(".")
    with suppress(OSError, ValueError):
        host = socket.inet_ntoa(socket.inet_aton(host))  # resolvers accept forms such as 127.1 and 0x7f000001
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return is_loopback_url(f"//{host}")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_link_local or address.is_unspecified
