"""An armed fault: which exchanges it selects, and whether it may still fire."""

import random
from dataclasses import dataclass, field

from mcp_audit.faults.fault import Fault
from mcp_audit.faults.target import FaultTarget

_STREAM_ROLES = {"post": ("call", "initialize"), "get": ("listen",), "resume": ("resume",)}


@dataclass(eq=False)
class ArmedFault:
    id: int
    spec: str
    fault: Fault
    random_generator: random.Random
    selected_count: int = 0
    fired_count: int = 0
    queued_count: int = 0  # firings still queued in a pipeline; they are rolled back if it closes first
    is_cleared: bool = False
    pending_executions: list[object] = field(default_factory=list)  # executions that have not fired, oldest first

    @property
    def is_exhausted(self) -> bool:
        return self.is_cleared or (self.fault.times != "all" and self.fired_count >= self.fault.times)

    def matches_target(self, target: FaultTarget) -> bool:
        return not self.is_exhausted and self.selects_target(target)

    def selects_server(self, target: FaultTarget) -> bool:
        return not self.fault.server or self.fault.server in target.server_names

    def selects_target(self, target: FaultTarget) -> bool:
        """Return whether the fault's selectors match `target`, even if no firing is left."""
        fault = self.fault
        if (
            fault.endpoint != target.endpoint
            or (fault.session and fault.session != target.session_label)
            or not self.selects_server(target)
            or (target.is_stdio and not fault.supports_stdio)
        ):
            return False
        if fault.endpoint is not None:
            return True
        if fault.stream is not None:
            if target.role not in _STREAM_ROLES[fault.stream]:
                return False
            if fault.method is None and fault.tool is None:
                return True
        elif fault.session and fault.method is None and fault.tool is None:
            return target.role != "delete" or fault.selects_session_delete
        elif target.role == "resume":
            return False
        return any(
            method == (fault.method or "tools/call") and fault.tool in (None, name) for method, name in target.calls
        )

    def count_selection(self) -> bool:
        """Count a selected exchange, and return whether `nth` and `rate` let the fault act on it."""
        self.selected_count += 1
        return self.selected_count >= self.fault.nth and (
            self.fault.rate == 1 or self.random_generator.random() < self.fault.rate
        )

    def may_fire(self, execution: object) -> bool:
        """Return whether a firing is available. Older pending executions have priority until their exchanges end."""
        if self.is_exhausted or execution not in self.pending_executions:
            return False
        return (
            self.fault.times == "all" or self.pending_executions.index(execution) < self.fault.times - self.fired_count
        )
