"""The state that lets a restarted audit process continue the run of one that failed."""

from dataclasses import dataclass

from mcp_audit.audit.engine import Audit
from mcp_audit.config.settings import Settings
from mcp_audit.observations.types import FaultArmed
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.merge import merge_reports
from mcp_audit.reports.model import Report


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The relay process keeps it in memory."""

    settings: Settings  # with the paths and the port that were chosen at start-up
    key: bytes  # of the pseudonyms
    dashboard_token: str
    recording_run: str | None
    armed_faults: list[FaultArmed]
    report: Report | None


def list_armed_faults(audit: Audit) -> list[FaultArmed]:
    """Return observations that arm the faults which may still fire."""
    return [
        FaultArmed(audit.context.now, fault_id, record.spec, False, record.remaining_firings)
        for fault_id, record in audit.recovery_tracker.faults.items()
        if record.is_armed
    ]


class ResumedReporter(Reporter):
    """Merges the last report of a failed audit process, if there was one, into every report."""

    def __init__(self, audit: Audit, settings: Settings, output_format: str, earlier_report: Report | None) -> None:
        super().__init__(audit, settings, format=output_format)
        if earlier_report is not None:  # the faults that have not fired are armed again
            earlier_report.faults = [fault for fault in earlier_report.faults if fault.fired]
        self._earlier_report = earlier_report

    def build_report(self) -> Report:
        report = super().build_report()
        if self._earlier_report is None:
            return report
        return merge_reports([self._earlier_report, report]).model_copy(update={"incomplete": report.incomplete})
