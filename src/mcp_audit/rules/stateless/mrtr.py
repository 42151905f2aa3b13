"""Multi-round-trip requests: a server requests input in a result, and the client retries with that input."""

import json
from collections import Counter
from typing import Any

from mcp_audit.protocol.model import NEVER
from mcp_audit.protocol.revisions import METHODS
from mcp_audit.rules import CLIENT, MUST, OK, SERVER, Later, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.features.inputs import CAPABILITY_BY_METHOD, RESUMABLE_METHODS, get_declared_capabilities
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.stateless.clients import STATELESS_REVISIONS
from mcp_audit.rules.stateless.extensions import EXTENSION_METHODS
from mcp_audit.rules.stateless.mrtr_state import (
    find_continued_rounds,
    get_request_identity,
    get_request_state_key,
    get_rounds,
    is_retry,
    was_state_issued,
)
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import REQUEST, RESULT, get_object_at, make_id_key

_SERVER_SPEC = "2026-07-28/basic/patterns/mrtr#server-requirements-basic-workflow"
_CLIENT_SPEC = "2026-07-28/basic/patterns/mrtr#client-requirements-basic-workflow"
_RESUMABLE_RESULT = on.message(sender=SERVER, kind=RESULT, method=RESUMABLE_METHODS)
_RESUMABLE_REQUEST = on.message(sender=CLIENT, kind=REQUEST, method=RESUMABLE_METHODS)
_INPUT_REQUIRED = "input_required"


@rule(
    "input-required-on-wrong-method",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT),
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/basic/patterns/mrtr#supported-requests",
)
@applies_only_if(MessageTrait.NOT_COMPLETE)
def check_input_required_on_wrong_method(message: Message) -> Verdict:
    """Only tools/call, prompts/get and resources/read can return input_required.

    Why: Clients do not run the extra round for other methods, so the request fails.

    Fix: Return a complete result or an error.

    Legal: A task whose status is input_required, and the methods of unofficial extensions.
    """
    if message.result.get("resultType") != _INPUT_REQUIRED or message.call is None:
        return None
    if message.method in RESUMABLE_METHODS:
        return OK
    if message.method not in METHODS and message.method not in EXTENSION_METHODS:
        return None
    return Violation(f"{message.method} was answered with input_required.", message.call)


def _find_duplicate_keys(message: Message) -> list[str]:
    """Return the duplicate keys of inputRequests. Parsing merges them, so this parses `message.raw` again."""

    def parse_object(members: list[tuple[str, Any]]) -> Any:
        return {
            "repeated": [key for key, count in Counter(key for key, _ in members).items() if count > 1],
            "is": dict(members),
        }

    value = json.loads(message.raw, object_pairs_hook=parse_object, parse_int=float)
    duplicate_keys: list[str] = get_object_at(value, "is", "result", "is", "inputRequests").get("repeated", [])
    return duplicate_keys


@rule(
    "input-required-malformed",
    MUST,
    SERVER,
    _RESUMABLE_RESULT,
    revisions=STATELESS_REVISIONS,
    spec=_SERVER_SPEC,
)
@applies_only_if(MessageTrait.NOT_COMPLETE)
def check_input_required_malformed(message: Message) -> Verdict:
    """An input_required result has inputRequests or a requestState, and asks only for elicitation, sampling or roots.

    Why: The client has no request to respond to, or cannot respond, so the call never completes.

    Fix: Give each input request a unique key, and use only those three methods.

    Legal: A requestState alone, and a key that is used again in a later round.
    """
    result = message.result
    if result.get("resultType") != _INPUT_REQUIRED:
        return None
    if result.get("inputRequests") is None and result.get("requestState") is None:
        return Violation(
            "An input_required result has neither inputRequests nor requestState.",
            fix="Include `inputRequests` or `requestState`, or return a complete result.",
        )
    requests = get_object_at(result, "inputRequests")
    for key, entry in requests.items():
        if (method := get_object_at(entry).get("method")) not in tuple(CAPABILITY_BY_METHOD):
            return Violation(
                f"The input request {show(key)} has the method {show(method)}.",
                fix="Request only elicitation/create, sampling/createMessage or roots/list.",
            )
    if (
        requests
        and message.raw.count(b'"method"') > len(requests)
        and (duplicate_keys := _find_duplicate_keys(message))
    ):
        return Violation(
            f"Two input requests have the key {show(duplicate_keys[0])}.", fix="Give each input request a unique key."
        )
    return OK


@rule(
    "input-request-not-supported",
    MUST,
    SERVER,
    _RESUMABLE_RESULT,
    revisions=STATELESS_REVISIONS,
    spec=_SERVER_SPEC,
)
@applies_only_if(MessageTrait.NOT_COMPLETE)
def check_input_request_not_supported(message: Message) -> Verdict:
    """A server asks only for input that the request declared a capability for.

    Why: The client cannot supply the input, and the user does not learn which capability was missing.

    Fix: Check the request's `clientCapabilities`, and return error -32021 if the call requires the capability.

    Legal: Capabilities that differ from one request to the next.
    """
    if (
        message.result.get("resultType") != _INPUT_REQUIRED
        or (capabilities := get_declared_capabilities(message)) is None
    ):
        return None
    requests = get_object_at(message.result, "inputRequests")
    for method, capability in CAPABILITY_BY_METHOD.items():
        if capability not in capabilities and any(
            get_object_at(entry).get("method") == method for entry in requests.values()
        ):
            return Violation(f"The server asks for {method}, but the request declared no {capability}.", message.call)
    return OK if requests else None


