"""Issuing a session ID, and sending it back."""

from dataclasses import dataclass
from weakref import ref

from mcp_audit.privacy.session_ids import get_session_id_flags
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.rules import (
    ADVICE,
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Exchange,
    Later,
    Verdict,
    Violation,
    on,
    rule,
    track,
)
from mcp_audit.rules.lifecycle.handshake import is_awaiting_initialize_result
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.resumption.common import RESUMABLE_REVISIONS
from mcp_audit.rules.session.termination import IN_SESSION_ROLES, SESSION_INDEPENDENT_STATUSES, SESSIONS_SPEC
from mcp_audit.rules.traits import HeadTrait
from mcp_audit.wire.headers import SESSION_ID_HEADER


@dataclass(slots=True)
class _IssuedSessionId:
    """The session ID that a server issued last, and its flags from `get_session_id_flags`."""

    id: str | None = None
    flags: tuple[str, ...] = ()


@track(on.head(role="initialize", status=on.SUCCESS_STATUSES), transports=[HTTP])
def _track_issued_id(exchange: Exchange) -> None:
    issued, head, session = exchange.server.state(_IssuedSessionId), exchange.head, exchange.session
    if head is not None and session.id is not None:
        issued.flags = tuple(
            get_session_id_flags(session.id, issued.id) if head.session_id_flags is None else head.session_id_flags
        )
        issued.id = session.id
        if exchange.request.connection:
            exchange.context.rule_cache.put(
                _make_handshake_key(exchange), ref(session)
            )  # a strong reference defeats eviction


def _make_handshake_key(exchange: Exchange) -> tuple[str, int, int]:
    request = exchange.request
    client_fields = request.connection, request.headers.get("user-agent"), request.headers.get("authorization")
    return "handshake", exchange.server.id, hash(client_fields)


@rule(
    "session-id-invalid-chars",
    MUST,
    SERVER,
    on.head(role="initialize", status=on.SUCCESS_STATUSES),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
)
def check_session_id_invalid_chars(exchange: Exchange) -> Verdict:
    """A session ID contains visible ASCII only.

    Why: HTTP libraries reject, trim or re-encode other characters, so the ID is not sent back unchanged.

    Fix: Use a UUID, or hexadecimal or Base64 text.

    Legal: No session ID at all, and spaces around the header's value.
    """
    if exchange.session.id is None:
        return None
    if "invalid-characters" in exchange.server.state(_IssuedSessionId).flags:
        return Violation("The session ID contains a character outside 0x21 to 0x7E.")
    return OK


_PREDICTABLE_FLAG_DESCRIPTIONS = {
    "empty": "is empty",
    "counting": "is an increment of the previous ID",
    "timestamp": "is derived from the clock",
    "short": "is short enough to guess",
}


@rule(
    "session-id-predictable",
    SHOULD,
    SERVER,
    on.head(role="initialize", status=on.SUCCESS_STATUSES),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
)
def check_session_id_predictable(exchange: Exchange) -> Verdict:
    """A session ID is unique and cannot be guessed.

    Why: Whoever has the ID can read the session's streams and act in it.

    Fix: Generate each ID from a secure random source, such as a version 4 UUID.

    Legal: Random IDs with a shared prefix, and an ID that is echoed on later responses.
    """
    if exchange.session.id is None:
        return None
    if exchange.session.is_id_reissued:
        return Violation("Two handshakes were issued the same session ID.")
    flags = exchange.server.state(_IssuedSessionId).flags
    return next(
        (
            Violation(f"The session ID {description}.")
            for flag, description in _PREDICTABLE_FLAG_DESCRIPTIONS.items()
            if flag in flags
        ),
        OK,
    )


@rule(
    "session-id-changed",
    ADVICE,
    SERVER,
    on.head(role=IN_SESSION_ROLES, status=on.SUCCESS_STATUSES),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
    unless=["session-id-missing"],
)
@applies_only_if(HeadTrait.RESPONSE_SESSION_ID)
@fails_only_if(HeadTrait.OTHER_SESSION_ID)
def check_session_id_changed(exchange: Exchange) -> Verdict:
    """Only the response to `initialize` carries a new session ID.

    Why: Some clients adopt the last ID that they received, and so silently switch sessions.

    Fix: Echo the request's ID, or omit the header.

    Legal: Echoing or omitting the ID, and a new ID after a new `initialize`.
    """
    response_session_id = exchange.head.headers.get(SESSION_ID_HEADER) if exchange.head else None
    if response_session_id is None:
        return None
    request_session_id = exchange.request.headers.get(SESSION_ID_HEADER)
    if response_session_id == request_session_id:
        return OK
    return Violation(
        f"A response has a session ID, but its request has {'a different ID' if request_session_id else 'none'}."
    )


