"""The index of SSE events: the stream of each event ID, and the delivery position of each client."""

from mcp_audit.protocol.context import Context
from mcp_audit.protocol.model import Event, EventRecord, Exchange, Session, Stream
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS, make_id_key
from mcp_audit.wire.sse import Frame

_MAX_RECORDS_PER_STREAM = 2000
_MIN_RECORDS_PER_STREAM = 8  # for a stream that may continue
_MAX_COUNTER_ID_CHARS = 12
MAX_EVENT_ID_CHARS = 1024


class EventIndex:
    """Maps event IDs to EventRecords.

    A record is keyed by server, so that an event replayed to another session is detected. If two sessions use the same
    ID, the later record is keyed by session.
    """

    def __init__(self, context: Context) -> None:
        self._records: BoundedCache[EventRecord] = BoundedCache(context.limits.remembered, _trim_stream_records)

    def find_event(self, session: Session, event_id: str) -> EventRecord | None:
        """Return the record of the event of `session` that has `event_id`."""
        key = make_id_key(event_id)
        record = self._records.get((session.server.id, key))
        return (
            record if record and record.stream.session is session else self._records.get((session.serial_number, key))
        )

    def add_event(self, event: Event, stream: Stream, event_id: str) -> None:
        """Add a record for `event`, or mark `event` as a replay of an earlier event."""
        exchange, session = event.exchange, stream.session
        server, id_key = session.server, make_id_key(event_id)
        key = server.id, id_key
        digest = hash(event.frame.data or b"")
        label = ""
        if event.messages:
            first = event.messages[0]
            label = "response" if first.kind in RESPONSE_KINDS else first.method[:64]
        earlier = self._records.get(key)
        if earlier is not None and earlier.stream.session is not session:
            if (
                exchange.resumed_from
                and label
                and earlier.digest == digest
                and _is_from_other_session(earlier, session)
            ):
                event.earlier_record, event.is_replayed, event.owner_stream = earlier, True, earlier.stream
                return
            server.has_per_session_event_ids = (
                server.has_per_session_event_ids or exchange.role != "resume" or earlier.digest != digest
            )
            key = session.serial_number, id_key
            earlier = self._records.get(key)
        elif earlier is None and server.has_per_session_event_ids:
            earlier = self._records.get((session.serial_number, id_key))
        if earlier is not None:
            event.earlier_record = earlier
            if _is_same_event(earlier, exchange, stream, digest, label):
                event.record, event.is_replayed = earlier, True
                if earlier.stream is not stream and stream.kind != "unknown" and label:
                    event.owner_stream = earlier.stream
                return
            earlier.is_ambiguous = True
        elif exchange.resumed_from and label and (original := _find_replay_with_new_id(exchange, stream, digest)):
            event.record, event.earlier_record, event.is_replayed = original, original, True
            self._records.put(key, original)
            return
        records = stream.event_records
        index = records[-1].index + 1 if records else 0
        record = event.record = EventRecord(event_id, stream, index, digest, label, event.t, exchange.id)
        record.is_ambiguous = earlier is not None
        records.append(record)
        if len(records) > _MAX_RECORDS_PER_STREAM:
            del records[: _MAX_RECORDS_PER_STREAM // 2]
        self._records.put(key, record)

    def mark_delivered(self, exchange: Exchange, stream: Stream, frame: Frame, record: EventRecord | None) -> None:
        """Update the cursor and retry of `stream`, and `record`, after `frame` was delivered to the client."""
        if frame.retry is not None and frame.retry != stream.retry:
            stream.retry, stream.retry_at = frame.retry, exchange.context.now
        if frame.id is not None and not frame.is_truncated:
            stream.cursor = frame.id[: MAX_EVENT_ID_CHARS + 1] or None
            if frame.data:
                stream.data_cursor = stream.cursor
            if record is not None:
                if record.delivered_at is None:
                    record.delivered_at = exchange.context.now
                elif record.delivered_on_exchange_id != exchange.id:
                    record.repeat_count += 1
                record.delivered_on_exchange_id = exchange.id


def _trim_stream_records(record: EventRecord) -> bool:
    """Remove the evicted `record` and older records from their stream. Always allow the eviction.

    Otherwise long-lived streams would exceed the limit of the index, and finished streams would stay in reference
    cycles until a full garbage collection.
    """
    stream = record.stream
    if records := stream.event_records:
        is_finished = stream.kind == "post" and not (stream.calls or stream.resume_count or stream.connection)
        evicted_count = record.index + 1 - records[0].index
        if not is_finished:
            evicted_count = min(evicted_count, len(records) - _MIN_RECORDS_PER_STREAM)
        if evicted_count > 0:
            del records[:evicted_count]
    return True


def _is_from_other_session(record: EventRecord, session: Session) -> bool:
    """Return whether `record` provably belongs to a session other than `session`.

    Sessions with their own ID counters can produce equal events with equal IDs. The collision is known by the time of a
    response, but an early notification may be its first occurrence.
    """
    if len(record.id) <= _MAX_COUNTER_ID_CHARS and record.label != "response":
        return False
    other = record.stream.session
    return session.whole and other.whole and not session.server.has_per_session_event_ids


def _is_same_event(earlier: EventRecord, exchange: Exchange, stream: Stream, digest: int, label: str) -> bool:
    if earlier.stream is stream and not label:  # a block without a message may restate the stream's position
        return True
    if exchange.role != "resume":
        if stream.kind == "get" and earlier.stream.kind == "get":  # a new standalone stream may get the backlog
            return earlier.digest == digest
        return bool(label) and earlier.digest == digest and earlier.exchange_id != exchange.id
    if not label:
        return not earlier.label or stream.kind == "unknown"
    # An event store may serialize the JSON again, so a replay on the same stream need not be byte-identical.
    is_same_stream = earlier.stream is stream and earlier.exchange_id != exchange.id
    return earlier.digest == digest or (is_same_stream and earlier.label == label)


def _find_replay_with_new_id(exchange: Exchange, stream: Stream, digest: int) -> EventRecord | None:
    """Return the record after the cursor of `exchange` that has `digest`: an event replayed under a new ID."""
    assert exchange.resumed_from
    records = stream.event_records
    for record in records[max(0, exchange.resumed_from.index + 1 - records[0].index) :]:
        if record.t > exchange.request.t or record.exchange_id == exchange.id:
            break
        if record.digest == digest and record.delivered_on_exchange_id != exchange.id:
            return record
    return None
