"""Executes the runs of a sweep sequentially, and merges their reports."""

import asyncio
import math
import os
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from subprocess import DEVNULL
from typing import IO

from mcp_audit.app.console import Console, create_line_writer
from mcp_audit.app.event_loop import create_interrupt_future
from mcp_audit.app.proxy_runner import ClientProxy, open_client_proxy
from mcp_audit.app.runtime import Runtime
from mcp_audit.app.subprocess_runner import describe_exit, run_command
from mcp_audit.app.upstream import Upstream
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.exercise.sweep.outcome import get_cell_outcome
from mcp_audit.exercise.sweep.plan import Cell, Plan, make_plan
from mcp_audit.exercise.sweep.run_observer import RunObserver, RunProfile
from mcp_audit.exercise.sweep.scenarios import Scenario
from mcp_audit.reports.escaping import escape_control_characters, format_count, to_single_line
from mcp_audit.reports.merge import merge_reports
from mcp_audit.reports.model import Report, Skipped
from mcp_audit.reports.output import get_report_format
from mcp_audit.reports.view_model import get_fault_name
from mcp_audit.util.clock import get_time

_BASELINE_TIMEOUT_SECONDS = 600.0  # for the run without faults
_TIMEOUT_MULTIPLIER = 3  # a fault run may take this multiple of the baseline's duration, plus the deadlines
_MAX_OUTPUT_TAIL_BYTES = 1 << 16
_MAX_OUTPUT_TAIL_LINES = 15
_HANG_POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class SweepJob:
    upstream: Upstream
    command: Sequence[str]
    scenarios: Sequence[Scenario]
    calls: Sequence[str]
    timeout: float | None
    dry_run: bool
    options: Sequence[str]  # the server and the options that `mcp-audit run` needs to reproduce a run


@dataclass(frozen=True, slots=True)
class _RunResult:
    report: Report
    exit_status: int | None
    profile: RunProfile


async def run_sweep(job: SweepJob, settings: Settings, format: str) -> Report:
    if settings.fault:
        raise UserError("the settings file arms faults, and a sweep arms its own: give --config a file without them")
    interrupted = create_interrupt_future()
    async with open_client_proxy(job.upstream, Console(create_line_writer(2))) as (proxy, runtime):
        return await _Sweep(job, settings, format, proxy, runtime, interrupted).run_all()


