"""The state that all exchanges of one relay share."""

import asyncio
from collections.abc import Callable, Sized

from mcp_audit.config.limits import Limits
from mcp_audit.relay.sink import AuditPort
from mcp_audit.util.memory_budget import MemoryBudget
from mcp_audit.util.rate_limit import RepeatFilter

_BUDGET_WARNING = "large messages pass unaudited while the others in flight exceed limits.in_flight_bytes"


class RelayContext:
    def __init__(self, audit: AuditPort, limits: Limits, on_exchange_closed: Callable[[int], object]) -> None:
        self.sink = audit.sink
        self.limits = limits
        self.budget = MemoryBudget(limits.in_flight_bytes, lambda: self.warn(_BUDGET_WARNING))
        self.on_exchange_closed = on_exchange_closed
        self.stdio_connections: Sized = ()  # of the StdioHub, if there is one
        self._log = audit.log
        self._repeat_filter = RepeatFilter()

    def warn(self, text: str) -> None:
        """Log a warning that every request could cause, at most once a minute."""
        if self._repeat_filter.should_log(text):
            self._log(text, "warning")

    def call_when_writable(self, callback: Callable[[], object], *, is_large: bool = False) -> None:
        """Call `callback` on the running loop once the sink has capacity."""
        loop = asyncio.get_running_loop()
        self.sink.call_when_writable(lambda: loop.is_closed() or loop.call_soon_threadsafe(callback), is_large=is_large)

    async def wait_until_writable(self) -> None:
        """Return once the sink is no longer full."""
        is_writable = asyncio.Event()
        self.call_when_writable(is_writable.set)
        await is_writable.wait()
