"""Rebuilding an event stream from `_eventSourceMessages`, which Chrome saves in place of the response body."""

import math

from mcp_audit.capture.har_model import EventSourceMessage
from mcp_audit.wire.unaudited import UnauditedReason

EVENTS_ONLY = UnauditedReason.FILE_EVENTS_ONLY
NO_EVENT_DATA = "the HAR is sanitized, so its events have no data; export it with sensitive data"


def encode_events(messages: list[EventSourceMessage], last_event_id: str) -> list[tuple[float, bytes]]:
    """Return the timestamp and bytes of each event, up to the first event without data.

    last_event_id: the request's Last-Event-ID. Chrome repeats the last ID on events that had no `id` field.
    """
    events = []
    for message in messages:
        if not isinstance(message.data, str):
            break
        lines = [f"event: {message.event_name}"] if message.event_name else []
        if message.event_id and message.event_id != last_event_id:
            lines.append(f"id: {message.event_id}")
            last_event_id = message.event_id
        lines += [f"data: {line}" for line in message.data.split("\n")]
        # startedDateTime is truncated to milliseconds. Do the same, or a request could precede its cause.
        timestamp = math.floor(message.time * 1000) / 1000
        events.append((timestamp, "\n".join([*lines, "", ""]).encode(errors="replace")))
    return events
