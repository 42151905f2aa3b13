"""Rules that compare the features in use with the declared capabilities."""

from dataclasses import dataclass

from mcp_audit.observations.types import ORDINARY_INTENTS, Party
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, META_PREFIX, V2024_11, V2026_07
from mcp_audit.rules import (
    ADVICE,
    CLIENT,
    MUST,
    OK,
    SERVER,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.http.predicates import is_client_identified
from mcp_audit.rules.jsonrpc.history import MALFORMED_MESSAGE_RULES
from mcp_audit.rules.lifecycle.negotiation import EARLY_REVISION_SEVERITIES
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.error_codes import METHOD_NOT_FOUND
from mcp_audit.wire.jsonrpc import REQUEST, JsonObject, get_object_at

# For each method: the party that must declare the capability, its name, and the required flag.
_REQUIRED_CAPABILITIES: dict[str, tuple[Party, str, str | None]] = {
    "tools/list": (SERVER, "tools", None),
    "tools/call": (SERVER, "tools", None),
    "prompts/list": (SERVER, "prompts", None),
    "prompts/get": (SERVER, "prompts", None),
    "resources/list": (SERVER, "resources", None),
    "resources/read": (SERVER, "resources", None),
    "resources/templates/list": (SERVER, "resources", None),
    "resources/subscribe": (SERVER, "resources", "subscribe"),
    "resources/unsubscribe": (SERVER, "resources", "subscribe"),
    "completion/complete": (SERVER, "completions", None),
    "logging/setLevel": (SERVER, "logging", None),
    "roots/list": (CLIENT, "roots", None),
    "sampling/createMessage": (CLIENT, "sampling", None),
    "elicitation/create": (CLIENT, "elicitation", None),
    "notifications/tools/list_changed": (SERVER, "tools", "listChanged"),
    "notifications/prompts/list_changed": (SERVER, "prompts", "listChanged"),
    "notifications/resources/list_changed": (SERVER, "resources", "listChanged"),
    "notifications/resources/updated": (SERVER, "resources", "subscribe"),
    "notifications/roots/list_changed": (CLIENT, "roots", "listChanged"),
}
# Either party may run tasks. These methods require the receiver's `tasks` capability, with the given member.
_REQUIRED_TASK_FLAGS = {"tasks/get": None, "tasks/result": None, "tasks/list": "list", "tasks/cancel": "cancel"}
# The member of a result that shows the feature to be served. An empty list or a rejection offers nothing.
_SERVED_MEMBERS = {
    "tools/list": "tools",
    "tools/call": "content",
    "prompts/list": "prompts",
    "prompts/get": "messages",
    "resources/list": "resources",
    "resources/read": "contents",
    "resources/templates/list": "resourceTemplates",
    "completion/complete": "completion",
    "roots/list": "roots",
    "sampling/createMessage": "model",
    "elicitation/create": "content",
}
_LIST_METHODS = ("tools/list", "prompts/list", "resources/list")
_MANDATORY_METHODS = (*_LIST_METHODS, "resources/subscribe", "resources/unsubscribe", "logging/setLevel")
_SERVER_FEATURES = ("tools", "prompts", "resources", "completions", "logging")
_FEATURE_PAGES = {
    "tools": "server/tools",
    "prompts": "server/prompts",
    "resources": "server/resources",
    "completions": "server/utilities/completion",
    "logging": "server/utilities/logging",
    "roots": "client/roots",
    "sampling": "client/sampling",
    "elicitation": "client/elicitation",
}


@dataclass(slots=True)
class _Discovery:
    capabilities: JsonObject | None = None


@track(on.message(sender=SERVER, kind="result", method="server/discover"), revisions=[V2026_07])
def _track_discovery(message: Message) -> None:
    """Store the capabilities per client group, because a server may offer different ones for other credentials."""
    capabilities = message.result.get("capabilities")
    if type(capabilities) is dict:
        discovery = message.session.state(_Discovery)
        discovery.capabilities = {name: {} for name in _SERVER_FEATURES if name in capabilities}


def _get_capability_spec(name: str) -> str:
    return f"{V2026_07}/{_FEATURE_PAGES[name]}#capabilities"


def _make_undeclared_violation(action: str, name: str) -> Violation:
    return Violation(f"{action} without declaring `{name}`.", group=name, spec=_get_capability_spec(name))


def declares_capability(message: Message, party: Party, name: str, flag: str | None = None) -> bool | None:
    """Return whether `party` declared the capability `name` (with `flag`, if given), or None if that is unknown."""
    exchange = message.exchange
    session = exchange.session
    if exchange.is_stateless:
        capabilities = session.state(_Discovery).capabilities if party == SERVER else None
    else:
        capabilities = session.capabilities.get(party) if is_client_identified(exchange) else None
    if capabilities is None or session.is_altered or (name == "completions" and message.revision == V2024_11):
        return None
    if flag is None:
        return name in capabilities
    return get_object_at(capabilities, name).get(flag, False) is not False


@rule(
    "capability-not-negotiated",
    MUST,
    None,
    on.message(kind=("request", "notification"), method={*_REQUIRED_CAPABILITIES, *_REQUIRED_TASK_FLAGS}),
    revisions=HANDSHAKE_REVISIONS,
    severities=EARLY_REVISION_SEVERITIES,
    spec="2025-11-25/basic/lifecycle#operation",
    unless=[*MALFORMED_MESSAGE_RULES, "method-not-in-revision"],
)
@fails_only_if(MessageTrait.NOT_DECLARED_TOOL_CALL)
def check_capability_not_negotiated(message: Message) -> Verdict:
    """A request needs the peer's capability for it, and a notification of change needs the sender's own flag.

    Why: The peer did not declare the feature, or does not expect the notification.

    Fix: Check the peer's capabilities before a request. Declare `listChanged` or `subscribe` before notifying.

    Legal: `ping`, progress, cancellation, completion in 2024-11-05, and a session whose handshake was not observed.
    """
    method, sender = message.method, message.sender
    party, name, flag = _REQUIRED_CAPABILITIES.get(method) or (
        SERVER if sender == CLIENT else CLIENT,
        "tasks",
        _REQUIRED_TASK_FLAGS[method],
    )
    if (party == sender) == (message.kind == REQUEST):
        return None  # params-schema-invalid reports a message in the wrong direction
    is_declared = declares_capability(message, party, name, flag)
    if is_declared is not False:
        return is_declared
    capability_path = f"{name}.{flag}" if flag else name
    return Violation(
        f"{show(method)} was sent although the {party} did not declare `{capability_path}`.", group=capability_path
    )


@rule(
    "capability-undeclared",
    MUST,
    None,
    on.message(kind="result", method=_SERVED_MEMBERS.keys()),
    spec="2026-07-28/server/tools#capabilities",
)
@fails_only_if(MessageTrait.NOT_DECLARED_TOOL_CALL)
def check_capability_undeclared(message: Message) -> Verdict:
    """A party declares each feature that it serves, and a server that sends log messages declares `logging`.

    Why: A peer that relies on the capabilities never uses the feature, and may reject its messages.

    Fix: Add the capability to the handshake, to the result of `server/discover`, or to the request's `_meta`.

    Legal: An empty object as the declaration, errors and empty lists, and completion in 2024-11-05.
    """
    party, name, _ = _REQUIRED_CAPABILITIES[message.method]
    is_declared = declares_capability(message, party, name) if party == message.sender else None
    if is_declared is not False:
        return is_declared
    served_value = message.result.get(_SERVED_MEMBERS[message.method])
    if (
        not served_value
        or message.result.get("isError")
        or (name == "completions" and not get_object_at(served_value).get("values"))
    ):
        return None
    return _make_undeclared_violation(f"The {party} served {show(message.method)}", name)


@check_capability_undeclared.register_check(
    on.message(sender=SERVER, kind="notification", method="notifications/message")
)
def _check_logging_declared(message: Message) -> Verdict:
    is_declared = declares_capability(message, SERVER, "logging")
    if is_declared is not False:
        return is_declared
    return _make_undeclared_violation("The server sent a log message", "logging")


@check_capability_undeclared.register_check(
    on.message(sender=CLIENT, kind="request", method=("tools/call", "prompts/get", "resources/read"))
)
@applies_only_if(MessageTrait.INPUT_ROUND)
def _check_input_responses(message: Message) -> Verdict:
    """Check `inputResponses`, through which a client serves a feature in 2026-07-28."""
    if "inputResponses" not in message.params or message.revision != V2026_07:
        return None
    capabilities = message.meta.get(META_PREFIX + "clientCapabilities")
    for response in map(get_object_at, get_object_at(message.params, "inputResponses").values()):
        is_accepted = response.get("action") == "accept"
        name = (
            "roots" if response.get("roots") else "sampling" if "model" in response else is_accepted and "elicitation"
        )
        if name and type(capabilities) is dict and name not in capabilities:
            return _make_undeclared_violation(f"The client gave input by {name}", name)
    return OK


@rule(
    "declared-capability-unimplemented",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=("result", "error"), method=_MANDATORY_METHODS),
    severities=dict.fromkeys(HANDSHAKE_REVISIONS, ADVICE),
    spec="2026-07-28/server/tools#capabilities",
)
def check_declared_capability_unimplemented(message: Message) -> Verdict:
    """A server implements the methods that its capabilities declare.

    Why: Clients call them as soon as they connect, and many disconnect when one is not found.

    Fix: Add the handler, if only to return an empty list, or remove the capability.

    Legal: Empty lists, `resources/templates/list`, subscribing without the `subscribe` flag, and other errors.
    """
    method, call = message.method, message.call
    if (
        call is None
        or call.exchange.request.intent not in ORDINARY_INTENTS
        or (call.exchange.is_stateless and method not in _LIST_METHODS)
    ):
        return None
    _, name, flag = _REQUIRED_CAPABILITIES[method]
    if not declares_capability(message, SERVER, name, flag):
        return None
    if message.error.get("code") != METHOD_NOT_FOUND:
        return OK
    text = f"The server declared `{name}`, but does not implement {show(method)}."
    return Violation(text, call, group=method, spec=_get_capability_spec(name))
