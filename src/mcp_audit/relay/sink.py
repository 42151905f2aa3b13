"""Everything that the relay half knows of the audit half."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from mcp_audit.observations.types import Observation

if TYPE_CHECKING:
    from mcp_audit.faults.target import TargetResolution


class ObservationSink(Protocol):
    """Implemented by app.ipc.observation_queue.ObservationQueue. Every method is thread-safe."""

    @property
    def is_congested(self) -> bool:
        """Large messages must wait."""

    @property
    def is_full(self) -> bool:
        """All traffic must wait."""

    def emit(self, observation: Observation, size_bytes: int = 0) -> None:
        """Queue `observation`, whose payload has `size_bytes`. It never blocks or raises."""

    def call_when_writable(self, callback: Callable[[], object], *, is_large: bool = False) -> None:
        """Call `callback`, from any thread, once `is_full` (with `is_large`: `is_congested`) is False."""


class TeeSink:
    """An ObservationSink that also passes each observation to `listener`."""

    def __init__(self, sink: ObservationSink, listener: Callable[[Observation], None]) -> None:
        self._sink, self._listener = sink, listener
        self.call_when_writable = sink.call_when_writable

    @property
    def is_congested(self) -> bool:
        return self._sink.is_congested

    @property
    def is_full(self) -> bool:
        return self._sink.is_full

    def emit(self, observation: Observation, size_bytes: int = 0) -> None:
        self._sink.emit(observation, size_bytes)
        self._listener(observation)


@dataclass(frozen=True, slots=True)
class AuditPort:
    sink: ObservationSink
    log: Callable[[str, str], None]  # takes unmasked text and an event name
    # Takes an exchange ID and its URL. The result reflects every observation that was emitted before the call.
    resolve_fault_target: Callable[[int, str], Awaitable[TargetResolution]]
    record_internal_error: Callable[[str, Exception], None]
