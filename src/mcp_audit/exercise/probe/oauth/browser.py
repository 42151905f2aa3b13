"""Opens the authorization URL in a browser, and receives the redirect on loopback (RFC 8252)."""

import asyncio
import hmac
import os
import secrets
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Self
from urllib.parse import parse_qsl

from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPHeaders, HTTPServerRequest, ResponseStartLine
from tornado.netutil import bind_sockets

from mcp_audit.exercise.probe.oauth.options import CLIENT_SECRET_VARIABLE, OAuthError

_CALLBACK_PATH = "/callback"
_MAX_BODY_BYTES = 1 << 16


def open_browser(url: str) -> None:
    """Open `url` without blocking. A subprocess keeps the browser's output out of the report on stdout."""
    # Without TERM, `webbrowser` does not choose a text browser, which would need this terminal.
    environment = {name: value for name, value in os.environ.items() if name not in ("TERM", CLIENT_SECRET_VARIABLE)}
    with suppress(OSError):  # the URL is also printed
        process = subprocess.Popen(
            [sys.executable, "-I", "-m", "webbrowser", "-t", url],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        )
        threading.Thread(target=process.wait, daemon=True).start()


class RedirectListener:
    """Accepts the first redirect that has `state`. Any other request is rejected and does not end the login."""

    def __init__(self, port: int) -> None:
        try:
            self._sockets = bind_sockets(port, "127.0.0.1", socket.AF_INET)
        except OSError as error:
            raise OAuthError(f"cannot listen on --redirect-port {port}: {error.strerror}") from error
        self.redirect_uri = f"http://127.0.0.1:{self._sockets[0].getsockname()[1]}{_CALLBACK_PATH}"
        self.state = secrets.token_urlsafe(24)
        self._wrong_state_count = 0
        self._parameters: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()
        self._server = HTTPServer(self._handle_request, max_body_size=_MAX_BODY_BYTES, no_keep_alive=True)

    async def __aenter__(self) -> Self:
        self._server.add_sockets(self._sockets)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._server.stop()
        await self._server.close_all_connections()

    async def wait_for_redirect(self, timeout: float) -> dict[str, str]:
        """Return the query parameters of the redirect. Raise OAuthError after `timeout` seconds."""
        try:
            return await asyncio.wait_for(self._parameters, timeout)
        except TimeoutError:
            cause = (
                "a redirect had a wrong or missing state, and no other" if self._wrong_state_count else "no redirect"
            )
            raise OAuthError(
                f"{cause} arrived from the browser in {timeout:g} s (--login-timeout allows more)"
            ) from None

    def _handle_request(self, request: HTTPServerRequest) -> None:
        parameters = dict(parse_qsl(request.query))
        if (request.method, request.path) != ("GET", _CALLBACK_PATH) or self._parameters.done():
            _send_text(request, 404, "Not Found", "There is no login at this URL.")
        elif not hmac.compare_digest(parameters.get("state", "").encode(), self.state.encode()):
            self._wrong_state_count += 1
            _send_text(request, 400, "Bad Request", "The state parameter does not belong to this login.")
        else:
            _send_text(request, 200, "OK", "mcp-audit has received the response. Close this tab and see the terminal.")
            self._parameters.set_result(parameters)


def _send_text(request: HTTPServerRequest, status: int, reason: str, text: str) -> None:
    assert request.connection is not None
    headers = HTTPHeaders({"Content-Type": "text/plain", "Content-Length": str(len(text)), "Cache-Control": "no-store"})
    body = None if request.method == "HEAD" else text.encode()
    request.connection.write_headers(ResponseStartLine("HTTP/1.1", status, reason), headers, body)
    request.connection.finish()
