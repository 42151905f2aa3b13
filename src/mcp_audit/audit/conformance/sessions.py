"""Observers for the suite's scenarios on initialization, session termination, DNS rebinding and scope retries."""

from contextlib import suppress
from urllib.parse import urlsplit

from mcp_audit.audit.conformance.observer import (
    ERROR_STATUSES,
    is_from_client_under_test,
    is_valid_request,
    observe_hook,
)
from mcp_audit.audit.conformance.results import FAILURE, INFO, SKIPPED, SUCCESS, WARNING, Results
from mcp_audit.observations.types import CLIENT, ORDINARY_INTENTS, SERVER
from mcp_audit.protocol import hooks
from mcp_audit.protocol.model import Exchange, Message
from mcp_audit.protocol.revisions import (
    HANDSHAKE_REVISIONS,
    HTTP,
    META_VERSION,
    REVISIONS,
    V2025_03,
    V2025_06,
    V2025_11,
    get_revisions_between,
)
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.traits import HeadTrait
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.headers import SESSION_ID_HEADER
from mcp_audit.wire.jsonrpc import REQUEST, RESULT, get_object_at

_SESSION_REVISIONS = get_revisions_between(V2025_03, V2025_11)
_ANY_REVISION = (*REVISIONS, None)
_STATUSES = (*hooks.SUCCESS_STATUSES, *ERROR_STATUSES)
_DELETE_CHECK = "server-session-delete-accepted"
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_MAX_SCOPE_ATTEMPTS = 3


@observe_hook(hooks.message(sender=CLIENT, kind=REQUEST, method="initialize"), _ANY_REVISION)
def observe_initialize_request(message: Message, results: Results) -> None:
    if is_from_client_under_test(message.exchange) and META_VERSION not in message.meta:
        client_info = get_object_at(message.params, "clientInfo")
        is_valid = message.params.get("protocolVersion") in get_revisions_between(V2025_06)
        results.record_condition(
            "mcp-client-initialization",
            is_valid and client_info.get("name") and client_info.get("version"),
            f"initialize needs a protocolVersion from {V2025_06} on, and a name and a version in clientInfo.",
        )


@observe_hook(hooks.message(sender=SERVER, kind=RESULT, method="initialize"), _ANY_REVISION)
def observe_initialize_result(message: Message, results: Results) -> None:
    call, session = message.call, message.session
    if call is None or call.exchange.request.intent not in ORDINARY_INTENTS:
        return
    if call.request.params.get("protocolVersion") in HANDSHAKE_REVISIONS:
        results.record_condition("server-initialize", session.revision, "The result has no known protocolVersion.")
    if session.transport == HTTP and session.id is None:
        text = "The server issued no session ID."
        results.record_status("server-session-id-visible-ascii", INFO, text)
        if session.revision == V2025_11:
            results.record_status("server-sse-polling-session", WARNING, text)
            results.record_status("server-sse-multiple-streams-session", WARNING, text)


@observe_hook(hooks.head(role="initialize", status=range(500, 600)), HANDSHAKE_REVISIONS)
def observe_initialize_error(exchange: Exchange, results: Results) -> None:
    if is_valid_request(exchange):
        results.record_status("server-initialize", FAILURE, f"initialize got HTTP {exchange.status}.")


@observe_hook(hooks.head(role="notify", status=_STATUSES), _SESSION_REVISIONS)
def observe_initialized_notification(exchange: Exchange, results: Results) -> None:
    is_initialized = any(message.method == "notifications/initialized" for message in exchange.messages)
    if is_initialized and SESSION_ID_HEADER in exchange.request.headers and is_valid_request(exchange):
        message = f"notifications/initialized got HTTP {exchange.status}."
        results.record_condition("server-session-initialized-accepted", exchange.status < 300, message)


class _Deletion:
    """The first DELETE of a session that got 2xx or 404."""

    status = 0
    responded_at = 0.0


