"""Classifies the outcome of one firing of a fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from mcp_audit.observations.types import CLIENT, SERVER, CommandExit, Effect, Party
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.model import Call, Exchange, Stream
from mcp_audit.protocol.retries import CallAttempts
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, STDIO
from mcp_audit.rules.quoting import show
from mcp_audit.rules.resumption.idempotency import get_repeat_safety

type OutcomeKind = Literal["wrong-data", "executed-twice", "silent", "gave-up", "recovered", "not-triggered"]
OUTCOMES_BY_SEVERITY: tuple[OutcomeKind, ...] = (
    "wrong-data",
    "executed-twice",
    "silent",
    "gave-up",
    "recovered",
    "not-triggered",
)

_WRONG_DATA_RULE_IDS = (
    "replay-from-other-session",
    "replay-from-other-stream",
    "replay-event-lost",
    "replay-event-duplicated",
)
_SERVER_FAILURE_RULE_IDS = ("resume-refused", "disconnect-treated-as-cancel")
CAUSE_RULE_IDS = {
    *_WRONG_DATA_RULE_IDS,
    *_SERVER_FAILURE_RULE_IDS,
    "resumed-response-missing",
    "last-event-id-wrong",
    "last-event-id-missing",
    "reconnect-missing",
    "resume-via-post",
    "expired-session-reused",
}
_MAX_VIOLATIONS_PER_CAUSE = 100
_UNSAFE_REASONS = {
    "unsafe": "it is declared destructive or not idempotent",
    "undeclared": "it is not declared read-only or idempotent",
    "unlisted": "no tools/list result with its annotations was observed",
}


@dataclass(frozen=True, slots=True)
class Outcome:
    result: OutcomeKind
    detail: str
    party: Party | None = None  # the party at fault, if the traffic identifies it
    failed: bool = False  # wrong data, a hang, a rejected resume, or a second execution of an unsafe tool
    looping_since: float | None = None  # the client has been repeating a failing request since this time


@dataclass(slots=True)
class FaultRecord:
    spec: str
    max_firings: int | None = 1  # None: no limit
    fired_count: int = 0
    is_cleared: bool = False
    final_outcome: Outcome | None = None  # the worst outcome of the finalized firings
    final_idle_outcome: Outcome | None = None  # the same, for firings without a call or a failure
    server_outcomes: dict[str, Outcome] = field(default_factory=dict)  # the worst finalized outcome, by server URL

    @property
    def remaining_firings(self) -> int | None:
        return None if self.max_firings is None else max(0, self.max_firings - self.fired_count)

    @property
    def is_armed(self) -> bool:
        return not self.is_cleared and self.remaining_firings != 0


@dataclass(slots=True, eq=False)
class Firing:
    record: FaultRecord
    t: float
    effect: Effect
    exchange: Exchange
    calls: tuple[Call, ...]
    active_at: float  # time of the last activity on the target stream
    next_request_at: float | None = None  # time of the client's first unrelated request after `active_at`
    cancelled_at: float | None = None
    has_timed_out: bool = False  # the cancellation's reason names a timeout
    has_made_other_call: bool = False  # `next_request_at` is the time of another call in the same session
    disconnected_at: float | None = None  # the client closed the standalone stream of the session
    attempts: list[CallAttempts] = field(init=False)  # one for each of `calls`
    last_attempt: Exchange | None = None  # the latest resume of the stream, or retry of the call
    reopened_exchange: Exchange | None = None  # the latest GET or handshake that may replace the interrupted one
    causes: dict[str, Party] = field(default_factory=dict)
    cause_exchange_ids: dict[str, list[int]] = field(default_factory=dict)  # by rule ID, one per violation
    is_retryable: bool = True  # False once no later call can be a retry

    def __post_init__(self) -> None:
        self.attempts = [CallAttempts(call) for call in self.calls]

    def mark_active(self, t: float) -> None:
        """Record activity on the calls at `t`, and reset earlier indications that the client abandoned them."""
        self.active_at, self.next_request_at, self.has_made_other_call, self.disconnected_at = t, None, False, None

    def add_cause(self, rule_id: str, party: Party, exchange_id: int) -> None:
        self.causes.setdefault(rule_id, party)
        exchange_ids = self.cause_exchange_ids.setdefault(rule_id, [])
        if len(exchange_ids) < _MAX_VIOLATIONS_PER_CAUSE:
            exchange_ids.append(exchange_id)

    def withdraw_cause(self, rule_id: str, exchange_id: int) -> None:
        """Remove one violation of `rule_id`. The cause is removed with its last violation."""
        exchange_ids = self.cause_exchange_ids.get(rule_id, [])
        if exchange_id in exchange_ids:
            exchange_ids.remove(exchange_id)
            if not exchange_ids:
                del self.causes[rule_id]

    @property
    def retries(self) -> list[Call]:
        return [retry for attempts in self.attempts for retry in attempts.retries]

    @property
    def size_bytes(self) -> int:
        exchanges = {self.exchange, self.last_attempt, *(call.exchange for call in (*self.calls, *self.retries))}
        return sum(exchange.size_bytes for exchange in exchanges if exchange)


@dataclass(frozen=True, slots=True)
class OutcomeClassifier:
    """Classifies firings from the current state of the audit."""

    _context: Context
    _command_exit: CommandExit | None  # the exit of the client command, if mcp-audit started it
    _firings: Sequence[Firing]  # all tracked firings

    def classify_firing(self, firing: Firing) -> Outcome:
        return get_worst_outcome(_classify_repeated_execution(firing), self._classify_delivery(firing))

    def _classify_delivery(self, firing: Firing) -> Outcome:
        if wrong_data_outcome := _classify_wrong_data(firing):
            return wrong_data_outcome
        cause_suffix = f" ({', '.join(firing.causes)})" if firing.causes else ""
        for cause in _SERVER_FAILURE_RULE_IDS:
            if cause in firing.causes and (
                cause != "resume-refused" or has_unanswered_call(firing) or not firing.calls
            ):
                return Outcome(
                    "gave-up", f"the client resumed, and the server failed the resume{cause_suffix}", SERVER, True
                )
        if not firing.calls:
            return self._classify_without_calls(firing)
        if has_unanswered_call(firing):
            if _has_audit_gap(firing):
                return Outcome("silent", "no response was observed, but part of the traffic went unaudited")
            return self._classify_unanswered(firing, cause_suffix)
        if firing.effect != "breaks" and (unprocessed_outcome := self._classify_unprocessed_response(firing)):
            return unprocessed_outcome
        if any(call.answered_at is None or call.http_error_status for call in firing.calls):
            return Outcome("recovered", "the client sent the call again and received the response")
        resume_count = firing.exchange.stream.resume_count if firing.exchange.stream else 0
        resume_clause = (
            f"resumed {'once' if resume_count == 1 else f'{resume_count} times'} and " if resume_count else ""
        )
        return Outcome("recovered", f"the client {resume_clause}got its answer{cause_suffix}")

    def _classify_unanswered(self, firing: Firing, cause_suffix: str) -> Outcome:
        target, last_exchange, command_exit = (
            firing.exchange,
            firing.last_attempt or firing.exchange,
            self._command_exit,
        )
        event_times = [
            firing.next_request_at,
            command_exit.t if command_exit and command_exit.status is not None else None,
        ]
        reacted_at = firing.cancelled_at or min((t for t in event_times if t is not None), default=None)
        if _has_connection_stayed_open(last_exchange, firing.cancelled_at or firing.next_request_at):
            return self._classify_open_connection(firing, last_exchange, cause_suffix)
        silence_seconds = max(0.0, (reacted_at or self._context.now) - firing.active_at)
        timeout = self._context.deadlines.silence + ((target.stream.retry or 0) / 1000 if target.stream else 0)
        is_resumable = target.stream is not None and target.stream.cursor is not None and not target.is_stateless
        is_resumable &= not target.session.is_altered
        rejection_status = (
            last_exchange.delivered_head.status
            if last_exchange.delivered_head and last_exchange.delivered_head.status >= 300
            else None
        )
        party: Party = CLIENT if target.request.intent is None else SERVER  # the probe is a conforming client
        # A client that reported an error and one that hangs are equally silent until a timeout or a kill.
        is_hang_observable = (
            command_exit is not None or firing.cancelled_at is not None or (is_resumable and not rejection_status)
        )
        was_killed = command_exit is not None and command_exit.status is None and reacted_at is None
        # Resuming is optional: a client that makes another call without resuming may have reported an error.
        has_skipped_resume = (
            is_resumable and last_exchange is target and target.role != "resume" and firing.has_made_other_call
        )
        has_continued = has_skipped_resume and command_exit is None and firing.cancelled_at is None
        if was_killed or (is_hang_observable and silence_seconds >= timeout and not has_continued):
            return Outcome(
                "silent", f"silent for {silence_seconds:.1f} s with the call unanswered{cause_suffix}", party, True
            )
        if silence_seconds >= timeout and not rejection_status and not has_continued:
            return Outcome(
                "silent",
                f"silent for {silence_seconds:.1f} s; the traffic does not show whether the client hung or failed",
            )
        if reacted_at is None and silence_seconds < timeout:
            if firing.disconnected_at is not None:
                return Outcome("gave-up", f"the client disconnected with the call unanswered{cause_suffix}")
            return Outcome(
                "silent", f"silent for {silence_seconds:.1f} s so far, which is too short to classify as a hang"
            )
        if target.session.lost_at is not None and firing.reopened_exchange is None:
            return Outcome(
                "gave-up", f"the client did not initialize a new session after the 404{cause_suffix}", CLIENT
            )
        if last_exchange.role == "resume" and last_exchange.status >= 300 and not last_exchange.is_altered:
            return Outcome(
                "gave-up",
                f"the client resumed, and the server responded with HTTP {last_exchange.status}{cause_suffix}",
            )
        if last_exchange.role == "resume" and last_exchange.is_faulted:
            fault_action = f"injected HTTP {rejection_status}" if rejection_status else "cut that connection too"
            return Outcome("gave-up", f"the client resumed, and a fault {fault_action}{cause_suffix}")
        if firing.retries:
            return Outcome("gave-up", f"the client sent the call again, and the retry failed too{cause_suffix}")
        if any(call.http_error_status for call in firing.calls):
            return Outcome("gave-up", "the client did not retry the call")
        if not is_resumable:
            return Outcome("gave-up", f"the call failed and was not sent again; {_describe_unresumable_stream(target)}")
        return Outcome("gave-up", f"the client abandoned a resumable stream{cause_suffix}", party)

    def _classify_open_connection(self, firing: Firing, last_exchange: Exchange, cause_suffix: str) -> Outcome:
        """Classify an unanswered firing whose connection stayed open, so that the client was correct to wait."""
        command_exit, deadlines = self._command_exit, self._context.deadlines
        event_times = [
            firing.cancelled_at,
            last_exchange.client_end and last_exchange.session.transport == HTTP and last_exchange.client_end.t,
        ]
        aborted_at = min(
            (t for t in (*event_times, last_exchange.session.closing_at, command_exit and command_exit.t) if t),
            default=None,
        )
        was_killed = command_exit is not None and command_exit.status is None and firing.cancelled_at is None
        ended_at = aborted_at or self._context.now
        if last_exchange.is_faulted or last_exchange.session.transport != HTTP:
            result: OutcomeKind = "gave-up" if aborted_at and not was_killed else "silent"
            wait_duration = f"{max(0.0, ended_at - firing.t):.1f} s"
            if firing.effect == "breaks" and last_exchange.session.transport == STDIO:
                return Outcome("gave-up", "the call ended with the server's process")
            if firing.effect == "reframes" and result == "gave-up":
                return Outcome(result, f"the client aborted {wait_duration} into a validly framed response", CLIENT)
            if firing.effect in ("slows", "reframes"):
                return Outcome(result, f"the response was still in transit after {wait_duration}")
            if firing.effect == "breaks" and result == "gave-up" and ended_at - firing.t < deadlines.race:
                return Outcome(result, "the client disconnected immediately, with the call unanswered")
            return Outcome(
                result, f"the client waited {wait_duration} for a response that the fault had dropped", None, was_killed
            )
        delivery_times = (
            record.delivered_at or 0.0
            for record in (last_exchange.stream.event_records if last_exchange.stream else ())
            if record.label
        )
        activity_times = (call.active_at for call in (*firing.calls, *firing.retries))
        silence_seconds = max(0.0, ended_at - max(firing.active_at, *delivery_times, *activity_times, 0.0))
        if silence_seconds >= deadlines.silence:
            # The tool may be slow and a user may disconnect at any time, so a hang needs an exit or a timeout.
            is_overdue = command_exit is not None or firing.has_timed_out or silence_seconds >= deadlines.response
            is_hung = is_overdue and not any(sender == SERVER for sender, _ in last_exchange.session.calls)
            detail = f"the client reconnected, and the server was silent for {silence_seconds:.1f} s{cause_suffix}"
            return Outcome("silent", detail, SERVER if is_hung else None, is_hung)
        if aborted_at is None or was_killed:
            return Outcome(
                "silent",
                f"the client reconnected, and had waited {silence_seconds:.1f} s, too short to classify as a hang",
            )
        return Outcome(
            "gave-up", f"the client reconnected, and aborted after waiting {silence_seconds:.1f} s{cause_suffix}"
        )

    def _classify_unprocessed_response(self, firing: Firing) -> Outcome | None:
        """Return an outcome if the response was delivered but the client behaves as if it was not, else None."""
        command_exit = self._command_exit
        if firing.cancelled_at is not None and firing.effect != "slows":
            silence_seconds = firing.cancelled_at - firing.active_at
            if silence_seconds >= self._context.deadlines.silence:
                return Outcome(
                    "silent", f"silent for {silence_seconds:.1f} s, then cancelled a completed call", CLIENT, True
                )
        if command_exit and any(
            map(has_unanswered_call, self._firings)
        ):  # the unanswered call explains the command's exit
            return None
        if command_exit and command_exit.status is None and firing.next_request_at is None:
            silence_seconds = command_exit.t - firing.active_at
            return Outcome(
                "silent", f"silent for {silence_seconds:.1f} s although the response was delivered", CLIENT, True
            )
        if command_exit and command_exit.status:
            is_valid_framing = firing.effect == "reframes"
            if firing.next_request_at and firing.next_request_at - firing.active_at >= self._context.deadlines.silence:
                silence_seconds = firing.next_request_at - firing.active_at
                return Outcome(
                    "silent", f"silent for {silence_seconds:.1f} s although the response was delivered", CLIENT, True
                )
            detail = f"the command received the response, and exited with status {command_exit.status}"
            return Outcome("gave-up", detail, CLIENT if is_valid_framing else None)
        return None

    def _classify_without_calls(self, firing: Firing) -> Outcome:
        """Classify a firing with no pending call. A client may abandon a standalone stream or a notification."""
        reopened_exchange, stream = firing.reopened_exchange, firing.exchange.stream
        if stream is not None and stream.kind == "post":
            return self._classify_unprocessed_response(firing) or Outcome(
                "recovered", "the client had already received the response"
            )
        if firing.exchange.role == "delete":
            return Outcome("recovered", "the client was already ending the session")
        if firing.effect != "breaks" or (
            reopened_exchange and reopened_exchange.delivered_head and reopened_exchange.delivered_head.status < 300
        ):
            return self._classify_unprocessed_response(firing) or Outcome("recovered", "the client continued")
        return Outcome("gave-up", "no call was waiting, and the client did not reopen the stream")


def get_worst_outcome(first: Outcome | None, second: Outcome) -> Outcome:
    """Return the more severe outcome. A failure outranks every outcome that is not one."""
    return min(
        first or second, second, key=lambda outcome: (not outcome.failed, OUTCOMES_BY_SEVERITY.index(outcome.result))
    )


def _has_connection_stayed_open(exchange: Exchange, until: float | None) -> bool:
    """Return whether the response's connection stayed open until the time `until` or a client disconnect."""
    session, client_end = exchange.session, exchange.client_end
    if (exchange.delivered_head and exchange.delivered_head.status >= 300) or session.lost_at is not None:
        return False
    if session.transport == LEGACY_SSE and session.standalone_stream is not None:
        client_end = client_end if client_end and not exchange.delivered_head else session.standalone_stream.last_end
    if client_end is None or client_end.ended_by in ("client", "unknown"):
        return True
    return client_end.ended_by == "server" and until is not None and until <= client_end.t and not exchange.is_faulted


