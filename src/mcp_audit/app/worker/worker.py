"""The main loop of the audit process: it feeds observations to the current audit and serves remote calls."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Coroutine
from typing import Any

from mcp_audit.app.ipc.audit_config import AuditConfig, RelayConfig
from mcp_audit.app.ipc.frames import write_frame
from mcp_audit.app.ipc.rpc import RpcEndpoint, RpcRequest, RpcResponse
from mcp_audit.app.worker.audit_service import AuditService
from mcp_audit.app.worker.frame_inbox import FrameInbox
from mcp_audit.app.worker.schema_loader import load_schemas
from mcp_audit.errors import UserError
from mcp_audit.privacy.masking import Masker
from mcp_audit.rules.registry import load_built_in_rules
from mcp_audit.util.gc_tuning import tune_gc


def run_worker(inbox: FrameInbox, output_descriptor: int, *, preloads_schemas: bool) -> None:
    load_built_in_rules()
    if preloads_schemas:  # or the first exchange that a fault selects would wait for them
        load_schemas()
    tune_gc()
    asyncio.run(AuditWorker(inbox, output_descriptor).process_frames())


class AuditWorker:
    """A remote call goes to the first that has the method: this object, the AuditService, or its extension."""

    def __init__(self, inbox: FrameInbox, output_descriptor: int) -> None:
        self._inbox = inbox
        self._output_descriptor = output_descriptor
        self._rpc = RpcEndpoint(lambda message: self._send_frame([message]))
        self._service: AuditService | None = None
        self._masker: Masker | None = None  # the runs of a sweep share their pseudonyms
        self._tasks: set[asyncio.Task[Any]] = set()

    async def process_frames(self) -> None:
        inbox, has_changed, loop = self._inbox, asyncio.Event(), asyncio.get_running_loop()
        inbox.on_change = lambda: loop.call_soon_threadsafe(has_changed.set)
        while not inbox.is_eof or inbox.frames:
            has_changed.clear()
            if inbox.frames:
                self._send_frame([], self._process_next_frame())
            await (asyncio.sleep(0) if inbox.frames or inbox.is_eof else has_changed.wait())
        self._rpc.disconnect("the proxy has exited")
        if self._tasks:
            await asyncio.wait(self._tasks)
        if self._service is not None:
            await self._service.finish_after_relay_exit()

    async def start_audit(self, config: AuditConfig) -> RelayConfig:
        self._service = None
        service = self._service = AuditService(config, self._rpc, self._masker)
        self._masker = service.audit.masker
        try:
            return await service.start()
        except UserError:
            self._service = None
            raise

    async def ping(self) -> None:
        """The acknowledgement of its frame shows that this process is not hung."""

    async def exit_process(self) -> None:
        if self._service is not None:
            self._service.close()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(0)

    def _process_next_frame(self) -> int:
        """Return the cost of the frame."""
        frame = self._inbox.frames.popleft()
        cost, is_pickled, items = frame.cost, frame.is_pickled, frame.decode_items()
        del frame
        start = 0
        for index, item in enumerate(items) if is_pickled else ():
            if isinstance(item, RpcRequest | RpcResponse):
                if self._service is not None:
                    self._service.feed_batch(items[start:index])
                self._handle_message(item)
                start = index + 1
        if self._service is not None:
            self._service.feed_batch(items[start:])
        return cost

    def _handle_message(self, message: RpcRequest | RpcResponse) -> None:
        if isinstance(message, RpcResponse):
            self._rpc.handle_response(message)
            return
        # An eager task runs up to its first suspension now, before the observations that follow the request.
        task = asyncio.Task(self._call_method(message), loop=asyncio.get_running_loop(), eager_start=True)
        if task.done():
            self._rpc.send_response(message, task.result)
        else:
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: self._rpc.send_response(message, task.result))

    async def _call_method(self, request: RpcRequest) -> Any:
        for target in (self, self._service, self._service and self._service.extension):
            if method := getattr(target, request.method, None):
                call: Coroutine[Any, Any, Any] = method(*request.arguments, **request.keywords)
                return await call
        raise UserError("no audit is running")

    def _send_frame(self, items: list[Any], cost: int = 0) -> None:
        with contextlib.suppress(OSError):  # the relay process has exited, which the inbox is about to report
            write_frame(self._output_descriptor, items, cost)
