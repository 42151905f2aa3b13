"""Rules on the method and headers of a client's HTTP requests."""

from mcp_audit.protocol.revisions import HTTP, META_VERSION, V2025_03, V2025_06, V2025_11, get_revisions_between
from mcp_audit.rules import ADVICE, CLIENT, MUST, OK, SHOULD, Exchange, Verdict, Violation, on, rule, show
from mcp_audit.rules.http.predicates import (
    GET_ROLES,
    POST_ROLES,
    accepts_json_and_sse,
    is_client_identified,
    is_streamable_http,
)
from mcp_audit.rules.lifecycle.handshake import Handshake, is_awaiting_initialize_result
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.traits import HeadTrait
from mcp_audit.wire.headers import JSON, SESSION_ID_HEADER, SSE, VERSION_HEADER, parse_accepted_values

_SENDING_SPEC = "2026-07-28/basic/transports/streamable-http#sending-messages"
_POST_HANDSHAKE_ROLES = ("call", "notify", *GET_ROLES, "delete")


def _check_accept_header(exchange: Exchange, *required_types: str) -> Verdict:
    accept, http_method = exchange.request.headers.get("accept"), exchange.request.http_method
    if accept is None:
        return Violation(f"A {http_method} has no Accept header.")
    listed = parse_accepted_values(accept)
    missing = [media for media in required_types if media not in listed]
    if not missing:
        return OK
    text = f"The Accept header of a {http_method}, {show(accept)}, does not list {' or '.join(missing)}"
    if "*/*" in listed or all(media.partition("/")[0] + "/*" in listed for media in missing):
        return Violation(f"{text}. Many servers do not honour a wildcard.", severity=ADVICE)
    return Violation(f"{text}.")


@rule(
    "post-accept-incomplete",
    MUST,
    CLIENT,
    on.request(role=POST_ROLES),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec=_SENDING_SPEC,
)
@fails_only_if(HeadTrait.UNUSUAL_ACCEPT)
def check_post_accept_incomplete(exchange: Exchange) -> Verdict:
    """A POST's Accept header lists both `application/json` and `text/event-stream`.

    Why: The server chooses the response type, and most servers return 406 unless both types are accepted.

    Fix: Send `Accept: application/json, text/event-stream` with every POST.

    Legal: Any order, case or parameters, and the POSTs of HTTP+SSE. Wildcards that cover both are only advice.
    """
    if accepts_json_and_sse(exchange):
        return OK
    return _check_accept_header(exchange, JSON, SSE) if is_streamable_http(exchange) else None


@check_post_accept_incomplete.register_check(on.head(role=("initialize", "call"), status=(200, 406)))
@applies_only_if(HeadTrait.NO_HANDSHAKE)
@fails_only_if(HeadTrait.UNUSUAL_ACCEPT)
def _check_accept_of_first_request(exchange: Exchange) -> Verdict:
    """Check a first request once its status shows Streamable HTTP. HTTP+SSE would have returned 202."""
    if exchange.session.negotiated_at is not None or (exchange.status == 200 and exchange.media not in (JSON, SSE)):
        return None
    return _check_accept_header(exchange, JSON, SSE)


@rule(
    "get-accept-incomplete",
    MUST,
    CLIENT,
    on.request(role=GET_ROLES),
    revisions=get_revisions_between(V2025_03, V2025_11),
    transports=[HTTP],
    spec="2025-11-25/basic/transports#listening-for-messages-from-the-server",
)
def check_get_accept_incomplete(exchange: Exchange) -> Verdict:
    """A GET's Accept header lists `text/event-stream`.

    Why: Most servers reject it with 406, and the client then receives no notification and can resume no stream.

    Fix: Send `Accept: text/event-stream` with every GET to the MCP endpoint.

    Legal: Browsers, health checks and well-known URLs. A wildcard that covers the type is only advice.
    """
    headers = exchange.request.headers
    if SESSION_ID_HEADER in headers or (VERSION_HEADER in headers and exchange.session.negotiated_at is not None):
        return _check_accept_header(exchange, SSE)
    return None


