"""Classifies how a client reacts when the process of its stdio server ends after a fault."""

from collections.abc import Sequence
from dataclasses import dataclass

from mcp_audit.audit.outcomes import Firing, Outcome, get_worst_outcome, has_unanswered_call
from mcp_audit.observations.types import CLIENT, CommandExit
from mcp_audit.protocol.model import Exchange, LifecycleEvent, Session
from mcp_audit.protocol.retries import is_awaited
from mcp_audit.protocol.revisions import STDIO


@dataclass(slots=True)
class _ProcessState:
    """Of one stdio session."""

    crashed_at: float | None = None  # the process exited before the client closed stdin or sent a signal
    restarted_at: float | None = None  # the first later start of the same command
    latest_session: Session | None = None  # of the latest such start


def track_process_event(firings: Sequence[Firing], event: LifecycleEvent) -> None:
    """Record a `started` or `exited` event for the sessions of `firings`."""
    race_seconds = event.exchange.context.deadlines.race
    for firing in firings:
        exchange = _get_last_exchange(firing)
        if exchange.session.transport != STDIO:
            continue
        state = exchange.session.state(_ProcessState)
        if event.kind == "exited":
            closing_at = exchange.session.closing_at
            # A client may close stdin in the moment between a firing and the end of the process.
            is_raced = firing.effect == "breaks" and firing.t <= (closing_at or 0) <= firing.t + race_seconds
            if event.exchange.session is exchange.session and (closing_at is None or is_raced):
                state.crashed_at = event.t
        elif state.crashed_at is not None and event.exchange.request.url == exchange.request.url:
            state.restarted_at, state.latest_session = state.restarted_at or event.t, event.exchange.session


def refine_crash_outcome(firing: Firing, outcome: Outcome, command_exit: CommandExit | None) -> Outcome:
    """Return the outcome of `firing` if its server crashed while the client used it, and otherwise `outcome`."""
    session = firing.exchange.session
    if session.transport != STDIO or (crashed_at := session.state(_ProcessState).crashed_at) is None:
        return outcome
    if firing.cancelled_at is not None and firing.cancelled_at < crashed_at:
        return outcome
    if has_unanswered_call(firing):
        crash_outcome = _classify_lost_call(firing, command_exit)
    elif firing.retries:
        crash_outcome = Outcome(
            "recovered", "the client restarted the server, sent the call again and received the response"
        )
    elif firing.effect == "breaks":
        crash_outcome = _classify_idle_crash(firing.exchange, command_exit)
    else:
        return outcome
    return get_worst_outcome(outcome, crash_outcome) if outcome.result == "executed-twice" else crash_outcome


def _get_last_exchange(firing: Firing) -> Exchange:
    return firing.last_attempt or firing.exchange


def _classify_lost_call(firing: Firing, command_exit: CommandExit | None) -> Outcome:
    exchange = _get_last_exchange(firing)
    state, deadlines = exchange.session.state(_ProcessState), exchange.context.deadlines
    if exchange.server.last_gap_at >= firing.t:
        return Outcome("silent", "the server crashed, and part of the later traffic went unaudited")
    if hang_outcome := _classify_kill(exchange, command_exit):
        return hang_outcome
    if firing.retries:
        if is_awaited(firing.retries[-1]) or (command_exit and command_exit.status is None):
            return Outcome("silent", "the client restarted the server and sent the call again, with no response so far")
        return Outcome("gave-up", "the client restarted the server and sent the call again, and the retry failed too")
    assert state.crashed_at is not None
    if command_exit is not None:
        silence_seconds = (state.restarted_at or command_exit.t) - state.crashed_at
        if silence_seconds >= (deadlines.reconnect if state.restarted_at else deadlines.silence):
            return _create_hang_outcome(silence_seconds)
    if state.restarted_at is not None:
        delay = f"{state.restarted_at - state.crashed_at:.1f} s"
        return Outcome("gave-up", f"the client restarted the server after {delay}, and did not retry the call")
    if command_exit is None:
        return Outcome("gave-up", "the call ended with the server's process, and no restart was observed")
    return Outcome("gave-up", "the call ended with the server's process, and the client did not restart it")


def _classify_idle_crash(exchange: Exchange, command_exit: CommandExit | None) -> Outcome:
    """Classify a crash that followed the response to the selected call."""
    state = exchange.session.state(_ProcessState)
    if exchange.server.last_gap_at < (state.crashed_at or 0) and (
        hang_outcome := _classify_kill(exchange, command_exit)
    ):
        return hang_outcome
    if state.restarted_at is not None:
        return Outcome("recovered", "the client had received the response, and restarted the server")
    if command_exit is not None and command_exit.status:
        detail = f"the client did not restart the server, and the command exited with status {command_exit.status}"
        return Outcome("gave-up", detail)
    return Outcome("recovered", "the client had received the response before the server crashed")


def _classify_kill(exchange: Exchange, command_exit: CommandExit | None) -> Outcome | None:
    """Return a hang if the command had to be killed while it was idle after the crash."""
    state = exchange.session.state(_ProcessState)
    if command_exit is None or command_exit.status is not None or state.crashed_at is None:
        return None
    if (session := state.latest_session) is None:
        return _create_hang_outcome(command_exit.t - state.crashed_at)
    silence_seconds = command_exit.t - max(session.active_at, state.restarted_at or 0)
    is_waiting = any(call.sender == CLIENT and call.response is None for call in session.calls.values())
    if is_waiting or silence_seconds < exchange.context.deadlines.silence:
        return None
    return Outcome(
        "silent", f"the client restarted the server, then was silent for {silence_seconds:.1f} s", CLIENT, True
    )


def _create_hang_outcome(silence_seconds: float) -> Outcome:
    return Outcome("silent", f"silent for {silence_seconds:.1f} s after the server crashed", CLIENT, True)
