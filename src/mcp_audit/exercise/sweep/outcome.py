"""Derives a cell of the recovery matrix from one run."""

from mcp_audit.app.subprocess_runner import describe_exit
from mcp_audit.reports.model import FaultOutcome
from mcp_audit.reports.view_model import get_fault_rank


def get_cell_outcome(
    faults: list[FaultOutcome], exit_status: int | None, has_unanswered_calls: bool, *, require_recovery: bool = False
) -> FaultOutcome:
    """Merge the outcomes in `faults`, and adjust the result for `exit_status`, which is None if the command hung."""
    worst = min(faults, key=get_fault_rank)
    cell = worst.model_copy(
        update={"fault": " + ".join(fault.fault for fault in faults), "fired": sum(fault.fired for fault in faults)}
    )
    if not cell.fired:
        if exit_status != 0:
            cell.detail = f"the command {describe_exit(exit_status)} before the fault could fire"
    elif cell.outcome == "recovered":
        if exit_status is None:
            cell.outcome, cell.failed, cell.detail = "silent", True, f"{cell.detail}, but then the command hung"
        elif exit_status:
            cell.outcome, cell.detail = "gave-up", f"{cell.detail}, but the command {describe_exit(exit_status)}"
        elif not all(fault.fired for fault in faults):
            is_resume_fault = any("stream=resume" in fault.fault for fault in faults)
            reason = "there was no resume to cut" if is_resume_fault else "no token request passed the proxy"
            cell.outcome, cell.detail = "not-triggered", f"{reason}: {cell.detail}"
    elif cell.outcome == "executed-twice" and exit_status is None:
        cell.failed, cell.detail = True, f"{cell.detail}; then the command hung"
    elif cell.outcome == "gave-up" and not cell.failed and exit_status == 0 and not has_unanswered_calls:
        cell.outcome, cell.detail = "not-triggered", "the fault came when no call was waiting"
    cell.failed |= require_recovery and cell.outcome == "gave-up"
    return cell
