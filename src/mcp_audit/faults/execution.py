"""The execution of one fault on one exchange: it detects the fault's point in the response, then calls its hooks."""

from collections.abc import Iterator
from typing import Protocol

from mcp_audit.faults.armed_fault import ArmedFault
from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.steps import Callback, EndStep, HeadStep, MessageChunk, RawChunk, Step
from mcp_audit.faults.target import FaultTarget
from mcp_audit.wire.headers import Headers
from mcp_audit.wire.jsonrpc import get_object_at


class FaultHost(Protocol):
    """The operations of an execution that affect more than its own exchange."""

    def on_fault_fired(self, armed_fault: ArmedFault, target: FaultTarget) -> None: ...
    def on_fault_error(self, error: Exception) -> None: ...
    def expire_session(self, session: str) -> None: ...
    def reject_token(self, armed_fault: ArmedFault, target: FaultTarget) -> None: ...
    def start_outage(self, armed_fault: ArmedFault, seconds: float, excluded_exchange_id: int) -> None: ...


class FaultExecution(FaultContext):
    def __init__(self, armed_fault: ArmedFault, target: FaultTarget, host: FaultHost, request_headers: Headers) -> None:
        super().__init__(target, armed_fault.fault.effective_point, request_headers)
        self.armed_fault = armed_fault
        self.fault = armed_fault.fault
        self.host = host
        self._has_started = False
        self._has_fired = False
        self._event_count = 0
        self._has_passed_response = False
        self._is_firing_queued = False
        self._is_stream_shared = False  # the stream also carries the responses of other calls

    @property
    def is_finished(self) -> bool:
        return self.is_done and not self._is_firing_queued

    def record_firing(self) -> Step:
        if self._has_fired:
            return RawChunk(b"")
        self._has_fired = self._is_firing_queued = True
        self.armed_fault.fired_count += 1
        self.armed_fault.queued_count += 1
        self.release_reservation()
        return Callback(self._report_firing)

    def deactivate(self) -> list[Step]:
        steps, self.buffered_steps, self.is_done = self.buffered_steps, [], True
        self.release_reservation()
        return steps

    def release_reservation(self) -> None:
        if self in self.armed_fault.pending_executions:
            self.armed_fault.pending_executions.remove(self)

    def expire_session(self) -> None:
        self.host.expire_session(self.target.session_label)

    def reject_token(self) -> None:
        self.host.reject_token(self.armed_fault, self.target)

    def start_outage(self, seconds: float) -> None:
        self.host.start_outage(self.armed_fault, seconds, self.target.exchange_id)

    def close(self) -> None:
        """Roll back a firing that is still queued, because no more steps will be written."""
        self.release_reservation()
        if self._is_firing_queued:
            self._is_firing_queued = False
            self.armed_fault.queued_count -= 1
            self.armed_fault.fired_count -= 1

    def join_stream(self, head: HeadStep) -> Iterator[Step]:
        """Attach to a stream whose `head` has already been delivered."""
        self.response_head, self.is_head_sent = head, True
        self._is_stream_shared = self.target.request_id is not None
        if self.point == "before-headers" or (self.point is None and self.fault.after == 0):
            yield from self.start_fault()

    def start_fault(self) -> Iterator[Step]:
        """Start the fault at its point, unless the response has already passed or no firing is available."""
        if self._has_started or self.is_done:
            return
        if self._has_passed_response or not self.armed_fault.may_fire(self):
            self.deactivate()
            return
        self._has_started = True
        yield from self.fault.start_injection(self)

    def process_step(self, step: Step) -> Iterator[Step]:
        """Yield the steps that replace `step`."""
        if self._has_started and not self._has_fired and not self.is_done and not self.armed_fault.may_fire(self):
            yield from self.deactivate()  # the fault was cleared, or exhausted by another exchange, before it fired
        if self.is_done:
            yield step
        elif isinstance(step, HeadStep):
            yield from self._process_head(step)
        elif isinstance(step, MessageChunk) and self._is_stream_shared and step.is_response:
            if get_object_at(step.message).get("id", self.target.request_id) == self.target.request_id:
                yield from self._process_message(step)
                yield from self.deactivate()
            else:
                yield step
        elif isinstance(step, MessageChunk):
            yield from self._process_message(step)
        elif isinstance(step, RawChunk) and step.raw and self._has_started:
            if self.buffered_steps:
                yield from self.deactivate()
            if not self.fault.should_drop_raw_chunks:
                yield step
        elif isinstance(step, EndStep) and self._has_started:
            yield from self.fault.transform_end(self, step)
        else:
            yield step

    def _report_firing(self) -> None:
        self._is_firing_queued = False
        self.armed_fault.queued_count -= 1
        self.host.on_fault_fired(self.armed_fault, self.target)

    def _process_head(self, head: HeadStep) -> Iterator[Step]:
        self.response_head = head
        if head.status >= 300 and not self._has_started:  # faults do not act on a request that the server rejected
            self.deactivate()
        elif self.point == "before-headers":
            yield from self.start_fault()
        yield from self.fault.transform_head(self, head) if self._has_started and not self.is_done else (head,)
        self.is_head_sent = True
        if self.fault.after == 0 and self.point is None:
            yield from self.start_fault()

    def _process_message(self, chunk: MessageChunk) -> Iterator[Step]:
        if not self._has_started and self._is_at_point(chunk):
            yield from self.start_fault()
        if self._has_started and not self.is_done:
            yield from self.fault.transform_message(self, chunk)
            return
        yield chunk
        self._event_count += chunk.is_event
        self.has_event_id = self.has_event_id or bool(chunk.frame and chunk.frame.id)
        if self.point == "after-response" and chunk.is_response:
            yield from self.start_fault()
        self._has_passed_response = self._has_passed_response or (self.target.role != "listen" and chunk.is_response)
        if self.point is None and type(self.fault.after) is int and self._event_count >= self.fault.after:
            yield from self.start_fault()

    def _is_at_point(self, chunk: MessageChunk) -> bool:
        if self.point == "before-response":
            return chunk.is_response or self.target.endpoint is not None
        if self.point == "mid-event" and self.fault.after is not None:
            return chunk.is_event and self._event_count >= self.fault.after
        return self.point in ("first-message", "mid-event") and chunk.message is not None
