"""The apps extension: the UI resources that tools point to."""

from mcp_audit.observations.types import ORDINARY_INTENTS
from mcp_audit.protocol.revisions import V2025_11, get_revisions_between
from mcp_audit.rules import (
    ADVICE,
    ANY_REVISION,
    MUST,
    OK,
    SERVER,
    Call,
    Exchange,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.features.catalog import Page, get_page
from mcp_audit.rules.features.inputs import filter_objects
from mcp_audit.rules.http.predicates import ACCESS_CONTROL_STATUSES
from mcp_audit.wire.jsonrpc import ERROR, RESULT, get_object_at

_SPEC = "https://github.com/modelcontextprotocol/ext-apps/blob/main/specification/2026-01-26/apps.mdx"
_REVISIONS = get_revisions_between(V2025_11)
_LIST_HOOK = on.message(sender=SERVER, kind=RESULT, method="tools/list")
_APP_MEDIA_TYPE = "text/html;profile=mcp-app"
_MAX_NAME_CHARS = 256


def _map_uris_to_tools(page: Page) -> dict[str, str]:
    uris = ((get_object_at(tool, "_meta", "ui").get("resourceUri"), tool["name"]) for tool in page.tools_with_name)
    return {uri: name for uri, name in uris if type(uri) is str and len(name) <= _MAX_NAME_CHARS}


@track(_LIST_HOOK)
def _track_app_tools(message: Message) -> None:
    exchange = message.exchange
    for uri, name in get_page(message).get_derived(_map_uris_to_tools).items():
        exchange.context.rule_cache.put(("app tool", message.session.serial_number, hash(uri)), name)


def _find_app_tool(call: Call | None) -> str | None:
    """Return the name of the tool that points to the ui:// resource which `call` reads, or None."""
    uri = call.request.params.get("uri") if call and call.method == "resources/read" else None
    if call is None or type(uri) is not str or not uri.startswith("ui://"):
        return None
    exchange = call.exchange
    name: str | None = exchange.context.rule_cache.get_and_touch(
        ("app tool", exchange.session.serial_number, hash(uri))
    )
    return name


@rule("app-resource-scheme-wrong", MUST, SERVER, _LIST_HOOK, revisions=_REVISIONS, spec=f"{_SPEC}#ui-resource-format")
def check_app_resource_scheme_wrong(message: Message) -> Verdict:
    """A tool's `_meta.ui.resourceUri` begins with ui://.

    Why: Hosts identify UI resources by that scheme, so the tool's interface is not shown.

    Fix: Serve the page as a ui:// resource. A gateway that renames resources must keep the scheme.

    Legal: A tool without an interface, and the keys of other UI conventions.
    """
    tools_by_uri = get_page(message).get_derived(_map_uris_to_tools)
    for uri, name in tools_by_uri.items():
        if not uri.startswith("ui://"):
            return Violation(f"The tool {show(name)} has the resourceUri {show(uri)}, which does not begin with ui://.")
    return OK if tools_by_uri else None


def _is_app_media_type(media_type: object) -> bool:
    essence, *parameters = str(media_type).lower().replace(" ", "").replace('"', "").split(";")
    return essence == "text/html" and "profile=mcp-app" in parameters


@rule(
    "app-resource-type-wrong",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method="resources/read"),
    revisions=_REVISIONS,
    spec=f"{_SPEC}#ui-resource-format",
    unless=["result-schema-invalid"],
)
def check_app_resource_type_wrong(message: Message) -> Verdict:
    """The UI resource of a tool is read with the mimeType text/html;profile=mcp-app.

    Why: Hosts do not render a resource of another type.

    Fix: Set that `mimeType` in the contents that resources/read returns, not only in the listing.

    Legal: A ui:// resource that no tool's `_meta.ui.resourceUri` names, which may follow another UI convention.
    """
    name, contents = _find_app_tool(message.call), filter_objects(message.result.get("contents"))
    if name is None or not contents:
        return None
    if any(_is_app_media_type(content.get("mimeType")) for content in contents):
        return OK
    media_type = show(contents[0].get("mimeType"))
    return Violation(
        f"The UI resource of {show(name)} has the mimeType {media_type}, not {_APP_MEDIA_TYPE}.", message.call
    )


def _check_failed_read(call: Call | None, failure: str) -> Verdict:
    if call is None or (name := _find_app_tool(call)) is None or call.exchange.request.intent not in ORDINARY_INTENTS:
        return None
    exchange = call.exchange
    is_session_lost = exchange.status == 404 and exchange.session.id is not None
    if is_session_lost or exchange.status in ACCESS_CONTROL_STATUSES or exchange.session.is_altered:
        return None
    return Violation(
        f"The tool {show(name)} points to the UI resource {show(call.request.params['uri'])}, which this server does "
        f"not serve: reading it {failure}.",
        call,
        group=name,
    )


@rule(
    "app-resource-unavailable",
    ADVICE,
    SERVER,
    on.message(sender=SERVER, kind=ERROR, method="resources/read"),
    revisions=ANY_REVISION,
    spec=f"{_SPEC}#resource-discovery",
    unless=["params-schema-invalid", "request-meta-missing", "routing-header-wrong", "session-id-missing"],
)
def check_app_resource_unavailable(message: Message) -> Verdict:
    """The UI resource that a tool points to can be read.

    Why: The tool runs, but the host shows an error or an empty frame instead of its interface.

    Fix: Register the resource under exactly that URI. A gateway that renames resources must also rewrite
    `_meta.ui.resourceUri`.

    Legal: A UI resource that is readable but not listed, an authorization failure, and an ended session.
    """
    return _check_failed_read(message.call, f"failed with the error {show(message.error.get('message'))}")


@check_app_resource_unavailable.register_check(on.end(role="call", status=on.ERROR_STATUSES))
def _check_http_error(exchange: Exchange) -> Verdict:
    return _check_failed_read(exchange.calls[0], f"got HTTP {exchange.status}") if len(exchange.calls) == 1 else None


@check_app_resource_unavailable.register_check(on.message(sender=SERVER, kind=RESULT, method="resources/read"))
def _check_read_result(message: Message) -> Verdict:
    if message.result.get("contents") == []:
        return _check_failed_read(message.call, "gave no contents")
    return OK if _find_app_tool(message.call) else None
