"""One HTTP exchange in the proxy. A transport reports what the client and server do, and this emits observations."""

from mcp_audit.faults.response_writer import AbortMode, ResponseWriter
from mcp_audit.observations.types import (
    BOTH,
    DELIVERED,
    SENT,
    EndedBy,
    FaultFired,
    Gap,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
    View,
)
from mcp_audit.relay.context import RelayContext
from mcp_audit.util.clock import get_time
from mcp_audit.util.memory_budget import UNTRACKED_MAX_BYTES
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.headers import SSE, Headers, parse_media_type
from mcp_audit.wire.unaudited import UnauditedReason

_NEWLINE = ord("\n")


class Relay:
    """While `is_passthrough`, the transport forwards the response byte for byte. Otherwise only the relay writes."""

    __slots__ = (
        "__weakref__",
        "_context",
        "_is_observed",
        "is_event_stream",
        "_message_bytes",
        "_request_bytes",
        "_reserved_bytes",
        "_view",
        "exchange_id",
        "is_client_open",
        "is_passthrough",
        "is_server_open",
        "may_be_mcp",
        "url",
        "writer",
    )

    forwards_request = True
    removed_headers: frozenset[str] = frozenset()  # of the forwarded request

    def __init__(self, context: RelayContext, request: Request, writer: ResponseWriter, may_be_mcp: bool) -> None:
        self.exchange_id = request.exchange_id
        self.url = request.url
        self.writer = writer
        self.may_be_mcp = may_be_mcp
        self.is_passthrough = self.is_server_open = self.is_client_open = True
        self._context = context
        self._view: View = BOTH  # of what the server sends
        self._is_observed = True  # response chunks are emitted
        self.is_event_stream = False
        self._message_bytes = 0  # of the incomplete response message, which the audit has to buffer
        self._reserved_bytes = 0
        self._request_bytes = len(request.body or b"")
        if self._request_bytes > UNTRACKED_MAX_BYTES:
            self._update_reservation()

    def on_response_head(self, t: float, status: int, headers: Headers) -> None:
        self._context.sink.emit(ResponseHead(t, self.exchange_id, status, headers, self._view))
        self.is_event_stream = parse_media_type(headers.get("content-type", "")) == SSE

    def on_response_data(self, t: float, data: bytes) -> None:
        if not self._is_observed or not data:
            return
        sink = self._context.sink
        sink.emit(ResponseChunk(t, self.exchange_id, data, self._view), len(data))
        self._message_bytes = 0 if self.is_event_stream and data[-1] == _NEWLINE else self._message_bytes + len(data)
        if self._message_bytes > UNTRACKED_MAX_BYTES or self._reserved_bytes:
            self._check_message_size(t, data)
        if sink.is_congested and ((is_large := len(data) + self._message_bytes > UNTRACKED_MAX_BYTES) or sink.is_full):
            self.writer.set_upstream_paused(True)
            self._context.call_when_writable(lambda: self.writer.set_upstream_paused(False), is_large=is_large)

    def on_response_end(self, t: float, is_clean: bool) -> None:
        """The server ended its response or dropped the connection."""
        self._record_end(t, "server", is_clean, BOTH)

    def on_upstream_error(self, t: float, was_connected: bool, reason: str) -> None:
        """The server was unreachable or failed before its head. In passthrough mode the transport sends the 502."""
        self._record_upstream_error(t, was_connected, reason)
        self._context.sink.emit(ResponseHead(t, self.exchange_id, 502, {}, DELIVERED))
        self._record_end(t, "proxy", True, DELIVERED)

    def on_client_disconnect(self, t: float) -> None:
        if self.is_client_open:
            self._record_end(t, "client", False, BOTH)

    def cut(self, mode: AbortMode, fault_id: int) -> None:
        """Abort the exchange immediately, as a firing of the fault `fault_id`."""
        if self.is_client_open:
            self._context.sink.emit(FaultFired(get_time(), self.exchange_id, fault_id, "breaks"))
            self._abort(mode)

    def abandon(self) -> None:
        """Stop observing the exchange. Neither party is blamed for its end."""
        self._record_end(get_time(), "proxy", False, BOTH)

    def release_memory(self) -> None:
        if self._reserved_bytes:
            self._reserved_bytes = 0
            self._context.budget.release(self)

    def _abort(self, mode: AbortMode) -> None:
        self.is_passthrough = False
        self.abandon()
        self.writer.abort(mode)
        self.writer.close_upstream()

    def _check_message_size(self, t: float, data: bytes) -> None:
        if self.is_event_stream and (line_end := data.rfind(b"\n")) >= 0:
            self._message_bytes = len(data) - line_end - 1
        if self._message_bytes > UNTRACKED_MAX_BYTES and not (self.may_be_mcp or self.is_event_stream):
            self._stop_observing(t, UnauditedReason.RESPONSE_NOT_FOLLOWED)
        elif not self._update_reservation() and self._message_bytes > UNTRACKED_MAX_BYTES:
            self._stop_observing(t, UnauditedReason.IN_FLIGHT_LIMIT)

    def _update_reservation(self) -> bool:
        """Return False if the other exchanges have used up the memory budget."""
        size_bytes = self._request_bytes + min(self._message_bytes, self._context.limits.message_bytes)
        if size_bytes <= UNTRACKED_MAX_BYTES:
            self.release_memory()
            return True
        self._reserved_bytes = size_bytes
        return self._context.budget.reserve(self, size_bytes)

    def _stop_observing(self, t: float, reason: UnauditedReason) -> None:
        self._context.sink.emit(Gap(t, self.exchange_id, reason.value))
        self._is_observed, self._message_bytes = False, 0
        self._update_reservation()

    def _record_upstream_error(self, t: float, was_connected: bool, reason: str) -> None:
        self._context.warn(f"{reason}; the client gets 502")
        self._record_end(t, "server" if was_connected else "proxy", False, SENT)

    def _record_end(self, t: float, ended_by: EndedBy, is_clean: bool, view: View) -> None:
        if not self.is_server_open and not self.is_client_open:
            return
        self._context.sink.emit(ResponseEnd(t, self.exchange_id, ended_by, is_clean, view))
        self.is_server_open = self.is_server_open and view == DELIVERED
        self.is_client_open = self.is_client_open and view == SENT
        if not self.is_server_open and not self.is_client_open:
            self._context.on_exchange_closed(self.exchange_id)
            self.release_memory()


class LegacyStreamRelay(Relay):
    """A GET that may open HTTP+SSE in reverse mode. An event stream goes through `writer`, which rewrites URLs."""

    __slots__ = ()

    def on_response_head(self, t: float, status: int, headers: Headers) -> None:
        super().on_response_head(t, status, headers)
        if status == 200 and self.is_event_stream:
            self.is_passthrough = False
            self.writer.write_head(status, headers)

    def on_response_data(self, t: float, data: bytes) -> None:
        super().on_response_data(t, data)
        if not self.is_passthrough and self.is_client_open:
            try:
                self.writer.write(data)
            except UndecodableError:
                self._abort("abort")

    def on_response_end(self, t: float, is_clean: bool) -> None:
        super().on_response_end(t, is_clean)
        if not self.is_passthrough:
            self.writer.end() if is_clean else self.writer.abort("abort")
