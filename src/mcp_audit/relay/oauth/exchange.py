"""An exchange with an OAuth endpoint, on which no fault acts."""

from mcp_audit.relay.exchange import Relay
from mcp_audit.wire.headers import Headers


class OAuthRelay(Relay):
    """The whole response goes through `writer`, which rewrites it."""

    __slots__ = ()

    def on_response_head(self, t: float, status: int, headers: Headers) -> None:
        super().on_response_head(t, status, headers)
        self.is_passthrough = False
        self.writer.write_head(status, headers)

    def on_response_data(self, t: float, data: bytes) -> None:
        super().on_response_data(t, data)
        self.writer.write(data)

    def on_response_end(self, t: float, is_clean: bool) -> None:
        super().on_response_end(t, is_clean)
        if not self.is_passthrough:
            self.writer.end() if is_clean else self.writer.abort("abort")
