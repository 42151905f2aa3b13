"""The server end of the control socket."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

from mcp_audit.admin.control.api import ControlApi
from mcp_audit.admin.control.client import get_socket_path
from mcp_audit.errors import UserError

_MAX_REQUEST_BYTES = 1 << 20


async def serve_control_socket(api: ControlApi, port: int) -> Callable[[], None]:
    """Start serving, and return the function that stops it."""
    handlers: dict[str, Callable[..., Awaitable[Any]]] = {
        "add": api.arm_fault,
        "clear": api.clear_faults,
        "cut": api.cut_stream,
        "faults": api.list_faults,
        "streams": api.list_streams,
        "report": api.get_report,
    }

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), contextlib.closing(writer):
            request = json.loads(await reader.readline())
            try:
                response = {"result": await handlers[request["command"]](*request["arguments"])}
            except UserError as error:
                response = {"error": str(error)}
            writer.write(json.dumps(response, default=asdict).encode() + b"\n")
            await writer.drain()

    path = get_socket_path(port)
    try:
        server = await asyncio.start_unix_server(handle_connection, path, limit=_MAX_REQUEST_BYTES)
    except OSError as error:
        raise UserError(f"cannot listen on {path}: {error}") from error

    def stop_server() -> None:
        server.close()
        path.unlink(missing_ok=True)

    return stop_server
