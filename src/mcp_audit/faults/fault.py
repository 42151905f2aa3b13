"""The base class of fault kinds, with the common keys: which exchanges to select, how often, and at which point."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema, model_validator

from mcp_audit.faults.context import FaultContext, Point
from mcp_audit.faults.steps import EndStep, HeadStep, MessageChunk, Step
from mcp_audit.faults.target import FaultEndpoint
from mcp_audit.observations.types import Effect

MAX_WAIT_SECONDS = 3600.0
_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|s|m)")
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60}


def _parse_duration(value: Any) -> float:
    match = _DURATION.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None:
        raise ValueError("expected a time with its unit, such as 800ms, 1.5s or 2m")
    if (seconds := float(match[1]) * _SECONDS_PER_UNIT[match[2]]) > MAX_WAIT_SECONDS:
        raise ValueError("the maximum duration is 60m")
    return seconds


def _parse_count_or_duration(value: Any) -> int | float:
    if type(value) in (int, str) and str(value).isdecimal():
        return int(value)
    if isinstance(value, str) and _DURATION.fullmatch(value.strip().lower()):
        return _parse_duration(value)
    raise ValueError("expected a number of events, such as 2, or a time with its unit, such as 1.5s")


_STRING_SCHEMA = WithJsonSchema({"type": "string"})
_DURATION_SERIALIZER = PlainSerializer(lambda value: value if isinstance(value, int) else f"{value:g}s")
type Seconds = Annotated[float, BeforeValidator(_parse_duration), _DURATION_SERIALIZER, _STRING_SCHEMA]
# An int is an event count, and a float is a duration in seconds.
type After = Annotated[int | float, BeforeValidator(_parse_count_or_duration), _DURATION_SERIALIZER, _STRING_SCHEMA]


class Fault(BaseModel):
    """A fault kind overrides any of the hooks `start_injection` and `transform_head`, `_message` and `_end`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: ClassVar[str]
    point: ClassVar[Point]  # the default, if neither `after` nor `at` is given
    supports_stdio: ClassVar[bool] = True
    supports_endpoint: ClassVar[bool] = True  # it can act on an OAuth endpoint
    selects_session_delete: ClassVar[bool] = False  # `session=` alone also selects that session's DELETE
    should_drop_raw_chunks: ClassVar[bool] = False  # after the point, RawChunks are not delivered either

    method: str | None = Field(None, description="Select calls of this method, or notifications.")
    tool: str | None = Field(None, description="Select calls of this tool.")
    stream: Literal["post", "get", "resume"] | None = Field(
        None, description="Select POSTs with a call, standalone GETs, or GETs that resume a stream."
    )
    session: str | None = Field(None, description="Select one session, by the label that reports show.")
    server: str | None = Field(None, description="Select one server, by the name or the URL that reports show.")
    endpoint: FaultEndpoint | None = Field(
        None, description="Select requests to this OAuth endpoint, not MCP requests."
    )
    after_rejection: bool = Field(
        False, alias="after-rejection", description="Select nothing until expire-token or require-scope has fired."
    )
    nth: int = Field(1, ge=1, description="Start at the Nth selected exchange.")
    times: Annotated[int, Field(ge=1)] | Literal["all"] = Field(1, description="Fire this many times.")
    rate: float = Field(1, gt=0, le=1, description="The probability of firing on a selected exchange.")
    after: After | None = Field(None, description="Act after this many events, or this long after the request.")
    at: Point | None = Field(None, description="Act at this point of the exchange.")

    @model_validator(mode="after")
    def _validate_point(self) -> Self:
        if self.after is not None and self.at is not None and (self.at != "mid-event" or type(self.after) is not int):
            raise ValueError("give either after= or at=; only at=mid-event can be combined with an event count")
        if self.at == "after-response" and self.kind != "cut":
            raise ValueError("at=after-response applies only to cut")
        return self

    @model_validator(mode="after")
    def _validate_endpoint(self) -> Self:
        if self.endpoint is not None and not self.supports_endpoint:
            raise ValueError(f"{self.kind} acts only on MCP requests, so endpoint= does not apply")
        if self.endpoint is not None and (self.method or self.tool or self.stream or self.session):
            raise ValueError("endpoint= cannot be combined with method=, tool=, stream= or session=")
        return self

    @property
    def effective_point(self) -> Point | None:
        """The point at which the fault starts, or None if `after` alone determines the time."""
        return self.at or (self.point if self.after is None else None)

    def get_effect(self) -> Effect:
        return "breaks"

    def applies_to(self, context: FaultContext) -> bool:
        """Return whether the fault can act on the selected exchange."""
        return True

    def start_injection(self, context: FaultContext) -> Iterable[Step]:
        """Return the steps to insert at the point. Every hook yields `context.record_firing()` before it first acts."""
        return ()

    def transform_head(self, context: FaultContext, head: HeadStep) -> Iterable[Step]:
        """Return the steps that replace `head`. Called only if the point precedes the head."""
        return (head,)

    def transform_message(self, context: FaultContext, chunk: MessageChunk) -> Iterable[Step]:
        """Return the steps that replace `chunk`. Called for each chunk after the point, until `context.is_done`."""
        return (chunk,)

    def transform_end(self, context: FaultContext, end: EndStep) -> Iterable[Step]:
        """Return the steps that replace `end`. Called only if the fault has started and is not done."""
        return (*context.buffered_steps, end)
