"""Ending a session, by DELETE or by expiry."""

from dataclasses import dataclass
from weakref import ref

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
    LifecycleEvent,
    Verdict,
    Violation,
    on,
    rule,
    track,
)
from mcp_audit.rules.http.predicates import get_client_key
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.resumption.common import RESUMABLE_REVISIONS
from mcp_audit.rules.traits import HeadTrait
from mcp_audit.wire.headers import SESSION_ID_HEADER

SESSIONS_SPEC = "2025-11-25/basic/transports#session-management"
IN_SESSION_ROLES = ("call", "notify", "listen", "resume", "delete")
# Error statuses that a server or its gateway may return before it looks up the session.
SESSION_INDEPENDENT_STATUSES = frozenset({401, 403, 405, 406, 407, 408, 413, 415, 421, 429, 431, 502, 503, 504})
_MAX_EVIDENCE_BYTES = 4096
_MALFORMED_RULE_IDS = [
    "post-accept-incomplete",
    "get-accept-incomplete",
    "version-header-mismatch",
    "message-not-json",
    "envelope-invalid",
    "request-id-invalid",
    "batch-not-allowed",
    "batch-malformed",
]


def _is_after_delete(exchange: Exchange) -> bool:
    session = exchange.session
    if session.deleted_at is None or exchange.request.t <= session.deleted_at:
        return False
    return session.server.has_issued_session_id and SESSION_ID_HEADER in exchange.request.headers


def _is_after_expiry(exchange: Exchange) -> bool:
    """Return whether the request has a session ID for which the server had returned 404 before it began."""
    session, request = exchange.session, exchange.request
    if session.lost_at is None or request.t <= session.lost_at:
        return False
    return session.is_lost_by_server and SESSION_ID_HEADER in request.headers


@rule(
    "terminated-session-served",
    MUST,
    SERVER,
    on.head(role=IN_SESSION_ROLES, status=(*on.SUCCESS_STATUSES, 404)),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
)
@applies_only_if(HeadTrait.SESSION_ENDED)
def check_terminated_session_served(exchange: Exchange) -> Verdict:
    """A session that was deleted is not served again.

    Why: The user expects the session to be terminated, but anyone who has its ID can still use it.

    Fix: Remove the session when DELETE is accepted, on every replica, and return 404 for its ID from then on.

    Legal: A DELETE that was rejected, a request that was already in flight, and stateless servers.
    """
    if exchange.session.deleted_at is None or not _is_after_delete(exchange):
        return None
    if exchange.status == 404:
        return OK
    return Violation(f"A {exchange.request.http_method} in a deleted session got HTTP {exchange.status}, not 404.")


@rule(
    "terminated-session-wrong-status",
    MUST,
    SERVER,
    on.end(role=IN_SESSION_ROLES, status=on.ERROR_STATUSES),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
    unless=_MALFORMED_RULE_IDS,
)
def check_terminated_session_wrong_status(exchange: Exchange) -> Verdict:
    """A request in a session that has ended gets 404.

    Why: 404 is the only status that tells a client to start a new session. With any other status the client keeps
    failing.

    Fix: Return 400 only when the header is absent, and 404 when its ID is not a live session.

    Legal: Rejections for other reasons such as 401 or 405, a malformed request, and a race with the DELETE.
    """
    session, request, status = exchange.session, exchange.request, exchange.status
    if status in SESSION_INDEPENDENT_STATUSES:
        return None
    if _is_after_delete(exchange):
        return (
            OK
            if status == 404
            else Violation(f"A {request.http_method} in a deleted session got HTTP {status}, not 404.")
        )
    if status == 404 or not _is_after_expiry(exchange):
        return None
    message = f"A {request.http_method} in a session that had already got 404 got HTTP {status}, not 404."
    return Violation(message, withdraw_if=lambda: session.lost_at is None)  # then the session had not ended


@rule(
    "session-flapping",
    MUST,
    SERVER,
    on.head(role=("call", "notify", "listen", "resume"), status=on.SUCCESS_STATUSES),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
    unless=["terminated-session-served"],
)
@fails_only_if(HeadTrait.SESSION_ENDED)
def check_session_flapping(exchange: Exchange) -> Verdict:
    """A session that got 404 is not served again.

    Why: Calls fail at random. The usual cause is replicas behind a load balancer that do not share their sessions.

    Fix: Route requests by `Mcp-Session-Id`, share the session store, or run stateless.

    Legal: A 404 that this proxy injected, a 404 for GET alone, and requests that overlapped the 404.
    """
    session = exchange.session
    if session.lost_at is None:
        return OK if session.id else None
    if not _is_after_expiry(exchange):
        return None
    return Violation(
        "A session was served again after the server had returned 404 for it.",
        session.state(_NotFoundState).rejected_exchange,
    )


@dataclass(slots=True)
class _NotFoundState:
    delivered_at: float = 0.0  # of the latest 404 delivered to the client, even for a GET
    rejected_exchange: Exchange | None = None  # whose 404 ended the session, if within _MAX_EVIDENCE_BYTES


