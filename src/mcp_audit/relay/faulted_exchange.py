"""An HTTP exchange whose response passes through a fault pipeline, so that each party has its own view of it."""

import asyncio
from collections.abc import Callable

from mcp_audit.faults.body_splitter import BodySplitter
from mcp_audit.faults.execution import FaultExecution
from mcp_audit.faults.pipeline import FaultPipeline
from mcp_audit.faults.response_writer import ResponseWriter
from mcp_audit.faults.steps import CutStep, EndStep, HeadStep, MessageChunk, RawChunk, Step
from mcp_audit.observations.types import BOTH, DELIVERED, SENT, EndedBy, Request, ResponseChunk, ResponseHead, View
from mcp_audit.relay.context import RelayContext
from mcp_audit.relay.exchange import Relay
from mcp_audit.util.clock import get_time
from mcp_audit.util.memory_budget import UNTRACKED_MAX_BYTES
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.headers import SSE, Headers, parse_media_type
from mcp_audit.wire.unaudited import UnauditedReason

_HALF_OPEN_TIMEOUT_SECONDS = 120.0  # how long the server is read after the client was cut


class FaultedRelay(Relay):
    __slots__ = ("__dict__",)

    def __init__(
        self, context: RelayContext, request: Request, writer: ResponseWriter, executions: list[FaultExecution]
    ) -> None:
        super().__init__(context, request, writer, True)
        self.is_passthrough, self._view = False, SENT
        # Set for a GET that only its first event can identify as MCP. It returns the executions for that stream.
        self.select_late_executions: Callable[[], list[FaultExecution]] | None = None
        self._pipeline = FaultPipeline(executions, self, self._reserve_queued_bytes)
        self._splitter: BodySplitter | None = None
        self._has_written_head = False
        self._half_open_timer: asyncio.TimerHandle | None = None

    def run_request_phase(self, synthetic_response: tuple[Step, ...]) -> None:
        """Run the request-phase faults. If `synthetic_response` is not empty, send it and do not forward."""
        for step in synthetic_response:
            self._pipeline.push_step(step)
        self.forwards_request = not synthetic_response and self._pipeline.run_request_phase()
        if not self.forwards_request and not self.is_client_open:
            self._close_upstream()

    def add_executions(self, executions: list[FaultExecution]) -> None:
        """Apply more faults to a response that has started."""
        assert self._splitter is not None
        self._pipeline.add_executions(executions, self._splitter.head)

    def on_response_head(self, t: float, status: int, headers: Headers) -> None:
        if not self.is_server_open or not self.forwards_request:
            return
        if self.select_late_executions and (status, parse_media_type(headers.get("content-type", ""))) != (200, SSE):
            self.is_passthrough, self.may_be_mcp, self._view = True, False, BOTH
        super().on_response_head(t, status, headers)
        if not self.is_passthrough:
            self._splitter = BodySplitter(status, headers, self._context.limits.message_bytes)
            self._pipeline.push_step(self._splitter.head)

    def on_response_data(self, t: float, data: bytes) -> None:
        if not self.is_server_open or not self.forwards_request:
            return
        super().on_response_data(t, data)
        if self._splitter is None or not self.is_client_open:
            return
        try:
            for chunk in self._splitter.feed(data):
                if self.select_late_executions and isinstance(chunk, MessageChunk) and chunk.data:
                    select_executions, self.select_late_executions = self.select_late_executions, None
                    if (chunk.frame and chunk.frame.type == "endpoint") or b'"jsonrpc"' in chunk.data:
                        self.add_executions(select_executions())
                self._pipeline.push_step(chunk)
        except UndecodableError:
            self._pipeline.push_step(CutStep("abort"))

    def on_response_end(self, t: float, is_clean: bool) -> None:
        if self.is_passthrough:
            super().on_response_end(t, is_clean)
        elif self.is_server_open and self.forwards_request:
            self._record_end(t, "server", is_clean, SENT)
            for step in (*(self._splitter.close(is_clean) if self._splitter else ()), EndStep(is_clean)):
                self._pipeline.push_step(step)

    def on_upstream_error(self, t: float, was_connected: bool, reason: str) -> None:
        self._record_upstream_error(t, was_connected, reason)
        for step in (HeadStep(502, {}), EndStep(True)):
            self._pipeline.push_step(step)

    def write_step(self, step: HeadStep | MessageChunk | RawChunk | EndStep | CutStep) -> None:
        """Deliver one step of the pipeline's output to the client."""
        t, sink = get_time(), self._context.sink
        if isinstance(step, HeadStep):
            self._has_written_head = True
            sink.emit(ResponseHead(t, self.exchange_id, step.status, step.headers, DELIVERED))
            self.writer.write_head(step.status, step.headers)
        elif isinstance(step, MessageChunk | RawChunk):
            if self._is_observed:
                sink.emit(ResponseChunk(t, self.exchange_id, step.raw, DELIVERED), len(step.raw))
            self.writer.write(step.raw)
        elif isinstance(step, CutStep):
            self._end_response(t, step, "proxy")
        else:
            ended_by: EndedBy = "proxy" if self.is_server_open else "server"
            self._end_response(t, CutStep("end" if step.is_clean else "abort"), ended_by)

    def _end_response(self, t: float, cut: CutStep, ended_by: EndedBy) -> None:
        is_clean = cut.mode == "end" and self._has_written_head
        self._record_end(t, ended_by, is_clean, DELIVERED)
        if self.is_server_open and cut.keeps_upstream:
            loop = asyncio.get_running_loop()
            self._half_open_timer = loop.call_later(_HALF_OPEN_TIMEOUT_SECONDS, self._close_upstream)
        else:
            self._close_upstream()
        self.writer.end() if is_clean else self.writer.abort("reset" if cut.mode == "reset" else "abort")

    def _close_upstream(self) -> None:
        if self.is_server_open:
            self._record_end(get_time(), "proxy", False, SENT)
            self.writer.close_upstream()

    def _reserve_queued_bytes(self, size_bytes: int) -> bool:
        if size_bytes > UNTRACKED_MAX_BYTES:
            return self._context.budget.reserve(self._pipeline, size_bytes)
        self._context.budget.release(self._pipeline)
        return True

    def _stop_observing(self, t: float, reason: UnauditedReason) -> None:
        super()._stop_observing(t, reason)
        if self._splitter is not None and self.is_client_open:
            self._pipeline.push_step(self._splitter.switch_to_passthrough())

    def _record_end(self, t: float, ended_by: EndedBy, is_clean: bool, view: View) -> None:
        super()._record_end(t, ended_by, is_clean, view)
        if not self.is_client_open:
            self._pipeline.close()
        if not self.is_server_open and self._half_open_timer is not None:
            self._half_open_timer.cancel()
