"""How a client sends its access token. Values are only compared, so pseudonyms give the same verdicts."""

from collections.abc import Hashable
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, META_PREFIX, V2025_03, V2025_11, get_revisions_between
from mcp_audit.rules import (
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Exchange,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.http.predicates import ENDPOINT_ROLES, is_client_identified, is_stateful
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.traits import HeadTrait, SessionTrait
from mcp_audit.wire.challenge import parse_bearer_challenge
from mcp_audit.wire.jsonrpc import get_object_at, make_id_key

_SPEC = "2026-07-28/basic/authorization/index#token-requirements"
MAX_ATTEMPT_COUNT = 7


def _get_bearer_token(exchange: Exchange) -> str | None:
    scheme, _, token = exchange.request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


@rule(
    "token-in-query",
    MUST,
    CLIENT,
    on.request(role=ENDPOINT_ROLES),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP, LEGACY_SSE],
    spec=_SPEC,
)
@applies_only_if(HeadTrait.QUERY, HeadTrait.AUTHORIZATION)
@fails_only_if(HeadTrait.QUERY)
def check_token_in_query(exchange: Exchange) -> Verdict:
    """An access token is not sent in the URL.

    Why: URLs are logged, including the token, by every server and proxy on the path.

    Fix: Send the token only as `Authorization: Bearer`.

    Legal: The session parameter and anything else in an HTTP+SSE endpoint, and API keys of a scheme other than OAuth.
    """
    return _check_query(exchange)


def _check_query(exchange: Exchange) -> Verdict:
    request = exchange.request
    if "?" not in request.url:
        return OK if "authorization" in request.headers else None
    if exchange.session.transport == LEGACY_SSE and request.http_method != "GET":
        return None  # the server chose this URL
    token = _get_bearer_token(exchange)
    for name, value in parse_qsl(urlsplit(request.url).query.replace("+", "%2B")):
        if name == "access_token" or value == token:
            return Violation(f"An access token was sent in the query parameter {show(name)}.", exchange)
    return OK if token else None


@check_token_in_query.register_check(on.message(sender=SERVER, kind="result", method="initialize"))
def _check_legacy_stream_query(message: Message) -> Verdict:
    """The GET of HTTP+SSE comes before the handshake that gives it a revision."""
    return _check_query(message.exchange) if message.session.transport == LEGACY_SSE else None


@dataclass(slots=True)
class _AuthorizationState:
    required_since: float | None = None  # from then on, every request should have the token


@track(on.request(role=ENDPOINT_ROLES))
@applies_only_if(HeadTrait.AUTHORIZATION)
def _track_first_token(exchange: Exchange) -> None:
    if "authorization" not in exchange.request.headers or not exchange.session.has_single_client:
        return
    state = exchange.session.state(_AuthorizationState)
    if state.required_since is None and _get_bearer_token(exchange) and is_client_identified(exchange):
        # In mid-session, a request that started at the same time may not have had the token yet.
        is_handshake = exchange.session.whole and exchange.session.negotiated_at is None
        state.required_since = exchange.request.t + (0 if is_handshake else exchange.context.deadlines.race)
        exchange.session.traits |= SessionTrait.TOKEN_SENT


@track(on.close(status=(401, 403)))
def _track_rejected_token(exchange: Exchange) -> None:
    if "authorization" in exchange.request.headers:
        exchange.session.state(_AuthorizationState).required_since = None


@rule(
    "authorization-header-dropped",
    MUST,
    CLIENT,
    on.request(role=ENDPOINT_ROLES),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP, LEGACY_SSE],
    spec=_SPEC,
    unless=["token-in-query"],
)
@applies_only_if(HeadTrait.AUTHORIZATION, SessionTrait.TOKEN_SENT)
def check_authorization_header_dropped(exchange: Exchange) -> Verdict:
    """Once a client has sent a bearer token, each of its later requests has one.

    Why: A session ID is not a credential, so the request is rejected. Most often the GET stream or the DELETE is lost.

    Fix: Add the header in the code path that all POSTs, GETs and DELETEs share.

    Legal: Requests already in flight, those after the token was rejected, a refreshed token, and other clients. Without
    a session ID, only a call that continues the request IDs of the same connection and `clientInfo` counts.
    """
    request, session = exchange.request, exchange.session
    if "authorization" in request.headers:
        return OK
    required_since = session.state(_AuthorizationState).required_since
    if (
        required_since is None
        or request.t < required_since
        or not is_stateful(session)
        or not is_client_identified(exchange)
    ):
        return None
    return Violation(
        f"A {request.http_method} has no Authorization header, although earlier requests had a bearer token."
    )


