"""Runs the rules on a stream of observations."""

import heapq
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, get_args

from mcp_audit.audit.dispatch import CheckSelector
from mcp_audit.audit.findings import FindingAggregator
from mcp_audit.audit.recovery import RecoveryTracker
from mcp_audit.config.limits import Deadlines, Limits
from mcp_audit.config.severity import Severity
from mcp_audit.errors import describe_exception
from mcp_audit.observations.types import (
    CommandExit,
    FaultArmed,
    FaultFired,
    Gap,
    Observation,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
    Stop,
    TokenClaims,
    Unaudited,
)
from mcp_audit.privacy.masking import Masker
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.hooks import Hook
from mcp_audit.protocol.model import Call, Exchange, Subject
from mcp_audit.protocol.oauth.tracker import OAuthTracker
from mcp_audit.protocol.tracker import Tracker
from mcp_audit.rules.registry import RuleSet, load_built_in_rules
from mcp_audit.rules.rule import ANY_REVISION, OK, Check, Later, Rule, Verdict, Violation
from mcp_audit.wire.unaudited import UnauditedReason

_MAX_DEFERRED_CHECKS = 20_000


class Audit:
    """Takes observations in chronological order, ending with a Stop. Performs no I/O; `feed` never raises."""

    def __init__(
        self,
        *,
        rules: RuleSet | None = None,
        limits: Limits | None = None,
        deadlines: Deadlines | None = None,
        masker: Masker | None = None,
        severities: Mapping[str, Severity] | None = None,
        ignore: frozenset[str] = frozenset(),
    ) -> None:
        self.rules = rules or load_built_in_rules()
        self.ignored_rule_ids = ignore
        self.masker = masker or Masker()
        self.context = Context(limits or Limits(), deadlines or Deadlines(), self._dispatch_subject)
        self.findings = FindingAggregator(self.masker, severities or {}, ignore)
        # Each listener receives every MCP observation, unmasked, after the observation has been audited.
        self.observation_listeners: list[Callable[[Observation], None]] = []
        self.tracker = Tracker(self.context, self.observation_listeners)
        self.oauth = OAuthTracker(self.tracker, self.masker, self.observation_listeners)
        self.recovery_tracker = RecoveryTracker(self.tracker, self.oauth, self.findings, self.masker, self.add_listener)
        self.passed_rules: set[Rule] = set()
        self.internal_errors: dict[str, str] = {}  # by rule ID or component name
        self.started_at: float | None = None
        self._selector = CheckSelector(self.rules.list_checks(), self.passed_rules)
        self._routes = self._selector.routes
        self._deferred_checks: list[tuple[float, int, Later, Rule, Subject]] = []
        self._next_sweep_at = self._next_timer_at = -math.inf
        self._is_stopped = False
        self._handlers: dict[type, Callable[[Any], None]] = {
            **dict.fromkeys(get_args(Observation.__value__), self._feed_other),
            **dict.fromkeys((ResponseChunk, ResponseEnd, Gap), self.tracker.feed_response),
            Request: self._feed_request,
            ResponseHead: self._feed_head,
        }

    def add_listener[S](
        self, hook: Hook[S], function: Callable[[S], Verdict], revisions: Collection[str | None] = ANY_REVISION
    ) -> None:
        """Call `function` with each subject that matches `hook` and `revisions`, after the rules have run."""
        self._selector.add_check(Check(hook, function, revisions))

    def feed(self, observation: Observation) -> None:
        self.feed_all((observation,))

    def feed_all(self, observations: Iterable[Observation]) -> None:
        """Only an exception of `observations` itself propagates."""
        context, handlers = self.context, self._handlers
        for observation in observations:
            try:
                t = observation.t
                if t >= self._next_timer_at:
                    self._advance_clock(t)
                if t > context.now:
                    context.now = t
                if not (self.oauth.active_exchanges and self._feed_oauth_response(observation)):
                    handlers[type(observation)](observation)
            except Exception as error:
                self.record_internal_error("the tracker", error)
                if active := self.tracker.http.active_exchanges.get(getattr(observation, "exchange_id", 0)):
                    self.tracker.http.record_gap(UnauditedReason.INTERNAL_ERROR, active)

    def _feed_oauth_response(self, observation: Observation) -> bool:
        return type(observation) is not Request and self.oauth.handle_observation(observation)

    def _feed_request(self, request: Request) -> None:
        self.masker.learn_headers(request.headers, request.url)
        if not self.oauth.handle_request(request):
            self.tracker.feed_request(request)
            self.oauth.track_credentials(request)

    def _feed_head(self, head: ResponseHead) -> None:
        self.masker.learn_headers(head.headers)
        self.tracker.feed_response(head)
        if head.status >= 400 or self.oauth.tokens.pending_requests:
            self.oauth.track_response_head(head)

    def _feed_other(self, observation: Observation) -> None:
        if type(observation) is Stop:
            self._handle_stop()
        elif type(observation) is Unaudited and observation.is_global:
            self.recovery_tracker.finalize_firings()
            self.oauth.restart_tracking(observation.reason)
        elif type(observation) is TokenClaims:
            self.oauth.tokens.add_claims(observation)
        self.tracker.feed_other(observation)
        if type(observation) is FaultArmed or type(observation) is FaultFired or type(observation) is CommandExit:
            self.recovery_tracker.handle_observation(observation)

    def _dispatch_subject(self, topic: tuple[Hashable, ...], subject: Any) -> None:
        try:
            route = self._routes[topic]
            handlers = route.handlers_by_traits[0 if (get_traits := route.get_traits) is None else get_traits(subject)]
        except KeyError:
            handlers = None
        for function, rule in self._selector.select_handlers(topic, subject) if handlers is None else handlers:
            try:
                if (verdict := function(subject)) is None or (verdict is OK and rule in self.passed_rules):
                    continue
                if rule is not None:
                    self._handle_verdict(rule, verdict, subject)
                elif verdict is OK:
                    self._selector.mark_listener_passed(function)
            except Exception as error:
                self.record_internal_error(rule.id if rule else function.__qualname__, error)

    def _handle_verdict(self, rule: Rule, verdict: Verdict, subject: Subject) -> None:
        now = self.context.now
        if verdict is OK:
            self._selector.mark_rule_passed(rule)
        elif isinstance(verdict, Violation):
            if not (isinstance(subject, Call | Exchange) and rule.id in subject.exchange.violated_rule_ids):
                self.findings.add_violation(rule, verdict, subject, now)
        elif isinstance(verdict, Later):
            if len(self._deferred_checks) >= _MAX_DEFERRED_CHECKS:
                self.context.unaudited[UnauditedReason.DEFERRED_CHECK_LIMIT] += 1
                return
            heapq.heappush(
                self._deferred_checks, (now + verdict.seconds, self.context.next_id(), verdict, rule, subject)
            )
            self._next_timer_at = min(self._next_timer_at, now + verdict.seconds)
        elif verdict is not None:
            description = "False" if verdict is False else f"a value of type {type(verdict).__name__}"
            self.internal_errors.setdefault(
                rule.id, f"the check returned {description}, not a Violation, OK, None or Later"
            )

    def _advance_clock(self, t: float) -> None:
        """Run the timers due by `t`, each at its scheduled time, so results do not depend on the tick frequency."""
        if self.started_at is None:
            self.started_at = t
        if self._is_stopped:  # another input file follows, after an unobserved interval
            self._is_stopped = False
            self.recovery_tracker.finalize_firings()
            self.tracker.restart_tracking()
            self.oauth.restart_tracking(UnauditedReason.FILE_TRUNCATED)
        while self._deferred_checks and self._deferred_checks[0][0] <= t:
            due_at, _, later, rule, subject = heapq.heappop(self._deferred_checks)
            self.context.now = max(self.context.now, due_at)
            self._run_deferred_check(later, rule, subject)
        if t >= self._next_sweep_at:
            self.context.now = max(self.context.now, math.floor(t))
            self._next_sweep_at = math.floor(t) + 1
            self.findings.withdraw_violations()
            self.tracker.sweep_open_state()
        self._next_timer_at = min(
            self._next_sweep_at, self._deferred_checks[0][0] if self._deferred_checks else math.inf
        )

    def _handle_stop(self) -> None:
        self.tracker.flush_undecided()
        deferred_checks, self._deferred_checks = sorted(self._deferred_checks), []
        for _, _, later, rule, subject in deferred_checks:
            if later.at_stop:
                self._run_deferred_check(later, rule, subject)
        self._deferred_checks.clear()  # a Later returned at the Stop must not run against the next file
        self.findings.withdraw_violations()
        self._is_stopped, self._next_timer_at = True, -math.inf

    def _run_deferred_check(self, later: Later, rule: Rule, subject: Subject) -> None:
        try:
            self._handle_verdict(rule, later.judge(), subject)
        except Exception as error:
            self.record_internal_error(rule.id, error)

    def record_internal_error(self, component: str, error: Exception) -> None:
        self.internal_errors.setdefault(component, describe_exception(error))
