"""Decorators that let the engine skip a check function, based on the traits of its subject.

They go directly above the `def`. They never change a verdict: the function must give the same results without them.
"""

from collections.abc import Callable
from typing import Any

from mcp_audit.rules.traits import Trait


def applies_only_if[F](*traits: Trait) -> Callable[[F], F]:
    """Declare that on a subject with none of `traits`, the function returns None and changes no state."""
    return _make_decorator("_applies_only_if", traits)


def fails_only_if[F](*traits: Trait) -> Callable[[F], F]:
    """Declare that on a subject with none of `traits`, the function returns OK or None and changes no state.

    It runs on such subjects only until its rule has passed once. With no `traits`, it never fails. A listener has no
    rule: it may change state on such subjects, until it returns OK to say that they can change nothing more.
    """
    return _make_decorator("_fails_only_if", traits)


def list_preconditions(function: Callable[..., Any], has_passed: bool) -> list[tuple[Trait, ...]]:
    """Return the preconditions of `function`. It need not run unless the subject has one trait of each."""
    attributes = ("_applies_only_if", "_fails_only_if") if has_passed else ("_applies_only_if",)
    return [getattr(function, attribute) for attribute in attributes if hasattr(function, attribute)]


def _make_decorator[F](attribute: str, traits: tuple[Trait, ...]) -> Callable[[F], F]:
    def set_attribute(function: F) -> F:
        setattr(function, attribute, traits)
        return function

    return set_attribute
