"""The HAR 1.2 fields that are read, and mcp-audit's extensions. Other tools omit unknown values or write null."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from mcp_audit.capture.stored_exchange import MAX_STATUS_EXCLUSIVE
from mcp_audit.observations.codec import MAX_TIMESTAMP
from mcp_audit.observations.types import Effect

type Milliseconds = Annotated[float, Field(allow_inf_nan=False, gt=-1e12, lt=1e12)]


class _HarObject(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, value: Any) -> Any:
        return {name: item for name, item in value.items() if item is not None} if type(value) is dict else value


class Header(_HarObject):
    name: str
    value: str = ""


class Body(_HarObject):
    params: Any = None  # the fields of a form, which HAR 1.2 allows instead of `text`
    text: Any = None  # a string; pydantic would reject a `str` field that holds a lone surrogate
    encoding: str = ""
    size: int = -1


class Request(_HarObject):
    method: str
    url: str
    headers: list[Header]
    post_data: Body = Body()
    body_size: int = -1


class Response(_HarObject):
    status: Annotated[int, Field(lt=MAX_STATUS_EXCLUSIVE)] = 0
    headers: list[Header] = []
    content: Body = Body()
    error: str = Field(default="", alias="_error")  # Chrome's and mitmproxy's
    failure: str = Field(default="", alias="_failureText")  # Playwright's


class AuditExtension(_HarObject):
    """The `_mcpAudit` object, which makes an export give the same results as its source recording."""

    address: str = ""
    intent: str | None = None
    session_id_flags: tuple[str, ...] | None = Field(default=None, alias="facts")
    faults: list[tuple[Milliseconds, str, Effect]] = []
    is_synthetic: bool = Field(default=False, alias="handed")  # a fault produced or altered the response
    gap_reason: str | None = Field(default=None, alias="gap")
    is_timed: bool = Field(default=True, alias="timed")
    is_open: bool = Field(default=False, alias="open")
    is_clean: bool = Field(default=True, alias="clean")


class EventSourceMessage(_HarObject):
    """An event as Chrome dispatched it. A sanitized export has no `data`."""

    # Seconds since the epoch.
    time: Annotated[float, Field(allow_inf_nan=False, gt=-MAX_TIMESTAMP, lt=MAX_TIMESTAMP)] = 0
    event_name: str = ""
    event_id: str = ""
    data: Any = None  # a string, like Body.text


class Entry(_HarObject):
    # Safari writes an empty string for a request whose start time it does not know.
    started_date_time: Annotated[datetime | None, BeforeValidator(lambda value: value or None)] = None
    time: Milliseconds = 0
    request: Request
    response: Response = Response()
    timings: dict[str, Any] = {}
    connection: str = ""
    chunks: list[tuple[Milliseconds, Annotated[int, Field(ge=0)]]] | None = Field(None, alias="_chunks")
    end: Literal["complete", "client-closed", "server-aborted"] | None = Field(None, alias="_end")
    fault: str | None = Field(None, alias="_fault")
    events: list[EventSourceMessage] = Field([], alias="_eventSourceMessages")
    extension: AuditExtension | None = Field(None, alias="_mcpAudit")
