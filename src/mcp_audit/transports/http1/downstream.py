"""A connection from a client. Its requests are served one after another."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from mcp_audit.relay.service import RelayService
from mcp_audit.transports import socket_options
from mcp_audit.transports.half_close import HalfCloseDetector, ResponsePosition
from mcp_audit.transports.http1.framing import FramingError, HeadBuffer
from mcp_audit.transports.http1.upstream import ServerConnection
from mcp_audit.transports.http1.upstream_config import OutboundRequest, UpstreamConfig

_MAX_PIPELINED_BYTES = 64 << 10  # past this, reading pauses until the current transaction ends
# How long a half-closed client may still get its response, or a rejected client may go on sending.
_HALF_CLOSED_TIMEOUT_SECONDS = 120.0


class RequestHandler(Protocol):
    """Implemented by HttpTransaction."""

    is_uploading: bool  # the next bytes from the client belong to this request
    has_sent_head: bool

    def on_client_data(self, data: bytes) -> bytes: ...
    def on_client_eof(self) -> None: ...
    def on_client_disconnect(self) -> None: ...
    def update_flow_control(self) -> None: ...
    def get_response_position(self) -> ResponsePosition: ...


class ClientConnection(asyncio.Protocol):
    def __init__(
        self,
        transport: asyncio.Transport,
        service: RelayService,
        config: UpstreamConfig,
        create_handler: Callable[[ClientConnection, OutboundRequest], RequestHandler],
        id: str,
        on_activity: Callable[[], None],
        on_closed: Callable[[], None],
    ) -> None:
        self.service, self.config, self.id, self.on_activity = service, config, id, on_activity
        self.address: str = (transport.get_extra_info("peername") or [""])[0]
        self.idle_server: ServerConnection | None = None  # for the next request
        self.is_write_paused = False
        self.is_closed = False
        self._transport = transport
        self._create_handler = create_handler
        self._on_closed = on_closed
        self._head_buffer = HeadBuffer()
        self._handler: RequestHandler | None = None
        self._pipelined = bytearray()
        self._is_read_paused = self._has_eof = False
        self._close_timer: asyncio.TimerHandle | None = None
        self._half_close: HalfCloseDetector | None = None

    def data_received(self, data: bytes) -> None:
        self.on_activity()
        handler = self._handler
        if self.is_closed:
            return
        if self._pipelined or (self.is_write_paused if handler is None else not handler.is_uploading):
            self._buffer_pipelined(data)
            return
        try:
            if handler is None:
                raw_head, data = self._head_buffer.feed(data)
                if not raw_head or not self._select_server(raw_head, data):
                    return
                request = self.config.prepare_request(raw_head)
                handler = self._handler = self._create_handler(self, request)
                if request.expects_continue:
                    self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if remainder := handler.on_client_data(data):
                self._buffer_pipelined(remainder)
        except FramingError as error:
            self._send_400_response(error)

    def eof_received(self) -> bool:
        self._has_eof = True
        if self._pipelined.strip(b"\r\n") and not self.is_closed:
            self.close_later()
        elif self._handler is None:
            self.close()
        else:
            self._handler.on_client_eof()
        return True

    def pause_writing(self) -> None:
        self.is_write_paused = True
        if self._handler is not None:
            self._handler.update_flow_control()

    def resume_writing(self) -> None:
        self.is_write_paused = False
        if self._handler is None:
            self.resume_parsing()
        else:
            self._handler.update_flow_control()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()
        self._on_closed()

    def start_next_request(self) -> None:
        self._handler = None
        if self._pipelined or self._is_read_paused or self._has_eof:
            self.resume_parsing()

    def resume_parsing(self) -> None:
        """Parse the pipelined bytes in the next loop iteration, after the current exchange has been emitted."""
        asyncio.get_running_loop().call_soon(self._parse_pipelined)

    def write(self, data: bytes) -> None:
        if not self.is_closed and not self._transport.is_closing():
            self._transport.write(data if self._half_close is None else self._half_close.remove_sent_prefix(data))

    def watch_half_close(self) -> None:
        """Call it at EOF after a complete request. The connection stays open for as long as the client reads."""
        if self._close_timer is not None:
            self._close_timer.cancel()
        if self._half_close is None:
            self._half_close = HalfCloseDetector(self._transport)
            self._poll_client(self._half_close)

    def set_reading_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_read_paused and not self._has_eof:
            self._is_read_paused = is_paused
            socket_options.set_reading_paused(self._transport, is_paused)

    def reset(self, remaining_polls: int = socket_options.MAX_FLUSH_POLLS) -> None:
        self._stop_serving()
        if remaining_polls and socket_options.count_unsent_bytes(self._transport):
            asyncio.get_running_loop().call_later(socket_options.FLUSH_POLL_SECONDS, self.reset, remaining_polls - 1)
        else:
            socket_options.enable_reset_on_close(self._transport)
            self.close()

    def close(self) -> None:
        """Close the connection after all written bytes have been sent."""
        self._stop_serving()
        if self._close_timer is not None:
            self._close_timer.cancel()
        self._transport.close()

    def close_later(self, seconds: float = _HALF_CLOSED_TIMEOUT_SECONDS) -> None:
        if self._close_timer is not None:
            self._close_timer.cancel()
        self._close_timer = asyncio.get_running_loop().call_later(seconds, self.close)

    def close_after_upload(self) -> None:
        """Closing with unread bytes sends a TCP reset, and a client that is still sending would lose its response."""
        if self._has_eof or self._transport.is_closing():
            self.close()
            return
        self._stop_serving()
        self.set_reading_paused(False)
        self.close_later()
        with suppress(OSError):
            self._transport.write_eof()

    def _select_server(self, raw_head: bytes, remainder: bytes) -> bool:
        """A subclass may set `config` for this request, or return False if it has disposed of the request."""
        return True

    def _poll_client(self, detector: HalfCloseDetector) -> None:
        if self._handler is None:
            return
        position = self._handler.get_response_position()
        if not self._transport.is_closing() and (probe := detector.take_probe(position)):
            self._transport.write(probe)
        if detector.is_disconnected(position):
            self.close()
        else:
            asyncio.get_running_loop().call_later(detector.take_poll_delay(), self._poll_client, detector)

    def _buffer_pipelined(self, data: bytes) -> None:
        self._pipelined += data
        if len(self._pipelined) > _MAX_PIPELINED_BYTES:
            self.set_reading_paused(True)
        if self._handler is None:
            self.resume_parsing()

    def _parse_pipelined(self) -> None:
        handler = self._handler
        if self.is_closed or (self.is_write_paused if handler is None else not handler.is_uploading):
            return
        data, self._pipelined = bytes(self._pipelined), bytearray()
        self.set_reading_paused(False)
        if data:
            self.data_received(data)
        if self._has_eof:
            self.eof_received()

    def _send_400_response(self, error: FramingError) -> None:
        self.service.context.warn(f"refused a request, as {error}")
        if self._handler is None or not self._handler.has_sent_head:
            text = f"mcp-audit refused this request, as {error}.\n"
            head = f"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\ncontent-length: {len(text)}\r\n"
            self.write(f"{head}connection: close\r\n\r\n{text}".encode())
        self.close_after_upload()

    def _stop_serving(self) -> None:
        self.is_closed = True
        handler, self._handler = self._handler, None
        if handler is not None:
            handler.on_client_disconnect()
        if self.idle_server is not None:
            self.idle_server.close()
