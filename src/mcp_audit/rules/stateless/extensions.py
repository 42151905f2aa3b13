"""The official extensions of 2026-07-28: their identifiers, their methods, and whether a peer declared them."""

from dataclasses import dataclass
from typing import Final

from mcp_audit.protocol.extension_methods import EVENTS_STREAM
from mcp_audit.protocol.revisions import META_PREFIX, V2026_07
from mcp_audit.rules import SERVER, Message, on, track
from mcp_audit.wire.jsonrpc import RESULT, get_object_at

TASKS_EXTENSION: Final = META_PREFIX + "tasks"
EVENTS_EXTENSION: Final = META_PREFIX + "events"
TASKS_SPEC: Final = "https://modelcontextprotocol.io/seps/2663-tasks-extension"
EVENTS_SPEC: Final = "https://modelcontextprotocol.io/seps/3415-events-extension"

TASK_METHODS: Final = ("tasks/get", "tasks/update", "tasks/cancel")
# The requests whose `params.name` is an event type.
EVENT_METHODS: Final = ("events/poll", EVENTS_STREAM, "events/subscribe", "events/unsubscribe")
EXTENSION_METHODS: Final = frozenset(
    {*TASK_METHODS, *EVENT_METHODS, "events/list", "skills/list", "skills/get", "resources/directory/read"}
)
# The official extensions that define no resultType other than "task".
OFFICIAL_EXTENSIONS: Final = frozenset(
    META_PREFIX + name
    for name in ("tasks", "events", "skills", "ui", "oauth-client-credentials", "enterprise-managed-authorization")
)


@dataclass(slots=True)
class _AdvertisedExtensions:
    """State of a server: the official extensions in its latest server/discover result."""

    identifiers: frozenset[str] = frozenset()


@track(on.message(sender=SERVER, kind=RESULT, method="server/discover"), revisions=[V2026_07])
def _track_advertised_extensions(message: Message) -> None:
    extensions = get_object_at(message.result, "capabilities", "extensions")
    message.exchange.server.state(_AdvertisedExtensions).identifiers = OFFICIAL_EXTENSIONS.intersection(extensions)


def server_declares_extension(message: Message, identifier: str) -> bool:
    """Return whether the server of `message` listed the official extension `identifier` in server/discover."""
    return identifier in message.exchange.server.state(_AdvertisedExtensions).identifiers


def is_extension_request(request: Message) -> bool:
    """Return whether `request` is in TASK_METHODS or EVENT_METHODS and its extension was declared.

    A client must declare tasks in each request. Declaring events is optional, so the server's declaration suffices.
    """
    extensions = get_object_at(request.meta, META_PREFIX + "clientCapabilities", "extensions")
    if request.method in TASK_METHODS:
        return TASKS_EXTENSION in extensions
    return request.method in EVENT_METHODS and (
        EVENTS_EXTENSION in extensions or server_declares_extension(request, EVENTS_EXTENSION)
    )


def get_routing_spec(method: str) -> str:
    """Return the URL of an extension's header requirements for `method`, or "" for a core method."""
    if method in TASK_METHODS:
        return f"{TASKS_SPEC}#streamable-http-routing-headers"
    return f"{EVENTS_SPEC}#streamable-http-routing-headers" if method.startswith("events/") else ""
