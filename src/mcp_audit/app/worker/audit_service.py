"""One live audit in the audit process, with its recording, reports and administrative servers."""

import asyncio
import os
import pickle
import secrets
from collections.abc import Iterable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import TYPE_CHECKING

from mcp_audit.admin.control.api import ControlApi
from mcp_audit.admin.control.server import serve_control_socket
from mcp_audit.app.ipc.audit_config import AuditConfig, RelayConfig
from mcp_audit.app.ipc.rpc import RpcEndpoint
from mcp_audit.app.worker import stdio_outputs
from mcp_audit.app.worker.audit_log import AuditLog
from mcp_audit.app.worker.call_log import CallLog
from mcp_audit.app.worker.checkpoint import Checkpoint, ResumedReporter, list_armed_faults
from mcp_audit.app.worker.fault_targets import resolve_fault_target
from mcp_audit.app.worker.oauth_warning import watch_oauth_mismatch
from mcp_audit.app.worker.reassembly_budget import enforce_reassembly_limit
from mcp_audit.app.worker.report_refresher import ReportRefresher
from mcp_audit.audit.factory import KEY_ENVIRONMENT_VARIABLE, create_audit
from mcp_audit.capture.recording import Recorder
from mcp_audit.errors import UserError
from mcp_audit.faults.target import TargetResolution
from mcp_audit.observations.types import Observation, ProcessEvent, ResponseEnd, Stop
from mcp_audit.privacy.masking import Masker
from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.reports.model import Report
from mcp_audit.reports.output import print_report, write_reports
from mcp_audit.reports.previous import keep_previous_reports
from mcp_audit.reports.view_model import describe_fault
from mcp_audit.transports.stdio import STDIO_EXCHANGE_ID
from mcp_audit.util.clock import get_time
from mcp_audit.util.malloc_trim import TRIM_INTERVAL_SECONDS, trim_heap

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_MAINTENANCE_INTERVAL_SECONDS = 0.5


