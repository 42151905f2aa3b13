"""The headers that mirror a request's body, so that gateways can route it without parsing it."""

from collections.abc import Iterator
from typing import Any

from mcp_audit.privacy.schema_failures import has_failure_tag, record_failure
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.rules import CLIENT, MUST, OK, SERVER, Message, Verdict, Violation, on, rule, show, track
from mcp_audit.rules.combinators import add_hook
from mcp_audit.rules.features.catalog import Listing, find_page_with_tool, get_page
from mcp_audit.rules.features.inputs import RESUMABLE_METHODS
from mcp_audit.rules.stateless.clients import STATELESS_REVISIONS, is_same_client_since, is_single_client
from mcp_audit.rules.stateless.event_types import get_event_annotations, parse_event_annotations
from mcp_audit.rules.stateless.extensions import EVENT_METHODS, TASK_METHODS, get_routing_spec, is_extension_request
from mcp_audit.rules.stateless.mirroring import (
    decode_header_value,
    get_annotations_by_tool,
    header_matches_value,
    needs_wrapper,
)
from mcp_audit.wire.jsonrpc import REQUEST, RESULT, get_object_at, make_id_key

_SPEC_PAGE = "2026-07-28/basic/transports/streamable-http"
_TOOL_CALL = on.message(sender=CLIENT, kind=REQUEST, method="tools/call")
_EXTENSION_REQUEST = on.message(sender=CLIENT, kind=REQUEST, method=on.OTHER)
_TOOL_LIST_RESULT = on.message(sender=SERVER, kind=RESULT, method="tools/list")


def _get_expected_name(message: Message) -> Any:
    """Return the expected value of Mcp-Name, or None if the request needs no such header."""
    if message.method not in RESUMABLE_METHODS and not is_extension_request(message):
        return None
    if message.method in TASK_METHODS:
        return message.params.get("taskId")
    return message.params.get("uri" if message.method == "resources/read" else "name")


