"""Observers for the suite's scenarios server-stateless and request-metadata (2026-07-28)."""

from functools import partial

from mcp_audit.audit.conformance.headers import check_header_validation
from mcp_audit.audit.conformance.observer import (
    describe_response,
    is_from_client_under_test,
    is_valid_request,
    observe_hook,
    observe_response,
)
from mcp_audit.audit.conformance.results import FAILURE, SUCCESS, WARNING, CheckResult, Results
from mcp_audit.audit.conformance.table import OPTIONAL_CAPABILITIES, REMOVED_METHOD_CHECKS
from mcp_audit.observations.types import CLIENT, SERVER
from mcp_audit.protocol import hooks
from mcp_audit.protocol.model import Call, Message, Server
from mcp_audit.protocol.revisions import HTTP, META_PREFIX, META_VERSION, REVISIONS, V2026_07
from mcp_audit.rules.probing import intents
from mcp_audit.rules.probing.response_checks import is_handled_as_stateless
from mcp_audit.rules.probing.versions import is_invented_version
from mcp_audit.wire.error_codes import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    MISSING_CAPABILITY,
    UNSUPPORTED_VERSION,
)
from mcp_audit.wire.headers import VERSION_HEADER
from mcp_audit.wire.jsonrpc import ERROR, NOTIFICATION, REQUEST, RESULT, Envelope, get_object_at

_REVISIONS = (V2026_07, None)  # a request for an unsupported version has no known revision
_CAPABILITIES = META_PREFIX + "clientCapabilities"
_CLIENT_INFO = META_PREFIX + "clientInfo"
_LOG_LEVEL = META_PREFIX + "logLevel"
_UNRELATED_ERRORS = (METHOD_NOT_FOUND, HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION)


@observe_hook(hooks.message(sender=CLIENT, kind=REQUEST), _REVISIONS)
def observe_request_metadata(message: Message, results: Results) -> None:
    exchange, meta = message.exchange, message.meta
    if not exchange.is_stateless or not is_from_client_under_test(exchange):
        return
    version, capabilities = meta.get(META_VERSION), meta.get(_CAPABILITIES)
    text = "_meta lacks protocolVersion or clientCapabilities."
    results.record_condition("sep-2575-client-populates-meta", version and capabilities is not None, text)
    has_client_info = meta.get(_CLIENT_INFO) is not None
    results.record_condition("sep-2575-client-sends-client-info", has_client_info, "_meta lacks clientInfo.", WARNING)
    if exchange.session.transport == HTTP:
        header = exchange.request.headers.get(VERSION_HEADER)
        text = "MCP-Protocol-Version is missing."
        results.record_condition("sep-2575-http-client-sends-version-header", header is not None, text)
        if header is not None and version is not None:
            text = "MCP-Protocol-Version differs from the version in _meta."
            results.record_condition("sep-2575-http-version-header-matches-meta", header == version, text)
    if capabilities and type(capabilities) is dict:
        for name, check_id in OPTIONAL_CAPABILITIES.items():
            if name in capabilities:
                results.record_condition(check_id, type(capabilities[name]) is dict, "The capability is not an object.")


