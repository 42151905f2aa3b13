"""Real SDK peers. They are in tests/interop/peers, and each file there says how it is run.

with run_server(*get_node_command("everything.mjs")) as url: ...
subprocess.run([*get_node_command("client.mjs", "1.32"), url])
"""

import fcntl
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache

import pytest

from support.processes import ROOT, Process

PEERS = ROOT / "tests" / "interop" / "peers"


def get_node_command(script, *arguments, directory=PEERS):
    """Return the command for a TypeScript peer. Install missing packages, and skip the test without Node."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("the TypeScript peers need Node 26 or later, and npm")
    _install_packages(directory)
    return ["node", str(directory / script), *arguments]


def get_peer_command(line):
    """Return the command for a peer given as `line`, such as "client.py --auto" or "server.mjs 1.32 sse"."""
    script, *arguments = line.split()
    return (
        [sys.executable, str(PEERS / script), *arguments]
        if script.endswith(".py")
        else get_node_command(script, *arguments)
    )


@cache
def _install_packages(directory):
    installed = directory / "node_modules" / ".installed-lock.json"
    with (directory / "package-lock.json").open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other pytest workers wait here
        expected = lock.read()
        if not installed.exists() or installed.read_bytes() != expected:
            completed = subprocess.run(["npm", "ci"], cwd=directory, capture_output=True, text=True)
            assert completed.returncode == 0, completed.stderr
            installed.write_bytes(expected)


@contextmanager
def run_server(*command):
    """Run a server that prints its URL, and yield the URL."""
    with Process(*command) as server:
        yield server.expect(r"(http://127\.0\.0\.1:\d+/\w+)\n")[1]
