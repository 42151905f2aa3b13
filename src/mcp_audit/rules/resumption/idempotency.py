"""Whether a tool may run twice, according to its annotations."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from mcp_audit.protocol.retries import CallAttempts
from mcp_audit.rules import SERVER, Message, on, track
from mcp_audit.rules.features.catalog import find_tool, get_page
from mcp_audit.wire.jsonrpc import RESULT, JsonObject, get_object_at

# "safe": read-only or idempotent. "unsafe": declared destructive or not idempotent. "undeclared": neither.
type RepeatSafety = Literal["safe", "unsafe", "undeclared", "unlisted"]

_MAX_TOOLS = 1000  # of one server


@dataclass(slots=True)
class _ServerTools:
    """The tools that a server last listed to any client. A reconnecting client seldom lists them again."""

    page_digest: int | None = None
    by_name_hash: dict[int, RepeatSafety] = field(default_factory=dict)  # oldest first


def get_repeat_safety(attempts: CallAttempts) -> RepeatSafety:
    """Classify the tool that `attempts` call. The client's own listing overrides the server's latest listing."""
    first = attempts.first
    name = first.request.params.get("name")
    if (definition := find_tool(attempts.latest.exchange, name) or find_tool(first.exchange, name)) is not None:
        return _classify_tool(definition)
    if type(name) is not str:
        return "unlisted"
    return first.exchange.server.state(_ServerTools).by_name_hash.get(hash(name), "unlisted")


def _classify_tool(definition: JsonObject) -> RepeatSafety:
    hints = get_object_at(definition, "annotations")
    if hints.get("readOnlyHint") is True or hints.get("idempotentHint") is True:
        return "safe"
    return "unsafe" if hints.get("destructiveHint") is True or hints.get("idempotentHint") is False else "undeclared"


@track(on.message(sender=SERVER, kind=RESULT, method="tools/list"))
def _track_tool_listing(message: Message) -> None:
    page, tools = get_page(message), message.exchange.server.state(_ServerTools)
    if page.digest == tools.page_digest:
        return
    tools.page_digest = page.digest
    for name, definition in islice(page.by_name.items(), _MAX_TOOLS):
        tools.by_name_hash.pop(hash(name), None)
        tools.by_name_hash[hash(name)] = _classify_tool(definition)
    for name_hash in list(tools.by_name_hash)[:-_MAX_TOOLS]:
        del tools.by_name_hash[name_hash]
