"""Links to the MCP specification, in the revision that the traffic used."""

from collections.abc import Mapping
from typing import Final

from mcp_audit.protocol.revisions import REVISIONS, V2024_11, V2025_03, V2025_06, V2025_11, V2026_07

SPEC_SITE: Final = "https://modelcontextprotocol.io/specification/"

# Maps a revision to the `page` or `page#anchor` of one section from that revision on. None: the section was removed.
type _Locations = Mapping[str, str | None]

_TRANSPORTS = "basic/transports"
_HTTP = "basic/transports/streamable-http"
_STDIO = "basic/transports/stdio"
_AUTH = "basic/authorization"
_METADATA_DISCOVERY = "protected-resource-metadata-discovery-requirements"

# Sections that were added, moved or removed. If several rows hold a location, the first one applies.
_SECTIONS: Final[tuple[_Locations, ...]] = (
    {V2024_11: "basic/messages", V2025_03: "basic/index#messages"},
    *(
        {V2024_11: f"basic/messages#{kind}", V2025_03: f"basic/index#{kind}"}
        for kind in ("requests", "responses", "notifications")
    ),
    *(
        {V2024_11: "basic/messages#responses", V2025_03: "basic/index#responses", V2025_11: f"basic/index#{anchor}"}
        for anchor in ("result-responses", "error-responses")
    ),
    {V2025_03: "basic/index#batching", V2025_06: None},
    {V2025_06: "basic/index#_meta"},
    {V2024_11: "basic/lifecycle#version-negotiation", V2026_07: "basic/versioning#protocol-version-negotiation"},
    {
        V2024_11: "basic/lifecycle#error-handling",
        V2025_03: "basic/lifecycle#timeouts",
        V2026_07: "basic/patterns/cancellation#timeouts",
    },
    {V2024_11: f"{_TRANSPORTS}#stdio", V2026_07: _STDIO},
    {V2024_11: "basic/lifecycle#stdio", V2026_07: f"{_STDIO}#shutdown"},
    {V2024_11: "basic/lifecycle#stdio", V2026_07: f"{_STDIO}#unexpected-termination"},
    {V2024_11: f"{_TRANSPORTS}#http-with-sse", V2025_03: None},
    {V2024_11: f"{_TRANSPORTS}#security-warning", V2026_07: f"{_HTTP}#security--endpoint"},
    {V2025_03: f"{_TRANSPORTS}#streamable-http", V2026_07: _HTTP},
    {V2025_03: f"{_TRANSPORTS}#sending-messages-to-the-server", V2026_07: f"{_HTTP}#sending-messages"},
    {V2025_03: f"{_TRANSPORTS}#sending-messages-to-the-server", V2026_07: f"{_HTTP}#receiving-messages"},
    {V2025_06: f"{_TRANSPORTS}#protocol-version-header", V2026_07: f"{_HTTP}#protocol-version-header"},
    {
        V2025_06: f"{_AUTH}#authorization-server-location",
        V2025_11: f"{_AUTH}#{_METADATA_DISCOVERY}",
        V2026_07: f"{_AUTH}/authorization-server-discovery#{_METADATA_DISCOVERY}",
    },
    *(
        {V2025_11: f"{_AUTH}#{anchor}", V2026_07: f"{_AUTH}/index#{anchor}"}
        for anchor in ("scope-selection-strategy", "runtime-insufficient-scope-errors", "step-up-authorization-flow")
    ),
    *(
        {revision: f"{_AUTH}#{anchor}", V2026_07: f"{_AUTH}/{page}#{anchor}"}
        for revision, page, anchor in (
            (V2025_06, "index", "resource-parameter-implementation"),
            (V2025_06, "index", "canonical-server-uri"),
            (V2025_06, "authorization-server-discovery", "authorization-server-location"),
            (V2025_11, "authorization-server-discovery", "authorization-server-metadata-discovery"),
            (V2025_06, "security-considerations", "access-token-privilege-restriction"),
            (V2025_06, "security-considerations", "authorization-code-protection"),
            (V2025_06, "security-considerations", "communication-security"),
            (V2025_06, "security-considerations", "open-redirection"),
            (V2025_06, "security-considerations", "token-theft"),
        )
    ),
    {V2025_11: f"{_AUTH}#client-registration-approaches", V2026_07: f"{_AUTH}/client-registration"},
    {V2026_07: f"{_AUTH}/index#authorization-response-validation"},
    {V2025_06: "client/elicitation#security-considerations", V2025_11: "client/elicitation#form-mode-security"},
    {V2025_11: "client/elicitation#completion-notifications-for-url-mode-elicitation", V2026_07: None},
    {V2024_11: "client/roots#root-list-changes", V2026_07: None},
    {V2025_03: "server/utilities/completion#capabilities"},
    {V2025_03: "server/utilities/completion#error-handling"},
    {V2025_06: "server/resources#custom-uri-schemes"},
    {V2025_06: "server/tools#output-schema"},
    {V2025_06: "server/tools#structured-content"},
    {V2025_11: "basic/index#schema-validation"},
    {V2025_11: "client/elicitation#error-handling"},
    {V2025_11: "client/elicitation#safe-url-handling"},
    {V2025_11: "client/sampling#tool-choice-modes"},
    {V2025_11: "client/sampling#tool-result-messages"},
    {V2025_11: "client/sampling#tool-use-and-result-balance"},
    {V2025_11: "client/sampling#tools-in-sampling"},
    {V2025_11: "schema#createmessagerequestparams"},
    {V2025_11: "server/tools#tool-names"},
    {V2026_07: "basic/index#error-codes"},
    {V2026_07: "basic/index#resulttype"},
    {V2026_07: f"{_AUTH}/index#refresh-tokens"},
    {V2026_07: "server/tools#x-mcp-header"},
    {V2026_07: "server/utilities/logging#per-request-log-level"},
)

