"""Rules that check whether a payload is a valid JSON-RPC message."""

from typing import Any

from mcp_audit.protocol.extension_methods import is_extension_notification
from mcp_audit.protocol.model import Exchange
from mcp_audit.protocol.revisions import (
    HTTP,
    LEGACY_SSE,
    NOTIFICATION_METHODS,
    REQUEST_METHODS,
    STDIO,
    V2025_03,
    V2025_06,
    get_revisions_between,
)
from mcp_audit.rules import ANY_REVISION, CLIENT, MUST, OK, Message, Payload, Verdict, Violation, on, rule, show
from mcp_audit.rules.http.predicates import ACCESS_CONTROL_STATUSES
from mcp_audit.rules.jsonrpc.history import record_invalid_message
from mcp_audit.rules.preconditions import fails_only_if
from mcp_audit.rules.stateless.extensions import EXTENSION_METHODS
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.headers import JSON, parse_media_type
from mcp_audit.wire.jsonrpc import ERROR, INVALID, NOTIFICATION, REQUEST, RESPONSE_KINDS, RESULT

_MESSAGES_SPEC = "2026-07-28/basic/index#messages"
_STDIO_FRAMING_RULES = ("stdout-not-mcp", "stdin-not-mcp", "stdio-embedded-newline")


def is_integer(value: Any) -> bool:
    """Return whether `value` is an integer as JSON Schema defines it: 1.0 is an integer and true is not."""
    return type(value) is int or (type(value) is float and value.is_integer())


def _is_intended_as_message(subject: Message | Payload, *messages: Message) -> bool:
    """Return whether `subject` was intended as a message. Other output on stdio has separate rules."""
    exchange = subject.exchange
    if exchange.session.transport == STDIO:
        return any(
            "jsonrpc" in message.body or (message.kind != INVALID and "id" in message.body) for message in messages
        )
    return subject.sender != CLIENT or exchange.request.http_method == "POST"


def _is_notification_method(message: Message) -> bool:
    return message.method in NOTIFICATION_METHODS or (
        message.exchange.is_stateless and is_extension_notification(message.method)
    )


def _record_violation(subject: Message | Payload, text: str, spec: str = "", fix: str = "") -> Violation:
    record_invalid_message(subject)
    return Violation(text, spec=spec, fix=fix)


@rule(
    "message-not-json",
    MUST,
    None,
    on.invalid_json(),
    revisions=ANY_REVISION,
    transports=[HTTP, LEGACY_SSE],
    spec=_MESSAGES_SPEC,
)
def check_message_not_json(payload: Payload) -> Verdict:
    """A POST's body, a JSON response and the data of a message event are each one JSON value in UTF-8.

    Why: The peer cannot parse it, so the message is lost and its call hangs or fails.

    Fix: Write one value with a JSON library that rejects NaN and Infinity. Keep a stream alive with comments, not data.

    Legal: Priming events, the `endpoint` event, error pages, compressed bodies, and a body truncated by a disconnect.
    Also an empty POST that tests reachability or authorization.
    """
    if not _is_intended_as_message(payload):
        return None
    text = payload.raw[:20_000].decode(errors="replace")
    return Violation(f"A message is not JSON ({payload.parse_error}): {show(text)}.")


@check_message_not_json.register_check(on.message(kind=RESULT, method=("initialize", "server/discover", "tools/list")))
def _check_json_parsed(message: Message) -> Verdict:
    return OK


@check_message_not_json.register_check(on.head(role="other"))
def _check_empty_post(exchange: Exchange) -> Verdict:
    request, session = exchange.request, exchange.session
    # Without Content-Length, an empty body may be one that the capture omitted.
    if request.http_method != "POST" or request.body != b"" or request.headers.get("content-length") != "0":
        return None
    if parse_media_type(request.headers.get("content-type", "")) != JSON or request.intent is not None:
        return None
    if session.negotiated_at is None or not session.has_single_client or exchange.status in ACCESS_CONTROL_STATUSES:
        return None
    return Violation(
        f"A POST after the handshake declares {JSON}, but its body is empty. It got HTTP {exchange.status}.",
        party=CLIENT,
        group="empty body",
        fix="Send one JSON-RPC message in each POST. Use `ping` to test the connection.",
    )


@rule(
    "envelope-invalid",
    MUST,
    None,
    on.message(),
    revisions=ANY_REVISION,
    spec=_MESSAGES_SPEC,
    unless=[*_STDIO_FRAMING_RULES, "batch-not-allowed", "batch-malformed"],
)
@fails_only_if(MessageTrait.UNUSUAL_ENVELOPE)
def check_envelope_invalid(message: Message) -> Verdict:
    """A message is a well-formed JSON-RPC 2.0 request, notification or response.

    Why: Strict peers, the official SDKs among them, drop a message that is none of these.

    Fix: Send `"jsonrpc": "2.0"` with a `method` and object `params`, or with just one of an object `result` and an
    `error` that has an integer `code` and a string `message`. Omit absent members; do not send null.

    Legal: Extra members, absent `params`, an error without an ID, and other bodies on HTTP errors.
    """
    description = _describe_envelope_error(message)
    if description is None:
        return OK
    if not _is_intended_as_message(message, message):
        return None
    if message.event is not None and message.kind == INVALID and message.body.keys().isdisjoint(("jsonrpc", "id")):
        fix = "Send only JSON-RPC messages as message events. For a heartbeat, write a comment line such as `: ping`."
        return _record_violation(
            message, f"An event has the data {show(message.value)}, which is not JSON-RPC.", fix=fix
        )
    return _record_violation(message, f"A message {description}.")


