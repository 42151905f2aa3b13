"""Starts and stops the audit with mitmproxy, and adds the `mcp.` commands."""

import asyncio
import contextlib
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click
from mitmproxy import command, connection, ctx, exceptions, flow
from mitmproxy.addonmanager import Loader

from mcp_audit.app.addon import options
from mcp_audit.app.addon.flow_addons import FlowAddons
from mcp_audit.app.addon.relay_selection import is_flow_log_configured, select_relay, validate_fast_relay
from mcp_audit.app.console import Console, create_line_writer
from mcp_audit.app.event_loop import prepare_process
from mcp_audit.app.runtime import Runtime
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.reports.baseline import add_stale_entry_notes
from mcp_audit.reports.output import render_report, write_reports
from mcp_audit.reports.report_lock import lock_reports
from mcp_audit.transports import hosts
from mcp_audit.transports.mitm import compat
from mcp_audit.transports.mitm.h2_backpressure import has_unsent_bytes
from mcp_audit.transports.mitm.relay_addon import EXCHANGE_ID_KEY, RelayAddon

_logger = logging.getLogger("mcp_audit")


class McpAudit:
    _flow_addons: FlowAddons

    def __init__(self) -> None:
        self.addons: list[object] = []
        self._relay_addon = RelayAddon()
        self._settings: Settings | None = None
        self._runtime: Runtime | None = None
        self._start_task: asyncio.Task[None] | None = None
        self._drain_task: asyncio.Task[None] | None = None
        self._cleanup = contextlib.ExitStack()
        self._has_failed = False

    def load(self, loader: Loader) -> None:
        options.declare_options(loader)

    def configure(self, updated: set[str]) -> None:
        if self._runtime is not None:
            self._handle_update(self._runtime, set(updated))
        elif not self._has_failed and set(updated) >= options.OPTION_NAMES:
            try:
                compat.check_mitmproxy()
                self._settings = options.read_settings()
                if self._settings.fast:
                    validate_fast_relay()
            except UserError as error:
                self._fail_startup(error)

    def running(self) -> None:
        self._open_audit()

    def client_connected(self, client: connection.Client) -> None:
        self._open_audit()  # mitmproxy accepts connections before it calls `running`
        if self._runtime is None:
            client.error = "mcp-audit could not start"
            return
        _redirect_terminal_log(self._runtime)
        if not is_client_allowed(client.peername[0], client.proxy_mode, ctx.options.listen_host):
            client.error = "not a loopback client"
            self._runtime.relay.context.warn(
                f"refused a client at {client.peername[0]}: an open proxy would expose your servers, so only this "
                "machine is served unless you give --listen-host"
            )

    def done(self) -> Any:
        """mitmproxy also calls this when it reloads the script, which must not end the audit and cannot await."""
        return self._stop_audit(self._runtime) if compat.is_exiting() and self._runtime is not None else None

    @command.command("mcp.cut")
    def cut_flows(self, flows: Sequence[flow.Flow]) -> None:
        """Cut the open MCP streams among these flows now."""
        with self._use_runtime() as runtime:
            relays = [runtime.relay.relays.get(each.metadata.get(EXCHANGE_ID_KEY, 0)) for each in flows if each.live]
            streams = [r for r in relays if r and r.is_client_open and (r.may_be_mcp or r.is_event_stream)]
            if not streams:
                raise UserError("none of these flows is an open MCP stream")
            for relay in streams:
                runtime.cut_exchange(relay.exchange_id, "abort", f"stream {relay.exchange_id}")

    @command.command("mcp.fault")
    def arm_fault(self, spec: str) -> None:
        """Arm a fault, such as cut:after=2."""
        with self._use_runtime() as runtime:
            runtime.arm_fault(spec)

    @command.command("mcp.clear")
    def clear_faults(self) -> None:
        """Disarm every fault."""
        with self._use_runtime() as runtime:
            runtime.clear_faults()

    @contextlib.contextmanager
    def _use_runtime(self) -> Iterator[Runtime]:
        try:
            if self._runtime is None:
                raise UserError("mcp-audit is not running")
            yield self._runtime
        except UserError as error:
            raise exceptions.CommandError(str(error)) from error

    def _handle_update(self, runtime: Runtime, updated: set[str]) -> None:
        if runtime.settings.fast:
            try:
                validate_fast_relay()
            except UserError as error:
                raise exceptions.OptionsError(str(error)) from error
        elif self._relay_addon.uses_fast_relay:
            self._relay_addon.uses_fast_relay, description = select_relay(None)
            if not self._relay_addon.uses_fast_relay:
                runtime.log(f"new connections are {description}", "relay")
        if options.OPTION_NAMES & updated and not updated >= options.OPTION_NAMES:
            raise exceptions.OptionsError("mcp_ options are read at start; use the command mcp.fault to arm a fault")

    def _open_audit(self) -> None:
        settings = self._settings
        if self._runtime is not None or settings is None or self._has_failed:
            return
        write_line = create_line_writer(sys.stdout.fileno()) if compat.is_mitmdump() else _write_event_log
        try:
            self._cleanup.enter_context(lock_reports(settings.report))
            runtime = self._cleanup.enter_context(contextlib.closing(Runtime(Console(write_line, settings.log))))
            flow_addons = self._flow_addons = FlowAddons(runtime, self._relay_addon)
            relay = flow_addons.open_audit(settings, compat.get_listen_port())
            runtime.wait_for_audit()  # mitmproxy exits on an error only while it starts
        except UserError as error:
            self._cleanup.close()
            self._fail_startup(error)
            return
        self._runtime = runtime
        uses_fast_relay, description = select_relay(settings.fast)
        runtime.log(description, "relay")
        self._relay_addon.set_relay(relay, uses_fast_relay)
        self._relay_addon.override_default_options()
        self.addons += [self._relay_addon, *flow_addons.addons]
        compat.register_child_addons(self.addons)
        if compat.is_mitmdump():
            _silence_flow_log()
            with contextlib.suppress(NotImplementedError):
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._handle_sigterm, runtime)
        prepare_process()
        self._start_task = asyncio.create_task(self._start_audit(runtime))

    async def _start_audit(self, runtime: Runtime) -> None:
        try:
            await self._flow_addons.audit_flow_file()
            await runtime.start()
        except UserError as error:
            self._fail_startup(error)
        else:
            runtime.log("auditing MCP traffic; findings appear here, and a summary at exit", "listening")

    async def _stop_audit(self, runtime: Runtime) -> None:
        with self._cleanup:
            if self._start_task is not None:
                await self._start_task
            _redirect_terminal_log(None)
            try:
                report = await runtime.stop()
                add_stale_entry_notes(report, runtime.settings.baseline)
                try:
                    write_reports(report, runtime.settings.report)
                finally:
                    runtime.console.log(render_report(report, "text").rstrip(), "summary")
            except UserError as error:
                runtime.console.log(str(error), "error")
            await self._flow_addons.save_remaining_flows()

    def _fail_startup(self, error: UserError) -> None:
        self._has_failed = True
        _logger.error(f"mcp-audit: {error}")  # during start-up, mitmproxy exits on any error in its log

    def _handle_sigterm(self, runtime: Runtime) -> None:
        if self._drain_task is None:
            self._drain_task = asyncio.create_task(runtime.drain(has_unsent_bytes))
            self._drain_task.add_done_callback(lambda _: ctx.master.shutdown())
        else:
            ctx.master.shutdown()


