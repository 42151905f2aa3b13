"""Tracks how long a progress token stays valid after the response to its request."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from mcp_audit.observations.types import Party
from mcp_audit.protocol.revisions import V2025_11
from mcp_audit.rules import CLIENT, Call, Exchange, Message, Session, on, track
from mcp_audit.rules.features.tasks import TERMINAL_STATUSES, get_task
from mcp_audit.rules.jsonrpc.history import PEER
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import ERROR, RESPONSE_KINDS, get_object_at, make_id_key

_MAX_TASK_ID_LENGTH = 256


@dataclass(slots=True)
class _SessionTokens:
    has_open_ended_token: bool = False  # some token of the session stayed valid after its response


@dataclass(frozen=True, slots=True)
class TokenLifetime:
    expires_at: float  # math.inf while the work may still be running
    exchange_id: int | None = None  # of the exchange that carried the response which ended the work
    task_id: str | None = None  # of the task that the request created
    call_identity: Hashable = None  # of the request that created that task


def make_token_key(kind: str, session: Session, caller: Party, token: Hashable) -> Hashable:
    return kind, session.serial_number, caller, token


def get_call_identity(call: Call) -> Hashable:
    return call.exchange.id, call.request.t, call.key


def _store_lifetime(call: Call, lifetime: TokenLifetime) -> None:
    session = call.exchange.session
    session.state(_SessionTokens).has_open_ended_token |= lifetime.expires_at == math.inf
    kind = "token lifetime" if lifetime.task_id is None else "task token lifetime"
    call.exchange.context.rule_cache.put(make_token_key(kind, session, call.sender, call.progress_token), lifetime)


@track(on.message(kind=RESPONSE_KINDS))
@applies_only_if(MessageTrait.PROGRESS_TOKEN)
def _track_response(response: Message) -> None:
    call = response.call
    if call is None or call.progress_token is None:
        return
    if "task" in response.result and response.revision == V2025_11:
        task = get_object_at(response.result, "task")
        task_id = task.get("taskId")
        if type(task_id) is not str or len(task_id) > _MAX_TASK_ID_LENGTH:
            task_id = None
        expires_at = response.t if task.get("status") in TERMINAL_STATUSES else math.inf
        _store_lifetime(call, TokenLifetime(expires_at, task_id=task_id, call_identity=get_call_identity(call)))
    elif call.cancelled_at is not None and response.kind == ERROR and not call.exchange.is_stateless:
        _store_lifetime(call, TokenLifetime(math.inf))  # the error may only acknowledge the cancellation
    elif response.session.has_single_client:
        _store_lifetime(call, TokenLifetime(response.t, response.exchange.id))


@track(on.close(role="call", status=range(500, 600)))
def _track_server_error(exchange: Exchange) -> None:
    """Keep the progress tokens valid, because a gateway may have timed out on work that is still running."""
    for call in exchange.calls:
        if call.progress_token is not None and call.sender == CLIENT:
            _store_lifetime(call, TokenLifetime(math.inf))


def get_token_lifetime(progress: Message) -> TokenLifetime | None:
    """Return the lifetime of the token in `progress`, or None if no answered request is known to have had it."""
    cache, session = progress.exchange.context.rule_cache, progress.session
    owner = session, PEER[progress.sender], make_id_key(progress.params.get("progressToken"))
    lifetime: TokenLifetime | None = cache.get_and_touch(make_token_key("token lifetime", *owner))
    task_lifetime: TokenLifetime | None = cache.get_and_touch(make_token_key("task token lifetime", *owner))
    if task_lifetime is not None:
        task = get_task(progress, task_lifetime.task_id)
        if task is not None and task.creation_count == 1:
            end_times = [
                t for t in (task.terminal_at if task.terminal_status else None, task.result_at) if t is not None
            ]
            if end_times:
                task_lifetime = TokenLifetime(min(end_times), task_id=task_lifetime.task_id)
        if lifetime is None or task_lifetime.expires_at > lifetime.expires_at:
            return task_lifetime
    elif cache.has_evicted and session.state(_SessionTokens).has_open_ended_token:
        return TokenLifetime(math.inf)  # an open-ended lifetime may have been evicted
    return lifetime
