"""The `[limits]` and `[deadlines]` tables. Field names are TOML keys, and docs/settings.md shows the comments."""

from dataclasses import dataclass

# A stream may run for weeks, so its total size has no limit. The ratio of decoded to encoded bytes has.
MAX_DECOMPRESSION_RATIO = 200


@dataclass(frozen=True, slots=True)
class Limits:
    """Past a limit the bytes still pass. What was skipped is counted, and what was evicted is unknown."""

    message_bytes: int = 64 << 20  # the size of one message or SSE event, after decompression
    depth: int = 128  # the nesting of arrays and objects in one message
    sessions: int = 10_000  # the most recently active sessions are kept, and any with an open call or stream
    open_calls: int = 10_000  # calls that have no response yet
    open_call_bytes: int = 128 << 20  # the total size of the requests of those calls
    remembered: int = 60_000  # entries in each cache: event IDs, request IDs, and the state of rules
    in_flight_bytes: int = 256 << 20  # the total size of the large messages that are passing through a proxy
    queue_bytes: int = 128 << 20  # observations that wait for the audit process; each counts 2 KiB plus its payload
    result_tokens: int = 25_000  # a larger tool result or listing gets advice; a token counts as 4 characters
    growth: int = MAX_DECOMPRESSION_RATIO  # the decompression ratio of a stream, after its first `message_bytes`


@dataclass(frozen=True, slots=True)
class Deadlines:
    """In seconds. The spec sets none of these."""

    response: float = 120.0  # for a response, from the last activity of the call
    reconnect: float = 10.0  # for a client to resume a broken stream, in addition to the `retry` that it received
    grace: float = 2.0  # for a stream to close after its response, or for a cancellation to take effect
    race: float = 0.25  # within this interval, messages on different connections may have crossed
    silence: float = 3.0  # after a fault, a client that is inactive for this long counts as hung
