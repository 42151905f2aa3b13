"""Copies the bytes and signals between a client and its stdio server, and emits them as observations.

Each pipe has a thread that blocks on it, which provides the back-pressure. It imports little, so that it starts fast.
"""

import contextlib
import os
import queue
import resource
import select
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Literal, NoReturn, Protocol

from mcp_audit.observations.types import CLIENT, SERVER, Party, ProcessEvent, StdioChunk
from mcp_audit.relay.sink import ObservationSink
from mcp_audit.transports.stdio import STDIO_EXCHANGE_ID
from mcp_audit.transports.stdio.server_process import FORWARDED_SIGNALS, TERMINATING_SIGNALS, ServerProcess
from mcp_audit.util.clock import get_time
from mcp_audit.util.descriptors import redirect_to_devnull, write_all
from mcp_audit.util.stderr_tail import StderrTail
from mcp_audit.util.threads import start_daemon_thread

_READ_BYTES = 1 << 16
_HANGUP_EVENTS = select.POLLHUP | getattr(select, "POLLRDHUP", 0)  # Node gives its children sockets and half-closes
_EOF_TIMEOUT_SECONDS = 0.2  # how long a signal waits for an EOF on stdin that preceded it
_DRAIN_TIMEOUT_SECONDS = 1.0  # for a client that has sent a signal to read the rest of the output


class Interceptor(Protocol):
    """Implemented by StdoutInterceptor. `is_midline` says that the previous chunk did not end in a newline."""

    def submit_stdin(self, data: bytes, is_midline: bool) -> None: ...

    def submit_stdout(self, t: float, data: bytes, is_midline: bool) -> None:
        """Take over `data`, which is empty at EOF. No more is read until `resume_stdout` is called."""