@observe_response(_REVISIONS)
def observe_request_validation(call: Call, response: Envelope, results: Results) -> None:
    """Attribute `response` to the first defect of the request."""
    exchange, meta = call.exchange, call.request.meta
    if not is_handled_as_stateless(call, response):
        if exchange.is_stateless and response.kind == ERROR and not (META_VERSION in meta and _CAPABILITIES in meta):
            _defer_invalid_meta(call, response, results)
        return
    is_http = exchange.session.transport == HTTP
    if response.kind == ERROR:
        text = "An error response does not have the request's id."
        results.record_condition("sep-2575-http-server-error-jsonrpc-id", response.id == call.request.id, text)
    elif response.kind == RESULT and call.method == "tools/call" and not exchange.has_gap:
        if is_http:
            results.record_status("sep-2575-http-server-no-independent-requests-on-stream", SUCCESS)
        if _LOG_LEVEL not in meta:
            results.record_status("sep-2575-server-no-log-without-loglevel", SUCCESS)
    if is_http and check_header_validation(call, response, results):
        return
    code, version = response.error.get("code"), meta.get(META_VERSION)
    if META_VERSION not in meta or _CAPABILITIES not in meta:
        if code not in (METHOD_NOT_FOUND, UNSUPPORTED_VERSION):
            _check_invalid_meta(call, response, results)
    elif code == UNSUPPORTED_VERSION or (version != V2026_07 and type(version) is str and is_invented_version(version)):
        _check_unsupported_version(call, response, results)
    elif code == MISSING_CAPABILITY:
        _check_missing_capability(call, response, results)
    elif (
        call.method in REMOVED_METHOD_CHECKS
        or exchange.request.intent == intents.UNKNOWN_METHOD
        or (code == METHOD_NOT_FOUND and call.method != "tools/call")
    ):
        if is_http:
            _check_method_not_found(call, response, results)
    elif _CLIENT_INFO not in meta:
        _check_optional_client_info(call, response, results)


@observe_response((*REVISIONS, None), "initialize")
def observe_removed_initialize(call: Call, response: Envelope, results: Results) -> None:
    """Check an initialize whose `_meta` names 2026-07-28, which the tracker still classifies as a handshake."""
    exchange = call.exchange
    if (
        call.request.meta.get(META_VERSION) == V2026_07
        and exchange.server.is_stateless
        and exchange.session.transport == HTTP
    ):
        _check_method_not_found(call, response, results)


def _check_method_not_found(call: Call, response: Envelope, results: Results) -> None:
    check_id = REMOVED_METHOD_CHECKS.get(call.method, "sep-2575-http-server-method-not-found-404")
    is_rejected = call.exchange.status == 404 and response.error.get("code") == METHOD_NOT_FOUND
    results.record_condition(check_id, is_rejected, describe_response(call, response))


def _check_http_400(check_id: str, call: Call, response: Envelope, results: Results) -> None:
    if call.exchange.session.transport == HTTP:
        results.record_condition(check_id, call.exchange.status == 400, describe_response(call, response))


def _check_invalid_meta(call: Call, response: Envelope, results: Results) -> None:
    meta = call.request.meta
    field = "meta" if not meta else "client-capabilities" if META_VERSION in meta else "protocol-version"
    is_rejected, text = response.error.get("code") == INVALID_PARAMS, describe_response(call, response)
    results.record_condition(f"sep-2575-request-meta-invalid-missing-{field}", is_rejected, text)
    _check_http_400("sep-2575-http-server-meta-invalid-400", call, response, results)


def _defer_invalid_meta(call: Call, response: Envelope, results: Results) -> None:
    """Defer the result until a later response shows that the server implements 2026-07-28."""
    if response.error.get("code") == METHOD_NOT_FOUND:
        return
    pending, server = Results(), call.exchange.server
    _check_invalid_meta(call, response, pending)
    for result in pending.list_results():
        results.defer_result(partial(_get_result_if_stateless, server, result))


def _get_result_if_stateless(server: Server, result: CheckResult) -> CheckResult | None:
    return result if server.is_stateless else None


class _Discovery:
    """The parts of a session's last server/discover result that later checks compare with."""

    versions: frozenset[str] | None = None
    features: frozenset[str] | None = None


def _check_unsupported_version(call: Call, response: Envelope, results: Results) -> None:
    data, discovered_versions = get_object_at(response.error, "data"), call.exchange.session.state(_Discovery).versions
    supported = data.get("supported")
    is_valid = (
        type(supported) is list
        and supported
        and (discovered_versions is None or all(str(version) in discovered_versions for version in supported))
        and data.get("requested") == call.request.meta[META_VERSION]
    )
    text = "The error must echo data.requested, and list versions from server/discover in data.supported."
    results.record_condition("sep-2575-server-unsupported-version-error", is_valid, text)
    _check_http_400("sep-2575-http-server-unsupported-version-400", call, response, results)
    if type(supported) is list and V2026_07 in supported and is_from_client_under_test(call.exchange):
        text = "The client did not retry with a supported version."
        results.record_status("sep-2575-client-retry-supported-version", WARNING, text, provisional=True)


