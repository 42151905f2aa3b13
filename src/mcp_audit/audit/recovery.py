"""Tracks how the client and the server behave after each firing of a fault."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mcp_audit.audit.crash_recovery import refine_crash_outcome, track_process_event
from mcp_audit.audit.findings import Finding, FindingAggregator
from mcp_audit.audit.outcomes import (
    CAUSE_RULE_IDS,
    FaultRecord,
    Firing,
    Outcome,
    OutcomeClassifier,
    get_worst_outcome,
    has_unanswered_call,
)
from mcp_audit.audit.token_recovery import TokenRecovery
from mcp_audit.observations.types import CLIENT, CommandExit, FaultArmed, FaultFired
from mcp_audit.privacy.masking import Masker
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.hooks import Hook
from mcp_audit.protocol.model import Call, Exchange, LifecycleEvent, Message, Subject
from mcp_audit.protocol.oauth.hooks import oauth_exchange
from mcp_audit.protocol.oauth.model import OAuthExchange
from mcp_audit.protocol.oauth.tracker import OAuthTracker
from mcp_audit.protocol.retries import get_retry_delay, is_same_client
from mcp_audit.protocol.tracker import Tracker
from mcp_audit.rules.quoting import shorten_quotes, truncate_text
from mcp_audit.rules.resumption.common import get_retry_seconds
from mcp_audit.rules.resumption.duplicate_calls import clear_interrupted_calls
from mcp_audit.wire.unaudited import UnauditedReason

_TIMEOUT_PATTERN = re.compile(r"timed?[ -]?out|deadline", re.IGNORECASE)
_MAX_TRACKED_FIRINGS = 500  # past this, the oldest firing is evicted
_MAX_ANSWERED_BYTES = 32 << 20
_MIN_EVICTABLE_BYTES = _MAX_ANSWERED_BYTES // _MAX_TRACKED_FIRINGS  # byte limits never evict a smaller firing
_PRUNE_INTERVAL_SECONDS = 0.25
_MAX_FAULTS = 1000


class RecoveryTracker:
    def __init__(
        self,
        tracker: Tracker,
        oauth: OAuthTracker,
        findings: FindingAggregator,
        masker: Masker,
        add_listener: Callable[[Hook[Any], Callable[[Any], None]], None],
    ) -> None:
        self._tracker = tracker
        self._oauth = oauth
        self._token_recovery = TokenRecovery(oauth)
        self._context = tracker.context
        self._masker = masker
        self._findings = findings
        self._add_listener = add_listener
        self._has_listeners = False
        self._next_prune_at = 0.0
        self._firings: list[Firing] = []
        self._command_exit: CommandExit | None = None
        self.faults: dict[int, FaultRecord] = {}

    def handle_observation(self, observation: FaultArmed | FaultFired | CommandExit) -> None:
        if isinstance(observation, CommandExit):
            self._prune_firings()
            self._command_exit = observation
            clear_interrupted_calls(self._context)
        elif isinstance(observation, FaultArmed):
            self.faults.setdefault(
                observation.fault_id, FaultRecord(observation.spec, observation.max_firings)
            ).is_cleared = observation.is_cleared
            if len(self.faults) > _MAX_FAULTS:
                del self.faults[next(iter(self.faults))]
        elif (record := self.faults.get(observation.fault_id)) and (targets := self.get_fault_targets(observation)):
            self._register_listeners()
            if (
                self._command_exit is not None and self._command_exit.t < targets[0].request.t
            ):  # the exit belongs to an earlier command
                self.finalize_firings()
            record.fired_count += 1
            self._firings.append(
                firing := Firing(record, observation.t, observation.effect, *targets, active_at=observation.t)
            )
            if isinstance(firing.exchange, OAuthExchange):
                self._token_recovery.add_endpoint_firing(firing, firing.exchange)
            if firing.calls and all(call.cancelled_at for call in firing.calls):
                firing.cancelled_at = observation.t
            if len(self._firings) > _MAX_TRACKED_FIRINGS:
                self._evict_firing(self._firings.pop(0))

    def get_fault_targets(self, fired: FaultFired) -> tuple[Exchange, tuple[Call, ...]] | None:
        """Return the MCP or OAuth exchange that the fault acted on, and the calls that it may have affected."""
        exchange = self._oauth.get_exchange(fired.exchange_id)
        return (exchange, ()) if exchange else self._tracker.get_fault_targets(fired)

    def _evict_firing(self, firing: Firing) -> None:
        """Finalize `firing` early, or count it as unaudited if its outcome may still change."""
        outcome, stream = self._classify_firing(firing), firing.exchange.stream
        timeout = self._context.deadlines.reconnect + (get_retry_seconds(stream) if stream else 0)
        may_reconnect = outcome.result == "gave-up" and self._context.now - firing.active_at <= timeout
        if not outcome.failed and (outcome.result == "silent" or may_reconnect):
            self._context.unaudited[UnauditedReason.FAULT_LIMIT] += 1
            self._token_recovery.remove_firing(firing)
        else:
            self._finalize_firing(firing)

    def _prune_firings(self) -> None:
        """Free the messages that firings retain: finalize completed firings, and evict those past the byte limits."""
        context, retained = self._context, []
        # Both are keyed by whether a call is still unanswered.
        retained_bytes, max_bytes = (
            {True: 0, False: 0},
            {True: context.limits.open_call_bytes, False: _MAX_ANSWERED_BYTES},
        )
        for firing in reversed(self._firings):
            is_unanswered, size_bytes = has_unanswered_call(firing), firing.size_bytes
            if self._is_final(firing):
                self._finalize_firing(firing)
            elif size_bytes > _MIN_EVICTABLE_BYTES and retained_bytes[is_unanswered] > max_bytes[is_unanswered]:
                self._evict_firing(firing)
            else:
                retained.append(firing)
                retained_bytes[is_unanswered] += size_bytes
        self._firings, self._next_prune_at = retained[::-1], context.now + _PRUNE_INTERVAL_SECONDS

    def _prune_firings_if_due(self, subject: Subject | None = None) -> None:
        if self._context.now > self._next_prune_at:
            self._prune_firings()

    def _is_final(self, firing: Firing) -> bool:
        """Return whether the window for a resume or retry has passed. An undecided `silent` outcome is not final."""
        deadlines, last_exchange = self._context.deadlines, firing.last_attempt or firing.exchange
        window_seconds = max(deadlines.response, deadlines.reconnect) + get_retry_delay(last_exchange)
        if self._context.now - firing.active_at <= window_seconds:
            return False
        if firing.exchange.client_end is None or last_exchange.client_end is None:
            return False
        if not all(attempts.is_delivered or attempts.is_expired for attempts in firing.attempts):
            return False
        if self._has_provisional_server_cause(firing) and self._classify_firing(firing).failed:
            return False
        if firing.next_request_at or firing.cancelled_at:
            return True
        outcome = self._classify_firing(firing)
        return outcome.failed or (firing.effect == "breaks" and outcome.result != "silent")

    def _has_provisional_server_cause(self, firing: Firing) -> bool:
        """Return whether a server violation that explains `firing` can still be withdrawn by a late response."""
        return any(
            self._findings.is_provisional(rule_id, exchange_id)
            for rule_id, exchange_ids in firing.cause_exchange_ids.items()
            for exchange_id in exchange_ids
            if firing.causes[rule_id] != CLIENT
        )

    def finalize_firings(self) -> None:
        """Finalize all firings with their current outcomes, so that unobserved time does not count as silence."""
        self._findings.withdraw_violations()  # before the outcomes become final
        for firing in self._firings:
            self._finalize_firing(firing)
        self._firings, self._command_exit = [], None
        clear_interrupted_calls(self._context)

    def _finalize_firing(self, firing: Firing) -> None:
        self._merge_outcome(firing, firing.record)
        self._token_recovery.remove_firing(firing)

    def _merge_outcome(self, firing: Firing, record: FaultRecord) -> None:
        outcome, server_url = self._classify_firing(firing), firing.exchange.server.url
        record.server_outcomes[server_url] = get_worst_outcome(record.server_outcomes.get(server_url), outcome)
        if firing.calls or outcome.failed:
            record.final_outcome = get_worst_outcome(record.final_outcome, outcome)
        else:
            record.final_idle_outcome = get_worst_outcome(record.final_idle_outcome, outcome)

    def merge_current_outcomes(self, record: FaultRecord) -> FaultRecord:
        """Return a copy of `record` that includes the firings that are not final."""
        merged = replace(record, server_outcomes=dict(record.server_outcomes))
        for firing in self._firings:
            if firing.record is record:
                self._merge_outcome(firing, merged)
        return merged

    def get_outcome(self, record: FaultRecord) -> Outcome:
        """Return the worst current outcome among the firings of `record`, with a masked detail."""
        merged = self.merge_current_outcomes(record)
        worst_outcome = merged.final_outcome or merged.final_idle_outcome  # a client may abandon an idle stream
        if worst_outcome is None and record.fired_count:
            return Outcome("silent", "too many faults fired concurrently to track this fault")
        if worst_outcome is None:
            return Outcome("not-triggered", "no exchange reached its trigger")
        return replace(
            worst_outcome, detail=truncate_text(shorten_quotes(self._masker.mask_text(worst_outcome.detail)), 600)
        )

    def _register_listeners(self) -> None:
        """Register the listeners at the first firing, so that traffic without faults has no overhead."""
        if not self._has_listeners:
            self._has_listeners = True
            self._add_listener(on.waiting(), self._prune_firings_if_due)
            self._add_listener(on.request(), self._prune_firings_if_due)
            self._add_listener(on.request(role=("listen", "resume", "delete")), self._on_request)
            self._add_listener(on.close(), self._on_close)
            self._add_listener(on.lifecycle_event(kind=("started", "exited")), self._on_process_event)
            self._add_listener(on.head(status=(200, 202)), self._token_recovery.handle_acceptance)
            self._add_listener(oauth_exchange(), self._token_recovery.handle_oauth_exchange)
            self._add_listener(on.message(sender=CLIENT), self._on_message)
            self._findings.listeners.append(self._on_finding)
            self._findings.withdrawal_listeners.append(self._on_withdrawal)

    def _list_server_firings(self, exchange: Exchange) -> list[Firing]:
        server = exchange.server
        return [firing for firing in self._firings if firing.exchange.session.server is server]

    def _on_request(self, exchange: Exchange) -> None:
        for firing in self._list_server_firings(exchange):
            target = firing.exchange
            if exchange.session is not target.session:
                continue
            if exchange.role == "delete":
                firing.next_request_at = firing.next_request_at or exchange.request.t
            elif exchange.stream is target.stream or exchange.role == "listen":
                firing.reopened_exchange = exchange
                if exchange.stream is target.stream:
                    firing.last_attempt = exchange
                    firing.mark_active(exchange.request.t)

    def _on_close(self, exchange: Exchange) -> None:
        assert exchange.client_end is not None
        for firing in [
            candidate
            for candidate in self._firings
            if candidate.exchange is exchange or candidate.last_attempt is exchange
        ]:
            self._token_recovery.handle_close(firing, exchange)
            if exchange.client_end.ended_by == "client":
                firing.next_request_at = firing.next_request_at or exchange.client_end.t
            elif firing.cancelled_at is None and exchange.session.closing_at is None:
                firing.mark_active(exchange.client_end.t)
        if (
            exchange.client_end.ended_by == "client"
            and exchange.role == "listen"
            and exchange.session.has_single_client
        ):
            for firing in self._firings:
                if firing.exchange.session is exchange.session:
                    firing.disconnected_at = exchange.client_end.t

    def _on_process_event(self, event: LifecycleEvent) -> None:
        track_process_event(self._firings, event)

    def _on_message(self, message: Message) -> None:
        self._prune_firings_if_due()
        if (
            message.kind == "request"
            and self._command_exit
            and message.t > self._command_exit.t + self._context.deadlines.race
        ):
            self.finalize_firings()  # the command has ended, so this is another client
        if message.method == "initialize" and message.call is not None:
            self._on_handshake(message.call)
        if message.method == "notifications/cancelled":
            self._on_cancellation(message)
        elif message.kind == "request" and message.call is not None and message.exchange.request.intent is None:
            self._on_call(message, message.call)

    def _on_handshake(self, handshake: Call) -> None:
        for firing in self._list_server_firings(handshake.exchange):
            target = firing.exchange
            needs_session = target.role == "initialize" or target.session.lost_at is not None
            if needs_session and is_same_client(target, handshake.exchange):
                firing.reopened_exchange = handshake.exchange

    def _on_cancellation(self, message: Message) -> None:
        for firing in self._list_server_firings(message.exchange):
            is_cancelled = any(call.request.id == message.params.get("requestId") for call in firing.calls)
            if is_cancelled and message.session is firing.exchange.session:
                firing.cancelled_at = firing.cancelled_at or message.t
                firing.has_timed_out |= bool(_TIMEOUT_PATTERN.search(str(message.params.get("reason"))))

    def _on_call(self, message: Message, new_call: Call) -> None:
        session = message.session
        # This runs for every call, so skip the firings that a new call cannot affect.
        for firing in [
            candidate
            for candidate in self._firings
            if candidate.is_retryable or (candidate.exchange.session is session and not candidate.next_request_at)
        ]:
            target_session = firing.exchange.session
            firing.is_retryable = not all(attempts.is_delivered or attempts.is_expired for attempts in firing.attempts)
            retried_attempts = next((attempts for attempts in firing.attempts if attempts.is_retry(new_call)), None)
            if retried_attempts is not None and (target_session is session or not self._has_hung(firing)):
                retried_attempts.add_retry(new_call)
                firing.last_attempt = message.exchange
                firing.mark_active(message.t)
            elif (
                target_session is session
                and message.method != "ping"
                and is_same_client(firing.exchange, message.exchange)
            ):
                firing.has_made_other_call |= session.has_single_client and firing.next_request_at is None
                firing.next_request_at = firing.next_request_at or message.t

    def _has_hung(self, firing: Firing) -> bool:
        """Return whether a hang exceeded `deadlines.reconnect`. A retry in another session cannot undo such a hang."""
        last_exchange = firing.last_attempt or firing.exchange
        if self._context.now - firing.active_at <= self._context.deadlines.reconnect + get_retry_delay(last_exchange):
            return False
        outcome = self._classify_firing(firing)
        return outcome.failed and outcome.result == "silent"

    def _on_finding(self, finding: Finding, subject: Subject) -> None:
        exchange = subject.exchange
        if finding.rule.id in CAUSE_RULE_IDS:
            for firing in self._list_server_firings(exchange):
                is_same_stream = exchange.stream is not None and exchange.stream is firing.exchange.stream
                is_same_session = exchange.session is firing.exchange.session and exchange.role != "resume"
                if is_same_stream or (is_same_session and finding.party == CLIENT and has_unanswered_call(firing)):
                    firing.add_cause(finding.rule.id, finding.party, exchange.id)

    def _on_withdrawal(self, finding: Finding, exchange: Exchange) -> None:
        for firing in self._firings:
            firing.withdraw_cause(finding.rule.id, exchange.id)

    def _classify_firing(self, firing: Firing) -> Outcome:
        if isinstance(firing.exchange, OAuthExchange):
            return self._token_recovery.classify_endpoint_firing(firing, self._command_exit)
        outcome = OutcomeClassifier(self._context, self._command_exit, self._firings).classify_firing(firing)
        outcome = refine_crash_outcome(firing, outcome, self._command_exit)
        return self._token_recovery.refine_outcome(firing, outcome)