@check_authorization_header_dropped.register_check(on.head(role="call"))
@applies_only_if(HeadTrait.NO_SESSION_ID)
def _check_sessionless_call(exchange: Exchange) -> Verdict:
    """Identify a client without a session ID by its connection, its self-description and its request ID sequence."""
    request, cache = exchange.request, exchange.context.rule_cache
    if is_stateful(exchange.session) or not request.connection or len(exchange.calls) != 1:
        return None
    message = exchange.calls[0].request
    client_name = get_object_at(message.meta, META_PREFIX + "clientInfo").get("name")
    client = request.connection, request.headers.get("user-agent"), make_id_key(client_name)
    key = "last authorized call", exchange.server.id, hash(client)
    if "authorization" in request.headers:
        if exchange.status < 300 and type(message.id) is int and _get_bearer_token(exchange):
            cache.put(key, (message.id, exchange.context.now))
        else:
            cache.discard(key)
        return None
    if (last_call := cache.get(key)) is None:
        return None
    last_id, accepted_at = last_call
    if request.t < accepted_at:
        return None
    cache.discard(key)
    if message.method == "server/discover" or type(message.id) is not int or message.id <= last_id:
        return None  # another client has started on a pooled connection
    if message.id != last_id + 1 and exchange.status != 401:
        return None
    return Violation("A POST has no Authorization header, although the client's previous call had a bearer token.")


@rule(
    "auth-retry-unbounded",
    SHOULD,
    CLIENT,
    on.close(role=ENDPOINT_ROLES, status=(401, 403)),
    revisions=(*get_revisions_between(V2025_11), None),  # the revision of a rejected first request is unknown
    transports=[HTTP, LEGACY_SSE],
    spec="2026-07-28/basic/authorization/index#step-up-authorization-flow",
)
def check_auth_retry_unbounded(exchange: Exchange) -> Verdict:
    """A client tries an operation only a few times against the same `insufficient_scope` challenge.

    Why: The response will not change, so the loop only loads the authorization server and keeps the user waiting.

    Fix: Count the attempts to step up for each operation, and report a failure after two or three.

    Legal: Up to seven attempts, different operations or scopes, and attempts slow enough to be manual.
    """
    challenge = parse_bearer_challenge(exchange.delivered_head.headers) if exchange.delivered_head else None
    if not challenge or challenge.get("error") != "insufficient_scope":
        return None
    if (exchange.revision is None and not exchange.is_stateless) or (client := _get_client_identity(exchange)) is None:
        return None
    context, request = exchange.context, exchange.request
    method, params = request.http_method, {}
    if exchange.messages:
        message = exchange.messages[0]
        method, params = message.method, {name: value for name, value in message.params.items() if name != "_meta"}
    if not method:
        return None
    operation = repr([method, params])
    key = "scope rejections", client, hash((operation, challenge.get("scope")))
    attempt_count, rejected_at = context.rule_cache.get(key) or (0, 0.0)
    attempt_count = attempt_count + 1 if 0 <= request.t - rejected_at <= context.deadlines.silence else 1
    context.rule_cache.put(key, (attempt_count, context.now))
    if attempt_count <= MAX_ATTEMPT_COUNT:
        return OK
    return Violation(
        f"{show(method)} was attempted {attempt_count} consecutive times against the same scope challenge."
    )


def _get_client_identity(exchange: Exchange) -> Hashable:
    """Return a key that is stable across tokens: the session, or else the connection and request ID."""
    if is_stateful(exchange.session) and is_client_identified(exchange):
        return exchange.session.serial_number
    connection = exchange.request.connection
    return (
        (exchange.server.id, connection, make_id_key(exchange.messages[0].id))
        if connection and exchange.calls
        else None
    )
