"""Calls that an intermediary delays or blocks, or that the client's timeout ends."""

import re
from dataclasses import dataclass

from mcp_audit.observations.types import ORDINARY_INTENTS
from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE
from mcp_audit.rules import (
    ADVICE,
    ANY_REVISION,
    CLIENT,
    OK,
    SERVER,
    Call,
    Exchange,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.causes.descriptions import (
    describe_intermediary,
    describe_request,
    find_intermediary,
    find_page_title,
    has_html_body,
)
from mcp_audit.rules.causes.unsafe_ids import explain_unsafe_id
from mcp_audit.rules.http.predicates import get_client_key
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.headers import SESSION_ID_HEADER, SSE
from mcp_audit.wire.jsonrpc import NOTIFICATION, RESPONSE_KINDS

_MIN_SILENCE_SECONDS = 2.0
MIN_PROBE_SILENCE_SECONDS = 0.5  # the user of the probe chooses a short call that reports progress as it runs
_MAX_BURST_SECONDS = 0.1
MIN_BURST_PROGRESS_COUNT = 3
_TIMEOUT_STEP_SECONDS = 5  # a round duration is a multiple of this
_TIMEOUT_TOLERANCE_SECONDS = 0.5
_TIMEOUT_REASON_PATTERN = re.compile(r"time[d ]*-?out|deadline", re.IGNORECASE)


@dataclass(slots=True)
class _ProgressHistory:
    first_at: float
    event_count: int = 0


@track(on.message(sender=SERVER, kind=NOTIFICATION, method="notifications/progress"), transports=[HTTP])
def _track_progress(message: Message) -> None:
    exchange = message.exchange
    if message.call is not None and message.call.exchange is exchange:
        cache, key = exchange.context.rule_cache, ("progress history", exchange.id)
        if (history := cache.get(key)) is None:
            cache.put(key, history := _ProgressHistory(message.t))
        history.event_count += 1


def _is_primed(exchange: Exchange) -> bool:
    records = exchange.stream.event_records if exchange.stream else []
    return bool(records and not records[0].label)


def _has_only_progress(exchange: Exchange, progress_count: int) -> bool:
    """Return whether the stream carried only a priming event, `progress_count` notifications and the response."""
    return exchange.event_count <= progress_count + 1 + _is_primed(exchange)


@rule(
    "stream-buffered",
    ADVICE,
    SERVER,
    on.message(sender=SERVER, kind=RESPONSE_KINDS),
    revisions=ANY_REVISION,
    transports=[HTTP],
    spec="https://nginx.org/en/docs/http/ngx_http_proxy_module.html#proxy_buffering",
    unless=["sse-compressed"],
    timed=True,
)
@applies_only_if(MessageTrait.SLOW_RESULT, MessageTrait.NOT_RESULT, MessageTrait.PROBE)
def check_stream_buffered(message: Message) -> Verdict:
    """The events of a slow call arrive as they are sent, not in one burst with the response.

    Why: The user sees no progress, idle timeouts end the call, and a sampling or elicitation request is held back
    while the server waits for its response.

    Fix: Turn off response buffering in the intermediary (in nginx, `proxy_buffering off` or the response header
    `X-Accel-Buffering: no`), and flush after each event.

    Legal: A fast call, a slow call that sends only a final notification and its response, and a stream whose
    keep-alives arrive on time.
    Also a burst after prompt headers that turn buffering off and name no intermediary.
    """
    exchange = message.exchange
    elapsed_seconds = message.t - exchange.request.t
    if elapsed_seconds < (MIN_PROBE_SILENCE_SECONDS if exchange.request.intent else _MIN_SILENCE_SECONDS):
        return None
    call, head = message.call, exchange.head
    if call is None or call.exchange is not exchange or head is None or exchange.media != SSE:
        return None
    if exchange.is_faulted or exchange.has_gap or len(exchange.calls) > 1:
        return None
    history = exchange.context.rule_cache.get(("progress history", exchange.id))
    progress_count = history.event_count if history else 0
    if history and message.t - history.first_at > _MAX_BURST_SECONDS:
        return OK
    has_progress_burst = progress_count >= MIN_BURST_PROGRESS_COUNT
    if message.t - head.t <= _MAX_BURST_SECONDS:
        # An origin server may itself delay its headers until its first event, which may be a final notification.
        has_early_event = _is_primed(exchange) or progress_count > 1
        if not has_progress_burst and not (has_early_event and find_intermediary(exchange)):
            return None
        burst = f"the headers and all {exchange.event_count} events"
    elif (
        has_progress_burst
        and (find_intermediary(exchange) or exchange.reply_headers.get("x-accel-buffering") != "no")
        and _has_only_progress(exchange, progress_count)
        and exchange.session.max_idle_seconds >= 0.9 * (message.t - head.t)
    ):
        burst = f"all {progress_count} progress notifications and the response"
    else:
        return None
    return Violation(
        f"{describe_request(call.request)} was silent for {elapsed_seconds:.1f} s, then {burst} arrived at once"
        f"{describe_intermediary(exchange)}.",
        call,
    )


@rule(
    "gateway-page-served",
    ADVICE,
    SERVER,
    on.end(role=("call", "initialize"), intent=ORDINARY_INTENTS, status=on.ERROR_STATUSES),
    revisions=ANY_REVISION,
    transports=[HTTP, LEGACY_SSE],
    spec="https://www.rfc-editor.org/rfc/rfc9110#name-intermediaries",
)
def check_gateway_page_served(exchange: Exchange) -> Verdict:
    """A valid call does not get an HTML error page.

    Why: The page has no JSON-RPC error for the client to report. It usually comes from a gateway, a firewall or a web
    framework in front of the MCP handler.

    Fix: Look up the request in the log of the component that served the page. Exempt the endpoint from bot challenges
    and body inspection, or repair the route to the server.

    Legal: A 401 or 429, a 404 for an ended session, a client that is detecting the server's transport or revision,
    and a request that violates another rule.
    """
    status = exchange.status
    if not exchange.calls or status in (401, 429) or exchange.session.is_altered or not has_html_body(exchange):
        return None
    request = exchange.calls[0].request
    if status in (400, 404, 405) and request.method in ("initialize", "server/discover"):
        return None
    if status == 404 and (SESSION_ID_HEADER in exchange.request.headers or exchange.session.transport == LEGACY_SSE):
        return None
    if exchange.violated_rule_ids - {"peer-info-missing"}:
        return None
    title = find_page_title(exchange)
    page = f"the HTML page {show(title)}" if title else "an HTML page"
    return Violation(
        f"{describe_request(request)} got HTTP {status} with {page}{describe_intermediary(exchange)}.",
        group=str(status),
    )


@dataclass(frozen=True, slots=True)
class _Abort:
    """The latest call that a client stopped waiting for."""

    call_identity: tuple[object, ...]
    t: float
    timeouts: frozenset[int]  # the round durations since its request and since its latest progress


def _find_round_durations(*durations: float) -> frozenset[int]:
    return frozenset(
        rounded
        for seconds in durations
        if (rounded := round(seconds / _TIMEOUT_STEP_SECONDS) * _TIMEOUT_STEP_SECONDS)
        and abs(seconds - rounded) <= min(_TIMEOUT_TOLERANCE_SECONDS, rounded / 40)
    )


def _check_aborted_call(call: Call, reason: str = "") -> Verdict:
    exchange, context = call.exchange, call.exchange.context
    if call.response or call.http_error_status or call.method in SUBSCRIPTION_METHODS or exchange.is_faulted:
        return None
    if exchange.session.transport == HTTP and exchange.server_end and exchange.server_end.ended_by != "client":
        return None
    key, identity = ("latest abort", exchange.server.id, get_client_key(exchange)), (exchange.id, call.key)
    previous: _Abort | None = context.rule_cache.get(key)
    if previous is not None and previous.call_identity == identity:  # both cancelled and disconnected
        return None
    timeouts = _find_round_durations(context.now - call.request.t, context.now - call.active_at)
    context.rule_cache.put(key, _Abort(identity, context.now, timeouts))
    if previous is None or not (shared_timeouts := timeouts & previous.timeouts):
        return None
    if context.now - previous.t < context.deadlines.grace and not _TIMEOUT_REASON_PATTERN.search(reason):
        return None  # one action of the user can end parallel calls
    if call.progress_token is None:
        progress, fix = "It asked for no progress.", ""
    elif call.active_at > call.request.t:
        progress = "It asked for progress, and received it."
        fix = "Raise the client's timeout, and reset it on each progress notification."
    else:
        progress = "It asked for progress, and received none."
        fix = "Raise the client's timeout, or make the server send progress and reset the timeout on each notification."
    violation = Violation(
        f"The client stopped waiting for {describe_request(call.request)} after {min(shared_timeouts)} s, as for an "
        f"earlier call: a fixed timeout on the client's side ends them. {progress}",
        call,
        fix=fix,
        withdraw_if=lambda: call.cancelled_at is None and call.answered_at is not None,
    )
    return explain_unsafe_id(violation, call.request.id) if call.active_at == call.request.t else violation


@rule(
    "call-timed-out",
    ADVICE,
    CLIENT,
    on.message(sender=CLIENT, kind=NOTIFICATION, method="notifications/cancelled"),
    revisions=ANY_REVISION,
    spec="2026-07-28/basic/patterns/cancellation#timeouts",
    timed=True,
)
def check_call_timed_out(message: Message) -> Verdict:
    """Calls are not ended by a fixed timeout of the client while the server is still working.

    Why: Every call that takes longer fails, although the server may complete it.

    Fix: Raise the client's timeout, or send a `progressToken` and reset the timeout on each progress notification.

    Legal: A single cancellation, cancellations after different durations, and a stream that the server ended.
    """
    call = message.call
    if call is None or "request-unanswered" in call.exchange.violated_rule_ids:
        return None
    return _check_aborted_call(call, str(message.params.get("reason"))[:200])


@check_call_timed_out.register_check(on.close(role="call", by="client"))
def _check_disconnect(exchange: Exchange) -> Verdict:
    if len(exchange.calls) != 1 or "request-unanswered" in exchange.violated_rule_ids:
        return None
    return _check_aborted_call(exchange.calls[0])
