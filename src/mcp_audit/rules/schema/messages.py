"""Rules that validate each message against the schema of its revision."""

from typing import Any

from mcp_audit.protocol.message_schemas import INPUT_REQUIRED, TASK_CREATED, get_message_schema
from mcp_audit.protocol.revisions import METHODS, V2025_11, V2026_07
from mcp_audit.rules import MUST, OK, Message, Verdict, Violation, on, rule
from mcp_audit.rules.features.tasks import find_task_origin
from mcp_audit.rules.jsonrpc.history import PEER
from mcp_audit.rules.schema.mismatch import find_first_mismatch
from mcp_audit.wire.jsonrpc import ERROR, NOTIFICATION, REQUEST, RESULT

_SPEC = "2026-07-28/basic/index#schema"
_CODES_WITH_DATA = (-32021, -32022, -32042)


def _validate_message(message: Message, name: str, value: Any, root: str) -> Verdict:
    validator = get_message_schema(message.revision, message.sender, message.kind, name)
    if validator is None:
        return None
    try:
        if validator.is_valid(value):
            return OK
    except ValueError:  # a lone surrogate
        return None
    mismatch = find_first_mismatch(validator, value, message.exchange)
    if mismatch is None:
        return None
    subject = f"The error {name}" if message.kind == ERROR else f"The {message.method} {message.kind}"
    return Violation(
        f"{subject} does not fit {message.revision}: {mismatch.describe(root)}.",
        message.call if message.kind == RESULT else None,
        group=f"{message.method} {mismatch.format_path(root, include_indexes=False)}",
    )


@rule(
    "params-schema-invalid",
    MUST,
    None,
    on.message(kind=(REQUEST, NOTIFICATION), method=METHODS),
    spec=_SPEC,
    unless=[
        "cancel-unknown-request",
        "capability-not-negotiated",
        "client-subfeature-not-declared",
        "envelope-invalid",
        "method-not-in-revision",
        "notification-has-id",
        "progress-token-unknown",
        "request-id-invalid",
        "request-meta-missing",
        "server-cancel-misused",
        "server-sent-request",
        "subscription-id-wrong",
    ],
)
def check_params_schema_invalid(message: Message) -> Verdict:
    """A request or notification has the parameters that its revision defines, and comes from the side that may send it.

    Why: SDKs validate what they receive. They reject such a request, and drop such a notification silently.

    Fix: Correct the named field. Omit an unset optional field: null is not the same as absent.

    Legal: Methods and fields that the revision does not define, including those of newer revisions.
    """
    verdict = _validate_message(message, message.method, message.body, "")
    if verdict is None and get_message_schema(message.revision, message.sender, message.kind, message.method) is None:
        peer = PEER[message.sender]
        if get_message_schema(message.revision, peer, message.kind, message.method) is not None:
            return Violation(f"In {message.revision} only a {peer} sends {message.method}.", group=message.method)
    return verdict


@rule(
    "result-schema-invalid",
    MUST,
    None,
    on.message(kind=RESULT, method=METHODS),
    spec=_SPEC,
    unless=[
        "envelope-invalid",
        "input-required-malformed",
        "input-required-on-wrong-method",
        "ping-reply-wrong",
        "request-id-reused",
        "response-duplicated",
        "result-type-invalid",
        "subscription-id-wrong",
        "task-creation-invalid",
        "task-support-ignored",
        "missing-capability-error-wrong",
        "unsupported-version-error-wrong",
    ],
)
def check_result_schema_invalid(message: Message) -> Verdict:
    """A result matches the schema of its method in its revision, and an error has the data that its code requires.

    Why: The caller's SDK rejects the whole result, so one bad field loses a call or every tool in a listing.

    Fix: Correct the named field. Omit an unset optional field, as null is not allowed for it, and send no kind of
    content that is newer than the revision in use.

    Legal: Fields that the revision does not define, interim results, tasks, and the result types of extensions.
    """
    call, result = message.call, message.result
    if call is None or call.request.is_duplicate:
        return None
    name: str | None = message.method
    if message.revision == V2026_07:
        result_type = result.get("resultType", "complete")
        name = name if result_type == "complete" else INPUT_REQUIRED if result_type == "input_required" else None
    elif message.revision == V2025_11:
        if "task" in result and "task" in call.request.params:
            name = TASK_CREATED
        elif name == "tasks/result":
            name, _ = find_task_origin(message)
    return _validate_message(message, name, result, "result") if name else None


@check_result_schema_invalid.register_check(on.message(kind=ERROR))
def _check_error_data(message: Message) -> Verdict:
    code = message.error.get("code")
    return (
        _validate_message(message, str(code), message.error, "error")
        if type(code) is int and code in _CODES_WITH_DATA
        else None
    )
