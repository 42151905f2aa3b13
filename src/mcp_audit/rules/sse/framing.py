"""Whether a standard SSE client can read a stream."""

from dataclasses import dataclass

from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, V2025_03, V2025_06, V2025_11, V2026_07
from mcp_audit.rules import (
    ADVICE,
    ANY_REVISION,
    OK,
    SERVER,
    SHOULD,
    Event,
    Exchange,
    Later,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.resumption.common import RECEIVING_SPEC, SENDING_SPEC
from mcp_audit.rules.traits import EndTrait, EventTrait
from mcp_audit.wire.headers import SSE

_NOT_PRIMED_MESSAGE = "The stream of {} does not begin with a priming event (an ID with empty data)."


@dataclass(slots=True)
class _HandshakePriming:
    verdict: Verdict = None  # on the first event of the `initialize` stream


@rule(
    "priming-event-missing",
    SHOULD,
    SERVER,
    on.event(role="call", position="first"),
    revisions=[V2025_11],
    transports=[HTTP],
    spec=SENDING_SPEC,
    unless=["version-header-missing", "version-header-mismatch"],  # the server may assume an older revision
)
@fails_only_if(EventTrait.NOT_PRIMING)
def check_priming_event_missing(event: Event) -> Verdict:
    """A POST's event stream begins immediately with a priming event: an ID with empty data.

    Why: Until the client holds an event ID it cannot resume, so a connection that drops before the first message loses
    the call.

    Fix: Send `id: <unique ID>`, `data:` and a blank line as soon as the stream opens. The official SDKs do so once they
    have an event store.

    Legal: JSON responses, GET streams, older revisions, and comments or a lone `retry` ahead of the priming event.
    """
    return _check_first_event(event)


def _check_first_event(event: Event) -> Verdict:
    exchange, frame, stream = event.exchange, event.frame, event.exchange.stream
    if stream is None or (frame.data is None and not frame.id and not frame.is_oversize):
        return None
    if frame.id and frame.data == b"":
        delay = event.t - exchange.head.t if exchange.head else 0.0
        if delay <= exchange.context.deadlines.grace:
            return OK
        if not exchange.session.is_timed or exchange.is_faulted or "content-encoding" in exchange.reply_headers:
            return None
        return Violation(
            f"The priming event of {show(stream.method)} came {delay:.0f} s after the response headers.",
            fix="Flush the priming event together with the response headers, before the work begins.",
        )
    violation = Violation(_NOT_PRIMED_MESSAGE.format(show(stream.method)))
    if frame.data is not None or frame.is_oversize:
        return violation

    def evaluate() -> Verdict:
        """A block without a `data` line is not dispatched, but a priming event may follow it."""
        return None if len(stream.event_records) > 1 and not stream.event_records[1].label else violation

    return Later(exchange.context.deadlines.grace, evaluate, at_stop=True)


@track(on.event(role="initialize", position="first"), revisions=[V2025_11], transports=[HTTP])
def _track_handshake_priming(event: Event) -> None:
    event.exchange.session.state(_HandshakePriming).verdict = _check_first_event(event)


@check_priming_event_missing.register_check(on.message(sender=SERVER, kind="result", method="initialize"))
def _check_handshake_priming(message: Message) -> Verdict:
    """Return the stored verdict. Only the `initialize` result determines the revision of its own stream."""
    if message.event is None or message.exchange.role != "initialize":
        return None
    priming = message.session.state(_HandshakePriming)
    verdict, priming.verdict = priming.verdict, None
    return verdict


@rule(
    "priming-event-to-old-client",
    ADVICE,
    SERVER,
    on.event(),
    revisions=[V2025_03, V2025_06],
    transports=[HTTP],
    spec="2025-06-18/basic/transports#sending-messages-to-the-server",
)
def check_priming_event_to_old_client(event: Event) -> Verdict:
    """Events with empty data are not sent to clients whose revision has no priming events.

    Why: Such a client treats every event as a message, and fails on parsing an empty one.

    Fix: Prime a stream only when the session's revision is 2025-11-25.

    Legal: Comments, blocks without a `data` line, and the response to an `initialize` that requested 2025-11-25.
    """
    exchange = event.exchange
    if event.frame.data != b"" or event.frame.type not in (None, "message"):
        return OK
    if exchange.role == "initialize" and exchange.messages[0].params.get("protocolVersion") != exchange.revision:
        return None
    return Violation(f"An event with empty data was sent to a {exchange.revision} client.")


@rule(
    "sse-stream-broken",
    ADVICE,
    SERVER,
    on.end(status=on.SUCCESS_STATUSES, media=SSE, by="server"),
    revisions=ANY_REVISION,
    transports=[HTTP, LEGACY_SSE],
    spec="https://html.spec.whatwg.org/multipage/server-sent-events.html#event-stream-interpretation",
)
@fails_only_if(EndTrait.TRUNCATED)
def check_sse_stream_broken(exchange: Exchange) -> Verdict:
    """An event stream consists of complete events.

    Why: A client dispatches an event at the blank line that ends it. Without that line, or without `data:` in front of
    it, the message is silently dropped.

    Fix: Put `data: ` before each line of a message, and end each event with a blank line.

    Legal: Cuts by the client or by this proxy, comments, CR or CRLF, a BOM, multi-line data and unknown fields.
    """
    truncated_frame = exchange.truncated_frame
    if truncated_frame is None:
        return OK
    if truncated_frame.data:
        return Violation(
            f"The stream ended inside an event, so the client drops {show(truncated_frame.data.decode('latin-1'))}.",
            fix="End each event with a blank line, the last one too.",
        )
    return _check_unknown_line(truncated_frame.unknown_line)


@check_sse_stream_broken.register_check(on.event())
@applies_only_if(EventTrait.UNKNOWN_LINE)
def _check_unframed_message(event: Event) -> Verdict:
    return _check_unknown_line(event.frame.unknown_line) if event.frame.unknown_line else None


def _check_unknown_line(line: bytes | None) -> Verdict:
    if line and line.lstrip().startswith(b"{") and b'"jsonrpc"' in line:
        return Violation(
            "A message in the event stream has no `data:` prefix, so the client skips it.",
            fix="Put `data: ` before each line of a message.",
        )
    return None


@rule(
    "sse-event-type-unexpected",
    ADVICE,
    SERVER,
    on.event(),
    revisions=ANY_REVISION,
    transports=[HTTP, LEGACY_SSE],
    spec="2024-11-05/basic/transports#http-with-sse",
)
@fails_only_if(EventTrait.CUSTOM_TYPE)
def check_sse_event_type_unexpected(event: Event) -> Verdict:
    """A JSON-RPC message is sent in an event of type `message`, or of no type.

    Why: Clients listen for that type only, and ignore a message in an event of another type.

    Fix: Omit the `event:` line, or write `event: message`.

    Legal: The `endpoint` event of HTTP+SSE, and named keep-alive events that hold no JSON-RPC.
    """
    if not event.messages:
        return None
    kind = event.frame.type
    return OK if not kind or kind == "message" else Violation(f"A message was sent in an event of type {show(kind)}.")


@rule(
    "accel-buffering-header-missing",
    SHOULD,
    SERVER,
    on.head(role="call", status=on.SUCCESS_STATUSES, media=SSE),
    revisions=[V2026_07],
    transports=[HTTP],
    spec=RECEIVING_SPEC,
)
def check_accel_buffering_header_missing(exchange: Exchange) -> Verdict:
    """An event stream carries `X-Accel-Buffering: no`.

    Why: Without it a reverse proxy such as nginx delays events until its buffer is full.

    Fix: Set the header on every `text/event-stream` response.

    Legal: JSON responses, and responses that came through nginx or another gateway, which may have consumed the header.
    """
    return _check_buffering_header(exchange)


# A server's first stream shows only in its body that the server implements 2026-07-28.
@check_accel_buffering_header_missing.register_check(on.end(role="call", status=on.SUCCESS_STATUSES, media=SSE))
def _check_buffering_header(exchange: Exchange) -> Verdict:
    if not exchange.server.is_stateless:
        return None
    headers = exchange.reply_headers
    if headers.get("x-accel-buffering", "").lower() == "no":
        return OK
    has_gateway = any(
        name in headers.get("server", "").lower() for name in ("nginx", "openresty", "cloudflare", "envoy")
    )
    if has_gateway or "via" in headers:
        return None
    return Violation("An event stream lacks the header X-Accel-Buffering: no.")
