"""The values of the `tool` metric label. A client cannot add one, and a server can add only a bounded number."""

from mcp_audit.audit.call_summary import mask_label
from mcp_audit.audit.engine import Audit
from mcp_audit.audit.evidence import find_exchange_secrets
from mcp_audit.observations.types import SERVER
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.model import Message
from mcp_audit.rules.features.catalog import get_page
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.jsonrpc import RESULT

MAX_TOOL_LABELS = 100
OTHER_TOOL = "(other)"  # the spec allows no parentheses in a tool name
_MAX_LISTED_TOOLS = 20_000
_MAX_NAME_CHARS = 128


class ToolLabels:
    """A listed tool gets its label at its first call, so tools that are never called do not count toward the cap."""

    def __init__(self, audit: Audit) -> None:
        self._masker = audit.masker
        self._listed_tools: BoundedCache[bool] = BoundedCache(_MAX_LISTED_TOOLS)  # by server ID and name
        self._labels: set[str] = set()
        audit.add_listener(on.message(sender=SERVER, kind=RESULT, method="tools/list"), self._on_tools_listed)

    def get_label(self, request: Message) -> str:
        """Return the label for `request`. It is empty, which Prometheus treats as absent, unless a tool is called."""
        if request.method != "tools/call":
            return ""
        if type(name := request.params.get("name")) is not str:
            return OTHER_TOOL
        if name in self._labels:
            return name
        key = request.session.server.id, name
        if len(self._labels) >= MAX_TOOL_LABELS or not self._listed_tools.get(key):
            return OTHER_TOOL
        if mask_label(name, find_exchange_secrets(request), self._masker) != name:
            self._listed_tools.discard(key)
            return OTHER_TOOL
        self._labels.add(name)
        return name

    def _on_tools_listed(self, message: Message) -> None:
        if len(self._labels) >= MAX_TOOL_LABELS:
            return
        server_id = message.session.server.id
        for tool in get_page(message).tools_with_name:
            if 0 < len(name := tool["name"]) <= _MAX_NAME_CHARS and name.isprintable():
                self._listed_tools.put((server_id, name), True)
