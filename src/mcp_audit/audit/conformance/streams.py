"""Observers for the suite's scenarios server-sse-polling and server-sse-multiple-streams."""

from mcp_audit.audit.conformance.observer import ERROR_STATUSES, is_valid_request, observe_hook
from mcp_audit.audit.conformance.results import FAILURE, INFO, SUCCESS, WARNING, Results
from mcp_audit.observations.types import CLIENT
from mcp_audit.protocol import hooks
from mcp_audit.protocol.model import NEVER, Call, Event, Exchange
from mcp_audit.protocol.revisions import HTTP, V2025_11, get_revisions_between
from mcp_audit.rules import OK, Verdict
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.traits import EventTrait, HeadTrait
from mcp_audit.wire.headers import JSON, SSE
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS, RESULT, make_id_key

_POLLING_TOOL = "test_reconnection"
_RESUME_CHECK = "server-sse-disconnect-resume"
_FUNCTIONAL_CHECK = "server-sse-streams-functional"
_CONCURRENT_CHECK = "server-accepts-multiple-post-streams"

_RESUME_TIMEOUT_SECONDS = 5.0


class _Concurrency:
    last_overlap_at = NEVER


def _is_concurrent(exchange: Exchange) -> bool:
    """Return whether another POST of the same session was in flight during `exchange`."""
    session = exchange.session
    for call in session.calls.values():
        other_exchange = call.exchange
        if (
            other_exchange is not exchange
            and other_exchange.server_end is None
            and other_exchange.role == "call"
            and call.sender == CLIENT
        ):
            session.state(_Concurrency).last_overlap_at = exchange.context.now
            return True
    return exchange.request.intent == "concurrent" or session.state(_Concurrency).last_overlap_at > exchange.request.t


def _get_tool_call(exchange: Exchange) -> Call | None:
    """Return the call of `exchange` if it is a 2025-11-25 tools/call, as server-sse-polling sends."""
    calls = exchange.calls
    return calls[0] if exchange.revision == V2025_11 and calls and calls[0].method == "tools/call" else None


@observe_hook(hooks.head(role="call", status=hooks.SUCCESS_STATUSES), get_revisions_between(V2025_11))
@applies_only_if(HeadTrait.CONCURRENT)
def observe_accepted_post(exchange: Exchange, results: Results) -> None:
    is_candidate = len(exchange.session.calls) > 1 or exchange.request.intent == "concurrent"
    if exchange.session.transport == HTTP and is_candidate and _is_concurrent(exchange):
        results.record_status(_CONCURRENT_CHECK, SUCCESS)


@observe_hook(
    hooks.head(role="call", status=hooks.SUCCESS_STATUSES, media=(JSON, hooks.OTHER)), get_revisions_between(V2025_11)
)
def observe_post_without_stream(exchange: Exchange, results: Results) -> None:
    if exchange.session.transport == HTTP:
        results.record_status(_FUNCTIONAL_CHECK, INFO, "The server responded without an event stream.")
        if _get_tool_call(exchange):
            results.record_status("server-sse-content-type", INFO, "tools/call got no event stream.")


@observe_hook(hooks.head(role="call", status=(204, 205), media=SSE), [V2025_11])
def observe_bodiless_stream(exchange: Exchange, results: Results) -> None:
    if exchange.session.transport == HTTP and _get_tool_call(exchange):
        results.record_status("server-sse-polling-stream", FAILURE, f"HTTP {exchange.status} has no body to stream.")


@observe_hook(hooks.end(role="call", status=(0, 429, *ERROR_STATUSES)), get_revisions_between(V2025_11))
def observe_rejected_post(exchange: Exchange, results: Results) -> None:
    if exchange.session.transport != HTTP or not is_valid_request(exchange):
        return
    status, call, is_concurrent = exchange.status, _get_tool_call(exchange), _is_concurrent(exchange)
    if not status:
        if exchange.server_end and exchange.server_end.ended_by == "server" and not exchange.has_gap:
            message = "The server closed the connection without a response."
            if is_concurrent:
                results.record_status("server-sse-multiple-streams-error", FAILURE, message)
            if call:
                results.record_status("server-sse-polling-error", FAILURE, message)
        return
    # 404 reports an expired session or an unknown method. In 2026-07-28, 400 carries ordinary JSON-RPC errors.
    has_other_cause = status == 404 or (status == 400 and exchange.is_stateless)
    if is_concurrent and (not has_other_cause or exchange.request.intent == "concurrent"):
        results.record_status(_CONCURRENT_CHECK, FAILURE, f"A concurrent POST got HTTP {status}.")
    if call is None or status == 429 or (is_concurrent and status == 409):
        return
    if status not in (400, 404):
        results.record_status("server-sse-post-request", FAILURE, f"tools/call got HTTP {status}.")
    elif call.request.params.get("name") == _POLLING_TOOL:
        results.record_status("server-sse-test-reconnection-tool", WARNING, f"{_POLLING_TOOL} got HTTP {status}.")


