"""Assembles an HTTP proxy's relay half and audit process, for the addon and for every command."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from mcp_audit.app.audit_process import AuditProcess
from mcp_audit.app.console import Console
from mcp_audit.app.ipc.audit_config import AuditConfig, Extension, RelayConfig
from mcp_audit.app.ipc.rpc import PeerUnavailableError
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.faults.registry import parse_fault
from mcp_audit.faults.response_writer import AbortMode
from mcp_audit.faults.target import TargetResolution
from mcp_audit.observations.types import Observation
from mcp_audit.relay.service import RelayService
from mcp_audit.relay.sink import AuditPort, TeeSink
from mcp_audit.util.clock import get_time
from mcp_audit.util.malloc_trim import TRIM_INTERVAL_SECONDS, trim_heap

if TYPE_CHECKING:
    from mcp_audit.app.worker.audit_service import AuditService
    from mcp_audit.reports.model import Report

_DRAIN_POLL_SECONDS = 0.05


class Runtime:
    """Create it early, so that the audit process loads in parallel. For each audit, call `open_audit`, `start` and
    `stop` on the event loop. Call `close` last."""

    relay: RelayService
    settings: Settings

    def __init__(self, console: Console) -> None:
        self.console = console
        self.process = AuditProcess(console)
        self.process.commands = self
        self.audit: AuditService = self.process.rpc.create_proxy()
        self.log = self.process.log
        self.is_draining = False
        self.on_extension_event: Callable[[Any], None] = lambda _: None
        self._started: Future[RelayConfig] = Future()
        self._cleanup = contextlib.ExitStack()

    def open_audit(
        self,
        settings: Settings,
        output_format: str,
        control_port: int | None,
        *,
        extension: Extension | None = None,
        is_quiet: bool = False,
        on_observation: Callable[[Observation], None] | None = None,
    ) -> RelayService:
        """Return a relay that can serve traffic immediately.

        `on_observation` gets each observation in this process. AuditConfig describes the other parameters.
        """
        for fault in settings.fault:
            parse_fault(fault)  # reject an invalid fault before any file is created
        process, metrics_url = self.process, None
        if settings.metrics is not None and control_port is not None:
            from mcp_audit.admin.telemetry.endpoint import HealthServer

            server = HealthServer(settings.metrics, self._get_health, self.audit.render_metrics)
            self._cleanup.callback(server.stop)
            metrics_url, metrics_port = server.url, server.port
        process.dispatch = asyncio.get_running_loop().call_soon_threadsafe
        process.queue.configure(settings.limits.queue_bytes, skips_when_full=settings.full_queue == "skip")
        config = AuditConfig(settings, output_format, control_port, extension=extension, is_quiet=is_quiet)
        self._started = process.start_audit(config)
        if metrics_url is not None:
            self.log(f"health and metrics are at {metrics_url}/health and /metrics", "metrics", port=metrics_port)
        sink = TeeSink(process.queue, on_observation) if on_observation else process.queue
        port = AuditPort(sink, self.log, self._resolve_fault_target, process.record_internal_error)
        self.settings, self.relay = settings, RelayService(port, settings.limits, settings.seed)
        if settings.oauth:
            from mcp_audit.relay.oauth.gateway import OAuthGateway

            self.relay.oauth = OAuthGateway(self.relay.context)
        return self.relay

    def wait_for_audit(self) -> None:
        """Block until the audit has started. Raise UserError if it could not."""
        self._started.result()

    async def start(self) -> None:
        """Arm the faults of the settings and start the clock. Raise UserError if the audit could not start."""
        for fault in self.settings.fault:
            self.relay.injector.arm_fault(fault)
        self.process.is_ticking = True
        self._cleanup.callback(asyncio.create_task(self._release_memory()).cancel)
        await asyncio.wrap_future(self._started)

    async def drain(self, has_unsent_bytes: Callable[[], bool]) -> None:
        """Wait until no request is in flight, for at most `settings.drain` seconds."""
        self.is_draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain):
                while await self._has_requests_in_flight() or has_unsent_bytes():
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def stop(self) -> Report:
        """End the audit. The caller writes the final reports."""
        self._cleanup.close()
        self.relay.abandon_exchanges()
        report: Report = await asyncio.to_thread(self.process.stop_audit, "stop", get_time())
        return report

    def close(self) -> None:
        self._cleanup.close()
        self.process.close()
        self.console.close()

    # The audit process calls the following five methods remotely.

    def arm_fault(self, spec: str) -> str:
        return self.relay.injector.arm_fault(spec)

    def clear_faults(self) -> int:
        return self.relay.injector.clear_faults()

    def cut_exchange(self, exchange_id: int, mode: AbortMode, description: str) -> None:
        self.relay.cut_exchange(exchange_id, mode, description)

    def flush_observations(self) -> None:
        """Its response follows every observation so far."""

    def handle_extension_event(self, event: Any) -> None:
        self.on_extension_event(event)

    async def _resolve_fault_target(self, exchange_id: int, url: str) -> TargetResolution:
        try:
            return await self.audit.resolve_fault_target(exchange_id, url)
        except UserError:  # without an audit, nothing could judge the recovery
            return TargetResolution(None)

    async def _has_requests_in_flight(self) -> bool:
        relays = [relay for relay in self.relay.relays.values() if relay.is_client_open]
        if self.relay.uploads or any(not relay.is_event_stream for relay in relays):
            return True
        try:
            return await self.audit.has_requests_in_flight([relay.exchange_id for relay in relays])
        except PeerUnavailableError:
            return bool(relays)

    def _get_health(self) -> tuple[bool, bool, int]:
        return self.is_draining, self.process.is_running, self.process.restart_count

    async def _release_memory(self) -> None:
        while True:
            await asyncio.sleep(TRIM_INTERVAL_SECONDS)
            self.relay.context.budget.collect_garbage()
            await asyncio.to_thread(trim_heap)  # it releases the GIL
