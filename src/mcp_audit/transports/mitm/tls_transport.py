"""Continues a TLS connection whose handshake mitmproxy has completed."""

import asyncio
from typing import Any

from OpenSSL import SSL

_READ_BYTES = 1 << 16


class TlsTransport(asyncio.Transport, asyncio.Protocol):
    """The protocol of the socket's transport, and the transport of the plaintext protocol.

    Like mitmproxy, it closes without a close_notify alert, so a cut response never appears complete.
    """

    _protocol: asyncio.Protocol

    def __init__(self, transport: asyncio.Transport, tls: SSL.Connection) -> None:
        super().__init__()
        self._transport, self._tls = transport, tls
        self._has_eof = False
        transport.set_protocol(self)

    # Protocol.

    def data_received(self, data: bytes) -> None:
        """With empty `data`, deliver only what OpenSSL has buffered."""
        tls, records, has_close_notify = self._tls, [], False
        try:
            if data:
                tls.bio_write(data)
            while True:
                records.append(tls.recv(_READ_BYTES))
        except SSL.WantReadError:
            pass
        except SSL.ZeroReturnError:
            has_close_notify = True
        except SSL.Error:
            self._transport.abort()
            return
        if records:
            self._protocol.data_received(b"".join(records))
        else:
            self._flush_ciphertext()  # the reply to a handshake message, such as a key update
        if has_close_notify:
            self.eof_received()

    def eof_received(self) -> bool:
        if not self._has_eof:
            self._has_eof = True
            self._protocol.eof_received()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    # Transport.

    def set_protocol(self, protocol: Any) -> None:
        self._protocol = protocol

    def write(self, data: Any) -> None:
        try:
            self._tls.sendall(data)
        except SSL.Error:
            self._transport.abort()
        else:
            self._flush_ciphertext()

    def write_eof(self) -> None:
        self._transport.write_eof()

    def close(self) -> None:
        self._transport.close()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._transport.resume_reading()

    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)

    def _flush_ciphertext(self) -> None:
        try:
            while not self._transport.is_closing():
                self._transport.write(ciphertext := self._tls.bio_read(_READ_BYTES))
                if len(ciphertext) < _READ_BYTES:
                    return
        except SSL.WantReadError:
            pass
