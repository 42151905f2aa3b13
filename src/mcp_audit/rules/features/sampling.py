"""Rules for sampling, roots, and the client subfeatures that require a separate declaration."""

from collections.abc import Hashable, Iterator

from mcp_audit.protocol.revisions import V2025_11, get_revisions_between
from mcp_audit.rules import CLIENT, MUST, OK, SERVER, SHOULD, Message, Verdict, Violation, on, rule, show, track
from mcp_audit.rules.combinators import get_worst_verdict
from mcp_audit.rules.features.inputs import (
    ELICITATION,
    ROOTS,
    SAMPLING,
    also_in_results,
    also_in_retries,
    filter_objects,
    find_input_requests,
    find_input_responses,
    get_content_blocks,
    get_declared_capabilities,
)
from mcp_audit.rules.stateless.mrtr_state import find_answered_requests
from mcp_audit.wire.error_codes import INVALID_PARAMS
from mcp_audit.wire.jsonrpc import ERROR, REQUEST, RESPONSE_KINDS, RESULT, JsonObject, get_object_at, make_id_key

_REVISIONS = get_revisions_between(V2025_11)
_REQUEST_HOOK = on.message(sender=SERVER, kind=REQUEST, method=(SAMPLING, ELICITATION))


def _iter_subfeatures(message: Message) -> Iterator[tuple[str, bool]]:
    """Yield each subfeature of a declared capability that `message` uses, and whether the client declared it."""
    capabilities = get_declared_capabilities(message) or {}
    if type(modes := capabilities.get("elicitation")) is dict:
        for params in find_input_requests(message, ELICITATION):
            if (mode := params.get("mode", "form")) in ("form", "url"):
                yield f"elicitation.{mode}", mode in modes or (mode == "form" and "url" not in modes)
    if type(sampling := capabilities.get("sampling")) is dict:
        for params in find_input_requests(message, SAMPLING):
            if params.get("tools") or params.get("toolChoice"):
                yield "sampling.tools", "tools" in sampling


@also_in_results
@rule(
    "client-subfeature-not-declared",
    MUST,
    SERVER,
    _REQUEST_HOOK,
    revisions=_REVISIONS,
    spec="2026-07-28/client/elicitation#capabilities",
)
def check_client_subfeature_not_declared(message: Message) -> Verdict:
    """A server uses an elicitation mode, or tools in sampling, only if the client declared it.

    Why: The client has to reject the request, so the call that needed it fails.

    Fix: Check `elicitation.form`, `elicitation.url` and `sampling.tools` first, and avoid the feature if it is absent.

    Legal: A form for a client that declared an empty `elicitation` object.
    """
    return get_worst_verdict(
        OK
        if is_declared
        else Violation(
            f"The server uses {name}, which the client did not declare.",
            group=name,
            spec="2026-07-28/client/sampling#tools-in-sampling" if name == "sampling.tools" else "",
        )
        for name, is_declared in _iter_subfeatures(message)
    )


def _make_cache_key(message: Message) -> Hashable:
    return "undeclared", message.session.serial_number, make_id_key(message.id)


def _record_undeclared_subfeature(message: Message) -> None:
    if name := next((name for name, is_declared in _iter_subfeatures(message) if not is_declared), None):
        message.exchange.context.rule_cache.put(_make_cache_key(message), name)


_track_server_request = track(_REQUEST_HOOK, revisions=[V2025_11])(_record_undeclared_subfeature)
_track_injected_request = track(
    on.delivered_message(kind=REQUEST, method=(SAMPLING, ELICITATION)), revisions=[V2025_11]
)(_record_undeclared_subfeature)


@rule(
    "undeclared-subfeature-accepted",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=RESPONSE_KINDS),
    revisions=[V2025_11],
    spec="2025-11-25/client/elicitation#error-handling",
    despite_faults=True,
)
def check_undeclared_subfeature_accepted(message: Message) -> Verdict:
    """A client rejects an elicitation mode that it did not declare with -32602, and sampling with undeclared tools.

    Why: The server interprets a result to mean that the user saw the page, or that the model was offered the tools.

    Fix: Compare each request with the declared capabilities before handling it.

    Legal: Any error from a client that has no elicitation at all.
    """
    cache, key = message.exchange.context.rule_cache, _make_cache_key(message)
    if (name := cache.get(key)) is None:
        return None
    cache.discard(key)
    if message.kind != ERROR:
        return Violation(
            f"The client gave a result for a request that uses {name}, which it did not declare.",
            spec="2025-11-25/schema#createmessagerequestparams" if name == "sampling.tools" else "",
        )
    code = message.error.get("code")
    if name == "sampling.tools" or code == INVALID_PARAMS:
        return OK
    return Violation(
        f"The client rejected the undeclared {name} with the code {show(code)}, not {INVALID_PARAMS}.",
        fix="Reject the request with error -32602.",
    )


