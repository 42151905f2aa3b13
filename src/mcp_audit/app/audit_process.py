"""Runs the audit process from the relay process: it sends the queue, detects a crash or a hang, and restarts."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from mcp_audit.app.console import Console
from mcp_audit.app.ipc.audit_config import AuditConfig, RelayConfig
from mcp_audit.app.ipc.frames import enlarge_pipe, read_frames, write_frame
from mcp_audit.app.ipc.observation_queue import ObservationQueue
from mcp_audit.app.ipc.rpc import PeerUnavailableError, RpcEndpoint, RpcRequest, RpcResponse
from mcp_audit.errors import describe_exception
from mcp_audit.observations.types import Tick
from mcp_audit.util.clock import get_time
from mcp_audit.util.threads import start_daemon_thread

HANG_TIMEOUT_SECONDS = 10.0  # without an acknowledgement, plus the allowance for recent large messages
_HANG_SECONDS_PER_BYTE = 1e-6
_MAX_HANG_TIMEOUT_SECONDS = 90.0  # also applies while an audit starts or stops
_RECENT_BYTES_DECAY = 0.8  # for each tick in which the audit process made progress
_TICK_SECONDS = 0.5
_RESTART_DELAYS_SECONDS = (0, 1, 2, 5, 15, 30)
_STABLE_SECONDS = 60.0  # after this long, the next restart is immediate again
_STOP_ATTEMPTS = 3
# Above this many observations in a window, batches are sent at an interval, and not as soon as they have an item.
_BUSY_OBSERVATION_COUNT = 100
_RATE_WINDOW_SECONDS = 0.1
_BATCH_INTERVAL_SECONDS = 0.02


class AuditProcess:
    """It uses threads, so that it serves the event loop of the HTTP proxy and the threads of stdio alike.

    guarded_process_group: for stdio. The audit process leaves our process tree, which a client may kill as a whole, and
    kills that group if we die without `close`.
    """

    def __init__(self, console: Console, guarded_process_group: int | None = None) -> None:
        self.queue = ObservationQueue()
        self.rpc = RpcEndpoint(self.queue.put_message)
        self.commands: object = None  # its methods serve the calls of the audit process
        self.dispatch: Callable[[Callable[[], None]], object] = lambda function: function()  # runs those methods
        self.is_ticking = False
        self.is_running = True
        self.restart_count = 0
        self._console = console
        self._arguments = [] if guarded_process_group is None else [str(guarded_process_group)]
        self._config: AuditConfig | None = None  # of the audit in progress
        self._started: Future[RelayConfig] = Future()
        self._is_stopping = False
        self._is_closed = False
        self._has_exited = threading.Event()
        self._is_urgent = threading.Event()  # ends the delay before a restart
        self._acknowledged_at = time.monotonic()
        self._process = self._spawn_process()
        self._supervisor = start_daemon_thread(self._supervise_process)

    def start_audit(self, config: AuditConfig) -> Future[RelayConfig]:
        """Observations may be emitted immediately. The future raises UserError if the audit cannot start."""
        self._config, self._is_stopping = config, False
        self._started = self.rpc.call("start_audit", config)
        return self._started

    def stop_audit(self, method: str, *arguments: Any) -> Any:
        """Block until the remote `method`, which ends the audit, has returned. A failed process is restarted for it."""
        self.is_ticking, self._is_stopping = False, True
        self._is_urgent.set()
        for _ in range(_STOP_ATTEMPTS):
            while not self.is_running and self._supervisor.is_alive():
                time.sleep(0.01)
            if not isinstance((result := self.rpc.call(method, *arguments)).exception(), PeerUnavailableError):
                break
        self._config = None
        self._is_urgent.clear()
        return result.result()

    def log(self, text: str, event: str = "note", **fields: object) -> None:
        """Log `text` through the audit process, which masks it."""
        self.rpc.notify("log", text, event, **fields)

    def record_internal_error(self, component: str, error: Exception) -> None:
        self.rpc.notify("record_internal_error", component, describe_exception(error))

    def close(self) -> None:
        self._is_closed = True
        self._is_urgent.set()
        self.rpc.notify("exit_process")
        if not self._has_exited.wait(_TICK_SECONDS):
            self._kill_process()

    def _spawn_process(self) -> subprocess.Popen[bytes]:
        # -P keeps the working directory, which may be anybody's project, off the import path.
        command: Sequence[str] = [sys.executable, "-P", "-m", "mcp_audit.app.worker", *self._arguments]
        process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        if self._arguments:
            process.wait()  # it forks, and its child does the work
        return process

    def _kill_process(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL) if self._arguments else self._process.kill()

    def _supervise_process(self) -> None:
        failure_count = 0
        while True:
            spawned_at = time.monotonic()
            cause = self._run_until_failure()
            has_started = self._started.done() and self._started.exception() is None
            self.is_running = False
            self.queue.discard_items()
            self.rpc.disconnect(f"the audit process {cause}")
            if self._is_closed or self._config is None:
                return
            if not has_started and not self.restart_count and cause == "exited":
                self._console.log("the audit process exited at start-up; traffic passes unaudited", "error")
                return
            self._console.log(f"the audit process {cause}; traffic passes unaudited until it has restarted", "error")
            failure_count = 0 if time.monotonic() - spawned_at > _STABLE_SECONDS else failure_count
            self._restart_process(self._config, failure_count)
            failure_count += 1

    def _restart_process(self, config: AuditConfig, failure_count: int) -> None:
        self._is_urgent.wait(_RESTART_DELAYS_SECONDS[min(failure_count, len(_RESTART_DELAYS_SECONDS) - 1)])
        while not self._is_closed:
            try:
                self._process = self._spawn_process()
            except OSError:  # no memory or no descriptors are left
                time.sleep(_TICK_SECONDS)
            else:
                self._has_exited = threading.Event()
                self.restart_count += 1
                self.queue.discard_items()
                self.rpc.reconnect()
                self._started = self.rpc.call("start_audit", config)
                self.queue.resume()
                self.is_running = True
                return

    def _run_until_failure(self) -> str:
        """Serve the current process, and return how it ended."""
        process, has_exited = self._process, self._has_exited
        start_daemon_thread(partial(self._send_batches, process, has_exited))
        receiver = start_daemon_thread(partial(self._receive_frames, process, has_exited))
        cause, recent_bytes, counted_bytes = "exited", 0.0, self.queue.payload_bytes
        checked_at = self._acknowledged_at = time.monotonic()
        while not has_exited.wait(_TICK_SECONDS):
            now = time.monotonic()
            if now - checked_at > HANG_TIMEOUT_SECONDS / 2 + _TICK_SECONDS:  # this process was suspended too
                self._acknowledged_at = now
            if self._acknowledged_at >= checked_at:
                recent_bytes = recent_bytes * _RECENT_BYTES_DECAY + self.queue.payload_bytes - counted_bytes
                counted_bytes = self.queue.payload_bytes
            checked_at = now
            self.queue.emit(Tick(get_time())) if self.is_ticking else self.rpc.notify("ping")
            timeout = min(HANG_TIMEOUT_SECONDS + recent_bytes * _HANG_SECONDS_PER_BYTE, _MAX_HANG_TIMEOUT_SECONDS)
            if (self._is_stopping or not self._started.done()) and not self.queue.is_congested:
                timeout = _MAX_HANG_TIMEOUT_SECONDS
            if now - self._acknowledged_at > timeout:
                cause = f"did not respond for {timeout:.0f} s"
                break
        self._kill_process()
        receiver.join()
        process.wait()
        return cause

    def _send_batches(self, process: subprocess.Popen[bytes], has_exited: threading.Event) -> None:
        assert process.stdin is not None
        window_ends_at, observation_count, is_busy = 0.0, 0, False
        with contextlib.suppress(OSError), process.stdin as pipe:
            enlarge_pipe(pipe.fileno())
            while (batch := self.queue.take_batch(has_exited.is_set)) is not None:
                write_frame(pipe.fileno(), *batch)
                if (now := time.monotonic()) > window_ends_at:
                    is_busy = (
                        observation_count > _BUSY_OBSERVATION_COUNT and now < window_ends_at + _RATE_WINDOW_SECONDS
                    )
                    window_ends_at, observation_count = now + _RATE_WINDOW_SECONDS, 0
                observation_count += len(batch[0])
                del batch
                if is_busy and not self.queue.has_backlog:
                    time.sleep(_BATCH_INTERVAL_SECONDS)

    def _receive_frames(self, process: subprocess.Popen[bytes], has_exited: threading.Event) -> None:
        assert process.stdout is not None
        try:
            with process.stdout as pipe:
                for frame in read_frames(pipe.fileno()):
                    self._acknowledged_at = time.monotonic()
                    self.queue.acknowledge(frame.cost)
                    for message in frame.decode_items():
                        self._handle_message(message)
        finally:
            has_exited.set()

    def _handle_message(self, message: RpcRequest | RpcResponse) -> None:
        if isinstance(message, RpcResponse):
            self.rpc.handle_response(message)
        elif message.method == "write_log":
            self._console.log(*message.arguments, **message.keywords)
        elif message.method == "write_call_lines":
            self._console.write_call_lines(*message.arguments)
        elif message.method == "save_checkpoint":
            self._config = self._config and self._config._replace(checkpoint=message.arguments[0])
        else:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                self.dispatch(
                    lambda: self.rpc.send_response(
                        message, lambda: getattr(self.commands, message.method)(*message.arguments)
                    )
                )
