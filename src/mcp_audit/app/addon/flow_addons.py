"""Selects the addons that show, save or read mitmproxy flows."""

from mitmproxy import contentviews, ctx

from mcp_audit.app.addon.body_capture import BodyCapture
from mcp_audit.app.addon.events_view import EventsView
from mcp_audit.app.addon.flow_annotations import FlowMarker
from mcp_audit.app.addon.flow_file_reader import FlowFileReader
from mcp_audit.app.runtime import Runtime
from mcp_audit.app.worker.flow_annotator import FlowAnnotator
from mcp_audit.config.settings import Settings
from mcp_audit.relay.service import RelayService
from mcp_audit.transports.mitm import compat
from mcp_audit.transports.mitm.relay_addon import RelayAddon


class FlowAddons:
    """Its `addons` must come after RelayAddon. A mitmdump that neither saves nor reads flows gets none."""

    def __init__(self, runtime: Runtime, relay_addon: RelayAddon) -> None:
        options, has_ui = ctx.options, not compat.is_mitmdump()
        self._runtime = runtime
        self._annotator: FlowAnnotator = runtime.process.rpc.create_proxy()
        self._marker = FlowMarker(compat.redraw_flows)
        self._reader = FlowFileReader() if options.rfile else None
        self._capture: BodyCapture | None = None
        if has_ui or options.save_stream_file or options.hardump:
            self._capture = BodyCapture(runtime, self._annotator, compat.redraw_flows if has_ui else None)
            relay_addon.exchange_listeners += [self._marker.track_flow, self._capture.track_flow]
            runtime.on_extension_event = self._marker.apply_annotation
        self.addons: list[object] = [addon for addon in (self._capture, self._reader) if addon]
        contentviews.add(EventsView)

    def open_audit(self, settings: Settings, control_port: int) -> RelayService:
        return self._runtime.open_audit(
            settings,
            "text",
            control_port,
            extension=FlowAnnotator if self.addons else None,
            on_observation=self._capture.add_observation if self._capture else None,
        )

    async def audit_flow_file(self) -> None:
        if self._reader is not None:
            await self._annotator.watch_untimed_streams()
            await self._reader.emit_observations(self._runtime.process.queue, self._marker)

    async def save_remaining_flows(self) -> None:
        if self._capture is not None:
            await self._capture.save_remaining_flows()
