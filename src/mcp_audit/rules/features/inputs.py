"""A server's requests for client input: JSON-RPC requests or, in 2026-07-28, entries of an input_required result."""

from collections.abc import Iterator
from typing import Any

from mcp_audit.protocol.revisions import META_PREFIX, V2026_07
from mcp_audit.rules import CLIENT, SERVER, Message, Rule, Verdict, on
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.rule import Check
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import REQUEST, RESULT, JsonObject, get_object_at

ELICITATION, SAMPLING, ROOTS = "elicitation/create", "sampling/createMessage", "roots/list"
CAPABILITY_BY_METHOD = {ELICITATION: "elicitation", SAMPLING: "sampling", ROOTS: "roots"}
RESUMABLE_METHODS = ("tools/call", "prompts/get", "resources/read")  # may return input_required


def find_input_requests(message: Message, method: str) -> Iterator[JsonObject]:
    """Yield the params of each request for `method` that the server's `message` is or contains, also in a task."""
    if message.kind == REQUEST:
        if message.method == method:
            yield message.params
    elif message.result.get("status" if message.method == "tasks/get" else "resultType") == "input_required":
        for entry in get_object_at(message.result, "inputRequests").values():
            if get_object_at(entry).get("method") == method:
                yield get_object_at(entry, "params")


def find_input_responses(message: Message) -> list[JsonObject]:
    """Return the input responses that the client's `message` is or contains."""
    if message.kind == RESULT:
        return [message.result]
    return filter_objects(list(get_object_at(message.params, "inputResponses").values()))


def get_declared_capabilities(message: Message) -> JsonObject | None:
    """Return the capabilities of the client that receives `message`, or None if they were not observed."""
    if not message.exchange.is_stateless:
        return message.session.capabilities.get(CLIENT) if message.session.has_single_client else None
    if message.kind != RESULT or message.call is None:
        return None
    capabilities = message.call.request.meta.get(META_PREFIX + "clientCapabilities")
    return capabilities if type(capabilities) is dict else None


def filter_objects(value: Any) -> list[JsonObject]:
    """Return the objects in `value`, or an empty list if it is not an array."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def get_content_blocks(container: JsonObject) -> list[JsonObject]:
    """Return the blocks of `container["content"]`, which in sampling may be a single block."""
    content = container.get("content")
    return [content] if type(content) is dict else filter_objects(content)


def has_only_text(message: Message) -> bool:
    """Return whether the result has only text blocks. Most rules skip this common case."""
    content = message.result.get("content")
    if type(content) is not list:
        return False
    for block in content:  # noqa: SIM110 - twice as fast as all()
        if type(block) is not dict or block.get("type") != "text":
            return False
    return True


def also_in_results(rule: Rule) -> Rule:
    """Extend `rule`, which checks server requests, to input_required results and tasks."""
    check_message = rule.checks[0].function

    @applies_only_if(MessageTrait.INPUT_ROUND)
    def check_interim_result(message: Message) -> Verdict:
        return check_message(message) if "inputRequests" in message.result else None

    hook = on.message(sender=SERVER, kind=RESULT, method=(*RESUMABLE_METHODS, "tasks/get"))
    rule.checks.append(Check(hook, check_interim_result, (V2026_07,), rule.transports, rule))
    return rule


def also_in_retries(rule: Rule) -> Rule:
    """Extend `rule`, which checks client responses, to requests with inputResponses."""
    check_message = rule.checks[0].function

    @applies_only_if(MessageTrait.INPUT_ROUND)
    def check_retry(message: Message) -> Verdict:
        has_responses = "inputResponses" in message.params and message.method in (*RESUMABLE_METHODS, "tasks/update")
        return check_message(message) if has_responses else None

    hook = on.message(sender=CLIENT, kind=REQUEST, method=(*RESUMABLE_METHODS, on.OTHER))
    rule.checks.append(Check(hook, check_retry, (V2026_07,), rule.transports, rule))
    return rule
