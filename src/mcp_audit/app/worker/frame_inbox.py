"""The frames that the audit process has received and not yet processed."""

from collections import deque
from collections.abc import Callable

from mcp_audit.app.ipc.frames import Frame, read_frames
from mcp_audit.util.threads import start_daemon_thread


class FrameInbox:
    """A thread drains the pipe from the first moment, so what was sent survives a kill of the relay process.

    The relay process bounds its size: it counts each frame until that is acknowledged.
    """

    def __init__(self, descriptor: int, on_eof: Callable[[], object]) -> None:
        self.frames: deque[Frame] = deque()
        self.is_eof = False
        self.on_change: Callable[[], object] = lambda: None  # called in the reader thread
        start_daemon_thread(lambda: self._read_pipe(descriptor, on_eof))

    def _read_pipe(self, descriptor: int, on_eof: Callable[[], object]) -> None:
        for frame in read_frames(descriptor):
            self.frames.append(frame)
            del frame
            if len(self.frames) == 1:
                self.on_change()
        on_eof()
        self.is_eof = True
        self.on_change()
