"""Rules for log messages, which each request must opt in to."""

from dataclasses import dataclass

from mcp_audit.protocol.revisions import META_PREFIX, STDIO
from mcp_audit.rules import MUST, OK, SERVER, Message, Verdict, Violation, on, rule, show, track
from mcp_audit.rules.stateless.clients import STATELESS_REVISIONS, defer_until_revision_known
from mcp_audit.rules.stateless.subscriptions import get_listen_call
from mcp_audit.wire.jsonrpc import NOTIFICATION, RESPONSE_KINDS

_LOG_LEVEL = META_PREFIX + "logLevel"


@dataclass(slots=True)
class _LoggingState:
    """State of a stdio session, whose log messages do not identify their request."""

    last_response_at: float = 0.0  # to a request that set a logLevel


@track(on.message(sender=SERVER, kind=RESPONSE_KINDS), revisions=STATELESS_REVISIONS, transports=[STDIO])
def _track_log_level_response(message: Message) -> None:
    if message.call is not None and _LOG_LEVEL in message.call.request.meta:
        message.session.state(_LoggingState).last_response_at = message.t


@rule(
    "log-not-requested",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=NOTIFICATION, method="notifications/message"),
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/server/utilities/logging#per-request-log-level",
)
def check_log_not_requested(message: Message) -> Verdict:
    """A server sends log messages only for a request that set a logLevel, and never on a subscription.

    Why: The client did not opt in, and may display or store messages intended for the operator.

    Fix: Check `io.modelcontextprotocol/logLevel` in the request's `_meta`. Log anything else to stderr.

    Legal: On stdio, any log message while a request that set a level is running.
    """
    exchange, session = message.exchange, message.session
    if get_listen_call(exchange):
        return Violation(
            "A log message was sent on a subscription.",
            fix="Send a log message on the stream of the request that it concerns.",
        )
    if session.transport == STDIO:
        if any(_LOG_LEVEL in call.request.meta for call in session.calls.values()):
            return OK
        if (
            not session.whole
            or message.t - session.state(_LoggingState).last_response_at <= exchange.context.deadlines.race
        ):
            return None
        return Violation("A log message was sent while no request had set a logLevel.")
    if not exchange.calls:
        return None
    if _LOG_LEVEL in exchange.calls[0].request.meta:
        return OK
    text = f"A log message was sent for {show(exchange.calls[0].method)}, which set no logLevel."
    return defer_until_revision_known(exchange, Violation(text))
