"""The hub and its wrappers as real processes. The server is `cat`, so stdout must equal stdin."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support.processes import MCP_AUDIT, TIMEOUT_SECONDS, Process, wait_until

IDLE_FAULT = "--fault=cut:tool=unused"
LARGE_LINE = b"x" * (3 << 20) + b"\n"


@contextmanager
def start_hub(directory, *options, server="cat"):
    """Yield the process of `run` and a wrapper that has attached to it."""
    path = directory / "command"
    client = "sh", "-c", 'echo "$MCP_AUDIT_COMMAND" > "$0"; while kill -0 $PPID; do sleep 0.2; done', path
    with Process(*MCP_AUDIT, "run", "--server", server, *options, "--", *client) as hub:
        wait_until(lambda: path.exists() and path.read_text())
        with subprocess.Popen([path.read_text().strip()], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as wrapper:
            timer = threading.Timer(TIMEOUT_SECONDS, wrapper.kill)
            timer.start()
            try:
                write_stdin(wrapper, b"ready\n")
                assert wrapper.stdout.readline() == b"ready\n"
                yield hub.process, wrapper
            finally:
                timer.cancel()
                wrapper.kill()
                hub.process.send_signal(signal.SIGCONT)


def write_stdin(wrapper, data):
    wrapper.stdin.write(data)
    wrapper.stdin.flush()


@pytest.mark.parametrize("options", [(), (IDLE_FAULT,)])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_traffic_is_unchanged_when_hub_is_killed_or_suspended(tmp_path, options, signal_number):
    with start_hub(tmp_path, *options) as (hub, wrapper):
        write_stdin(wrapper, b"complete\nincomplete ")
        assert wrapper.stdout.readline() == b"complete\n"
        hub.send_signal(signal_number)
        writer = threading.Thread(target=write_stdin, args=(wrapper, LARGE_LINE))
        writer.start()
        assert wrapper.stdout.readline() == b"incomplete " + LARGE_LINE
        writer.join()
        hub.send_signal(signal.SIGCONT)
        assert wrapper.communicate(b"last\n")[0] == b"last\n" and wrapper.returncode == 0


def test_large_line_passes_hub_and_killed_wrapper_ends_server(tmp_path):
    pid_path = tmp_path / "pid"
    server = f"sh -c 'echo $$ > {pid_path}; cat; exec sleep 100'"
    with start_hub(tmp_path, IDLE_FAULT, server=server) as (_, wrapper):
        write_stdin(wrapper, LARGE_LINE)
        assert wrapper.stdout.readline() == LARGE_LINE
        wrapper.kill()
        wait_until(lambda: not is_running(int(pid_path.read_text())))


def is_running(pid):
    with suppress(OSError):
        os.kill(pid, 0)
        return sys.platform != "linux" or b") Z" not in Path(f"/proc/{pid}/stat").read_bytes()
    return False
