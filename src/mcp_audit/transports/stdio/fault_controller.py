"""The faults of `mcp-audit stdio`, which has no event loop until one is armed."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from mcp_audit.config.limits import Limits
from mcp_audit.relay.injector import FaultInjector
from mcp_audit.relay.sink import AuditPort
from mcp_audit.transports.stdio import STDIO_EXCHANGE_ID
from mcp_audit.transports.stdio.fault_validation import validate_stdio_fault
from mcp_audit.transports.stdio.stdout_interceptor import StdoutInterceptor
from mcp_audit.transports.stdio.wrapper import StdioWrapper
from mcp_audit.util.threads import start_daemon_thread


class FaultController:
    """Its methods are thread-safe."""

    def __init__(
        self, wrapper: StdioWrapper, audit: AuditPort, limits: Limits, seed: int | None, server_name: str
    ) -> None:
        self._wrapper = wrapper
        self._injector = FaultInjector(audit, limits, seed, lambda *_: None)
        self._loop = asyncio.new_event_loop()
        self._interceptor = StdoutInterceptor(
            wrapper, audit.sink, self._injector, limits, self._loop, STDIO_EXCHANGE_ID, server_name
        )
        start_daemon_thread(self._loop.run_forever)

    def arm_fault(self, spec_or_table: str | Mapping[str, Any]) -> str:
        validate_stdio_fault(spec_or_table)
        self._wrapper.interceptor = self._interceptor
        return self._call_on_loop(lambda: self._injector.arm_fault(spec_or_table))

    def clear_faults(self) -> int:
        return self._call_on_loop(self._injector.clear_faults)

    def _call_on_loop[R](self, function: Callable[[], R]) -> R:
        async def call_function() -> R:
            return function()

        return asyncio.run_coroutine_threadsafe(call_function(), self._loop).result()
