"""Which stream a message belongs on."""

from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.revisions import (
    HTTP,
    META_PREFIX,
    REQUEST_METHODS,
    V2025_03,
    V2026_07,
    get_revisions_between,
)
from mcp_audit.rules import (
    ADVICE,
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Event,
    Exchange,
    Later,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
)
from mcp_audit.rules.preconditions import fails_only_if
from mcp_audit.rules.resumption.common import RECEIVING_SPEC, RESUMABLE_REVISIONS
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.headers import SSE
from mcp_audit.wire.jsonrpc import RESPONSE_KINDS, make_id_key

_LISTENING_SPEC = "2025-11-25/basic/transports#listening-for-messages-from-the-server"

_INPUT_REQUESTS = ("elicitation/create", "sampling/createMessage", "roots/list")
_INTERACTIVE_METHODS = ("tools/call", "prompts/get", "resources/read")
_LISTEN_NOTIFICATIONS = frozenset(
    f"notifications/{name}"
    for name in (
        "tools/list_changed",
        "prompts/list_changed",
        "resources/list_changed",
        "resources/updated",
        "subscriptions/acknowledged",
    )
)
_POLL_INTERVAL_SECONDS = 2.0
_MAX_BLOCKED_SECONDS = 900.0


def _get_stream_kind(exchange: Exchange) -> str:
    """Return the kind of stream that `exchange` opens or resumes: "post", "get" or "unknown"."""
    return exchange.stream.kind if exchange.stream else "unknown"


@rule(
    "response-on-wrong-stream",
    SHOULD,
    SERVER,
    on.message(sender=SERVER, kind=RESPONSE_KINDS),
    revisions=get_revisions_between(V2025_03),
    transports=[HTTP],
    spec=RECEIVING_SPEC,
    unless=["request-id-reused"],
)
@fails_only_if(MessageTrait.OTHER_STREAM)
def check_response_on_wrong_stream(message: Message) -> Verdict:
    """A response is sent on the stream of its own request.

    Why: A client that waits on the request's stream never receives it, and a misrouted response may reach another user.

    Fix: Keep a map from each request's ID to its stream, for each session.

    Legal: A response on a GET that resumes its stream, and equal IDs in different sessions.
    """
    call, exchange = message.call, message.exchange
    if call is None or _get_stream_kind(exchange) != "post":
        return None
    if call.stream is exchange.stream:
        return OK
    if message.is_duplicate:
        return None
    return Violation(f"The response to id {show(message.id)} was sent on another POST's stream.", call)


@rule(
    "response-on-get-stream",
    MUST,
    SERVER,
    on.event(role=("listen", "resume")),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=_LISTENING_SPEC,
)
def check_response_on_get_stream(event: Event) -> Verdict:
    """A standalone GET stream carries no responses.

    Why: The client expects the response on the POST's stream, and may never read it from the GET's.

    Fix: Send a response only on its request's stream, or on a GET that resumes that stream.

    Legal: A GET that resumes a POST's stream or an unobserved stream, and the single stream of HTTP+SSE.
    """
    if _get_stream_kind(event.exchange) != "get" or (event.exchange.role == "resume" and event.owner_stream):
        return None
    for message in event.messages:
        if message.kind in RESPONSE_KINDS and message.id is not None and not event.is_replayed:
            return Violation(f"The response to id {show(message.id)} was sent on the standalone GET stream.")
    return OK if event.messages else None


