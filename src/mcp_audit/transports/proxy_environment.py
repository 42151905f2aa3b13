"""The forward proxies that HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY select, by httpx's rules."""

import base64
import ipaddress
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import getproxies, getproxies_environment

from mcp_audit.errors import UserError
from mcp_audit.transports.hosts import DEFAULT_PORTS, is_loopback

_PROXY_SCHEMES = ("http", "https", "all")


@dataclass(frozen=True, slots=True)
class ForwardProxy:
    scheme: str
    host: str
    port: int
    authorization: str = field(repr=False)  # the value of Proxy-Authorization, or empty

    @property
    def authority(self) -> str:
        return _join_host_and_port(self.host, self.port)

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}"

    def format_connect_request(self, host: str, port: int) -> bytes:
        target = _join_host_and_port(host if host.isascii() else host.encode("idna").decode(), port)
        return self._add_authorization(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())

    def convert_request_head(self, raw_head: bytes, authority: str) -> bytes:
        """Return `raw_head`, a plain HTTP request for the server `authority`, in absolute form and with credentials."""
        method, _, remainder = raw_head.partition(b" ")
        host = authority.encode("ascii" if authority.isascii() else "idna")
        return self._add_authorization(b"%b http://%b%b" % (method, host, remainder.removeprefix(b"*")))

    def describe_failure(self, cause: str) -> str:
        return f"the connection to the proxy {self.authority} failed: {cause}"

    def describe_rejection(self, status: int | None) -> str:
        """`status` is None for a response that is not HTTP."""
        if status is None:
            return self.describe_failure("it sent no valid response to CONNECT")
        hint = "; its URL in the environment needs valid credentials, as in http://USER:PASSWORD@HOST:PORT"
        return f"the proxy {self.authority} responded with HTTP {status}{hint * (status == 407)}"

    def _add_authorization(self, raw_head: bytes) -> bytes:
        if not self.authorization:
            return raw_head
        return b"%bProxy-Authorization: %b\r\n\r\n" % (raw_head[:-2], self.authorization.encode())


class ProxyEnvironment:
    """It is false if it has no proxy. `values` is a result of `urllib.request.getproxies`."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._exclusions = _split_list(values.get("no", ""))
        schemes = () if "*" in self._exclusions else _PROXY_SCHEMES
        self._urls = {scheme: values[scheme] for scheme in schemes if values.get(scheme)}

    def __bool__(self) -> bool:
        return bool(self._urls)

    def find_proxy(self, scheme: str, host: str, port: int) -> ForwardProxy | None:
        """Return the proxy for a server. Loopback has none. Raise UserError if the proxy's URL is unusable."""
        if not self._urls or is_loopback(host) or host in ("0.0.0.0", "::") or not self.is_proxied(scheme, host, port):
            return None
        return self.get_proxy(scheme)

    def get_proxy(self, scheme: str) -> ForwardProxy | None:
        """Like `find_proxy`, for a server that is not excluded."""
        key = scheme if scheme in self._urls else "all"
        return _parse_proxy_url(self._urls[key], f"{key.upper()}_PROXY") if key in self._urls else None

    def is_proxied(self, scheme: str, host: str, port: int) -> bool:
        """Return whether a client without an exception for loopback would use a proxy for this server."""
        has_proxy = scheme in self._urls or "all" in self._urls
        return has_proxy and not any(_matches_exclusion(entry, scheme, host, port) for entry in self._exclusions)


def read_proxy_environment() -> ProxyEnvironment:
    return ProxyEnvironment(getproxies())


def get_bypass_variables(host: str) -> dict[str, str]:
    """Return the variables that make a child process connect directly to `host`. Empty if no proxy is set."""
    if getproxies_environment().keys().isdisjoint(_PROXY_SCHEMES):
        return {}
    variables = {}
    for name in ("NO_PROXY", "no_proxy"):  # clients differ in which of the two they prefer
        entries = _split_list(os.environ.get(name, os.environ.get(name.swapcase(), "")))
        variables[name] = "*" if "*" in entries else ",".join(dict.fromkeys([*entries, host]))
    return variables


def _split_list(value: str) -> list[str]:
    return [entry for entry in map(str.strip, value.split(",")) if entry]


def _join_host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _matches_exclusion(entry: str, scheme: str, host: str, port: int) -> bool:
    """`example.com` matches that domain and its subdomains, and `.example.com` only the subdomains."""
    host = host.lower()
    with suppress(ValueError):  # httpx ignores the length of a CIDR prefix
        return str(ipaddress.ip_address(entry.partition("/")[0])) == host
    try:
        parts = urlsplit(entry if "://" in entry else f"all://*{entry}")
        pattern, pattern_port = parts.hostname or "*", parts.port
    except ValueError:
        return False
    if parts.scheme not in ("all", scheme) or pattern_port not in (None, port):
        return False
    if not pattern.startswith("*"):
        return host == pattern
    domain = pattern[1:]
    return not domain or host == domain or host.endswith("." + domain.removeprefix("."))


def _parse_proxy_url(url: str, variable: str) -> ForwardProxy:
    """The error never quotes `url`, which may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        has_unescaped_password = "@" in parts.path + parts.query + parts.fragment
        if parts.scheme in DEFAULT_PORTS and parts.hostname and not has_unescaped_password:
            credentials = b":".join(unquote_to_bytes(part or "") for part in (parts.username, parts.password))
            authorization = "" if credentials == b":" else f"Basic {base64.b64encode(credentials).decode()}"
            return ForwardProxy(parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme], authorization)
    raise UserError(
        f"{variable} must have the form http://[USER:PASSWORD@]HOST:PORT or https://..., "
        "with special characters of the credentials percent-encoded"
    )
