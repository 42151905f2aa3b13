"""The JSON Schemas of tools and forms, and the values that must conform to them."""

from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from mcp_audit.protocol.revisions import V2025_06, V2025_11, get_revisions_between
from mcp_audit.rules import CLIENT, MUST, OK, SERVER, SHOULD, Later, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.combinators import add_hook, get_worst_verdict
from mcp_audit.rules.features.catalog import Page, find_tool, get_page
from mcp_audit.rules.features.inputs import ELICITATION, also_in_results, also_in_retries, find_input_requests
from mcp_audit.rules.features.tasks import also_in_completed_tasks, find_task_origin, get_tool_result
from mcp_audit.rules.schema.mismatch import find_first_mismatch
from mcp_audit.rules.schema.references import find_dangling_reference
from mcp_audit.rules.schema.untrusted_schema import validate_against_schema
from mcp_audit.rules.stateless.mrtr_state import find_answered_requests
from mcp_audit.wire.jsonrpc import REQUEST, RESULT, JsonObject, get_object_at

if TYPE_CHECKING:
    from jsonschema_rs import Validator

_DEFAULT_DIALECT = "json-schema.org/draft/2020-12/schema"
_DIALECTS = {
    _DEFAULT_DIALECT: "https",
    "json-schema.org/draft/2019-09/schema": "https",
    "json-schema.org/draft-07/schema": "http",
    "json-schema.org/draft-06/schema": "http",
    "json-schema.org/draft-04/schema": "http",
}
_MESSAGE_SCHEMA_RULES = ["params-schema-invalid", "result-schema-invalid"]


@cache
def _compile_meta_schema(dialect: str) -> Validator:
    import jsonschema_rs

    uri = f"{_DIALECTS[dialect]}://{dialect}"
    return jsonschema_rs.validator_for({"$schema": uri, "$ref": uri}, validate_formats=False, offline=True)


def _find_rejecting_meta_schema(schema: Any) -> Validator | None:
    """Return the meta-schema validator that rejects `schema`, or None."""
    dialect_uri = get_object_at(schema).get("$schema", _DEFAULT_DIALECT)
    dialect = dialect_uri.rpartition("://")[2].rstrip("#") if type(dialect_uri) is str else _DEFAULT_DIALECT
    if type(schema) is not dict or dialect not in _DIALECTS:
        return None
    try:
        return None if _compile_meta_schema(dialect).is_valid(schema) else _compile_meta_schema(dialect)
    except ValueError:  # a lone surrogate
        return None


def _check_embedded_schema(container: JsonObject, field: str, owner: str, message: Message) -> Verdict:
    meta_schema = _find_rejecting_meta_schema(container.get(field))
    if meta_schema is None:
        if (reference := find_dangling_reference(get_object_at(container, field))) is None:
            return OK
        return Violation(f"The {field} of {owner} has the $ref {show(reference)}, which has no target in that schema.")
    mismatch = find_first_mismatch(meta_schema, container[field], message.exchange)
    if mismatch is None:
        return None
    return Violation(f"The schema of {owner} is not valid JSON Schema: {mismatch.describe(field)}.")


def _find_invalid_schemas(page: Page) -> list[tuple[JsonObject, str]]:
    fields = ("inputSchema", "outputSchema")
    return [
        (tool, field)
        for tool in page.tools_with_name
        for field in fields
        if _find_rejecting_meta_schema(tool.get(field))
        or (page.may_have_references and find_dangling_reference(get_object_at(tool, field)))
    ]


