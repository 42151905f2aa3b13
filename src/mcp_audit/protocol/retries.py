"""Detects retries: the same method and parameters from the same client, in any session, within the retry window."""

from dataclasses import dataclass, field
from typing import Any, Final

from mcp_audit.observations.types import CLIENT
from mcp_audit.protocol.model import Call, Exchange
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, META_PREFIX, STDIO
from mcp_audit.wire.jsonrpc import RESULT, get_object_at

RESPONDED_STATUSES: Final = ("answered", "error")  # values of Call.status

_MAX_RETRIES = 10  # stored for one call
_MAX_RETRY_AFTER_DIGITS = 4
_CREDENTIAL_HEADER_SUFFIXES = ("authorization", "api-key", "apikey", "auth-token", "access-token")
_AUTH_ERROR_STATUSES = (401, 403)


@dataclass(slots=True, eq=False)
class CallAttempts:
    """A client's call, and its retries up to the first one whose response was delivered."""

    first: Call
    retries: list[Call] = field(default_factory=list)
    _evicted_execution_count: int = 0

    @property
    def latest(self) -> Call:
        return self.retries[-1] if self.retries else self.first

    @property
    def is_answered(self) -> bool:
        """Whether a response was delivered, possibly after the client had cancelled the call."""
        return self.first.status in RESPONDED_STATUSES or any(
            retry.status in RESPONDED_STATUSES for retry in self.retries
        )

    @property
    def is_delivered(self) -> bool:
        """Whether the client has accepted a response, so that a later equal call is a new call."""
        return self._was_delivered(self.first) or any(map(self._was_delivered, self.retries))

    @property
    def execution_count(self) -> int:
        """The number of accepted attempts. 0 unless the first is lost, since equal calls may run in parallel."""
        if self._was_delivered(self.first) or (self.first.stream is not None and is_awaited(self.first)):
            return 0
        accepted = list(filter(was_accepted, (self.first, *self.retries)))
        if self.first not in accepted:  # equal calls that were rejected together are also retried together
            accepted[:-1] = [call for call in accepted[:-1] if _has_failed_before(call, accepted[-1].request.t)]
        return self._evicted_execution_count + len(accepted)

    @property
    def is_expired(self) -> bool:
        """Whether the retry window has closed."""
        latest = self.latest
        if is_awaited(latest):
            return False
        return latest.exchange.context.now > _get_retry_deadline(
            latest, is_same_session=not latest.exchange.session.is_ended
        )

    def is_retry(self, call: Call) -> bool:
        latest = self.latest
        if call.exchange is latest.exchange or not _is_same_call(self.first, call) or self.is_delivered:
            return False
        if not is_same_client(latest.exchange, call.exchange):
            return False
        if _continues_session(latest, call):
            return is_awaited(latest) or call.request.t <= _get_retry_deadline(latest, is_same_session=True)
        # Two instances of one program look alike, so a call from another session has to follow the failure closely.
        return not is_awaited(latest) and call.request.t <= _get_retry_deadline(latest, is_same_session=False)

    def add_retry(self, call: Call) -> None:
        self.retries.append(call)
        if len(self.retries) > _MAX_RETRIES:
            self._evicted_execution_count += was_accepted(self.retries.pop(0))

    def _was_delivered(self, call: Call) -> bool:
        """Return whether the client accepted a response to `call`. It discards responses to cancelled calls."""
        answered_at = call.answered_at
        if answered_at is None or call.http_error_status:
            return False
        if call.cancelled_at is None or call.cancelled_at > answered_at:
            return True
        was_retried = any(call.cancelled_at <= retry.request.t <= answered_at for retry in self.retries)
        return not (call.exchange.is_faulted or was_retried)


def is_same_client(first: Exchange, second: Exchange) -> bool:
    """Whether both exchanges have the same server, clientInfo, address, User-Agent and credentials."""
    if first.session is second.session and first.session.has_single_client:
        return True
    if first.server is not second.server or first.request.address != second.request.address:
        return False
    if first.request.headers.get("user-agent") != second.request.headers.get("user-agent"):
        return False
    names = _get_client_name(first), _get_client_name(second)
    if all(names) and names[0] != names[1]:
        return False
    # A client whose credentials were rejected is expected to come back with others.
    was_rejected = first.delivered_head is not None and first.delivered_head.status in _AUTH_ERROR_STATUSES
    return was_rejected or _get_credentials(first) == _get_credentials(second)


def is_awaited(call: Call) -> bool:
    """Return whether the client is still waiting for the response to `call`."""
    return call.status == "pending" and not call.exchange.session.is_ended and not call.exchange.has_gap


