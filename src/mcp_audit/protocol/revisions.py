"""The revisions of the spec, its transports, and the methods that it names."""

from typing import Final, Literal

V2024_11: Final = "2024-11-05"
V2025_03: Final = "2025-03-26"
V2025_06: Final = "2025-06-18"
V2025_11: Final = "2025-11-25"
V2026_07: Final = "2026-07-28"

REVISIONS: Final = (V2024_11, V2025_03, V2025_06, V2025_11, V2026_07)
# Up to 2025-11-25 a handshake negotiates the revision of a session. A stateless request declares its own.
HANDSHAKE_REVISIONS: Final = REVISIONS[:-1]

type Transport = Literal["http", "legacy-sse", "stdio"]
HTTP: Final = "http"
LEGACY_SSE: Final = "legacy-sse"
STDIO: Final = "stdio"

META_PREFIX: Final = "io.modelcontextprotocol/"
META_VERSION: Final = META_PREFIX + "protocolVersion"
META_CAPABILITIES: Final = META_PREFIX + "clientCapabilities"

LOG_LEVELS: Final = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
# For each method, the parameter that the header Mcp-Name repeats.
NAME_PARAMETERS: Final = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}

REQUEST_METHODS: Final = frozenset(
    {
        "completion/complete",
        "elicitation/create",
        "initialize",
        "logging/setLevel",
        "ping",
        "prompts/get",
        "prompts/list",
        "resources/list",
        "resources/read",
        "resources/subscribe",
        "resources/templates/list",
        "resources/unsubscribe",
        "roots/list",
        "sampling/createMessage",
        "server/discover",
        "subscriptions/listen",
        "tasks/cancel",
        "tasks/get",
        "tasks/list",
        "tasks/result",
        "tools/call",
        "tools/list",
    }
)
NOTIFICATION_METHODS: Final = frozenset(
    f"notifications/{name}"
    for name in (
        "cancelled",
        "elicitation/complete",
        "initialized",
        "message",
        "progress",
        "prompts/list_changed",
        "resources/list_changed",
        "resources/updated",
        "roots/list_changed",
        "subscriptions/acknowledged",
        "tasks/status",
        "tools/list_changed",
    )
)
METHODS: Final = REQUEST_METHODS | NOTIFICATION_METHODS


def get_revisions_between(first: str, last: str = REVISIONS[-1]) -> tuple[str, ...]:
    """Return the revisions from `first` to `last`, inclusive."""
    return REVISIONS[REVISIONS.index(first) : REVISIONS.index(last) + 1]


def get_known_revision(version: object) -> str | None:
    """Return `version` if it is in REVISIONS, otherwise None."""
    return version if type(version) is str and version in REVISIONS else None
