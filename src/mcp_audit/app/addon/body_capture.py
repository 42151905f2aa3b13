"""Stores streamed bodies on their flows, for -w, hardump and mitmproxy's user interfaces."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from mitmproxy import http
from mitmproxy.flow import Error, Flow

from mcp_audit.app.runtime import Runtime
from mcp_audit.app.worker.flow_annotator import FlowAnnotator
from mcp_audit.capture.export import build_raw_entry
from mcp_audit.capture.flows import MAX_BODY_BYTES, METADATA_KEY, StreamedBody, observe_flows
from mcp_audit.errors import UserError
from mcp_audit.observations.types import (
    FaultArmed,
    FaultFired,
    Observation,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
)
from mcp_audit.transports.mitm import compat
from mcp_audit.transports.mitm.relay_addon import EXCHANGE_ID_KEY
from mcp_audit.util.bounded_cache import BoundedCache

_MIN_REDRAW_INTERVAL_SECONDS = 0.5
_IDLE_TO_WORK_RATIO = 30
_MAX_FAULT_SPECS = 2000


class BodyCapture:
    """An addon that follows RelayAddon. With `redraw_flows`, the body of an open stream grows in the user interface.

    mitmproxy saves a flow when its server is done. This defers that until the client is done too, which is later under
    a fault, and until the audit has seen the exchange, so that the saved flow has its findings.
    """

    def __init__(
        self, runtime: Runtime, annotator: FlowAnnotator, redraw_flows: Callable[[list[Flow]], None] | None
    ) -> None:
        self._runtime = runtime
        self._annotator = annotator
        self._redraw_flows = redraw_flows
        self._bodies: dict[int, StreamedBody] = {}
        self._flows: dict[int, http.HTTPFlow] = {}
        self._fault_specs: BoundedCache[str] = BoundedCache(_MAX_FAULT_SPECS)
        self._deferred_flows: WeakSet[Flow] = WeakSet()
        self._unobserved_bodies: WeakKeyDictionary[Flow, bytearray] = WeakKeyDictionary()
        self._changed_ids: set[int] = set()
        self._redraw_interval = _MIN_REDRAW_INTERVAL_SECONDS
        self._save_tasks: set[asyncio.Task[None]] = set()
        self._save_flow = compat.intercept_flow_saving(self._deferred_flows.__contains__, _extend_har_entry)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if flow.live:  # a replayed flow has the metadata of its first run
            self._deferred_flows.discard(flow)
            for key in (METADATA_KEY, EXCHANGE_ID_KEY):
                flow.metadata.pop(key, None)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        """The relay may stop observing a response that is not MCP, and its flow must not lose the body for that."""
        relay = self._runtime.relay.relays.get(flow.metadata.get(EXCHANGE_ID_KEY, 0))
        if flow.response is not None and flow.response.stream is True and not (relay and relay.may_be_mcp):
            body = self._unobserved_bodies[flow] = bytearray()

            def copy_chunk(data: bytes) -> bytes:
                body.extend(data[: MAX_BODY_BYTES - len(body)])
                return data

            flow.response.stream = copy_chunk

    def response(self, flow: Flow) -> None:
        if isinstance(flow, http.HTTPFlow) and flow.response is not None and flow in self._unobserved_bodies:
            flow.response.raw_content = bytes(self._unobserved_bodies.pop(flow))

    error = response

    def track_flow(self, exchange_id: int, flow: http.HTTPFlow) -> None:
        self._flows[exchange_id] = flow
        self._deferred_flows.add(flow)

    def add_observation(self, observation: Observation) -> None:
        if type(observation) is Request:
            self._bodies[observation.exchange_id] = StreamedBody(observation)
        elif type(observation) is FaultArmed:
            self._fault_specs.put(observation.fault_id, observation.spec)
        elif type(observation) is FaultFired and (body := self._bodies.get(observation.exchange_id)):
            spec = self._fault_specs.get_and_touch(observation.fault_id) or "a fault"
            body.add_fault(observation.t, spec, observation.effect)
        elif isinstance(observation, ResponseHead | ResponseChunk | ResponseEnd):
            self._add_response_part(observation)

    async def save_remaining_flows(self) -> None:
        """Call it after the audit has stopped, and before the addons that save flows are done."""
        if self._save_tasks:
            await asyncio.wait(self._save_tasks)
        for flow in list(self._unobserved_bodies):
            self.response(flow)

    def _add_response_part(self, part: ResponseHead | ResponseChunk | ResponseEnd) -> None:
        if (body := self._bodies.get(part.exchange_id)) is None:
            return
        body.add_observation(part)
        if type(part) is ResponseEnd:
            task = asyncio.Task(self._save_if_closed(part.exchange_id))  # not eagerly: the relay has yet to close it
            self._save_tasks.add(task)
            task.add_done_callback(self._save_tasks.discard)
        elif type(part) is ResponseChunk and self._redraw_flows is not None:
            if not self._changed_ids:
                asyncio.get_running_loop().call_later(self._redraw_interval, self._redraw_changed, self._redraw_flows)
            self._changed_ids.add(part.exchange_id)

    def _redraw_changed(self, redraw_flows: Callable[[list[Flow]], None]) -> None:
        started_at, changed_ids, self._changed_ids = time.monotonic(), self._changed_ids & self._flows.keys(), set()
        for exchange_id in changed_ids:
            self._bodies[exchange_id].update_response(self._flows[exchange_id])
        redraw_flows([self._flows[exchange_id] for exchange_id in changed_ids])
        self._redraw_interval = max(_MIN_REDRAW_INTERVAL_SECONDS, _IDLE_TO_WORK_RATIO * (time.monotonic() - started_at))

    async def _save_if_closed(self, exchange_id: int) -> None:
        if exchange_id in self._runtime.relay.relays or exchange_id not in self._flows:
            return
        flow, body, is_audited = self._flows.pop(exchange_id), self._bodies.pop(exchange_id), True
        with contextlib.suppress(UserError):  # the audit process is down
            is_audited = await self._annotator.pop_is_audited(exchange_id)
        self.response(flow)
        if is_audited:
            body.store_on_flow(flow)
        elif flow.response is not None and flow.response.raw_content is None:
            body.update_response(flow)
        if flow.error is None and body.end is not None and not body.end.is_clean:
            flow.error = Error(f"cut by the {body.end.ended_by}")
        self._save_flow(flow)
        if self._redraw_flows is not None:
            self._redraw_flows([flow])


def _extend_har_entry(flow: http.HTTPFlow, entry: dict[str, Any]) -> dict[str, Any]:
    """Add what `check` needs and mitmproxy's entry lacks: the time of each event, who closed, and the faults."""
    if METADATA_KEY not in flow.metadata:
        return entry
    extended = build_raw_entry(observe_flows([flow]))
    for part in ("request", "response"):
        extended[part] |= {name: entry[part][name] for name in ("httpVersion", "cookies")}
    return entry | extended
