"""Validates the listen address and the upstream URL of a reverse proxy."""

import socket
from urllib.parse import urlsplit

from mcp_audit.errors import UserError
from mcp_audit.transports import hosts

LOOPBACK = "127.0.0.1"
WILDCARD_ADDRESSES = {"0.0.0.0": LOOPBACK, "::": "::1"}  # with the address that a connection to each reaches


def split_upstream_url(url: str) -> tuple[str, str]:
    """Return the origin of `url`, and its path with the query."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError("the server's URL must look like http://127.0.0.1:3001/mcp or https://example.com/mcp")
    if "://" not in url and not hosts.is_loopback(parts.hostname or ""):  # a guess could send tokens unencrypted
        raise UserError("begin the server's URL with https:// or http://")
    if parts.username is not None:
        raise UserError("the server's URL holds credentials; let the client send them in its Authorization header")
    return f"{parts.scheme}://{parts.netloc}", parts.path + (f"?{parts.query}" if parts.query else "")


def is_port_free(host: str, port: int) -> bool:
    try:
        _bind_once(host, port)
    except UserError:
        return False
    return True


def validate_listen_address(host: str, port: int, upstream_origin: str) -> None:
    """Raise UserError if the address cannot be bound, or if it is the upstream's."""
    _bind_once(host, port)
    if _is_own_address(upstream_origin, host, port):
        raise UserError(f"the proxy would send requests to its own address, {upstream_origin}; choose another --port")


def _bind_once(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise UserError(f"cannot listen on {host}:{port}: {cause}; choose another with --port") from error


def _is_own_address(origin: str, host: str, port: int) -> bool:
    upstream = urlsplit(origin)
    if port != (upstream.port or (443 if upstream.scheme == "https" else 80)):
        return False
    try:
        own_addresses, upstream_addresses = (
            {str(info[4][0]) for info in socket.getaddrinfo(name, port)} for name in (host, upstream.hostname)
        )
    except OSError, UnicodeError:
        return False
    if host in WILDCARD_ADDRESSES:  # only an address of this machine can be bound
        return any(is_port_free(address, 0) for address in upstream_addresses if (":" in address) == (":" in host))
    return bool(own_addresses & {WILDCARD_ADDRESSES.get(address, address) for address in upstream_addresses})
