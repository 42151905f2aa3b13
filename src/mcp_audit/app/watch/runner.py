"""Runs one audit for all servers of a configuration file, until a signal arrives."""

import asyncio
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from mcp_audit.app.console import Console, create_line_writer
from mcp_audit.app.event_loop import create_interrupt_future, prepare_process
from mcp_audit.app.runtime import Runtime
from mcp_audit.app.stdio_hub import StdioHub, serve_hub
from mcp_audit.app.watch.config_file import ConfigFile, Journal
from mcp_audit.app.watch.entries import (
    Entry,
    HttpEntry,
    SkippedEntry,
    StdioEntry,
    list_entries,
    redirect_url,
    wrap_command,
)
from mcp_audit.app.watch.jsonc import Edit, apply_edits
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.faults.registry import parse_fault
from mcp_audit.transports.hosts import format_authority
from mcp_audit.transports.listener import LOOPBACK, split_upstream_url
from mcp_audit.transports.proxy_environment import read_proxy_environment
from mcp_audit.transports.stdio.fault_validation import validate_stdio_fault

if TYPE_CHECKING:
    from mcp_audit.audit.engine import Audit
    from mcp_audit.reports.model import Report


async def run_watch(config_file: ConfigFile, settings: Settings, output_format: str, ca_file: Path | None) -> Report:
    """A file that cannot be restored makes the report incomplete, with the cause."""
    interrupted = create_interrupt_future()
    console = Console(create_line_writer(1 if output_format == "text" else 2), settings.log)
    async with AsyncExitStack() as stack:
        runtime = stack.enter_context(closing(Runtime(console)))
        was_repaired = config_file.restore()
        text, root = config_file.read_document()
        entries = list_entries(root)
        _validate_entries(entries, settings, config_file.path)
        http_entries = [entry for entry in entries if isinstance(entry, HttpEntry)]
        hub, proxy = await stack.enter_async_context(serve_hub()), None
        if http_entries:
            from mcp_audit.transports.mitm.embedded import serve_proxy

            urls = [entry.prefix_url for entry in http_entries]
            upstreams = list(zip(urls, _find_free_ports(len(urls)), strict=True))
            proxy = await stack.enter_async_context(serve_proxy(upstreams, LOOPBACK, ca_file))
        prepare_process()
        extension = partial(_declare_servers, _get_server_names(entries))
        relay = runtime.open_audit(settings, output_format, os.getpid(), extension=extension)
        hub.set_relay(relay)
        if proxy is not None:
            proxy.set_relay(relay, settings.fast is not False)
        await runtime.start()
        if was_repaired:
            runtime.log(f"restored {config_file.path}, which an earlier run had left changed")
        proxy_urls = dict(zip((entry.name for entry in http_entries), proxy.urls if proxy else (), strict=True))
        runtime.log(f"changing {config_file.path} until this command ends:")
        journal, edits = _plan_edits(text, entries, hub, proxy_urls, runtime.log)
        if proxy is not None and read_proxy_environment().is_proxied("http", LOOPBACK, proxy.port):
            runtime.log(
                f"a proxy is configured: add {LOOPBACK} to the client's NO_PROXY, so that it can reach these URLs"
            )
        config_file.write_edited(journal, apply_edits(text, edits))
        restore_failure = ""
        try:
            runtime.log(
                "now restart the client, or reload its servers; Ctrl-C restores the file", "listening", port=os.getpid()
            )
            await asyncio.wait([interrupted])
        finally:
            try:
                config_file.restore()
                runtime.log(f"restored {config_file.path}; restart the client, so that it connects directly again")
            except UserError as error:
                runtime.log(restore_failure := str(error), "error")
        report = await runtime.stop()
        report.incomplete = report.incomplete or restore_failure
        return report


def _validate_entries(entries: Sequence[Entry], settings: Settings, path: Path) -> None:
    usable_entries = {entry.name: entry for entry in entries if not isinstance(entry, SkippedEntry)}
    if not usable_entries:
        reasons = "; ".join(f"{entry.name}: {entry.reason}" for entry in entries if isinstance(entry, SkippedEntry))
        raise UserError(
            f"{path} has no server to audit" + (f" ({reasons})" if reasons else ' under "mcpServers" or "servers"')
        )
    for spec, fault in map(parse_fault, settings.fault):
        if fault.server is not None and "://" not in fault.server and fault.server not in usable_entries:
            raise UserError(f"fault {spec} selects no server; choose from {', '.join(usable_entries)}")
        if isinstance(usable_entries.get(fault.server or ""), StdioEntry):
            validate_stdio_fault(spec)


def _plan_edits(
    text: str, entries: Sequence[Entry], hub: StdioHub, proxy_urls: Mapping[str, str], log: Callable[[str], None]
) -> tuple[Journal, list[Edit]]:
    journal, edits = Journal(text), []
    for entry in entries:
        if isinstance(entry, StdioEntry):
            edits += wrap_command(entry, hub.get_wrapper_prefix(entry.name))
            journal.names_without_args += [entry.name] * (entry.arguments is None)
            log(f"  {entry.name}: its command will start through mcp-audit")
        elif isinstance(entry, HttpEntry):
            edits.append(redirect_url(entry, proxy_urls[entry.name]))
            journal.url_prefixes[proxy_urls[entry.name]] = entry.prefix
            log(f"  {entry.name}: its URL will start with {proxy_urls[entry.name]}")
        else:
            log(f"  {entry.name}: unchanged and not audited, because {entry.reason}")
    return journal, edits


def _get_server_names(entries: Sequence[Entry]) -> dict[str, str]:
    """Map the URL by which the audit knows each server to its name."""
    names = {f"stdio:{entry.name}": entry.name for entry in entries if isinstance(entry, StdioEntry)}
    for entry in entries:
        if isinstance(entry, HttpEntry):
            names.setdefault(_normalize_url(entry.url), entry.name)
    return names


def _declare_servers(names: Mapping[str, str], audit: Audit, _send_event: Callable[[Any], None]) -> None:
    for url, name in names.items():
        audit.tracker.sessions.get_or_create_server(url).name = name


def _find_free_ports(port_count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(port_count)]


def _normalize_url(url: str) -> str:
    """Return `url` as the relay reports it: with a lower-case host, and without a default port."""
    origin, path = split_upstream_url(url)
    parts = urlsplit(origin)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return f"{parts.scheme}://{format_authority(parts.scheme, parts.hostname or '', port)}{path or '/'}"
