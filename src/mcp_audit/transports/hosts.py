"""The Host header in reverse mode."""

import ipaddress
from functools import lru_cache

DEFAULT_PORTS = {"http": 80, "https": 443}


@lru_cache(256)
def is_loopback(host: str) -> bool:
    """`host` is a name or an address, without a port."""
    name = host.strip("[]").partition("%")[0].lower().rstrip(".")
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def format_authority(scheme: str, host: str, port: int) -> str:
    host = f"[{host}]" if ":" in host else host
    return host if port == DEFAULT_PORTS.get(scheme) else f"{host}:{port}"


def select_upstream_host(client_host: str, upstream_authority: str, listens_on_loopback: bool) -> str:
    """Return the Host header to forward, which is normally `upstream_authority`.

    A non-loopback name on a loopback listener indicates DNS rebinding, so the server must see that name to reject it.
    """
    name, _, port = client_host.rpartition(":")
    name = name if port.isdecimal() else client_host
    return client_host if listens_on_loopback and name and not is_loopback(name) else upstream_authority