@also_in_results
@rule(
    "include-context-not-declared",
    SHOULD,
    SERVER,
    _REQUEST_HOOK,
    revisions=_REVISIONS,
    spec="2026-07-28/client/sampling#capabilities",
)
def check_include_context_not_declared(message: Message) -> Verdict:
    """Sampling asks for the context of servers only from a client that declared sampling.context.

    Why: Other clients ignore the field, so the model answers without the context that the prompt depends on.

    Fix: Omit includeContext, and put what the model needs in the messages.

    Legal: The value "none".
    """
    sampling = (get_declared_capabilities(message) or {}).get("sampling")
    for params in find_input_requests(message, SAMPLING) if type(sampling) is dict else ():
        if (requested_context := params.get("includeContext")) in ("thisServer", "allServers"):
            if "context" in get_object_at(sampling):
                return OK
            return Violation(
                f"Sampling asks for {show(requested_context)}, but the client did not declare sampling.context."
            )
    return None


def _check_tool_results(params: JsonObject) -> Verdict:
    verdict: Verdict = None
    pending_ids: set[object] = set()
    for index, turn in enumerate(filter_objects(params.get("messages"))):
        blocks = get_content_blocks(turn)
        result_ids = [make_id_key(block.get("toolUseId")) for block in blocks if block.get("type") == "tool_result"]
        if result_ids and len(result_ids) < len(blocks):
            spec = "2026-07-28/client/sampling#tool-result-messages"
            return Violation(
                f"messages[{index}] mixes tool results with other content.",
                spec=spec,
                fix="Move the other content to a later message.",
            )
        if pending_ids:
            if turn.get("role") != "user" or set(result_ids) != pending_ids:
                return Violation(f"messages[{index}] is not a user turn with a result for each tool use before it.")
            verdict = OK
        assistant_blocks = blocks if turn.get("role") == "assistant" else []
        pending_ids = {make_id_key(block.get("id")) for block in assistant_blocks if block.get("type") == "tool_use"}
    return Violation("The messages end with a tool use that has no result.") if pending_ids else verdict


@also_in_results
@rule(
    "sampling-tool-results-unbalanced",
    MUST,
    SERVER,
    _REQUEST_HOOK,
    revisions=_REVISIONS,
    spec="2026-07-28/client/sampling#tool-use-and-result-balance",
    unless=["params-schema-invalid", "result-schema-invalid"],
)
def check_sampling_tool_results_unbalanced(message: Message) -> Verdict:
    """In sampling, each turn with tool uses is followed by a user turn that contains only their results.

    Why: Model APIs reject a conversation in which tool uses and results do not pair up.

    Fix: Return a result for every tool use ID in the next turn, and put other content in a later one.

    Legal: Results in another order, and a single block in place of an array.
    """
    return get_worst_verdict(map(_check_tool_results, find_input_requests(message, SAMPLING)))


def _check_tool_choice(params: JsonObject, response: JsonObject) -> Verdict:
    mode = get_object_at(params, "toolChoice").get("mode")
    has_tool_use = any(block.get("type") == "tool_use" for block in get_content_blocks(response))
    if mode == "none":
        return Violation('The model used a tool, although toolChoice was "none".') if has_tool_use else OK
    if mode != "required" or not params.get("tools"):
        return None
    if has_tool_use:
        return OK
    if response.get("stopReason") != "endTurn":
        return None
    return Violation('The model ended its turn without a tool, although toolChoice was "required".')


@also_in_retries
@rule(
    "sampling-tool-choice-ignored",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=RESULT, method=SAMPLING),
    revisions=_REVISIONS,
    spec="2026-07-28/client/sampling#tool-choice-modes",
    unless=["undeclared-subfeature-accepted"],
)
def check_sampling_tool_choice_ignored(message: Message) -> Verdict:
    """A sampling result uses no tool when toolChoice is "none", and at least one when it is "required".

    Why: Servers control their tool loops with it. They hang, or never stop, if it is ignored.

    Fix: Pass toolChoice on to the model's API.

    Legal: An error, a rejection, and a result that stopped at the token limit.
    """
    return get_worst_verdict(
        _check_tool_choice(params, response) for params, response in find_answered_requests(message, SAMPLING)
    )


@also_in_retries
@rule(
    "root-uri-not-file",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=RESULT, method=ROOTS),
    spec="2026-07-28/client/roots#root",
)
def check_root_uri_not_file(message: Message) -> Verdict:
    """A root's URI begins with file://.

    Why: Server SDKs reject the whole list if one root is anything else.

    Fix: Turn each path into a file URI.

    Legal: An empty list.
    """
    uris = (
        root.get("uri") for response in find_input_responses(message) for root in filter_objects(response.get("roots"))
    )
    return get_worst_verdict(
        OK if uri[:5].lower() == "file:" else Violation(f"The root {show(uri)} is not a file URI.")
        for uri in uris
        if type(uri) is str
    )
