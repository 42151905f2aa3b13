"""Names an integer request ID that JavaScript cannot represent as the likely cause of a failed call."""

from mcp_audit.rules.rule import Violation

_MAX_SAFE_INTEGER = 2**53 - 1
_SOURCE = "https://github.com/kcaldas/genie/pull/14"


def explain_unsafe_id(violation: Violation, request_id: object) -> Violation:
    """Return `violation`, with the cause and its fix added if `request_id` is outside JavaScript's safe integers.

    Such an ID is valid, and works with peers in other languages, so it is no finding by itself.
    """
    if type(request_id) is int and abs(request_id) > _MAX_SAFE_INTEGER:
        violation.message += (
            " The request's id exceeds 2^53 - 1 in magnitude: JavaScript can round it, and the TypeScript SDK"
            " rejects the request."
        )
        violation.fix = "Make the caller number its requests from 1, or send the ID as a string."
        violation.spec = _SOURCE
        violation.group = "unsafe id"
    return violation
