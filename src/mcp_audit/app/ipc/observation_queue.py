"""The relay process's queue to the audit process: it forms batches, and is bounded in bytes."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from mcp_audit.config.limits import Limits
from mcp_audit.observations.types import (
    Observation,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
    StdioChunk,
    Unaudited,
)
from mcp_audit.util.clock import get_time
from mcp_audit.wire.unaudited import UnauditedReason

# Counted for each observation in addition to its payload, which also bounds how far the audit can lag in time.
_OBSERVATION_COST = 2048
_MAX_BATCH_COST = 2 << 20
_CONGESTED_FRACTION = 0.75  # the rest of the capacity is reserved for small messages
_TRAFFIC_TYPES = (Request, ResponseHead, ResponseChunk, ResponseEnd, StdioChunk)


class ObservationQueue:
    """Implements ObservationSink. A batch occupies capacity until the audit process has acknowledged it."""

    def __init__(self) -> None:
        self.is_congested = self.is_full = False
        self.payload_bytes = 0  # of all observations so far
        self._capacity = Limits().queue_bytes
        self._skips_when_full = False
        self._lock = threading.Lock()
        self._has_items = threading.Condition(self._lock)
        self._batch: list[Any] = []
        self._batch_cost = 0
        self._sealed_batches: deque[tuple[list[Any], int]] = deque()
        self._unacknowledged_cost = 0
        self._callbacks: list[tuple[Callable[[], object], bool]] = []
        self._drop_reason: UnauditedReason | None = None
        self._dropped_request_count = 0

    def configure(self, capacity_bytes: int, *, skips_when_full: bool) -> None:
        self._capacity, self._skips_when_full = capacity_bytes, skips_when_full

    def emit(self, observation: Observation, size_bytes: int = 0) -> None:
        with self._lock:
            if self._drop_reason is not None and isinstance(observation, _TRAFFIC_TYPES):
                self._dropped_request_count += type(observation) is Request
                return
            if not self._batch:
                self._has_items.notify()
            self._batch.append(observation)
            self.payload_bytes += size_bytes
            self._batch_cost += size_bytes + _OBSERVATION_COST
            if self._batch_cost > _MAX_BATCH_COST:
                self._seal_batch()

    def put_message(self, message: object) -> None:
        """Queue an RPC message behind the observations so far."""
        with self._lock:
            self._batch.append(message)
            self._has_items.notify()

    def call_when_writable(self, callback: Callable[[], object], *, is_large: bool = False) -> None:
        with self._lock:
            self._callbacks.append((callback, is_large))
        self.acknowledge(0)

    def take_batch(self, is_cancelled: Callable[[], bool]) -> tuple[list[Any], int] | None:
        """Wait for the next batch, and return it with its cost. `discard_items` re-evaluates `is_cancelled`."""
        with self._lock:
            self._has_items.wait_for(lambda: self._sealed_batches or self._batch or is_cancelled())
            if is_cancelled():
                return None
            if not self._sealed_batches:
                self._seal_batch()
            return self._sealed_batches.popleft()

    @property
    def has_backlog(self) -> bool:
        return bool(self._sealed_batches)

    def acknowledge(self, cost: int) -> None:
        with self._lock:
            self._unacknowledged_cost -= cost
            self._update_state()
            callbacks, self._callbacks, ready = self._callbacks, [], []
            for callback, is_large in callbacks:
                if self.is_congested if is_large else self.is_full:
                    self._callbacks.append((callback, is_large))
                else:
                    ready.append(callback)
        for callback in ready:
            callback()

    def discard_items(self) -> None:
        """The audit process is gone: empty the queue, and drop traffic until `resume` is called."""
        with self._lock:
            self._batch, self._batch_cost, self._unacknowledged_cost = [], 0, 0
            self._sealed_batches.clear()
            self._drop_reason = UnauditedReason.AUDIT_PROCESS_DOWN
            self._has_items.notify_all()
        self.acknowledge(0)

    def resume(self) -> None:
        """Accept traffic again, after an observation that counts what was dropped."""
        with self._lock:
            self._stop_dropping()

    def _seal_batch(self) -> None:
        self._sealed_batches.append((self._batch, self._batch_cost))
        self._unacknowledged_cost += self._batch_cost
        self._batch, self._batch_cost = [], 0
        self._update_state()

    def _update_state(self) -> None:
        is_congested = self._unacknowledged_cost > self._capacity * _CONGESTED_FRACTION
        is_full = self._unacknowledged_cost > self._capacity
        if not self._skips_when_full:
            self.is_congested, self.is_full = is_congested, is_full
        elif is_full:
            self._drop_reason = self._drop_reason or UnauditedReason.QUEUE_FULL
        elif not is_congested and self._drop_reason is UnauditedReason.QUEUE_FULL:
            self._stop_dropping()

    def _stop_dropping(self) -> None:
        if self._drop_reason is not None:
            self._batch.append(Unaudited(get_time(), self._drop_reason.value, self._dropped_request_count or 1, True))
            self._drop_reason, self._dropped_request_count = None, 0
            self._has_items.notify()
