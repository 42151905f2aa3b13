"""Discovers every Rule and tracker in the modules of this package."""

import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from types import ModuleType

from mcp_audit import rules as package
from mcp_audit.rules.rule import Check, Rule


@dataclass(frozen=True)
class RuleSet:
    rules: dict[str, Rule]
    trackers: tuple[Check, ...]

    def merge_modules(self, modules: Iterable[ModuleType]) -> RuleSet:
        """Return a copy with the rules and trackers of `modules` added. Raise ValueError for a duplicate rule ID."""
        rules, trackers = dict(self.rules), list(self.trackers)
        for module in modules:
            for value in vars(module).values():
                if isinstance(value, Rule) and rules.setdefault(value.id, value) is not value:
                    raise ValueError(f"there are two rules called {value.id}")
                if isinstance(value, Check) and value not in trackers:
                    trackers.append(value)
        return RuleSet(rules, tuple(trackers))

    def list_checks(self) -> list[Check]:
        """Return the trackers, then the checks of each rule after those of the rules in its `unless`."""
        ordered_rules: dict[str, Rule] = {}

        def visit_rule(rule: Rule, ancestor_ids: frozenset[str]) -> None:
            for cause_id in sorted(rule.unless & self.rules.keys() - ancestor_ids - ordered_rules.keys()):
                visit_rule(self.rules[cause_id], ancestor_ids | {rule.id})
            ordered_rules.setdefault(rule.id, rule)

        for rule in self.rules.values():
            visit_rule(rule, frozenset())
        return [*self.trackers, *(check for rule in ordered_rules.values() for check in rule.checks)]


@cache
def load_built_in_rules() -> RuleSet:
    module_names = sorted(
        module_info.name for module_info in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    )
    return RuleSet({}, ()).merge_modules(importlib.import_module(name) for name in module_names)
