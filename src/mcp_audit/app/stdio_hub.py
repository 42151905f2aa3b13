"""Joins any number of stdio servers to one relay, so that they share its audit and its faults."""

import asyncio
import contextlib
import os
import secrets
import shlex
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mcp_audit.admin.control.client import get_socket_directory
from mcp_audit.app.ipc.frames import Frame, read_frames, write_frame
from mcp_audit.app.ipc.hub_messages import HEARTBEAT_SECONDS, Attach, Detach, MethodCall
from mcp_audit.errors import UserError
from mcp_audit.observations.types import ProcessEvent, StdioChunk, Unaudited
from mcp_audit.relay.service import RelayService, allocate_exchange_id
from mcp_audit.transports.stdio.stdout_interceptor import StdoutInterceptor
from mcp_audit.util.clock import EPOCH_OFFSET, get_time
from mcp_audit.util.threads import start_daemon_thread
from mcp_audit.wire.unaudited import UnauditedReason

WRAPPER_MODULE = "mcp_audit.app.hub_client"
# -E and -P: the environment and the working directory are those that the client chose for the server.
WRAPPER_ARGUMENTS = ("-E", "-P", "-m", WRAPPER_MODULE)
_MAX_LAG_SECONDS = 2.0  # less than the time that an exiting wrapper waits for the hub


class StdioHub:
    """Call `set_relay` before a wrapper starts."""

    def __init__(self, socket_path: Path) -> None:
        self.socket_path = socket_path
        self._connections: set[_WrapperConnection] = set()
        self._relay: RelayService | None = None

    def set_relay(self, relay: RelayService) -> None:
        """Wrappers that are attached to an earlier relay continue unaudited."""
        self.disconnect_wrappers()
        self._relay, relay.context.stdio_connections = relay, self._connections
        relay.injector.on_armed = self._start_interception

    def get_wrapper_prefix(self, server_name: str) -> list[str]:
        """Return the words that go in front of a server's command."""
        return [sys.executable, *WRAPPER_ARGUMENTS, str(self.socket_path), server_name, "--"]

    def disconnect_wrappers(self) -> None:
        for connection in list(self._connections):
            connection.close()

    async def accept_wrappers(self, listener: socket.socket) -> None:
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            connection.setblocking(True)
            assert self._relay is not None
            self._connections.add(_WrapperConnection(connection, self._relay, self._connections))

    def _start_interception(self) -> None:
        for connection in self._connections:
            connection.start_interception()


