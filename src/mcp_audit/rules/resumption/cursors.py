"""Event IDs: the server keeps them unique, and the client sends back the correct ID."""

from mcp_audit.protocol.model import EventRecord, Stream
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.rules import (
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Event,
    Exchange,
    Later,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.resumption.common import (
    RESUMABLE_REVISIONS,
    RESUMING_SPEC,
    find_streams_awaiting_resume,
    get_retry_seconds,
)
from mcp_audit.rules.traits import EndTrait, EventTrait
from mcp_audit.wire.headers import LAST_EVENT_ID_HEADER, SSE
from mcp_audit.wire.jsonrpc import make_id_key

# The proxy delays a cut after the last byte, so the client has read what was delivered this long before it.
_PROXY_CUT_MARGIN_SECONDS = 0.02


@rule(
    "event-id-reused",
    MUST,
    SERVER,
    on.event(position=("first", "known")),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=RESUMING_SPEC,
)
@fails_only_if(EventTrait.KNOWN_ID)
def check_event_id_reused(event: Event) -> Verdict:
    """An event ID identifies one event in its session, whichever stream it is on.

    Why: `Last-Event-ID` is the only identifier in a resume. If two events share it, the server may replay the wrong
    stream.

    Fix: Put the stream's identity in the ID, such as `<stream>-<counter>`, or count across the whole session.

    Legal: The same event replayed, events without an `id` line, other sessions, and a priming event that repeats the
    cursor.
    """
    earlier_record, exchange = event.earlier_record, event.exchange
    if event.record is None or not exchange.session.has_single_client:
        return None
    if earlier_record is None or event.is_replayed:
        return OK
    stream_name = "this stream" if earlier_record.stream is exchange.stream else earlier_record.stream.name
    return Violation(f"The event ID {show(earlier_record.id)} had already been used on {stream_name}.", earlier_record)


@track(on.end(status=200, media=SSE))
@applies_only_if(EndTrait.TRUNCATED)
def _track_truncated_event(exchange: Exchange) -> None:
    if exchange.truncated_frame is not None and exchange.truncated_frame.id:
        exchange.context.rule_cache.put(
            ("truncated event", exchange.session.serial_number, make_id_key(exchange.truncated_frame.id)), True
        )


@rule(
    "last-event-id-wrong",
    SHOULD,
    CLIENT,
    on.request(role="resume"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=RESUMING_SPEC,
    despite_faults=True,
)
def check_last_event_id_wrong(exchange: Exchange) -> Verdict:
    """`Last-Event-ID` is the ID of the last complete event that the client received on that stream.

    Why: An older ID makes the server repeat events, and a newer one makes it skip some.

    Fix: Keep one cursor for each stream, and advance it whenever an event is dispatched, also on resumed streams.

    Legal: Events still in flight at an abrupt cut, and a cursor from before the capture started.
    """
    origin, stream, session = exchange.resumed_from, exchange.stream, exchange.session
    sent_id = exchange.request.headers[LAST_EVENT_ID_HEADER]
    if stream is None or not session.has_single_client:
        return None
    truncated_message = f"The client resumed from event {show(sent_id)}, which it had not received completely."
    if origin is None:
        return (
            Violation(truncated_message)
            if exchange.context.rule_cache.get(("truncated event", session.serial_number, make_id_key(sent_id)))
            else None
        )
    newest_read = _find_newest_read_record(exchange, origin)
    if stream.cursor in (sent_id, origin.id) or stream.data_cursor in (sent_id, origin.id):
        return _check_cursor_of_other_stream(exchange, stream) or OK
    if stream.last_end is None or stream.cursor is None or not session.is_timed or session.is_altered:
        return None
    if origin.delivered_at is None:
        return Violation(truncated_message, origin) if session.whole else None
    if newest_read is None or newest_read.index <= origin.index:
        return None
    message = f"The client resumed from event {show(sent_id)}, although it had received {show(newest_read.id)} since."
    return Violation(message, origin, newest_read)


def _find_newest_read_record(resume: Exchange, origin: EventRecord) -> EventRecord | None:
    """Return the newest record that the client has provably read. An abrupt end may discard the last events."""
    stream, cache, key = origin.stream, resume.context.rule_cache, ("surely read", origin.stream.id)
    previous_resume_id, previous_at, newest_read = cache.get(key) or (None, 0.0, None)
    last_end = stream.last_end
    if last_end is not None and (previous_resume_id is not None or stream.resume_count == 1):
        is_orderly = last_end.is_clean and last_end.ended_by in ("server", "proxy")
        for record in reversed(stream.event_records):
            if record.index <= max(origin.index, newest_read.index if newest_read else 0):
                break
            if (
                not record.label
                or record.delivered_at is None
                or previous_resume_id not in (None, record.delivered_on_exchange_id)
            ):
                continue
            is_redelivery_before_cut = (
                last_end.ended_by == "proxy" and record.delivered_on_exchange_id != origin.delivered_on_exchange_id
            )
            margin = _PROXY_CUT_MARGIN_SECONDS if is_redelivery_before_cut else resume.context.deadlines.race
            if is_orderly or last_end.t - max(record.delivered_at, previous_at) > margin:
                newest_read = record
    cache.put(key, (resume.id, resume.request.t, newest_read))
    return newest_read


def _check_cursor_of_other_stream(exchange: Exchange, finished_stream: Stream) -> Later | None:
    """Detect a client that shares a cursor across streams, and resumes `finished_stream` instead of another."""
    is_completed = (
        exchange.resumed_from is not None and exchange.resumed_from.label == "response" and not finished_stream.calls
    )
    if (
        finished_stream.kind != "post"
        or not is_completed
        or not (disconnected := find_streams_awaiting_resume(exchange.session))
    ):
        return None
    stream, resume_count = disconnected[0], disconnected[0].resume_count
    violation = Violation(
        f"The stream of {show(stream.method)} disconnected after event {show(stream.cursor)}, "
        f"but the client resumed from {show(finished_stream.cursor)}, the end of a finished stream.",
        exchange.resumed_from,
        withdraw_if=lambda: stream.resume_count > resume_count,
    )
    exchange.context.rule_cache.put(("invalid resume attempt", stream.id), True)
    delay_seconds = get_retry_seconds(stream) + exchange.context.deadlines.grace
    return Later(delay_seconds, lambda: None if stream.resume_count > resume_count else violation, at_stop=True)
