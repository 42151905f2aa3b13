"""Rules for negotiating a revision and conforming to it."""

import re
from dataclasses import dataclass

from mcp_audit.config.severity import Severity
from mcp_audit.protocol.revisions import (
    HANDSHAKE_REVISIONS,
    V2024_11,
    V2025_03,
    V2025_06,
    V2025_11,
    V2026_07,
    get_known_revision,
)
from mcp_audit.rules import (
    ADVICE,
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Exchange,
    Later,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
)
from mcp_audit.rules.http.predicates import ACCESS_CONTROL_STATUSES, is_client_identified, is_client_provoked
from mcp_audit.rules.jsonrpc.history import MALFORMED_MESSAGE_RULES
from mcp_audit.rules.legacy_sse.endpoint import get_latest_legacy_session
from mcp_audit.rules.lifecycle.handshake import Handshake
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.traits import SessionTrait
from mcp_audit.wire.headers import SESSION_ID_HEADER
from mcp_audit.wire.jsonrpc import get_object_at

# The prose of 2025-03-26 and before only recommends conforming to what was negotiated.
EARLY_REVISION_SEVERITIES: dict[str, Severity] = dict.fromkeys((V2024_11, V2025_03), SHOULD)

_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_STATELESS_REJECTION_CODES = (-32020, -32021, -32022, -32601)
# An error text that matches both indicates that the client lacks a capability that the server requires.
_CAPABILITY_PATTERN = re.compile(r"capabilit|sampling|elicitation|\broots\b|extension")
_REQUIREMENT_PATTERN = re.compile(
    r"requir|\bmust\b|\bneed|missing|\black|insufficient|negotiat|(not|n't) (support|declare)"
)
_FIRST_REVISIONS = {
    "elicitation/create": V2025_06,
    "notifications/elicitation/complete": V2025_11,
    "notifications/tasks/status": V2025_11,
    **dict.fromkeys(("tasks/cancel", "tasks/get", "tasks/list", "tasks/result"), V2025_11),
    "subscriptions/listen": V2026_07,
    "notifications/subscriptions/acknowledged": V2026_07,
}


@rule(
    "initialize-rejected",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=("result", "error"), method="initialize"),
    revisions=HANDSHAKE_REVISIONS,
    spec="2025-11-25/basic/lifecycle#initialization",
)
def check_initialize_rejected(message: Message) -> Verdict:
    """A well-formed `initialize` gets a result.

    Why: No client can use the server. If the version is the cause, a counter-offer would have let the client decide.

    Fix: Respond with the requested version or, failing that, the latest that the server supports. Give each handshake a
    session of its own.

    Legal: A server that supports only 2026-07-28, a rejection of the caller or of a client that lacks a required
    capability, an HTTP+SSE URL, and a second `initialize` in one session. An error about the version is only advice,
    since the spec shows one.
    """
    if message.kind == "result":
        return OK
    if message.call is None or message.exchange.status >= 300:
        return None
    return _check_rejection(message.call.exchange, message)


@check_initialize_rejected.register_check(on.end(role="initialize", status=(400, 500)))
def _check_http_status(exchange: Exchange) -> Verdict:
    if exchange.status == 400 and not exchange.error:  # a possible response from the URL of an HTTP+SSE server
        return None
    verdict = _check_rejection(exchange, exchange.response_messages[0] if exchange.response_messages else None)

    def check_deferred() -> Verdict:
        legacy_session = get_latest_legacy_session(exchange)
        return None if legacy_session and legacy_session.started_at >= exchange.request.t else verdict

    return Later(exchange.context.deadlines.grace, check_deferred, at_stop=True) if verdict else None


def _check_rejection(exchange: Exchange, response: Message | None) -> Verdict:
    if exchange.violated_rule_ids or is_client_provoked(exchange) or exchange.status in ACCESS_CONTROL_STATUSES:
        return None
    if exchange.session.negotiated_at is not None or SESSION_ID_HEADER in exchange.request.headers:
        return None
    if response is None or not response.error:
        return Violation(f"`initialize` got HTTP {exchange.status}.")
    error = response.error
    error_text = f"{error.get('message')} {error.get('data')}".lower()
    if (
        exchange.server.is_stateless
        or error.get("code") in _STATELESS_REJECTION_CODES
        or V2026_07 in error_text
        or "_meta" in error_text
    ):
        return None
    if _CAPABILITY_PATTERN.search(error_text) and _REQUIREMENT_PATTERN.search(error_text):
        return None
    text = f"`initialize` got the error {show(error.get('code'))}, {show(error.get('message'))}."
    is_version_error = "version" in error_text or "supported" in get_object_at(error, "data")
    return Violation(text, exchange, severity=ADVICE if is_version_error else None)