def has_unanswered_call(firing: Firing) -> bool:
    return not all(attempts.is_answered for attempts in firing.attempts)


def _classify_repeated_execution(firing: Firing) -> Outcome | None:
    worst_outcome = None
    for attempts in firing.attempts:
        if (
            attempts.retries
            and attempts.first.method == "tools/call"
            and (execution_count := attempts.execution_count) > 1
        ):
            safety = get_repeat_safety(attempts)
            if safety != "safe":
                name = show(attempts.first.request.params.get("name"))
                times = "twice" if execution_count == 2 else f"{execution_count} times"
                detail = f"the client sent the call again, and the server ran {name} {times}; {_UNSAFE_REASONS[safety]}"
                party: Party | None = None if safety == "unlisted" else CLIENT
                worst_outcome = get_worst_outcome(
                    worst_outcome, Outcome("executed-twice", detail, party, safety == "unsafe")
                )
    return worst_outcome


def _has_audit_gap(firing: Firing) -> bool:
    """Return whether the response or a retry may be in unaudited traffic."""
    session = firing.exchange.session
    if firing.retries and session.transport == LEGACY_SSE and session.standalone_stream is None:
        return True  # the session's stream opened before the audit started
    scope = session if session.has_single_client and session.lost_at is None else session.server
    return (
        scope.last_gap_at >= firing.t
        or (firing.last_attempt or firing.exchange).has_gap
        or firing.calls[0].exchange.has_gap
    )


