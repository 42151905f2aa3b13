"""The interface through which the relay and its faults act on a transport."""

from typing import Literal, Protocol

from mcp_audit.wire.headers import Headers

type AbortMode = Literal["abort", "reset"]


class ResponseWriter(Protocol):
    """Writes the response of one exchange. No method blocks, and each is a no-op after the client disconnects."""

    def write_head(self, status: int, headers: Headers) -> None:
        """Start the response. The writer adds the framing for a body of unknown length."""

    def write(self, data: bytes) -> None: ...

    def end(self) -> None:
        """End the response cleanly."""

    def abort(self, mode: AbortMode) -> None:
        """End the response abruptly, after all written bytes have been sent."""

    def close_upstream(self) -> None:
        """Close the server's side of the exchange. Until then it is read, even after `abort`."""

    def set_upstream_paused(self, is_paused: bool) -> None:
        """Stop or resume reading the server's response."""
