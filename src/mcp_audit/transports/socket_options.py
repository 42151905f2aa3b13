"""Socket-level operations on asyncio transports."""

import asyncio
import socket
import struct
import sys
from contextlib import suppress

# A TCP reset discards unsent bytes, so a fault polls until they have left.
FLUSH_POLL_SECONDS = 0.005
MAX_FLUSH_POLLS = 1000


def set_reading_paused(transport: asyncio.Transport | None, is_paused: bool) -> None:
    if transport is not None and not transport.is_closing():
        transport.pause_reading() if is_paused else transport.resume_reading()


def count_unsent_bytes(transport: asyncio.Transport | None) -> int:
    """Return the size of the transport's write buffer plus, on Linux, that of the kernel's send queue."""
    if transport is None or transport.is_closing():
        return 0
    size_bytes = transport.get_write_buffer_size()
    if sys.platform == "linux":
        import fcntl
        import termios

        with suppress(OSError, AttributeError):
            descriptor = transport.get_extra_info("socket").fileno()
            size_bytes += struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0]
    return size_bytes


def is_reset(transport: asyncio.Transport | None) -> bool:
    """Return whether the connection has failed. After EOF, the event loop no longer reads it and would not notice."""
    if transport is None or transport.is_closing():
        return True
    sock = transport.get_extra_info("socket")
    return sock is not None and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0


def enable_reset_on_close(transport: asyncio.Transport | None) -> None:
    """Make `close` send a TCP reset, unless that would discard bytes that the audit counts as delivered."""
    if not count_unsent_bytes(transport):
        _set_option(transport, socket.SO_LINGER, struct.pack("ii", 1, 0))


def enable_keepalive(transport: asyncio.BaseTransport | None) -> None:
    """Idle streams have no timeout, so only TCP keep-alive detects a peer that has vanished."""
    _set_option(transport, socket.SO_KEEPALIVE, 1)


def _set_option(transport: asyncio.BaseTransport | None, option: int, value: int | bytes) -> None:
    if transport is not None and (sock := transport.get_extra_info("socket")) is not None:
        with suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, option, value)
