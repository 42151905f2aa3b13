"""The record of a finished call. The tracker emits exactly one for each call: see `hooks.call_finished`."""

from typing import Literal

from msgspec import Struct

from mcp_audit.protocol.model import Call, Message
from mcp_audit.wire.jsonrpc import RESULT

type ResponseStatus = Literal["result", "tool-error", "error"]
type RecordStatus = ResponseStatus | Literal["http-error", "cancelled", "unanswered"]


class CallRecord(Struct, eq=False):
    """The outcome of `call` for its sender. A response that is delivered after `ended_at` does not change it.

    "unanswered" means that no response was observed before the call was abandoned or evicted, its session ended, or
    the audit stopped. Text from traffic is not masked.
    """

    call: Call
    status: RecordStatus
    ended_at: float
    response: Message | None = None  # as delivered, so a fault may have changed it
    http_status: int | None = None  # set if `status` is "http-error"
    is_stream_broken: bool = False  # `status` is "unanswered", and the call's stream had no connection

    @property
    def started_at(self) -> float:
        return self.call.request.t

    @property
    def duration_seconds(self) -> float:
        return self.ended_at - self.started_at

    @property
    def method(self) -> str:
        return self.call.method

    @property
    def tool(self) -> str | None:
        name = self.call.request.params.get("name")
        return name if self.method == "tools/call" and type(name) is str else None

    @property
    def request_bytes(self) -> int:
        """The size of the payload that carried the request. In a batch, this is the size of the batch."""
        return len(self.call.request.raw)

    @property
    def response_bytes(self) -> int:
        """The size of the payload that carried `response`, or 0 if there is none."""
        return len(self.response.raw) if self.response else 0

    @property
    def response_status(self) -> ResponseStatus | None:
        """The status of `response` alone. It differs from `status` if `response` was the body of an HTTP error."""
        return classify_response(self.response) if self.response else None


def classify_response(response: Message) -> ResponseStatus:
    if response.kind != RESULT:
        return "error"
    return "tool-error" if response.result.get("isError") is True else "result"
