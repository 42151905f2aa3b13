"""2026-07-28 calls that request input from the client, and retries with missing, extra or invalid input."""

from mcp_audit.protocol.revisions import V2026_07
from mcp_audit.rules import MUST, OK, SERVER, SHOULD, Call, Verdict, Violation
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.probing import intents
from mcp_audit.rules.probing.response_checks import get_error_code, is_completed, make_response_violation, response_rule
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.error_codes import MISSING_CAPABILITY
from mcp_audit.wire.headers import SSE
from mcp_audit.wire.jsonrpc import RESULT, Envelope, get_object_at

_METHODS = ("tools/call", "prompts/get", "resources/read")


@response_rule(
    "missing-capability-error-wrong",
    MUST,
    SERVER,
    revisions=[V2026_07],
    spec="2026-07-28/basic/index#_meta",
)
@applies_only_if(MessageTrait.NOT_RESULT, MessageTrait.PROBE)
def check_missing_capability_error_wrong(call: Call, response: Envelope) -> Verdict:
    """A call that needs a capability which the client did not declare gets error -32021, naming that capability.

    Why: With that error a client can declare the capability and retry, or tell its user what is missing.

    Fix: Return code -32021 and `data.requiredCapabilities`; over HTTP, with status 400.

    Legal: Completing the call without the capability, and status 200 where the stream had already begun.
    """
    exchange = call.exchange
    if response.kind == RESULT or get_error_code(response) != MISSING_CAPABILITY:
        if exchange.request.intent != intents.NO_CAPABILITY or (
            response.kind == RESULT and response.result.get("isError") is not True
        ):
            return None
        return make_response_violation("A call without the capability that it needs", call, response, "error -32021")
    if not get_object_at(response.error, "data", "requiredCapabilities"):
        return Violation(
            "Error -32021 names nothing in data.requiredCapabilities.",
            exchange,
            fix="List the missing capabilities in `data.requiredCapabilities`.",
        )
    if exchange.status not in (0, 400) and exchange.media != SSE:
        return Violation(
            f"Error -32021 came with HTTP {exchange.status}, not 400.", exchange, fix="Send this error with status 400."
        )
    return OK


@response_rule(
    "tampered-state-accepted",
    MUST,
    SERVER,
    method=_METHODS,
    revisions=[V2026_07],
    spec="2026-07-28/basic/patterns/mrtr#server-requirements-basic-workflow",
)
@applies_only_if(MessageTrait.PROBE)
def check_tampered_state_accepted(call: Call, response: Envelope) -> Verdict:
    """A server rejects a requestState that was altered, if that state affects authorization or the call's behaviour.

    Why: The state passes through the client, which could rewrite it to skip a check. Traffic does not show what the
    state is used for, so this is reported as a warning; the `severity` setting can make it an error.

    Fix: Sign or encrypt the state, and verify it on every retry.

    Legal: State whose modification can only make the call fail, and requesting the input again.
    """
    if "requestState" not in call.request.params or call.exchange.request.intent != intents.TAMPERED_STATE:
        return None
    if not is_completed(response):
        return OK
    return Violation("A retry with an altered requestState was completed.", call.exchange, severity=SHOULD)


@response_rule(
    "input-responses-mishandled",
    SHOULD,
    SERVER,
    method=_METHODS,
    revisions=[V2026_07],
    spec="2026-07-28/basic/patterns/mrtr#error-handling",
)
@applies_only_if(MessageTrait.PROBE)
def check_input_responses_mishandled(call: Call, response: Envelope) -> Verdict:
    """A server ignores unrequested input, requests missing input again, and rejects malformed input.

    Why: An error ends a call that one more round would have finished, and malformed input did not come from the user.

    Fix: Read only the keys that you asked for, validate each, and return `input_required` for those that are missing.

    Legal: Completing without unneeded input, requesting input again after malformed input, and expired state.
    """
    intent = call.exchange.request.intent
    if intent == intents.MALFORMED_INPUT:
        if is_completed(response):
            return Violation("A retry with malformed inputResponses was completed.", call.exchange, group=intent)
    elif intent != intents.EXTRA_INPUT and intent != intents.MISSING_INPUT:
        return None
    elif response.kind != RESULT and intent == intents.EXTRA_INPUT:
        return make_response_violation(
            "A retry with one more key in inputResponses", call, response, "a result", intent
        )
    elif response.kind != RESULT:
        return make_response_violation(
            "A retry that lacks an input response", call, response, "a new request for it", intent
        )
    return OK
