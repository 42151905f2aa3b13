"""What a 2026-07-28 server must validate in each request, and the earlier mechanisms that it must not use."""

from mcp_audit.protocol.revisions import HTTP, META_PREFIX, META_VERSION, METHODS, V2026_07
from mcp_audit.rules import MUST, OK, SERVER, SHOULD, Call, Exchange, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.probing import intents
from mcp_audit.rules.probing.response_checks import (
    EVALUATED_STATUSES,
    apply_to_all_revisions,
    get_error_code,
    is_handled_as_stateless,
    make_response_violation,
    response_rule,
)
from mcp_audit.rules.probing.versions import is_stateless_only
from mcp_audit.rules.stateless.extensions import EVENT_METHODS, TASK_METHODS, is_extension_request
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.error_codes import HEADER_MISMATCH, INVALID_PARAMS, METHOD_NOT_FOUND, UNSUPPORTED_VERSION
from mcp_audit.wire.headers import SESSION_ID_HEADER, VERSION_HEADER
from mcp_audit.wire.jsonrpc import ERROR, RESULT, Envelope, get_object_at

_TRANSPORT_SPEC = "2026-07-28/basic/transports/streamable-http"
_CAPABILITIES = META_PREFIX + "clientCapabilities"
_HEADER_BY_RULE_ID = {
    "routing-header-wrong": "Mcp-Method or Mcp-Name",
    "param-header-wrong": "Mcp-Param",
}
_KEY_FIELD_BY_METHOD = {"tools/list": "name", "prompts/list": "name", "resources/list": "uri"}
# Headers that vary per request and do not identify the client.
_PER_REQUEST_HEADERS = ("content-length", "traceparent", "tracestate", "baggage", "x-request-id")


def _find_mismatched_header(call: Call) -> str | None:
    """Return the name of the header that is missing or differs from the body, or None."""
    exchange = call.exchange
    header_version = exchange.request.headers.get(VERSION_HEADER)
    if header_version is None or header_version != call.request.meta.get(META_VERSION, header_version):
        return "MCP-Protocol-Version"
    if exchange.request.intent == intents.WRONG_PARAM:
        return "Mcp-Param"
    if exchange.violated_rule_ids:
        return next((header for name, header in _HEADER_BY_RULE_ID.items() if name in exchange.violated_rule_ids), None)
    return None


@response_rule(
    "invalid-meta-not-rejected",
    MUST,
    SERVER,
    revisions=[V2026_07],
    spec="2026-07-28/basic/index#_meta",
)
def check_invalid_meta_not_rejected(call: Call, response: Envelope) -> Verdict:
    """A request that lacks its version or its client's capabilities in `_meta` gets error -32602.

    Why: A server that takes the values from an earlier request may be using another client's capabilities.

    Fix: Check both keys on every request. Over HTTP, send the error with status 400.

    Legal: No clientInfo, a server that also supports earlier revisions and handles a request without a version under
    one of them, and an error about the headers.
    """
    meta, exchange = call.request.meta, call.exchange
    if (_CAPABILITIES in meta and META_VERSION in meta) or not is_handled_as_stateless(call, response):
        return None
    code = get_error_code(response)
    if code == INVALID_PARAMS and exchange.status in (0, 400):
        return OK
    if code in (METHOD_NOT_FOUND, UNSUPPORTED_VERSION) or (exchange.status and _find_mismatched_header(call)):
        return None
    missing = _CAPABILITIES if META_VERSION in meta else META_VERSION
    if missing == META_VERSION and (
        code == HEADER_MISMATCH or not (response.kind == RESULT or is_stateless_only(exchange.server))
    ):
        return None
    expected = "HTTP 400 with error -32602" if exchange.status else "error -32602"
    return make_response_violation(f"A request without {missing} in `_meta`", call, response, expected)


@response_rule(
    "header-mismatch-not-rejected",
    MUST,
    SERVER,
    revisions=[V2026_07],
    transports=[HTTP],
    spec=f"{_TRANSPORT_SPEC}#server-validation",
    unless=["request-meta-missing"],
)
def check_header_mismatch_not_rejected(call: Call, response: Envelope) -> Verdict:
    """A request whose mirrored headers are missing or differ from its body gets HTTP 400 with error -32020.

    Why: A gateway decides by the headers and the server acts on the body, so a mismatch bypasses the gateway's rules.

    Fix: Before dispatching, compare MCP-Protocol-Version, Mcp-Method, Mcp-Name and your Mcp-Param headers with the
    body.

    Legal: Mcp-Param headers that the server does not know, no version header at a server that also serves older
    clients, a gateway's bare 400, notifications, and serving a task request without Mcp-Name.
    """
    if (header := _find_mismatched_header(call)) is None or not is_handled_as_stateless(call, response):
        return None
    exchange, code = call.exchange, get_error_code(response)
    if exchange.status == 400 and code == HEADER_MISMATCH:
        return OK
    if (exchange.status >= 400 and response.kind != ERROR) or code in (METHOD_NOT_FOUND, UNSUPPORTED_VERSION):
        return None
    if VERSION_HEADER not in exchange.request.headers and not is_stateless_only(exchange.server):
        return None
    headers = exchange.request.headers
    omits_task_id = call.method in TASK_METHODS and "mcp-name" not in headers
    if omits_task_id and header != "MCP-Protocol-Version" and headers.get("mcp-method") == call.method:
        return None  # the tasks extension does not require servers to reject this
    subject = f"A request whose {header} header is missing or differs from its body"
    return make_response_violation(subject, call, response, "HTTP 400 with error -32020", group=header)


