"""A buffer for a large message, whose content can be taken without a copy that would stall the event loop."""

from io import BytesIO
from typing import Self


class ByteBuffer:
    """It has the operations of a bytearray that mitmproxy uses. BytesIO shares its storage with `getvalue`."""

    __slots__ = ("_stream",)

    def __init__(self) -> None:
        self._stream = BytesIO()

    def __iadd__(self, data: bytes) -> Self:
        self._stream.write(data)
        return self

    def __len__(self) -> int:
        return self._stream.tell()

    def __bytes__(self) -> bytes:
        return self._stream.getvalue()

    def clear(self) -> None:
        self._stream = BytesIO()