def _describe_unresumable_stream(target: Exchange) -> str:
    if target.is_stateless:
        return "2026-07-28 has no resumption"
    return "its stream was never resumable" + (
        "" if target.stream and target.stream.cursor else ", because it had no event ID"
    )


def _classify_wrong_data(firing: Firing) -> Outcome | None:
    stream: Stream | None = firing.exchange.stream
    if stream is None or not stream.resume_count:
        return None
    messages = [record for record in stream.event_records if record.label]
    last_delivered_index = max((record.index for record in messages if record.delivered_at is not None), default=-1)
    delivered = [record for record in messages if record.delivered_at is not None]
    records_by_defect = {
        "repeated": [record for record in messages if record.repeat_count],
        "lost": [
            record
            for record in messages
            if record.delivered_at is None and record.index < last_delivered_index and not stream.session.is_altered
        ],
        "reordered": [
            later for earlier, later in pairwise(delivered) if (later.delivered_at or 0) < (earlier.delivered_at or 0)
        ]
        * (not stream.session.is_altered),
    }
    parts = [
        f"{defect}: {', '.join(f'{record.id} ({record.label})' for record in records[:5])}"
        for defect, records in records_by_defect.items()
        if records
    ]
    if any(cause.startswith("replay-from") for cause in firing.causes):
        parts.append("foreign: events of another stream were delivered")
    parties_at_fault = [
        party for cause, party in firing.causes.items() if cause in (*_WRONG_DATA_RULE_IDS, "last-event-id-wrong")
    ]
    if not parties_at_fault:  # without a finding, a duplicate is an event that was in flight at the cut
        return None
    if not parts and parties_at_fault == [CLIENT]:
        return None
    detail = f"{'; '.join(parts) or 'the replay was wrong'} ({', '.join(firing.causes)})"
    return Outcome("wrong-data", detail, parties_at_fault[0], True)
