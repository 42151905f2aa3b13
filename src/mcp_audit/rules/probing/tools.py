"""Tool calls whose arguments do not match the tool's schema."""

from mcp_audit.protocol.revisions import V2025_11, get_revisions_between
from mcp_audit.rules import MUST, OK, SERVER, SHOULD, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.features.catalog import Page, find_page_with_tool, find_tool
from mcp_audit.rules.probing.response_checks import get_error_code, is_completed
from mcp_audit.rules.schema.untrusted_schema import validate_against_schema
from mcp_audit.wire.error_codes import INVALID_PARAMS
from mcp_audit.wire.jsonrpc import ERROR, RESULT, JsonObject, get_object_at


def get_required_arguments(definition: JsonObject) -> list[str]:
    """Return the required arguments without a default. Some schema generators also list those with a default."""
    schema = get_object_at(definition, "inputSchema")
    names = schema.get("required")
    if type(names) is not list:
        return []
    return [name for name in names if type(name) is str and "default" not in get_object_at(schema, "properties", name)]


def _get_required_arguments_by_tool(page: Page) -> dict[str, list[str]]:
    return {name: get_required_arguments(definition) for name, definition in page.by_name.items()}


@rule(
    "invalid-tool-input-accepted",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method="tools/call"),
    spec="2026-07-28/server/tools#security-considerations",
)
def check_invalid_tool_input_accepted(message: Message) -> Verdict:
    """A tool call that lacks a required argument fails.

    Why: The tool runs on input that it was not designed for, and the model receives a successful result.

    Fix: Validate the arguments against the inputSchema before the tool runs.

    Legal: An error of either kind, a request for more input, coerced or extra arguments, a required argument that has
    a default, and a list of tools that may be stale.
    """
    if (call := message.call) is None:
        return None
    params = call.request.params
    page = find_page_with_tool(call.exchange, params.get("name"))
    if page is None or not (required := page.get_derived(_get_required_arguments_by_tool).get(params["name"])):
        return None
    arguments = get_object_at(params, "arguments")
    missing = [name for name in required if name not in arguments]
    if not missing or "inputResponses" in params or "requestState" in params:
        return None
    if not is_completed(message):
        return OK
    name = show(params["name"])
    return Violation(f"The tool {name} succeeded without its required argument {show(missing[0])}.", call, group=name)


@rule(
    "tool-error-as-protocol-error",
    SHOULD,
    SERVER,
    on.message(sender=SERVER, kind=ERROR, method="tools/call"),
    revisions=get_revisions_between(V2025_11),
    spec="2026-07-28/schema#calltoolresult",
    unless=["params-schema-invalid", "request-meta-missing", "task-support-ignored", "request-state-not-echoed"],
)
def check_tool_error_as_protocol_error(message: Message) -> Verdict:
    """Bad arguments for a listed tool are reported in a result with isError.

    Why: Clients show such a result to the model, which can then correct itself. They rarely forward a protocol error.

    Fix: Catch the validation error, and return its text as the content of a result with `isError: true`.

    Legal: Revisions before 2025-11-25, unknown tools, a request that is malformed in itself, and errors about headers
    or capabilities.
    """
    call = message.call
    if call is None or get_error_code(message) != INVALID_PARAMS or "task" in call.request.params:
        return None
    params = call.request.params
    definition, arguments = find_tool(call.exchange, params.get("name")), params.get("arguments", {})
    if definition is None or type(arguments) is not dict:
        return None
    missing = [name for name in get_required_arguments(definition) if name not in arguments]
    if missing:
        problem: object = f"it lacks {show(missing[0])}"
    else:
        problem = validate_against_schema(
            arguments, get_object_at(definition, "inputSchema"), call.request, "arguments"
        )
    if type(problem) is not str:
        return None
    name = show(params["name"])
    return Violation(
        f"The tool {name} got a JSON-RPC error in place of an isError result: {problem}.", call, group=name
    )
