"""One process of a stdio server. Emits an observation for its bytes, its signals and its exit."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress

from mcp_audit.errors import UserError
from mcp_audit.exercise.probe.context import ProbeContext
from mcp_audit.exercise.probe.oauth.options import CLIENT_SECRET_VARIABLE
from mcp_audit.exercise.probe.target import TOKEN_VARIABLE
from mcp_audit.observations.types import BOTH, CLIENT, SERVER, ProcessEvent, StdioChunk
from mcp_audit.privacy.process_secrets import mask_stderr
from mcp_audit.util.stderr_tail import StderrTail

_DRAIN_SECONDS = 0.3  # for output after the exit; a child process may keep the pipes open
_SIGNAL_TIMEOUT_SECONDS = 0.5


class StdioProcess(asyncio.SubprocessProtocol):
    """The server runs in its own process group, so that signals also reach the children of a launcher."""

    def __init__(self, context: ProbeContext, on_stdout: Callable[[bytes], None]) -> None:
        self.exchange_id = context.allocate_id()
        self.exit_status = ""  # a number or the name of a signal
        self.exited = asyncio.Event()  # set once the audit has the output and the exit
        self.has_output = self.was_signalled = False
        self.has_start_conflict = False  # it exited without output while another process of the server was running
        self._context = context
        self._on_stdout = on_stdout
        self._stderr = StderrTail()
        self._is_stdin_closed = self._has_open_pipes = False
        self._transport: asyncio.SubprocessTransport | None = None

    @property
    def stderr_tail(self) -> str:
        """The last lines of stderr, without the secrets of the process."""
        return mask_stderr(self._stderr.get_text(), os.environ, self._context.target.command)

    async def start(self, command: Sequence[str]) -> None:
        environment = {
            name: value for name, value in os.environ.items() if name not in (TOKEN_VARIABLE, CLIENT_SECRET_VARIABLE)
        }
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *command, stderr=subprocess.PIPE, env=environment, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise UserError(f"cannot start {command[0]!r}: {getattr(error, 'strerror', error)}") from error

    def write(self, data: bytes, intent: str | None) -> None:
        if not self._is_stdin_closed and not self.exited.is_set():
            self._context.emit_observation(StdioChunk, self.exchange_id, CLIENT, data, BOTH, intent)
            if not (stdin := self._get_stdin()).is_closing():
                stdin.write(data)

    async def wait_for_exit(self, timeout: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.exited.wait(), timeout)
        return self.exited.is_set()

    async def stop(self, timeout: float) -> None:
        """Close stdin. If the process still runs after `timeout` seconds, send SIGTERM, and then SIGKILL."""
        if self._transport is None or self.exited.is_set():
            return
        self._close_stdin()
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            if await self.wait_for_exit(timeout):
                return
            self.was_signalled = True
            self._emit_event("signalled", signal_number.name)
            self._signal_group(signal_number)
            timeout = _SIGNAL_TIMEOUT_SECONDS
        await self.wait_for_exit(timeout)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport, self._has_open_pipes = transport, True
        self._context.processes.add(self)
        self._emit_event("started", self._context.target.name)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert type(data) is bytes
        if self.exited.is_set():
            return
        if fd == 1:
            self.has_output = True
            self._context.emit_observation(StdioChunk, self.exchange_id, SERVER, data)
            self._on_stdout(data)
        else:
            self._stderr.append(data)

    def process_exited(self) -> None:
        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._record_exit)

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_open_pipes = False
        self._record_exit()

    def _record_exit(self) -> None:
        if self.exited.is_set() or self._transport is None:
            return
        self._context.processes.discard(self)
        status = self._transport.get_returncode() or 0
        self.exit_status = signal.Signals(-status).name if -status in signal.Signals else str(status)
        if not self.has_output and self._context.processes and not self._is_stdin_closed:
            # The other process may hold a lock or a port. An exit after the end of stdin is no finding.
            self.has_start_conflict = self._context.is_single_process = True
            self._close_stdin()
        if not self._is_stdin_closed and (tail := self.stderr_tail):
            self._emit_event("stderr", tail)
        self._emit_event("exited", self.exit_status)
        self.exited.set()
        if self._has_open_pipes:
            self._signal_group(signal.SIGKILL)
        self._transport.close()

    def _close_stdin(self) -> None:
        if not self._is_stdin_closed:
            self._is_stdin_closed = True
            self._emit_event("stdin-closed")
            self._get_stdin().close()

    def _get_stdin(self) -> asyncio.WriteTransport:
        assert self._transport is not None
        stdin = self._transport.get_pipe_transport(0)
        assert isinstance(stdin, asyncio.WriteTransport)
        return stdin

    def _signal_group(self, signal_number: int) -> None:
        assert self._transport is not None
        with suppress(OSError):
            os.killpg(self._transport.get_pid(), signal_number)

    def _emit_event(self, kind: str, detail: str = "") -> None:
        self._context.emit_observation(ProcessEvent, self.exchange_id, kind, detail)