def _iter_mirrored_arguments(message: Message) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Yield (header, argument path, argument value) for each annotation of the requested tool or event type."""
    name, mirrored = message.params.get("name"), None
    if message.method in EVENT_METHODS:
        mirrored = get_event_annotations(message)
    elif message.method == "tools/call" and (page := find_page_with_tool(message.exchange, name)) is not None:
        mirrored = page.get_derived(get_annotations_by_tool).get(str(name))
    if mirrored is not None:
        for header, path in mirrored.headers.items():
            yield header, path, get_object_at(message.params, "arguments", *path[:-1]).get(path[-1])


@rule(
    "header-value-unencoded",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=REQUEST, method=(*RESUMABLE_METHODS, "tasks/get", "tasks/cancel", on.OTHER)),
    revisions=STATELESS_REVISIONS,
    transports=[HTTP],
    spec=f"{_SPEC_PAGE}#value-encoding",
)
def check_header_value_unencoded(message: Message) -> Verdict:
    """A value that is not safe in a header is encoded as `=?base64?...?=`.

    Why: HTTP trims or corrupts such a value, so header and body differ and the server rejects the request.

    Fix: Encode values that contain non-ASCII or control characters, have leading or trailing white space, or match
    the wrapper syntax. Write the wrapper's markers in lower case.

    Legal: Spaces inside a value, and encoding a value that does not require it.
    """
    headers = message.exchange.request.headers
    values = {header: value for header, _, value in _iter_mirrored_arguments(message)}
    values["mcp-name"] = _get_expected_name(message)
    verdict: Verdict = None
    for header, header_value in headers.items():
        if header in values or header.startswith("mcp-param-"):
            value, text = values.get(header), decode_header_value(header_value)
            is_unsafe = type(value) is str and needs_wrapper(value)
            # A pseudonym needs no wrapper, so a recording keeps the failure as a tag.
            is_unsafe = is_unsafe or (type(value) is str and has_failure_tag(value, "wrapper"))
            is_unwrapped = text == header_value and (
                is_unsafe
                or (header_value != value and (needs_wrapper(header_value) or has_failure_tag(header_value, "wrapper")))
            )
            if text is None or is_unwrapped or (is_unsafe and header_value == value):
                if type(value) is str and needs_wrapper(value):
                    record_failure(value, "wrapper")
                if text is None or needs_wrapper(header_value):
                    record_failure(header_value, "wrapper")
                return Violation(f"The value of the header {show(header)} needs a valid Base64 wrapper.")
            if text != header_value:
                verdict = OK
    return verdict


@rule(
    "routing-header-wrong",
    MUST,
    CLIENT,
    on.message(sender=CLIENT, kind=REQUEST),
    revisions=STATELESS_REVISIONS,
    transports=[HTTP],
    spec=f"{_SPEC_PAGE}#standard-request-headers",
    unless=["batch-not-allowed", "header-value-unencoded", "notification-has-id"],
)
def check_routing_header_wrong(message: Message) -> Verdict:
    """Mcp-Method repeats a request's method, and Mcp-Name the tool, prompt, resource, task or event type that it names.

    Why: Gateways route and authorize by these headers, so servers must reject a request whose body differs from them.

    Fix: Set both from the body. Mcp-Name applies to tools/call, prompts/get and resources/read. The tasks extension
    adds tasks/get, tasks/update and tasks/cancel, and the events extension every request that names an event type.

    Legal: A name in a Base64 wrapper, and notifications without the headers.
    """
    headers, method = message.exchange.request.headers, message.method
    if (header_value := headers.get("mcp-method")) != method:
        description = "no Mcp-Method header" if header_value is None else f"Mcp-Method: {show(header_value)}"
        return Violation(f"The request {show(method)} has {description}.", message.exchange, group="Mcp-Method")
    if type(name := _get_expected_name(message)) is not str:
        return OK
    if (header_value := headers.get("mcp-name")) == name or (
        header_value is not None and header_matches_value(header_value, name)
    ):
        return OK
    description = (
        "no Mcp-Name header" if header_value is None else f"Mcp-Name: {show(decode_header_value(header_value))}"
    )
    text = f"The {method} of {show(name)} has {description}."
    return Violation(text, message.exchange, group="Mcp-Name", spec=get_routing_spec(method))


@add_hook(_EXTENSION_REQUEST)
@rule(
    "param-header-wrong",
    MUST,
    CLIENT,
    _TOOL_CALL,
    revisions=STATELESS_REVISIONS,
    transports=[HTTP],
    spec=f"{_SPEC_PAGE}#custom-headers-from-tool-parameters",
    unless=["header-value-unencoded"],
)
def check_param_header_wrong(message: Message) -> Verdict:
    """An argument marked with x-mcp-header is repeated in its Mcp-Param header, unless it is null or absent.

    Why: Gateways route by the header, so the server must reject a call whose body differs from it.

    Fix: Read the annotations from the listed inputSchema, and set each header from the argument.

    Legal: A client that has not received the tool's current definition, 42.0 for 42, and a Base64 wrapper.
    """
    exchange = message.exchange
    verdict: Verdict = None
    for header, path, value in _iter_mirrored_arguments(message):
        header_value, argument = exchange.request.headers.get(header), show(".".join(path))
        if type(value) in (dict, list) or (type(value) is float and not value.is_integer()):
            continue
        if type(value) in (int, float) and abs(value) >= 1 << 53:
            continue
        if value is None and header_value is not None:
            description = f"is sent, although the argument {argument} is null or absent"
        elif value is not None and header_value is None:
            description = f"is missing, although the argument {argument} is given"
        elif header_value is not None and not header_matches_value(header_value, value):
            description = f"differs from the argument {argument}"
        else:
            verdict = OK
            continue
        listing = exchange.session.state(Listing)
        if message.method == "tools/call" and (
            not is_same_client_since(exchange, listing.listed_at)
            or (listing.changed_at and not is_single_client(exchange))
        ):
            return None  # another client of the group may have received the listing
        return Violation(f"The header {show(header)} {description}.", exchange, spec=get_routing_spec(message.method))
    return verdict


@rule(
    "x-mcp-header-invalid",
    MUST,
    SERVER,
    _TOOL_LIST_RESULT,
    revisions=STATELESS_REVISIONS,
    spec="2026-07-28/server/tools#x-mcp-header",
)
def check_x_mcp_header_invalid(message: Message) -> Verdict:
    """An x-mcp-header is a unique HTTP token, on a string, integer or boolean reachable only via `properties`.

    Why: HTTP clients must exclude a tool whose annotation is invalid, so their users cannot call it.

    Fix: Rename the header, or move the annotation out of arrays, unions and `$defs`.

    Legal: Properties of nested objects, one name in several tools, and the same text inside a default or an example.
    """
    tools = get_page(message).get_derived(get_annotations_by_tool)
    for name, mirrored in tools.items():
        if mirrored.problem:
            return Violation(f"In the tool {show(name)}, the x-mcp-header {mirrored.problem}.")
    return OK if tools else None


@check_x_mcp_header_invalid.register_check(on.message(sender=SERVER, kind=RESULT, method=on.OTHER))
def _check_event_annotations(message: Message) -> Verdict:
    event_types = parse_event_annotations(message) if message.method == "events/list" else {}
    for name, mirrored in event_types.items():
        if mirrored.problem:
            text = f"In the event type {show(name)}, the x-mcp-header {mirrored.problem}."
            return Violation(text, spec=get_routing_spec(message.method))
    return OK if event_types else None


class _InvalidTools:
    """State of a client group: the tools last delivered with an invalid annotation, and the delivery times."""

    def __init__(self) -> None:
        self.tools: dict[object, float] = {}


def _track_invalid_tools(message: Message) -> None:
    page, invalid_tools = get_page(message), message.session.state(_InvalidTools)
    is_first_page = message.call is None or message.call.request.params.get("cursor") is None
    retained = {} if is_first_page or not invalid_tools.tools else invalid_tools.tools
    for name in page.by_name if retained else ():
        retained.pop(make_id_key(name), None)
    invalid_keys = [
        make_id_key(name) for name, mirrored in page.get_derived(get_annotations_by_tool).items() if mirrored.problem
    ]
    invalid_tools.tools = retained | dict.fromkeys(invalid_keys[: max(0, 100 - len(retained))], message.t)


_server_listing_tracker = track(_TOOL_LIST_RESULT, revisions=STATELESS_REVISIONS, transports=[HTTP])(
    _track_invalid_tools
)
_injected_listing_tracker = track(
    on.delivered_message(kind=RESULT, method="tools/list"), revisions=STATELESS_REVISIONS, transports=[HTTP]
)(_track_invalid_tools)


@rule(
    "invalid-header-tool-called",
    MUST,
    CLIENT,
    _TOOL_CALL,
    revisions=STATELESS_REVISIONS,
    transports=[HTTP],
    spec=f"{_SPEC_PAGE}#schema-extension",
    despite_faults=True,
)
def check_invalid_header_tool_called(message: Message) -> Verdict:
    """An HTTP client does not call a tool that was listed with an invalid x-mcp-header.

    Why: The annotation becomes part of a header name, so a malicious server could use it to inject headers.

    Fix: Exclude such a tool from the listing passed to the application, and log the reason.

    Legal: Calling the other tools, calling without having listed, and stdio.
    """
    invalid_tools, name = message.session.state(_InvalidTools).tools, message.params.get("name")
    if not invalid_tools:
        return None
    if (listed_at := invalid_tools.get(make_id_key(name))) is None:
        return OK
    if not is_same_client_since(message.exchange, listed_at):
        return None
    return Violation(f"The client called {show(name)}, which was listed with an invalid x-mcp-header.")


@check_invalid_header_tool_called.register_check(_EXTENSION_REQUEST)
def _check_requested_event_type(message: Message) -> Verdict:
    if message.method not in EVENT_METHODS or message.method == "events/unsubscribe" or message.session.is_altered:
        return None
    if (mirrored := get_event_annotations(message)) is None or not mirrored.problem:
        return None
    text = f"{message.method} names {show(message.params.get('name'))}, which was listed with an invalid x-mcp-header."
    return Violation(text, spec=get_routing_spec(message.method))
