"""The stdio server's process."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence

from mcp_audit.errors import UserError

TERMINATING_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL}
FORWARDED_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


class ServerProcess:
    """It runs in its own session, or a signal to our process group would reach it twice.

    The constructor blocks FORWARDED_SIGNALS in this process, so call it before any thread starts.
    """

    def __init__(self, command: Sequence[str]) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)
        (child_stdin, self.stdin), (self.stdout, child_stdout) = os.pipe(), os.pipe()
        self.stderr, child_stderr = os.pipe()
        try:
            self._process = subprocess.Popen(  # some builds of Python lack the `setsid` of os.posix_spawn
                command,
                stdin=child_stdin,
                stdout=child_stdout,
                stderr=child_stderr,
                close_fds=False,
                start_new_session=True,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, original_mask),
            )
        except (OSError, ValueError) as error:
            raise UserError(f"cannot start {command[0]!r}: {getattr(error, 'strerror', error)}") from error
        self.pid = self._process.pid
        for descriptor in (child_stdin, child_stdout, child_stderr):
            os.close(descriptor)

    def wait(self) -> int:
        return self._process.wait()

    def send_signal(self, number: int) -> None:
        """A terminating signal also goes to its children, which the client can no longer reach as a group."""
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                (os.killpg if number in TERMINATING_SIGNALS else os.kill)(self.pid, number)
