"""The intents of probe requests. A rule uses an intent only if the traffic does not show the request's purpose."""

from typing import Final

PLAIN: Final = "plain"  # a request that any conforming client might send
DISCOVERY: Final = "discovery"  # valid, but in a revision or transport that the server need not support
CONCURRENT: Final = "concurrent"  # valid, sent concurrently, and successful when sent alone
UNUSUAL: Final = "odd"  # atypical in a way that the traffic shows

NO_SESSION: Final = "no-session"  # from a client that never initialized
ENDED_SESSION: Final = "ended-session"
UNKNOWN_SESSION: Final = "unknown-session"  # an ID in the server's own format that it never issued
UNKNOWN_EVENT: Final = "unknown-event"
UNKNOWN_METHOD: Final = "unknown-method"
UNKNOWN_NAME: Final = "unknown-name"  # no such resource, prompt, task or cursor
MISSING_ARGUMENT: Final = "missing-argument"  # of a prompt
VALID_HEADERS: Final = "valid-headers"  # in an atypical but valid encoding
WRONG_PARAM: Final = "wrong-param"  # a required Mcp-Param header is missing or differs from the body
OLD_HEADERS: Final = "old-headers"  # a 2026-07-28 request with Mcp-Session-Id and Last-Event-ID
AFTER_MALFORMED: Final = "after-malformed"  # valid, and sent on stdio after lines that are not JSON-RPC
AFTER_BATCH: Final = "after-batch"  # on stdio, a request of the preceding batch, sent singly
BAD_TOKEN: Final = "bad-token"  # an invalid or missing token on a request that requires one

# A call that is known to ask for input, and its retries.
NO_CAPABILITY: Final = "no-capability"
TAMPERED_STATE: Final = "tampered-state"
EXTRA_INPUT: Final = "extra-input"
MISSING_INPUT: Final = "missing-input"
MALFORMED_INPUT: Final = "malformed-input"