@dataclass(slots=True)
class _VersionOffer:
    invalid_version: str | None = None  # a delivered version that no client can support


@rule(
    "unsupported-version-continued",
    SHOULD,
    CLIENT,
    on.message(sender=CLIENT, kind=("request", "notification")),
    revisions=(*HANDSHAKE_REVISIONS, None),
    spec="2025-11-25/basic/lifecycle#version-negotiation",
    despite_faults=True,
)
@applies_only_if(SessionTrait.INVALID_VERSION_OFFERED)
def check_unsupported_version_continued(message: Message) -> Verdict:
    """A client that is offered a version it does not support disconnects.

    Why: The two sides then use different protocols, and fail later in ways that are hard to trace.

    Fix: Check the result's `protocolVersion` against the versions that the client implements.

    Legal: A published version, older or newer, a DELETE to clean up, and a new `initialize`.
    """
    offer = message.exchange.session.state(_VersionOffer)
    version = offer.invalid_version
    if version is None or message.exchange.is_stateless or not is_client_identified(message.exchange):
        return None
    offer.invalid_version = None
    if message.method == "initialize":
        return OK
    return Violation(f"The client was offered the version {show(version)}, and then sent {show(message.method)}.")


@check_unsupported_version_continued.register_check(on.delivered_message(kind="result", method="initialize"))
def _check_delivered_version(message: Message) -> Verdict:
    """Check the delivered version. A version that a fault substituted is invalid even if it has the form of a date."""
    version = message.result.get("protocolVersion")
    return _check_offered_version(
        message,
        is_fabricated=message.session.version not in (None, version) or not _DATE_PATTERN.fullmatch(str(version)),
    )


@check_unsupported_version_continued.register_check(on.message(sender=SERVER, kind="result", method="initialize"))
def _check_sent_version(message: Message) -> Verdict:
    if message.exchange.is_faulted:
        return None
    return _check_offered_version(
        message, is_fabricated=not _DATE_PATTERN.search(str(message.result.get("protocolVersion")))
    )


def _check_offered_version(message: Message, is_fabricated: bool) -> Verdict:
    version, offer = message.result.get("protocolVersion"), message.session.state(_VersionOffer)
    known_version = (
        get_known_revision(version) or version == "2024-10-07"
    )  # a draft that the TypeScript SDK still accepts
    if (
        type(version) is not str
        or known_version
        or not is_fabricated
        or not message.session.state(Handshake).requested_revision
    ):
        offer.invalid_version = None
        return None
    offer.invalid_version = version[:64]
    message.session.traits |= SessionTrait.INVALID_VERSION_OFFERED
    return Later(
        message.exchange.context.deadlines.silence, lambda: OK if offer.invalid_version else None, at_stop=True
    )


@rule(
    "method-not-in-revision",
    MUST,
    None,
    on.message(kind=("request", "notification"), method=_FIRST_REVISIONS.keys()),
    revisions=HANDSHAKE_REVISIONS,
    severities=EARLY_REVISION_SEVERITIES,
    spec="2025-11-25/basic/lifecycle#operation",
    unless=MALFORMED_MESSAGE_RULES,
)
def check_method_not_in_revision(message: Message) -> Verdict:
    """A party sends only the standard methods that the negotiated revision has.

    Why: A peer that implements just that revision does not know the method.

    Fix: Check the session's version before using a newer feature.

    Legal: `server/discover`, vendors' own methods, and extra fields from newer revisions.
    """
    session, first_revision = message.session, _FIRST_REVISIONS[message.method]
    if session.revision is None or session.is_altered or not is_client_identified(message.exchange):
        return None
    if session.revision >= first_revision:
        return OK
    text = f"{show(message.method)} was introduced in {first_revision}, but the session negotiated {session.revision}."
    return Violation(text, group=message.method)
