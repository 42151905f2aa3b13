"""Rules for tool names, tool results and server log messages."""

import re
from collections import Counter
from itertools import islice

from mcp_audit.privacy.pseudonyms import is_masked
from mcp_audit.privacy.searchable_secrets import is_searchable_secret
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, V2025_06, V2025_11, get_revisions_between
from mcp_audit.rules import MUST, OK, SERVER, SHOULD, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.features.catalog import Page, get_page, to_canonical_json
from mcp_audit.rules.features.inputs import get_content_blocks, has_only_text
from mcp_audit.rules.features.tasks import also_in_completed_tasks, get_tool_result
from mcp_audit.rules.lifecycle.capabilities import declares_capability
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import NOTIFICATION, RESULT

_TOOL_NAME_PATTERN = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_MAX_PENDING_CALLS = 64  # whose tokens are compared with one log message
_TOOL_RESULT_HOOK = on.message(sender=SERVER, kind=RESULT, method=("tools/call", "tasks/result"))


def _describe_invalid_name(page: Page) -> str:
    for name, count in Counter(tool["name"] for tool in page.tools_with_name).items():
        if not 1 <= len(name) <= 128:
            return f"The tool name {show(name)} has {len(name)} characters, where 1 to 128 are allowed."
        if not _TOOL_NAME_PATTERN.fullmatch(name):
            return f"The tool name {show(name)} has characters other than ASCII letters, digits, _, - and dot."
        if count > 1:
            return f"The tool {show(name)} is listed {count} times."
    return ""


@rule(
    "tool-name-invalid",
    SHOULD,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method="tools/list"),
    revisions=get_revisions_between(V2025_11),
    spec="2026-07-28/server/tools#tool-names",
)
def check_tool_name_invalid(message: Message) -> Verdict:
    """A tool's name is unique, and has 1 to 128 ASCII letters, digits, underscores, hyphens and dots.

    Why: Model APIs reject other names, often with the whole request, and of two equal names only one can be called.

    Fix: Rename the tool. Put the display name in `title`.

    Legal: Names that differ only in case, and a name on two pages, between which the list may have changed.
    """
    description = get_page(message).get_derived(_describe_invalid_name)
    return Violation(description) if description else OK


@also_in_completed_tasks
@rule(
    "structured-content-without-text",
    SHOULD,
    SERVER,
    _TOOL_RESULT_HOOK,
    revisions=get_revisions_between(V2025_06),
    spec="2026-07-28/server/tools#structured-content",
    unless=["result-schema-invalid"],
)
@fails_only_if(MessageTrait.NOT_PLAIN_TEXT)
def check_structured_content_without_text(message: Message) -> Verdict:
    """A result with structuredContent also has a text block.

    Why: Clients that read only `content` give the model an empty result.

    Fix: Add a text block with the same JSON.

    Legal: Text that summarizes the data, and errors.
    """
    result = get_tool_result(message)
    if result.get("structuredContent") is None or result.get("isError") or "content" not in result:
        return None
    for block in get_content_blocks(result):
        if block.get("type") == "text":
            return OK
    return Violation("A tool's result has structuredContent, but no text block.", message.call)


@rule(
    "embedded-resource-without-capability",
    SHOULD,
    SERVER,
    _TOOL_RESULT_HOOK,
    revisions=get_revisions_between(V2025_06),
    spec="2026-07-28/server/tools#embedded-resources",
)
@applies_only_if(MessageTrait.NOT_PLAIN_TEXT)
def check_embedded_resource_without_capability(message: Message) -> Verdict:
    """A server whose tools embed resources declares the resources capability.

    Why: Without it the client cannot read the resource again, or subscribe to it.

    Fix: Declare and implement `resources`, or return the data as text or an image.

    Legal: Links to resources.
    """
    if has_only_text(message) or not any(
        block.get("type") == "resource" for block in get_content_blocks(message.result)
    ):
        return None
    is_declared = declares_capability(message, SERVER, "resources")
    if is_declared is False:
        return Violation("A tool's result embeds a resource, but the server declared no resources.", message.call)
    return OK if is_declared else None


def parse_bearer_token(authorization: str) -> str | None:
    """Return the bearer token in an Authorization header, unless it could match other text by chance."""
    scheme, _, token = authorization.partition(" ")
    token = token.strip()
    return token if scheme.lower() == "bearer" and (is_searchable_secret(token) or is_masked(token)) else None


@rule(
    "log-leaks-credential",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=NOTIFICATION, method="notifications/message"),
    transports=[HTTP, LEGACY_SSE],
    spec="2026-07-28/server/utilities/logging#security",
)
def check_log_leaks_credential(message: Message) -> Verdict:
    """A log message does not contain the client's bearer token.

    Why: Clients show log messages, store them and pass them to the model, where a token can be stolen.

    Fix: Remove the Authorization header from whatever is logged, and replace the token that leaked.

    Legal: A token that is masked or truncated, or so short or simple that it could match by chance.
    """
    # On a GET or a resumed stream, the request that is logged may have had another token than the stream's own.
    pending_calls = islice(reversed(message.session.calls.values()), _MAX_PENDING_CALLS)
    exchanges = (message.exchange, *(call.exchange for call in pending_calls))
    headers = {exchange.request.headers.get("authorization", "") for exchange in exchanges}
    tokens = [token for header in headers if (token := parse_bearer_token(header))]
    if not tokens:
        return None
    serialized_params = to_canonical_json(message.params)
    if not any(token.encode(errors="replace") in serialized_params for token in tokens):
        return OK
    return Violation("A log message holds the bearer token that the client presented.")