class _WrapperConnection:
    """Implements StdoutWriter. One thread reads the socket and one writes it; all else runs on the event loop."""

    def __init__(self, connection: socket.socket, relay: RelayService, registry: set[_WrapperConnection]) -> None:
        self._socket, self._relay, self._registry = connection, relay, registry
        self._loop = asyncio.get_running_loop()
        self._exchange_id = allocate_exchange_id()
        self._writer = ThreadPoolExecutor(1)
        self._attach: Attach | None = None
        self._interceptor: StdoutInterceptor | None = None
        self._is_closed = False
        self._last_write: Future[None] | None = None
        self._clock_shift = 0.0  # not 0 if the machine slept, or its clock was stepped, before the wrapper started
        self._heartbeat_at = self._lag_ended_at = 0.0
        start_daemon_thread(self._receive_frames)

    def start_interception(self) -> None:
        if self._interceptor is None and self._attach is not None:
            relay, name = self._relay, self._attach.server_name
            self._interceptor = StdoutInterceptor(
                self, relay.context.sink, relay.injector, relay.context.limits, self._loop, self._exchange_id, name
            )
            self._call_wrapper("start_interception")

    def write_stdout(self, data: bytes) -> None:
        self._call_wrapper("write_stdout", data)

    def resume_stdout(self) -> None:
        self._call_wrapper("resume_stdout")

    def crash_server(self, status: int) -> None:
        self._call_wrapper("crash_server", status)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._registry.discard(self)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # it also ends a write to a suspended wrapper

    def _send_heartbeat(self) -> None:
        self._measure_lag()
        if self._interceptor is not None and (self._last_write is None or self._last_write.done()):
            self._call_wrapper("record_heartbeat")
        if not self._is_closed:
            self._loop.call_later(HEARTBEAT_SECONDS, self._send_heartbeat)

    def _measure_lag(self) -> None:
        """Detect that this process was suspended or blocked since the previous call."""
        previous_at, self._heartbeat_at = self._heartbeat_at, get_time()
        if self._heartbeat_at - previous_at > _MAX_LAG_SECONDS:
            self._lag_ended_at = self._heartbeat_at

    def _detach_wrapper(self) -> None:
        """End the audit of this wrapper, whose remaining traffic is unknown."""
        self._relay.context.sink.emit(Unaudited(get_time(), UnauditedReason.AUDIT_PROCESS_DOWN.value, 1, True))
        self.close()

    def _call_wrapper(self, method: str, *arguments: Any) -> None:
        if not self._is_closed:
            self._last_write = self._writer.submit(write_frame, self._socket.fileno(), [MethodCall(method, arguments)])

    def _receive_frames(self) -> None:
        with contextlib.suppress(RuntimeError, CancelledError):  # the event loop has closed
            with contextlib.suppress(OSError):
                for frame in read_frames(self._socket.fileno()):
                    asyncio.run_coroutine_threadsafe(self._handle_frame(frame), self._loop).result()
            self._loop.call_soon_threadsafe(self._handle_disconnect)

    async def _handle_frame(self, frame: Frame) -> None:
        context = self._relay.context
        if context.sink.is_full:
            await context.wait_until_writable()
            self._lag_ended_at = get_time()
        for item in frame.decode_items():
            if not self._is_closed:
                self._handle_item(item)

    def _handle_item(self, item: Attach | Detach | MethodCall | StdioChunk | ProcessEvent | Unaudited) -> None:
        sink = self._relay.context.sink
        if isinstance(item, Attach):
            self._attach, self._clock_shift = item, EPOCH_OFFSET - item.epoch_offset
            self._heartbeat_at = started_at = item.t + self._clock_shift
            self._send_heartbeat()
            sink.emit(ProcessEvent(started_at, self._exchange_id, "started", item.server_name))
            if self._relay.injector.is_active:
                self.start_interception()
            self._call_wrapper("forward_stdin")
        elif isinstance(item, Detach):
            self._detach_wrapper()
        elif isinstance(item, MethodCall):
            arguments = item.arguments
            if item.method == "submit_stdout":
                arguments = (arguments[0] + self._clock_shift, *arguments[1:])
            getattr(self._interceptor, item.method)(*arguments)
        elif isinstance(item, Unaudited):
            item.t += self._clock_shift
            sink.emit(item)
        else:
            item.t, item.exchange_id = item.t + self._clock_shift, self._exchange_id
            sink.emit(item, len(item.data) if isinstance(item, StdioChunk) else 0)
            if isinstance(item, ProcessEvent) and item.kind == "exited":
                self._loop.call_soon(self.close)

    def _handle_disconnect(self) -> None:
        self._measure_lag()
        if not self._is_closed and self._attach is not None and get_time() - self._lag_ended_at < _MAX_LAG_SECONDS:
            self._detach_wrapper()  # it may have exited normally long ago, and another process may have `server_pid`
        if not self._is_closed and self._attach is not None:  # the client killed the wrapper, and meant the server
            with contextlib.suppress(OSError):
                os.killpg(self._attach.server_pid, signal.SIGKILL)
            for kind in ("signalled", "exited"):
                self._relay.context.sink.emit(ProcessEvent(get_time(), self._exchange_id, kind, "SIGKILL"))
        self.close()
        self._writer.submit(self._socket.close)
        self._writer.shutdown(wait=False)


@contextlib.asynccontextmanager
async def serve_hub() -> AsyncIterator[StdioHub]:
    if sys.platform == "win32":
        raise UserError("stdio servers can be audited only on Linux and macOS; on Windows, use WSL")
    hub = StdioHub(get_socket_directory() / f"{secrets.token_hex(4)}.hub")
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(str(hub.socket_path))
        except OSError as error:
            raise UserError(f"cannot listen on {hub.socket_path}: {error}") from error
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        accept_task = asyncio.Task(hub.accept_wrappers(listener))
        try:
            yield hub
        finally:
            hub.socket_path.unlink(missing_ok=True)
            accept_task.cancel()
            await asyncio.wait([accept_task])
            hub.disconnect_wrappers()


class StdioProxy:
    """What `run` and `sweep` put in front of a stdio server. `address` is the executable that the client starts."""

    def __init__(self, hub: StdioHub, executable: Path) -> None:
        self.address, self.port = str(executable), os.getpid()
        self._hub = hub

    def set_relay(self, relay: RelayService, _is_fast: bool) -> None:
        self._hub.set_relay(relay)


@contextlib.asynccontextmanager
async def serve_stdio_proxy(server_name: str, command: Sequence[str]) -> AsyncIterator[StdioProxy]:
    async with serve_hub() as hub:
        with tempfile.TemporaryDirectory(prefix="mcp-audit-") as directory:
            executable = Path(directory, "server")
            words = shlex.join([*hub.get_wrapper_prefix(server_name), *command])
            executable.write_bytes(os.fsencode(f'#!/bin/sh\nexec {words} "$@"\n'))
            executable.chmod(0o700)
            yield StdioProxy(hub, executable)