class AuditService:
    """The relay process calls the async methods remotely. The constructor and `start` raise UserError."""

    def __init__(self, config: AuditConfig, rpc: RpcEndpoint, masker: Masker | None) -> None:
        checkpoint: Checkpoint | None = pickle.loads(config.checkpoint) if config.checkpoint else None
        settings = checkpoint.settings if checkpoint else config.settings
        self._settings = settings = settings() if callable(settings) else settings
        self._config, self._rpc, self._checkpoint = config, rpc, checkpoint
        self._key = (
            checkpoint.key
            if checkpoint
            else os.fsencode(os.environ.get(KEY_ENVIRONMENT_VARIABLE, "")) or os.urandom(32)
        )
        self._dashboard_token = checkpoint.dashboard_token if checkpoint else secrets.token_urlsafe(24)
        self.audit = create_audit(settings, masker or Masker(self._key, settings.mask))
        self._log = AuditLog(self.audit, settings.log, rpc, is_quiet=config.is_quiet)
        self._call_log = CallLog(self.audit, self._log.write_call_lines) if settings.log_calls else None
        self._report_locks = ExitStack()
        if config.stdio_program is not None:
            self._log.write_to_stderr()
            self._settings = stdio_outputs.lock_free_reports(settings, self._report_locks)
        earlier_report = checkpoint.report if checkpoint else None
        self._reporter = ResumedReporter(self.audit, self._settings, config.output_format or "text", earlier_report)
        send_event = partial(rpc.notify, "handle_extension_event")
        self.extension = config.extension(self.audit, send_event) if config.extension else None
        self._refresher = ReportRefresher(self._reporter, self._settings.report, self._save_checkpoint, self._log.warn)
        self._recorder = self._open_recorder()
        self._servers = AsyncExitStack()
        self._registry: CollectorRegistry | None = None
        self._maintenance_task: asyncio.Task[None] | None = None
        self._is_stopped = False
        if not settings.oauth:
            watch_oauth_mismatch(self.audit)

    async def start(self) -> RelayConfig:
        settings = self._settings
        if self._checkpoint is not None:
            self.feed_batch(self._checkpoint.armed_faults)
        try:
            if self._checkpoint is None:
                keep_previous_reports(settings.report)
            if self._config.stdio_program is not None:
                started_at = self._config.stdio_started_at
                self.audit.feed(ProcessEvent(started_at, STDIO_EXCHANGE_ID, "started", self._config.stdio_program))
            if self._config.control_port is not None:
                await self._start_servers(self._config.control_port)
        except UserError:
            await self._servers.aclose()
            if self._recorder is not None and self._checkpoint is None:
                self._recorder.discard()
            self._report_locks.close()
            raise
        if self._config.stdio_program is not None and self._config.control_port is not None:
            port = self._config.control_port
            self._log.log(stdio_outputs.describe_outputs(self._settings, port), "listening", port=port)
        self._save_checkpoint(self._checkpoint.report if self._checkpoint else None)
        self._maintenance_task = asyncio.create_task(self._run_maintenance())
        return RelayConfig(settings.limits, settings.fault, settings.seed, settings.full_queue == "skip")

    def feed_batch(self, observations: Iterable[Observation]) -> None:
        if not self._is_stopped:
            self.audit.feed_all(observations)
            if self._recorder is not None:
                self._recorder.flush()
            if self._call_log is not None:
                self._call_log.flush()

    async def log(self, text: str, event: str, **fields: object) -> None:
        self._log.log(text, event, **fields)

    async def record_internal_error(self, component: str, description: str) -> None:
        self.audit.internal_errors.setdefault(component, description)

    async def resolve_fault_target(self, exchange_id: int, url: str) -> TargetResolution:
        return resolve_fault_target(self.audit, exchange_id, url)

    async def has_requests_in_flight(self, open_exchange_ids: list[int]) -> bool:
        """Return whether an open exchange is not MCP, or the HTTP response with the result of a call has not ended."""
        tracker = self.audit.tracker
        if any(exchange_id not in tracker.http.active_exchanges for exchange_id in open_exchange_ids):
            return True
        calls = [call for call in tracker.calls.open_calls if call.status == "pending"]
        exchanges = (active.exchange for active in tracker.http.active_exchanges.values())
        calls += [call for exchange in exchanges if not exchange.client_end for call in exchange.calls]
        return any(call.method not in SUBSCRIPTION_METHODS and not call.exchange.session.is_ended for call in calls)

    async def build_report(self) -> Report:
        return self._reporter.build_report()

    async def render_metrics(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self._registry) if self._registry else b""

    async def stop(self, t: float) -> Report:
        """End the audit at the time `t`. The caller writes the final reports."""
        if self._maintenance_task is not None:
            self._maintenance_task.cancel()
        self.feed_batch([Stop(t)])
        self._is_stopped = True
        if self._recorder is not None:
            self._recorder.close()
        self._log.log_new_warnings()
        await self._servers.aclose()
        await self._refresher.wait_for_write()
        return self._reporter.build_report()

    async def finish(self, t: float) -> None:
        """End the audit, write the final reports, and log the verdict."""
        report = await self.stop(t)
        try:
            write_reports(report, self._settings.report)
        except UserError as error:
            self._log.log(str(error), "error")
        for fault in report.faults:
            self._log.log(f"{fault.fault}: {fault.outcome}: {describe_fault(fault)}", "fault-outcome")
        self._log.log(f"{report.verdict.status.upper()}: {report.verdict.summary}", "verdict")
        self.close()
        if self._config.stdio_program is not None and self._config.output_format:
            print_report(report, self._config.output_format)

    async def finish_after_relay_exit(self) -> None:
        """The relay process was killed. End what it left open, without blaming either party."""
        if self._is_stopped:
            self.close()
            return
        self._log.write_to_stderr()
        tracker, t = self.audit.tracker, self.audit.context.now or get_time()
        for exchange_id in list(tracker.http.active_exchanges):
            self.audit.feed(ResponseEnd(t, exchange_id, "proxy", False))
        for exchange_id in list(tracker.stdio.active_sessions):  # the server was killed with its wrapper
            self.audit.feed(ProcessEvent(t, exchange_id, "signalled", "SIGKILL"))
            self.audit.feed(ProcessEvent(t, exchange_id, "exited", "SIGKILL"))
        if self._config.stdio_program is None:
            self.audit.context.add_note("The proxy was killed, so the audit ends with the last traffic that it saw.")
        await self.finish(t)

    def close(self) -> None:
        self._report_locks.close()
        self._log.close()

    def _open_recorder(self) -> Recorder | None:
        settings, log = self._settings, self._log.log
        if settings.record is None:
            return None
        if self._checkpoint is not None:
            return Recorder(self.audit, settings, log, continued_run_id=self._checkpoint.recording_run)
        if self._config.stdio_program is None:
            return Recorder(self.audit, settings, log)
        self._settings, recorder = stdio_outputs.open_free_recording(self.audit, settings, log)
        return recorder

    async def _start_servers(self, control_port: int) -> None:
        """Nothing suspends before the last step, so every listener sees the first observation."""
        settings, control_api = self._settings, ControlApi(self._reporter, self._rpc.create_proxy())
        if settings.ui:
            from mcp_audit.admin.dashboard.server import Dashboard

            dashboard = Dashboard(self._reporter, control_api, settings.ui_port, self._dashboard_token)
            self._log.log_unmasked(f"dashboard: {dashboard.start()}", "dashboard")
            self._servers.callback(dashboard.stop)
            self._settings = settings.model_copy(update={"ui_port": dashboard.port})
        if settings.metrics is not None:
            from mcp_audit.admin.telemetry.metrics import create_audit_registry

            self._registry = create_audit_registry(self.audit, self._recorder)
        if settings.otlp is not None:
            from mcp_audit.admin.telemetry.otlp import export_spans

            await self._servers.enter_async_context(export_spans(self.audit, settings.otlp, self._log.warn))
        try:
            self._servers.callback(await serve_control_socket(control_api, control_port))
        except UserError as error:
            self._log.warn(f"`mcp-audit fault` cannot reach this proxy: {error}")

    async def _run_maintenance(self) -> None:
        trimmed_at = 0.0
        while True:
            enforce_reassembly_limit(self.audit)
            self._log.log_new_warnings()
            if get_time() - trimmed_at >= TRIM_INTERVAL_SECONDS:
                self.audit.tracker.calls.gc_scheduler.collect_if_idle()
                trim_heap()
                trimmed_at = get_time()
            self._refresher.refresh_if_due()
            await asyncio.sleep(_MAINTENANCE_INTERVAL_SECONDS)

    def _save_checkpoint(self, report: Report | None) -> None:
        checkpoint = Checkpoint(
            self._settings,
            self._key,
            self._dashboard_token,
            self._recorder.run_id if self._recorder else None,
            list_armed_faults(self.audit),
            report and report.model_copy(update={"timelines": []}),
        )
        self._rpc.notify("save_checkpoint", pickle.dumps(checkpoint))