@rule(
    "message-not-posted",
    MUST,
    CLIENT,
    on.request(role=("initialize", *GET_ROLES, "delete", "other")),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec=_SENDING_SPEC,
)
def check_message_not_posted(exchange: Exchange) -> Verdict:
    """A client sends its messages by POST.

    Why: A server reads the body of no other method, so the message is lost.

    Fix: POST each message to the MCP endpoint.

    Legal: GET, DELETE and OPTIONS without a message in their body.
    """
    http_method = exchange.request.http_method
    if not any("jsonrpc" in message.body for message in exchange.messages):
        return None
    return OK if http_method == "POST" else Violation(f"A JSON-RPC message was sent with {show(http_method)}.")


@rule(
    "version-header-missing",
    MUST,
    CLIENT,
    on.request(role=_POST_HANDSHAKE_ROLES),
    revisions=get_revisions_between(V2025_06),
    transports=[HTTP],
    spec="2026-07-28/basic/transports/streamable-http#protocol-version-header",
)
@fails_only_if(HeadTrait.UNUSUAL_VERSION)
def check_version_header_missing(exchange: Exchange) -> Verdict:
    """Every request after the handshake, and every call in 2026-07-28, carries `MCP-Protocol-Version`.

    Why: Without it a server may assume 2025-03-26, or reject the request.

    Fix: Send the negotiated version in this header with every POST, GET and DELETE.

    Legal: `initialize`, requests that began before its result, older revisions, and notifications in 2026-07-28.
    """
    request, session = exchange.request, exchange.session
    if VERSION_HEADER in request.headers:
        return OK
    if exchange.is_stateless:
        is_required = exchange.role == "call"
    elif session.negotiated_at is None or not is_client_identified(exchange) or is_awaiting_initialize_result(session):
        is_required = False
    else:  # a GET, or the response to a ping, may start as soon as the session ID is known
        is_racing = request.t - session.negotiated_at <= exchange.context.deadlines.race
        handshake = session.state(Handshake)
        is_required = handshake.is_confirmed or exchange.role == "call" or not (is_racing or exchange.role == "delete")
    return (
        Violation(f"A {request.http_method} in {exchange.revision} has no MCP-Protocol-Version header.")
        if is_required
        else None
    )


@rule(
    "version-header-mismatch",
    MUST,
    CLIENT,
    on.request(role=_POST_HANDSHAKE_ROLES),
    revisions=get_revisions_between(V2025_06),
    severities=dict.fromkeys(get_revisions_between(V2025_06, V2025_11), SHOULD),
    transports=[HTTP],
    spec="2026-07-28/basic/transports/streamable-http#protocol-version-header",
)
@fails_only_if(HeadTrait.UNUSUAL_VERSION)
def check_version_header_mismatch(exchange: Exchange) -> Verdict:
    """`MCP-Protocol-Version` is the negotiated version or, in 2026-07-28, the one in the request's `_meta`.

    Why: Gateways act on the header and the server on the other value, so the request is misread or rejected.

    Fix: Send the version that the server returned, not the version that the client requested.

    Legal: The header on `initialize`, a new session after a fallback, and a session whose handshake was not observed.
    """
    header_version, session = exchange.request.headers.get(VERSION_HEADER), exchange.session
    if header_version is None:
        return None
    if exchange.is_stateless:
        expected = exchange.messages[0].meta.get(META_VERSION) if exchange.messages else None
    else:
        expected = session.version
    if header_version == expected:
        return OK
    if type(expected) is not str:
        return None
    if exchange.is_stateless:
        return Violation(
            f"MCP-Protocol-Version is {show(header_version)}, but the request's _meta has {show(expected)}."
        )
    if is_awaiting_initialize_result(session):
        return None
    # Without a session ID, a version that this client never mentioned is more likely another client's.
    if not is_client_identified(exchange) or (
        session.id is None and header_version != session.state(Handshake).requested_revision
    ):
        return None
    return Violation(f"MCP-Protocol-Version is {show(header_version)}, but the session negotiated {show(expected)}.")
