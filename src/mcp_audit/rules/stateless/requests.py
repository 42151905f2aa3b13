"""Required fields of requests and results, and the message kinds that each party may send."""

from mcp_audit.protocol.revisions import META_PREFIX, META_VERSION, METHODS
from mcp_audit.rules import CLIENT, MUST, OK, SERVER, SHOULD, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.features.inputs import get_declared_capabilities
from mcp_audit.rules.features.listings import LIST_METHODS, get_pagination
from mcp_audit.rules.preconditions import fails_only_if
from mcp_audit.rules.stateless.clients import STATELESS_REVISIONS
from mcp_audit.rules.stateless.extensions import EXTENSION_METHODS, OFFICIAL_EXTENSIONS, TASKS_EXTENSION, TASKS_SPEC
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import REQUEST, RESPONSE_KINDS, RESULT, get_object_at

_META_SPEC = "2026-07-28/basic/index#_meta"
_CAPABILITIES = META_PREFIX + "clientCapabilities"
_CLIENT_INFO = META_PREFIX + "clientInfo"
_SERVER_INFO = META_PREFIX + "serverInfo"


@rule(
    "request-meta-missing",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=REQUEST),
    revisions=STATELESS_REVISIONS,
    spec=_META_SPEC,
    unless=["envelope-invalid", "notification-has-id"],
)
def check_request_meta_missing(message: Message) -> Verdict:
    """Every request states its protocol version and the client's capabilities in `_meta`.

    Why: The server keeps no state between requests, and must reject a request that lacks these keys.

    Fix: Add both keys to each request. A client without capabilities sends an empty object.

    Legal: Notifications, and the requests of a session that began with `initialize`.
    """
    if META_VERSION in message.meta and _CAPABILITIES in message.meta:
        return OK
    missing = " and ".join(key for key in (META_VERSION, _CAPABILITIES) if key not in message.meta)
    return Violation(f"The _meta of {show(message.method)} lacks {missing}.")


@rule(
    "peer-info-missing",
    SHOULD,
    None,
    on.message(sender=CLIENT, kind=REQUEST),
    revisions=STATELESS_REVISIONS,
    spec=_META_SPEC,
    unless=["envelope-invalid", "notification-has-id", "request-meta-missing", "result-type-invalid"],
)
def check_peer_info_missing(message: Message) -> Verdict:
    """Each request names the client in `_meta`, and each result names the server.

    Why: Without a handshake, only these fields identify the program that sent a message.

    Fix: Add `io.modelcontextprotocol/clientInfo` or `serverInfo`. Ignore this rule for a peer that is anonymous on
    purpose.

    Legal: Errors and notifications.
    """
    return OK if _CLIENT_INFO in message.meta else Violation(f"{show(message.method)} has no {_CLIENT_INFO}.")


@check_peer_info_missing.register_check(on.message(sender=SERVER, kind=RESULT))
def _check_server_info(message: Message) -> Verdict:
    if _SERVER_INFO in message.meta:
        return OK
    return Violation(f"The result of {show(message.method)} has no {_SERVER_INFO}.") if message.call else None


@rule(
    "server-sent-request",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=REQUEST),
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/basic/patterns/index",
    unless=["notification-has-id"],
)
def check_server_sent_request(message: Message) -> Verdict:
    """A server sends no requests.

    Why: The client cannot respond, so the call that waits for the response hangs.

    Fix: Return an `input_required` result with the request in `inputRequests`.

    Legal: Requests to a client that began with `initialize`, and those of a server whose response shows that it
    implements only an earlier revision.
    """
    exchange = message.exchange
    return Violation(
        f"The server sent the request {show(message.method)}.",
        withdraw_if=None if exchange.server.is_stateless else lambda: exchange.revision is None,
    )


@rule(
    "client-sent-response",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=RESPONSE_KINDS),
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/basic/transports/streamable-http#sending-messages",
)
def check_client_sent_response(message: Message) -> Verdict:
    """A client sends no responses.

    Why: The server has no matching request, and rejects or discards the response.

    Fix: Put the response in `inputResponses`, and retry the original request.

    Legal: Responses in a session that began with `initialize`. If the server did send the request, only it is at fault.
    """
    return None if message.call else Violation(f"The client sent a response, with id {show(message.id)}.")


