"""Uses every name, hook parameter and attribute in docs/custom-rules.md of version 0.1.0."""

from mcp_audit.rules import (
    ADVICE, ANY_REVISION, CLIENT, MUST, OK, SERVER, SHOULD,
    Call, Event, Exchange, Later, Message, Session, Verdict, Violation,
    on, rule, show, track,
)

ROLES = ["initialize", "call", "notify", "listen", "resume", "delete"]


class MessageCounter:
    count = 0


@track(on.message(kind=["request", "notification", "result", "error"]))
def count_message(message: Message) -> None:
    message.session.state(MessageCounter).count += 1


def describe_session(session: Session) -> str:
    return f"{session.revision} {sorted(session.capabilities)} {session.whole} {session.state(MessageCounter).count}"


@rule("custom-message", MUST, None, on.message(sender=CLIENT, kind="request", method="tools/call"),
      spec="https://example.com/rules#message", revisions=ANY_REVISION)
def check_message(message: Message) -> Verdict:
    """Reads the attributes of a message.

    Why: Reason text.

    Fix: Fix text.

    Legal: Legal text.
    """
    assert all(isinstance(value, dict) for value in (message.params, message.result, message.error, message.meta))
    assert message.t > 0 and message.call.request is message
    text = f"{message.method} {show(message.id)} {describe_session(message.session)}"
    return Violation(text, message.exchange, group=message.params["name"])


@rule("custom-suppressed", MUST, CLIENT, on.message(method="tools/call", sender=CLIENT), unless=["custom-message"])
def check_suppressed(message: Message) -> Verdict:
    """Is suppressed by custom-message."""
    return Violation("Not reported.")


@rule("custom-request", SHOULD, CLIENT, on.request(role=ROLES))
def check_request(exchange: Exchange) -> Verdict:
    """Reads the attributes of a request."""
    assert exchange.request.url.endswith("/mcp")
    return OK if "accept" in exchange.request.headers else None


@rule("custom-head", SHOULD, SERVER, on.head(role="resume", status=200, media="text/event-stream"))
def check_head(exchange: Exchange) -> Verdict:
    """Reads the attributes of a response head."""
    return Violation(f"{exchange.status} {exchange.reply_headers['content-type']} {exchange.session.revision}")


@rule("custom-event", ADVICE, SERVER, on.event(role="resume"), timed=True)
def check_event(event: Event) -> Verdict:
    """Reads the attributes of an event."""
    if not event.messages:
        return None
    return Violation(f"{bool(event.frame.id)} {event.frame.type} {bool(event.frame.data)} {event.exchange.status}")


@rule("custom-end", ADVICE, SERVER, on.end(role="initialize", status=200, media="text/event-stream", by="server"))
def check_end(exchange: Exchange) -> Verdict:
    """Returns a deferred verdict."""
    return Later(0.01, lambda: Violation(f"{len(exchange.messages)} messages"))


@rule("custom-waiting", ADVICE, SERVER, on.waiting(sender=CLIENT, method=["tools/call", "other"]))
def check_waiting(call: Call) -> Verdict:
    """Reads the attributes of a pending call."""
    return Violation(f"{call.method} {call.response} {call.active_at >= call.request.t}")