@rule(
    "message-broadcast",
    MUST,
    SERVER,
    on.event(role=("call", "listen"), position="known"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec="2025-11-25/basic/transports#multiple-connections",
    unless=["event-id-reused"],
    withdrawn_by="event-id-reused",
)
def check_message_broadcast(event: Event) -> Verdict:
    """A message is sent on one stream only.

    Why: The client processes the message twice: it sends two responses, or shows a notification twice.

    Fix: Choose one stream for each message.

    Legal: Replay when a stream is resumed, equal notifications that are separate occurrences, one copy per session.
    """
    owner_stream, earlier, stream = event.owner_stream, event.earlier_record, event.exchange.stream
    if owner_stream is None or earlier is None or stream is None or not event.exchange.session.has_single_client:
        return None
    if (
        owner_stream.kind == stream.kind == "get" and owner_stream.connection is None
    ):  # the backlog of a closed standalone stream
        return None
    return Violation(f"The event {show(earlier.id)} was sent on two streams.", earlier)


@check_message_broadcast.register_check(on.message(sender=SERVER, kind="request"))
def _check_request_broadcast(message: Message) -> Verdict:
    exchange = message.exchange
    if not exchange.session.has_single_client or exchange.stream is None or exchange.stream.kind == "unknown":
        return None
    key = "server request", exchange.session.serial_number, make_id_key(message.id)
    earlier = exchange.context.rule_cache.get(key)
    exchange.context.rule_cache.put(key, (exchange.stream.id, hash(message.raw), message.t))
    if earlier is None or earlier[0] == exchange.stream.id or earlier[1] != hash(message.raw):
        return OK
    if message.t - earlier[2] > exchange.context.deadlines.race:
        return None
    return Violation(f"The request {show(message.method)} (id {show(message.id)}) was sent on two streams.")


@rule(
    "related-message-on-get-stream",
    SHOULD,
    SERVER,
    on.message(sender=SERVER, method="notifications/progress"),
    revisions=RESUMABLE_REVISIONS,
    transports=[HTTP],
    spec=_LISTENING_SPEC,
)
def check_related_message_on_get_stream(message: Message) -> Verdict:
    """A message that relates to a running request is sent on that request's stream, not on the standalone GET.

    Why: It is lost to a client without a GET stream, is not replayed with the call, and may overtake the response.

    Fix: Associate each notification and request with its call when sending it (`relatedRequestId` in the official
    SDKs).

    Legal: A call that has a JSON response or runs as a task, a call whose own stream is disconnected, and a server's
    request that only overlaps a call. If the only running call fails while that request is pending, it is advice.
    """
    call = message.call
    if call is None or call.stream is None:
        return None
    if _get_stream_kind(message.exchange) != "get":
        return OK
    if call.exchange.media != SSE or call.stream.connection is None or "task" in call.request.params:
        return None
    return Violation(f"Progress on {show(call.method)} was sent on the standalone GET stream.", call)


@check_related_message_on_get_stream.register_check(on.message(sender=SERVER, kind="request", method=_INPUT_REQUESTS))
def _check_input_request(message: Message) -> Verdict:
    """Nothing in a request identifies its call, so the evidence is a call that blocks on the request and then fails."""
    session, context, input_request = message.session, message.exchange.context, message.call
    if input_request is None or _get_stream_kind(message.exchange) != "get" or not (session.whole and session.is_timed):
        return None
    running_calls = [
        call for call in session.calls.values() if call.sender == CLIENT and not call.is_abandoned_or_cancelled
    ]
    if len(running_calls) != 1 or META_PREFIX + "related-task" in message.meta:
        return None
    (call,) = running_calls
    if call.method not in _INTERACTIVE_METHODS or "task" in call.request.params or call.status != "pending":
        return None

    def evaluate() -> Verdict:
        response = call.response
        ended_at = call.cancelled_at or (response and response.t)
        resolved_at = input_request.answered_at
        if not ended_at:
            is_blocked = resolved_at is None and not session.is_ended and context.now - message.t < _MAX_BLOCKED_SECONDS
            return Later(_POLL_INTERVAL_SECONDS, evaluate, at_stop=True) if is_blocked else None
        if response is not None and response.kind != "error" and response.result.get("isError") is not True:
            return None
        if (resolved_at and resolved_at <= ended_at) or ended_at - message.t <= context.deadlines.grace:
            return None
        if call.exchange.media != SSE or call.exchange.is_faulted or message.exchange.is_faulted or not session.whole:
            return None
        text = (
            f"{show(message.method)} was sent on the standalone GET stream while the client was reading the stream of "
            f"{show(call.method)}. That call failed {ended_at - message.t:.0f} s later, with the request pending."
        )
        return Violation(text, call, severity=ADVICE)

    return Later(_POLL_INTERVAL_SECONDS, evaluate, at_stop=True)


@rule(
    "unrelated-message-on-post-stream",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind="notification"),
    revisions=get_revisions_between(V2025_03),
    severities=dict.fromkeys(RESUMABLE_REVISIONS, SHOULD),
    transports=[HTTP],
    spec=RECEIVING_SPEC,
)
def check_unrelated_message_on_post_stream(message: Message) -> Verdict:
    """A POST's stream carries only messages that relate to its request.

    Why: The other request's listener misses the message, and it is lost if this stream ends first.

    Fix: Send each notification on the stream of the request that caused it.

    Legal: Logs and requests whose origin cannot be determined, change notifications before 2026-07-28, messages of a
    task in 2025-11-25, and an extension's subscription, such as `events/stream`, on its own stream.
    """
    exchange, call, stream = message.exchange, message.call, message.exchange.stream
    if stream is None or stream.kind != "post":
        return None
    if exchange.revision == V2026_07 and exchange.calls and (violation := _check_subscription_message(message)):
        return violation
    if call is None or message.method != "notifications/progress":
        return None
    if call.stream is stream:
        return OK
    if "task" in call.request.params or stream.method.startswith("tasks/"):
        return None
    return Violation(f"Progress on the request with id {show(call.request.id)} was sent on another stream.", call)


def _check_subscription_message(message: Message) -> Violation | None:
    """In 2026-07-28 a subscription's notifications are sent only on the stream of the request that opened it."""
    exchange = message.exchange
    stream_call, subscription = exchange.calls[0], message.meta.get(META_PREFIX + "subscriptionId")
    if stream_call.method == "subscriptions/listen":  # the subscription rules check that stream
        return None
    if message.method in _LISTEN_NOTIFICATIONS:
        text = (
            f"{show(message.method)} was sent on the stream of {show(stream_call.method)}, "
            "not on a `subscriptions/listen` stream."
        )
        # The response may yet show that an older server is serving the request.
        return Violation(text, withdraw_if=lambda: exchange.revision != V2026_07)
    is_extension = stream_call.method in SUBSCRIPTION_METHODS or stream_call.method not in REQUEST_METHODS
    if subscription is None or (is_extension and make_id_key(subscription) == stream_call.key):
        return None
    return Violation(
        f"A message of subscription {show(subscription)} was sent on the stream of {show(stream_call.method)}."
    )
