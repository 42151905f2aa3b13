"""The `endpoint` event, which tells an HTTP+SSE client where to send its messages."""

import re
from collections.abc import Hashable
from urllib.parse import urlsplit

from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, HTTP, LEGACY_SSE
from mcp_audit.rules import (
    CLIENT,
    MUST,
    OK,
    SERVER,
    Event,
    Exchange,
    Later,
    Session,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.http.predicates import ACCESS_CONTROL_STATUSES, accepts_json_and_sse, get_client_key
from mcp_audit.rules.lifecycle.handshake import Handshake
from mcp_audit.wire.headers import SESSION_ID_HEADER, SSE, VERSION_HEADER

_SPEC = "2024-11-05/basic/transports#http-with-sse"
_REVISIONS = (*HANDSHAKE_REVISIONS, None)  # the stream opens before there is a revision
_NON_URI_PATTERN = re.compile(rb'\A[{\["]|\s')  # JSON, or several words


def _make_client_key(namespace: str, exchange: Exchange) -> Hashable:
    return namespace, hash(urlsplit(exchange.request.url).netloc), get_client_key(exchange)


def get_latest_legacy_session(exchange: Exchange) -> Session | None:
    """Return the latest HTTP+SSE session opened on the same host with the same `get_client_key`."""
    session: Session | None = exchange.context.rule_cache.get(_make_client_key("legacy session", exchange))
    return session


@track(on.request(role="listen"), transports=[LEGACY_SSE])
def _track_legacy_session(exchange: Exchange) -> None:
    exchange.context.rule_cache.put(_make_client_key("legacy session", exchange), exchange.session)


@track(on.head(role="initialize", status=(404, 405)), transports=[HTTP])
def _track_rejected_initialize(exchange: Exchange) -> None:
    """Record that the endpoint is not Streamable HTTP, so the client's next GET is for HTTP+SSE."""
    if SESSION_ID_HEADER not in exchange.request.headers:
        exchange.context.rule_cache.put(_make_client_key("no streamable http", exchange), exchange.request.t)


@rule(
    "endpoint-event-missing",
    MUST,
    SERVER,
    on.event(role="listen"),
    revisions=_REVISIONS,
    transports=[HTTP, LEGACY_SSE],
    spec=_SPEC,
)
def check_endpoint_event_missing(event: Event) -> Verdict:
    """An HTTP+SSE stream opens with an `endpoint` event that contains a URI.

    Why: The client has no URI for `initialize`, and waits until its timeout.

    Fix: Write `event: endpoint` with the bare URI as its data first, and flush it.

    Legal: A relative URI, comments ahead of the event, and the GET stream of Streamable HTTP.
    """
    exchange, frame = event.exchange, event.frame
    if frame.type != "endpoint" or frame.data is None or exchange.session.id is not None:
        return None
    if exchange.session.transport == HTTP:
        exchange.context.rule_cache.put(("opened with endpoint", exchange.id), exchange.event_count == 1)
        is_late = exchange.event_count > 1 and exchange.session.negotiated_at is None
        return Violation("The `endpoint` event is not the stream's first.") if is_late else None
    uri = frame.data.strip()
    if exchange.session.endpoint is None or _NON_URI_PATTERN.search(uri):
        return Violation("The `endpoint` event does not contain a bare URI.")
    return OK


@check_endpoint_event_missing.register_check(on.head(role="listen", status=200, media=SSE))
def _check_stream_after_fallback(exchange: Exchange) -> Verdict:
    request, context, session = exchange.request, exchange.context, exchange.session
    if (
        session.transport != HTTP
        or session.negotiated_at is not None
        or request.headers.keys() & {SESSION_ID_HEADER, VERSION_HEADER}
    ):
        return None
    rejected_at = context.rule_cache.get(_make_client_key("no streamable http", exchange))
    if (
        rejected_at is None
        or request.t - rejected_at > context.deadlines.reconnect
        or session.server.has_issued_session_id
    ):
        return None

    def evaluate() -> Verdict:
        end = exchange.server_end
        has_timed_out = (end.t if end else context.now) - request.t >= context.deadlines.grace and session.is_timed
        if (
            exchange.is_faulted
            or exchange.has_gap
            or not (exchange.event_count or has_timed_out or (end and end.ended_by == "server"))
        ):
            return None
        return Violation(
            "The client fell back to HTTP+SSE, and the stream did not open with an `endpoint` event.",
            withdraw_if=lambda: bool(context.rule_cache.get(("opened with endpoint", exchange.id))),
        )

    return Later(context.deadlines.grace, evaluate, at_stop=True)


@rule(
    "endpoint-ignored",
    MUST,
    CLIENT,
    on.request(role=("initialize", "other")),
    revisions=_REVISIONS,
    transports=[HTTP, LEGACY_SSE],
    spec=_SPEC,
)
def check_endpoint_ignored(exchange: Exchange) -> Verdict:
    """An HTTP+SSE client POSTs its messages to the URI that the server announced.

    Why: The URI identifies the session, so a message sent anywhere else is rejected or lost.

    Fix: Resolve the event's data against the stream's URL, and keep its query.

    Legal: An attempt at Streamable HTTP, a new endpoint after a reconnection, and any URI that the server accepts.
    """
    request, context = exchange.request, exchange.context
    if exchange.session.transport == LEGACY_SSE and exchange.session.whole:
        if not any("jsonrpc" in message.body for message in exchange.messages):
            return None
        return (
            OK
            if request.http_method == "POST"
            else Violation(f"A message was sent with {show(request.http_method)}, not POST.")
        )
    legacy_session = (
        get_latest_legacy_session(exchange)
        if exchange.role == "initialize" and not accepts_json_and_sse(exchange)
        else None
    )
    if legacy_session is None or legacy_session.endpoint is None or legacy_session.is_ended or not legacy_session.whole:
        return None

    def evaluate() -> Verdict:
        if (
            legacy_session.state(Handshake).is_started
            or legacy_session.is_altered
            or exchange.status in ACCESS_CONTROL_STATUSES
        ):
            return None
        if exchange.status not in range(400, 500) or exchange.status == 406:
            return None
        return Violation("`initialize` was not sent to the URI in the `endpoint` event, and was rejected.")

    return Later(context.deadlines.grace, evaluate, at_stop=True)
