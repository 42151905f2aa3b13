"""A stdio call that a fault selected. The lines that the server writes about it pass through its own pipeline."""

import signal
from collections.abc import Iterable
from typing import Protocol

from mcp_audit.faults.execution import FaultExecution
from mcp_audit.faults.pipeline import FaultPipeline
from mcp_audit.faults.steps import CutStep, EndStep, HeadStep, MessageChunk, RawChunk
from mcp_audit.protocol.revisions import META_PREFIX
from mcp_audit.wire.jsonrpc import NOTIFICATION, RESPONSE_KINDS, Envelope, make_id_key


class CallOutput(Protocol):
    """Implemented by StdoutInterceptor."""

    line_owner: object  # the writer whose line is incomplete

    def write(self, writer: object, data: bytes) -> None: ...
    def finish_call(self, call: FaultedCall) -> None: ...
    def crash_server(self, status: int) -> None: ...


class FaultedCall:
    """Implements StepWriter. `requests` are those of one line, so there are several only in a batch."""

    def __init__(self, output: CallOutput, requests: list[Envelope], executions: list[FaultExecution]) -> None:
        self.pipeline = FaultPipeline(executions, self)
        self._output = output
        self._unanswered_ids = {make_id_key(request.id) for request in requests}
        self._uncancelled_ids = set(self._unanswered_ids)
        self._progress_tokens = {make_id_key(r.meta["progressToken"]) for r in requests if "progressToken" in r.meta}
        self._is_subscription = any(request.method == "subscriptions/listen" for request in requests)
        self._has_started = False

    @property
    def is_abandoned(self) -> bool:
        """The client has cancelled the call, and is not waiting for the rest of one of its lines."""
        return self._output.line_owner is not self and not self._uncancelled_ids

    def mark_cancelled(self, request_id: object) -> None:
        self._uncancelled_ids.discard(make_id_key(request_id))

    def is_related(self, message: Envelope) -> bool:
        """Return whether a message from the server is a response, progress or a notification of this call."""
        if message.kind in RESPONSE_KINDS:
            return make_id_key(message.id) in self._unanswered_ids
        if message.kind != NOTIFICATION or not self._unanswered_ids:
            return False
        if message.method == "notifications/progress":
            return make_id_key(message.params.get("progressToken")) in self._progress_tokens
        is_cancellation = message.method == "notifications/cancelled"
        id = message.params.get("requestId") if is_cancellation else message.meta.get(META_PREFIX + "subscriptionId")
        return self._is_subscription and make_id_key(id) in self._unanswered_ids

    def push_line(self, line: bytes, messages: Iterable[Envelope]) -> None:
        if not self._has_started:
            self._has_started = True
            self.pipeline.push_step(HeadStep(200, {}))
        self._unanswered_ids -= {make_id_key(message.id) for message in messages if message.kind in RESPONSE_KINDS}
        self.pipeline.push_step(MessageChunk(line))
        if not self._unanswered_ids:
            self.pipeline.push_step(EndStep(True))

    def write_step(self, step: HeadStep | MessageChunk | RawChunk | EndStep | CutStep) -> None:
        if isinstance(step, MessageChunk | RawChunk):
            self._output.write(self, step.raw)
        elif isinstance(step, CutStep) and not self.is_abandoned:  # on HTTP, the client would have disconnected
            self._output.crash_server(0 if step.mode == "end" else -signal.SIGKILL)
        elif not isinstance(step, HeadStep):
            self._output.finish_call(self)
