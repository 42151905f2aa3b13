"""The dashboard's HTTP server, which listens on loopback."""

import asyncio
import os
import secrets
import signal
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from tornado.httpserver import HTTPServer

from mcp_audit.admin.dashboard.handlers import create_application
from mcp_audit.admin.dashboard.state import DashboardState
from mcp_audit.errors import UserError
from mcp_audit.reports.build import Reporter

if TYPE_CHECKING:
    from mcp_audit.admin.control.api import ControlApi

_HOST = "127.0.0.1"
_MAX_REQUEST_BYTES = 1 << 20


class Dashboard:
    """Must run on the audit's event loop. If `controls` is None, the dashboard is read-only."""

    def __init__(
        self, reporter: Reporter, controls: ControlApi | None, port: int = 0, token: str | None = None
    ) -> None:
        self._token = token or secrets.token_urlsafe(24)
        self._state = DashboardState(reporter, controls)
        self.port = port
        self._server: HTTPServer | None = None

    def start(self) -> str:
        """Start listening and return the URL, which contains the access token."""
        try:
            listener = socket.create_server((_HOST, self.port))
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise UserError(
                f"the dashboard cannot listen on port {self.port}: {cause}; try another --ui-port"
            ) from error
        listener.setblocking(False)
        self.port, token = listener.getsockname()[1], self._token
        # With keep-alive disabled, `stop` only has to close the listener.
        self._server = HTTPServer(
            create_application(self._state, token), no_keep_alive=True, max_body_size=_MAX_REQUEST_BYTES
        )
        self._server.add_socket(listener)
        return f"http://{_HOST}:{self.port}/?token={token}"

    def stop(self) -> None:
        if self._server is not None:
            self._server.stop()
            self._server = None


def serve_dashboard(reporter: Reporter, port: int = 0) -> None:
    """Serve a finished audit until SIGINT or SIGTERM."""

    async def serve_until_stopped() -> None:
        dashboard, stop_event = Dashboard(reporter, None, port), asyncio.Event()
        with suppress(NotImplementedError):  # on Windows, Ctrl-C raises KeyboardInterrupt
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        print(f"dashboard: {dashboard.start()} (Ctrl-C ends it)", file=sys.stderr, flush=True)
        try:
            await stop_event.wait()
        finally:
            dashboard.stop()

    with suppress(KeyboardInterrupt):
        asyncio.run(serve_until_stopped())
