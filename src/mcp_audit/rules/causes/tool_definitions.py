"""Valid tool definitions that widely used hosts reject."""

import re
from collections.abc import Iterator
from typing import Any

from mcp_audit.rules import ADVICE, ANY_REVISION, OK, SERVER, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.features.catalog import Page, get_page
from mcp_audit.wire.jsonrpc import RESULT, JsonObject, get_object_at

_COMBINATORS = ("oneOf", "anyOf", "allOf")
_PORTABLE_NAME_PATTERN = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAX_PATH_CHARS = 200
_ARRAY_SOURCE = "https://github.com/microsoft/vscode/issues/246119"
_COMBINATOR_SOURCE = "https://github.com/anthropics/claude-code/issues/5973"
_NAME_SOURCE = "https://github.com/l22-io/orchard-mcp/issues/14"
_DOT_SOURCE = "https://github.com/openai/codex/issues/8174"


def iter_subschemas(schema: Any) -> Iterator[tuple[str, JsonObject]]:
    """Yield `schema` and each subschema that describes a value, with the path of that value, such as `rows[].id`."""
    pending = [("", schema)]
    while pending:
        path, node = pending.pop()
        if type(node) is not dict:
            continue
        yield path, node
        path = path[:_MAX_PATH_CHARS]
        for keyword in ("$defs", "definitions", "properties"):
            members = reversed(get_object_at(node, keyword).items())
            pending += [(f"{path}.{name}" if path else name, child) for name, child in members]
        pending += [(f"{path}[]", node.get("items")), (f"{path}.*", node.get("additionalProperties"))]
        for keyword in _COMBINATORS:
            if type(branches := node.get(keyword)) is list:
                pending += [(path, branch) for branch in branches]


def _iter_problems(tool: JsonObject) -> Iterator[tuple[str, str, str]]:
    """Yield the description, fix and public source of each unportable pattern in `tool`."""
    name, schema = tool["name"], get_object_at(tool, "inputSchema")
    for path, node in iter_subschemas(schema):
        types = node.get("type")
        is_array = types == "array" or (type(types) is list and "array" in types)
        if is_array and path and node.keys().isdisjoint(("items", "$ref", *_COMBINATORS)):
            yield (
                f"The parameter {show(path)} of the tool {show(name)} is an array without `items`. That is valid, "
                "but VS Code rejects it.",
                "Give every array an `items` schema.",
                _ARRAY_SOURCE,
            )
    if combinator := next((keyword for keyword in _COMBINATORS if keyword in schema), None):
        yield (
            f"The inputSchema of the tool {show(name)} has `{combinator}` at its root, which the Claude API rejects.",
            "Make the root a plain object, and move the alternatives into a property or into separate tools.",
            _COMBINATOR_SOURCE,
        )
    if not _PORTABLE_NAME_PATTERN.fullmatch(name):
        if "." in name:
            problem, source = "has a dot, which Codex rejects", _DOT_SOURCE
        else:
            problem, source = "is not 1 to 64 letters, digits, _ and -, which Claude Desktop requires", _NAME_SOURCE
        fix = "Use at most 64 letters, digits, underscores and hyphens. Put the display name in `title`."
        yield f"The tool name {show(name)} {problem}.", fix, source


def _find_violation(page: Page) -> Violation | None:
    problems = [problem for tool in page.tools_with_name if (problem := next(_iter_problems(tool), None))]
    if not problems:
        return None
    description, fix, source = problems[0]
    total = f" {len(problems)} tools of this listing are unportable." if len(problems) > 1 else ""
    return Violation(description + total, fix=fix, spec=source)


@rule(
    "tool-schema-unportable",
    ADVICE,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method="tools/list"),
    revisions=ANY_REVISION,
    spec=_ARRAY_SOURCE,
    unless=["result-schema-invalid", "embedded-schema-invalid", "tool-name-invalid"],
)
def check_tool_schema_unportable(message: Message) -> Verdict:
    """A tool definition avoids the valid patterns that widely used hosts reject.

    Why: The host drops the tool, or fails every request to the model. VS Code rejects an array without `items`, the
    Claude API a combinator at the root, Codex a name with a dot, and Claude Desktop a name over 64 characters.

    Fix: Give every array `items`, keep the root a plain object, and use at most 64 letters, digits, underscores and
    hyphens in a name.

    Legal: Combinators below the root, output schemas, and example or default values that resemble schemas.
    """
    return get_page(message).get_derived(_find_violation) or OK
