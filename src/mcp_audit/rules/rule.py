"""Defines a rule: a function that evaluates one subject, and whose docstring is the rule's documentation."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal, cast

from mcp_audit.config.severity import Severity
from mcp_audit.observations.types import Party
from mcp_audit.protocol.hooks import Hook
from mcp_audit.protocol.model import EventRecord, Subject
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, REVISIONS, STDIO
from mcp_audit.rules.spec_links import make_spec_url

MUST: Final = "error"
SHOULD: Final = "warning"
ADVICE: Final = "advice"

ANY_REVISION: Final = (*REVISIONS, None)  # None matches an unknown revision
ANY_TRANSPORT: Final = (HTTP, LEGACY_SSE, STDIO)

OK: Final = True


class Violation:
    """One violation of a rule. `message` states the observed values; pass text from the traffic through `show`.

    The subject is always evidence; `evidence` adds to it. `party` is needed only where neither the rule nor the
    subject's sender identifies it. Violations of a rule count as one finding unless `group` differs.
    `spec` replaces the rule's link. `fix` replaces the rule's fix; a finding shows that of its first violation.
    `withdraw_if` is polled about once a second and at the end of the audit; once it returns True, the violation no
    longer counts.
    """

    __slots__ = ("evidence", "fix", "group", "message", "party", "severity", "spec", "withdraw_if")

    def __init__(
        self,
        message: str,
        *evidence: Subject | EventRecord | None,
        party: Party | None = None,
        severity: Severity | None = None,
        group: str = "",
        spec: str = "",
        fix: str = "",
        withdraw_if: Callable[[], bool] | None = None,
    ) -> None:
        self.message = message
        self.evidence = evidence
        self.party = party
        self.severity = severity
        self.group = group
        self.spec = spec
        self.fix = fix
        self.withdraw_if = withdraw_if


@dataclass(slots=True)
class Later:
    """A deferred verdict: call `judge` after `seconds`, or, if `at_stop` is set, when the traffic ends earlier."""

    seconds: float
    judge: Callable[[], Verdict]
    at_stop: bool = False


# OK: the rule applied and passed. None: the rule did not apply, or the traffic is inconclusive.
type Verdict = Violation | Later | Literal[True] | None


@dataclass(frozen=True, slots=True)
class Check:
    """A function bound to a hook. If `rule` is None, it is a tracker, which updates state before the rules run."""

    hook: Hook[Any]
    function: Callable[[Any], Verdict]
    revisions: Collection[str | None] = ANY_REVISION
    transports: Collection[str] = ANY_TRANSPORT
    rule: Rule | None = None


@dataclass(eq=False)
class Rule:
    id: str
    severity: Severity
    party: Party | None  # None: the sender of the subject
    revisions: tuple[str | None, ...]
    transports: tuple[str, ...]
    spec: str
    topic: str  # the subpackage that defines the rule
    summary: str
    why: str
    fix: str
    legal: str  # valid traffic that resembles a violation
    severities: Mapping[str, Severity]
    unless: frozenset[str]
    withdrawn_by: str | None
    timed: bool
    despite_faults: bool
    checks: list[Check] = field(default_factory=list)

    def register_check[S](self, hook: Hook[S]) -> Callable[[Callable[[S], Verdict]], Callable[[S], Verdict]]:
        """Return a decorator that registers an additional check of this rule on `hook`."""

        def add_check(function: Callable[[S], Verdict]) -> Callable[[S], Verdict]:
            self.checks.append(Check(hook, function, self.revisions, self.transports, self))
            return function

        return add_check


def rule[S](
    id: str,
    severity: Severity,
    party: Party | None,
    hook: Hook[S],
    *,
    spec: str = "",
    revisions: Collection[str | None] = REVISIONS,
    transports: Collection[str] = ANY_TRANSPORT,
    severities: Mapping[str, Severity] | None = None,
    unless: Collection[str] = (),
    withdrawn_by: str | None = None,
    timed: bool = False,
    despite_faults: bool = False,
) -> Callable[[Callable[[S], Verdict]], Rule]:
    """Return a decorator that builds a Rule from a function documented by a summary, "Why:", "Fix:" and "Legal:".

    spec: a URL, or a page of the MCP specification.
    severities: overrides of `severity`, by revision.
    unless: IDs of rules whose violation in the same exchange suppresses this rule. They run first.
    withdrawn_by: the ID of a rule whose violation on a server withdraws this rule's findings on that server.
    timed: the rule needs the arrival time of each event, which some file formats lack.
    despite_faults: the rule evaluates a client against the delivered traffic, so it applies even after a fault.
    """

    def build_rule(function: Callable[[S], Verdict]) -> Rule:
        summary, *paragraphs = (" ".join(part.split()) for part in (inspect.getdoc(function) or id).split("\n\n"))
        sections = {name: text for name, _, text in (part.partition(": ") for part in paragraphs)}
        new_rule = Rule(
            id=id,
            severity=severity,
            party=party,
            revisions=_to_tuple(revisions),
            transports=_to_tuple(transports),
            spec=make_spec_url(spec),
            topic=function.__module__.split(".")[2] if function.__module__.startswith(__package__) else "custom",
            summary=summary,
            why=sections.get("Why", ""),
            fix=sections.get("Fix", ""),
            legal=sections.get("Legal", ""),
            severities=severities or {},
            unless=frozenset(_to_tuple(unless)),
            withdrawn_by=withdrawn_by,
            timed=timed,
            despite_faults=despite_faults,
        )
        new_rule.register_check(hook)(function)
        return new_rule

    return build_rule


def track[S](
    hook: Hook[S], *, revisions: Collection[str | None] = ANY_REVISION, transports: Collection[str] = ANY_TRANSPORT
) -> Callable[[Callable[[S], None]], Check]:
    """Return a decorator for a tracker: a function that updates state for rules and returns no verdict."""
    return lambda function: Check(hook, function, _to_tuple(revisions), _to_tuple(transports))


def _to_tuple[V](values: Collection[V]) -> tuple[V, ...]:
    """Return `values` as a tuple. A string is one value, not a sequence of characters."""
    return cast(tuple[V], (values,)) if isinstance(values, str) else tuple(values)
