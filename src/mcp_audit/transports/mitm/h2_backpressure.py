"""Back-pressure for HTTP/2 clients. mitmproxy waits for a slow HTTP/1 client, but buffers without limit for these."""

import asyncio
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from mitmproxy import connection

from mcp_audit.transports.mitm import compat

_MAX_BUFFERED_BYTES = 16 << 20
_CHECK_INTERVAL_BYTES = 1 << 18
_POLL_SECONDS = 0.05

_buffers_by_client: WeakKeyDictionary[connection.Client, dict[int, Any]] = WeakKeyDictionary()


class Http2Backpressure:
    """Pauses the upstream connection of one stream while too much of its response waits for the client."""

    def __init__(
        self, client: connection.Client, buffers: dict[int, Any], stream_id: int, on_change: Callable[[], None]
    ) -> None:
        self.is_paused = False
        self._buffers = buffers
        self._client, self._stream_id, self._on_change = client, stream_id, on_change
        self._unchecked_bytes = 0
        _buffers_by_client[client] = buffers

    def count_bytes(self, size_bytes: int) -> None:
        self._unchecked_bytes += size_bytes
        if self.is_paused:
            self._on_change()  # mitmproxy's reader resumes by itself as its buffer empties
        elif self._unchecked_bytes >= _CHECK_INTERVAL_BYTES:
            self._unchecked_bytes = 0
            self._check_buffer()

    def _check_buffer(self) -> None:
        buffered_bytes = sum(len(chunk.data) for chunk in self._buffers.get(self._stream_id, ()))
        should_pause = buffered_bytes > _MAX_BUFFERED_BYTES and self._client.connected
        if should_pause != self.is_paused:
            self.is_paused = should_pause
            self._on_change()
        if should_pause:
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._check_buffer)


def has_unsent_bytes() -> bool:
    """Return whether this process still buffers bytes for any client."""
    transports = (handler.get_transport() for handler in compat.list_client_handlers())
    return any(any(buffers.values()) for buffers in _buffers_by_client.values()) or any(
        transport and transport.get_write_buffer_size() for transport in transports
    )
