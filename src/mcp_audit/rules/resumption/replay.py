"""Rules on the events that the server delivers on a resumed stream."""

from mcp_audit.protocol.model import EventRecord
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.rules import ADVICE, MUST, OK, SERVER, Event, Exchange, Later, Verdict, Violation, on, rule, show
from mcp_audit.rules.resumption.common import RESUMABLE_REVISIONS, RESUMING_SPEC
from mcp_audit.wire.headers import SSE

_FOREIGN_REPLAY_RULE_IDS = ["replay-from-other-stream", "replay-from-other-session"]


@rule(
    "replay-from-other-session",
    MUST,
    SERVER,
    on.event(role="resume"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=RESUMING_SPEC,
)
def check_replay_from_other_session(event: Event) -> Verdict:
    """A resumed stream delivers no event of another session.

    Why: One user receives another user's data.

    Fix: Key the event store by session as well as by stream. Request IDs, which often name streams, repeat across
    sessions.

    Legal: Equal events and equal counters that each session generated independently.
    """
    if event.exchange.resumed_from is None or not event.messages:
        return None
    if event.owner_stream is None or event.owner_stream.session is event.exchange.session:
        return OK
    return Violation(
        f"A resume delivered event {show(event.frame.id)}, which was sent in another session.", event.earlier_record
    )


@rule(
    "replay-from-other-stream",
    MUST,
    SERVER,
    on.event(role="resume"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=RESUMING_SPEC,
    unless=["replay-from-other-session"],
)
def check_replay_from_other_stream(event: Event) -> Verdict:
    """A resumed stream delivers only its own messages.

    Why: The client gets another call's progress or response, twice or in place of its own.

    Fix: Store each event with its stream, find the stream from `Last-Event-ID`, and replay that stream alone.

    Legal: Progress on a resumed standalone stream, and an unobserved cursor. A new message on the wrong stream is not a
    replay: the routing rules report it.
    """
    exchange, owner_stream, stream = event.exchange, event.owner_stream, event.exchange.stream
    if exchange.resumed_from is None or stream is None or not event.messages or not exchange.session.has_single_client:
        return None
    if owner_stream is None or owner_stream.kind == stream.kind == "get":  # standalone streams may share one backlog
        return OK
    if owner_stream.session is not exchange.session or owner_stream.kind == "unknown":
        return None
    message = f"A resume of {stream.name} delivered a message of {owner_stream.name}."
    return Violation(message, exchange.resumed_from, event.earlier_record)


def _find_skipped_records(exchange: Exchange, after_index: int, before_index: float) -> list[EventRecord]:
    """Return the records between `after_index` and `before_index` that were not sent again on `exchange`."""
    assert exchange.resumed_from
    records = exchange.resumed_from.stream.event_records
    first_index = records[0].index
    between = records[
        max(0, after_index + 1 - first_index) : max(0, int(min(before_index - first_index, len(records))))
    ]
    return [record for record in between if record.label and record.sent_on_exchange_id != exchange.id]


@rule(
    "replay-event-lost",
    ADVICE,
    SERVER,
    on.event(role="resume"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=RESUMING_SPEC,
    unless=_FOREIGN_REPLAY_RULE_IDS,
)
def check_replay_event_lost(event: Event) -> Verdict:
    """A resume replays, in order, every message that the stream carried after the cursor.

    Why: The client loses messages and cannot detect the loss.

    Fix: Store each event before sending it, and replay all that follow `Last-Event-ID` before any new one.

    Legal: Priming events that are not replayed, gaps in numeric IDs, a slow replay, and a rejected resume.
    """
    exchange, record = event.exchange, event.record
    if exchange.resumed_from is None or record is None or not record.label or record.stream is not exchange.stream:
        return None
    key, cache = ("replayed up to", exchange.id), exchange.context.rule_cache
    replayed_index = max(cache.get(key) or 0, exchange.resumed_from.index)
    cache.put(key, max(replayed_index, record.index))
    if skipped := _find_skipped_records(exchange, replayed_index, record.index):
        skipped_ids = ", ".join(show(skipped_record.id) for skipped_record in skipped[:3])
        return Violation(f"A resume advanced to event {show(record.id)} without replaying {skipped_ids}.", *skipped[:3])
    return OK if event.is_replayed else None


@check_replay_event_lost.register_check(on.head(role="resume", status=200, media=SSE))
def _check_empty_replay(exchange: Exchange) -> Verdict:
    origin, grace = exchange.resumed_from, exchange.context.deadlines.grace
    if origin is None or not (expected_records := _find_skipped_records(exchange, origin.index, float("inf"))):
        return None

    def evaluate() -> Verdict:
        server_end, cache = exchange.server_end, exchange.context.rule_cache
        had_time_to_replay = server_end is None or (
            server_end.ended_by == "server" and server_end.is_clean and not origin.stream.connection
        )
        if not had_time_to_replay or exchange.has_gap or cache.get(("replayed up to", exchange.id)) is not None:
            return None
        if not exchange.session.is_timed or expected_records[0].delivered_at is not None:
            return None
        first_record = expected_records[0]
        message = f"A resume was accepted, but event {show(first_record.id)} was not replayed."
        return Violation(message, *expected_records[:3], withdraw_if=lambda: first_record.delivered_at is not None)

    return Later(grace, evaluate)


@rule(
    "replay-event-duplicated",
    ADVICE,
    SERVER,
    on.event(role="resume", position="known"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=RESUMING_SPEC,
    unless=_FOREIGN_REPLAY_RULE_IDS,
)
def check_replay_event_duplicated(event: Event) -> Verdict:
    """A resume replays only what follows the cursor, and each event once.

    Why: The client handles a message twice.

    Fix: Replay the events after `Last-Event-ID`, not from it, and switch to the live stream without overlap.

    Legal: A client that sent an older cursor, an event that was never delivered to it, and a priming event that repeats
    the cursor.
    """
    exchange, record, origin = event.exchange, event.record, event.exchange.resumed_from
    if (
        origin is None
        or record is None
        or not event.is_replayed
        or not event.messages
        or record.stream is not origin.stream
    ):
        return None
    if record.index <= origin.index and record.delivered_at is not None:
        return Violation(
            f"A resume from event {show(origin.id)} replayed {show(record.id)}, which is no newer.", origin
        )
    if record.sent_on_exchange_id == exchange.id:
        return Violation(f"A resume delivered event {show(record.id)} twice.", record)
    return OK
