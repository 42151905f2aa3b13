"""The process that a client starts in place of a stdio server, under `run`, `sweep` and `watch`.

Usage: python -m mcp_audit.app.hub_client SOCKET NAME -- COMMAND...

It starts the server in the client's environment, and reports to the StdioHub at SOCKET. Without a hub it becomes the
server, and if the hub goes away it keeps copying bytes. It imports little, so that it starts fast.
"""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import sys
import threading
from functools import partial
from pathlib import Path
from typing import NoReturn

from mcp_audit.app.ipc.frames import read_frames, write_frame
from mcp_audit.app.ipc.hub_messages import HEARTBEAT_SECONDS, Attach, Detach, MethodCall
from mcp_audit.app.ipc.observation_queue import ObservationQueue
from mcp_audit.app.stderr_masking import mask_server_stderr
from mcp_audit.config.limits import Limits
from mcp_audit.errors import UserError
from mcp_audit.transports.stdio.server_process import ServerProcess
from mcp_audit.transports.stdio.unreturned_output import UnreturnedOutput
from mcp_audit.transports.stdio.wrapper import StdioWrapper, exit_with_status
from mcp_audit.util.clock import EPOCH_OFFSET, get_time
from mcp_audit.util.descriptors import reopen_closed_standard_streams
from mcp_audit.util.threads import start_daemon_thread

_HUB_TIMEOUT_SECONDS = 3.0  # for the hub to accept the wrapper, and to read its last observations
_MAX_MISSED_HEARTBEATS = 10  # a count, not a duration, because this process may be suspended together with the hub
_CANNOT_START_STATUS = 127


class HubClient:
    """Implements Interceptor. A hub that stops reading costs observations. One that ends or stalls is bypassed."""

    def __init__(self, connection: socket.socket, server_name: str, command: list[str]) -> None:
        server = ServerProcess(command)
        self._connection = connection
        self._queue = ObservationQueue()
        self._queue.configure(Limits().queue_bytes, skips_when_full=True)
        self._queue.put_message(Attach(server_name, server.pid, get_time(), EPOCH_OFFSET))
        self._wrapper = StdioWrapper(server, self._queue, partial(mask_server_stderr, command))
        self._is_disconnected = threading.Event()
        self._lock = threading.Lock()  # for the following attributes, and the order of writes to stdout
        self._unreturned = UnreturnedOutput()
        self._is_passthrough = self._is_resume_pending = False
        self._missed_heartbeat_count = 0
        self.crash_server = self._wrapper.crash_server
        self.forward_stdin = self._wrapper.may_forward_stdin.set

    def run_until_exit(self) -> NoReturn:
        for function in (self._send_batches, self._receive_calls, self._forward_stdin_after_timeout):
            start_daemon_thread(function)
        status, _ = self._wrapper.run_until_exit(lambda: None)
        if not self._is_passthrough:
            self._is_disconnected.wait(_HUB_TIMEOUT_SECONDS)  # the hub disconnects after the "exited" event
        exit_with_status(status)

    def submit_stdin(self, data: bytes, is_midline: bool) -> None:
        if not self._is_passthrough:
            self._queue.put_message(MethodCall("submit_stdin", (data, is_midline)))

    def submit_stdout(self, t: float, data: bytes, is_midline: bool) -> None:
        with self._lock:
            if self._is_passthrough:
                self._wrapper.write_stdout(data)
                self._wrapper.resume_stdout()
            else:
                self._unreturned.add_submitted(data)
                self._is_resume_pending = True
                self._queue.put_message(MethodCall("submit_stdout", (t, data, is_midline)))

    # The hub calls the next four methods, `crash_server` and `forward_stdin`. They run with the lock held.

    def start_interception(self) -> None:
        self._wrapper.interceptor = self
        start_daemon_thread(self._check_heartbeats)

    def record_heartbeat(self) -> None:
        """Every call from the hub resets the count of missed heartbeats."""

    def write_stdout(self, data: bytes) -> None:
        self._unreturned.remove_returned(data)
        self._wrapper.write_stdout(data)

    def resume_stdout(self) -> None:
        self._unreturned.remove_complete_lines()
        self._is_resume_pending = False
        self._wrapper.resume_stdout()

    def _check_heartbeats(self) -> None:
        while not self._is_disconnected.wait(HEARTBEAT_SECONDS):
            self._missed_heartbeat_count += 1
            if self._missed_heartbeat_count > _MAX_MISSED_HEARTBEATS:
                self._switch_to_passthrough()
                self._queue.put_message(Detach())
                return

    def _switch_to_passthrough(self) -> None:
        with self._lock:
            if not self._is_passthrough:
                self._is_passthrough = True
                self._wrapper.write_stdout(self._unreturned.take_remainder())
                if self._is_resume_pending:
                    self._wrapper.resume_stdout()

    def _forward_stdin_after_timeout(self) -> None:
        self._is_disconnected.wait(_HUB_TIMEOUT_SECONDS)
        self.forward_stdin()

    def _send_batches(self) -> None:
        with contextlib.suppress(OSError):
            while (batch := self._queue.take_batch(self._is_disconnected.is_set)) is not None:
                write_frame(self._connection.fileno(), *batch)
                self._queue.acknowledge(batch[1])

    def _receive_calls(self) -> None:
        with contextlib.suppress(OSError):
            for frame in read_frames(self._connection.fileno()):
                for call in frame.decode_items():
                    with self._lock:
                        self._missed_heartbeat_count = 0
                        if not self._is_passthrough:
                            getattr(self, call.method)(*call.arguments)
        self._switch_to_passthrough()
        self._is_disconnected.set()
        self._queue.discard_items()


def _connect_to_hub(socket_path: Path) -> socket.socket | None:
    """After a reboot, another user could have created the path, so its owner is checked."""
    connection = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        directory = socket_path.parent.lstat()
        if directory.st_uid == os.getuid() and not directory.st_mode & 0o077:
            connection.settimeout(_HUB_TIMEOUT_SECONDS)
            connection.connect(str(socket_path))
            connection.settimeout(None)
            return connection
    connection.close()
    return None


def _resolve_command(command: list[str]) -> list[str]:
    """Some clients expand ~ in `command`, or accept a whole command line there."""
    program, *arguments = command
    if not shutil.which(program):
        with contextlib.suppress(ValueError):
            words = [program] if shutil.which(os.path.expanduser(program)) else shlex.split(program)  # noqa: PTH111
            return [os.path.expanduser(words[0]), *words[1:], *arguments] if words else command  # noqa: PTH111
    return command


def main() -> NoReturn:
    reopen_closed_standard_streams()
    socket_path, server_name, _, *command = sys.argv[1:]
    command = _resolve_command(command)
    try:
        if (connection := _connect_to_hub(Path(socket_path))) is not None:
            HubClient(connection, server_name, command).run_until_exit()
        _replace_process(command)
    except UserError as error:
        print(f"mcp-audit: {error}", file=sys.stderr)
        sys.exit(_CANNOT_START_STATUS)


def _replace_process(command: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot start {command[0]!r}: {getattr(error, 'strerror', error)}") from error


if __name__ == "__main__":
    main()
