"""Assembles `mcp-audit stdio`: the server, the wrapper around its pipes, and the audit process."""

import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import TYPE_CHECKING, NoReturn

from mcp_audit.app.audit_process import AuditProcess
from mcp_audit.app.console import Console, create_line_writer
from mcp_audit.app.ipc.audit_config import AuditConfig, RelayConfig
from mcp_audit.app.ipc.rpc import PeerUnavailableError
from mcp_audit.app.stderr_masking import mask_server_stderr
from mcp_audit.errors import UserError
from mcp_audit.transports.stdio.server_process import ServerProcess
from mcp_audit.transports.stdio.wrapper import StdioWrapper, exit_with_status
from mcp_audit.util.clock import get_time
from mcp_audit.util.threads import start_daemon_thread

if TYPE_CHECKING:
    from mcp_audit.config.settings import Settings
    from mcp_audit.transports.stdio.fault_controller import FaultController

_INVALID_OPTIONS_STATUS = 2


class StdioRuntime:
    """`load_settings` is called in the audit process, so that traffic does not wait for its imports."""

    def __init__(
        self, command: Sequence[str], server_name: str, load_settings: Callable[[], Settings], output_format: str | None
    ) -> None:
        server, started_at = ServerProcess(command), get_time()
        self._console = Console(create_line_writer(2))
        self._process = AuditProcess(self._console, guarded_process_group=server.pid)
        self._process.commands = self
        self._wrapper = StdioWrapper(server, self._process.queue, partial(mask_server_stderr, command))
        self._server_name = server_name
        config = AuditConfig(load_settings, output_format, os.getpid(), server_name, started_at)
        self._started: Future[RelayConfig] = self._process.start_audit(config)

    def run_until_exit(self, *, has_faults: bool) -> NoReturn:
        """Exit as the server does. With `has_faults`, the first request waits until they are armed."""
        if not has_faults:
            self._wrapper.may_forward_stdin.set()
        self._process.is_ticking = True
        startup = start_daemon_thread(self._finish_startup)
        status, exited_at = self._wrapper.run_until_exit(lambda: setattr(self._process, "is_ticking", False))
        startup.join()
        if isinstance(self._started.exception(), PeerUnavailableError | None):
            with contextlib.suppress(UserError):
                self._process.stop_audit("finish", exited_at)
        else:
            status = _INVALID_OPTIONS_STATUS
        self._process.close()
        self._console.close()
        exit_with_status(status)

    # The audit process calls the following three methods remotely.

    def arm_fault(self, spec: str) -> str:
        return self._fault_controller.arm_fault(spec)

    def clear_faults(self) -> int:
        return self._fault_controller.clear_faults()

    def flush_observations(self) -> None:
        """Its response follows every observation so far."""

    @cached_property
    def _fault_controller(self) -> FaultController:
        from mcp_audit.relay.sink import AuditPort
        from mcp_audit.transports.stdio.fault_controller import FaultController

        process, config = self._process, self._started.result()
        resolve_fault_target = process.rpc.create_proxy().resolve_fault_target
        port = AuditPort(process.queue, process.log, resolve_fault_target, process.record_internal_error)
        return FaultController(self._wrapper, port, config.limits, config.seed, self._server_name)

    def _finish_startup(self) -> None:
        try:
            config = self._started.result()
            self._process.queue.configure(config.limits.queue_bytes, skips_when_full=config.skips_when_full)
            for fault in config.faults:
                self._fault_controller.arm_fault(fault)
        except PeerUnavailableError:
            pass  # AuditProcess has logged it, and traffic passes
        except UserError as error:
            from mcp_audit.reports.escaping import escape_control_characters

            self._console.log(escape_control_characters(str(error)), "error")
            self._wrapper.stop_server(_INVALID_OPTIONS_STATUS, signal.SIGTERM)
        finally:
            self._wrapper.may_forward_stdin.set()
