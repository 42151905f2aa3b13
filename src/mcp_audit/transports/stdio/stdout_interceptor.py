"""Applies faults to the stdout of a stdio server, line by line. It exists only once a fault has been armed."""

import asyncio
from collections import deque
from typing import Protocol

from mcp_audit.config.limits import Limits
from mcp_audit.faults.steps import EndStep
from mcp_audit.faults.target import FaultTarget
from mcp_audit.observations.types import BOTH, DELIVERED, SENT, SERVER, StdioChunk, View
from mcp_audit.relay.injector import FaultInjector, parse_messages
from mcp_audit.relay.sink import ObservationSink
from mcp_audit.transports.stdio.fault_validation import is_stdio_compatible
from mcp_audit.transports.stdio.faulted_call import FaultedCall
from mcp_audit.util.clock import get_time
from mcp_audit.wire.jsonrpc import REQUEST


class StdoutWriter(Protocol):
    """Implemented by StdioWrapper, and by the hub's connection to one. The calls take effect in order."""

    def write_stdout(self, data: bytes) -> None: ...
    def resume_stdout(self) -> None: ...
    def crash_server(self, status: int) -> None: ...


class StdoutInterceptor:
    """Implements Interceptor and CallOutput. It runs on `loop`, as `injector` does; `submit_*` are thread-safe."""

    def __init__(
        self,
        writer: StdoutWriter,
        sink: ObservationSink,
        injector: FaultInjector,
        limits: Limits,
        loop: asyncio.AbstractEventLoop,
        exchange_id: int,
        server_name: str,
    ) -> None:
        self.line_owner: object = None
        self._writer, self._sink, self._injector, self._loop = writer, sink, injector, loop
        self._exchange_id, self._server_name = exchange_id, server_name
        self._max_line_bytes = limits.message_bytes
        self._calls: dict[FaultedCall, None] = {}
        self._stdin_line: bytearray | None = None  # None while the start of the line was not seen
        self._stdout_line = bytearray()
        self._blocked_writes: deque[tuple[object, bytes]] = deque()  # they wait for the end of the owner's line
        self._ready_output: list[bytes] = []
        self._is_resume_pending = self._is_eof = self._has_crashed = False
        self._crash_status: int | None = None

    def submit_stdin(self, data: bytes, is_midline: bool) -> None:
        self._loop.call_soon_threadsafe(self._process_stdin, data, is_midline)

    def submit_stdout(self, t: float, data: bytes, is_midline: bool) -> None:
        self._loop.call_soon_threadsafe(self._process_stdout, t, data, is_midline)

    def write(self, writer: object, data: bytes) -> None:
        """Some faults write a line in parts, and no other line may come between those."""
        self._blocked_writes.append((writer, data))
        if self.line_owner in (None, writer):
            self._release_writes()

    def finish_call(self, call: FaultedCall) -> None:
        call.pipeline.close()
        self._calls.pop(call, None)
        self._loop.call_soon(self._flush_output)

    def crash_server(self, status: int) -> None:
        for call in list(self._calls):
            self.finish_call(call)
        self._crash_status = status
        self._loop.call_soon(self._flush_output)

    def _process_stdin(self, data: bytes, is_midline: bool) -> None:
        if not is_midline:
            self._stdin_line = bytearray()
        *line_ends, remainder = data.split(b"\n")
        for line_end in line_ends:
            if self._stdin_line is not None and (self._injector.is_active or self._calls) and not self._is_eof:
                self._process_client_line(bytes(self._stdin_line + line_end))
            self._stdin_line = bytearray()
        if self._stdin_line is not None:
            self._stdin_line += remainder
            if len(self._stdin_line) > self._max_line_bytes:
                self._stdin_line = None

    def _process_client_line(self, line: bytes) -> None:
        messages = parse_messages(line)
        for message in messages:
            if message.method == "notifications/cancelled":
                for call in self._calls:
                    call.mark_cancelled(message.params.get("requestId"))
        if requests := [message for message in messages if message.kind == REQUEST]:
            names = tuple((request.method, request.params.get("name")) for request in requests)
            request_id = requests[0].id if type(requests[0].id) in (int, str) else None
            target = FaultTarget(
                self._exchange_id,
                "call",
                names,
                is_stdio=True,
                request_id=request_id,
                server_names=(self._server_name,),
            )
            if executions := self._injector.select_executions(target, {}, is_stdio_compatible):
                self._calls[call := FaultedCall(self, requests, executions)] = None
                call.pipeline.run_request_phase()

    def _process_stdout(self, t: float, data: bytes, is_midline: bool) -> None:
        self._is_resume_pending = True
        if not data:
            self._process_eof(t)
        elif is_midline:  # the client already has the start of this line
            line_end, newline, data = data.partition(b"\n")
            self._emit_chunk(t, line_end + newline, BOTH)
            self._writer.write_stdout(line_end + newline)
        *line_ends, remainder = data.split(b"\n")
        for line_end in line_ends:
            self._stdout_line += line_end + b"\n"
            self._route_line(t)
        self._stdout_line += remainder
        if len(self._stdout_line) > self._max_line_bytes:
            self._route_line(t)
        self._flush_output()

    def _process_eof(self, t: float) -> None:
        """Delayed lines are still delivered, but the client does not wait for a cut."""
        self._is_eof = True
        for call in list(self._calls):
            call.pipeline.push_step(EndStep(False))
            if call.is_abandoned or (call.pipeline.has_pending_cut and self.line_owner is not call):
                self.finish_call(call)
        if self._stdout_line:
            self._route_line(t)

    def _route_line(self, t: float) -> None:
        line = bytes(self._stdout_line)
        self._stdout_line.clear()
        self._emit_chunk(t, line, SENT)
        messages = parse_messages(line) if self._calls else []
        if call := next((call for call in self._calls if messages and call.is_related(messages[0])), None):
            call.push_line(line, messages)
        else:
            self.write(self, line)

    def _release_writes(self) -> None:
        writes, self._blocked_writes = self._blocked_writes, deque()
        while writes:
            writer, data = writes.popleft()
            if self.line_owner not in (None, writer):
                self._blocked_writes.append((writer, data))
            elif self._crash_status is None:
                if not self._ready_output:
                    self._loop.call_soon(self._flush_output)
                self._ready_output.append(data)
                self.line_owner = None if data.endswith(b"\n") else writer
                if self.line_owner is None:
                    writes.extendleft(reversed(self._blocked_writes))
                    self._blocked_writes.clear()

    def _flush_output(self) -> None:
        output, self._ready_output = b"".join(self._ready_output), []
        if output and not self._has_crashed:
            self._emit_chunk(get_time(), output, DELIVERED)
            self._writer.write_stdout(output)
        if self._crash_status is not None and not self._has_crashed:
            self._has_crashed = True
            self._writer.crash_server(self._crash_status)
        is_blocked = self._blocked_writes and self.line_owner is not self and self._crash_status is None
        if self._is_resume_pending and not is_blocked and not (self._is_eof and self._calls):
            self._is_resume_pending = False
            self._writer.resume_stdout()

    def _emit_chunk(self, t: float, data: bytes, view: View) -> None:
        self._sink.emit(StdioChunk(t, self._exchange_id, SERVER, data, view), len(data))