def _describe_envelope_error(message: Message) -> str | None:
    body, kind = message.body, message.kind
    if body.get("jsonrpc") != "2.0":
        if type(message.value) is not dict:
            return f"is {show(message.value)}, not an object"
        return f'has "jsonrpc": {show(body["jsonrpc"])}, not "2.0"' if "jsonrpc" in body else 'lacks "jsonrpc": "2.0"'
    if kind in (REQUEST, NOTIFICATION):
        if "params" in body and type(body["params"]) is not dict:
            return f"has the params {show(body['params'])}, which are not an object"
        return None
    if kind == INVALID:
        if "method" in body:
            return f"has the method {show(body['method'])}, which is not a string"
        return "has no method, result or error"
    if "result" in body and "error" in body:
        return "has both a result and an error"
    if kind == ERROR:
        if is_integer(message.error.get("code")) and type(message.error.get("message")) is str:
            return None
        return f"has the error {show(body['error'])}, which needs an integer code and a string message"
    return None if type(body["result"]) is dict else f"has the result {show(body['result'])}, which is not an object"


@rule(
    "request-id-invalid",
    MUST,
    None,
    on.message(kind=REQUEST),
    revisions=ANY_REVISION,
    spec="2026-07-28/basic/index#requests",
)
@fails_only_if(MessageTrait.UNUSUAL_ID)
def check_request_id_invalid(message: Message) -> Verdict:
    """A request has an ID that is a string or an integer.

    Why: The peer treats it as a notification or rejects it, and no response can be matched to it.

    Fix: Number the requests, or give each a unique string.

    Legal: 0, negative numbers, the empty string, and unknown methods without an ID.
    """
    if type(message.id) is str or is_integer(message.id):
        return OK
    if _is_notification_method(message):
        return None
    return _record_violation(message, f"The request {show(message.method)} has the id {show(message.id)}.")


@check_request_id_invalid.register_check(on.message(kind=NOTIFICATION, method={on.OTHER, *REQUEST_METHODS}))
def _check_id_present(message: Message) -> Verdict:
    is_extension_request = message.exchange.is_stateless and message.method in EXTENSION_METHODS
    if message.method not in REQUEST_METHODS and not is_extension_request:
        return None
    return _record_violation(message, f"The request {show(message.method)} has no id.")


@rule(
    "notification-has-id",
    MUST,
    None,
    on.message(kind=(REQUEST, NOTIFICATION), method={on.OTHER, *NOTIFICATION_METHODS}),
    revisions=ANY_REVISION,
    spec="2026-07-28/basic/index#notifications",
)
def check_notification_has_id(message: Message) -> Verdict:
    """A notification has no `id` member.

    Why: The ID makes it a request for a method that does not exist, so the peer rejects it.

    Fix: Omit the member; `"id": null` is also invalid.

    Legal: `requestId`, or a subscription's ID, inside `params`.
    """
    if not _is_notification_method(message):
        return None
    if message.kind == NOTIFICATION:
        return OK
    return _record_violation(message, f"The notification {show(message.method)} has the id {show(message.id)}.")


@rule(
    "batch-not-allowed",
    MUST,
    None,
    on.batch(),
    revisions=get_revisions_between(V2025_06),
    spec="2026-07-28/basic/transports/streamable-http#sending-messages",
    unless=_STDIO_FRAMING_RULES,
)
def check_batch_not_allowed(payload: Payload) -> Verdict:
    """Messages are sent one at a time, not as a JSON array.

    Why: Batches were removed in 2025-06-18, and a peer may reject the whole array.

    Fix: Send each message in a POST, event or line of its own.

    Legal: Batches in 2025-03-26 and before, and an array that responds to the peer's batch.
    """
    is_batch_response = payload.sender != CLIENT and "batch-not-allowed" in payload.exchange.violated_rule_ids
    if is_batch_response or not _is_intended_as_message(payload, *payload.messages):
        return None
    spec = "2026-07-28/basic/transports/stdio" if payload.exchange.session.transport == STDIO else ""
    return _record_violation(
        payload, f"An array of {len(payload.messages)} messages was sent in {payload.exchange.revision}.", spec
    )


@rule(
    "batch-malformed",
    MUST,
    None,
    on.batch(),
    revisions=[V2025_03],
    spec="2025-03-26/basic/transports#sending-messages-to-the-server",
    unless=_STDIO_FRAMING_RULES,
)
def check_batch_malformed(payload: Payload) -> Verdict:
    """A batch contains requests and notifications, or responses. It is not empty, and `initialize` is never in one.

    Why: The peer cannot tell which response the batch requires, and may reject all of it.

    Fix: Batch responses apart from other messages, and send `initialize` by itself.

    Legal: Requests mixed with notifications, a batch of one, and responses in any order.
    """
    messages = payload.messages
    if not messages:
        return _record_violation(payload, "A batch is empty.") if _is_intended_as_message(payload) else None
    if any(message.kind == REQUEST and message.method == "initialize" for message in messages):
        return _record_violation(
            payload, "`initialize` was sent in a batch.", "2025-03-26/basic/lifecycle#initialization"
        )
    if len({message.kind in RESPONSE_KINDS for message in messages if message.kind != INVALID}) > 1:
        return _record_violation(payload, "A batch mixes responses with requests or notifications.")
    return OK
