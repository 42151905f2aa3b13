"""Audits the flows that mitmproxy reads with -r."""

import asyncio

from mitmproxy import ctx, http

from mcp_audit.app.addon.flow_annotations import FlowMarker
from mcp_audit.capture.flows import MALFORMED_FLOW_ERRORS, observe_flows
from mcp_audit.capture.merging import merge_observations
from mcp_audit.errors import UserError
from mcp_audit.observations.types import Request, ResponseChunk
from mcp_audit.relay.service import allocate_exchange_id
from mcp_audit.relay.sink import ObservationSink
from mcp_audit.transports.mitm import compat

_POLL_SECONDS = 0.05


class FlowFileReader:
    """An addon. A file has its flows in the order of their ends, so none is audited until all have been read."""

    def __init__(self) -> None:
        self._flows: list[http.HTTPFlow] | None = []

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if self._flows is not None and not flow.live:
            self._flows.append(flow)

    async def emit_observations(self, sink: ObservationSink, marker: FlowMarker) -> None:
        """Call it before the clock starts, because the time of an audit cannot go back to that of the file."""
        await asyncio.sleep(_POLL_SECONDS)  # mitmproxy starts to read after it has called `running`
        while ctx.master.commands.call("readfile.reading") and not compat.is_exiting():
            await asyncio.sleep(_POLL_SECONDS)
        flows, self._flows = self._flows or [], None
        exchange_ids = [allocate_exchange_id() for _ in flows]
        try:
            observations = observe_flows(flows, exchange_ids[0] if exchange_ids else 1)
        except MALFORMED_FLOW_ERRORS as error:
            raise UserError(f"{ctx.options.rfile}: a flow is damaged, so none was audited") from error
        for exchange_id, flow in zip(exchange_ids, flows, strict=True):
            marker.track_flow(exchange_id, flow)
        for observation in merge_observations([observations]):
            payload = observation.data if type(observation) is ResponseChunk else b""
            sink.emit(observation, len((observation.body or b"") if type(observation) is Request else payload))
            while sink.is_full:
                await asyncio.sleep(_POLL_SECONDS)