@observe_hook(hooks.event(role="call", position="first"), get_revisions_between(V2025_11))
@fails_only_if(EventTrait.NOT_PRIMING)
def observe_first_event(event: Event, results: Results) -> Verdict:
    frame = event.frame
    if frame.data is None and not frame.id:
        return None
    results.record_status(_FUNCTIONAL_CHECK, SUCCESS)
    if event.exchange.revision != V2025_11:
        return None
    is_priming = frame.id and frame.data is not None and (frame.data == b"{}" or not frame.data.strip())
    message = "The first event of a POST stream is not an event ID with empty data."
    results.record_condition("server-sse-priming-event", is_priming, message, WARNING)
    return OK if is_priming else None


@observe_hook(hooks.end(role="call", status=hooks.SUCCESS_STATUSES, media=SSE), get_revisions_between(V2025_11))
def observe_stream_end(exchange: Exchange, results: Results) -> None:
    end, stream, call = exchange.server_end, exchange.stream, _get_tool_call(exchange)
    if end is None or stream is None or exchange.has_gap:
        return
    if end.ended_by == "server" and not end.is_clean:
        if not exchange.event_count:
            results.record_status(
                _FUNCTIONAL_CHECK, FAILURE, "The server aborted a POST stream before its first event."
            )
        if call:
            results.record_status("server-sse-polling-error", FAILURE, "The server aborted a tools/call stream.")
        return
    if end.ended_by == "server" and not exchange.event_count:
        results.record_status(_FUNCTIONAL_CHECK, SUCCESS)
        if call:
            results.record_status("server-sse-priming-event", WARNING, "A POST stream ended without any event.")
    if call is None or (call.response is None and end.ended_by != "server"):
        return
    # The suite's tool closes its stream early, so a stream that ran to completion only approximates the scenario.
    is_approximate = call.response is not None and call.request.params.get("name") != _POLLING_TOOL
    if stream.has_sent_retry:
        results.record_status("server-sse-retry-field", SUCCESS, provisional=is_approximate)
    else:
        message = "A tools/call stream had no `retry` field."
        results.record_status("server-sse-retry-field", WARNING, message, provisional=is_approximate)
    if call.response is not None:
        results.record_status(_RESUME_CHECK, INFO, "The response arrived on the POST stream, so no resume was needed.")
    elif not stream.event_records or exchange.session.id is None:
        results.record_status(_RESUME_CHECK, INFO, "The stream had no event ID or no session ID to resume with.")


def _get_resumed_calls(exchange: Exchange) -> list[Call]:
    """Return the calls whose response the server has yet to send on this resume."""
    if exchange.resumed_from is None or exchange.stream is None or exchange.has_gap or not is_valid_request(exchange):
        return []
    return [
        call
        for call in exchange.stream.calls
        if call.cancelled_at is None and (call.response is None or call.response.exchange is not exchange)
    ]


def _has_resume_timed_out(exchange: Exchange) -> bool:
    head = exchange.head
    if head is None or not exchange.session.is_timed or exchange.is_faulted:
        return False
    return exchange.context.now - head.t > _RESUME_TIMEOUT_SECONDS


@observe_hook(hooks.event(role="resume"), [V2025_11])
def observe_resumed_event(event: Event, results: Results) -> None:
    for message in event.messages:
        if message.kind in RESPONSE_KINDS and any(
            call.key == make_id_key(message.id) for call in _get_resumed_calls(event.exchange)
        ):
            is_delivered = message.kind == RESULT and not _has_resume_timed_out(event.exchange)
            results.record_condition(_RESUME_CHECK, is_delivered, "A resume delivered no result within 5 s.", WARNING)


@observe_hook(hooks.open_exchange(role="resume"), [V2025_11])
def observe_open_resume(exchange: Exchange, results: Results) -> None:
    if exchange.status in hooks.SUCCESS_STATUSES and _has_resume_timed_out(exchange) and _get_resumed_calls(exchange):
        results.record_status(_RESUME_CHECK, WARNING, "A resume delivered no result within 5 s.")


@observe_hook(hooks.end(role="resume", status=(*hooks.SUCCESS_STATUSES, *ERROR_STATUSES)), [V2025_11])
def observe_resume_end(exchange: Exchange, results: Results) -> None:
    end, status = exchange.server_end, exchange.status
    if end is None or not _get_resumed_calls(exchange):
        return
    if status >= 400:
        results.record_status(_RESUME_CHECK, INFO if status == 405 else WARNING, f"A resume got HTTP {status}.")
    elif (end.ended_by == "server" and not exchange.is_faulted) or _has_resume_timed_out(exchange):
        results.record_status(_RESUME_CHECK, WARNING, "A resume ended without the response.")
        if end.ended_by == "server" and not end.is_clean:
            results.record_status("server-sse-polling-error", FAILURE, "The server aborted a resumed stream.")
