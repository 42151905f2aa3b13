"""A server process that exits with calls pending."""

from dataclasses import dataclass

from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.model import NEVER
from mcp_audit.protocol.revisions import STDIO
from mcp_audit.protocol.stdio import USER_SIGNALS
from mcp_audit.rules import (
    ADVICE,
    ANY_REVISION,
    CLIENT,
    MUST,
    OK,
    SERVER,
    Call,
    LifecycleEvent,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.jsonrpc.history import SessionHistory, has_sent_invalid_message
from mcp_audit.rules.probing.intents import AFTER_MALFORMED


@dataclass(slots=True)
class _UserSignal:
    sent_at: float = NEVER  # when the client last sent one of USER_SIGNALS


@track(on.lifecycle_event(kind="signalled"), transports=[STDIO])
def _track_user_signal(signal: LifecycleEvent) -> None:
    if signal.detail in USER_SIGNALS:
        signal.exchange.session.state(_UserSignal).sent_at = signal.t


def _may_be_caused_externally(exit_event: LifecycleEvent) -> bool:
    """Return whether a signal from the client, a closed stdout or an injected fault can explain the exit."""
    session, status = exit_event.exchange.session, exit_event.detail
    signalled_at = session.state(_UserSignal).sent_at
    if signalled_at != NEVER and (
        status in USER_SIGNALS or exit_event.t - signalled_at <= exit_event.exchange.context.deadlines.grace
    ):
        return True
    # A fault ends the server with SIGKILL only. A client that closes its end of stdout causes SIGPIPE.
    return status == "SIGPIPE" or (status == "SIGKILL" and session.state(SessionHistory).is_faulted)


def _is_lost(call: Call, exit_event: LifecycleEvent) -> bool:
    """Return whether the client was provably still waiting for a response to `call` when the server exited."""
    session = call.exchange.session
    if call.sender != CLIENT or call.response is not None or call.cancelled_at is not None:
        return False
    if session.last_gap_at >= call.request.t:  # the unaudited bytes may have held the response
        return False
    if exit_event.detail != "0":
        return True
    # Exit status 0 may be a shutdown by the server, which ends subscriptions and can race with a new request.
    if call.method in SUBSCRIPTION_METHODS or call.request.t >= exit_event.t:
        return False
    return not has_sent_invalid_message(session, SERVER, call.request.t)


@rule(
    "stdio-server-crashed",
    MUST,
    SERVER,
    on.lifecycle_event(kind="exited"),
    revisions=ANY_REVISION,
    transports=[STDIO],
    spec="2026-07-28/basic/transports/stdio#unexpected-termination",
    unless=["cancel-race-mishandled"],
)
def check_stdio_server_crashed(exit_event: LifecycleEvent) -> Verdict:
    """A server does not exit while a call is pending and its stdin is open.

    Why: Every pending call is lost, and the client cannot tell whether a tool ran.

    Fix: Read the server's stderr for the cause. Catch exceptions in each handler and send them as errors, and return
    -32601 for an unknown method.

    Legal: An exit after the client closed a pipe or sent a signal, an exit caused by an injected fault, an exit with no
    call pending, and exit status 0 with only subscriptions open. An exit after the malformed lines of the probe is
    only advice.
    """
    session, status = exit_event.exchange.session, exit_event.detail
    lost_calls = [call for call in session.calls.values() if _is_lost(call, exit_event)]
    if not lost_calls:
        return OK if status == "0" and session.last_gap_at == NEVER else None
    if session.closing_at is not None or _may_be_caused_externally(exit_event):
        return None
    first_call = lost_calls[0]
    cause = f"exited with status {status}" if status.isdecimal() else f"was terminated by {show(status)}"
    others = f", the oldest of {len(lost_calls)} pending calls" if len(lost_calls) > 1 else ""
    return Violation(
        f"The server {cause} without a response to {show(first_call.method)} (id {show(first_call.request.id)})"
        f"{others}.",
        first_call,
        severity=ADVICE if first_call.exchange.request.intent == AFTER_MALFORMED else None,
    )
