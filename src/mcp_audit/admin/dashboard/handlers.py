"""The dashboard's routes, and the checks that every request must pass."""

import hmac
import logging
import re
from types import TracebackType
from typing import Any

from tornado.web import Application, Finish, HTTPError, RequestHandler

from mcp_audit.admin.dashboard.state import DashboardState
from mcp_audit.errors import UserError
from mcp_audit.reports.output import get_formats_by_suffix

# Any port is allowed, because a tunnel may change it. Any other host name indicates DNS rebinding.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, a browser may send same-origin POSTs with Origin: null
    "X-Content-Type-Options": "nosniff",
}


def create_application(state: DashboardState, token: str) -> Application:
    routes: list[Any] = [
        (r"/", _PageHandler),
        (r"/api/update", _UpdateHandler),
        (r"/api/frames/([0-9]{1,15})", _FrameHandler),
        (r"/api/(arm|clear|cut|expire)", _CommandHandler),
        (r"/reports/(\w+)", _DownloadHandler),
    ]
    # No access log: each URL holds the token.
    return Application(
        routes, default_handler_class=_NotFoundHandler, log_function=lambda _: None, state=state, token=token
    )


class _AuthenticatedHandler(RequestHandler):
    """Validates Host, Origin and the token. The token is a query parameter: a cookie would be sent to every port."""

    @property
    def state(self) -> DashboardState:
        state: DashboardState = self.settings["state"]
        return state

    def set_default_headers(self) -> None:
        for name, value in _SECURITY_HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        headers = self.request.headers
        host, token = headers.get("Host", ""), self.request.query_arguments.get("token", [b""])[-1]
        if not _LOOPBACK_HOST.fullmatch(host):
            raise self.make_error_response(403, "the Host header must be 127.0.0.1, [::1] or localhost")
        if headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise self.make_error_response(403, "the dashboard rejects cross-origin requests")
        if not hmac.compare_digest(token, self.settings["token"].encode()):
            raise self.make_error_response(403, "missing or invalid token; open the URL that mcp-audit printed")

    def make_error_response(self, status: int, text: str) -> Finish:
        self.set_status(status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        return Finish(text.encode(errors="replace"))

    def get_integer_argument(self, name: str) -> int:
        if not re.fullmatch("[0-9]{1,15}", value := self.get_argument(name, "0")):
            raise self.make_error_response(400, f"{name} must be a number")
        return int(value)

    def log_exception(
        self, typ: type[BaseException] | None, value: BaseException | None, tb: TracebackType | None
    ) -> None:
        if typ is not None and not isinstance(value, HTTPError):  # the exception's message may contain traffic
            logging.getLogger(__name__).warning("internal error in the dashboard: %s", typ.__name__)


class _NotFoundHandler(_AuthenticatedHandler):
    def prepare(self) -> None:
        super().prepare()
        raise self.make_error_response(404, "there is no such page")


class _PageHandler(_AuthenticatedHandler):
    async def get(self) -> None:
        self.write(await self.state.render_page())


class _UpdateHandler(_AuthenticatedHandler):
    async def get(self) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(await self.state.render_update(*map(self.get_integer_argument, ("row", "call", "version"))))


class _FrameHandler(_AuthenticatedHandler):
    def get(self, row_index: str) -> None:
        if (frame := self.state.get_masked_frame(int(row_index))) is None:
            raise self.make_error_response(404, "This frame was evicted from the cache.")
        self.write(frame)


class _DownloadHandler(_AuthenticatedHandler):
    async def get(self, format: str) -> None:
        if format not in get_formats_by_suffix().values():
            raise self.make_error_response(404, "there is no such format")
        self.set_header("Content-Type", "application/octet-stream")
        self.write(await self.state.render_download(format))


class _CommandHandler(_AuthenticatedHandler):
    async def post(self, command: str) -> None:
        try:
            controls = self.state.controls
            match command:
                case "arm":
                    await controls.arm_fault(self.get_argument("spec"))
                case "clear":
                    await controls.clear_faults()
                case "cut":
                    await controls.cut_stream(self.get_integer_argument("exchange"))
                case "expire":
                    await controls.expire_session(self.get_argument("session"))
        except UserError as error:
            raise self.make_error_response(400, str(error)) from error
        self.state.invalidate_summary()
        self.set_status(204)
