"""Observers for the suite's scenarios on Mcp-Method, Mcp-Name and Mcp-Param headers (2026-07-28)."""

import re
from collections.abc import Iterator
from typing import Any

from mcp_audit.audit.conformance.observer import describe_response, is_from_client_under_test, observe_hook
from mcp_audit.audit.conformance.results import FAILURE, SUCCESS, WARNING, Results
from mcp_audit.observations.types import CLIENT, SERVER
from mcp_audit.protocol import hooks
from mcp_audit.protocol.model import Call, Message
from mcp_audit.protocol.revisions import HTTP, META_VERSION, V2026_07
from mcp_audit.rules.features.catalog import Page, find_page_with_tool
from mcp_audit.rules.probing import intents
from mcp_audit.rules.stateless.mirroring import (
    decode_header_value,
    get_annotations_by_tool,
    header_matches_value,
    needs_wrapper,
)
from mcp_audit.wire.error_codes import HEADER_MISMATCH
from mcp_audit.wire.headers import VERSION_HEADER
from mcp_audit.wire.jsonrpc import REQUEST, RESULT, Envelope, get_object_at

_PARAM_PREFIX = "mcp-param-"
_HEADER_RULES = frozenset({"param-header-wrong", "header-value-unencoded"})
_HTTP_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class _Annotations:
    """Whether a server has listed any x-mcp-header. Until it has, calls need no schema lookup."""

    is_listed = False


def check_header_validation(call: Call, response: Envelope, results: Results) -> bool:
    """Record how the server validated the headers of `call`. Return True if they are invalid."""
    exchange = call.exchange
    headers, intent = exchange.request.headers, exchange.request.intent
    version_header, has_mismatch_code = headers.get(VERSION_HEADER), response.error.get("code") == HEADER_MISMATCH
    if version_header is None:  # the suite has no check for this request
        return True
    if version_header != call.request.meta.get(META_VERSION, version_header):
        is_rejected, text = exchange.status == 400 and has_mismatch_code, describe_response(call, response)
        results.record_condition("sep-2575-http-server-header-mismatch-400", is_rejected, text)
        return True
    if (
        response.kind == RESULT
        and intent is None
        and not exchange.violated_rule_ids
        and not exchange.server.state(_Annotations).is_listed
    ):
        return False
    text = describe_response(call, response)
    if "routing-header-wrong" in exchange.violated_rule_ids:
        results.record_condition("sep-2243-server-reject-invalid-headers", exchange.status == 400, text)
        results.record_condition("sep-2243-server-reject-error-code", has_mismatch_code, text, WARNING)
        return True
    param_values = [value for name, value in headers.items() if name.startswith(_PARAM_PREFIX)]
    is_undecodable = any(decode_header_value(value) is None for value in param_values)
    if is_undecodable or intent == intents.WRONG_PARAM or "param-header-wrong" in exchange.violated_rule_ids:
        suffix = "reject-invalid-param-chars" if is_undecodable else "validate-param-match"
        results.record_condition(f"sep-2243-server-{suffix}", exchange.status == 400, text)
        results.record_condition("sep-2243-server-reject-param-mismatch", has_mismatch_code, text)
        return True
    if "header-value-unencoded" in exchange.violated_rule_ids:
        return True
    if (
        response.kind == RESULT
        or "valid-header-rejected" in exchange.violated_rule_ids
        or (has_mismatch_code and param_values)
    ):
        if any(decode_header_value(value) != value for value in param_values):
            results.record_condition("sep-2243-server-decode-base64", response.kind == RESULT, text)
        elif intent == intents.VALID_HEADERS and "mcp-name" not in headers:  # only the probe knows the original case
            results.record_condition("sep-2243-header-name-case-insensitive", response.kind == RESULT, text)
    return False


@observe_hook(hooks.message(sender=SERVER, kind=RESULT, method="tools/list"), [V2026_07])
def observe_annotations(message: Message, results: Results) -> None:
    if b"x-mcp-header" in message.raw:
        message.exchange.server.state(_Annotations).is_listed = True


def _find_violated_constraints(tool: Any) -> Iterator[str]:
    header_names = set()
    for schema in map(get_object_at, get_object_at(tool, "inputSchema", "properties").values()):
        if type(name := schema.get("x-mcp-header")) is not str:
            continue
        if not _HTTP_TOKEN.fullmatch(name):
            yield "charset" if name else "not-empty"
        if schema.get("type") in ("object", "array", "null", "number"):
            yield "primitive-only"
        if name.lower() in header_names:
            yield "unique"
        header_names.add(name.lower())


def _get_constraints_by_tool(page: Page) -> dict[str, set[str]]:
    return {
        name: constraints
        for name, tool in page.by_name.items()
        if (constraints := set(_find_violated_constraints(tool)))
    }


@observe_hook(hooks.message(sender=CLIENT, kind=REQUEST, method="tools/call"), [V2026_07])
def observe_param_headers(message: Message, results: Results) -> None:
    """Check the Mcp-Param headers. A defect needs a rule violation too: rules track which client has the schema."""
    exchange, tool_name = message.exchange, message.params.get("name")
    if not exchange.server.state(_Annotations).is_listed or exchange.session.transport != HTTP:
        return
    if not is_from_client_under_test(exchange) or (page := find_page_with_tool(exchange, tool_name)) is None:
        return
    for name, constraints in page.get_derived(_get_constraints_by_tool).items():
        for constraint in constraints:
            if name != tool_name:
                results.record_status(f"sep-2243-x-mcp-header-{constraint}", SUCCESS)
            elif "invalid-header-tool-called" in exchange.violated_rule_ids:
                text = "The client called a tool whose x-mcp-header violates this constraint."
                results.record_status(f"sep-2243-x-mcp-header-{constraint}", FAILURE, text)
    mirrored_params = page.get_derived(get_annotations_by_tool).get(str(tool_name))
    if mirrored_params is None or mirrored_params.problem:
        return
    headers, is_attributed = exchange.request.headers, not _HEADER_RULES.isdisjoint(exchange.violated_rule_ids)
    sent_names = {name for name in headers if name.startswith(_PARAM_PREFIX)}
    if sent_names - mirrored_params.headers.keys():
        text = "An Mcp-Param header mirrors a parameter that has no x-mcp-header."
        results.record_status("sep-2243-client-mirrors-designated-params", FAILURE, text)
    for header, path in mirrored_params.headers.items():
        value, header_value = get_object_at(message.params, "arguments", *path[:-1]).get(path[-1]), headers.get(header)
        if value is None:
            suffix, is_valid = "omit-null", header_value is None
        else:
            is_valid = header_value is not None and header_matches_value(header_value, value)
            suffix = "mirrors-designated-params" if type(value) is str else "encode-values"
            if type(value) is str and needs_wrapper(value):
                suffix, is_valid = "base64-unsafe", is_valid and header_value != value
            if sent_names or is_attributed:
                text = "The client sent no Mcp-Param header."
                results.record_condition("sep-2243-client-supports-custom-headers", sent_names, text)
        if is_valid or is_attributed:
            text = "An Mcp-Param header does not match its argument."
            results.record_condition(f"sep-2243-client-{suffix}", is_valid, text)
