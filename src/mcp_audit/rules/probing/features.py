"""Requests for resources, prompts, pages and log levels that do not exist."""

import re
from urllib.parse import unquote

from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, LOG_LEVELS, META_PREFIX, V2024_11, V2026_07
from mcp_audit.rules import ADVICE, MUST, OK, SERVER, SHOULD, Call, Message, Verdict, Violation, on, show
from mcp_audit.rules.probing import intents
from mcp_audit.rules.probing.response_checks import (
    PRECONDITION_ERRORS,
    error_message_matches,
    get_error_code,
    is_completed,
    make_response_violation,
    response_rule,
)
from mcp_audit.rules.rule import Check
from mcp_audit.wire.error_codes import INVALID_PARAMS, METHOD_NOT_FOUND, RESOURCE_NOT_FOUND
from mcp_audit.wire.jsonrpc import ERROR, RESPONSE_KINDS, Envelope, get_object_at

_RESOURCE_SPEC = "2026-07-28/server/resources#error-handling"
_LOG_LEVEL_KEY = META_PREFIX + "logLevel"
_PAGINATED_METHODS = ("tools/list", "prompts/list", "resources/list", "resources/templates/list")
_INVALID_PARAMS_PAGES = {
    "prompts/get": "prompts",
    "completion/complete": "utilities/completion",
    "logging/setLevel": "utilities/logging",
    **dict.fromkeys(_PAGINATED_METHODS, "utilities/pagination"),
}


def make_not_found_pattern(entity: str) -> re.Pattern[str]:
    """Return a pattern for an error message which states that an `entity` does not exist."""
    return re.compile(rf"^(MCP error -?\d+: )*(unknown {entity}\b|{entity} (\S+ )?not found)", re.IGNORECASE)


_NO_SUCH_RESOURCE, _NO_SUCH_PROMPT = make_not_found_pattern("resource"), make_not_found_pattern("prompt")


def _is_missing_resource(call: Call, response: Envelope) -> bool:
    return (
        call.exchange.request.intent == intents.UNKNOWN_NAME
        or get_error_code(response) == RESOURCE_NOT_FOUND
        or error_message_matches(response, _NO_SUCH_RESOURCE)
    )


def _is_handler_response(response: Envelope) -> bool:
    """Return whether `response` comes from the feature's handler, not from the dispatcher or a precondition check."""
    return is_completed(response) or (
        response.kind == ERROR and get_error_code(response) not in (METHOD_NOT_FOUND, *PRECONDITION_ERRORS)
    )


@response_rule(
    "resource-not-found-wrong-error",
    MUST,
    SERVER,
    method="resources/read",
    severities=dict.fromkeys(HANDSHAKE_REVISIONS, SHOULD),
    spec=_RESOURCE_SPEC,
    unless=["error-code-reserved", "error-code-legacy-range", "uri-invalid"],
)
def check_resource_not_found_wrong_error(call: Call, response: Envelope) -> Verdict:
    """Reading a resource that does not exist gets error -32602 in 2026-07-28, and -32002 before.

    Why: A client cannot otherwise distinguish a missing resource from an empty one, or from a server that is failing.

    Fix: Return the error code of the revision in use, never empty contents.

    Legal: A URI that a template matches, a resource that has no contents, and -32602 for a malformed URI.
    """
    if not _is_missing_resource(call, response) or not _is_handler_response(response):
        return None
    expected = INVALID_PARAMS if call.exchange.is_stateless else RESOURCE_NOT_FOUND
    if get_error_code(response) == expected:
        return OK
    uri = show(call.request.params.get("uri"))
    return make_response_violation(f"Reading the missing resource {uri}", call, response, f"error {expected}")


