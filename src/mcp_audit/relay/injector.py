"""The armed faults of a running proxy, and the outages, expired sessions and rejected tokens that they leave."""

import random
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from mcp_audit.config.limits import Limits
from mcp_audit.faults.armed_fault import ArmedFault
from mcp_audit.faults.execution import FaultExecution
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.kinds.expire_session import SESSION_NOT_FOUND
from mcp_audit.faults.kinds.expire_token import TokenFault
from mcp_audit.faults.registry import parse_fault
from mcp_audit.faults.steps import Callback, CutStep, Step
from mcp_audit.faults.target import FaultEndpoint, FaultTarget
from mcp_audit.observations.types import FaultArmed, FaultFired, Request
from mcp_audit.relay.rejected_tokens import RejectedTokens
from mcp_audit.relay.sink import AuditPort
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.util.clock import get_time
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.headers import Headers

_MAX_PARSED_BODY_BYTES = 1 << 20  # parsing a larger request would stall other connections


class FaultInjector:
    """Implements FaultHost. `cut_exchanges` takes the ID of an outage fault and the exchange to leave alone."""

    def __init__(
        self, audit: AuditPort, limits: Limits, seed: int | None, cut_exchanges: Callable[[int, int], None]
    ) -> None:
        self.is_active = False  # a fault is armed, or one that has fired may still reject requests
        self.on_armed: Callable[[], None] = lambda: None
        self._audit = audit
        self._limits = limits
        self._seed = seed
        self._cut_exchanges = cut_exchanges
        self._fault_ids = count(1)
        self._armed_faults: list[ArmedFault] = []
        self._expired_sessions: BoundedCache[bool] = BoundedCache(limits.sessions)
        self._rejected_tokens = RejectedTokens(limits.sessions)
        self._outage_ends_at = 0.0
        self._outage_endpoint: FaultEndpoint | None = None
        self._outage_server: str | None = None
        self._has_persistent_fault = False

    def arm_fault(self, spec_or_table: str | Mapping[str, Any]) -> str:
        """Return the spec of the armed fault. Raise UserError if it is invalid."""
        spec, fault = parse_fault(spec_or_table)
        fault_id = self.announce_fault(spec, None if fault.times == "all" else fault.times)
        generator = random.Random(None if self._seed is None else f"{self._seed} {fault_id}")
        self._armed_faults.append(ArmedFault(fault_id, spec, fault, generator))
        self.is_active = True
        self.on_armed()
        self._audit.log(f"FAULT ARMED: {spec}. This proxy will disturb traffic on purpose.", "fault-armed")
        return spec

    def announce_fault(self, spec: str, max_firings: int | None = 1) -> int:
        """Emit FaultArmed, and return the new fault ID."""
        fault_id = next(self._fault_ids)
        self._audit.sink.emit(FaultArmed(get_time(), fault_id, spec, max_firings=max_firings))
        return fault_id

    def clear_faults(self) -> int:
        """Disarm every fault, end an outage, restore sessions and tokens. Return the number of disarmed faults."""
        armed_faults, self._armed_faults = self._armed_faults, []
        self._expired_sessions = BoundedCache(self._limits.sessions)
        self._rejected_tokens = RejectedTokens(self._limits.sessions)
        self._outage_ends_at, self._has_persistent_fault, self.is_active = 0.0, False, False
        self._audit.log("all faults cleared", "faults-cleared")
        for armed in armed_faults:
            armed.is_cleared = True
            self._audit.sink.emit(FaultArmed(get_time(), armed.id, armed.spec, is_cleared=True))
        return len(armed_faults)

    def may_select(self, request: Request) -> bool:
        """Return False if the bytes of `request` show that no fault can act on it."""
        self._remove_exhausted_faults()
        if not self.is_active:
            return False
        if self._has_persistent_fault or not request.body or len(request.body) > _MAX_PARSED_BODY_BYTES:
            return True
        faults = (armed.fault for armed in self._armed_faults)
        if any(fault.stream or fault.session or fault.server or fault.endpoint for fault in faults):
            return True
        calls = tuple((message.method, message.params.get("name")) for message in parse_messages(request.body))
        return self.has_matching_fault(FaultTarget(request.exchange_id, "call", calls))

    def has_matching_fault(self, target: FaultTarget, is_eligible: Callable[[Fault], bool] = lambda _: True) -> bool:
        return any(is_eligible(armed.fault) and armed.matches_target(target) for armed in self._armed_faults)

    def get_rejection_steps(self, target: FaultTarget) -> tuple[Step, ...]:
        """Return the response that an outage, a rejected token or an expired session substitutes, if any."""
        if get_time() < self._outage_ends_at and self.is_outage_target(target):
            return (CutStep("reset"),)
        if (armed := self._rejected_tokens.find_fault(target)) is not None:
            assert isinstance(armed.fault, TokenFault) and target.token is not None
            response = armed.fault.build_rejection(target.token)
            # Each rejected call is a firing, so that its recovery is evaluated. A resume belongs to an earlier firing.
            is_call = target.role in ("call", "initialize")
            return (Callback(lambda: self.on_fault_fired(armed, target)), *response) if is_call else response
        return SESSION_NOT_FOUND if target.has_session_id and self._expired_sessions.get(target.session_label) else ()

    def is_outage_target(self, target: FaultTarget) -> bool:
        is_selected_server = self._outage_server is None or self._outage_server in target.server_names
        return is_selected_server and target.endpoint == self._outage_endpoint

    def select_executions(
        self, target: FaultTarget, request_headers: Headers, is_eligible: Callable[[Fault], bool] = lambda _: True
    ) -> list[FaultExecution]:
        """Return an execution for each armed fault that selects `target`. They may modify `request_headers`."""
        self._remove_exhausted_faults()
        executions = []
        for armed in self._armed_faults:
            if armed.fault.after_rejection and self._rejected_tokens.is_empty:
                continue
            if is_eligible(armed.fault) and armed.matches_target(target):
                execution = FaultExecution(armed, target, self, request_headers)
                if armed.fault.applies_to(execution) and armed.count_selection():
                    armed.pending_executions.append(execution)
                    executions.append(execution)
        return executions

    def on_fault_fired(self, armed_fault: ArmedFault, target: FaultTarget) -> None:
        effect = armed_fault.fault.get_effect()
        self._audit.sink.emit(FaultFired(get_time(), target.exchange_id, armed_fault.id, effect, target.request_id))
        subject = "the resume of " * (target.role == "resume") + (target.calls[0][0][:80] if target.calls else "a GET")
        subject = f"the {target.endpoint} endpoint" if target.endpoint else subject
        self._audit.log(f"fault fired: {armed_fault.spec} on {subject}", "fault-fired")

    def on_fault_error(self, error: Exception) -> None:
        self._audit.record_internal_error("a fault", error)

    def expire_session(self, session: str) -> None:
        self._has_persistent_fault = self.is_active = True
        self._expired_sessions.put(session, True)

    def reject_token(self, armed_fault: ArmedFault, target: FaultTarget) -> None:
        assert target.token is not None
        self._has_persistent_fault = self.is_active = True
        self._rejected_tokens.add_token(target.token, armed_fault)

    def start_outage(self, armed_fault: ArmedFault, seconds: float, excluded_exchange_id: int) -> None:
        self._has_persistent_fault = self.is_active = True
        self._outage_ends_at, self._outage_server = get_time() + seconds, armed_fault.fault.server
        self._outage_endpoint = armed_fault.fault.endpoint
        self._cut_exchanges(armed_fault.id, excluded_exchange_id)

    def _remove_exhausted_faults(self) -> None:
        self._armed_faults = [armed for armed in self._armed_faults if not armed.is_exhausted or armed.queued_count]
        self.is_active = bool(self._armed_faults) or self._has_persistent_fault


def parse_messages(payload: bytes) -> list[jsonrpc.Envelope]:
    """Return the JSON-RPC messages in `payload`, or none if it is not JSON."""
    try:
        value = jsonrpc.parse_json(payload)
    except ValueError:
        return []
    return [jsonrpc.Envelope(item) for item in (value if type(value) is list else [value])]
