"""Lists the calls that got an HTTP error, lost their stream or are still waiting, with the state of each."""

from typing import NamedTuple

from mcp_audit.audit.engine import Audit
from mcp_audit.audit.evidence import find_exchange_secrets, get_session_label
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord
from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.model import Call, Exchange
from mcp_audit.reports.call_causes import InputRequests, describe_response
from mcp_audit.reports.escaping import format_count
from mcp_audit.reports.model import IncompleteCall
from mcp_audit.rules.causes.descriptions import get_tool_name
from mcp_audit.rules.quoting import shorten_quotes, truncate_text
from mcp_audit.wire.error_codes import METHOD_NOT_FOUND
from mcp_audit.wire.headers import SSE

MAX_LISTED_CALLS = 50
_MAX_RETAINED_REQUEST_BYTES = 8 << 20
_MIN_REPORTED_DELAY_SECONDS = 0.9
# Older servers reject server/discover, and subscriptions have no response.
_IGNORED_METHODS = ("server/discover", *SUBSCRIPTION_METHODS)


class _MaskedLabels(NamedTuple):
    method: str
    id: str
    tool: str
    response: str
    source: tuple[int, int]  # the HTTP status and the body size that `response` describes


class IncompleteCalls:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._tracked_calls: dict[Call, Exchange] = {}  # each with its most recently closed exchange
        self._dropped_count = 0
        self._unreachable_count = 0
        self._labels: dict[Call, _MaskedLabels] = {}  # cached, because masking scans the whole request
        self._input_requests = InputRequests(audit)
        audit.add_listener(on.call_finished(outcome="http-error"), self._on_http_error)
        audit.add_listener(on.close(role=("call", "initialize")), self._on_request_closed)
        audit.add_listener(on.close(role="resume"), self._on_resume_closed)

    def _on_http_error(self, record: CallRecord) -> None:
        self._track_call(record.call)

    def _on_request_closed(self, exchange: Exchange) -> None:
        """Track the calls whose stream closed before a response. They may not be finished: the client can resume."""
        for call in exchange.calls:
            self._unreachable_count += _is_server_unreachable(exchange)
            if call.answered_at is None and call.stream is not None:
                self._track_call(call)

    def _on_resume_closed(self, exchange: Exchange) -> None:
        for call in exchange.stream.calls if exchange.stream else ():
            if call in self._tracked_calls:
                self._tracked_calls[call] = exchange

    @property
    def is_server_unreachable(self) -> bool:
        return 0 < self._unreachable_count == self._audit.tracker.calls.call_count

    def _track_call(self, call: Call) -> None:
        tracked_calls = self._tracked_calls
        if _is_reportable(call):
            tracked_calls[call] = call.exchange
        while len(tracked_calls) > MAX_LISTED_CALLS or (
            len(tracked_calls) > 1
            and sum(len(other.request.raw) for other in tracked_calls) > _MAX_RETAINED_REQUEST_BYTES
        ):
            evicted = next((other for other in tracked_calls if other.status == "answered"), next(iter(tracked_calls)))
            del tracked_calls[evicted]
            self._dropped_count += 1

    def list_entries(self) -> tuple[list[IncompleteCall], int]:
        """Return the entries for the report, and the number of omitted calls."""
        context = self._audit.context
        idle_cutoff = context.now - context.deadlines.silence
        # `_on_request_closed` has already tracked each call whose stream closed.
        waiting = (
            call
            for call in self._audit.tracker.calls.open_calls
            if call.active_at <= idle_cutoff
            and call.status == "pending"
            and not (call.stream and call.exchange.client_end)
        )
        calls = list(dict.fromkeys([*self._tracked_calls, *filter(_is_reportable, waiting)]))
        self._labels = {call: self._get_labels(call) for call in calls[:MAX_LISTED_CALLS]}
        return list(map(self._build_entry, self._labels)), self._dropped_count + len(calls[MAX_LISTED_CALLS:])

    def _get_labels(self, call: Call) -> _MaskedLabels:
        source = call.exchange.status, len(call.exchange.body)
        if (labels := self._labels.get(call)) is not None and labels.source == source:
            return labels
        masker, exchange_secrets = self._audit.masker, find_exchange_secrets(call.exchange)
        method, id_, tool = (
            truncate_text(masker.mask_text(text[:2000], exchange_secrets), 80)
            for text in (call.method, repr(call.request.id), get_tool_name(call.request) or "")
        )
        response = shorten_quotes(masker.mask_text(describe_response(call.exchange), exchange_secrets))
        return _MaskedLabels(method, id_, tool, response, source)

    def _build_entry(self, call: Call) -> IncompleteCall:
        labels = self._labels[call]
        causes = (labels.response, self._input_requests.describe_latest(call)) if call.status != "answered" else ()
        detail = "; ".join(filter(None, (_describe_call(call), *causes)))
        session = get_session_label(call.exchange.session, self._audit.masker)
        last_exchange = self._tracked_calls.get(call, call.exchange)
        status = "pending" if call.status == "broken" and last_exchange.is_cut_by_shutdown else call.status
        is_faulted = call.exchange.is_faulted or last_exchange.is_faulted
        return IncompleteCall(
            method=labels.method,
            tool=labels.tool or None,
            id=labels.id,
            session=session,
            fate=status,
            detail=detail,
            faulted=is_faulted,
        )


