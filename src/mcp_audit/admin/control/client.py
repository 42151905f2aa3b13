"""The client end of the control socket: a Unix socket in a directory that only its owner can access.

A request is one line of JSON, `{"command": ..., "arguments": [...]}`. The response is `{"result": ...}` or
`{"error": ...}`.
"""

import json
import os
import socket
import stat
import tempfile
from pathlib import Path
from typing import Any

from mcp_audit.errors import UserError

DIRECTORY_VARIABLE = "MCP_AUDIT_CONTROL_DIR"
_TIMEOUT_SECONDS = 30.0


def get_socket_directory() -> Path:
    if not hasattr(socket, "AF_UNIX"):
        raise UserError("changing the faults of a running proxy needs Unix sockets; use the dashboard (--ui)")
    directory = Path(os.environ.get(DIRECTORY_VARIABLE) or Path(tempfile.gettempdir()) / f"mcp-audit-{os.getuid()}")
    try:
        directory.mkdir(mode=0o700, exist_ok=True)
        status = directory.lstat()
    except OSError as error:
        raise UserError(f"cannot use {directory} for the control socket: {error.strerror}") from error
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise UserError(
            f"{directory} must be a directory owned by uid {os.getuid()} with mode 0700 (found uid {status.st_uid}, "
            f"mode {stat.S_IMODE(status.st_mode):04o}); fix that, or set {DIRECTORY_VARIABLE}"
        )
    return directory


def get_socket_path(port: int) -> Path:
    return get_socket_directory() / f"{port}-{os.getpid()}.sock"


def send_command(port: int | None, command: str, *arguments: object) -> Any:
    """Send a command to the proxy on `port`, or to the only one that is running, and return its result."""
    paths = get_socket_directory().glob(f"{port or '*'}-*.sock")
    connections = {path: connection for path in paths if (connection := _connect_socket(path))}
    try:
        if not connections:
            raise UserError(f"no proxy of yours is running{f' on port {port}' if port else ''}")
        if len(connections) > 1:
            ports = ", ".join(sorted(path.name.partition("-")[0] for path in connections))
            raise UserError(f"several proxies are running (ports {ports}); choose one with --port")
        (connection,) = connections.values()
        connection.sendall(json.dumps({"command": command, "arguments": arguments}).encode() + b"\n")
        with connection.makefile("rb") as lines:
            response = json.loads(lines.readline())
    except (OSError, ValueError) as error:
        raise UserError(f"the proxy did not respond: {error}") from error
    finally:
        for connection in connections.values():
            connection.close()
    if "error" in response:
        raise UserError(response["error"])
    return response["result"]


def _connect_socket(path: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_TIMEOUT_SECONDS)
    try:
        connection.connect(str(path))
    except OSError as error:
        connection.close()
        if isinstance(error, ConnectionRefusedError):  # its process was killed
            path.unlink(missing_ok=True)
        return None
    return connection
