"""Pings."""

from mcp_audit.observations.types import ORDINARY_INTENTS
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS
from mcp_audit.rules import MUST, OK, Call, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.jsonrpc.history import MALFORMED_MESSAGE_RULES, PEER
from mcp_audit.rules.jsonrpc.timeouts import is_overdue
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS, RESULT

_EMPTY_RESULT_KEYS = {"_meta", "resultType"}  # SDKs that also support 2026-07-28 may add `resultType` to every result


@rule(
    "ping-reply-wrong",
    MUST,
    None,
    on.message(kind=RESPONSE_KINDS, method="ping"),
    revisions=HANDSHAKE_REVISIONS,
    spec="2025-11-25/basic/utilities/ping#behavior-requirements",
    unless=[
        *MALFORMED_MESSAGE_RULES,
        "params-schema-invalid",
        "request-id-reused",
        "response-id-unknown",
        "error-id-missing",
        "sse-stream-broken",
    ],
)
def check_ping_reply_wrong(message: Message) -> Verdict:
    """A ping promptly gets an empty result.

    Why: The sender treats any other response as a dead connection, and may close it.

    Fix: Respond to `ping` with `"result": {}`, regardless of the capabilities.

    Legal: `_meta` in the result, a late response, shutdown, an HTTP rejection, and 2026-07-28, which has no ping.
    """
    call = message.call
    if call is None or message.is_duplicate:
        return None
    if message.kind == RESULT:
        if message.result.keys() <= _EMPTY_RESULT_KEYS:
            return OK
        return Violation(f"A ping was answered with {show(message.result)}, not an empty result.", call)
    if (
        message.exchange.status >= 300
        or message.session.is_terminated
        or call.exchange.request.intent not in ORDINARY_INTENTS
    ):
        return None
    return Violation(f"A ping was answered with the error {show(message.error.get('code'))}.", call)


@check_ping_reply_wrong.register_check(on.waiting(method="ping"))
def _check_ping_overdue(call: Call) -> Verdict:
    if not is_overdue(call):
        return None
    deadline = call.exchange.context.deadlines.response
    return Violation(
        f"A ping had no response after {deadline:g} s.",
        party=PEER[call.sender],
        withdraw_if=lambda: call.response is not None,
    )
