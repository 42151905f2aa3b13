"""Observers for the suite's scenarios that call one method and inspect its response."""

import re
from typing import Any

from mcp_audit.audit.conformance.observer import describe_response, is_valid_request, observe_hook, observe_response
from mcp_audit.audit.conformance.results import FAILURE, INFO, SUCCESS, WARNING, Results
from mcp_audit.observations.types import SERVER
from mcp_audit.protocol import hooks
from mcp_audit.protocol.model import Call, Message
from mcp_audit.protocol.revisions import V2025_06, V2025_11, V2026_07, get_revisions_between
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.probing import intents
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.error_codes import INVALID_PARAMS, METHOD_NOT_FOUND, RESOURCE_NOT_FOUND
from mcp_audit.wire.jsonrpc import ERROR, NOTIFICATION, RESULT, Envelope, JsonObject, get_object_at

_REVISIONS = get_revisions_between(V2025_06)
_LIST_FIELDS = {
    "tools/list": ("name", "description", "inputSchema"),
    "prompts/list": ("name", "description"),
    "resources/list": ("uri", "name"),
}
_CACHEABLE_METHODS = (*_LIST_FIELDS, "resources/templates/list", "resources/read")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_RESOURCE_NOT_FOUND_TEXT = re.compile(r"unknown resource|resource (\S+ )?not found", re.IGNORECASE)
_NONEXISTENT_URI = "test://nonexistent-resource-for-conformance-testing"
_PROGRESS_CHECK = "tools-call-with-progress"
_PROGRESS_TOOL = "test_tool_with_progress"
_MIN_PROGRESS_COUNT = 3


def _get_check_id(method: str) -> str:
    return "logging-set-level" if method == "logging/setLevel" else method.replace("/", "-")


def _require_result(check_id: str, call: Call, response: Envelope, results: Results) -> bool:
    """Return whether `response` is a result. An error is a FAILURE, unless the session or params may explain it."""
    if response.kind == RESULT:
        return True
    code = response.error.get("code")
    has_params = bool(call.request.params.keys() - {"_meta"})
    if has_params and code in (INVALID_PARAMS, RESOURCE_NOT_FOUND):
        return False
    if is_valid_request(call.exchange) and (call.exchange.status != 404 or code == METHOD_NOT_FOUND):
        results.record_status(check_id, FAILURE, describe_response(call, response))
    return False


@observe_response(
    get_revisions_between(V2025_06, V2025_11),
    "ping",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
)
def observe_empty_result(call: Call, response: Envelope, results: Results) -> None:
    if _require_result(check_id := _get_check_id(call.method), call, response, results):
        is_valid = call.method.startswith("resources/") or not response.result
        results.record_condition(check_id, is_valid, "The result is not an empty object.")


@observe_response(_REVISIONS, "completion/complete")
def observe_completion(call: Call, response: Envelope, results: Results) -> None:
    if _require_result("completion-complete", call, response, results):
        values = get_object_at(response.result, "completion").get("values")
        results.record_condition("completion-complete", type(values) is list, "completion.values is not an array.")


def _has_fields(item: Any, fields: tuple[str, ...]) -> bool:
    return type(item) is dict and all(item.get(field) not in (None, "", False) for field in fields)


@observe_response(_REVISIONS, *_LIST_FIELDS)
def observe_list(call: Call, response: Envelope, results: Results) -> None:
    if not _require_result(check_id := _get_check_id(call.method), call, response, results):
        return
    key, fields = call.method.partition("/")[0], _LIST_FIELDS[call.method]
    items = response.result.get(key)
    is_valid = type(items) is list and all(_has_fields(item, fields) for item in items)
    results.record_condition(check_id, is_valid, f"`{key}` must be an array whose items have {', '.join(fields)}.")
    if key != "tools" or call.exchange.revision == V2025_06 or type(items) is not list:
        return
    if not items:
        results.record_status("tools-name-format", INFO, "The server listed no tools.")
        return
    is_valid = all(
        type(name := get_object_at(tool).get("name")) is str and _TOOL_NAME.fullmatch(name) for tool in items
    )
    results.record_condition("tools-name-format", is_valid, f"A name does not match {_TOOL_NAME.pattern}.", WARNING)


