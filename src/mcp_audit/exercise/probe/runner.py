"""Runs a probe: discovery, the scenarios, and cleanup, which also runs after an error or an interrupt."""

import asyncio
import os
import signal
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from mcp_audit.audit.factory import create_audit
from mcp_audit.capture.recording import Recorder
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.exercise.probe.attribution import NONEXISTENT_VERSION_SCENARIO, current_scenario
from mcp_audit.exercise.probe.budget import Budget, HaltError, InconclusiveError, SkipError
from mcp_audit.exercise.probe.context import ProbeContext
from mcp_audit.exercise.probe.discovery import discover_server
from mcp_audit.exercise.probe.oauth.anonymous_audit import audit_discovery
from mcp_audit.exercise.probe.oauth.options import LoginOptions, OAuthError
from mcp_audit.exercise.probe.results import ScenarioOutcome, add_scenario_results, select_current_revisions
from mcp_audit.exercise.probe.scenario import (
    TRANSPORT_NAMES,
    NamedCall,
    ProbeState,
    Scenario,
    ScenarioRun,
    run_concurrently,
)
from mcp_audit.exercise.probe.target import TOKEN_VARIABLE, Target
from mcp_audit.observations.types import Stop, Tick
from mcp_audit.privacy.credentials import find_header_secrets
from mcp_audit.privacy.process_secrets import find_named_secrets
from mcp_audit.privacy.searchable_secrets import is_searchable_field_value
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.model import Report
from mcp_audit.rules.quoting import truncate_text

_MAX_CONCURRENT_SCENARIOS = 6
_CLEANUP_SECONDS = 5.0
_TICK_SECONDS = 0.2
_MISSING_CALL_REASON = "it calls a tool: name one with --call TOOL [--args JSON]"


@dataclass(frozen=True, slots=True)
class ProbePlan:
    target: Target
    scenarios: Sequence[Scenario]
    revisions: Sequence[str] = ()  # from --revision
    call: NamedCall | None = None
    timeout: float = 10.0
    max_time: float = 120.0
    named_scenarios: Collection[str] = ()  # as given to --scenario; only an exact name enables one with a risk
    login: LoginOptions | None = None


def run_probe(plan: ProbePlan, settings: Settings, format: str, log: Callable[[str], None]) -> Report:
    """Run `plan` and return the report. Raise UserError if the server cannot be probed."""
    deadlines = replace(settings.deadlines, response=plan.timeout)
    settings = settings.model_copy(update={"deadlines": deadlines})
    audit = create_audit(settings)
    # Any header or query parameter from the user may be a secret, regardless of its name.
    query_values = (value for _, value in plan.target.url.params.multi_items() if is_searchable_field_value(value))
    for value in (*plan.target.headers.values(), *query_values):
        audit.masker.learn_headers({"authorization": value})
    for value in _find_command_secrets(plan.target.command):
        audit.masker.learn_headers({"authorization": value})
    reporter = Reporter(audit, settings, format=format)
    recorder = Recorder(audit, settings, log) if settings.record else None
    runner = _Runner(ProbeState(ProbeContext(plan.target, audit, Budget(plan.timeout)), plan.call), plan, log)
    try:
        incomplete_reason = asyncio.run(runner.run_and_clean_up(recorder.flush if recorder else lambda: None))
    except UserError as error:  # it may quote the server
        raise UserError(
            truncate_text(audit.masker.mask_text(str(error), find_header_secrets(plan.target.headers)), 700)
        ) from None
    finally:
        if recorder is not None:
            recorder.close()
    for check, reason in runner.list_skipped():
        reporter.add_skipped_check(check, reason)
    report = reporter.build_report()
    add_scenario_results(report, runner.get_outcomes(), runner.probe.context.attribution, runner.probe.revisions)
    return report.model_copy(update={"incomplete": audit.masker.mask_text(incomplete_reason) or report.incomplete})


def _find_command_secrets(command: Sequence[str]) -> list[str]:
    """Return the values of secret options and environment variables, which a stdio server may write to stderr."""
    if not command:
        return []
    return list(filter(is_searchable_field_value, find_named_secrets(os.environ, command)))