@observe_hook(hooks.head(role="delete", status=_STATUSES), _SESSION_REVISIONS)
def observe_delete(exchange: Exchange, results: Results) -> None:
    status, deletion = exchange.status, exchange.session.state(_Deletion)
    if deletion.status or SESSION_ID_HEADER not in exchange.request.headers:
        return
    if status < 300:
        results.record_status(_DELETE_CHECK, SUCCESS)
    elif not is_valid_request(exchange):
        return
    elif status != 404:  # the next request decides a 404
        results.record_status(_DELETE_CHECK, SKIPPED if status == 405 else WARNING, f"DELETE got HTTP {status}.")
        return
    deletion.status, deletion.responded_at = status, exchange.context.now


@observe_hook(
    hooks.head(role=("call", "notify", "listen", "resume"), status=set(_STATUSES) - {405}), _SESSION_REVISIONS
)
@applies_only_if(HeadTrait.SESSION_CLOSING)
def observe_request_after_delete(exchange: Exchange, results: Results) -> None:
    if exchange.session.closing_at is None:
        return
    status, deletion = exchange.status, exchange.session.state(_Deletion)
    if (
        not deletion.status
        or exchange.request.t <= deletion.responded_at
        or SESSION_ID_HEADER not in exchange.request.headers
    ):
        return
    message = f"DELETE got HTTP {deletion.status}, and a later request in that session got HTTP {status}."
    if deletion.status == 404:
        results.record_condition(_DELETE_CHECK, status == 404, message, WARNING)
    if deletion.status != 404 or status == 404:
        results.record_condition("server-session-terminated-returns-404", status == 404, message)


def _is_loopback(url: str) -> bool:
    with suppress(ValueError):
        return urlsplit(url).hostname in _LOOPBACK_HOSTS
    return False


@observe_hook(hooks.head(role=("initialize", "call", "notify"), status=(*_STATUSES, 403)), _ANY_REVISION)
@applies_only_if(HeadTrait.ORIGIN)
def observe_origin(exchange: Exchange, results: Results) -> None:
    """Check Origin validation. An accepted foreign Origin may be allowlisted; `origin-not-validated` handles it."""
    origin, status = exchange.request.headers.get("origin"), exchange.status
    if origin is None or not _is_loopback(exchange.request.url):
        return
    if not _is_loopback(origin):
        if 400 <= status < 500:
            results.record_status("localhost-host-rebinding-rejected", SUCCESS)
    elif exchange.messages and is_valid_request(exchange):
        is_handshake = exchange.messages[0].method in ("initialize", "notifications/initialized", "server/discover")
        is_same_origin = exchange.request.url.startswith(origin + "/")
        if is_handshake and (status < 300 or (is_same_origin and exchange.revision is not None)):
            message = f"A handshake request with the server's own Origin got HTTP {status}."
            results.record_condition("localhost-host-valid-accepted", status < 300, message)


class _ScopeAttempts:
    def __init__(self) -> None:
        # The attempt count and the time of the last attempt.
        self.by_operation: BoundedCache[tuple[int, float]] = BoundedCache(64)


@observe_hook(hooks.close(role=("initialize", "call"), status=(401, 403)), (*get_revisions_between(V2025_11), None))
def observe_scope_challenge(exchange: Exchange, results: Results) -> None:
    request, context = exchange.request, exchange.context
    challenge = exchange.delivered_head.headers.get("www-authenticate", "") if exchange.delivered_head else ""
    if "insufficient_scope" not in challenge or not exchange.calls or request.intent is not None:
        return
    call, attempts = exchange.calls[0], exchange.server.state(_ScopeAttempts).by_operation
    params = {name: value for name, value in call.request.params.items() if name != "_meta"}
    client = request.address, request.headers.get("user-agent"), request.headers.get(SESSION_ID_HEADER)
    key = hash((client, challenge, call.method, repr(params)))
    attempt_count, last_attempt_at = attempts.get(key) or (0, 0.0)
    attempt_count = attempt_count + 1 if 0 <= request.t - last_attempt_at <= context.deadlines.silence else 1
    attempts.put(key, (attempt_count, context.now))
    message = f"The client made more than {_MAX_SCOPE_ATTEMPTS} attempts against one insufficient_scope challenge."
    results.record_condition("scope-retry-limit", attempt_count <= _MAX_SCOPE_ATTEMPTS, message)
