import json
import math
from collections.abc import Iterator
from typing import Self

from pydantic import Field, model_validator

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault, Seconds
from mcp_audit.faults.steps import EndStep, HeadStep, RawChunk, Step
from mcp_audit.wire.headers import Headers


def build_synthetic_response(code: int, text: str, headers: Headers | None = None) -> tuple[Step, ...]:
    """Return the steps of a synthetic response, with a body like those of the official SDKs."""
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": f"{text} (injected by mcp-audit)"}}
    if code in (202, 204, 304):
        return HeadStep(code, headers or {}), EndStep(True)
    head = HeadStep(code, {"content-type": "application/json"} | (headers or {}))
    return head, RawChunk(json.dumps(error).encode()), EndStep(True)


class Status(Fault):
    """Respond with an HTTP status instead of the server. With at=before-headers the server runs the call first."""

    kind = "status"
    point = "request"
    supports_stdio = False

    code: int = Field(503, ge=200, le=599, description="The HTTP status code.")
    retry_after: Seconds | None = Field(None, alias="retry-after", description="Send Retry-After, in whole seconds.")

    @model_validator(mode="after")
    def _validate_point_precedes_head(self) -> Self:
        if self.after is not None or self.at not in (None, "request", "before-headers"):
            raise ValueError("a status can only be sent at=request or at=before-headers")
        return self

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        headers = {} if self.retry_after is None else {"retry-after": str(math.ceil(self.retry_after))}
        yield context.record_firing()
        yield from build_synthetic_response(self.code, f"HTTP {self.code}", headers)
