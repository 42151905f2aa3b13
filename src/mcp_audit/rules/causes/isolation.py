"""Data of one client that reaches, or may be cached for, another client."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, META_PREFIX, V2026_07
from mcp_audit.rules import (
    ADVICE,
    ANY_REVISION,
    CLIENT,
    MUST,
    OK,
    SERVER,
    Call,
    Later,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.causes.descriptions import describe_request
from mcp_audit.rules.features.catalog import to_canonical_json
from mcp_audit.rules.features.inputs import RESUMABLE_METHODS, filter_objects
from mcp_audit.rules.features.listings import LIST_METHODS, hash_credentials
from mcp_audit.wire.jsonrpc import NOTIFICATION, REQUEST, RESULT, get_object_at, make_id_key

_TRANSPORTS = (HTTP, LEGACY_SSE)
_MAX_TRACKED_IDS = 128
_MAX_COLLISIONS = 64
_MAX_REQUEST_BYTES = 16 << 10
_MAX_RESULT_BYTES = 64 << 10
_MAX_MARKERS = 16
_MIN_MARKER_CHARS = 4


@dataclass(slots=True)
class _ConcurrentCalls:
    """State of a server."""

    latest_by_id: dict[Hashable, Call] = field(default_factory=dict)
    collisions: dict[Call, Call] = field(default_factory=dict)  # with another client's call that has the same ID


@track(on.message(sender=CLIENT, kind=REQUEST, method=RESUMABLE_METHODS), transports=_TRANSPORTS)
def _track_request_id(message: Message) -> None:
    call, session = message.call, message.exchange.session
    if call is None or len(message.raw) > _MAX_REQUEST_BYTES:
        return
    state = session.server.state(_ConcurrentCalls)
    latest_by_id, collisions = state.latest_by_id, state.collisions
    other = latest_by_id.get(call.key)
    if len(latest_by_id) >= _MAX_TRACKED_IDS:
        latest_by_id.clear()
    latest_by_id[call.key] = call
    if other is None or other.is_finished or other.exchange is call.exchange:
        return
    if other.exchange.session is session and (session.id or session.transport == LEGACY_SSE):
        return  # one client reused an ID
    if other.request.params != message.params:
        collisions[call], collisions[other] = other, call
        while len(collisions) > _MAX_COLLISIONS:
            del collisions[next(iter(collisions))]


def _list_markers(call: Call, other: Call) -> list[bytes]:
    """Return the string arguments and progress token of `call` that the request of `other` does not contain."""
    request = call.request
    values = [request.params.get("uri"), request.meta.get("progressToken")]
    values += islice(get_object_at(request.params, "arguments").values(), _MAX_MARKERS)
    markers = [
        value.encode(errors="replace") for value in values if type(value) is str and len(value) >= _MIN_MARKER_CHARS
    ]
    return [marker for marker in markers if marker not in other.request.raw]


def _echoes_only(response: Message, call: Call, other: Call) -> bool:
    """Return whether `response` repeats a value that only `call` sent, and none of those that only `other` sent."""
    if not any(marker in response.raw for marker in _list_markers(call, other)):
        return False
    other_markers = _list_markers(other, call)
    return bool(other_markers) and not any(marker in response.raw for marker in other_markers)


@rule(
    "response-for-other-client",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method=RESUMABLE_METHODS),
    revisions=ANY_REVISION,
    transports=_TRANSPORTS,
    spec="2026-07-28/basic/index#responses",
    unless=["replay-from-other-session"],
)
def check_response_for_other_client(message: Message) -> Verdict:
    """When two clients use the same request ID at once, each gets only its own result and progress.

    Why: One user receives another user's data, and the other call may never end. Most clients count IDs from 0 or 1.

    Fix: Create a transport and a server instance for each session or, without sessions, for each request. Never route
    by request ID alone.

    Legal: Equal requests, and a result that mentions the other call's arguments while that call gets its own result.
    """
    if (call := message.call) is None:
        return None
    state = message.exchange.session.server.state(_ConcurrentCalls)
    if state.latest_by_id.get(call.key) is call:
        del state.latest_by_id[call.key]
    if not state.collisions or (other := state.collisions.pop(call, None)) is None:
        return None
    if len(message.raw) > _MAX_RESULT_BYTES or other.exchange.is_altered:
        return None
    if not _echoes_only(message, other, call):
        return OK if other.response and _echoes_only(message, call, other) else None

    def has_own_response() -> bool:
        """Return whether `other` got a response that is neither a copy of `message` nor the result of `call`."""
        response = other.response
        return response is not None and response.result != message.result and not _echoes_only(response, call, other)

    def check_deferred() -> Verdict:
        if has_own_response() or other.exchange.has_gap or other.exchange.is_faulted:
            return None
        return Violation(
            f"{describe_request(call.request)} got the result of another client's concurrent call with the same id "
            f"{show(message.id)}: it repeats that call's arguments and none of its own.",
            call,
            other,
            withdraw_if=has_own_response,
        )

    return Later(message.exchange.context.deadlines.grace, check_deferred, at_stop=True)


@check_response_for_other_client.register_check(
    on.message(sender=SERVER, kind=NOTIFICATION, method="notifications/progress")
)
def _check_progress_recipient(message: Message) -> Verdict:
    exchange, token = message.exchange, message.params.get("progressToken")
    if token is None or (message.call is not None and (not exchange.calls or message.call.exchange is exchange)):
        return None
    if message.call is not None and exchange.session.id:  # the token of another call of the same client
        return None
    collisions = exchange.server.state(_ConcurrentCalls).collisions
    for call in exchange.calls or islice(exchange.session.calls.values(), _MAX_COLLISIONS):
        other = collisions.get(call)
        if other is not None and other.progress_token == make_id_key(token) != call.progress_token:
            return Violation(
                f"{describe_request(call.request)} got progress with the token {show(token)}, which belongs to another "
                f"client's concurrent call with the same id {show(call.request.id)}.",
                call,
                other,
            )
    return None


@dataclass(slots=True)
class _PublicResult:
    """The public results of one request. The first fields describe the caller that sent it first."""

    credentials_hash: int
    digest: int
    fresh_until: float
    other_digest: int | None = None  # a different result for other credentials
    is_volatile: bool = False  # the result has changed for the same credentials


@dataclass(slots=True)
class _LatestChange:
    announced_at: float = 0.0


@track(
    on.message(
        sender=SERVER,
        method=[f"notifications/{kind}/list_changed" for kind in ("tools", "prompts", "resources")]
        + ["notifications/resources/updated"],
    ),
    revisions=[V2026_07],
)
def _track_change(message: Message) -> None:
    message.exchange.server.state(_LatestChange).announced_at = message.t


def _hash_entries(entries: Any) -> int:
    return hash(frozenset(map(to_canonical_json, filter_objects(entries))))


@rule(
    "public-cache-varies-by-user",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method=(*LIST_METHODS, "resources/read")),
    revisions=[V2026_07],
    transports=[HTTP],
    spec="2026-07-28/server/utilities/caching#cache-scope-field",
)
def check_public_cache_varies_by_user(message: Message) -> Verdict:
    """A result with the cacheScope "public" is the same for every caller.

    Why: A shared cache may serve one user's result to any other user.

    Fix: Use "private" for every result that depends on the caller's credentials.

    Legal: A result that changes over time or with the client's capabilities. A difference is only advice until the
    first caller gets its own result again.
    """
    exchange, result, call = message.exchange, message.result, message.call
    if call is None or result.get("cacheScope") != "public":
        return None
    request, cache = call.request, exchange.context.rule_cache
    params = {name: value for name, value in request.params.items() if name != "_meta"}
    request_json = to_canonical_json(
        [exchange.request.url, params, request.meta.get(META_PREFIX + "clientCapabilities")]
    )
    changed_at = exchange.server.state(_LatestChange).announced_at
    key = "public result", message.method, hash(request_json), changed_at
    digest = _hash_entries(
        result.get(LIST_METHODS[message.method][0] if message.method in LIST_METHODS else "contents")
    )
    credentials_hash, ttl_ms = hash_credentials(exchange), result.get("ttlMs")
    first: _PublicResult | None = cache.get_and_touch(key)
    if first is None:
        ttl_seconds = max(0, min(ttl_ms, 1e12)) / 1000 if type(ttl_ms) is int else 0
        cache.put(key, _PublicResult(credentials_hash, digest, message.t + ttl_seconds))
        return None
    is_first_caller = credentials_hash == first.credentials_hash
    first.is_volatile |= is_first_caller and digest != first.digest
    if first.is_volatile:
        return None
    text = f'{message.method} gave different results for different credentials, each with the cacheScope "public"'
    if is_first_caller:
        if first.other_digest is None:
            return None
        first.other_digest, first.fresh_until = None, -1.0
        return Violation(f"{text}, and then the first result again.", call)
    if digest == first.digest:
        return OK
    first.other_digest = digest
    if message.t > first.fresh_until:
        return None
    return Violation(
        f"{text}, within the ttlMs of the first. Unless the data changed, it depends on the user.",
        call,
        severity=ADVICE,
        withdraw_if=lambda: first.is_volatile or first.fresh_until < 0,  # disproved, or replaced by the error
    )