def is_client_allowed(address: str, mode: compat.ProxyMode, listen_host: str) -> bool:
    """By default mitmproxy listens on every interface. Remote clients are served only if the user chose an address."""
    has_explicit_address = bool(listen_host) or mode.custom_listen_host is not None or mode.default_port is None
    return has_explicit_address or hosts.is_loopback(address)


def _write_event_log(text: str) -> None:
    """The console UI owns the screen until it exits, and after that its event log is no longer visible."""
    if compat.is_exiting():
        create_line_writer(sys.stdout.fileno())(text)
    else:
        _logger.warning(text)


def _redirect_terminal_log(runtime: Runtime | None) -> None:
    """Send mitmdump's log through `runtime`, or with None restore it.

    mitmdump's own handler stops all traffic while standard output is blocked, and exits once that is closed.
    """
    handler: Any = compat.get_terminal_log_handler()
    if handler is not None and runtime is None:
        vars(handler).pop("emit", None)
    elif handler is not None and runtime is not None:
        handler.emit = lambda record: runtime.log(click.unstyle(handler.format(record)), "mitmproxy")


def _silence_flow_log() -> None:
    """mitmdump's line for each flow shows the URL unmasked, and its connection lines bury the findings."""
    if not is_flow_log_configured():
        ctx.options.update(flow_detail=0)
        logging.getLogger("mitmproxy.proxy.server").setLevel(logging.WARNING)
