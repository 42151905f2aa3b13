"""Agent frameworks, servers and gateways from tests/interop/third_party, installed from its lock files on first use."""

import shlex
import signal
import socket
import sys
from contextlib import contextmanager
from functools import cache

from support.peers import get_node_command
from support.processes import ROOT, Process, find_free_port, wait_until

DIRECTORY = ROOT / "tests" / "interop" / "third_party"
TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_TELEMETRY_MODE": "off",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


@cache
def install_environment(group):
    """Install the dependency group `group` in its own virtual environment, and return the path of its Python."""
    environment = ROOT / ".tools" / "third-party" / group
    options = "--project", DIRECTORY, "--python", sys.executable, "--only-group", group
    with Process(
        ROOT / "scripts" / "uv", "sync", "--frozen", *options, env={"UV_PROJECT_ENVIRONMENT": str(environment)}
    ) as installer:
        assert installer.wait() == 0, installer.output
    return str(environment / "bin" / "python")


def get_client_command(framework):
    if framework == "ai-sdk":
        return get_node_command("client.mjs", directory=DIRECTORY)
    return [install_environment("sdk-1" if framework == "langchain" else "sdk-2"), DIRECTORY / "client.py", framework]


def get_server_command(name, port):
    """Return the command that serves `name` on 127.0.0.1:`port`. Both gateways wrap mcp-server-time."""
    python = install_environment("sdk-2" if name == "fastmcp" else "sdk-1")
    time_server = [python, "-m", "mcp_server_time", "--local-timezone", "UTC"]
    address = "--host", "127.0.0.1", "--port", str(port)
    match name:
        case "mcp-proxy":
            return [python, "-m", "mcp_proxy", *address, "--", *time_server]
        case "supergateway":
            options = "--outputTransport", "streamableHttp", "--stateful", "--stdio", shlex.join(time_server)
            return get_node_command("node_modules/supergateway/dist/index.js", *address, *options, directory=DIRECTORY)
        case _:
            return [python, DIRECTORY / "server.py", name, port]


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_listener(command, port):
    """Run `command` and wait until it listens on `port`. On exit, send SIGTERM so that it stops its subprocesses."""
    with Process(*command, env=TELEMETRY_OFF) as server:
        try:
            wait_until(lambda: is_listening(port) or server.process.poll() is not None)
            assert server.process.poll() is None, server.output
            yield
        finally:
            server.stop(signal.SIGTERM)


@contextmanager
def run_third_party_server(name):
    """Run the server or gateway `name`, and yield its URL."""
    port = find_free_port()
    with run_listener(get_server_command(name, port), port):
        yield f"http://127.0.0.1:{port}/mcp"
