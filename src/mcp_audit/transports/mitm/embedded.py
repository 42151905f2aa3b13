"""A mitmproxy reverse proxy inside our own process, for `proxy`, `run`, `sweep` and `demo`."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mcp_audit.errors import UserError
from mcp_audit.transports.hosts import DEFAULT_PORTS, is_loopback
from mcp_audit.transports.listener import WILDCARD_ADDRESSES, split_upstream_url, validate_listen_address
from mcp_audit.transports.mitm import compat
from mcp_audit.transports.mitm.h2_backpressure import has_unsent_bytes
from mcp_audit.transports.mitm.relay_addon import RelayAddon
from mcp_audit.transports.proxy_environment import ProxyEnvironment, read_proxy_environment


class EmbeddedProxy:
    """`urls` has the URL for the client of each upstream. `url` and `port` are those of the first."""

    def __init__(self, urls: list[str], port: int, addon: RelayAddon) -> None:
        self.urls, self.port = urls, port
        self.url = self.address = urls[0]
        self.set_relay = addon.set_relay
        self.has_unsent_bytes = has_unsent_bytes


@asynccontextmanager
async def serve_proxy(
    upstreams: Sequence[tuple[str, int]], host: str, ca_file: Path | None
) -> AsyncIterator[EmbeddedProxy]:
    """Serve each URL of `upstreams` on its port, which may be 0 for the first. Only one can run at a time."""
    compat.check_mitmproxy()
    origins, paths = zip(*(split_upstream_url(url) for url, _ in upstreams), strict=True)
    ports = [port for _, port in upstreams]
    for origin, port in zip(origins, ports, strict=True):
        validate_listen_address(host, port, origin)
    proxies = read_proxy_environment()
    _validate_proxies(proxies, origins, ports)
    trust_options = _get_trust_options(ca_file, uses_tls=any(origin.startswith("https:") for origin in origins))
    logging.getLogger("mitmproxy").setLevel(logging.ERROR)
    addon = RelayAddon(proxies)
    master = compat.create_master(addon)
    modes = [f"reverse:{origin}@{port}" for origin, port in zip(origins, ports, strict=True)]
    try:
        master.options.update(mode=modes, listen_host=host, http3=False)
    except Exception as error:
        raise UserError(f"cannot proxy {', '.join(origins)}: {error}") from error
    master.options.update(**trust_options)
    addon.override_default_options()
    asyncio.get_running_loop().set_task_factory(asyncio.create_eager_task_factory(_create_task))
    if not await compat.start_servers(master):
        raise UserError(f"cannot listen on {', '.join(f'{host}:{port}' for port in ports)}")
    ports[0] = ports[0] or compat.get_listen_port()
    client_host = WILDCARD_ADDRESSES.get(host, host)
    client_host = f"[{client_host}]" if ":" in client_host else client_host
    urls = [f"http://{client_host}:{port}{path}" for port, path in zip(ports, paths, strict=True)]
    try:
        yield EmbeddedProxy(urls, ports[0], addon)
    finally:
        await compat.stop_servers(master)


def _validate_proxies(proxies: ProxyEnvironment, origins: Sequence[str], listen_ports: Sequence[int]) -> None:
    for parts in map(urlsplit, origins):
        proxy = proxies.find_proxy(parts.scheme, parts.hostname or "", parts.port or DEFAULT_PORTS[parts.scheme])
        if proxy is not None and is_loopback(proxy.host) and proxy.port in listen_ports:
            raise UserError(
                f"the proxy in the environment, {proxy.authority}, is this command's own listener; "
                f"unset {parts.scheme.upper()}_PROXY, or choose another --port"
            )


def _get_trust_options(ca_file: Path | None, *, uses_tls: bool) -> dict[str, str]:
    """Return mitmproxy's options for `ca_file`, or else SSL_CERT_FILE, or else SSL_CERT_DIR."""
    if not (path := str(ca_file or os.environ.get("SSL_CERT_FILE", ""))):
        directory = os.environ.get("SSL_CERT_DIR")
        return {"ssl_verify_upstream_trusted_confdir": directory} if directory else {}
    if ca_file is None and not uses_tls:  # loading it is slow, and only a login or an https:// proxy may need it
        return {"ssl_verify_upstream_trusted_ca": path} if Path(path).is_file() else {}
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        source = "" if ca_file else " (SSL_CERT_FILE)"
        raise UserError(f"cannot read CA certificates from {path}{source}: {error.strerror}") from error
    return {"ssl_verify_upstream_trusted_ca": path}


def _create_task(coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
    """Start tasks eagerly, as under mitmdump, although uvloop passes `eager_start=None`.

    The tasks of anyio, which httpx uses, must not start eagerly. It recognizes only a factory that asyncio made, and
    then calls this function without `eager_start`.
    """
    if options.get("eager_start", False) is None:
        options["eager_start"] = True
    return asyncio.Task(coroutine, **options)
