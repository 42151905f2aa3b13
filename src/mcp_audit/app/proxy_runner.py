"""Runs a reverse proxy for one server, until a signal arrives or until one client command has exited."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from mcp_audit.app.console import Console, create_line_writer
from mcp_audit.app.event_loop import add_signal_handlers, add_stdin_handler, create_interrupt_future, prepare_process
from mcp_audit.app.runtime import Runtime
from mcp_audit.app.stdio_hub import serve_stdio_proxy
from mcp_audit.app.subprocess_runner import run_command
from mcp_audit.app.upstream import HttpUpstream, MockUpstream, Upstream
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.privacy.credentials import find_url_secrets
from mcp_audit.relay.service import RelayService
from mcp_audit.transports.hosts import is_loopback
from mcp_audit.transports.listener import LOOPBACK, is_port_free

if TYPE_CHECKING:
    from mcp_audit.reports.model import Report
    from mcp_audit.transports.mitm.embedded import EmbeddedProxy

DEFAULT_PORT = 8080


class ClientProxy(Protocol):
    """Implemented by EmbeddedProxy and StdioProxy."""

    port: int  # names the control socket

    @property
    def address(self) -> str: ...

    def set_relay(self, relay: RelayService, is_fast: bool, /) -> None: ...


@asynccontextmanager
async def open_proxy(
    url: str, console: Console, host: str = LOOPBACK, port: int = 0, ca_file: Path | None = None
) -> AsyncIterator[tuple[EmbeddedProxy, Runtime]]:
    """Listen, without an audit yet. Call `set_relay` on the proxy before the first await. It closes `console`."""
    with closing(Runtime(console)) as runtime:
        from mcp_audit.transports.mitm.embedded import serve_proxy  # the audit process loads meanwhile

        async with serve_proxy([(url, port)], host, ca_file) as proxy:
            prepare_process()
            yield proxy, runtime


@asynccontextmanager
async def open_client_proxy(upstream: Upstream, console: Console) -> AsyncIterator[tuple[ClientProxy, Runtime]]:
    """Like `open_proxy`, on loopback or on stdio."""
    if isinstance(upstream, MockUpstream):
        from mcp_audit.app.mock.http_server import serve_http
        from mcp_audit.app.mock.loader import load_mock

        with serve_http(load_mock(upstream.path, upstream.server_filter, True, Settings())) as url:
            async with open_proxy(url, console, LOOPBACK, upstream.port) as opened:
                yield opened
    elif isinstance(upstream, HttpUpstream):
        async with open_proxy(upstream.url, console, LOOPBACK, upstream.port, upstream.ca_file) as opened:
            yield opened
    else:
        with closing(Runtime(console)) as runtime:
            async with serve_stdio_proxy(upstream.name, upstream.command) as proxy:
                yield proxy, runtime


@asynccontextmanager
async def open_audited_proxy(
    url: str,
    settings: Settings,
    output_format: str,
    log_descriptor: int,
    host: str = LOOPBACK,
    port: int = 0,
    ca_file: Path | None = None,
) -> AsyncIterator[tuple[EmbeddedProxy, Runtime]]:
    console = Console(create_line_writer(log_descriptor), settings.log)
    async with open_proxy(url, console, host, port, ca_file) as (proxy, runtime):
        proxy.set_relay(runtime.open_audit(settings, output_format, proxy.port), settings.fast is not False)
        await runtime.start()
        yield proxy, runtime


async def run_proxy(
    url: str,
    settings: Settings,
    output_format: str,
    host: str,
    port: int | None,
    ca_file: Path | None,
    *,
    stops_on_stdin: bool = False,
) -> Report:
    """Run until SIGINT, or until the requests that are in flight at SIGTERM have ended."""
    if settings.oauth and not is_loopback(host):
        raise UserError(f"--oauth serves only loopback, so it cannot be combined with --host {host}")
    signals: asyncio.Queue[int] = asyncio.Queue()
    add_signal_handlers(signals.put_nowait)
    if stops_on_stdin:
        add_stdin_handler(lambda: signals.put_nowait(signal.SIGINT))
    if port is None:
        # The server may be configured for that port and not be listening yet.
        port = DEFAULT_PORT if is_port_free(host, DEFAULT_PORT) and f":{DEFAULT_PORT}" not in url else 0
    log_descriptor = 1 if output_format == "text" else 2  # any other format needs standard output for itself
    async with open_audited_proxy(url, settings, output_format, log_descriptor, host, port, ca_file) as (
        proxy,
        runtime,
    ):
        runtime.log(f"give your client this URL: {_remove_secrets(proxy.url)}", "listening", port=proxy.port)
        if await signals.get() == signal.SIGTERM:
            waits = [asyncio.ensure_future(runtime.drain(proxy.has_unsent_bytes)), asyncio.ensure_future(signals.get())]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return await runtime.stop()


async def run_proxied_command(
    upstream: Upstream, command: Sequence[str], settings: Settings, output_format: str, timeout: float | None
) -> tuple[Report, int | None]:
    """Return the report and the exit status of `command`, which is None if it had to be stopped."""
    stop_requested = create_interrupt_future()
    # Only a command in its own session can be killed with all its children, but such a command has no terminal.
    is_interactive = timeout is None and os.isatty(0)
    async with open_client_proxy(upstream, Console(create_line_writer(2), settings.log)) as (proxy, runtime):
        proxy.set_relay(runtime.open_audit(settings, output_format, proxy.port), settings.fast is not False)
        await runtime.start()
        if timeout is not None:
            loop = asyncio.get_running_loop()
            loop.call_later(timeout, lambda: None if stop_requested.done() else stop_requested.set_result(None))
        if is_interactive and not stop_requested.done():  # the command gets Ctrl-C too, and decides what it means
            add_signal_handlers(lambda number: number == signal.SIGINT or stop_requested.cancel())
        stdout = None if output_format == "text" else 2
        status = await run_command(
            command,
            proxy.address,
            runtime.relay,
            stop_requested,
            stdout=stdout,
            is_interactive=is_interactive,
            upstream_type=type(upstream),
        )
        return await runtime.stop(), status


def _remove_secrets(url: str) -> str:
    """Some servers have a key in the path, and any query may hold one."""
    base, query, _ = url.partition("?")
    if find_url_secrets(base):
        return f"{'/'.join(base.split('/')[:3])} (add the path{' and query' * bool(query)} of your URL)"
    return base + " (add the query of your URL)" * bool(query)