@applies_only_if(MessageTrait.NOT_COMPLETE)
def _check_untyped_result(message: Message) -> Verdict:
    """Record a final result delivered without a resultType. Return OK if the client does not retry the request."""
    result = message.result
    if "resultType" in result or "inputRequests" in result or "requestState" in result or message.call is None:
        return None
    context = message.exchange.context
    key = "untyped result", message.session.serial_number, get_request_identity(message.call.request)
    context.rule_cache.put(key, "delivered")
    return Later(
        context.deadlines.grace, lambda: OK if context.rule_cache.get(key) == "delivered" else None, at_stop=True
    )


@rule(
    "absent-result-type-retried",
    MUST,
    CLIENT,
    _RESUMABLE_REQUEST,
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/basic/index#resulttype",
    despite_faults=True,
)
@applies_only_if(MessageTrait.INPUT_ROUND)
def check_absent_result_type_retried(message: Message) -> Verdict:
    """A client treats a result without a resultType as complete.

    Why: Servers of earlier revisions send no resultType. A retry makes them execute the request twice.

    Fix: Treat an absent resultType as "complete".

    Legal: Making the same call again, without inputResponses or requestState.
    """
    if "inputResponses" not in message.params and "requestState" not in message.params:
        return None
    cache, key = (
        message.exchange.context.rule_cache,
        ("untyped result", message.session.serial_number, get_request_identity(message)),
    )
    if cache.get(key) is None or get_rounds(message) != [] or not is_retry(message):
        return None
    cache.put(key, "retried")
    return Violation(f"The client treated a result without resultType as interim, and retried {message.method}.")


check_absent_result_type_retried.register_check(_RESUMABLE_RESULT)(_check_untyped_result)
check_absent_result_type_retried.register_check(on.delivered_message(kind=RESULT, method=RESUMABLE_METHODS))(
    _check_untyped_result
)


@rule(
    "request-state-not-echoed",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=REQUEST),
    revisions=STATELESS_REVISIONS,
    spec=_CLIENT_SPEC,
    unless=["absent-result-type-retried"],
)
@applies_only_if(MessageTrait.INPUT_ROUND)
def check_request_state_not_echoed(message: Message) -> Verdict:
    """A retry contains exactly the requestState returned for its request, or none if the server returned none.

    Why: The server has no other record of earlier rounds. Without that state, the call restarts or is rejected.

    Fix: Store the state with its request, and send it back unmodified.

    Legal: A new call, and identical calls that each have their own state.
    """
    if ("requestState" not in message.params and "inputResponses" not in message.params) or not is_retry(message):
        return None
    if matching_rounds := find_continued_rounds(message):
        next(
            (input_round for input_round in matching_rounds if not input_round.is_retried), matching_rounds[0]
        ).is_retried = True
        return OK
    rounds, state = get_rounds(message), get_request_state_key(message.params)
    if rounds is None or message.exchange.server.last_gap_at != NEVER:  # an unobserved round may have issued the state
        return None
    pending_rounds = [
        input_round
        for input_round in rounds
        if input_round.session == message.session.serial_number and not input_round.is_retried
    ]
    if not pending_rounds:
        if state is None or rounds or not was_state_issued(message):
            return None
        return Violation(
            f"{show(message.method)} carries the requestState that another request was given.",
            fix="Send a `requestState` only with the retry of the request that received it.",
        )
    if state is None:
        return Violation(f"The retry of {message.method} lacks the requestState that it was given.")
    if all(input_round.state is None for input_round in pending_rounds):
        return Violation(
            f"The retry of {message.method} has a requestState, although it was given none.",
            fix="Omit `requestState` if the result had none.",
        )
    return Violation(f"The retry of {message.method} has another requestState than it was given.")


@rule(
    "mrtr-retry-id-reused",
    MUST,
    CLIENT,
    _RESUMABLE_REQUEST,
    revisions=STATELESS_REVISIONS,
    spec=_CLIENT_SPEC,
    unless=["request-id-reused"],
)
@applies_only_if(MessageTrait.INPUT_ROUND)
def check_mrtr_retry_id_reused(message: Message) -> Verdict:
    """A retry has a different ID from the request that returned input_required.

    Why: They are separate requests. Logs, gateways and a late cancellation would confuse the two.

    Fix: Use a new ID for each round.

    Legal: An unrelated request that reuses a finished ID.
    """
    if not is_retry(message) or not (rounds := find_continued_rounds(message)):
        return None
    if any(input_round.id != make_id_key(message.id) for input_round in rounds):
        return OK
    return Violation(f"The retry of {message.method} has the id {show(message.id)} again.")


@rule("input-responses-incomplete", MUST, CLIENT, _RESUMABLE_REQUEST, revisions=STATELESS_REVISIONS, spec=_CLIENT_SPEC)
@applies_only_if(MessageTrait.INPUT_ROUND)
def check_input_responses_incomplete(message: Message) -> Verdict:
    """A retry contains a response to every input request of its round.

    Why: The server must request the input again, which costs a round trip and may loop forever.

    Fix: Send an entry under each key, with "decline" or "cancel" if the user provided no input.

    Legal: Not retrying at all, and a round that had only a requestState.
    """
    if not is_retry(message) or not (rounds := find_continued_rounds(message)):
        return None
    input_responses = get_object_at(message.params, "inputResponses")
    missing = min(
        ([key for key in input_round.requests if key not in input_responses] for input_round in rounds), key=len
    )
    return Violation(f"The retry of {message.method} has no answer to {show(missing[0])}.") if missing else OK
