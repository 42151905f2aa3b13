"""Observers for the suite's scenarios on input_required results and their retries (2026-07-28)."""

from mcp_audit.audit.conformance.observer import (
    describe_response,
    is_from_client_under_test,
    is_valid_request,
    observe_hook,
    observe_response,
)
from mcp_audit.audit.conformance.results import FAILURE, SUCCESS, WARNING, Results
from mcp_audit.observations.types import CLIENT
from mcp_audit.protocol import hooks
from mcp_audit.protocol.model import Call, Message
from mcp_audit.protocol.revisions import V2026_07
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.probing import intents
from mcp_audit.rules.stateless.mrtr_state import find_continued_rounds, get_rounds, is_retry
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.error_codes import MISSING_CAPABILITY
from mcp_audit.wire.jsonrpc import ERROR, REQUEST, RESULT, Envelope, get_object_at

_METHODS = ("tools/call", "prompts/get", "resources/read")
_INPUT_CHECKS = {
    "elicitation/create": "sep-2322-elicitation-incomplete",
    "sampling/createMessage": "sep-2322-sampling-incomplete",
    "roots/list": "sep-2322-list-roots-incomplete",
}
_STATE_CHECK = "sep-2322-request-state-incomplete"
# The input that the first call must request is known only for the suite's fixture tools.
_FIXTURE_CHECKS = {
    "test_input_required_result_elicitation": _INPUT_CHECKS["elicitation/create"],
    "test_input_required_result_sampling": _INPUT_CHECKS["sampling/createMessage"],
    "test_input_required_result_list_roots": _INPUT_CHECKS["roots/list"],
    "test_input_required_result_request_state": _STATE_CHECK,
}


@observe_response([V2026_07], *_METHODS)
def observe_input_round(call: Call, response: Envelope, results: Results) -> None:
    params, result = call.request.params, response.result
    is_retry_request = "inputResponses" in params or "requestState" in params
    expected_check = _FIXTURE_CHECKS.get(name) if type(name := params.get("name")) is str else None
    if not is_retry_request and expected_check is None and result.get("resultType") != "input_required":
        return
    passed_checks = set()
    if result.get("resultType") == "input_required":
        methods = {str(get_object_at(entry).get("method")) for entry in get_object_at(result, "inputRequests").values()}
        passed_checks = {_INPUT_CHECKS[method] for method in methods & _INPUT_CHECKS.keys()}
        state = result.get("requestState")
        if state is not None and type(state) is not str:
            results.record_status(_STATE_CHECK, FAILURE, "requestState is not a string.")
        elif state and methods:
            passed_checks.add(_STATE_CHECK)
        for check_id in passed_checks:
            results.record_status(check_id, SUCCESS)
    if is_retry_request:
        _check_retry_response(call, response, results)
        return
    lacks_capability = response.error.get("code") == MISSING_CAPABILITY
    if (
        expected_check
        and expected_check not in passed_checks
        and not lacks_capability
        and is_valid_request(call.exchange)
    ):
        results.record_status(expected_check, FAILURE, "The suite's tool did not request the expected input.")


def _check_retry_response(call: Call, response: Envelope, results: Results) -> None:
    intent, text = call.exchange.request.intent, describe_response(call, response)
    input_responses, result_type = call.request.params.get("inputResponses", {}), response.result.get("resultType")
    is_complete = response.kind == RESULT and result_type != "input_required"
    if intent == intents.TAMPERED_STATE:
        results.record_condition("sep-2322-reject-tampered-state", response.kind == ERROR, text)
    elif intent == intents.EXTRA_INPUT:
        results.record_condition("sep-2322-ignore-unexpected-params", is_complete, text, WARNING)
    elif intent == intents.MISSING_INPUT:
        results.record_condition("sep-2322-missing-response-rerequests", result_type == "input_required", text, WARNING)
    elif type(input_responses) is not dict:
        results.record_condition("sep-2322-error-on-protocol-error", not is_complete, text, WARNING)
    elif any(type(value) is not dict for value in input_responses.values()):
        results.record_condition("sep-2322-validate-input-responses", not is_complete, text, WARNING)


@observe_hook(hooks.message(sender=CLIENT, kind=REQUEST, method=_METHODS), [V2026_07])
@applies_only_if(MessageTrait.INPUT_ROUND)
def observe_retry(message: Message, results: Results) -> None:
    has_state = "requestState" in message.params
    if not (has_state or "inputResponses" in message.params) or not is_from_client_under_test(message.exchange):
        return
    if "request-state-not-echoed" in message.exchange.violated_rule_ids:
        rounds = get_rounds(message)
        if not rounds:
            suffix = "parallel-isolation"
        else:
            suffix = (
                "no-state-omitted"
                if all(input_round.state is None for input_round in rounds)
                else "request-state-echoed"
            )
        text = "The request's requestState is not the one that the server returned for it."
        results.record_status(f"sep-2322-client-{suffix}", FAILURE, text)
    elif is_retry(message) and find_continued_rounds(message):
        results.record_status(f"sep-2322-client-{'request-state-echoed' if has_state else 'no-state-omitted'}", SUCCESS)