class StdioWrapper:
    def __init__(self, server: ServerProcess, sink: ObservationSink, mask_stderr: Callable[[str], str]) -> None:
        self.interceptor: Interceptor | None = None  # once it is set, stdout passes through it
        self.may_forward_stdin = threading.Event()
        self._server = server
        self._sink = sink
        self._mask_stderr = mask_stderr
        self._stderr_tail = StderrTail()
        self._status_override: int | None = None
        self._exit_pipe, self._exit_pipe_writer = os.pipe()  # readable once the server has exited
        self._has_exited = self._was_signalled = self._is_client_gone = False
        self._eof_lock = threading.Lock()  # acquired by the thread that first sees the EOF on stdin
        self._is_stdin_done = threading.Event()
        self._may_read_stdout = threading.Semaphore(0)
        self._output_operations: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def run_until_exit(self, on_exit: Callable[[], None]) -> tuple[int, float]:
        """Return our exit status, negative for a signal, and the time of the server's exit."""
        for function in (self._copy_stdin, self._forward_signals, self._run_output_operations):
            start_daemon_thread(function)
        stdout_thread, stderr_thread = start_daemon_thread(self._copy_stdout), start_daemon_thread(self._copy_stderr)
        status, exited_at = self._server.wait(), get_time()
        self._has_exited = True
        has_crashed = not (self._eof_lock.locked() or self._was_signalled) and self._status_override is None
        on_exit()
        os.close(self._exit_pipe_writer)
        while stdout_thread.is_alive() and not self._was_signalled:
            stdout_thread.join(0.05)
        stdout_thread.join(_DRAIN_TIMEOUT_SECONDS)
        stderr_thread.join(_DRAIN_TIMEOUT_SECONDS)  # a client need not read stderr
        if has_crashed and (tail := self._stderr_tail.get_text()):
            self._sink.emit(ProcessEvent(exited_at, STDIO_EXCHANGE_ID, "stderr", self._mask_stderr(tail)))
        # It is emitted only now, because the server's output is still read after its exit.
        detail = _get_signal_name(-status) if status < 0 else str(status)
        self._sink.emit(ProcessEvent(exited_at, STDIO_EXCHANGE_ID, "exited", detail))
        while stderr_thread.is_alive() and not self._was_signalled and status >= 0:
            stderr_thread.join(0.05)
        return status if self._status_override is None else self._status_override, exited_at

    # The interceptor calls the next three methods. They take effect in order, and never block it.

    def write_stdout(self, data: bytes) -> None:
        self._output_operations.put(partial(self._write_to_client, data))

    def resume_stdout(self) -> None:
        self._output_operations.put(self._may_read_stdout.release)

    def crash_server(self, status: int) -> None:
        self._output_operations.put(partial(self.stop_server, status, signal.SIGKILL))

    def stop_server(self, status: int, number: int) -> None:
        """Signal the server, kill it if it survives, and exit with `status` instead of its own."""
        self._status_override = status
        self._server.send_signal(number)
        select.select([self._exit_pipe], [], [], _DRAIN_TIMEOUT_SECONDS)
        self._server.send_signal(signal.SIGKILL)

    def _run_output_operations(self) -> None:
        while True:
            self._output_operations.get()()

    def _copy_stdin(self) -> None:
        self.may_forward_stdin.wait()
        is_midline = False
        try:
            while data := _read_stdin():
                self._emit_chunk(CLIENT, data)
                if self.interceptor is not None:
                    self.interceptor.submit_stdin(data, is_midline)
                is_midline = not data.endswith(b"\n")
                write_all(self._server.stdin, data)
            self._emit_stdin_closed()
        except OSError:  # the server no longer reads, and the client must notice that as it would without the wrapper
            redirect_to_devnull(0)
        os.close(self._server.stdin)
        self._is_stdin_done.set()

    def _copy_stdout(self) -> None:
        source, is_midline = self._server.stdout, False
        # A child of the server may keep the pipe open, so after the exit an empty pipe counts as EOF.
        while not self._is_client_gone and source in select.select([source, self._exit_pipe], [], [])[0]:
            if not (data := os.read(source, _READ_BYTES)):
                break
            if not self._intercept_stdout(data, is_midline):
                self._emit_chunk(SERVER, data)
                self._write_to_client(data)
                is_midline = not data.endswith(b"\n")
            elif b"\n" in data:
                is_midline = False
        os.close(source)
        self._intercept_stdout(b"", is_midline)
        redirect_to_devnull(1)

    def _copy_stderr(self) -> None:
        source = self._server.stderr
        while source in select.select([source, self._exit_pipe], [], [])[0] and (data := os.read(source, _READ_BYTES)):
            self._stderr_tail.append(data)
            with contextlib.suppress(OSError):
                write_all(2, data)

    def _intercept_stdout(self, data: bytes, is_midline: bool) -> bool:
        if self.interceptor is None:
            return False
        self._wait_for_sink()
        self.interceptor.submit_stdout(get_time(), data, is_midline)
        self._may_read_stdout.acquire()
        return True

    def _write_to_client(self, data: bytes) -> None:
        try:
            if self._status_override is None:
                write_all(1, data)
        except OSError:
            self._is_client_gone = True

    def _forward_signals(self) -> None:
        hangup_poll = select.poll()
        hangup_poll.register(0, _HANGUP_EVENTS)
        while True:
            number = signal.sigwait(FORWARDED_SIGNALS)
            self._was_signalled |= number in TERMINATING_SIGNALS or number == signal.SIGHUP
            if hangup_poll.poll(0):
                self._is_stdin_done.wait(_EOF_TIMEOUT_SECONDS)
                self._emit_stdin_closed()
            self._emit_process_event("signalled", _get_signal_name(number))
            self._server.send_signal(number)

    def _wait_for_sink(self) -> None:
        if self._sink.is_full:
            is_writable = threading.Event()
            self._sink.call_when_writable(is_writable.set)
            is_writable.wait()

    def _emit_chunk(self, sender: Party, data: bytes) -> None:
        self._wait_for_sink()
        self._sink.emit(StdioChunk(get_time(), STDIO_EXCHANGE_ID, sender, data), len(data))

    def _emit_stdin_closed(self) -> None:
        if self._eof_lock.acquire(blocking=False):
            self._emit_process_event("stdin-closed")

    def _emit_process_event(self, kind: Literal["stdin-closed", "signalled"], detail: str = "") -> None:
        if not self._has_exited:
            self._sink.emit(ProcessEvent(get_time(), STDIO_EXCHANGE_ID, kind, detail))


def exit_with_status(status: int) -> NoReturn:
    """A negative `status` is a signal number, and this process then dies of that signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    os._exit(status if status >= 0 else 128 - status)


def _read_stdin() -> bytes:
    while True:
        try:
            return os.read(0, _READ_BYTES)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError:
            return b""


def _get_signal_name(number: int) -> str:
    return signal.Signals(number).name if number in signal.Signals else f"signal {number}"
