"""The `x-mcp-header` annotations of the event types that events/list returned to each group of clients."""

from dataclasses import dataclass, field

from mcp_audit.protocol.model import NEVER
from mcp_audit.rules import SERVER, Message, on, track
from mcp_audit.rules.features.catalog import to_canonical_json
from mcp_audit.rules.features.inputs import filter_objects
from mcp_audit.rules.stateless.clients import STATELESS_REVISIONS, is_same_client_since
from mcp_audit.rules.stateless.mirroring import MirroredParameters, get_mirrored_parameters
from mcp_audit.wire.jsonrpc import NOTIFICATION, RESULT, get_object_at, make_id_key

_MAX_EVENT_TYPES = 100
_MAX_ANNOTATION_BYTES = 1024  # per event type


@dataclass(slots=True)
class _EventTypes:
    """State of a session."""

    annotations: dict[object, MirroredParameters] = field(default_factory=dict)  # by make_id_key(name)
    listed_at: float = 0.0
    changed_at: float = 0.0  # the latest notifications/events/list_changed


def parse_event_annotations(message: Message) -> dict[str, MirroredParameters]:
    """Return the annotations in an events/list result, by name, for the event types that have any."""
    annotations = {
        event_type["name"]: get_mirrored_parameters(get_object_at(event_type, "inputSchema"))
        for event_type in filter_objects(message.result.get("events"))
        if type(event_type.get("name")) is str
    }
    return {name: mirrored for name, mirrored in annotations.items() if mirrored.headers or mirrored.problem}


def get_event_annotations(request: Message) -> MirroredParameters | None:
    """Return the annotations of the event type in `params.name`. None if this client may have another definition."""
    exchange, state = request.exchange, request.session.state(_EventTypes)
    last_gap_at = request.session.last_gap_at
    if not is_same_client_since(exchange, state.listed_at) or (last_gap_at != NEVER and last_gap_at >= state.listed_at):
        return None
    if exchange.request.t < state.listed_at:
        return None
    return state.annotations.get(make_id_key(request.params.get("name")))


@track(on.message(sender=SERVER, kind=(RESULT, NOTIFICATION), method=on.OTHER), revisions=STATELESS_REVISIONS)
def _track_event_types(message: Message) -> None:
    if message.method == "notifications/events/list_changed":
        state = message.session.state(_EventTypes)
        state.annotations, state.changed_at = {}, message.t
    elif message.method == "events/list" and message.call is not None:
        state, request = message.session.state(_EventTypes), message.call.request
        if request.params.get("cursor") is None:
            state.annotations = {}
        state.listed_at = message.t
        if request.t < state.changed_at:  # the result may predate the change
            return
        for name, mirrored in parse_event_annotations(message).items():
            if (
                len(state.annotations) < _MAX_EVENT_TYPES
                and len(to_canonical_json(mirrored.headers)) <= _MAX_ANNOTATION_BYTES
            ):
                state.annotations[make_id_key(name)] = mirrored
