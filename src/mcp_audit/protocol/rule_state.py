"""The state that rules keep for a session, a server or the whole audit: one instance of each class."""

from typing import Any, Protocol, cast


class StateGetter(Protocol):
    def __call__[S](self, kind: type[S], /) -> S:
        """Return the owner's instance of `kind`, created on first use. Rules must keep that state bounded."""


class _Instances(dict[type, Any]):
    __slots__ = ()

    def __missing__(self, kind: type) -> Any:
        instance = self[kind] = kind()
        return instance


def create_state_getter() -> StateGetter:
    """Return a built-in method, which costs a fraction of a Python method. Each call makes several lookups."""
    return cast(StateGetter, _Instances().__getitem__)