class _Sweep:
    def __init__(
        self,
        job: SweepJob,
        settings: Settings,
        format: str,
        proxy: ClientProxy,
        runtime: Runtime,
        interrupted: asyncio.Future[None],
    ) -> None:
        self._job, self._proxy, self._runtime, self._interrupted = job, proxy, runtime, interrupted
        self._observer: RunObserver = runtime.process.rpc.create_proxy()
        # Only the whole sweep's report is written, but an HTML one needs each run's timeline.
        # `require_recovery` applies to a cell, which may differ from the outcome of its run.
        self._settings = settings.model_copy(update={"report": [], "ui": False, "require_recovery": False})
        self._require_recovery = settings.require_recovery
        self._format = "html" if "html" in map(get_report_format, settings.report) else format
        self._missing_variables: list[str] = []
        self._reports: list[Report] = []
        self._plan = Plan()

    async def run_all(self) -> Report:
        try:
            baseline = await self._run_baseline()
            await self._run_cells(baseline)
            # A run with a fault may have no successful call, but the baseline run must have one.
            failed_reports = (report for report in self._reports if report.internal_errors)
            incomplete = baseline.report.incomplete or next((report.incomplete for report in failed_reports), "")
        except UserError as error:
            if not self._reports:
                raise
            incomplete = await self._observer.mask_text(str(error))
        report = merge_reports(self._reports)
        report.incomplete = incomplete
        if incomplete and self._format != "text":
            self._log(f"the sweep is incomplete: {incomplete}")
        report.skipped += [Skipped(check=check, reason=reason) for check, reason in self._plan.skipped.items()]
        if missing := self._missing_variables:
            report.notes.append(f"Before you repeat a run, set {', '.join(missing)}: credentials are omitted.")
        return report

    async def _run_baseline(self) -> _RunResult:
        job = self._job
        self._log("running the command once undisturbed, to learn its calls")
        with tempfile.TemporaryFile() as output:
            baseline = await self._run_command_once(
                self._settings, job.timeout or _BASELINE_TIMEOUT_SECONDS, 0.0, output
            )
            self._reports.append(baseline.report)
            self._raise_if_interrupted()
            if baseline.exit_status != 0 or not baseline.report.totals.exchanges:
                await self._log_output_tail(output)
        if baseline.exit_status != 0:
            raise UserError(
                f"the command {describe_exit(baseline.exit_status)} with no fault armed, so there is nothing to compare"
            )
        if not baseline.report.totals.exchanges:
            self._log(f"the command has to use {job.upstream.placeholder} in its arguments, or {job.upstream.variable}")
        self._plan = make_plan(baseline.profile.calls, job.scenarios, job.calls)
        if not self._plan.cells:
            raise UserError("no scenario applies to the command's calls")
        return baseline

    async def _run_cells(self, baseline: _RunResult) -> None:
        cells = self._plan.cells
        targets = ", ".join(dict.fromkeys(cell.target for cell in cells))
        run_count_text = format_count(len(cells), "more run")
        estimate = f"{run_count_text} of about {baseline.profile.duration_seconds:.1f} s each"
        self._log(to_single_line(f"{estimate}, against {targets}; every tool it calls runs again"))
        if self._job.dry_run:
            self._plan.skipped |= {f"{cell.scenario} on {cell.target}": " + ".join(cell.faults) for cell in cells}
            raise UserError(f"a dry run; the sweep would make {run_count_text}")
        invalid_run_numbers: list[int] = []  # runs that failed before the fault fired
        for run_number, cell in enumerate(cells, 1):
            run = await self._run_cell(cell, run_number, baseline)
            self._raise_if_interrupted()
            [outcome] = run.report.faults
            self._reports.append(run.report)
            label = outcome.outcome.upper() if outcome.failed else outcome.outcome
            progress, seconds = f"[{run_number}/{len(cells)}]", run.profile.duration_seconds
            self._log(to_single_line(f"{progress} {get_fault_name(outcome)}: {label} ({seconds:.1f} s)"))
            invalid_run_numbers += [run_number] * (run.exit_status != 0 and not outcome.fired)
            if invalid_run_numbers[-2:] == [run_number - 1, run_number]:
                last_valid_run = (
                    get_fault_name(self._reports[-3].faults[0]) if run_number > 2 else "the undisturbed run"
                )
                raise UserError(f"since {last_valid_run}, the command fails before any fault: is the server still up?")
        if invalid_run_numbers:
            raise UserError(
                f"in {format_count(len(invalid_run_numbers), 'run')} the command failed before the fault could fire"
            )
        outcomes = [report.faults[0] for report in self._reports[1:]]
        if all(outcome.outcome == "not-triggered" for outcome in outcomes):
            raise UserError("no scenario was triggered, so nothing was tested")

    async def _run_cell(self, cell: Cell, run_number: int, baseline: _RunResult) -> _RunResult:
        """Run the command with the faults of `cell`. The returned report has one outcome, that of the cell."""
        job, record = self._job, self._settings.record
        # A pause that also occurs in the baseline run, such as before exit, does not count toward `silence`.
        deadlines = replace(
            self._settings.deadlines, silence=self._settings.deadlines.silence + baseline.profile.max_idle
        )
        record = record and record.with_stem(f"{record.stem}-{run_number:02}")
        overrides = {"fault": cell.faults, "record": record, "deadlines": deadlines}
        run_timeout = (
            job.timeout
            or _TIMEOUT_MULTIPLIER * baseline.profile.duration_seconds + deadlines.response + deadlines.reconnect
        )
        run = await self._run_command_once(
            self._settings.model_copy(update=overrides), run_timeout, baseline.profile.max_pause, DEVNULL
        )
        # Long enough to reach the same point again, also on a slower machine.
        timeout = math.ceil(
            run.profile.duration_seconds
            + baseline.profile.duration_seconds
            + deadlines.reconnect * (run.exit_status is not None)
        )
        faults = " ".join(f"--fault {shlex.quote(fault)}" for fault in cell.faults)
        options = [*job.options, *["--require-recovery"] * self._require_recovery]
        (server, client), self._missing_variables = await self._observer.quote_commands(options, job.command)
        repeat = f"mcp-audit run {server} {faults} --timeout {timeout} -- {client}"
        cell_fields = {"scenario": cell.scenario, "target": cell.target, "repeat": repeat}
        has_unanswered_calls = bool(run.report.calls) or run.profile.has_open_calls
        outcome = get_cell_outcome(
            run.report.faults, run.exit_status, has_unanswered_calls, require_recovery=self._require_recovery
        )
        run.report.faults = [outcome.model_copy(update=cell_fields)]
        return run

    async def _run_command_once(
        self, settings: Settings, run_timeout: float, baseline_pause: float, output: IO[bytes] | int
    ) -> _RunResult:
        runtime = self._runtime
        relay = runtime.open_audit(settings, self._format, None, extension=RunObserver, is_quiet=bool(settings.fault))
        self._proxy.set_relay(relay, settings.fast is not False)
        await runtime.start()
        await self._observer.mark_start(get_time())

        async def wait_until_hung() -> None:
            deadline = get_time() + run_timeout
            while get_time() < deadline and not self._interrupted.done():
                if await self._observer.is_hung(baseline_pause, get_time()):
                    return
                await asyncio.sleep(_HANG_POLL_SECONDS)

        hang_task = asyncio.ensure_future(wait_until_hung())
        try:
            exit_status = await run_command(
                self._job.command,
                self._proxy.address,
                relay,
                hang_task,
                stdin=DEVNULL,
                stdout=output,
                stderr=output,
                upstream_type=type(self._job.upstream),
            )
        finally:
            hang_task.cancel()
            report = await runtime.stop()
        return _RunResult(report, exit_status, await self._observer.get_profile())

    def _log(self, text: str) -> None:
        self._runtime.console.log(escape_control_characters(text))

    def _raise_if_interrupted(self) -> None:
        if self._interrupted.done():
            completed_count, cells = len(self._reports) - 1, self._plan.cells
            raise UserError(
                f"interrupted after {completed_count} of {format_count(len(cells), 'run')}" if cells else "interrupted"
            )

    async def _log_output_tail(self, output: IO[bytes]) -> None:
        output.seek(max(0, output.seek(0, os.SEEK_END) - _MAX_OUTPUT_TAIL_BYTES))
        lines = (await self._observer.mask_text(output.read().decode(errors="replace"))).splitlines()[
            -_MAX_OUTPUT_TAIL_LINES:
        ]
        if lines:
            self._log("\n  | ".join(["the command's last lines:", *(line[:500] for line in lines)]))