@response_rule(
    "resource-not-found-uri-missing",
    ADVICE,
    SERVER,
    method="resources/read",
    revisions=[V2026_07],
    spec=_RESOURCE_SPEC,
)
def check_resource_not_found_uri_missing(call: Call, response: Envelope) -> Verdict:
    """The error for a resource that does not exist names it in `data.uri`.

    Why: -32602 covers any invalid parameter; the URI shows that this error means "not found".

    Fix: Add `data: {"uri": …}` to the error.

    Legal: Errors with another cause, and a normalised form of the URI.
    """
    if get_error_code(response) != INVALID_PARAMS or not _is_missing_resource(call, response):
        return None
    requested, error_uri = call.request.params.get("uri"), get_object_at(response.error, "data").get("uri")
    if type(error_uri) is not str:
        return Violation(f"The error for the missing resource {show(requested)} has no data.uri.", call.exchange)
    return OK if _normalize_uri(error_uri) == _normalize_uri(str(requested)) else None


def _normalize_uri(uri: str) -> str:
    return unquote(uri).casefold().rstrip("/")


def _describe_invalid_param(call: Call, response: Envelope) -> str | None:
    """Return a description of the invalid parameter of `call`, or None if no parameter is known to be invalid."""
    params, intent = call.request.params, call.exchange.request.intent
    if call.method == "logging/setLevel":
        return None if params.get("level") in LOG_LEVELS else "an unknown log level"
    if call.method == "completion/complete":  # 2024-11-05 prescribes no error for it
        return (
            "an unknown prompt"
            if call.request.revision != V2024_11 and error_message_matches(response, _NO_SUCH_PROMPT)
            else None
        )
    if call.method != "prompts/get":
        # A cursor whose issue was not observed may still be valid, unless the server rejects it.
        is_invalid_cursor = intent == intents.UNKNOWN_NAME or (
            response.kind == ERROR and "cursor-not-issued" in call.exchange.violated_rule_ids
        )
        return "a made-up cursor" if is_invalid_cursor else None
    if intent == intents.MISSING_ARGUMENT:
        return "a required argument left out"
    return (
        "an unknown name"
        if intent == intents.UNKNOWN_NAME or error_message_matches(response, _NO_SUCH_PROMPT)
        else None
    )


@response_rule(
    "invalid-params-wrong-error",
    SHOULD,
    SERVER,
    method=tuple(_INVALID_PARAMS_PAGES),
    spec="2026-07-28/server/prompts#error-handling",
)
def check_invalid_params_wrong_error(call: Call, response: Envelope) -> Verdict:
    """An unknown prompt, a missing prompt argument, an invalid cursor and an unknown log level get error -32602.

    Why: Any other error indicates a server failure, and returning the first page instead makes a client loop.

    Fix: Validate the parameters before the handler runs. A list that has no pages has no valid cursor.

    Legal: -32601 for a feature that the server lacks, a cursor that may be valid, and a request for more input.
    """
    if (invalid_input := _describe_invalid_param(call, response)) is None or not _is_handler_response(response):
        return None
    if get_error_code(response) == INVALID_PARAMS:
        return OK
    spec = f"2026-07-28/server/{_INVALID_PARAMS_PAGES[call.method]}#error-handling"
    return make_response_violation(
        f"{call.method} with {invalid_input}", call, response, "error -32602", group=invalid_input, spec=spec
    )


def _check_request_log_level(message: Message) -> Verdict:
    """Check the response to an invalid log level in `_meta`, which any 2026-07-28 request can set."""
    call = message.call
    if call is None or (level := call.request.meta.get(_LOG_LEVEL_KEY)) is None or level in LOG_LEVELS:
        return None
    if get_error_code(message) == INVALID_PARAMS:
        return OK
    if message.kind == ERROR or message.is_duplicate:  # the request may have failed for another reason first
        return None
    spec = "2026-07-28/server/utilities/logging#error-handling"
    return make_response_violation(
        f"A request with the logLevel {show(level)}", call, message, "error -32602", "logLevel", spec
    )


check_invalid_params_wrong_error.checks.append(
    Check(
        on.message(sender=SERVER, kind=RESPONSE_KINDS),
        _check_request_log_level,
        (V2026_07,),
        rule=check_invalid_params_wrong_error,
    )
)
