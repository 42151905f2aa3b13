"""`run` in an interactive terminal."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support.processes import MCP_AUDIT, TIMEOUT_SECONDS, Process

TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
CLIENT = """
import sys, time
from support.http_client import HttpClient
with HttpClient(sys.argv[1]) as client:
    if sys.stdin.isatty():
        print("name?", flush=True)
        print("hello", open("/dev/tty").readline())
        try:
            print("thinking", flush=True)
            time.sleep(60)
        except KeyboardInterrupt:
            pass
    params = {"name": "work", "arguments": {}, "_meta": {"progressToken": 1}}
    with client.open("POST", {"id": 1, "method": "tools/call", "params": params}) as response:
        response.read()
        print("was cut", flush=True)
        time.sleep(60)
"""
ENV = {"PYTHONPATH": str(Path(__file__).parents[1])}


def build_command(origin, report):
    (config := report.with_name("long-timeout.toml")).write_text("[deadlines]\nsilence = 600\n")
    return [
        *MCP_AUDIT,
        "run",
        origin.url,
        f"--config={config}",
        "--fault=cut",
        f"--report={report}",
        "--",
        sys.executable,
        "-c",
        CLIENT,
        "{url}",
    ]


def assert_fault_did_not_fail(report):
    (fault,) = json.loads(report.read_text())["faults"]
    assert (fault["outcome"], fault["failed"]) == ("silent", False)


def test_command_receives_terminal_input_and_ctrl_c(tmp_path, origin):
    master_fd, slave_fd = pty.openpty()
    arguments = [sys.executable, "-c", TAKE_TERMINAL, *build_command(origin, tmp_path / "report.json")]
    process, output = subprocess.Popen(arguments, stdin=slave_fd, env=os.environ | ENV), b""
    os.close(slave_fd)
    try:
        for prompt, typed in (
            (b"name?", b"you\n"),
            (b"hello you", b""),
            (b"thinking", b"\x03"),
            (b"was cut", b"\x03"),
            (b"interrupted", b""),
        ):
            while prompt not in output:
                assert select.select([master_fd], [], [], TIMEOUT_SECONDS)[0], output
                output += os.read(master_fd, 1 << 16)
            os.write(master_fd, typed)
        assert process.wait(TIMEOUT_SECONDS) == 1
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(master_fd)
    assert_fault_did_not_fail(tmp_path / "report.json")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP])
def test_interrupted_run_is_not_reported_as_hang(tmp_path, origin, signal_number):
    if signal.getsignal(signal_number) == signal.SIG_IGN and signal_number == signal.SIGHUP:
        pytest.skip("under nohup it stays ignored")
    with Process(*build_command(origin, tmp_path / "report.json"), env=ENV) as run:
        run.expect("was cut")
        assert run.stop(signal_number) == 1
    assert_fault_did_not_fail(tmp_path / "report.json")