@add_hook(on.message(sender=SERVER, kind=RESULT, method="tools/list"))
@also_in_results
@rule(
    "embedded-schema-invalid",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=REQUEST, method=ELICITATION),
    revisions=get_revisions_between(V2025_11),
    spec="2026-07-28/basic/index#schema-validation",
    unless=_MESSAGE_SCHEMA_RULES,
)
def check_embedded_schema_invalid(message: Message) -> Verdict:
    """The schemas of tools and forms are valid in their dialect, which is 2020-12 unless `$schema` names another.

    Why: Clients and model APIs reject an invalid schema, often together with every other tool in the request.

    Fix: Correct the named keyword, or add the definition that a `$ref` points to. If the schema is written in an older
    dialect, declare that in `$schema`.

    Legal: Unknown keywords and dialects, any syntax in a pattern, recursion, and a `$ref` to another document.
    """
    if message.method != "tools/list":
        return get_worst_verdict(
            _check_embedded_schema(form, "requestedSchema", "a form", message)
            for form in find_input_requests(message, ELICITATION)
        )
    invalid_schemas = get_page(message).get_derived(_find_invalid_schemas)
    if not invalid_schemas:
        return OK
    return get_worst_verdict(
        _check_embedded_schema(tool, field, f"the tool {show(tool['name'])}", message)
        for tool, field in invalid_schemas
    )


@also_in_completed_tasks
@rule(
    "structured-content-mismatch",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method=("tools/call", "tasks/result")),
    revisions=get_revisions_between(V2025_06),
    spec="2026-07-28/server/tools#output-schema",
    unless=[
        *_MESSAGE_SCHEMA_RULES,
        "envelope-invalid",
        "request-id-reused",
        "response-duplicated",
        "task-support-ignored",
    ],
)
def check_structured_content_mismatch(message: Message) -> Verdict:
    """A tool with an outputSchema returns structuredContent that conforms to it.

    Why: Client SDKs check the result against the listed schema, and fail the call although the tool has done its work.

    Fix: Return structuredContent that matches, or correct the schema. Report a failure with `isError`.

    Legal: Errors, interim results, a new task, and a tool that has changed since it was listed. A schema that refers
    to another document is not checked, because nothing is ever fetched.
    """
    call, result = message.call, get_tool_result(message)
    if call is None:
        return None
    name = call.request.params.get("name") if message.method == "tools/call" else find_task_origin(message)[1]
    tool = find_tool(call.exchange, name)
    if tool is None or type(schema := tool.get("outputSchema")) is not dict or result.get("isError"):
        return None
    if result.get("resultType", "complete") != "complete" or ("task" in result and "content" not in result):
        return None
    outcome: Literal[True] | str | None = "it has no structuredContent"
    if "structuredContent" in result:
        outcome = validate_against_schema(result["structuredContent"], schema, message, "structuredContent")
    if not isinstance(outcome, str):
        return outcome
    violation = Violation(f"The result of {show(name)} breaks its outputSchema: {outcome}.", call, group=str(name))
    # A list_changed notification may be in flight on another stream.
    race_seconds = message.exchange.context.deadlines.race
    return Later(race_seconds, lambda: violation if find_tool(call.exchange, name) == tool else None, at_stop=True)


def _check_form_content(response: JsonObject, params: JsonObject, message: Message) -> Verdict:
    schema = params.get("requestedSchema")
    if response.get("action") != "accept" or params.get("mode") == "url" or type(schema) is not dict:
        return None
    outcome = validate_against_schema(get_object_at(response, "content"), schema, message, "content")
    if not isinstance(outcome, str):
        return outcome
    spec = "2025-06-18/client/elicitation#security-considerations" if message.revision == V2025_06 else ""
    return Violation(f"The accepted form breaks the requestedSchema: {outcome}.", spec=spec)


@also_in_retries
@rule(
    "elicitation-content-mismatch",
    SHOULD,
    CLIENT,
    on.message(sender=CLIENT, kind=RESULT, method=ELICITATION),
    revisions=get_revisions_between(V2025_06),
    spec="2026-07-28/client/elicitation#form-mode-security",
    unless=_MESSAGE_SCHEMA_RULES,
)
def check_elicitation_content_mismatch(message: Message) -> Verdict:
    """The content of an accepted form conforms to the schema that the server asked for.

    Why: The server fails the call after the user has filled in the form, or continues with wrong data.

    Fix: Validate the user's input against `requestedSchema` before accepting.

    Legal: Declining, cancelling, URL mode, and omitting optional fields.
    """
    return get_worst_verdict(
        _check_form_content(response, params, message)
        for params, response in find_answered_requests(message, ELICITATION)
    )
