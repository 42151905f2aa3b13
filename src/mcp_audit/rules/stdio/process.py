"""Rules on the startup, cancellation and shutdown of a stdio server process."""

from dataclasses import dataclass

from mcp_audit.protocol.extension_methods import EVENTS_STREAM, SUBSCRIPTION_METHODS
from mcp_audit.protocol.revisions import STDIO
from mcp_audit.rules import (
    ANY_REVISION,
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Later,
    LifecycleEvent,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.combinators import register_check_for_all_revisions
from mcp_audit.rules.stateless.clients import STATELESS_REVISIONS
from mcp_audit.wire.jsonrpc import REQUEST, RESPONSE_KINDS

_SPEC_PAGE = "2026-07-28/basic/transports/stdio"


@dataclass(slots=True)
class _ProcessState:
    is_stdin_closed: bool = False
    is_signalled: bool = False
    has_exited: bool = False
    has_client_exited: bool = False  # later signals are from `run` or `sweep`
    first_method: str | None = None  # the method of the first request, if it was of 2026-07-28; otherwise ""


@track(on.lifecycle_event(kind=("stdin-closed", "signalled", "exited", "client-exited")), transports=[STDIO])
def _track_process_event(lifecycle_event: LifecycleEvent) -> None:
    state = lifecycle_event.exchange.session.state(_ProcessState)
    state.is_stdin_closed |= lifecycle_event.kind == "stdin-closed"
    state.is_signalled |= lifecycle_event.kind == "signalled"
    state.has_exited |= lifecycle_event.kind == "exited"
    state.has_client_exited |= lifecycle_event.kind == "client-exited"


@rule(
    "stdio-signalled-before-eof",
    SHOULD,
    CLIENT,
    on.lifecycle_event(kind=("signalled", "stdin-closed")),
    revisions=ANY_REVISION,
    transports=[STDIO],
    spec=f"{_SPEC_PAGE}#shutdown",
)
def check_stdio_signalled_before_eof(lifecycle_event: LifecycleEvent) -> Verdict:
    """A client closes the server's stdin before it sends SIGTERM.

    Why: The end of input lets the server finish its work and stop its child processes.

    Fix: Close stdin, wait briefly, and only then send signals.

    Legal: SIGINT and SIGHUP, which a terminal sends to the client and the server alike.
    """
    state = lifecycle_event.exchange.session.state(_ProcessState)
    if lifecycle_event.kind == "stdin-closed":
        return None if state.is_signalled else OK
    if state.is_stdin_closed or state.has_client_exited or lifecycle_event.detail not in ("SIGTERM", "15"):
        return None
    violation = Violation("The server was sent SIGTERM while its stdin was still open.")
    # A signal can arrive before the EOF that preceded it.
    return Later(
        lifecycle_event.exchange.context.deadlines.race, lambda: None if state.is_stdin_closed else violation, True
    )


@rule(
    "stdio-no-exit-on-eof",
    SHOULD,
    SERVER,
    on.lifecycle_event(kind=("stdin-closed", "exited")),
    revisions=STATELESS_REVISIONS,
    transports=[STDIO],
    spec=f"{_SPEC_PAGE}#shutdown",
)
def check_stdio_no_exit_on_eof(lifecycle_event: LifecycleEvent) -> Verdict:
    """A server exits soon after its stdin is closed.

    Why: The client has to kill it, and if the client has crashed the server runs indefinitely.

    Fix: At the end of input, stop timers and close connections, or exit immediately.

    Legal: Finishing the requests that are in progress.
    """
    session, context = lifecycle_event.exchange.session, lifecycle_event.exchange.context
    state, grace = session.state(_ProcessState), context.deadlines.grace
    if lifecycle_event.kind == "exited":
        return OK if state.is_stdin_closed and not state.is_signalled else None

    def has_pending_calls() -> bool:
        return any(
            call.status == "pending" and call.method not in SUBSCRIPTION_METHODS for call in session.calls.values()
        )

    def evaluate(had_pending_calls: bool) -> Verdict:
        if state.has_exited or not session.server.is_stateless:
            return None
        if had_pending_calls:
            is_still_pending = has_pending_calls()
            return Later(grace, lambda: evaluate(is_still_pending))
        return Violation(
            f"The server was still running {context.now - lifecycle_event.t:.1f} s after its stdin was closed."
        )

    is_initially_pending = has_pending_calls()
    return Later(grace, lambda: evaluate(is_initially_pending))


@rule(
    "message-after-cancel",
    MUST,
    SERVER,
    on.message(sender=SERVER),
    revisions=STATELESS_REVISIONS,
    transports=[STDIO],
    spec=f"{_SPEC_PAGE}#cancellation",
)
def check_message_after_cancel(message: Message) -> Verdict:
    """A server sends nothing more for a request that was cancelled.

    Why: The work continues at the user's cost, and the client gets messages for an ID that it has discarded.

    Fix: Stop the handler on notifications/cancelled, and drop whatever it still sends.

    Legal: Messages that raced with the cancellation, and the final result of an `events/stream`. A lone response is a
    warning, as some work cannot be stopped.
    """
    call = message.call or next((call for call in message.exchange.calls if call.method in SUBSCRIPTION_METHODS), None)
    if call is None or call.cancelled_at is None or call.sender != CLIENT or call.exchange.is_faulted:
        return None
    delay_seconds = message.t - call.cancelled_at
    if delay_seconds <= message.exchange.context.deadlines.grace:
        return None
    if message.kind not in RESPONSE_KINDS:
        return Violation(
            f"{show(message.method)} was sent {delay_seconds:.1f} s after its request was cancelled.", call
        )
    if call.method == EVENTS_STREAM or "message-after-cancel" in call.exchange.violated_rule_ids:
        return None
    return Violation(
        f"{show(call.method)} got a response {delay_seconds:.1f} s after it was cancelled.", call, severity=SHOULD
    )


@track(on.message(sender=CLIENT, kind=REQUEST), transports=[STDIO])
def _track_first_request(message: Message) -> None:
    state = message.session.state(_ProcessState)
    if state.first_method is None:
        state.first_method = message.method[:100] if message.exchange.is_stateless else ""


@rule(
    "discover-probe-skipped",
    SHOULD,
    CLIENT,
    on.message(sender=CLIENT, kind=REQUEST, method="server/discover"),
    revisions=STATELESS_REVISIONS,
    transports=[STDIO],
    spec=f"{_SPEC_PAGE}#backward-compatibility",
)
def check_discover_probe_skipped(message: Message) -> Verdict:
    """A client that can fall back to `initialize` opens with server/discover.

    Why: Some older servers run a request that comes before the handshake, so a tool could run under the wrong revision.

    Fix: Send server/discover first, and choose the revision from its response.

    Legal: A client that supports only 2026-07-28, or only older revisions.
    """
    return OK if message.session.state(_ProcessState).first_method == message.method else None


@register_check_for_all_revisions(
    check_discover_probe_skipped, on.message(sender=CLIENT, kind=REQUEST, method="initialize")
)
def _check_fallback_to_initialize(message: Message) -> Verdict:
    first_method = message.session.state(_ProcessState).first_method
    if not first_method or first_method == "server/discover" or not message.session.whole:
        return None
    return Violation(f"The client opened with {show(first_method)}, and then fell back to initialize.")
