"""Runs the user's client command against the proxy."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import IO, Any

from mcp_audit.app.upstream import HttpUpstream, Upstream
from mcp_audit.errors import UserError
from mcp_audit.observations.types import CommandExit
from mcp_audit.relay.service import RelayService
from mcp_audit.transports.listener import LOOPBACK
from mcp_audit.transports.proxy_environment import get_bypass_variables
from mcp_audit.util.clock import get_time

_DISCONNECT_TIMEOUT_SECONDS = 0.5  # for the proxy to see the command's connections close
_TERMINATE_TIMEOUT_SECONDS = 1.0
_WRAPPER_TIMEOUT_SECONDS = 2.0
_INTERRUPTED_STATUSES = (-signal.SIGINT, 128 + signal.SIGINT)


async def run_command(
    command: Sequence[str],
    address: str,
    relay: RelayService,
    stop_requested: asyncio.Future[None],
    *,
    stdout: IO[bytes] | int | None = None,
    stderr: IO[bytes] | int | None = None,
    stdin: int | None = None,
    is_interactive: bool = False,
    upstream_type: type[Upstream] = HttpUpstream,
) -> int | None:
    """Return the exit status, or None if `stop_requested` was done first.

    address: the URL or the executable that the command gets in place of the server.
    stop_requested: has a result if the command hung, and is cancelled if the user interrupted it.
    is_interactive: the command keeps our terminal. Otherwise its child processes are killed with it.
    """
    arguments = [argument.replace(upstream_type.placeholder, address) for argument in command]
    bypass_variables = get_bypass_variables(LOOPBACK) if upstream_type is HttpUpstream else {}
    try:
        process = await asyncio.create_subprocess_exec(
            *arguments,
            env=os.environ | bypass_variables | {upstream_type.variable: address},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=not is_interactive,
        )
    except OSError as error:
        raise UserError(f"cannot run {command[0]}: {error.strerror}") from error
    exited: asyncio.Future[Any] = asyncio.ensure_future(process.wait())
    try:
        await asyncio.wait([exited, stop_requested], return_when=asyncio.FIRST_COMPLETED)
        if exited.done():
            await _wait_for_disconnects(relay)
        status = exited.result() if exited.done() else None
        # An interruption says nothing about the client.
        if status not in _INTERRUPTED_STATUSES and (exited.done() or not stop_requested.cancelled()):
            relay.context.sink.emit(CommandExit(get_time(), status))
        return status
    finally:
        _send_signal(process, signal.SIGTERM, to_group=not is_interactive)
        await asyncio.wait([exited], timeout=_TERMINATE_TIMEOUT_SECONDS)
        if relay.context.stdio_connections:  # a wrapper may still be reporting the exit of its server
            await _wait_for_disconnects(relay, _WRAPPER_TIMEOUT_SECONDS)
        _send_signal(process, getattr(signal, "SIGKILL", signal.SIGTERM), to_group=not is_interactive)
        await exited


def describe_exit(status: int | None) -> str:
    if status in _INTERRUPTED_STATUSES:
        return "was interrupted"
    return "was stopped" if status is None else f"exited with status {status}"


async def _wait_for_disconnects(service: RelayService, timeout: float = _DISCONNECT_TIMEOUT_SECONDS) -> None:
    deadline = get_time() + timeout
    while get_time() < deadline and (
        service.context.stdio_connections or any(relay.is_client_open for relay in service.relays.values())
    ):
        await asyncio.sleep(0.01)


def _send_signal(process: asyncio.subprocess.Process, number: int, *, to_group: bool) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if to_group and sys.platform != "win32":
            os.killpg(process.pid, number)
        else:
            process.send_signal(number)