def _is_reportable(call: Call) -> bool:
    exchange = call.exchange
    return exchange.request.intent is None and not exchange.has_gap and call.method not in _IGNORED_METHODS


def _is_server_unreachable(exchange: Exchange) -> bool:
    """Return whether the proxy generated a 502 because the server sent no response."""
    return (
        exchange.head is None
        and not exchange.is_faulted
        and bool(exchange.delivered_head and exchange.delivered_head.status == 502)
    )


def _describe_http_error(call: Call) -> str:
    exchange, session = call.exchange, call.exchange.session
    if _is_server_unreachable(exchange):
        return "the server could not be reached or gave no reply, so the proxy answered with HTTP 502"
    description = f"{call.status} with HTTP {call.http_error_status}"
    if 200 <= exchange.status < 300:
        description += " after the server had accepted it"
    if exchange.head is None or exchange.is_faulted:
        return description
    if (wait_seconds := exchange.head.t - call.request.t) >= _MIN_REPORTED_DELAY_SECONDS:
        description += f" after {wait_seconds:.1f} s"
    if (
        call.http_error_status == 404
        and session.id
        and session.negotiated_at
        and exchange.error.get("code") != METHOD_NOT_FOUND
    ):
        age_seconds = exchange.head.t - session.negotiated_at
        description += f", in a session {age_seconds:.1f} s old: "
        description += "it has ended, or the request reached a replica that does not know it"
    return description


def _describe_idle_time(exchange: Exchange) -> str:
    """Describe the idle time before the server cut the connection, or return an empty string."""
    end = exchange.client_end
    if end is None or end.ended_by != "server" or end.is_clean or not exchange.session.is_timed:
        return ""
    idle_seconds = end.t - max(exchange.sent_at, exchange.request.t)
    return (
        f" after {idle_seconds:.1f} s of silence, as by an idle timeout or a crash"
        if idle_seconds >= _MIN_REPORTED_DELAY_SECONDS
        else ""
    )


def _describe_call(call: Call) -> str:
    if call.http_error_status:
        return _describe_http_error(call)
    exchange, stream = call.exchange, call.stream
    parts = []
    if (client_end := exchange.client_end) is not None and stream is not None and not exchange.is_cut_by_shutdown:
        ended_by = "" if client_end.ended_by == "unknown" else f" by the {client_end.ended_by}"
        parts.append(
            f"its stream was {'ended' if client_end.is_clean else 'cut'}{ended_by}{_describe_idle_time(exchange)}"
        )
        if stream.resume_count:
            parts.append(f"{format_count(stream.resume_count, 'try', 'tries')} to resume")
        elif not exchange.is_stateless:
            parts.append("never resumed" if stream.cursor else "no event ID to resume from")
    elif exchange.request.http_method == "POST" and exchange.delivered_head is None:
        parts.append("the reply's headers have not arrived")
    elif stream is not None and exchange.session.is_timed and exchange.media == SSE and not exchange.is_faulted:
        idle_seconds = exchange.context.now - exchange.sent_at
        events = format_count(exchange.event_count, "event")
        parts.append(f"its stream is open, brought {events} and is quiet for {idle_seconds:.1f} s")
    if call.answered_at is not None:
        parts.append(f"answered after {call.answered_at - call.request.t:.1f} s")
    elif call.cancelled_at is not None:
        parts.append(f"cancelled after {call.cancelled_at - call.request.t:.1f} s")
    elif call.response:
        parts.append(f"the answer never reached the {call.sender}")
    else:
        parts.append(f"no answer in {exchange.context.now - call.request.t:.1f} s")
    return "; ".join(parts)
