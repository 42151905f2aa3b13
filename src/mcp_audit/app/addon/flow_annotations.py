"""Marks the flows that have findings, and lists the findings in their comments."""

from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakValueDictionary

from mitmproxy.flow import Flow

from mcp_audit.app.worker.flow_annotator import Annotation

_MARKERS = {"error": ":red_circle:", "warning": ":yellow_circle:", "advice": ":large_blue_circle:"}


class FlowMarker:
    """Applies the annotations of FlowAnnotator. A marker or comment of the user's own is kept."""

    def __init__(self, redraw_flows: Callable[[list[Flow]], None]) -> None:
        self._redraw_flows = redraw_flows
        self._flows: WeakValueDictionary[int, Flow] = WeakValueDictionary()  # for as long as mitmproxy keeps them
        self._added_lines: WeakKeyDictionary[Flow, list[str]] = WeakKeyDictionary()

    def track_flow(self, exchange_id: int, flow: Flow) -> None:
        self._flows[exchange_id] = flow

    def apply_annotation(self, annotation: Annotation) -> None:
        if (flow := self._flows.get(annotation.exchange_id)) is None:
            return
        added_lines = (*self._added_lines.get(flow, ()), *annotation.lines)
        user_lines = [line for line in flow.comment.splitlines() if line not in added_lines]
        flow.comment, self._added_lines[flow] = (
            "\n".join([*user_lines, *annotation.lines]).strip("\n"),
            annotation.lines,
        )
        if flow.marked in ("", *_MARKERS.values()):
            flow.marked = _MARKERS[annotation.severity] if annotation.severity else ""
        self._redraw_flows([flow])
