"""The content that the dashboard serves, independent of HTTP.

The dashboard shares the audit's event loop, so each snapshot is taken on the loop and rendered in a thread.
"""

import asyncio
import json
import time
from importlib.resources import files
from typing import TYPE_CHECKING

from mcp_audit.admin.dashboard.form import describe_fault_kinds
from mcp_audit.errors import UserError
from mcp_audit.reports import page
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.model import Report
from mcp_audit.reports.output import get_formats_by_suffix, render_report
from mcp_audit.reports.timeline_buffer import TimelineRows

if TYPE_CHECKING:
    from mcp_audit.admin.control.api import ControlApi

_MAX_CHUNKS_PER_UPDATE = 10  # timeline chunks
_MIN_IDLE_SECONDS = 0.25  # between two renderings of the summary
_IDLE_TO_WORK_RATIO = 30  # limits rendering to about 3% of the time, for any report size and client count

type _ArmedFault = dict[str, str | None]


class DashboardState:
    def __init__(self, reporter: Reporter, controls: ControlApi | None) -> None:
        self._reporter = reporter
        self._controls = controls
        self._summary = "null"
        self._version = 0
        self._stale_at = 0.0

    @property
    def controls(self) -> ControlApi:
        if self._controls is None:
            raise UserError("this dashboard shows a finished audit, so faults cannot be injected")
        return self._controls

    def invalidate_summary(self) -> None:
        """Call after a command has completed, so that the next update shows its effect."""
        self._stale_at = 0.0

    async def render_page(self) -> str:
        is_running = self._controls is not None
        config = {
            "downloads": {format: f"mcp-audit{suffix}" for suffix, format in reversed(get_formats_by_suffix().items())},
            "kinds": describe_fault_kinds() if is_running else None,
        }
        script = "\n".join(files(__package__).joinpath(name).read_text("utf-8") for name in ("form.js", "live.js"))
        return await asyncio.to_thread(
            page.render_document, self._reporter.build_report(), page.DashboardOptions(script, config, is_running)
        )

    async def render_update(self, row_index: int, call_index: int, version: int) -> str:
        """Return as JSON the rows and calls from the given indexes, and the summary unless `version` is current."""
        await self._refresh_summary()
        audit, timeline = self._reporter.audit, self._reporter.timeline
        rows = (
            timeline.get_rows_since(row_index, call_index, _MAX_CHUNKS_PER_UPDATE) if timeline else TimelineRows(0, ())
        )
        fields = {
            "now": (audit.context.now - (audit.started_at or 0)) * 1000,
            "total": self._get_row_count(),
            "timeline": await asyncio.to_thread(rows.to_json),
            "version": self._version,
            "summary": self._summary if version != self._version else "null",
        }
        return "{" + ",".join(f'"{name}":{value}' for name, value in fields.items()) + "}"

    def get_masked_frame(self, row_index: int) -> dict[str, str] | None:
        timeline = self._reporter.timeline
        frame = timeline.payloads.get_payload(row_index) if timeline and timeline.payloads else None
        return frame.to_masked_text(self._reporter.audit.masker) if frame else None

    async def render_download(self, format: str) -> str:
        return await asyncio.to_thread(render_report, self._reporter.build_report(), format)

    def _get_row_count(self) -> int:
        return self._reporter.timeline.buffer.row_count if self._reporter.timeline else 0

    async def _list_armed_faults(self, controls: ControlApi) -> list[_ArmedFault]:
        specs = [fault.spec for fault in await controls.list_faults() if fault.armed]
        expiring_sessions = await controls.get_expiring_sessions() if specs else {}
        return [{"spec": spec, "expiredSession": expiring_sessions.get(spec)} for spec in specs]

    async def _refresh_summary(self) -> None:
        started_at = time.monotonic()
        if started_at < self._stale_at:
            return
        self._stale_at = started_at + 60  # concurrent requests get the cached summary during rendering
        armed_faults = await self._list_armed_faults(self._controls) if self._controls else None
        summary = await asyncio.to_thread(
            _render_summary, self._reporter.build_report(), armed_faults, self._get_row_count()
        )
        if summary != self._summary:
            self._summary, self._version = summary, self._version + 1
        ended_at = time.monotonic()
        self._stale_at = min(
            self._stale_at, ended_at + max(_MIN_IDLE_SECONDS, _IDLE_TO_WORK_RATIO * (ended_at - started_at))
        )


def _render_summary(report: Report, armed_faults: list[_ArmedFault] | None, row_count: int) -> str:
    return json.dumps(
        {"sections": page.render_sections(report, armed_faults is not None), "armed": armed_faults, "rows": row_count}
    )
