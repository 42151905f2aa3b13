"""Connects the observers and the rule criteria to an audit."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from mcp_audit.audit.conformance import headers, input_requests, methods, reconnects, sessions, stateless, streams  # noqa: F401
from mcp_audit.audit.conformance.observer import OBSERVERS, Observer
from mcp_audit.audit.conformance.results import SKIPPED, SUCCESS, CheckResult, CheckStatus, Results
from mcp_audit.audit.conformance.table import CHECKS_BY_RULE, SUITE_CHECKS
from mcp_audit.audit.engine import Audit
from mcp_audit.audit.findings import Finding
from mcp_audit.observations.types import CLIENT
from mcp_audit.protocol.model import Exchange, Subject
from mcp_audit.rules import Verdict

# One of these is recorded for any client other than the probe.
_CLIENT_PRESENCE_CHECKS = frozenset({"mcp-client-initialization", "sep-2575-client-populates-meta"})


class SuiteEvaluator:
    """Create it before `audit` gets an observation. Severity overrides and baselines do not affect its results."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._results = Results()
        self._statuses_by_finding: dict[Finding, set[tuple[str, CheckStatus]]] = {}
        audit.findings.withdrawal_listeners.append(self._on_withdrawal)
        audit.findings.listeners.append(self._on_violation)
        for observer in OBSERVERS:
            audit.add_listener(observer.hook, self._bind_observer(observer), observer.revisions)

    def _bind_observer(self, observer: Observer) -> Callable[[Any], Verdict]:
        function, results = observer.function, self._results

        @wraps(function)  # copies its preconditions
        def run_observer(subject: Subject) -> Verdict:
            is_altered = (subject if type(subject) is Exchange else subject.exchange).is_altered
            return None if is_altered else function(subject, results)

        return run_observer

    def _on_violation(self, finding: Finding, subject: Subject) -> None:
        for check in CHECKS_BY_RULE.get(finding.rule.id, ()):
            for criterion in check.criteria:
                if criterion.rule == finding.rule.id and (criterion.condition is None or criterion.condition(subject)):
                    self._statuses_by_finding.setdefault(finding, set()).add((check.id, criterion.status))

    def _on_withdrawal(self, finding: Finding, exchange: Exchange) -> None:
        if not finding.count:
            self._statuses_by_finding.pop(finding, None)

    def get_results(self) -> list[CheckResult]:
        """Return the results of the checks that the traffic has exercised so far, in table order."""
        audit, results = self._audit, Results()
        for finding in audit.findings.get_active_findings():
            for check_id, status in self._statuses_by_finding.get(finding, ()):
                results.record_status(check_id, status, "" if status == SUCCESS else finding.message)
        for result in self._results.list_results():
            results.add_result(result)
        has_client = not _CLIENT_PRESENCE_CHECKS.isdisjoint(results.by_id)
        passed_rules = {rule.id for rule in audit.passed_rules if has_client or rule.party != CLIENT}
        unreported_rules = audit.ignored_rule_ids | audit.internal_errors.keys()
        for check in SUITE_CHECKS.values():
            if any(criterion.success_on_pass and criterion.rule in passed_rules for criterion in check.criteria):
                results.record_status(check.id, SUCCESS)
            rule_id = next((criterion.rule for criterion in check.criteria if criterion.rule in unreported_rules), None)
            if rule_id and check.id in results.by_id and results.by_id[check.id].status == SUCCESS:
                message = f"The status depends on the rule {rule_id}, which is ignored or raised an error."
                results.by_id[check.id] = CheckResult(check.id, SKIPPED, message)
        return [results.by_id[check_id] for check_id in SUITE_CHECKS if check_id in results.by_id]
