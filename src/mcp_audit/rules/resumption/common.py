"""Constants and helpers shared by the resumption rules."""

from mcp_audit.protocol.model import Session, Stream
from mcp_audit.protocol.revisions import V2025_03, V2025_11, get_revisions_between

RESUMABLE_REVISIONS = get_revisions_between(V2025_03, V2025_11)
SENDING_SPEC = "2025-11-25/basic/transports#sending-messages-to-the-server"
RESUMING_SPEC = "2025-11-25/basic/transports#resumability-and-redelivery"
RECEIVING_SPEC = "2026-07-28/basic/transports/streamable-http#receiving-messages"
# Rules whose violation means that the client cannot use the server's response.
UNUSABLE_RESPONSE_RULE_IDS = (
    "message-not-json",
    "envelope-invalid",
    "response-id-unknown",
    "error-id-missing",
    "replay-from-other-stream",
    "replay-from-other-session",
)
INVALID_RESPONSE_RULE_IDS = ("sse-stream-broken", *UNUSABLE_RESPONSE_RULE_IDS)


def is_awaiting_resume(stream: Stream) -> bool:
    """Return whether `stream` has a cursor and a pending call, and was not disconnected by the client."""
    if (
        stream.connection is not None
        or stream.cursor is None
        or stream.last_end is None
        or stream.last_end.ended_by == "client"
    ):
        return False
    return any(call.cancelled_at is None and stream.session.last_gap_at < call.request.t for call in stream.calls)


def find_streams_awaiting_resume(session: Session) -> list[Stream]:
    return [call.stream for call in session.calls.values() if call.stream and is_awaiting_resume(call.stream)]


def get_retry_seconds(stream: Stream) -> float:
    return (stream.retry or 0) / 1000
