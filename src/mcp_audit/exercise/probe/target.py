"""The server to probe, and how to reach it."""

import base64
import ipaddress
import re
import ssl
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from mcp_audit.errors import UserError
from mcp_audit.wire.headers import Headers

TOKEN_VARIABLE = "MCP_AUDIT_TOKEN"

_HEADER_PATTERN = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+)\s*:\s*([\t -~]*?)\s*", re.ASCII)
_RESERVED_HEADERS = ("accept", "content-length", "content-type", "last-event-id", "transfer-encoding")


@dataclass(slots=True)
class Target:
    url: httpx.URL
    headers: Headers  # from the user; sent only to the origin of `url`
    tls_context: ssl.SSLContext
    ca_file: Path | None = None
    command: tuple[str, ...] = ()  # starts a stdio server; the fields above are then placeholders
    server_name: str = ""  # of a stdio server

    def create_anonymous_target(self, url: httpx.URL) -> Target:
        """Return a target for `url` without the user's headers. Another origin may also have a public certificate."""
        if self.is_same_origin(url) or url.scheme != "https":
            return Target(url, {}, self.tls_context)
        tls_context = httpx.create_ssl_context()
        if self.ca_file is not None:
            tls_context.load_verify_locations(self.ca_file)
        return Target(url, {}, tls_context)

    def is_same_origin(self, url: httpx.URL) -> bool:
        return (url.scheme, url.host, url.port) == (self.url.scheme, self.url.host, self.url.port)

    def resolve_url(self, reference: str) -> httpx.URL | None:
        """Resolve `reference` against the target URL. Return None if the result is invalid or on another origin."""
        try:
            url = self.url.join(reference)
        except httpx.InvalidURL, ValueError:
            return None
        return url.copy_with(userinfo=b"") if self.is_same_origin(url) else None

    @property
    def is_loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.url.host)
        except ValueError:
            return self.url.host == "localhost" or self.url.host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified

    @property
    def name(self) -> str:
        """The URL without its query, which may hold a credential, or the name of a stdio server."""
        return self.server_name or str(self.url.copy_with(query=None))


def create_stdio_target(command: Sequence[str], name: str) -> Target:
    url = httpx.URL()
    return Target(url, {}, _create_tls_context(url, None), command=tuple(command), server_name=name)


def parse_target(url: str, headers: Iterable[str] = (), token: str = "", ca_file: Path | None = None) -> Target:
    """Build a Target from the CLI options. A UserError never quotes `url` or `headers`, which may hold secrets."""
    try:
        parsed_url = httpx.URL(url.strip())
    except httpx.InvalidURL as error:
        raise UserError("the URL is not valid: it should look like http://127.0.0.1:3001/mcp") from error
    if parsed_url.scheme not in ("http", "https") or not parsed_url.host or not 0 <= (parsed_url.port or 0) <= 65535:
        raise UserError("the URL needs a scheme, a host and a valid port, like http://127.0.0.1:3001/mcp")
    parsed_headers: Headers = {}
    if parsed_url.userinfo:
        parsed_headers["authorization"] = (
            "Basic " + base64.b64encode(f"{parsed_url.username}:{parsed_url.password}".encode()).decode()
        )
    if token := token.strip().removeprefix("Bearer "):
        if not (token.isascii() and token.isprintable()):
            raise UserError(f"{TOKEN_VARIABLE} holds a character that cannot be sent in a header")
        parsed_headers["authorization"] = f"Bearer {token}"
    for number, header in enumerate(headers, 1):
        if (match := _HEADER_PATTERN.fullmatch(header)) is None:
            raise UserError(f"--header number {number} is not of the form 'Name: value', in ASCII")
        name = match[1].lower()
        if name in _RESERVED_HEADERS or name.startswith("mcp-"):
            raise UserError(f"--header cannot set {match[1]}: the probe varies that header itself")
        parsed_headers[name] = match[2]
    return Target(
        parsed_url.copy_with(userinfo=b"", fragment=None),
        parsed_headers,
        _create_tls_context(parsed_url, ca_file),
        ca_file,
    )


def _create_tls_context(url: httpx.URL, ca_file: Path | None) -> ssl.SSLContext:
    if ca_file is None:  # loading the public CA certificates is slow, and plain HTTP needs none
        return httpx.create_ssl_context() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError as error:
        raise UserError(f"--ca: {ca_file} holds no PEM certificate") from error
    except OSError as error:
        raise UserError(f"--ca: cannot read {ca_file}: {error.strerror}") from error
