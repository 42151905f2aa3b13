"""What a capture shows of each server: its handshakes, its listings, and the outcomes of its calls."""

import json
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from mcp_audit.audit.engine import Audit
from mcp_audit.observations.types import CLIENT, ORDINARY_INTENTS
from mcp_audit.privacy.pseudonyms import PSEUDONYM
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.jsonrpc import JsonObject, get_object_at

# For each method: the noun for an item, the key of the list, and the key that identifies an item.
LISTINGS = {
    "tools/list": ("tool", "tools", "name"),
    "prompts/list": ("prompt", "prompts", "name"),
    "resources/list": ("resource", "resources", "uri"),
    "resources/templates/list": ("template", "resourceTemplates", "uriTemplate"),
}
HANDSHAKE_METHODS = ("initialize", "server/discover")
_MAX_OPEN_LISTINGS = 10_000


@dataclass(slots=True)
class Catalog:
    items: dict[str, JsonObject] = field(default_factory=dict)  # the latest definition of each that was ever listed
    is_complete: bool = False  # a listing was followed from its first page to its last


@dataclass(slots=True)
class CallOutcomes:
    error_count: int = 0
    durations: array[float] = field(default_factory=lambda: array("d"))  # of the successful calls

    @property
    def count(self) -> int:
        return self.error_count + len(self.durations)


@dataclass(slots=True)
class ServerSummary:
    handshakes: dict[tuple[str, str], JsonObject] = field(default_factory=dict)  # by method and requested version
    catalogs: dict[str, Catalog] = field(default_factory=lambda: defaultdict(Catalog))  # by method
    outcomes: dict[tuple[str, str], CallOutcomes] = field(default_factory=lambda: defaultdict(CallOutcomes))
    _expected_cursors: BoundedCache[bool] = field(default_factory=lambda: BoundedCache(_MAX_OPEN_LISTINGS))

    def add_page(self, method: str, cursor: Any, result: JsonObject) -> None:
        _, list_key, name_key = LISTINGS[method]
        if type(items := result.get(list_key)) is not list:
            return
        catalog = self.catalogs[method]
        catalog.items |= {item[name_key]: item for item in map(get_object_at, items) if type(item.get(name_key)) is str}
        if cursor is None or self._expected_cursors.get((method, repr(cursor))):
            if result.get("nextCursor") is None:
                catalog.is_complete = True
            else:
                self._expected_cursors.put((method, repr(result["nextCursor"])), True)


class CaptureSummary:
    """Create it before `audit` gets its first observation. Its values are not masked."""

    def __init__(self, audit: Audit) -> None:
        self.servers: dict[str, ServerSummary] = defaultdict(ServerSummary)
        audit.add_listener(on.call_finished(sender=CLIENT), self._add_call)

    def _add_call(self, record: CallRecord) -> None:
        call, exchange = record.call, record.call.exchange
        if exchange.request.intent not in ORDINARY_INTENTS:
            return
        result = call.response.result if call.response else None
        if record.method in HANDSHAKE_METHODS:
            if result:
                version = str(call.request.params.get("protocolVersion", ""))
                self.servers[exchange.server.url].handshakes[record.method, version] = result
            return
        if record.method in LISTINGS and result:
            self.servers[exchange.server.url].add_page(record.method, call.request.params.get("cursor"), result)
        # A fault, the client, or the end of the capture decided any other outcome.
        if record.status not in ("cancelled", "unanswered") and not exchange.is_faulted:
            outcomes = self.servers[exchange.server.url].outcomes[record.method, record.tool or ""]
            if record.status == "result":
                outcomes.durations.append(record.duration_seconds)
            else:
                outcomes.error_count += 1


def remove_pseudonyms(value: Any) -> Any:
    """Each recording has its own key, so one secret has different pseudonyms in two recordings."""
    text, count = PSEUDONYM.subn(lambda match: "0" if match[0].isdecimal() else "masked", json.dumps(value))
    return json.loads(text) if count else value
