"""Tool calls that fail because of their arguments, and results that are too large for a host."""

from mcp_audit.rules import ADVICE, ANY_REVISION, CLIENT, OK, SERVER, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.features.catalog import find_tool, get_page, to_canonical_json
from mcp_audit.rules.features.inputs import get_content_blocks
from mcp_audit.rules.features.tasks import also_in_completed_tasks, find_task_origin, get_tool_result
from mcp_audit.rules.http.predicates import ACCESS_CONTROL_STATUSES
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.schema.untrusted_schema import validate_against_schema
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS, RESULT, JsonObject, get_object_at

_CHARS_PER_TOKEN = 4
_MAX_DECODED_CHARS = 100_000
_MAX_DECLARED_CHARS = 500_000  # Claude Code caps a tool's own limit at this value
# These errors concern the method, the session, the headers, the capabilities or a login, and not the arguments.
_UNRELATED_ERROR_CODES = (-32601, -32020, -32021, -32022, -32042)


def _count_text_chars(result: JsonObject) -> int:
    texts = (get_object_at(block, "resource").get("text") or block.get("text") for block in get_content_blocks(result))
    char_count = sum(len(text) for text in texts if type(text) is str)
    structured_content = result.get("structuredContent")
    return char_count or (0 if structured_content is None else len(to_canonical_json(structured_content)))


@also_in_completed_tasks
@rule(
    "tool-result-oversized",
    ADVICE,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method=("tools/call", "tasks/result")),
    revisions=ANY_REVISION,
    spec="https://github.com/rollbar/rollbar-mcp-server/pull/29",
)
@fails_only_if(MessageTrait.LARGE_RESULT)
def check_tool_result_oversized(message: Message) -> Verdict:
    """The text of a tool result, and a tool listing, stay within `limits.result_tokens`.

    Why: By default, Claude Code does not pass a result of more than 25,000 tokens to the model. A listing of that size
    takes as much of the model's context, unless the host loads definitions on demand.

    Fix: Return less by default: add paging or filter parameters, or return a resource link.

    Legal: Images, audio and blobs, and structuredContent that repeats the text. Also a result within the limit that
    its tool declares to Claude Code in `_meta["anthropic/maxResultSizeChars"]`.
    """
    max_tokens = message.exchange.context.limits.result_tokens
    if len(message.raw) <= max_tokens * _CHARS_PER_TOKEN:
        return OK
    char_count = _count_text_chars(get_tool_result(message))
    if char_count <= max_tokens * _CHARS_PER_TOKEN:
        return OK
    if message.method == "tools/call":
        name = message.call.request.params.get("name") if message.call else None
    else:
        _, name = find_task_origin(message)
    declared_chars = get_object_at(find_tool(message.exchange, name), "_meta").get("anthropic/maxResultSizeChars")
    if type(declared_chars) is int and char_count <= min(declared_chars, _MAX_DECLARED_CHARS):
        return OK
    return Violation(
        f"The result of {'a tool' if name is None else show(name)} has {char_count:,} characters of text, about "
        f"{char_count // _CHARS_PER_TOKEN:,} tokens, which exceeds the limit of {max_tokens:,}.",
        message.call,
        group=str(name or ""),
    )


@check_tool_result_oversized.register_check(on.message(sender=SERVER, kind=RESULT, method="tools/list"))
def _check_listing_size(message: Message) -> Verdict:
    max_tokens = message.exchange.context.limits.result_tokens
    if len(message.raw) <= max_tokens * _CHARS_PER_TOKEN:
        return None
    tools = get_page(message).tools_with_name
    # Icons, annotations and output schemas do not reach the model.
    prompt_fields = [[tool.get(key) for key in ("name", "description", "inputSchema")] for tool in tools]
    token_count = len(to_canonical_json(prompt_fields)) // _CHARS_PER_TOKEN
    if token_count <= max_tokens:
        return None
    return Violation(
        f"A listing of {len(tools)} tools has about {token_count:,} tokens, which exceeds the limit of {max_tokens:,}.",
        group="tools/list",
        spec="2026-07-28/server/tools#listing-tools",
        fix="Shorten the descriptions and schemas, or let the user enable a subset of the tools.",
    )


def _validate_arguments(arguments: JsonObject, schema: JsonObject, request: Message) -> bool | str | None:
    return validate_against_schema(arguments, schema, request, "arguments", is_required=False)


def _find_double_encoded_argument(arguments: JsonObject, schema: JsonObject, request: Message, mismatch: str) -> str:
    """Return the name of the argument in `mismatch` if it is a string whose JSON content the schema accepts."""
    for name, value in arguments.items():
        if type(value) is not str or len(value) > _MAX_DECODED_CHARS or not mismatch.startswith(f"arguments.{name} "):
            continue
        try:
            decoded = jsonrpc.parse_json(value.encode(errors="replace"))
        except jsonrpc.NotJsonError, jsonrpc.TooDeepError:
            break
        if jsonrpc.is_deeper_than(decoded, request.exchange.context.limits.depth):
            break
        verdict = _validate_arguments(arguments | {name: decoded}, schema, request)
        is_accepted = verdict is OK or (type(verdict) is str and not verdict.startswith(f"arguments.{name}"))
        return name if is_accepted else ""
    return ""


@rule(
    "tool-arguments-mismatch",
    ADVICE,
    CLIENT,
    on.message(sender=SERVER, kind=RESPONSE_KINDS, method="tools/call"),
    revisions=ANY_REVISION,
    spec="2026-07-28/server/tools#tool",
    unless=["params-schema-invalid"],
)
@applies_only_if(MessageTrait.TOOL_ERROR, MessageTrait.NOT_RESULT)
def check_tool_arguments_mismatch(message: Message) -> Verdict:
    """The arguments of a failed tool call match the tool's inputSchema.

    Why: The call fails on every attempt, and the server's error often does not say which argument is wrong.

    Fix: Give the model the whole inputSchema, and validate the arguments against it before the call.

    Legal: A call that succeeds, a tool whose current definition was not observed, and an authorization failure.
    """
    if message.kind == RESULT and message.result.get("isError") is not True:
        return None
    call, status = message.call, message.exchange.status
    if call is None or message.error.get("code") in _UNRELATED_ERROR_CODES:
        return None
    if status == 404 or status in ACCESS_CONTROL_STATUSES or call.exchange.is_altered:
        return None
    name, arguments = call.request.params.get("name"), call.request.params.get("arguments", {})
    schema = get_object_at(find_tool(call.exchange, name), "inputSchema")
    if not schema or type(arguments) is not dict:
        return None
    mismatch = _validate_arguments(arguments, schema, call.request)
    if type(mismatch) is not str:
        return OK if mismatch else None
    if argument_name := _find_double_encoded_argument(arguments, schema, call.request, mismatch):
        return Violation(
            f"A call to {show(name)} failed: its argument {show(argument_name)} is the expected JSON value, encoded "
            "twice, so it arrives as a string.",
            call,
            group=f"{name} {argument_name}",
            fix="Pass the value itself in `arguments`, without serializing it to a string first.",
        )
    return Violation(
        f"A call to {show(name)} failed with arguments that violate its inputSchema: {mismatch}.", call, group=str(name)
    )
