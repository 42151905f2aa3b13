"""Passing a response through the fault executions of its exchange, and writing the resulting steps to the client."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from mcp_audit.faults.execution import FaultExecution
from mcp_audit.faults.steps import Callback, CutStep, EndStep, HeadStep, MessageChunk, RawChunk, Step, WaitStep

# Waits are skipped while more than this is queued, so that a fault neither loses data nor exhausts memory.
MAX_QUEUED_BYTES = 64 << 20
# A client that receives its last bytes together with the cut may discard them, so that their delivery is unknown.
_PAUSE_BEFORE_CUT_SECONDS = 0.1
_MAX_EXECUTION_COUNT = 100  # on a stream that many calls share


class StepWriter(Protocol):
    def write_step(self, step: HeadStep | MessageChunk | RawChunk | EndStep | CutStep) -> None: ...


class FaultPipeline:
    """`reserve_bytes` receives the queued size in bytes, and returns whether that much may stay queued."""

    def __init__(
        self,
        executions: list[FaultExecution],
        writer: StepWriter,
        reserve_bytes: Callable[[int], bool] = lambda size: True,
    ) -> None:
        self._reserve_bytes = reserve_bytes
        self._executions = executions
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Step] = deque()
        self._queued_bytes = 0
        self._wait_timer: asyncio.TimerHandle | None = None
        self._start_timers: dict[FaultExecution, asyncio.TimerHandle] = {}
        self._last_write_at = float("-inf")
        self._is_ending = False  # a CutStep or an EndStep is queued, so nothing may follow
        self._is_closed = False

    @property
    def has_pending_cut(self) -> bool:
        """Whether the last queued step is a CutStep."""
        return bool(self._queue) and isinstance(self._queue[-1], CutStep)

    def run_request_phase(self) -> bool:
        """Start the request-phase faults. Return False if one ended the exchange: the request is not forwarded."""
        for execution in self._executions:
            self._schedule_start(execution)
            if execution.point == "request":
                self._process_steps(execution, execution.start_fault())
        should_forward = not self._is_ending
        self._drain_queue()
        return should_forward

    def add_executions(self, executions: list[FaultExecution], head: HeadStep) -> None:
        """Add `executions` to a stream whose `head` has already been delivered."""
        for evicted in self._executions[: max(0, len(self._executions) - _MAX_EXECUTION_COUNT)]:
            self._process_steps(evicted, evicted.deactivate())
        for execution in executions:
            self._executions.append(execution)
            self._schedule_start(execution)
            self._process_steps(execution, execution.join_stream(head))
        self._drain_queue()
        for finished in [execution for execution in self._executions if execution.is_finished or self._is_closed]:
            self._executions.remove(finished)
            self._close_execution(finished)

    def push_step(self, step: Step) -> None:
        self._process_steps(None, (step,))
        if self._wait_timer is not None and not self._may_wait():
            self._wait_timer.cancel()
            self._wait_timer = None
        self._drain_queue()

    def close(self) -> None:
        self._is_closed = self._is_ending = True
        self._queue.clear()
        self._reserve_bytes(0)
        if self._wait_timer is not None:
            self._wait_timer.cancel()
        for execution in self._executions:
            self._close_execution(execution)

    def _close_execution(self, execution: FaultExecution) -> None:
        execution.close()
        if (timer := self._start_timers.pop(execution, None)) is not None:
            timer.cancel()

    def _schedule_start(self, execution: FaultExecution) -> None:
        if type(execution.fault.after) is float:
            self._start_timers[execution] = self._loop.call_later(
                execution.fault.after, self._on_start_timer, execution
            )

    def _on_start_timer(self, execution: FaultExecution) -> None:
        self._process_steps(execution, execution.start_fault())
        self._drain_queue()

    def _process_steps(self, source: FaultExecution | None, steps: Iterable[Step]) -> None:
        """Pass `steps` through the executions after `source`, or through all if `source` is None (the server)."""
        if self._is_ending:
            return
        try:
            self._enqueue_steps(steps, 0 if source is None else self._executions.index(source) + 1)
        except Exception as error:  # if it reached the transport, it would be attributed to the server
            self._executions[0].host.on_fault_error(error)
            self._enqueue_steps((CutStep("abort"),), 0)

    def _enqueue_steps(self, steps: Iterable[Step], index: int) -> None:
        for step in steps:
            if self._is_ending:
                return
            if index < len(self._executions) and not isinstance(step, CutStep):
                self._enqueue_steps(self._executions[index].process_step(step), index + 1)
            else:
                self._queue.append(step)
                self._queued_bytes += len(step.raw) if isinstance(step, MessageChunk | RawChunk) else 0
                self._is_ending = isinstance(step, CutStep | EndStep)

    def _drain_queue(self) -> None:
        while self._queue and self._wait_timer is None and not self._is_closed:
            step = self._queue.popleft()
            if isinstance(step, CutStep) and step.mode != "end":
                pause_seconds = self._last_write_at + _PAUSE_BEFORE_CUT_SECONDS - self._loop.time()
                if pause_seconds > 0:
                    self._last_write_at = float("-inf")
                    self._queue.extendleft((step, WaitStep(pause_seconds)))
                    continue
            if isinstance(step, WaitStep):
                if self._may_wait():
                    self._wait_timer = self._loop.call_later(step.seconds, self._on_wait_timer)
            elif isinstance(step, Callback):
                step.function()
            elif not isinstance(step, MessageChunk | RawChunk):
                self._last_write_at = self._loop.time()
                self._writer.write_step(step)
            elif isinstance(step, MessageChunk) and step.split_for_delivery is not None:
                self._queue.extendleft(reversed([*step.split_for_delivery(step.raw)]))
            elif step.raw:
                self._last_write_at = self._loop.time()
                self._queued_bytes -= len(step.raw)
                self._writer.write_step(step)
        if not self._queue:
            self._reserve_bytes(0)

    def _may_wait(self) -> bool:
        return self._queued_bytes <= MAX_QUEUED_BYTES and self._reserve_bytes(self._queued_bytes)

    def _on_wait_timer(self) -> None:
        self._wait_timer = None
        self._drain_queue()
