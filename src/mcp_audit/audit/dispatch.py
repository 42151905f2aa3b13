"""Selects the checks for a subject: first by its topic, then by its traits."""

from collections.abc import Callable, Hashable
from typing import Any

from mcp_audit.rules.preconditions import list_preconditions
from mcp_audit.rules.rule import Check, Rule, Verdict
from mcp_audit.rules.traits import TRAITS_BY_HOOK, Trait

_MAX_CACHED_TOPICS = 20_000
_MAX_CACHED_SELECTIONS = 5_000

type Topic = tuple[Hashable, ...]
type Handler = Callable[[Any], Verdict]
type Handlers = tuple[tuple[Handler, Rule | None], ...]


class Route:
    """The checks of one topic. `get_traits` is None if none of them has a precondition."""

    __slots__ = ("checks", "get_traits", "handlers_by_traits", "trait_types")

    def __init__(self, hook_name: str, checks: list[Check]) -> None:
        self.checks = checks
        trait_types, get_traits = TRAITS_BY_HOOK.get(hook_name, ((), None))
        self.trait_types: tuple[type[Trait], ...] = trait_types
        has_preconditions = any(list_preconditions(check.function, has_passed=True) for check in checks)
        self.get_traits = get_traits if has_preconditions else None
        self.handlers_by_traits: dict[int, Handlers] = {}


class CheckSelector:
    """Caches each selection. The engine reads `routes` directly, and calls `select_handlers` on a miss."""

    def __init__(self, checks: list[Check], passed_rules: set[Rule]) -> None:
        self.routes: dict[Topic, Route] = {}
        self._checks = checks
        self._passed_rules = passed_rules
        self._passed_listeners: set[Handler] = set()
        self._selection_routes: list[Route] = []  # one item for each cached selection

    def add_check(self, check: Check) -> None:
        self._checks.append(check)
        self.routes.clear()

    def mark_rule_passed(self, rule: Rule) -> None:
        """Add `rule` to the passed rules, which activates its `fails_only_if` preconditions."""
        if rule not in self._passed_rules:
            self._passed_rules.add(rule)
            self._clear_selections()

    def mark_listener_passed(self, listener: Handler) -> None:
        if listener not in self._passed_listeners:
            self._passed_listeners.add(listener)
            self._clear_selections()

    def select_handlers(self, topic: Topic, subject: object) -> Handlers:
        route = self.routes.get(topic) or self._create_route(topic)
        traits = route.get_traits(subject) if route.get_traits else 0
        if len(self._selection_routes) >= _MAX_CACHED_SELECTIONS:
            self._clear_selections()
        self._selection_routes.append(route)
        handlers = route.handlers_by_traits[traits] = tuple(
            (check.function, check.rule) for check in route.checks if self._must_run(check, route, traits)
        )
        return handlers

    def _create_route(self, topic: Topic) -> Route:
        if len(self.routes) >= _MAX_CACHED_TOPICS:
            self.routes.clear()
        name, revision, transport, *details = topic
        checks = [
            check
            for check in self._checks
            if check.hook.matches(name, details) and revision in check.revisions and transport in check.transports
        ]
        route = self.routes[topic] = Route(str(name), checks)
        return route

    def _must_run(self, check: Check, route: Route, traits: int) -> bool:
        has_passed = check.rule in self._passed_rules or check.function in self._passed_listeners
        # A function may be registered on several hooks. A trait that this hook does not compute counts as present.
        return all(
            any(type(trait) not in route.trait_types or trait & traits for trait in precondition)
            for precondition in list_preconditions(check.function, has_passed)
        )

    def _clear_selections(self) -> None:
        for route in self._selection_routes:
            route.handlers_by_traits.clear()
        self._selection_routes.clear()