@response_rule(
    "valid-header-rejected",
    MUST,
    SERVER,
    revisions=[V2026_07],
    transports=[HTTP],
    spec=f"{_TRANSPORT_SPEC}#case-sensitivity",
    unless=["header-value-unencoded", "request-meta-missing"],
)
@applies_only_if(MessageTrait.NOT_RESULT, MessageTrait.PROBE)
def check_valid_header_rejected(call: Call, response: Envelope) -> Verdict:
    """A server accepts headers that match the body after normalization and decoding.

    Why: Proxies change the case of header names, and clients have to wrap some values in Base64.

    Fix: Look headers up case-insensitively, trim them, and decode `=?base64?…?=` before comparing.

    Legal: Values that differ in case, an upper-case `=?BASE64?`, a tool or event type whose headers may have changed,
    and the methods of unofficial extensions.
    """
    intent = call.exchange.request.intent
    if response.kind == RESULT or get_error_code(response) != HEADER_MISMATCH:
        return OK if intent == intents.VALID_HEADERS else None
    if _find_mismatched_header(call) or META_VERSION not in call.request.meta:
        return None
    text = str(response.error.get("message")).lower()
    if call.method in (*TASK_METHODS, *EVENT_METHODS):
        if not is_extension_request(call.request):  # routing-header-wrong did not check its Mcp-Name
            return None
    elif call.method not in METHODS:  # an unofficial extension may require any header
        return None
    has_param_headers = call.method == "tools/call" or call.method in EVENT_METHODS
    if has_param_headers and intent is None and not ("mcp-name" in text or "mcp-method" in text):
        return None
    return Violation(f"The headers of {show(call.method)} match its body, yet it got error -32020.", call.exchange)


@rule(
    "legacy-mechanism-honored",
    SHOULD,
    SERVER,
    on.head(role=("listen", "resume", "delete"), status=EVALUATED_STATUSES),
    revisions=[V2026_07],
    transports=[HTTP],
    spec=f"{_TRANSPORT_SPEC}#earlier-streamable-http-revisions",
)
def check_legacy_mechanism_honored(exchange: Exchange) -> Verdict:
    """A server that supports only 2026-07-28 rejects GET and DELETE with 405, and does not use session IDs.

    Why: An older client interprets any other response as a usable stream or session.

    Fix: Route POST alone. Ignore Mcp-Session-Id and Last-Event-ID, and never send a session ID.

    Legal: Servers that also support earlier revisions, and `id` lines in a stream.
    """
    if not is_stateless_only(exchange.server):
        return None
    if exchange.status == 405:
        return OK
    return Violation(f"{exchange.request.http_method} got HTTP {exchange.status}, not 405.", group="GET or DELETE")


apply_to_all_revisions(check_legacy_mechanism_honored)


@check_legacy_mechanism_honored.register_check(on.head(role="call", status=EVALUATED_STATUSES))
def _check_session_headers(exchange: Exchange) -> Verdict:
    if SESSION_ID_HEADER in exchange.reply_headers:
        text = "The response to a 2026-07-28 request has an Mcp-Session-Id."
    elif exchange.status >= 400 and exchange.request.intent == intents.OLD_HEADERS:
        text = f"A valid request got HTTP {exchange.status} because it had Mcp-Session-Id and Last-Event-ID."
    else:
        return None
    return Violation(text, group="session ID") if is_stateless_only(exchange.server) else None


@rule(
    "list-varies-by-connection",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method=_KEY_FIELD_BY_METHOD.keys()),
    revisions=[V2026_07],
    spec="2026-07-28/server/tools#capabilities",
)
def check_list_varies_by_connection(message: Message) -> Verdict:
    """The same request lists the same tools, prompts or resources on every connection.

    Why: Clients pool connections and cache lists, so the available items would change unpredictably.

    Fix: Compute a list from the request and its credentials alone.

    Legal: A change over time, other credentials or headers, and two versions of the server during a deployment.
    """
    exchange, items = message.exchange, message.result.get(message.method.partition("/")[0])
    request = exchange.request
    if message.call is None or not request.connection or type(items) is not list:
        return None
    if message.call.request.params.get("cursor") or message.result.get("nextCursor"):
        return None
    items_hash = hash(frozenset(repr(get_object_at(item).get(_KEY_FIELD_BY_METHOD[message.method])) for item in items))
    identifying_headers = sorted(header for header in request.headers.items() if header[0] not in _PER_REQUEST_HEADERS)
    peers = message.call.request.meta.get(_CAPABILITIES), message.meta.get(META_PREFIX + "serverInfo")
    key = "listings", message.method, hash(repr((request.url, identifying_headers, peers)))
    recent_listings = (*(exchange.context.rule_cache.get(key) or ())[-3:], (request.connection, items_hash))
    exchange.context.rule_cache.put(key, recent_listings)
    if len(recent_listings) < 4 or recent_listings[0][0] == recent_listings[1][0]:
        return None
    if recent_listings[0][1] == recent_listings[1][1]:
        return OK
    if recent_listings[:2] != recent_listings[2:]:
        return None
    return Violation(
        f"{message.method} repeatedly returned different items on two connections.",
        spec=f"2026-07-28/server/{message.method.partition('/')[0]}#capabilities",
    )