@observe_response([V2026_07], *_CACHEABLE_METHODS)
def observe_caching_hints(call: Call, response: Envelope, results: Results) -> None:
    check_id, result = f"sep-2549-{_get_check_id(call.method)}-caching-hints", response.result
    if call.method == "resources/read" and (response.kind != RESULT or result.get("resultType") == "input_required"):
        return
    if not _require_result(check_id, call, response, results):
        return
    results.record_condition(check_id, "ttlMs" in result and "cacheScope" in result, "ttlMs or cacheScope is missing.")
    ttl, scope = result.get("ttlMs"), result.get("cacheScope")
    for field, field_check_id, is_valid in (
        (
            "ttlMs",
            "sep-2549-ttl-non-negative",
            isinstance(ttl, int | float) and type(ttl) is not bool and ttl >= 0 and ttl % 1 == 0,
        ),
        ("cacheScope", "sep-2549-cache-scope-valid", scope in ("public", "private")),
    ):
        if field in result:
            results.record_condition(field_check_id, is_valid, f"{field} has an invalid value.")
        else:
            results.record_status(field_check_id, FAILURE, f"No result has {field}.", provisional=True)


@observe_response([V2026_07], "resources/read")
def observe_missing_resource(call: Call, response: Envelope, results: Results) -> None:
    uri, error = call.request.params.get("uri"), response.error
    code, has_matching_uri = error.get("code"), uri is not None and get_object_at(error, "data").get("uri") == uri
    is_missing = (
        call.exchange.request.intent == intents.UNKNOWN_NAME
        or uri == _NONEXISTENT_URI
        or code == RESOURCE_NOT_FOUND
        or (code == INVALID_PARAMS and has_matching_uri)
        or _RESOURCE_NOT_FOUND_TEXT.search(str(error.get("message"))[:200])
    )
    if not is_missing:
        return
    text = describe_response(call, response)
    is_empty = response.kind == RESULT and not response.result.get("contents")
    results.record_condition("sep-2164-no-empty-contents", not is_empty, "A missing resource got empty contents.")
    results.record_condition("sep-2164-error-code", code == INVALID_PARAMS, text, WARNING)
    if response.kind == ERROR:
        results.record_condition("sep-2164-data-uri", has_matching_uri, "data.uri is not the requested URI.", WARNING)
    else:
        results.record_status("sep-2164-data-uri", FAILURE, text)


class _ProgressHistory:
    def __init__(self) -> None:
        self.by_call: BoundedCache[tuple[float, ...]] = BoundedCache(256)  # the first `_MIN_PROGRESS_COUNT` values


@observe_hook(hooks.message(sender=SERVER, kind=NOTIFICATION, method="notifications/progress"), _REVISIONS)
def observe_progress(message: Message, results: Results) -> None:
    call, value = message.call, message.params.get("progress")
    if call is None or not isinstance(value, int | float):
        return
    by_call, key = message.session.state(_ProgressHistory).by_call, (call.exchange.id, call.key)
    values = by_call.get(key) or ()
    if len(values) < _MIN_PROGRESS_COUNT and call.method == "tools/call":
        by_call.put(key, (*values, value))
        if values and value < values[-1]:
            results.record_status(_PROGRESS_CHECK, FAILURE, "A progress value is less than the previous one.")


def _has_error_text(result: JsonObject) -> bool:
    content = result.get("content")
    return type(content) is list and bool(content) and bool(get_object_at(content[0]).get("text"))


@observe_hook(hooks.message(sender=SERVER, kind=RESULT, method="tools/call"), _REVISIONS)
@applies_only_if(MessageTrait.TOOL_ERROR, MessageTrait.PROGRESS_TOKEN)
def observe_tool_result(message: Message, results: Results) -> None:
    if message.result.get("isError") is True:
        results.record_condition("tools-call-error", _has_error_text(message.result), "An error result has no text.")
    call = message.call
    if call is None or call.progress_token is None:
        return
    by_call, key = message.session.state(_ProgressHistory).by_call, (call.exchange.id, call.key)
    if len(by_call.get(key) or ()) == _MIN_PROGRESS_COUNT:
        results.record_status(_PROGRESS_CHECK, SUCCESS)
    elif call.request.params.get("name") == _PROGRESS_TOOL and not (by_call.has_evicted or call.exchange.has_gap):
        results.record_status(_PROGRESS_CHECK, FAILURE, f"{_PROGRESS_TOOL} sent fewer than 3 progress notifications.")
    by_call.discard(key)
