"""Builds the masked traffic excerpts that are a finding's evidence."""

from dataclasses import dataclass

from mcp_audit.observations.types import CLIENT, SERVER, Party
from mcp_audit.privacy.credentials import find_header_secrets
from mcp_audit.privacy.masking import Masker, find_field_secrets
from mcp_audit.protocol.model import Call, Event, EventRecord, LifecycleEvent, Message, Payload, Session, Subject
from mcp_audit.protocol.revisions import STDIO
from mcp_audit.rules.quoting import truncate_text
from mcp_audit.wire import sse
from mcp_audit.wire.headers import Headers

ANONYMOUS_SESSION_PREFIX = "unnamed-"  # label prefix of a session without an ID
_MAX_EXCERPT_CHARS = 400
_MAX_STDERR_CHARS = 1500
_MAX_MASKED_CHARS = 20_000  # masked before truncation; long enough to hold any secret that starts in an excerpt
_MAX_FIELD_SECRETS = 5000
_MAX_EXCERPT_HEADERS = 12
_MAX_HEADER_LINE_CHARS = 200
_LABEL_CHARS = 8
_EXCERPT_HEADERS = ("accept", "allow", "content-type", "content-encoding", "last-event-id", "location", "origin")
_EXCERPT_HEADER_PREFIXES = ("mcp-", "access-control-", "www-authenticate", "retry-after")


@dataclass(frozen=True, slots=True)
class Evidence:
    t: float
    party: Party
    kind: str  # request, response, event, message, payload or process
    text: str
    session: str
    exchange: int
    offset: int | None = None  # byte offset of an event in its response body


def get_session_label(session: Session, masker: Masker) -> str:
    """Return a short label for `session`: the suffix of its ID's pseudonym, or its serial number."""
    return (
        masker.get_pseudonym(session.id)[-_LABEL_CHARS:]
        if session.id
        else f"{ANONYMOUS_SESSION_PREFIX}{session.serial_number}"
    )


def find_exchange_secrets(subject: Subject) -> list[str]:
    """Return the secrets that a finding about `subject` could quote without their header or field names."""
    exchange = subject.exchange
    request, session = exchange.request, exchange.session
    secrets = find_header_secrets(request.headers, request.url) + find_header_secrets(
        exchange.reply_headers, session.endpoint or ""
    )
    payloads = [exchange.body]
    if exchange.messages:
        payloads.append(exchange.messages[0].raw)
    if exchange.calls and (response := exchange.calls[0].response) is not None and response.raw not in payloads:
        payloads.append(response.raw)
    if subject is not exchange:
        message = subject.messages[0] if isinstance(subject, Event) and subject.messages else subject
        if isinstance(message, Message | Payload) and message.raw not in payloads:
            payloads.append(message.raw)
    for raw in payloads:
        if raw:
            secrets += find_field_secrets(raw)[:_MAX_FIELD_SECRETS]
    if session.id:
        secrets.append(session.id)
    return secrets


def build_excerpts(subject: Subject | EventRecord, masker: Masker, exchange_secrets: list[str]) -> list[Evidence]:
    """Return the masked excerpts of `subject`. `exchange_secrets` are those of the finding's exchange."""
    if isinstance(subject, EventRecord):
        session = subject.stream.session
        text = f"id: {subject.id}\n({subject.label or 'no message'}, on {subject.stream.name})"
        text = truncate_text(masker.mask_text(text, [*exchange_secrets, session.id or ""]), _MAX_EXCERPT_CHARS)
        return [Evidence(subject.t, SERVER, "event", text, get_session_label(session, masker), subject.exchange_id)]
    exchange = subject.exchange
    exchange_secrets = exchange_secrets + find_exchange_secrets(subject)

    def mask_excerpt(text: str | bytes) -> str:
        text = text[:_MAX_MASKED_CHARS]
        return truncate_text(
            masker.mask_text(text if isinstance(text, str) else text.decode(errors="replace"), exchange_secrets),
            _MAX_EXCERPT_CHARS,
        )

    def make_evidence(t: float, party: Party, kind: str, text: str, offset: int | None = None) -> Evidence:
        return Evidence(t, party, kind, text.rstrip(), get_session_label(exchange.session, masker), exchange.id, offset)

    def format_http_message(first_line: str, headers: Headers, body: bytes | None) -> str:
        header_names = [
            name for name in headers if name in _EXCERPT_HEADERS or name.startswith(_EXCERPT_HEADER_PREFIXES)
        ]
        lines = []
        for name in header_names[:_MAX_EXCERPT_HEADERS]:
            value = masker.mask_header(name, headers[name], exchange_secrets)
            lines.append(truncate_text(f"{masker.mask_text(name, exchange_secrets)}: {value}", _MAX_HEADER_LINE_CHARS))
        return "\n".join([mask_excerpt(first_line), *lines, mask_excerpt(body or b"")])

    if isinstance(subject, Call):
        subject = subject.request
    if isinstance(subject, Message) and subject.event is not None:
        subject = subject.event
    if isinstance(subject, Event):
        return [
            make_evidence(
                subject.t, SERVER, "event", mask_excerpt(sse.render_frame(subject.frame)), subject.frame.start
            )
        ]
    if isinstance(subject, Message | Payload):
        kind = "message" if isinstance(subject, Message) else "payload"
        return [make_evidence(subject.t, subject.sender, kind, mask_excerpt(subject.raw))]
    if isinstance(subject, LifecycleEvent):
        excerpts = [make_evidence(subject.t, CLIENT, "process", mask_excerpt(f"{subject.kind} {subject.detail}"))]
        if subject.stderr:
            tail = masker.mask_text(subject.stderr, exchange_secrets)[-_MAX_STDERR_CHARS:]
            excerpts.append(make_evidence(subject.t, SERVER, "process", f"stderr:\n{tail}"))
        return excerpts
    request = exchange.request
    if exchange.session.transport == STDIO:
        return [
            make_evidence(message.t, CLIENT, "message", mask_excerpt(message.raw)) for message in exchange.messages[:1]
        ]
    excerpts = [
        make_evidence(
            request.t,
            CLIENT,
            "request",
            format_http_message(f"{request.http_method} {request.url}", request.headers, request.body),
        )
    ]
    if (head := exchange.head or exchange.delivered_head) is not None:
        excerpts.append(
            make_evidence(
                head.t, SERVER, "response", format_http_message(f"HTTP {head.status}", head.headers, exchange.body)
            )
        )
    return excerpts