def _check_missing_capability(call: Call, response: Envelope, results: Results) -> None:
    required = get_object_at(response.error, "data", "requiredCapabilities")
    is_valid = required and all(type(value) is dict for value in required.values())
    text = "data.requiredCapabilities is not an object of capability objects."
    results.record_condition("sep-2575-server-rejects-undeclared-capability", is_valid, text)
    _check_http_400("sep-2575-missing-capability-http-400", call, response, results)


def _check_optional_client_info(call: Call, response: Envelope, results: Results) -> None:
    check_id = "sep-2575-request-meta-client-info-optional"
    if response.kind == RESULT:
        results.record_status(check_id, SUCCESS)
    elif response.error.get("code") not in _UNRELATED_ERRORS and is_valid_request(call.exchange):
        has_only_meta = call.request.params.keys() == {"_meta"}
        if has_only_meta or "clientInfo" in str(response.error.get("message")):
            results.record_status(check_id, FAILURE, describe_response(call, response))


@observe_response([V2026_07], "server/discover")
def observe_discovery(call: Call, response: Envelope, results: Results) -> None:
    check_id, result = "sep-2575-server-implements-discover", response.result
    if response.kind != RESULT:
        is_version_error = response.error.get("code") == UNSUPPORTED_VERSION
        if call.exchange.server.is_stateless and not is_version_error and is_valid_request(call.exchange):
            results.record_status(check_id, FAILURE, describe_response(call, response))
        return
    versions, capabilities = result.get("supportedVersions"), result.get("capabilities")
    text = "The result lacks supportedVersions or capabilities."
    results.record_condition(check_id, versions is not None and capabilities is not None, text)
    server_info = get_object_at(response.meta, META_PREFIX + "serverInfo")
    is_identified, text = server_info.get("name") and server_info.get("version"), "_meta lacks a complete serverInfo."
    results.record_condition("sep-2575-server-identifies-in-result-meta", is_identified, text, WARNING)
    discovery = call.exchange.session.state(_Discovery)
    discovery.versions = frozenset(str(version)[:64] for version in versions[:32]) if type(versions) is list else None
    discovery.features = frozenset(
        name for name in ("tools", "prompts") if get_object_at(capabilities).get(name) is not None
    )


@observe_response([V2026_07], "tools/list", "prompts/list")
def observe_declared_feature(call: Call, response: Envelope, results: Results) -> None:
    if response.kind == RESULT and response.result.get("resultType") != "input_required":
        results.record_status("sep-2322-not-on-unsupported-requests", SUCCESS)
    features = call.exchange.session.state(_Discovery).features
    if features is None or "cursor" in call.request.params or not is_valid_request(call.exchange):
        return
    is_unimplemented = response.error.get("code") == METHOD_NOT_FOUND
    if call.method == "prompts/list":
        text = "The server handles prompts/list without declaring prompts."
        results.record_condition(
            "sep-2575-server-declares-prompts-in-discover", is_unimplemented or "prompts" in features, text
        )
    else:
        is_consistent = type(response.result.get("tools")) is list if "tools" in features else is_unimplemented
        text = "The response to tools/list contradicts the capabilities in server/discover."
        results.record_condition("sep-2575-discover-capabilities-match-handlers", is_consistent, text)


@observe_hook(
    hooks.message(
        sender=SERVER,
        kind=NOTIFICATION,
        method=("notifications/tools/list_changed", "notifications/prompts/list_changed"),
    ),
    [V2026_07],
)
def observe_list_change(message: Message, results: Results) -> None:
    feature = message.method.split("/")[1]
    if any(
        get_object_at(call.request.params, "notifications").get(f"{feature}ListChanged")
        for call in message.exchange.calls
    ):
        results.record_status(f"sep-2575-server-sends-{feature}-list-changed-on-subscription", SUCCESS)
