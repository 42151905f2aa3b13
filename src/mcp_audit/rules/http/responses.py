"""The status and media type with which a server responds to each kind of request."""

from dataclasses import dataclass

from mcp_audit.observations.types import ORDINARY_INTENTS
from mcp_audit.protocol.revisions import HTTP, META_PREFIX, METHODS, V2025_03, V2025_11, get_revisions_between
from mcp_audit.rules import ADVICE, MUST, OK, SERVER, Exchange, Later, Verdict, Violation, on, rule, show, track
from mcp_audit.rules.causes.descriptions import describe_request, find_page_title, has_html_body
from mcp_audit.rules.causes.unsafe_ids import explain_unsafe_id
from mcp_audit.rules.http.predicates import (
    ACCESS_CONTROL_STATUSES,
    GET_ROLES,
    POST_ROLES,
    is_client_identified,
    is_client_provoked,
    is_streamable_http,
)
from mcp_audit.rules.jsonrpc.history import MALFORMED_MESSAGE_RULES
from mcp_audit.rules.lifecycle.handshake import Handshake
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.traits import EndTrait, SessionTrait
from mcp_audit.wire.headers import JSON, SSE, parse_media_type

_SENDING_SPEC = "2026-07-28/basic/transports/streamable-http#sending-messages"
_GATEWAY_ERROR_STATUSES = (502, 503, 504)


def _describe_response(exchange: Exchange) -> str:
    content_type = exchange.reply_headers.get("content-type")
    return f"HTTP {exchange.status} with {show(content_type) if content_type else 'no Content-Type'}"


@rule(
    "notification-status-not-202",
    MUST,
    SERVER,
    on.head(role="notify", intent=ORDINARY_INTENTS, status=on.SUCCESS_STATUSES),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec=_SENDING_SPEC,
    unless=[*MALFORMED_MESSAGE_RULES, "client-sent-response"],
)
def check_notification_status_not_202(exchange: Exchange) -> Verdict:
    """A server accepts a notification or a response with 202 and no body.

    Why: Clients parse any other success status as a response, and many fail on it in the middle of the handshake.

    Fix: Return 202 with an empty body, not 200 or 204.

    Legal: An error status, a redirect, a batch that contains a request, and the POSTs of HTTP+SSE.
    """
    if exchange.status == 202 or not is_streamable_http(exchange):
        return None
    return Violation(f"A POST without a request got HTTP {exchange.status}, not 202.")


@check_notification_status_not_202.register_check(on.end(role="notify", intent=ORDINARY_INTENTS, status=202))
def _check_202_body(exchange: Exchange) -> Verdict:
    if not exchange.body and not exchange.event_count:
        return OK
    return (
        Violation(
            "The 202 for a POST without a request has a body.", fix="Keep the status 202, and send no body with it."
        )
        if is_streamable_http(exchange)
        else None
    )


@rule(
    "request-reply-wrong-type",
    MUST,
    SERVER,
    on.end(role=("initialize", "call"), intent=ORDINARY_INTENTS, status=on.SUCCESS_STATUSES, by=("server", "unknown")),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec=_SENDING_SPEC,
    unless=[
        *MALFORMED_MESSAGE_RULES,
        "response-id-unknown",
        "error-id-missing",
        "response-on-wrong-stream",
        "response-duplicated",
    ],
)
@fails_only_if(EndTrait.NOT_SSE)
def check_request_reply_wrong_type(exchange: Exchange) -> Verdict:
    """A request that succeeds gets an event stream, or `application/json` that contains its response.

    Why: The client finds no response in anything else, and fails or waits until its timeout.

    Fix: Respond with one of the two types. 202 is for notifications and responses only.

    Legal: Parameters on the type, HTTP errors and redirects, a cancelled request, and the 202 of HTTP+SSE.
    """
    if exchange.media == SSE:
        return OK
    pending_calls = [call for call in exchange.calls if call.response is None or call.response.exchange is not exchange]
    if not pending_calls:
        return OK if exchange.media == JSON else _report_wrong_type(exchange)
    if all(call.cancelled_at is not None for call in pending_calls) or exchange.session.is_terminated:
        return None
    if exchange.media != JSON:
        return _report_wrong_type(exchange)
    end = exchange.server_end
    if (
        exchange.has_gap
        or end is None
        or not end.is_clean
        or (end.ended_by == "unknown" and not exchange.response_bytes)
    ):
        return None  # a file may omit a body
    return _report_wrong_type(exchange, " and no response in it")


@check_request_reply_wrong_type.register_check(
    on.end(
        role=("initialize", "call"), intent=ORDINARY_INTENTS, status=on.SUCCESS_STATUSES, media=on.OTHER, by="client"
    )
)
def _check_interrupted_response(exchange: Exchange) -> Verdict:
    """The head shows a wrong Content-Type even if the client closes the connection before the body ends."""
    if exchange.session.is_terminated or all(call.cancelled_at is not None for call in exchange.calls):
        return None
    return _report_wrong_type(exchange)


def _report_wrong_type(exchange: Exchange, detail: str = "") -> Verdict:
    if (
        not exchange.calls
        or not is_streamable_http(exchange)
        or (exchange.is_stateless and not exchange.server.is_stateless)
    ):
        return None
    fix = "" if exchange.status in (202, 204) else "Set the Content-Type to `application/json` or `text/event-stream`."
    if detail:
        fix = "Write the JSON-RPC response to the body before ending it."
    elif has_html_body(exchange):
        detail = f", the page {show(title)}" if (title := find_page_title(exchange)) else ""
        fix = "Check that the URL is the MCP endpoint, and that no login page or firewall intercepts it."
    return Violation(
        f"The request {show(exchange.calls[0].method)} got {_describe_response(exchange)}{detail}.", fix=fix
    )


