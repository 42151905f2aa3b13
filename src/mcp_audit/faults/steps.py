"""The steps of a fault pipeline: the parts of a response, and the waits, cuts and callbacks between them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from mcp_audit.faults import sse_text
from mcp_audit.wire import jsonrpc, sse
from mcp_audit.wire.headers import Headers
from mcp_audit.wire.sse import Frame


@dataclass(frozen=True)
class HeadStep:
    status: int
    headers: Headers


@dataclass(frozen=True)
class MessageChunk:
    """One SSE block, a complete JSON body, or one stdio line.

    Later executions need the complete chunk, so `split_for_delivery` is applied only when the chunk is written.
    """

    raw: bytes
    frame: Frame | None = None
    split_for_delivery: Callable[[bytes], Iterable[RawChunk | WaitStep]] | None = None

    @property
    def data(self) -> bytes:
        return (self.frame.data or b"") if self.frame else self.raw

    @property
    def is_event(self) -> bool:
        """Comments and a lone `retry` are not counted as events. A priming event is."""
        return self.frame is None or self.frame.data is not None or bool(self.frame.id)

    @cached_property
    def message(self) -> Any:
        """The JSON value of `data`, or None if `data` is empty or invalid."""
        try:
            return jsonrpc.parse_with_depth_limit(self.data) if self.data else None
        except ValueError:
            return None

    @property
    def is_response(self) -> bool:
        return self._has_message_kind(*jsonrpc.RESPONSE_KINDS)

    @property
    def may_be_last(self) -> bool:
        """True for a response, and for a request, after which the server may wait for the client's response."""
        return self._has_message_kind(*jsonrpc.RESPONSE_KINDS, jsonrpc.REQUEST)

    def _has_message_kind(self, *kinds: str) -> bool:
        messages = self.message if isinstance(self.message, list) else [self.message]
        return any(jsonrpc.Envelope(message).kind in kinds for message in messages)

    def replace_data(self, data: bytes) -> MessageChunk:
        if self.frame is None:
            return replace(self, raw=data.rstrip(b"\r\n") + self.raw[len(self.raw.rstrip(b"\r\n")) :])
        raw = sse_text.replace_field(self.raw, b"data", data.split(b"\n"))
        return replace(self, raw=raw, frame=replace(self.frame, data=data))

    @staticmethod
    def from_frame(frame: Frame) -> MessageChunk:
        return MessageChunk(sse.render_frame(frame), frame)


@dataclass(frozen=True)
class RawChunk:
    """Bytes that are not a complete message: a fragment, or data beyond the size limit."""

    raw: bytes


@dataclass(frozen=True)
class EndStep:
    """The server's end of the response."""

    is_clean: bool


@dataclass(frozen=True)
class WaitStep:
    seconds: float


@dataclass(frozen=True)
class CutStep:
    mode: Literal["abort", "reset", "end"]
    keeps_upstream: bool = False


@dataclass(frozen=True)
class Callback:
    """`function` is called once all preceding steps have been written to the client."""

    function: Callable[[], None]


type Step = HeadStep | MessageChunk | RawChunk | EndStep | WaitStep | CutStep | Callback
