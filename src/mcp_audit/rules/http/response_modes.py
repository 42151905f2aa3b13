"""Whether a client reads both JSON and SSE responses, tested by a fault that converts between them."""

from collections.abc import Hashable

from mcp_audit.protocol.revisions import HTTP, V2025_03, get_revisions_between
from mcp_audit.rules import CLIENT, MUST, OK, Exchange, Later, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.lifecycle.handshake import Handshake
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.traits import EndTrait
from mcp_audit.wire.headers import JSON, SSE, parse_media_type
from mcp_audit.wire.jsonrpc import RESULT, make_id_key


@rule(
    "reply-mode-unsupported",
    MUST,
    CLIENT,
    on.close(role=("initialize", "call"), status=200),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec="2026-07-28/basic/transports/streamable-http#sending-messages",
)
@applies_only_if(EndTrait.FAULTED)
def check_reply_mode_unsupported(exchange: Exchange) -> Verdict:
    """A client reads a response whether it comes as JSON or as an event stream.

    Why: The server chooses the type for each request, so a client that reads only one type fails on half of all
    servers.

    Fix: Branch on the response's Content-Type.

    Legal: A client that is slow or has nothing more to send, a response that contains an error, and a version that it
    did not request.
    """
    if (
        not exchange.is_faulted
        or exchange.delivered_head is None
        or exchange.client_end is None
        or len(exchange.calls) != 1
    ):
        return None
    media_type, call = parse_media_type(exchange.delivered_head.headers.get("content-type", "")), exchange.calls[0]
    if {media_type, exchange.media} != {JSON, SSE} or call.response is None or call.response.kind != RESULT:
        return None
    if call.answered_at is None and exchange.client_end.ended_by != "client":
        return None
    if exchange.role == "initialize":
        return Later(
            exchange.context.deadlines.silence, lambda: _check_handshake_continued(exchange, media_type), at_stop=True
        )
    if call.answered_at is not None:
        exchange.context.rule_cache.put(_make_cache_key(exchange, call.key), (call.answered_at, media_type))
    return None


def _check_handshake_continued(exchange: Exchange, media_type: str) -> Verdict:
    """Check that the client continued after `initialize`, which `notifications/initialized` must follow."""
    session, context = exchange.session, exchange.context
    handshake = session.state(Handshake)

    def has_continued() -> bool:
        return handshake.is_confirmed or handshake.requested_at is not None

    if has_continued():
        return OK
    if not session.whole or session.version != handshake.requested_revision or exchange.client_end is None:
        return None
    if context.now < exchange.client_end.t + context.deadlines.silence and session.closing_at is None:
        return None
    text = f"The client did not continue after the result of `initialize` was delivered as {media_type}."
    return Violation(text, withdraw_if=has_continued)


@check_reply_mode_unsupported.register_check(on.message(sender=CLIENT, method="notifications/cancelled"))
def _check_cancel_after_delivery(message: Message) -> Verdict:
    context, request_id = message.exchange.context, message.params.get("requestId")
    delivered = context.rule_cache.get(_make_cache_key(message.exchange, make_id_key(request_id)))
    if delivered is None or not message.is_duplicate:
        return None
    delivered_at, media_type = delivered
    if message.session.active_at > delivered_at or message.t - delivered_at < context.deadlines.silence:
        return None
    return Violation(
        f"The client waited and cancelled id {show(request_id)}, although its response was delivered as {media_type}."
    )


def _make_cache_key(exchange: Exchange, call_key: Hashable) -> Hashable:
    return "reframed", exchange.session.serial_number, call_key
