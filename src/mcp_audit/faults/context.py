"""The state and operations that the hooks of a fault can use on one exchange."""

from abc import ABC, abstractmethod
from typing import Literal

from mcp_audit.faults.steps import HeadStep, Step
from mcp_audit.faults.target import FaultTarget
from mcp_audit.wire.headers import SSE, Headers, parse_media_type

type Point = Literal["request", "before-headers", "first-message", "before-response", "mid-event", "after-response"]


class FaultContext(ABC):
    def __init__(self, target: FaultTarget, point: Point | None, request_headers: Headers) -> None:
        self.target = target
        self.point = point
        self.request_headers = request_headers  # a fault at the point "request" may modify them
        self.response_head: HeadStep | None = None  # the server's, once it has arrived
        self.is_head_sent = False
        self.has_event_id = target.role == "resume"  # the client could resume the stream
        self.is_done = False
        self.buffered_steps: list[Step] = []  # steps that the fault emits later
        self.counter = 0  # each fault kind defines its meaning

    @property
    def is_event_stream(self) -> bool:
        head = self.response_head
        return head is not None and parse_media_type(head.headers.get("content-type", "")) == SSE

    @abstractmethod
    def record_firing(self) -> Step:
        """Return the step that reports the firing. Only the first call counts."""

    @abstractmethod
    def deactivate(self) -> list[Step]:
        """Stop acting on the exchange, and return the buffered steps."""

    @abstractmethod
    def release_reservation(self) -> None:
        """Give up the firing that is reserved for this exchange, so that a later exchange can use it."""

    @abstractmethod
    def expire_session(self) -> None:
        """Reject all later requests of the target's session."""

    @abstractmethod
    def reject_token(self) -> None:
        """Let the fault reject later requests with the target's token."""

    @abstractmethod
    def start_outage(self, seconds: float) -> None:
        """Cut all other exchanges, and reject new ones for `seconds`."""