@rule(
    "result-type-invalid",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT),
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/basic/index#result-responses",
    # Unless both the header and `_meta` state the version, a request may be served under an earlier revision.
    unless=["envelope-invalid", "notification-answered", "version-header-missing", "request-meta-missing"],
)
@fails_only_if(MessageTrait.NOT_COMPLETE)
def check_result_type_invalid(message: Message) -> Verdict:
    """Every result has a resultType that the protocol, or an extension that the client declared, defines.

    Why: The client uses it to distinguish final from interim results, and must reject an unknown value.

    Fix: Add `"resultType": "complete"` to ordinary results.

    Legal: "task" for a tools/call that declares the tasks extension, other values when the request declares an
    unofficial extension that may define them, and a server that handles the request under an earlier revision.
    """
    result_type = message.result.get("resultType")
    if result_type == "complete" or result_type == "input_required":
        return OK
    if "resultType" not in message.result:
        return Violation(f"The result of {show(message.method)} has no resultType.")
    capabilities = get_declared_capabilities(message)
    extensions = get_object_at(capabilities, "extensions")
    if type(result_type) is str and capabilities is None:
        return None
    if result_type == "task":
        return _check_task_result(message, TASKS_EXTENSION in extensions)
    if type(result_type) is str and extensions.keys() - OFFICIAL_EXTENSIONS:
        return None
    return Violation(
        f"The result of {show(message.method)} has the unknown resultType {show(result_type)}.",
        fix='Use "complete" or "input_required", or a value of an extension that the client declared.',
    )


def _check_task_result(message: Message, is_tasks_declared: bool) -> Verdict:
    method = show(message.method)
    if not is_tasks_declared:
        text = f'The result of {method} has the resultType "task", but the request did not declare {TASKS_EXTENSION}.'
        fix = "Return a task only to a request that declares the extension; otherwise wait for the complete result."
        return Violation(text, spec=f"{TASKS_SPEC}#capability-negotiation", fix=fix)
    if message.method == "tools/call":
        return OK
    if message.method not in METHODS and message.method not in EXTENSION_METHODS:
        return None
    text = f'The result of {method} has the resultType "task", which is defined only for tools/call.'
    return Violation(text, spec=f"{TASKS_SPEC}#supported-methods", fix="Return a complete result for this method.")


@rule(
    "cache-hints-invalid",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method=(*LIST_METHODS, "resources/read", "server/discover")),
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/server/utilities/caching#cacheable-results",
)
def check_cache_hints_invalid(message: Message) -> Verdict:
    """A cacheable result states its lifetime and scope, and all pages of a listing have the same scope.

    Why: Strict clients reject the result. A page that is public by mistake can be served to another user.

    Fix: Send `ttlMs` as an integer of at least 0, and `cacheScope` as "public" or "private".

    Legal: A `ttlMs` of 0 or one that differs by page, and interim results.
    """
    result, method = message.result, message.method
    if result.get("resultType") != "complete":
        return None
    ttl, scope = result.get("ttlMs"), result.get("cacheScope")
    for name, is_valid in (
        ("ttlMs", (type(ttl) is int or (type(ttl) is float and ttl.is_integer())) and ttl >= 0),
        ("cacheScope", scope in ("public", "private")),
    ):
        if not is_valid:
            description = f"the {name} {show(result[name])}" if name in result else f"no {name}"
            return Violation(f"The result of {method} has {description}.", group=name)
    pagination = get_pagination(message) if method in LIST_METHODS else None
    if pagination is not None and pagination.scope not in (None, scope):
        return Violation(
            f"A listing by {method} changed its cacheScope from {show(pagination.scope)} to {show(scope)}.",
            spec="2026-07-28/server/utilities/caching#interaction-with-pagination",
            fix="Give every page of a listing the same `cacheScope`.",
        )
    return OK
