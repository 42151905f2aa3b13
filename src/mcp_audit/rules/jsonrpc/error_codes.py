"""The error codes that 2026-07-28 reserves."""

from mcp_audit.protocol.extension_methods import EVENTS_ERROR_CODES
from mcp_audit.protocol.revisions import META_PREFIX, STDIO, V2026_07
from mcp_audit.rules import MUST, OK, SHOULD, Message, Verdict, Violation, on, rule
from mcp_audit.rules.jsonrpc.envelopes import is_integer
from mcp_audit.rules.stateless.extensions import EVENTS_EXTENSION, server_declares_extension
from mcp_audit.wire.error_codes import HEADER_MISMATCH, RESOURCE_NOT_FOUND
from mcp_audit.wire.jsonrpc import get_object_at

_SPEC = "2026-07-28/basic/index#error-codes"
_UNASSIGNED_CODES = range(-32099, -32022)
_LEGACY_CODES = range(-32019, -32002)  # without -32000 and -32001, which the official SDKs have always used


def _uses_events_extension(response: Message) -> bool:
    """Return whether `response` belongs to an events/* request, or either party declared the events extension."""
    calls = (response.call,) if response.call else response.exchange.calls
    return server_declares_extension(response, EVENTS_EXTENSION) or any(
        call.method.startswith("events/")
        or EVENTS_EXTENSION in get_object_at(call.request.meta, META_PREFIX + "clientCapabilities", "extensions")
        for call in calls
    )


@rule(
    "error-code-reserved",
    MUST,
    None,
    on.message(kind="error"),
    revisions=[V2026_07],
    spec=_SPEC,
)
def check_error_code_reserved(message: Message) -> Verdict:
    """Codes from -32099 to -32020 are used only as the spec defines them, and -32002 not at all.

    Why: Clients act on these codes, and later revisions will give meanings to more of them.

    Fix: Use -32602 for a resource that is not found, and codes outside -32768 to -32000 for errors of your own.

    Legal: -32027 to -32023 where the events extension is in use, exchanges in an older revision, and an older server's
    rejection of a stateless request.
    """
    code = message.error.get("code")
    if code is None or not is_integer(code):
        return None
    if code in EVENTS_ERROR_CODES and _uses_events_extension(message):
        return OK
    if code == RESOURCE_NOT_FOUND or code in _UNASSIGNED_CODES:
        return Violation(f"An error has the code {code}, which 2026-07-28 reserves.", group=str(code))
    if code == HEADER_MISMATCH and message.session.transport == STDIO:
        return Violation(
            f"An error has the code {code}, which is for HTTP headers, on stdio.",
            group=str(code),
            fix="Use -32602 for invalid parameters: stdio has no headers.",
        )
    return OK


@rule("error-code-legacy-range", SHOULD, None, on.message(kind="error"), revisions=[V2026_07], spec=_SPEC)
def check_error_code_legacy_range(message: Message) -> Verdict:
    """Errors do not use the codes from -32019 to -32000.

    Why: Implementations have given these codes different meanings, so a client cannot rely on them.

    Fix: Use a standard code, or one outside -32768 to -32000.

    Legal: -32000 and -32001, which the official SDKs already used, and an older server's rejection of a stateless
    request.
    """
    code = message.error.get("code")
    if not is_integer(code):
        return None
    return Violation(f"An error has the code {code}, from the legacy range.") if code in _LEGACY_CODES else OK
