"""A connection to the server. It serves one transaction at a time."""

import asyncio
from collections import deque
from typing import Protocol, cast

from mcp_audit.transports import socket_options
from mcp_audit.transports.connect_errors import add_certificate_hint
from mcp_audit.transports.http1.upstream_config import UpstreamConfig

_SLICE_BYTES = 1 << 20  # a TLS transport encrypts the data of one write without yielding


class UpstreamHandler(Protocol):
    """Implemented by HttpTransaction."""

    def on_server_connected(self) -> None: ...
    def on_server_data(self, data: bytes) -> None: ...
    def on_server_closed(self, is_graceful: bool) -> None: ...
    def on_server_error(self, was_connected: bool, description: str) -> None: ...
    def set_upload_paused(self, is_paused: bool) -> None: ...


class ServerConnection(asyncio.Protocol):
    """It accepts writes immediately, and buffers them until it is connected."""

    __slots__ = (
        "_backlog",
        "_connect_task",
        "_is_write_paused",
        "_transport",
        "config",
        "handler",
        "is_closed",
        "is_reused",
    )

    def __init__(self, config: UpstreamConfig, handler: UpstreamHandler) -> None:
        self.config = config
        self.handler: UpstreamHandler | None = handler
        self.is_closed = self.is_reused = self._is_write_paused = False
        self._transport: asyncio.Transport | None = None
        self._backlog: deque[memoryview] = deque()  # each loop iteration writes about _SLICE_BYTES of it
        # Not started eagerly, because the caller is not yet ready for a failure.
        self._connect_task = asyncio.Task(self._open_connection(config))

    @property
    def is_connecting(self) -> bool:
        return self._transport is None and not self.is_closed

    def write(self, data: bytes) -> None:
        if self._transport is None or self._backlog or len(data) > _SLICE_BYTES:
            if self._transport is not None and not self._backlog:
                asyncio.get_running_loop().call_soon(self._write_backlog)
            self._backlog += (memoryview(data)[i : i + _SLICE_BYTES] for i in range(0, len(data), _SLICE_BYTES))
            self._update_upload_paused()
        elif not self._transport.is_closing():
            self._transport.write(data)

    def write_eof(self) -> bool:
        """Return False if the connection cannot be half-closed, as with TLS."""
        if self._transport is None or self._transport.is_closing() or not self._transport.can_write_eof():
            return False
        while self._backlog:
            self._transport.write(self._backlog.popleft())
        self._transport.write_eof()
        return True

    def set_reading_paused(self, is_paused: bool) -> None:
        socket_options.set_reading_paused(self._transport, is_paused)

    def close(self) -> None:
        self.handler, self.is_closed = None, True
        if self._transport is None:
            self._connect_task.cancel()
        else:
            self._transport.abort()

    def _write_backlog(self) -> None:
        assert self._transport is not None
        written_bytes = 0
        while self._backlog and written_bytes < _SLICE_BYTES and not self._transport.is_closing():
            written_bytes += len(data := self._backlog.popleft())
            self._transport.write(data)
        if self._transport.is_closing():
            self._backlog.clear()
        elif self._backlog:
            asyncio.get_running_loop().call_soon(self._write_backlog)
        self._update_upload_paused()

    def _update_upload_paused(self) -> None:
        """One loop iteration can read more than a slice, so reading the client also waits for an empty backlog."""
        if self.handler is not None:
            self.handler.set_upload_paused(self._is_write_paused or bool(self._backlog))

    async def _open_connection(self, config: UpstreamConfig) -> None:
        try:
            await config.open_connection(self)
        except (OSError, ValueError) as error:
            self.is_closed = True
            if self.handler is not None:
                cause = add_certificate_hint(str(error) or type(error).__name__)
                self.handler.on_server_error(False, f"cannot be reached ({cause})")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        socket_options.enable_keepalive(transport)
        if self.handler is None:
            self.close()
            return
        self._write_backlog()
        self.handler.on_server_connected()

    def data_received(self, data: bytes) -> None:
        if self.handler is None:  # an unsolicited response, such as 408
            self.close()
        else:
            self.handler.on_server_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed = True
        if self.handler is not None:
            self.handler.on_server_closed(exc is None)

    def pause_writing(self) -> None:
        self._is_write_paused = True
        self._update_upload_paused()

    def resume_writing(self) -> None:
        self._is_write_paused = False
        self._update_upload_paused()
