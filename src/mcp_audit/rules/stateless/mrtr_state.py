"""Stores the input_required results of multi-round-trip requests, and finds the round that a retry continues."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from mcp_audit.rules import SERVER, Message, on, track
from mcp_audit.rules.features.catalog import to_canonical_json
from mcp_audit.rules.features.inputs import RESUMABLE_METHODS
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.stateless.clients import STATELESS_REVISIONS
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import RESULT, JsonObject, get_object_at, make_id_key, parse_json

_PER_ROUND_PARAMS = ("_meta", "inputResponses", "requestState")
_MAX_ROUNDS_PER_REQUEST = 16  # identical requests cannot always be distinguished
_MAX_TOTAL_BYTES = 8 << 20
_ROUND_OVERHEAD_BYTES = 300


@dataclass(slots=True)
class Round:
    session: int
    id: Hashable  # of the request that returned input_required
    state: Hashable | None
    requests_json: bytes  # its inputRequests, as JSON
    is_retried: bool = False

    @property
    def requests(self) -> JsonObject:
        return get_object_at(parse_json(self.requests_json))


class _RoundStore:
    def __init__(self) -> None:
        self.by_request: dict[Hashable, list[Round]] = {}  # oldest first
        self.overflowed_keys: set[Hashable] = set()  # requests with an evicted round that was never retried
        self.has_evicted = False
        self._size_bytes = 0

    def add_round(self, key: Hashable, new_round: Round) -> None:
        rounds = self.by_request[key] = [*self.by_request.pop(key, ()), new_round]
        self._size_bytes += len(new_round.requests_json) + _ROUND_OVERHEAD_BYTES
        if len(rounds) > _MAX_ROUNDS_PER_REQUEST:
            oldest = rounds.pop(0)
            self._size_bytes -= len(oldest.requests_json) + _ROUND_OVERHEAD_BYTES
            if not oldest.is_retried:
                self.overflowed_keys.add(key)
        while self._size_bytes > _MAX_TOTAL_BYTES:
            key = next(iter(self.by_request))
            self._size_bytes -= sum(
                len(evicted.requests_json) + _ROUND_OVERHEAD_BYTES for evicted in self.by_request.pop(key)
            )
            self.overflowed_keys.discard(key)
            self.has_evicted = True


def get_request_identity(request: Message) -> Hashable:
    """Return a key that is equal for `request` and its retries on the same server."""
    params = {name: value for name, value in request.params.items() if name not in _PER_ROUND_PARAMS and value != {}}
    return hash((request.exchange.server.id, request.method, to_canonical_json(params)))


def get_request_state_key(params_or_result: JsonObject) -> Hashable | None:
    return None if params_or_result.get("requestState") is None else make_id_key(params_or_result["requestState"])


def is_retry(request: Message) -> bool:
    return bool(request.params.get("inputResponses")) or request.params.get("requestState") is not None


def get_rounds(request: Message) -> list[Round] | None:
    """Return the rounds of the requests identical to `request`, or None if some may have been evicted."""
    rounds, key = request.exchange.context.state(_RoundStore), get_request_identity(request)
    if key in rounds.overflowed_keys or (rounds.has_evicted and key not in rounds.by_request):
        return None
    return rounds.by_request.get(key, [])


def find_continued_rounds(retry: Message) -> list[Round]:
    """Return the rounds that `retry` may continue."""
    if not is_retry(retry):
        return []
    state = get_request_state_key(retry.params)
    return [input_round for input_round in get_rounds(retry) or () if input_round.state == state]


def was_state_issued(retry: Message) -> bool:
    """Return whether the server issued the requestState of `retry`, for any request."""
    key = "request state", retry.exchange.server.id, get_request_state_key(retry.params)
    return retry.exchange.context.rule_cache.get(key) is not None


def find_answered_requests(message: Message, method: str) -> Iterator[tuple[JsonObject, JsonObject]]:
    """Yield (request params, response) for each `method` request that the client's result or retry responds to."""
    if message.kind == RESULT:
        if message.call is not None and message.session.has_single_client:
            yield message.call.request.params, message.result
        return
    rounds = find_continued_rounds(message)
    if rounds and all(input_round.requests_json == rounds[0].requests_json for input_round in rounds):
        for key, input_request in rounds[0].requests.items():
            input_response = get_object_at(message.params, "inputResponses", key)
            if input_response and get_object_at(input_request).get("method") == method:
                yield get_object_at(input_request, "params"), input_response


@track(on.message(sender=SERVER, kind=RESULT, method=RESUMABLE_METHODS), revisions=STATELESS_REVISIONS)
@applies_only_if(MessageTrait.INPUT_ROUND)
def _track_input_required(message: Message) -> None:
    result, call = message.result, message.call
    if call is None or ("requestState" not in result and "inputRequests" not in result):
        return
    context, state = message.exchange.context, get_request_state_key(result)
    new_round = Round(
        message.session.serial_number, call.key, state, to_canonical_json(get_object_at(result, "inputRequests"))
    )
    context.state(_RoundStore).add_round(get_request_identity(call.request), new_round)
    if state is not None:
        context.rule_cache.put(("request state", message.exchange.server.id, state), True)
