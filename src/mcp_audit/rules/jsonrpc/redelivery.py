"""Distinguishes new messages on a resumed stream from those that the server may have taken from its event store."""

from mcp_audit.rules import Message


def may_be_redelivered(message: Message) -> bool:
    """Return whether `message` is on a resumed stream and may be a copy of one sent on an earlier connection."""
    exchange, event = message.exchange, message.event
    if exchange.role != "resume":
        return False
    if event is None or event.record is None or event.earlier_record is not None or exchange.resumed_from is None:
        return True
    records, digest = event.record.stream.event_records, event.record.digest
    if records[0].index > 0:  # the original may have been evicted
        return True
    return any(record.digest == digest and record.exchange_id != exchange.id for record in records)


def may_be_backlog(message: Message) -> bool:
    """Return whether `message` may have been queued before its stream was resumed, so its send time is unknown."""
    exchange = message.exchange
    if exchange.role != "resume":
        return False
    return exchange.head is None or message.t - exchange.head.t <= exchange.context.deadlines.grace
