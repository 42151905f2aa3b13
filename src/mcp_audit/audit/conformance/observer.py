"""Observers: functions that apply the suite's criterion to the traffic where no rule has the same criterion."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Final

from mcp_audit.audit.conformance.results import Results
from mcp_audit.observations.types import CLIENT, ORDINARY_INTENTS, SERVER
from mcp_audit.protocol import hooks
from mcp_audit.protocol.model import Call, Exchange, Message
from mcp_audit.rules import Verdict
from mcp_audit.rules.registry import load_built_in_rules
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS, Envelope

# Redirects, authorization and rate limits apply before the request reaches the behaviour under test.
PRECONDITION_STATUSES: Final = frozenset({*hooks.REDIRECT_STATUSES, 401, 402, 403, 407, 408, 413, 429, 431})
ERROR_STATUSES: Final = frozenset(hooks.ERROR_STATUSES) - PRECONDITION_STATUSES

_EMPTY_RESPONSE = Envelope(None)

type ResponseFunction = Callable[[Call, Envelope, Results], None]


@dataclass(frozen=True, slots=True)
class Observer:
    hook: hooks.Hook[Any]
    function: Callable[[Any, Results], Verdict]
    revisions: Collection[str | None]


OBSERVERS: Final[list[Observer]] = []


def observe_hook[S](
    hook: hooks.Hook[S], revisions: Collection[str | None]
) -> Callable[[Callable[[S, Results], Verdict]], Callable[[S, Results], Verdict]]:
    """Register a function for the subjects of `hook` in `revisions`, which are those of the suite's scenario."""

    def register_observer(function: Callable[[S, Results], Verdict]) -> Callable[[S, Results], Verdict]:
        OBSERVERS.append(Observer(hook, function, frozenset(revisions)))
        return function

    return register_observer


def observe_response(
    revisions: Collection[str | None], *methods: str
) -> Callable[[ResponseFunction], ResponseFunction]:
    """Register a function of a client's call and its response, which is empty after an HTTP error without one."""

    def register_observers(function: ResponseFunction) -> ResponseFunction:
        @observe_hook(hooks.message(sender=SERVER, kind=RESPONSE_KINDS, method=methods or None), revisions)
        def on_response(message: Message, results: Results) -> None:
            call = message.call
            if call is not None and not message.is_duplicate and call.exchange.status not in PRECONDITION_STATUSES:
                function(call, message, results)

        @observe_hook(hooks.end(role=("call", "initialize"), status=ERROR_STATUSES), revisions)
        def on_http_error(exchange: Exchange, results: Results) -> None:
            if (
                len(exchange.calls) != 1
                or exchange.has_gap
                or not (exchange.server_end and exchange.server_end.is_clean)
            ):
                return
            call = exchange.calls[0]
            if call.response is None and (not methods or call.method in methods):
                function(
                    call, exchange.response_messages[0] if exchange.response_messages else _EMPTY_RESPONSE, results
                )

        return function

    return register_observers


def is_valid_request(exchange: Exchange) -> bool:
    """Return whether the request is valid for the suite's client, so that a rejection is the server's fault."""
    if exchange.request.intent not in (*ORDINARY_INTENTS, "concurrent") or exchange.session.is_altered:
        return False
    session = exchange.session
    end_times = (session.lost_at, None if exchange.role == "delete" else session.closing_at)
    if any(end_time is not None and end_time < exchange.request.t for end_time in end_times):
        return False
    rules = load_built_in_rules().rules
    return "params-schema-invalid" not in exchange.violated_rule_ids and not any(
        rule_id in rules and rules[rule_id].party == CLIENT and rules[rule_id].severity == "error"
        for rule_id in exchange.violated_rule_ids
    )


def is_from_client_under_test(exchange: Exchange) -> bool:
    """Return False for the probe's requests, and after a fault has changed what the client received."""
    return exchange.request.intent is None and not exchange.session.is_altered


def describe_response(call: Call, response: Envelope) -> str:
    code = response.error.get("code")
    body = "a result" if response.kind == "result" else f"error {code}" if type(code) is int else "no error code"
    return f"The server responded with {f'HTTP {call.exchange.status} and ' if call.exchange.status else ''}{body}."
