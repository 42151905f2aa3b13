"""Why traffic passed without being audited. The codes are keys in the JSON report and a metric label."""

from enum import StrEnum


class UnauditedReason(StrEnum):
    description: str

    def __new__(cls, code: str, description: str = "") -> UnauditedReason:
        member = str.__new__(cls, code)
        member._value_, member.description = code, description
        return member

    IN_FLIGHT_LIMIT = "in-flight-limit", "the large messages in flight exceeded limits.in_flight_bytes"
    QUEUE_FULL = "queue-full", "the queue of the audit process exceeded limits.queue_bytes"
    AUDIT_PROCESS_DOWN = "audit-process-down", "the audit process was down"
    REQUEST_INCOMPLETE = "request-incomplete", "a large request ended before its body was complete"
    FLOW_NOT_FOUND = "flow-not-found", "the HTTP stream of a flow was not found in mitmproxy"
    RESPONSE_NOT_FOLLOWED = "response-not-followed", "a request without MCP headers got a response over 256 KiB"
    MESSAGE_SIZE_LIMIT = "message-size-limit", "a message exceeded limits.message_bytes"
    MESSAGE_DEPTH_LIMIT = "message-depth-limit", "a message exceeded limits.depth"
    MESSAGE_VALUE_LIMIT = "message-value-limit", "a message has more JSON values than the limit"
    BATCH_LIMIT = "batch-limit", "a batch has more messages than the limit"
    EVENT_ID_LIMIT = "event-id-limit", "an event ID is longer than the limit"
    URL_LIMIT = "url-limit", "a request's URL and session ID are longer than the limit"
    DECOMPRESSION_LIMIT = "decompression-limit", "a compressed body exceeded limits.message_bytes or limits.growth"
    OPEN_CALL_LIMIT = "open-call-limit", "the oldest open calls were evicted at limits.open_calls"
    DEFERRED_CHECK_LIMIT = "deferred-check-limit", "more checks were deferred than the limit"
    FAULT_LIMIT = "fault-limit", "more faults awaited their outcome than the limit"
    PROBE_RESPONSE_LIMIT = "probe-response-limit", "a response is larger than the probe reads"
    ENCODING_UNKNOWN = "encoding-unknown", "a body has an unknown Content-Encoding"
    ENCODING_INVALID = "encoding-invalid", "a body is not valid in its Content-Encoding"
    URL_INVALID = "url-invalid", "a request's URL could not be parsed"
    REQUEST_BODY_MISSING = "request-body-missing", "a request's body could not be seen"
    REQUEST_UNCLASSIFIED = "request-unclassified", "a request that may be MCP had no readable body"
    RESPONSE_STREAM_UNREADABLE = (
        "response-stream-unreadable",
        "the stream that would carry a response could not be read",
    )
    SCHEMA_UNSUPPORTED = (
        "schema-unsupported",
        "a value was not checked, because its schema is too complex or has an unsupported reference",
    )
    FILE_BODY_MISSING = "file-body-missing", "the file does not hold a response's body"
    FILE_BODY_PARTIAL = "file-body-partial", "the file holds only part of a response's body"
    FILE_RESPONSE_MISSING = (
        "file-response-missing",
        "the file holds no response to a request, and does not say who gave up",
    )
    FILE_EVENTS_ONLY = (
        "file-events-only",
        "the file holds a stream's events, but not its comments, its retry fields or its end",
    )
    FILE_TRUNCATED = "file-truncated", "a file ends while an exchange is open"
    INTERNAL_ERROR = "internal-error", "an internal error"


# Files written by 0.1.0 have a sentence instead of a code. These are the ones that differ from today's description.
_CODES_BY_SENTENCE = {reason.description: reason for reason in UnauditedReason} | {
    "a message is larger than the size limit": UnauditedReason.MESSAGE_SIZE_LIMIT,
    "a compressed body grows past the size limit": UnauditedReason.DECOMPRESSION_LIMIT,
    "a reply is longer than the probe reads": UnauditedReason.PROBE_RESPONSE_LIMIT,
    "more bytes were in flight than the limit": UnauditedReason.IN_FLIGHT_LIMIT,
}


def migrate_reason(stored: str) -> str:
    """Return the code for a reason that a recording or a HAR file has stored."""
    if stored.startswith("a body is not valid "):
        return UnauditedReason.ENCODING_INVALID
    return _CODES_BY_SENTENCE.get(stored, stored)


def describe_reason(code: str) -> str:
    """Return the description of `code`, or `code` itself if this release does not know it."""
    return UnauditedReason(code).description if code in UnauditedReason else code
