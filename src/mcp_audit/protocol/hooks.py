"""The hooks at which rules run, for example `on.head(role="resume", status=ERROR_STATUSES)`.

The tracker emits a topic, `(hook, revision, transport, *details)`, with each subject. Rules are matched to each topic
once, so a hook filter has no cost per call, unlike a test inside the rule. Each filter takes one value or a collection.
A method that the spec does not define appears in topics as OTHER.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Final

from mcp_audit.protocol.call_record import CallRecord
from mcp_audit.protocol.model import Call, Delivery, Event, Exchange, LifecycleEvent, Message, Payload
from mcp_audit.protocol.revisions import METHODS

type Filter = str | int | Collection[str | int | None] | None

OTHER: Final = "other"
SUCCESS_STATUSES: Final = range(200, 300)
REDIRECT_STATUSES: Final = range(300, 400)
ERROR_STATUSES: Final = range(400, 1000)


@dataclass(frozen=True, slots=True)
class Hook[S]:
    name: str
    filters: dict[str, Filter] = field(hash=False)  # by parameter, in the order of the topic's details

    def matches(self, name: Hashable, details: Collection[Hashable]) -> bool:
        return name == self.name and all(
            expected is None or (value == expected if isinstance(expected, str | int) else value in expected)
            for expected, value in zip(self.filters.values(), details, strict=True)
        )


def get_method_label(method: str) -> str:
    """Return `method` if the spec defines it, otherwise OTHER, so that traffic cannot add topics or metric series."""
    return method if method in METHODS else OTHER


def request(*, role: Filter = None, intent: Filter = None) -> Hook[Exchange]:
    """Fires when an HTTP request arrives, before the hooks for its messages."""
    return Hook("request", {"role": role, "intent": intent})


def head(*, role: Filter = None, intent: Filter = None, status: Filter = None, media: Filter = None) -> Hook[Exchange]:
    """Fires when the server sends its status and headers. `media` is JSON, SSE or OTHER."""
    return Hook("head", {"role": role, "intent": intent, "status": status, "media": media})


def end(
    *, role: Filter = None, intent: Filter = None, status: Filter = None, media: Filter = None, by: Filter = None
) -> Hook[Exchange]:
    """Fires when the server's response ends, after the hooks for its messages. Without a head, `status` is 0."""
    return Hook("end", {"role": role, "intent": intent, "status": status, "media": media, "by": by})


def close(*, role: Filter = None, status: Filter = None, by: Filter = None) -> Hook[Exchange]:
    """Fires when the response to the client ends. `status` is the delivered status, which a fault may have set."""
    return Hook("close", {"role": role, "status": status, "by": by})


def event(*, role: Filter = None, position: Filter = None) -> Hook[Event]:
    """Fires for each SSE block. `position` is "first" on its connection, "next", or "known" to the event index."""
    return Hook("event", {"role": role, "position": position})


def message(*, sender: Filter = None, kind: Filter = None, method: Filter = None) -> Hook[Message]:
    """Fires for each message, except replays and messages that were replayed on the wrong stream."""
    return Hook("message", {"sender": sender, "kind": kind, "method": method})


def delivered_message(*, kind: Filter = None, method: Filter = None) -> Hook[Message]:
    """Fires for each message that is delivered through a fault, which may have changed or synthesized it."""
    return Hook("delivered_message", {"kind": kind, "method": method})


def delivery() -> Hook[Delivery]:
    """Fires for each SSE block, body or line that is delivered through a fault, valid or not. Not for rules."""
    return Hook("delivery", {})


def batch(*, sender: Filter = None) -> Hook[Payload]:
    """Fires when a party sends a JSON array."""
    return Hook("batch", {"sender": sender})


def invalid_json(*, sender: Filter = None) -> Hook[Payload]:
    """Fires when a party sends invalid JSON where a message is expected."""
    return Hook("invalid_json", {"sender": sender})


def waiting(*, sender: Filter = None, method: Filter = None) -> Hook[Call]:
    """Fires about once a second for each call without a delivered response. A rule reports a call at most once."""
    return Hook("waiting", {"sender": sender, "method": method})


def call_finished(*, sender: Filter = None, outcome: Filter = None) -> Hook[CallRecord]:
    """Fires exactly once for each call, when it is finished. `outcome` filters on CallRecord.status. Not for rules."""
    return Hook("call_finished", {"sender": sender, "outcome": outcome})


def open_exchange(*, role: Filter = None) -> Hook[Exchange]:
    """Fires about once a second for each open HTTP exchange. A rule reports an exchange at most once."""
    return Hook("open_exchange", {"role": role})


def lifecycle_event(*, kind: Filter = None) -> Hook[LifecycleEvent]:
    """Fires for a LifecycleEvent.

    `kind` is "started", "stdin-closed", "signalled" or "exited" for a stdio server, "fired" for a fault, or "client-
    exited" (once for each session) for the client command.
    """
    return Hook("lifecycle_event", {"event_kind": kind})