@track(on.close(role=("call", "notify", "other", "listen", "resume"), status=404), transports=[HTTP])
def _track_not_found(exchange: Exchange) -> None:
    not_found = exchange.session.state(_NotFoundState)
    not_found.delivered_at = exchange.context.now
    if exchange.delivered_head and exchange.delivered_head.t == exchange.session.lost_at:
        is_small = len(exchange.request.body or b"") + len(exchange.body) <= _MAX_EVIDENCE_BYTES
        not_found.rejected_exchange = exchange if is_small else None
    if exchange.session.lost_at is not None:
        key = "expired", exchange.server.id, hash(exchange.session.id)
        exchange.context.rule_cache.put(key, ref(exchange.session))  # a strong reference defeats eviction


@rule(
    "expired-session-reused",
    MUST,
    CLIENT,
    on.request(role=("call", "notify", "listen", "resume")),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
    withdrawn_by="session-flapping",
    despite_faults=True,
)
@applies_only_if(HeadTrait.SESSION_ENDED)
def check_expired_session_reused(exchange: Exchange) -> Verdict:
    """After a 404 for its session, a client stops using that session's ID.

    Why: Every later call fails, until the user restarts the client.

    Fix: On 404, drop the ID and send a new `initialize` without it.

    Legal: Requests already in flight, a DELETE to clean up, stopping with an error, and a server that serves the
    session again later.
    """
    session, request = exchange.session, exchange.request
    if session.lost_at is None or SESSION_ID_HEADER not in request.headers:
        return None
    deadlines = exchange.context.deadlines
    is_same_connection = request.connection and request.connection == session.lost_on_connection
    if request.t <= session.lost_at + (0 if is_same_connection else deadlines.race):
        return None
    if exchange.role == "notify" and any(message.method == "notifications/cancelled" for message in exchange.messages):
        return None
    is_lost_by_server, lost_at = session.is_lost_by_server, session.lost_at

    def evaluate() -> Verdict:
        # A connection pool or HTTP/2 can put a request that was already in flight behind the 404.
        has_reinitialized = (exchange.context.rule_cache.get(_make_handshake_key(exchange)) or 0.0) > lost_at
        if (is_lost_by_server and session.lost_at is None) or (
            has_reinitialized and request.t <= lost_at + deadlines.race
        ):
            return None
        return Violation(f"The client sent another {request.http_method} in a session that had got 404.")

    return Later(deadlines.grace, evaluate, at_stop=True)


def _make_handshake_key(exchange: Exchange) -> tuple[str, int, int]:
    return "latest handshake", exchange.server.id, get_client_key(exchange)


@check_expired_session_reused.register_check(on.request(role="initialize"))
def _check_new_handshake(exchange: Exchange) -> Verdict:
    exchange.context.rule_cache.put(_make_handshake_key(exchange), exchange.request.t)
    old_id = exchange.request.headers.get(SESSION_ID_HEADER)
    session_ref = exchange.context.rule_cache.get(("expired", exchange.server.id, hash(old_id))) if old_id else None
    if session_ref and (old_session := session_ref()) and old_session.lost_at is not None:
        return Violation(
            "The client's new `initialize` still has the session ID that had got 404.",
            fix="Omit Mcp-Session-Id from every `initialize`.",
        )
    return None


@rule(
    "session-not-deleted",
    SHOULD,
    CLIENT,
    on.lifecycle_event(kind="client-exited"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
)
def check_session_not_deleted(lifecycle_event: LifecycleEvent) -> Verdict:
    """A client that has finished using a session sends DELETE.

    Why: The server keeps the session's memory and streams until it times out, if it ever does.

    Fix: End the session before closing: `terminateSession()` in the TypeScript SDK.

    Legal: A session that got 404 or was never used, and a client that failed or was killed. Only `run` and `sweep`
    observe a client exit.
    """
    session = lifecycle_event.exchange.session
    if lifecycle_event.detail != "0" or not session.whole or session.lost_at is not None:
        return None
    if session.closing_at is not None or session.is_delete_rejected:
        return OK
    if session.served_at is None or session.state(_NotFoundState).delivered_at > session.served_at:
        return None
    return Violation("The client exited without deleting its session.")


@rule(
    "delete-status-unexpected",
    ADVICE,
    SERVER,
    on.head(role="delete"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=SESSIONS_SPEC,
    unless=["version-header-missing", "version-header-mismatch"],
)
def check_delete_status_unexpected(exchange: Exchange) -> Verdict:
    """DELETE for a live session gets 2xx, or 405 if clients may not end sessions.

    Why: Clients report an error on closing, and cannot tell whether the session was terminated.

    Fix: Route DELETE on the MCP endpoint, and return 200, 204 or 405.

    Legal: A rejection for authorization, a second DELETE, and a DELETE without a session ID.
    """
    session, status, t = exchange.session, exchange.status, exchange.request.t
    if (
        SESSION_ID_HEADER not in exchange.request.headers
        or session.negotiated_at is None
        or session.lost_at is not None
    ):
        return None
    if status < 300 or status == 405:
        return OK
    if status < 400 or status in SESSION_INDEPENDENT_STATUSES or session.deleted_at is not None:
        return None
    if status != 404:
        return Violation(f"DELETE for a live session got HTTP {status}.")
    violation = Violation(
        "DELETE got HTTP 404, but the server continued to serve the session.",
        fix="End the session on DELETE, or return 405 if clients may not end sessions.",
    )
    delay_seconds = exchange.context.deadlines.reconnect
    return Later(delay_seconds, lambda: violation if (session.served_at or 0) > t else None, at_stop=True)
