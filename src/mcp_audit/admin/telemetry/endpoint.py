"""/health and /metrics. The event loop that moves the traffic serves them, so a response shows that it is running."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, RequestHandler

from mcp_audit.config.settings import split_address
from mcp_audit.errors import UserError

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_IDLE_TIMEOUT_SECONDS = 120
_AUDIT_TIMEOUT_SECONDS = 8  # Prometheus gives a scrape 10 s by default


class HealthServer:
    """Serves at `address`, which is [HOST:]PORT.

    get_health: returns whether the proxy is draining, whether the audit process is running, and its restart count.
    render_audit_metrics: returns the metrics of the audit process.
    """

    def __init__(
        self,
        address: str,
        get_health: Callable[[], tuple[bool, bool, int]],
        render_audit_metrics: Callable[[], Awaitable[bytes]],
    ) -> None:
        host, port = split_address(address)
        try:
            sockets = bind_sockets(port, host)
        except (OSError, UnicodeError) as error:
            raise UserError(f"cannot serve metrics on {address}: {getattr(error, 'strerror', error)}") from error
        self.port: int = sockets[0].getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._get_health, self._render_audit_metrics = get_health, render_audit_metrics
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._audit_up = Gauge("mcp_audit_audit_up", "1 if the audit process answered this scrape.", registry=registry)
        restarts = Gauge("mcp_audit_audit_restarts", "Restarts of the audit process.", registry=registry)
        restarts.set_function(lambda: get_health()[2])
        application = Application([(".*", _Handler)], log_function=lambda _: None, health_server=self)
        timeouts = {"idle_connection_timeout": _IDLE_TIMEOUT_SECONDS, "body_timeout": _IDLE_TIMEOUT_SECONDS}
        self._server = HTTPServer(application, max_body_size=1024, **timeouts)
        self._server.add_sockets(sockets)

    def stop(self) -> None:
        self._server.stop()

    async def render_page(self, path: str) -> tuple[int, bytes]:
        if path == "/health":
            return self._render_health()
        if path != "/metrics":
            return 404, b"try /health or /metrics\n"
        audit_metrics = b""
        with suppress(UserError, TimeoutError):
            audit_metrics = await asyncio.wait_for(self._render_audit_metrics(), _AUDIT_TIMEOUT_SECONDS)
        self._audit_up.set(bool(audit_metrics))
        return 200, audit_metrics + generate_latest(self._registry)

    def _render_health(self) -> tuple[int, bytes]:
        """A failed audit gives 200: traffic still flows, so a load balancer must not take the proxy out."""
        is_draining, is_audit_running, restart_count = self._get_health()
        if is_draining:
            return 503, b"draining\n"
        if not is_audit_running:
            return 200, b"degraded: the audit process is down, and traffic passes unaudited\n"
        if restart_count:
            return 200, b"degraded: the audit process was restarted (%d in this run)\n" % restart_count
        return 200, b"ok\n"


class _Handler(RequestHandler):
    async def get(self) -> None:
        status, body = await self.settings["health_server"].render_page(self.request.path)
        self.set_status(status)
        self.set_header("Content-Type", _CONTENT_TYPE)
        self.write(body)

    head = get
