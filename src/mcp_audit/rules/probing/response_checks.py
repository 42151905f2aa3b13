"""Helpers that check the response to a request, whether a JSON-RPC response or an HTTP error without one."""

import re
from collections.abc import Callable
from copy import replace
from functools import wraps
from typing import Any, Final

from mcp_audit.config.severity import Severity
from mcp_audit.observations.types import Party
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.rules import ANY_REVISION, Call, Exchange, Message, Rule, Verdict, Violation, on, rule, show
from mcp_audit.wire.error_codes import HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION
from mcp_audit.wire.jsonrpc import ERROR, RESPONSE_KINDS, RESULT, Envelope

# A server returns these before it dispatches the request.
PRECONDITION_ERRORS: Final = (HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION)

# These statuses precede request processing or come from a gateway, so they do not show how the server handles it.
UNEVALUATED_STATUSES: Final = frozenset(
    {0, *on.REDIRECT_STATUSES, 401, 402, 403, 407, 408, 413, 429, 431, 502, 503, 504}
)
EVALUATED_STATUSES: Final = frozenset(range(200, 520)) - UNEVALUATED_STATUSES
REJECTION_STATUSES: Final = EVALUATED_STATUSES - set(on.SUCCESS_STATUSES)

_NO_RESPONSE: Final = Envelope(None)

type ResponseCheck = Callable[[Call, Envelope], Verdict]


def response_rule(
    id: str, severity: Severity, party: Party | None, *, method: str | tuple[str, ...] | None = None, **options: Any
) -> Callable[[ResponseCheck], Rule]:
    """Like `rule`, for a function of a call and its response. For an HTTP error without JSON-RPC, it is empty."""
    methods = (method,) if isinstance(method, str) else method

    def create_rule(check_response: ResponseCheck) -> Rule:
        @wraps(check_response)
        def _check_message(message: Message) -> Verdict:
            call = message.call
            if (
                call is None
                or message.is_duplicate
                or (call.exchange.status >= 300 and call.exchange.status not in REJECTION_STATUSES)
            ):
                return None
            return check_response(call, message)

        def _check_http_error(exchange: Exchange) -> Verdict:
            if (
                len(exchange.calls) != 1
                or exchange.has_gap
                or not (exchange.server_end and exchange.server_end.is_clean)
            ):
                return None
            call = exchange.calls[0]
            if call.response is not None or (methods and call.method not in methods):
                return None
            return check_response(call, exchange.response_messages[0] if exchange.response_messages else _NO_RESPONSE)

        target_rule = rule(
            id, severity, party, on.message(sender=party, kind=RESPONSE_KINDS, method=methods), **options
        )(_check_message)
        target_rule.register_check(on.end(role="call", status=REJECTION_STATUSES))(_check_http_error)
        return target_rule

    return create_rule


def include_unknown_revision(target_rule: Rule) -> Rule:
    """Also apply `target_rule` to traffic with no known revision, such as a request for a nonexistent version."""
    target_rule.checks[:] = [replace(check, revisions=(*target_rule.revisions, None)) for check in target_rule.checks]
    return target_rule


def apply_to_all_revisions(target_rule: Rule) -> Rule:
    """Apply `target_rule` to every revision, to check how a 2026-07-28 server handles earlier clients."""
    target_rule.checks[:] = [replace(check, revisions=ANY_REVISION) for check in target_rule.checks]
    return target_rule


def get_error_code(response: Envelope) -> object:
    return response.error.get("code")


def error_message_matches(response: Envelope, pattern: re.Pattern[str]) -> bool:
    """Return whether the error message matches `pattern`, which identifies the cause without a probe intent."""
    text = response.error.get("message")
    return type(text) is str and pattern.search(text[:200]) is not None


def is_handled_as_stateless(call: Call, response: Envelope) -> bool:
    """Return whether the server handled `call` under 2026-07-28. An older server's result has no resultType."""
    exchange = call.exchange
    return (
        exchange.is_stateless
        and exchange.server.is_stateless
        and (response.kind != RESULT or "resultType" in response.result)
    )


def is_completed(response: Envelope) -> bool:
    """Return whether `response` is a final success: not an error, an input request or a task."""
    result = response.result
    is_final = result.get("resultType", "complete") == "complete" and "task" not in result
    return response.kind == RESULT and is_final and result.get("isError") is not True


def make_response_violation(
    subject: str, call: Call, response: Envelope, expected: str, group: str = "", spec: str = ""
) -> Violation:
    """Return a violation stating that `subject`, a description of the request, got `response`, not `expected`."""
    if response.kind == RESULT:
        actual = "a result with isError" if response.result.get("isError") is True else "a result"
    else:
        actual = f"error {show(get_error_code(response))}" if response.kind == ERROR else "no JSON-RPC error"
    if call.exchange.status and call.exchange.session.transport == HTTP:
        actual = f"HTTP {call.exchange.status} with {actual}"
    return Violation(f"{subject} got {actual}, not {expected}.", call.exchange, group=group, spec=spec)
