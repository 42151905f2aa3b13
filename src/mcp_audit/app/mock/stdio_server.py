"""Serves a MockServer on standard input and output."""

import asyncio
import contextlib
import json
import sys

from mcp_audit.app.mock.server import MockServer, MockSession, RpcError
from mcp_audit.util.descriptors import write_all
from mcp_audit.util.threads import start_daemon_thread
from mcp_audit.wire.error_codes import PARSE_ERROR
from mcp_audit.wire.jsonrpc import REQUEST, Envelope, JsonObject, parse_with_depth_limit


async def serve_stdio(server: MockServer) -> None:
    """Return at the end of the input."""
    loop, session = asyncio.get_running_loop(), MockSession()
    is_closed = asyncio.Event()

    def read_lines() -> None:
        for line in sys.stdin.buffer:
            if line.strip():
                loop.call_soon_threadsafe(_handle_line, server, session, line)
        loop.call_soon_threadsafe(is_closed.set)

    start_daemon_thread(read_lines)
    await is_closed.wait()
    await asyncio.sleep(0)  # a reply without a delay is still sent


def _handle_line(server: MockServer, session: MockSession, line: bytes) -> None:
    try:
        message = Envelope(parse_with_depth_limit(line))
    except ValueError:
        _write_message(RpcError(PARSE_ERROR, "The line is not JSON.").build_response())
        return
    try:
        if message.kind == REQUEST:
            is_stateless = session.revision is None and server.is_stateless(message)
            server.start_reply(session, message, server.select_reply(session, message, is_stateless), _write_message)
        else:
            server.handle_message(session, message)
    except RpcError as error:
        _write_message(error.build_response(message.id))


def _write_message(message: JsonObject) -> None:
    with contextlib.suppress(BrokenPipeError):
        write_all(1, json.dumps(message, separators=(",", ":")).encode() + b"\n")