def was_accepted(call: Call) -> bool:
    """Whether the wire shows that the server ran the call, or began to. False where traffic went unaudited."""
    exchange, response = call.exchange, call.response
    if call.answered_at is None and _may_have_been_delivered_in_gap(call):
        return False
    if response is not None:
        return response.kind == RESULT and response.result.get("resultType") != "input_required"
    was_interrupted = exchange.is_faulted or (
        exchange.client_end is not None and exchange.client_end.ended_by != "client"
    )
    if call.cancelled_at is not None and not (was_interrupted and call.stream):  # the server may have stopped it
        return False
    if exchange.session.transport == STDIO:  # progress is the only acknowledgement
        return call.active_at > call.request.t
    return 200 <= exchange.status < 300


def get_retry_delay(exchange: Exchange) -> float:
    """Return the delay in seconds that an SSE `retry` field or a Retry-After header gave the client."""
    header = exchange.delivered_head.headers.get("retry-after", "") if exchange.delivered_head else ""
    is_seconds = header.isdecimal() and len(header) <= _MAX_RETRY_AFTER_DIGITS
    return max(int(header) if is_seconds else 0, ((exchange.stream and exchange.stream.retry) or 0) / 1000)


def _has_failed_before(call: Call, t: float) -> bool:
    """Return whether `call` was cancelled, or its connection ended without a response, before the time `t`."""
    end = call.exchange.client_end
    if call.cancelled_at is not None and call.cancelled_at <= t:
        return True
    if call.http_error_status or call.stream is None:
        return call.answered_at is None or bool(call.http_error_status)
    return call.answered_at is None and end is not None and end.t <= t


def _may_have_been_delivered_in_gap(call: Call) -> bool:
    session = call.exchange.session
    if session.transport == LEGACY_SSE and session.standalone_stream is None:  # its stream began before the audit
        return True
    return call.exchange.has_gap or (
        session.has_single_client and session.last_gap_at >= call.request.t and not call.http_error_status
    )


def _get_retry_deadline(call: Call, *, is_same_session: bool) -> float:
    """Return the end of the retry window of `call`.

    The window opens at the call's last activity. A cancellation or the end of the session within the window restarts
    it.
    """
    exchange = call.exchange
    deadlines, delay = exchange.context.deadlines, get_retry_delay(exchange)
    max_window = max(deadlines.response, deadlines.reconnect) + delay
    ends = (exchange.client_end, call.stream and call.stream.last_end)
    opened_at = max([call.active_at, *(end.t for end in ends if end)])
    for reacted_at in (call.cancelled_at, exchange.session.lost_at, exchange.session.closing_at):
        # On stdio and HTTP+SSE no end of an exchange marks the failure, so a call may have waited for any time.
        if reacted_at is not None and (call.stream is None or reacted_at <= opened_at + max_window):
            opened_at = max(opened_at, reacted_at)
    return opened_at + (max_window if is_same_session else deadlines.reconnect + delay)


def _continues_session(earlier: Call, later: Call) -> bool:
    """Return whether `later` is in the session of `earlier`. Without a session ID, the request ID must increase."""
    session = earlier.exchange.session
    if later.exchange.session is not session:
        return False
    first_id, second_id = earlier.request.id, later.request.id
    is_id_increasing = type(first_id) is int and type(second_id) is int and second_id > first_id
    return session.has_single_client or (is_id_increasing and not is_awaited(earlier))


def _is_same_call(earlier: Call, later: Call) -> bool:
    if earlier.method != later.method or earlier.request.params.get("name") != later.request.params.get("name"):
        return False
    return _get_comparable_params(earlier) == _get_comparable_params(later)


def _get_comparable_params(call: Call) -> dict[str, Any]:
    """Return the params of `call` without `_meta`, and without the value of `requestState`, which a retry changes."""
    params = {name: value for name, value in call.request.params.items() if name != "_meta" and value not in ({}, None)}
    return params | {"requestState": "requestState" in params}


def _get_client_name(exchange: Exchange) -> str:
    """Return the name and version from clientInfo, or "" if none was observed."""
    if not exchange.is_stateless:
        return exchange.session.peer_names.get(CLIENT, "")
    info = get_object_at(exchange.messages[0].meta if exchange.messages else None, META_PREFIX + "clientInfo")
    return f"{info.get('name', '')} {info.get('version', '')}".strip()


def _get_credentials(exchange: Exchange) -> tuple[str, dict[str, str]]:
    """Return the query and the credential headers. Omit the query on HTTP+SSE, where it identifies the session."""
    request = exchange.request
    query = request.url.partition("?")[2] if exchange.session.transport == HTTP else ""
    return query, {name: value for name, value in request.headers.items() if name.endswith(_CREDENTIAL_HEADER_SUFFIXES)}