@dataclass(slots=True)
class _Runner:
    probe: ProbeState
    plan: ProbePlan
    log: Callable[[str], None]
    # Maps (scenario name, reason) to the skipped revisions; an empty list means all revisions.
    skipped: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    _completed_revisions: dict[str, list[str]] = field(default_factory=dict)  # by scenario name
    _inconclusive_names: set[str] = field(default_factory=set)
    _inconclusive_reason: str = ""  # of the first scenario that was skipped for lack of a response or of time
    _authorization_failure: str = ""  # why no scenario could run, for a protected server

    async def run_and_clean_up(self, on_tick: Callable[[], None]) -> str:
        """Return why the probe is incomplete, or "". Raise UserError if the server cannot be probed."""
        context, loop, max_seconds = self.probe.context, asyncio.get_running_loop(), self.plan.max_time
        budget = context.budget

        async def run_after_login() -> None:
            if not await self._log_in():
                return
            timer = loop.call_later(
                max_seconds, stop_probe, f"it reached its limit of {max_seconds:g} s (--max-time allows more)"
            )
            try:
                if await self._discover_server():
                    await self._run_scenarios()
                if self._lacks_token():
                    await audit_discovery(context)
            finally:
                timer.cancel()

        task = asyncio.create_task(run_after_login())

        def stop_probe(reason: str) -> None:
            if not task.done() and not task.cancelling():
                budget.record_halt(reason)
                task.cancel()

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            with suppress(NotImplementedError, RuntimeError):  # on Windows, or in a thread
                loop.add_signal_handler(signal_number, stop_probe, "it was interrupted")
        try:
            while not (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                context.emit_observation(Tick)
                on_tick()
        finally:
            stop_probe("it was interrupted")
            await self._close_clients()
        with suppress(HaltError, asyncio.CancelledError):
            task.result()
        if self._authorization_failure:
            self.skipped |= {
                (scenario.name, "it needs an accepted token"): []
                for scenario in self.plan.scenarios
                if self.probe.transport in scenario.transports
            }
            return self._authorization_failure
        if not self.probe.revisions:
            raise UserError(f"cannot probe {context.target.name}: {budget.halt_reason}")
        if budget.halt_reason:
            reported_names = self._completed_revisions.keys() | {name for name, _ in self.skipped}
            self.skipped |= {
                (scenario.name, "the probe stopped early"): []
                for scenario in self.plan.scenarios
                if scenario.name not in reported_names and self.probe.transport in scenario.transports
            }
        return (
            budget.halt_reason
            or self._inconclusive_reason
            or ("" if self._completed_revisions else "every scenario was skipped")
        )

    def list_skipped(self) -> list[tuple[str, str]]:
        """Return the name of each skipped scenario, with the reason."""
        return [
            (f"{name} ({', '.join(revisions)})" if name in self._completed_revisions and revisions else name, reason)
            for (name, reason), revisions in self.skipped.items()
        ]

    def get_outcomes(self) -> dict[str, ScenarioOutcome]:
        """Return the outcome of each scenario that ran or is listed as skipped, in execution order."""
        reasons = {name: self.probe.context.mask_text(reason) for name, reason in self.skipped}
        return {
            name: ScenarioOutcome(
                self._completed_revisions.get(name, []), reasons.get(name, ""), name in self._inconclusive_names
            )
            for name in (scenario.name for scenario in self.plan.scenarios)
            if name in self._completed_revisions or name in reasons
        }

    def _record_inconclusive(self, scenario: Scenario, reason: str) -> None:
        self._inconclusive_names.add(scenario.name)
        self._inconclusive_reason = self._inconclusive_reason or reason

    async def _log_in(self) -> bool:
        """Log in if the plan says so. Return False if that failed."""
        if self.plan.login is not None:
            from mcp_audit.exercise.probe.oauth.login import log_in  # imports authlib

            try:
                await log_in(self.probe, self.plan.login, self.log)
            except OAuthError as error:
                self._authorization_failure = f"the login failed: {error}"
        return not self._authorization_failure

    def _lacks_token(self) -> bool:
        context = self.probe.context
        return context.challenge is not None and "authorization" not in context.target.headers

    async def _discover_server(self) -> bool:
        """Return False if the server rejects the probe and its OAuth traffic is to be reported."""
        context = self.probe.context
        self.probe.opens_with_nonexistent_version = (
            context.is_stdio
            and not self.plan.revisions
            and any(scenario.name == NONEXISTENT_VERSION_SCENARIO for scenario in self.plan.scenarios)
        )
        try:
            await discover_server(self.probe)
        except (SkipError, UserError) as error:
            if self._lacks_token() and (isinstance(error, SkipError) or not self.probe.revisions):
                self._authorization_failure = (
                    "the server needs authorization (HTTP 401), so only its challenge and OAuth metadata were "
                    f"audited: use --login, set {TOKEN_VARIABLE}, or pass --header 'Name: value'"
                )
            elif context.token_source is not None and not self.probe.revisions:
                self._authorization_failure = f"the login succeeded, but {error}"
            elif isinstance(error, SkipError):
                raise UserError(f"cannot probe {context.target.name}: {error}") from error
            else:
                raise
        return not self._authorization_failure

    async def _run_scenarios(self) -> None:
        probe = self.probe
        transport = TRANSPORT_NAMES[probe.transport]
        probe.context.audit_context.add_note(f"The server supports {', '.join(probe.revisions)} over {transport}.")
        if self.plan.revisions and set(self.plan.revisions).isdisjoint(probe.revisions):
            raise UserError(
                f"the server does not support {', '.join(self.plan.revisions)}, only {', '.join(probe.revisions)}"
            )
        planned_runs = [
            (scenario, revision) for scenario in self.plan.scenarios for revision in self._select_revisions(scenario)
        ]
        for name, risk in {
            scenario.name: risk for scenario, revision in planned_runs if (risk := self._get_risk(scenario, revision))
        }.items():
            warning = f"{name} was named with --scenario, and can affect other clients: {risk}."
            self.log(warning)
            probe.context.audit_context.add_note(warning)
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_SCENARIOS)

        async def run_with_semaphore(scenario: Scenario, revision: str) -> None:
            async with semaphore:
                await self._run_scenario(scenario, revision)

        concurrent_runs = []
        for scenario, revision in planned_runs:
            if scenario.is_concurrent and not probe.context.is_stdio:  # there, each would need another process
                concurrent_runs.append((scenario, revision))
            else:
                await self._run_scenario(scenario, revision)
        await run_concurrently(*(run_with_semaphore(scenario, revision) for scenario, revision in concurrent_runs))

    def _select_revisions(self, scenario: Scenario) -> list[str]:
        if self.probe.transport not in scenario.transports:
            if self.probe.is_legacy_sse or scenario.name in self.plan.named_scenarios:
                required = " or ".join(TRANSPORT_NAMES[transport] for transport in scenario.transports)
                reason = f"it requires {required}, and the server uses {TRANSPORT_NAMES[self.probe.transport]}"
                self.skipped[scenario.name, reason] = []
            return []
        supported = [revision for revision in self.probe.revisions if revision in scenario.revisions]
        selected = [revision for revision in supported if not self.plan.revisions or revision in self.plan.revisions]
        undetermined = self.probe.undetermined_revisions.difference(self.probe.revisions)
        undetermined &= set(scenario.revisions) & set(self.plan.revisions or scenario.revisions)
        if (
            undetermined
            and (not selected or scenario.should_run_per_revision)
            and (self.probe.call or not scenario.needs_call)
        ):
            revisions = sorted(undetermined)
            reason = (
                f"no response arrived to the request that detects whether the server supports {' or '.join(revisions)}"
            )
            self.skipped[scenario.name, reason] = revisions
            self._record_inconclusive(scenario, reason)
            if not selected:
                return []
        if not supported:
            reason = f"the server does not support {' or '.join(scenario.revisions)}"
        elif not selected:
            reason = "--revision excludes it"
        elif scenario.needs_call and self.probe.call is None:
            reason = _MISSING_CALL_REASON
        elif scenario.should_run_per_revision:
            return self._skip_unnamed_risks(scenario, selected)
        else:
            return self._skip_unnamed_risks(scenario, select_current_revisions(selected))
        self.skipped[scenario.name, reason] = []
        return []

    def _get_risk(self, scenario: Scenario, revision: str) -> str:
        if self.probe.context.is_stdio and not scenario.needs_call:  # the process has no other client
            return ""
        return scenario.risk or ("" if self.probe.is_isolated(revision) else scenario.risk_without_session)

    def _skip_unnamed_risks(self, scenario: Scenario, revisions: list[str]) -> list[str]:
        """Return the `revisions` in which `scenario` may run, and record the others as skipped."""
        allowed = []
        for revision in revisions:
            if (risk := self._get_risk(scenario, revision)) and scenario.name not in self.plan.named_scenarios:
                reason = f"it can affect other clients ({risk}): run it with --scenario {scenario.name}"
                self.skipped.setdefault((scenario.name, reason), []).append(revision)
            else:
                allowed.append(revision)
        return allowed

    async def _run_scenario(self, scenario: Scenario, revision: str) -> None:
        run = ScenarioRun(self.probe, revision, scenario.name)
        with suppress(HaltError), current_scenario.set(scenario.name):
            try:
                await scenario.execute(run)
                self._completed_revisions.setdefault(scenario.name, []).append(revision)
            except SkipError as error:
                self.skipped.setdefault((scenario.name, str(error)), []).append(revision)
                if isinstance(error, InconclusiveError):
                    self._record_inconclusive(scenario, str(error))
                elif run.has_unanswered_request:
                    self._record_inconclusive(scenario, f"{scenario.name} was skipped after a request got no response")
            await run.close()

    async def _close_clients(self) -> None:
        context, clients = self.probe.context, self.probe.clients
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLEANUP_SECONDS):
                await asyncio.gather(*(client.close() for client in clients), return_exceptions=True)
        await asyncio.gather(*(client.transport.close() for client in clients))  # those whose cleanup timed out
        if context.has_shared_session:
            context.audit_context.add_note(
                "The server gives several clients the same session ID, so the probe did not delete it."
            )
        elif context.open_session_count:
            context.audit_context.add_note(
                f"{context.open_session_count} of the probe's sessions could not be deleted, and are left to expire."
            )
        context.emit_observation(Stop)
