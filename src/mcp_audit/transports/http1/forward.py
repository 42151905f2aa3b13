"""A client connection of a forward proxy, on which each request names its server."""

from collections.abc import Callable
from typing import Any

from mcp_audit.transports.http1.downstream import ClientConnection
from mcp_audit.transports.http1.upstream_config import UpstreamConfig


class ForwardConnection(ClientConnection):
    """If `route_request` returns None, `on_unrouted` takes over the transport and gets the unprocessed bytes."""

    def __init__(
        self,
        *arguments: Any,
        route_request: Callable[[bytes], UpstreamConfig | None],
        on_unrouted: Callable[[bytes], None],
    ) -> None:
        super().__init__(*arguments)
        self._route_request = route_request
        self._on_unrouted = on_unrouted

    def _select_server(self, raw_head: bytes, remainder: bytes) -> bool:
        if (config := self._route_request(raw_head)) is not None:
            self.config = config
            return True
        self._stop_serving()
        self._has_eof = False  # the next protocol must be the one to close the transport
        if self._close_timer is not None:
            self._close_timer.cancel()
        self._on_unrouted(raw_head + remainder)
        return False
