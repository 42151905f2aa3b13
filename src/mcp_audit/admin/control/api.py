"""The operations on a running proxy that `mcp-audit fault` and the dashboard offer."""

from dataclasses import dataclass
from typing import Any, Protocol

from mcp_audit.audit.snapshot import StreamSnapshot, list_open_streams, list_session_labels, take_snapshot
from mcp_audit.errors import UserError
from mcp_audit.faults.response_writer import AbortMode
from mcp_audit.reports.build import Reporter

_EXPIRY_SPEC_PREFIX = "expire-session:session="


class RelayCommands(Protocol):
    """Implemented in the relay process by Runtime and StdioRuntime."""

    async def arm_fault(self, spec: str) -> str: ...
    async def clear_faults(self) -> int: ...
    async def cut_exchange(self, exchange_id: int, mode: AbortMode, description: str) -> None: ...
    async def flush_observations(self) -> None: ...


@dataclass(frozen=True, slots=True)
class FaultState:
    """The field names are JSON keys of the control protocol."""

    spec: str
    armed: bool
    fired: int
    outcome: str
    detail: str


@dataclass(frozen=True, slots=True)
class OpenStream:
    """The field names are JSON keys of the control protocol."""

    exchange: int
    session: str
    what: str
    events: int
    age: float


class ControlApi:
    """Results are masked, and cover all traffic before the call. The methods raise UserError."""

    def __init__(self, reporter: Reporter, relay: RelayCommands) -> None:
        self._reporter = reporter
        self._audit = reporter.audit
        self._relay = relay

    async def arm_fault(self, spec: str) -> str:
        return self._audit.masker.mask_text(await self._relay.arm_fault(spec))

    async def clear_faults(self) -> int:
        return await self._relay.clear_faults()

    async def get_report(self) -> dict[str, Any]:
        await self._relay.flush_observations()
        return self._reporter.build_report().model_dump(mode="json")

    async def list_faults(self) -> list[FaultState]:
        await self._relay.flush_observations()
        return [
            FaultState(fault.spec, fault.is_armed, fault.fired_count, fault.outcome.result, fault.outcome.detail)
            for fault in take_snapshot(self._audit).faults
        ]

    async def list_streams(self) -> list[OpenStream]:
        """Return the exchanges that a client has open, oldest first."""
        await self._relay.flush_observations()
        return [_to_open_stream(stream) for stream in list_open_streams(self._audit)]

    async def cut_stream(self, exchange_id: int | None = None, mode: AbortMode = "abort") -> OpenStream:
        """Cut the stream `exchange_id`. The default is the newest stream with a call, or else the newest stream."""
        await self._relay.flush_observations()
        streams = [stream for stream in list_open_streams(self._audit) if exchange_id in (None, stream.exchange_id)]
        if not streams:
            raise UserError("no stream is open" if exchange_id is None else f"stream {exchange_id} is not open")
        target = max(streams, key=lambda stream: (stream.has_calls, stream.exchange_id))
        await self._relay.cut_exchange(target.exchange_id, mode, target.name)
        return _to_open_stream(target)

    async def expire_session(self, label: str) -> None:
        """Respond with 404 to every later request of the session `label`."""
        if label not in list_session_labels(self._audit):
            raise UserError(f"no session with an ID is called {label}")
        if label not in (await self.get_expiring_sessions()).values():
            await self.arm_fault(_EXPIRY_SPEC_PREFIX + label)

    async def get_expiring_sessions(self) -> dict[str, str]:
        """Return the label of each session whose expiry is armed, by the masked spec of that fault."""
        await self._relay.flush_observations()
        specs = {record.spec for record in self._audit.recovery_tracker.faults.values() if record.is_armed}
        labels = list_session_labels(self._audit) if any(spec.startswith(_EXPIRY_SPEC_PREFIX) for spec in specs) else []
        mask_text = self._audit.masker.mask_text
        return {mask_text(spec): label for label in labels if (spec := _EXPIRY_SPEC_PREFIX + label) in specs}


def _to_open_stream(stream: StreamSnapshot) -> OpenStream:
    return OpenStream(stream.exchange_id, stream.session_label, stream.name, stream.event_count, stream.age_seconds)
