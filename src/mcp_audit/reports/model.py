"""The report model. All its text is masked; each format applies its own escaping.

The field names are the keys of the JSON report, and the docstrings are the descriptions in its published schema.
"""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, computed_field

from mcp_audit import __version__
from mcp_audit.audit.call_statistics import StatisticsRow
from mcp_audit.audit.conformance.results import CheckResult
from mcp_audit.audit.evidence import Evidence
from mcp_audit.audit.outcomes import OutcomeKind
from mcp_audit.config.severity import FailOn, Severity
from mcp_audit.observations.types import Party
from mcp_audit.protocol.model import CallStatus
from mcp_audit.reports.login_model import LoginAttempt
from mcp_audit.reports.scenario_model import ScenarioResult
from mcp_audit.reports.timeline_buffer import TimelineRows
from mcp_audit.reports.verdict import Verdict, get_verdict

type Status = Literal["passed", "failed", "not-observed"]


RECORDING_CHECK = "the rest of the recording"  # `Skipped.check` for a recording that ends before its run does


class _Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class Finding(_Model):
    """Violations of one rule by one party on one server."""

    rule: str
    severity: Severity
    party: Party
    count: int
    message: str
    """The description of the first violation, with its values."""
    why: str
    fix: str
    spec: str
    server: str
    group: str
    """Distinguishes findings of the same rule, for example by tool name."""
    revision: str | None
    first_at: float
    last_at: float
    known: bool = False
    """True if the finding is in the baseline. A known finding does not fail the run."""
    scenarios: list[str] = []
    """In a probe: the scenarios that drew the finding, or `discovery` for the requests outside them."""
    older_revision_only: bool = False
    """In a probe: true if the finding occurred neither in 2026-07-28 nor in the server's newest earlier revision."""
    evidence: list[Evidence]
    """Masked excerpts of the first few violations."""


class RuleStatus(_Model):
    rule: str
    status: Status
    """`passed` only if traffic that the rule applies to was observed."""
    summary: str
    spec: str
    conformance: list[str]
    """The matching checks of the official conformance suite."""


class FaultOutcome(_Model):
    """The most severe outcome of one fault."""

    fault: str
    outcome: OutcomeKind
    detail: str
    party: Party | None = None
    """The party at fault, if the traffic identifies it."""
    failed: bool = False
    """True for wrong data, a hang or a rejected resume request. A failed outcome fails the run."""
    fired: int = 0
    scenario: str | None = None
    """In a sweep: the row of the matrix."""
    target: str | None = None
    """In a sweep: the call that the fault was injected into, which is the column of the matrix."""
    repeat: str | None = None
    """In a sweep: the command that repeats this run."""


class IncompleteCall(_Model):
    """A call that got an HTTP error, lost its stream, or is still pending."""

    method: str
    tool: str | None = None
    id: str
    session: str
    fate: CallStatus
    detail: str
    faulted: bool = False
    """True if an injected fault affected the call. The fault's outcome then describes the result."""


class Skipped(_Model):
    """A check that the probe or the sweep skipped, or the missing remainder of a truncated recording."""

    check: str
    reason: str


class ServerVerdict(_Model):
    """The verdict on the traffic of one server."""

    server: str
    """As in its findings."""
    name: str
    """Its name in the client's configuration, or empty."""
    verdict: Verdict


class Change(_Model):
    """A difference between two captures, or between a capture and its replay."""

    name: str
    """The tool, prompt, resource, capability, revision, method or rule."""
    kind: str
    breaking: bool
    """True if a caller that worked before may now fail. A breaking change fails the run."""
    message: str
    server: str = ""
    """Empty unless the captures have several servers."""


class Totals(_Model):
    exchanges: int = 0
    sessions: int = 0
    calls: int = 0
    messages: int = 0


class Report(_Model):
    """The result of an audit. Times are seconds since the epoch. Fields may be added within a format version."""

    format_version: Literal[1] = 1
    tool_version: str = __version__
    fail_on: FailOn = "error"
    started: float | None = None
    ended: float | None = None
    totals: Totals = Totals()
    servers: list[ServerVerdict] = []
    """Empty unless there are several servers. A sweep has none."""
    findings: list[Finding] = []
    """Sorted by severity, most severe first."""
    changes: list[Change] | None = None
    """Only `diff` and `replay` have them. Breaking changes come first."""
    rules: list[RuleStatus] = []
    suite_checks: list[CheckResult] = []
    """The checks of the official conformance suite that the traffic exercised, by the suite's criteria."""
    faults: list[FaultOutcome] = []
    calls: list[IncompleteCall] = []
    calls_omitted: int = 0
    """The number of calls omitted from `calls`."""
    statistics: list[StatisticsRow] = []
    """For each server, method and tool. Percentiles are exact up to 1,000 calls, and within 1% beyond that. After a
    sweep or a restart of the audit process, they are upper bounds."""
    logins: list[LoginAttempt] = []
    """OAuth logins, refreshes and step-ups, oldest first."""
    logins_omitted: int = 0
    """The number of logins omitted from `logins`. Completed ones are omitted first."""
    scenarios: list[ScenarioResult] = []
    """Only `probe` has them. Scenarios for another transport are omitted unless they are listed as skipped."""
    skipped: list[Skipped] = []
    incomplete: str = ""
    """The reason why the audit is incomplete, or empty. An incomplete report never passes."""
    command_failure: str = ""
    """How the command under `run` ended, if it failed. Such a report never passes."""
    unaudited: dict[str, int] = {}
    """The number of times that traffic was not audited, by reason."""
    notes: list[str] = []
    internal_errors: list[str] = []
    """Bugs in mcp-audit or in a custom rule. They are attributed to neither party, and such a report never passes."""
    # One per run. Only the HTML format renders them.
    timelines: list[InstanceOf[TimelineRows]] = Field([], exclude=True, repr=False)

    @property
    def threshold(self) -> Severity:
        """The lowest severity that fails the verdict. `--fail-on never` affects only the exit status."""
        return "error" if self.fail_on == "never" else self.fail_on

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        verdict = get_verdict(self)
        if reason := next((skipped.reason for skipped in self.skipped if skipped.check == RECORDING_CHECK), None):
            return replace(verdict, summary=f"{verdict.summary}; {reason}")
        return verdict