# Pages that were added, moved or removed. They apply to the anchors that `_SECTIONS` does not list.
_PAGES: Final[tuple[_Locations, ...]] = (
    {V2024_11: "basic/lifecycle", V2026_07: None},
    {V2025_03: _TRANSPORTS, V2026_07: None},
    {V2025_03: _AUTH, V2026_07: f"{_AUTH}/index"},
    {V2024_11: "basic/utilities/cancellation", V2026_07: "basic/patterns/cancellation"},
    {V2024_11: "basic/utilities/progress", V2026_07: "basic/patterns/progress"},
    {V2024_11: "basic/utilities/ping", V2026_07: None},
    {V2025_11: "basic/utilities/tasks", V2026_07: None},
    {V2025_06: "client/elicitation"},
    {V2025_06: "schema"},
    *(
        {V2026_07: page}
        for page in (
            _HTTP,
            _STDIO,
            f"{_AUTH}/authorization-server-discovery",
            f"{_AUTH}/security-considerations",
            "basic/versioning",
            "basic/patterns/index",
            "basic/patterns/mrtr",
            "basic/patterns/subscriptions",
            "changelog",  # the page exists in earlier revisions, but lists other changes
            "server/discover",
            "server/utilities/caching",
        )
    ),
)


def make_spec_url(spec: str) -> str:
    """Expand `REVISION/page#anchor` to a URL. A URL or an empty string is returned unchanged."""
    return spec if "://" in spec or not spec else SPEC_SITE + spec


def resolve_spec_url(url: str, revision: str | None) -> str:
    """Return the URL of the equivalent section in `revision`, or `url` if `revision` has no such section."""
    url_revision, _, section = url.removeprefix(SPEC_SITE).partition("/")
    if url_revision not in REVISIONS or revision not in REVISIONS or revision == url_revision:
        return url
    page, separator, anchor = section.partition("#")
    for table, location, suffix in ((_SECTIONS, section, ""), (_PAGES, page, separator + anchor)):
        for locations in table:
            if _get_location(locations, url_revision) == location:
                target = _get_location(locations, revision)
                return f"{SPEC_SITE}{revision}/{target}{suffix}" if target else url
    return f"{SPEC_SITE}{revision}/{section}"


def _get_location(locations: _Locations, revision: str) -> str | None:
    return locations.get(max((start for start in locations if start <= revision), default=""))