@rule(
    "session-id-not-issued",
    ADVICE,
    SERVER,
    on.request(role="resume"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
)
def check_session_id_not_issued(exchange: Exchange) -> Verdict:
    """A server that closes streams for clients to resume issues session IDs.

    Why: Otherwise only the event ID binds a resume to its client, and whoever guesses one gets the rest of the stream.

    Fix: Issue `Mcp-Session-Id`, or bind each stream to the caller's credentials.

    Legal: Stateless servers that finish their streams, and clients that are identified by credentials.
    """
    session, stream = exchange.session, exchange.stream
    if (
        stream is None
        or not stream.calls
        or not stream.last_end
        or stream.last_end.ended_by != "server"
        or not stream.last_end.is_clean
    ):
        return None
    if session.id is not None:
        return OK
    if session.negotiated_at is None or {"authorization", "cookie", "x-api-key"} & exchange.request.headers.keys():
        return None
    return Violation("The server closed a stream for the client to resume, but had issued no session ID.")


@rule(
    "session-id-missing",
    MUST,
    CLIENT,
    on.request(role=IN_SESSION_ROLES),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
)
@fails_only_if(HeadTrait.NO_SESSION_ID)
def check_session_id_missing(exchange: Exchange) -> Verdict:
    """A client that was issued a session ID sends it, unchanged, on every later request.

    Why: The server rejects the request, or serves it outside the session.

    Fix: Keep the `Mcp-Session-Id` of the response to `initialize`, and send it on each POST, GET and DELETE.

    Legal: A new `initialize`, a request that began before the ID arrived, and another client on the same endpoint.
    """
    session, request = exchange.session, exchange.request
    if SESSION_ID_HEADER in request.headers:
        return OK
    if (
        not session.id
        or session.negotiated_at is None
        or request.t <= session.negotiated_at
        or is_awaiting_initialize_result(session)
    ):
        return None
    return Violation(f"A {request.http_method} lacks the Mcp-Session-Id that the server had issued.")


@check_session_id_missing.register_check(on.head(role=IN_SESSION_ROLES, status=(400, 404)))
def _check_altered_id(exchange: Exchange) -> Verdict:
    """Detect an unknown ID from a client that was just issued another ID on this connection and never uses it."""
    if SESSION_ID_HEADER not in exchange.request.headers or exchange.session.negotiated_at is not None:
        return None
    session_ref, grace = (
        exchange.context.rule_cache.get(_make_handshake_key(exchange)),
        exchange.context.deadlines.grace,
    )
    issued_session = session_ref and session_ref()
    if issued_session is None or issued_session.is_altered or exchange.request.t - issued_session.started_at > grace:
        return None
    violation = Violation(
        "A request has a different session ID from the ID that the server had just issued.",
        fix="Send the session ID exactly as it was issued, without trimming, encoding or changing its case.",
    )
    return Later(
        grace, lambda: violation if issued_session.active_at <= issued_session.started_at else None, at_stop=True
    )


@rule(
    "sessionless-request-not-400",
    SHOULD,
    SERVER,
    on.head(role=IN_SESSION_ROLES, status=on.ERROR_STATUSES),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
)
def check_sessionless_request_not_400(exchange: Exchange) -> Verdict:
    """A server that requires a session ID rejects a request without one with 400.

    Why: 404 tells the client that its session has expired, and 5xx that the server is broken.

    Fix: Check for the header before looking the session up, and return 400 if it is absent.

    Legal: Stateless servers, serving the request anyway, and rejections for other reasons such as 401 or 405.
    """
    status = exchange.status
    if (
        SESSION_ID_HEADER in exchange.request.headers
        or not exchange.server.has_issued_session_id
        or status in SESSION_INDEPENDENT_STATUSES
    ):
        return None
    if status == 400:
        return OK
    return Violation(f"A {exchange.request.http_method} without a session ID got HTTP {status}, not 400.")
