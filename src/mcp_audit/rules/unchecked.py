"""Requirements that have no rule, because the traffic cannot decide them without false positives."""

from typing import Final

UNCHECKED_REQUIREMENTS: Final[dict[str, str]] = {
    "fallback-keyed-to-error-code": (
        "Detection needs two runs of a client against different errors. In one run, a client that stops at an error "
        "is indistinguishable from a client that supports only 2026-07-28, which is valid."
    ),
    "network-ref-fetched": (
        "The fetch goes to another host, so it is not part of the MCP traffic, and a user may have enabled remote "
        "references."
    ),
    "stderr-treated-as-error": (
        "A client may end a session at any time, and the stdio traffic does not show that stderr output was the cause."
    ),
    "task-input-ignored": (
        "A client may keep polling an input_required task while its user considers the request, for any length of "
        "time. The traffic does not show whether the request was presented."
    ),
    "tool-failure-as-success": (
        "A result without isError whose text reads like an error may be the requested data, such as a line of a log."
    ),
    "tool-failure-as-protocol-error": (
        "A JSON-RPC error is correct for a fault of the server, and isError for a fault of the tool. The traffic does "
        "not show which occurred. Only errors for invalid arguments are checked."
    ),
    "unknown-tool-as-tool-error": (
        "The spec lists an unknown tool among the protocol errors, but the official Python SDK returns a result with "
        "isError, so a finding would flag healthy servers."
    ),
    "unknown-argument-ignored": (
        "A schema allows undeclared arguments by default, and a successful result does not show whether the tool used "
        "them."
    ),
    "fallback-stream-duplicated": (
        "A second HTTP+SSE stream after a rejected initialize is indistinguishable from that of a second client, or "
        "from a GET that only detects the transport."
    ),
    "personal-data-exposed": (
        "Names, addresses and internal details in logs, URLs and mirrored headers have no recognizable format. Only "
        "credentials, and e-mail addresses in elicitation URLs, are checked."
    ),
    "user-consent-skipped": (
        "Approval of tool calls, sampling and URLs happens in the host's interface, which is not part of the traffic."
    ),
    "app-sandbox-violated": (
        "The sandbox, the content security policy and the ui/ messages of the apps extension stay inside the host."
    ),
}