@dataclass(slots=True)
class _GetState:
    request_count: int = 0
    rejected_exchange: Exchange | None = None  # with a status that would be correct if the session had ended


@track(on.request(role=GET_ROLES), transports=[HTTP])
def _track_get_request(exchange: Exchange) -> None:
    exchange.session.state(_GetState).request_count += 1


@rule(
    "get-reply-invalid",
    MUST,
    SERVER,
    on.head(role=GET_ROLES, intent=ORDINARY_INTENTS),
    revisions=get_revisions_between(V2025_03, V2025_11),
    transports=[HTTP],
    spec="2025-11-25/basic/transports#listening-for-messages-from-the-server",
    withdrawn_by="session-flapping",
)
def check_get_reply_invalid(exchange: Exchange) -> Verdict:
    """A GET on the MCP endpoint, with or without `Last-Event-ID`, gets an event stream, or 405.

    Why: Clients interpret 405 as "no standalone stream", 404 as the end of the session, and any other status as a
    failure.

    Fix: If the server offers no standalone stream, route GET to a handler that returns 405.

    Legal: Rejections of the caller, of an ended session or of a `Last-Event-ID`, redirects, gateway errors, and 409 for
    a second stream.
    """
    status, session = exchange.status, exchange.session
    if status == 405 or (status < 300 and exchange.media == SSE):
        return OK
    if status in ACCESS_CONTROL_STATUSES or status in on.REDIRECT_STATUSES or status in _GATEWAY_ERROR_STATUSES:
        return None
    if exchange.role == "resume" and status in on.ERROR_STATUSES:  # resume-refused evaluates these
        return None
    if exchange.violated_rule_ids or session.is_terminated or session.is_altered or not is_client_identified(exchange):
        return None
    if session.negotiated_at is None and (session.whole or session.id is None):
        return None
    if status == 409 and (session.state(_GetState).request_count > 1 or not session.whole):
        return None
    if status in (400, 404) and session.id is not None:
        session.state(_GetState).rejected_exchange = exchange
        session.traits |= SessionTrait.GET_REJECTED
        return None
    return Violation(f"A GET got {_describe_response(exchange)}, which is neither an event stream nor 405.")


@check_get_reply_invalid.register_check(on.head(role=("call", "notify", "delete"), status=on.SUCCESS_STATUSES))
@applies_only_if(SessionTrait.GET_REJECTED)
def _check_get_rejected_in_live_session(exchange: Exchange) -> Verdict:
    get_state = exchange.session.state(_GetState)
    rejected_get = get_state.rejected_exchange
    if rejected_get is None or exchange.request.t < rejected_get.request.t or not is_client_identified(exchange):
        return None
    get_state.rejected_exchange = None
    return Violation(
        f"A GET got HTTP {rejected_get.status}, not an event stream or 405, in a session that is still live.",
        rejected_get,
    )


@rule(
    "valid-request-rejected",
    ADVICE,
    SERVER,
    on.end(role=POST_ROLES, status=on.ERROR_STATUSES),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec=_SENDING_SPEC,
    withdrawn_by="session-flapping",
)
def check_valid_request_rejected(exchange: Exchange) -> Verdict:
    """A POST that violates no rule is not rejected with an HTTP error.

    Why: Clients treat an HTTP error as a failure of the transport, so the model never receives the cause.

    Fix: Report a failed call as a JSON-RPC error, or as a tool result with `isError`, under status 200.

    Legal: Rejections of the caller, its rate or its size, an ended session, the errors that 2026-07-28 prescribes, and
    a client that is detecting the server's transport or revision.
    """
    if (
        exchange.status in ACCESS_CONTROL_STATUSES
        or exchange.status == 404
        or is_client_provoked(exchange)
        or not _is_service_expected(exchange)
    ):
        return None
    if parse_media_type(exchange.request.headers.get("content-type", "")) != JSON or len(exchange.messages) != 1:
        return None
    message = exchange.messages[0]
    if message.kind not in ("request", "notification") or message.method not in METHODS:
        return None
    if message.method == "notifications/cancelled":
        return None
    outcome = "failed" if exchange.may_have_run else "was rejected"
    fix = "Check that the gateway can reach the server, and read the server's log for a crash."
    violation = Violation(
        f"A valid {describe_request(message)} {outcome} with HTTP {exchange.status}.",
        fix=fix if exchange.status in _GATEWAY_ERROR_STATUSES else "",
    )
    if exchange.status == 400:
        violation = explain_unsafe_id(violation, message.id)
    # Any other finding on this exchange is the better explanation, and some are deferred.
    delay_seconds = 2 * exchange.context.deadlines.grace
    return Later(
        delay_seconds, lambda: None if exchange.violated_rule_ids - {"peer-info-missing"} else violation, at_stop=True
    )


def _is_service_expected(exchange: Exchange) -> bool:
    """Return whether the observed traffic proves that the server should have served this request."""
    session = exchange.session
    if exchange.is_stateless:
        return exchange.status != 400 or _requires_client_info(exchange)
    if exchange.role == "initialize":
        return exchange.status not in (400, 405) and is_streamable_http(exchange)
    if (
        not session.whole
        or session.is_terminated
        or session.negotiated_at is None
        or not is_client_identified(exchange)
    ):
        return False
    return session.state(Handshake).is_confirmed


def _requires_client_info(exchange: Exchange) -> bool:
    is_omitted = any(META_PREFIX + "clientInfo" not in message.meta for message in exchange.messages)
    return is_omitted and "clientInfo" in str(exchange.error.get("message"))
