"""Sends requests to a stdio server within the budget, and routes the lines of its stdout to their readers."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mcp_audit.exercise.probe.budget import MAX_RESPONSE_BYTES, HaltError, SkipError
from mcp_audit.exercise.probe.context import RULE_CHECK_MARGIN_SECONDS, ProbeContext
from mcp_audit.exercise.probe.http_transport import OutgoingRequest
from mcp_audit.exercise.probe.response_reader import MAX_TIMEOUT_MULTIPLIER, ResponseReader
from mcp_audit.exercise.probe.stdio_process import StdioProcess
from mcp_audit.observations.types import EndedBy
from mcp_audit.protocol.line_reader import LineReader
from mcp_audit.rules.probing.intents import PLAIN
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.jsonrpc import REQUEST, RESPONSE_KINDS, Envelope

_MAX_BATCH_MESSAGES = 100
_MAX_SERVER_REQUEST_TASKS = 20
_EXIT_TIMEOUT_SECONDS = 1.0  # between the end of stdin and SIGTERM, where no rule sets a deadline


class StdioResponse(ResponseReader):
    """The messages that arrive while a request is pending. `status` is 200 unless the process exits first."""

    def __init__(self, context: ProbeContext, exchange_id: int, outgoing_request: OutgoingRequest) -> None:
        super().__init__(context, exchange_id, outgoing_request.request_ids)
        self.intent = outgoing_request.intent
        self.status = 200
        self.ended_by = None if self.request_ids else "server"
        self._changed = asyncio.Event()

    async def read(
        self,
        timeout: float,
        until: Callable[[], object] | None = None,
        *,
        should_extend_timeout: bool = False,
        should_read_response: bool = True,
    ) -> None:
        clock = asyncio.get_running_loop().time
        max_deadline = clock() + timeout * MAX_TIMEOUT_MULTIPLIER
        try:
            async with asyncio.timeout(timeout) as timeout_scope:
                while self.ended_by is None and not (until and until()):
                    self._changed.clear()
                    await self._changed.wait()
                    if should_extend_timeout:
                        timeout_scope.reschedule(min(clock() + timeout, max_deadline))
        except TimeoutError:
            self.error_message = f"no response arrived in {timeout:.0f} s"
            await self.close()

    async def close(self, ended_by: EndedBy = "client", is_clean: bool = False) -> None:
        self.ended_by = self.ended_by or ended_by
        self._changed.set()

    def receive_message(self, message: Envelope) -> None:
        if message.kind not in RESPONSE_KINDS:
            self.other_message_count += 1
        else:
            self.rpc_responses.append(message)
            if self.is_answered or message.id is None:
                self.ended_by = "server"
        self._changed.set()

    def receive_exit(self, description: str) -> None:
        self.status, self.error_message, self.ended_by = 0, description, "server"
        self._changed.set()


class StdioTransport:
    """The server process of one client. It starts with the first request, whose headers and URL are ignored."""

    def __init__(self, context: ProbeContext, on_request: Callable[[Envelope], Awaitable[None]]) -> None:
        self.process = StdioProcess(context, self._receive_stdout)
        self.is_exit_required = False  # the exit at the end of stdin is evaluated, so `close` waits longer
        self._context = context
        self._on_request = on_request
        self._line_reader = LineReader(MAX_RESPONSE_BYTES, _parse_line, False)
        self._responses: list[StdioResponse] = []  # possibly still pending
        self._start_lock = asyncio.Lock()
        self._exit_task: asyncio.Task[None] | None = None
        self._server_request_tasks: set[asyncio.Task[None]] = set()

    @property
    def is_running(self) -> bool:
        return self.process in self._context.processes

    async def send_request(self, outgoing_request: OutgoingRequest, timeout: float) -> StdioResponse:
        """Write the payload as one line, and return its reader."""
        await self._context.budget.admit_request(is_cleanup=False)
        await self._start_process()
        response = StdioResponse(self._context, self.process.exchange_id, outgoing_request)
        self._responses = [*self._list_pending(), response]
        payload = outgoing_request.payload
        line = payload if type(payload) is bytes else json.dumps(payload).encode()
        self.process.write(line + b"\n", outgoing_request.intent)
        if self.process.exited.is_set():
            response.receive_exit(self.describe_exit())
        return response

    def describe_exit(self) -> str:
        status = self.process.exit_status
        cause = f"exited with status {status}" if status.isdecimal() else f"was terminated by {status}"
        stderr_lines = self._context.mask_text(self.process.stderr_tail).splitlines()
        tail = " | ".join(line.strip() for line in stderr_lines if line.strip())[-400:]
        return f"the server {cause}" + (f"; its stderr ends with: {tail}" if tail else "")

    async def close_streams(self) -> None:
        while self._responses:
            await self._responses.pop().close("proxy")

    async def close(self) -> None:
        await self.close_streams()
        grace_seconds = self._context.audit_context.deadlines.grace
        await self.process.stop(
            grace_seconds + RULE_CHECK_MARGIN_SECONDS
            if self.is_exit_required and not self._context.budget.halt_reason
            else _EXIT_TIMEOUT_SECONDS
        )

    async def _start_process(self) -> None:
        async with self._start_lock:
            if self._exit_task is None:
                if self._context.is_single_process:
                    await asyncio.gather(*(process.stop(_EXIT_TIMEOUT_SECONDS) for process in self._context.processes))
                await self.process.start(self._context.target.command)
                self._exit_task = asyncio.create_task(self._fail_pending_at_exit())

    async def _fail_pending_at_exit(self) -> None:
        await self.process.exited.wait()
        for response in self._list_pending():
            response.receive_exit(self.describe_exit())

    def _list_pending(self) -> list[StdioResponse]:
        return [response for response in self._responses if response.ended_by is None]

    def _receive_stdout(self, data: bytes) -> None:
        budget = self._context.budget
        budget.record_received_bytes(len(data))
        for line, value in self._line_reader.feed(data):
            if type(value) not in (dict, list):  # stray output without a newline precedes the next message
                value = _parse_line(line[max(0, line.find(b'{"')) :])
            for item in value[:_MAX_BATCH_MESSAGES] if type(value) is list else [value]:
                if type(item) is dict:
                    self._route_message(Envelope(item))

    def _route_message(self, message: Envelope) -> None:
        recipients = self._list_pending()
        if message.kind in RESPONSE_KINDS:
            if message.id is None:  # it can only reject an unusual request
                recipients = [response for response in recipients if response.intent != PLAIN][:1]
            else:
                recipients = [response for response in recipients if message.id in response.request_ids]
        elif message.kind == REQUEST and len(self._server_request_tasks) < _MAX_SERVER_REQUEST_TASKS:
            self._server_request_tasks.add(task := asyncio.create_task(self._respond_to_server(message)))
            task.add_done_callback(self._server_request_tasks.discard)
        elif not message.method:
            return
        for response in recipients:
            response.receive_message(message)

    async def _respond_to_server(self, message: Envelope) -> None:
        with suppress(HaltError, SkipError):  # the scenario's next request raises the same error
            await self._on_request(message)


def _parse_line(line: bytes) -> Any:
    try:
        return jsonrpc.parse_with_depth_limit(line)
    except ValueError:
        return None
