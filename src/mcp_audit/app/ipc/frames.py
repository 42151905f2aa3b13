"""The frames on the pipes between the two processes. Each carries a batch of observations and RPC messages."""

import contextlib
import pickle
import struct
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from msgspec import msgpack, structs

from mcp_audit.observations.types import Observation, Request
from mcp_audit.util.descriptors import write_all

_HEADER = struct.Struct("=?QQI")
_BODY_HEADER = struct.Struct("=QQ")  # the index of the item, and the size of its body
_PIPE_BYTES = 1 << 20
_encode_msgpack = msgpack.Encoder().encode
_decode_msgpack = msgpack.Decoder(list[Observation]).decode


class Frame(NamedTuple):
    is_pickled: bool
    cost: int  # to the audit process: the queue capacity that it occupies. From it: the capacity that is free again
    payload: bytes
    detached_bodies: dict[int, bytes]  # of large requests, by index. Encoding one would hold the GIL while it is copied

    def decode_items(self) -> list[Any]:
        items: list[Any] = pickle.loads(self.payload) if self.is_pickled else _decode_msgpack(self.payload)
        for index, body in self.detached_bodies.items():
            items[index].body = body
        return items


def write_frame(descriptor: int, items: list[Any], cost: int = 0) -> None:
    bodies = _find_large_bodies(items) if cost > _PIPE_BYTES else {}
    if bodies:
        items = [structs.replace(item, body=b"") if index in bodies else item for index, item in enumerate(items)]
    try:
        is_pickled, payload = False, _encode_msgpack(items)
    except TypeError, ValueError, OverflowError:  # an RPC message, a lone surrogate, or an integer beyond 64 bits
        is_pickled, payload = True, pickle.dumps(items, pickle.HIGHEST_PROTOCOL)
    header = _HEADER.pack(is_pickled, cost, len(payload), len(bodies))
    for data in (header + payload,) if len(payload) <= _PIPE_BYTES else (header, payload):
        write_all(descriptor, data)
    for index, body in bodies.items():
        write_all(descriptor, _BODY_HEADER.pack(index, len(body)))
        write_all(descriptor, body)


def _find_large_bodies(items: list[Any]) -> dict[int, bytes]:
    return {
        index: item.body
        for index, item in enumerate(items)
        if type(item) is Request and item.body and len(item.body) > _PIPE_BYTES
    }


def read_frames(descriptor: int) -> Iterator[Frame]:
    """Yield frames until the other process closes the pipe or dies. `descriptor` stays open."""
    with open(descriptor, "rb", closefd=False) as pipe, contextlib.suppress(EOFError):
        while True:
            yield _read_frame(pipe)


def _read_frame(pipe: BinaryIO) -> Frame:
    is_pickled, cost, size, body_count = _HEADER.unpack(_read_exactly(pipe, _HEADER.size))
    frame = Frame(is_pickled, cost, _read_exactly(pipe, size), {})
    for _ in range(body_count):
        index, size = _BODY_HEADER.unpack(_read_exactly(pipe, _BODY_HEADER.size))
        frame.detached_bodies[index] = _read_exactly(pipe, size)
    return frame


def _read_exactly(pipe: BinaryIO, size: int) -> bytes:
    if len(data := pipe.read(size)) < size:
        raise EOFError
    return data


def enlarge_pipe(descriptor: int) -> None:
    """A larger buffer saves context switches. Only Linux offers one, and only within a quota."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
