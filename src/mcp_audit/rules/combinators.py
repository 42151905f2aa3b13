"""Helpers that combine verdicts and register a rule on additional hooks."""

from collections.abc import Callable, Iterable

from mcp_audit.protocol.hooks import Hook
from mcp_audit.protocol.model import Message
from mcp_audit.rules.rule import ANY_REVISION, Check, Rule, Verdict, Violation


def get_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the first Violation in `verdicts`, or else the first verdict that is not None."""
    worst_verdict: Verdict = None
    for verdict in verdicts:
        if isinstance(verdict, Violation):
            return verdict
        worst_verdict = worst_verdict or verdict
    return worst_verdict


def add_hook(hook: Hook[Message]) -> Callable[[Rule], Rule]:
    """Return a decorator that also runs a rule's check function on `hook`."""

    def add_check(rule: Rule) -> Rule:
        rule.register_check(hook)(rule.checks[0].function)
        return rule

    return add_check


def register_check_for_all_revisions[S](rule: Rule, hook: Hook[S]) -> Callable[[Callable[[S], Verdict]], None]:
    """Return a decorator like `rule.also` whose check runs in every revision, including an unknown revision."""
    return lambda function: rule.checks.append(Check(hook, function, ANY_REVISION, rule.transports, rule))
