"""The calls of a capture as masked values, with what the server sent during each. `mock` and `replay` read this."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from mcp_audit.audit.call_summary import CallSummarizer
from mcp_audit.audit.engine import Audit
from mcp_audit.capture.files import audit_files
from mcp_audit.capture.progress import show_read_progress
from mcp_audit.errors import UserError
from mcp_audit.observations.types import CLIENT, ORDINARY_INTENTS, SERVER
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord
from mcp_audit.protocol.model import Call, Message
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.wire.headers import SSE
from mcp_audit.wire.jsonrpc import NOTIFICATION, REQUEST, Envelope, parse_json
from mcp_audit.wire.unaudited import describe_reason

MAX_TRANSCRIPT_BYTES = 512 << 20


@dataclass(slots=True, eq=False)
class RecordedMessage:
    message: Envelope
    offset_seconds: float  # since the request of its call
    answer: Envelope | None = None  # the client's response, if `message` is a request


@dataclass(slots=True, eq=False)
class RecordedCall:
    request: Envelope
    started_at: float
    server_url: str
    revision: str | None
    is_stateless: bool
    is_streamed: bool
    is_resumable: bool
    response: RecordedMessage | None  # as the server sent it
    steps: list[RecordedMessage] = field(default_factory=list)  # the server's notifications and requests
    id: str = ""  # as `mcp-audit calls` shows it


@dataclass(slots=True)
class Transcript:
    calls: list[RecordedCall]  # in the order of their requests
    gaps: list[str]  # what the capture lacks


class _TranscriptBuilder:
    def __init__(self, audit: Audit) -> None:
        self.calls: list[RecordedCall] = []
        self._size_bytes = 0
        self._summarize_call = CallSummarizer(audit.masker).summarize_call
        self._steps: WeakKeyDictionary[Call, list[RecordedMessage]] = WeakKeyDictionary()
        self._server_requests: WeakKeyDictionary[Call, RecordedMessage] = WeakKeyDictionary()
        audit.add_listener(on.message(sender=SERVER, kind=(REQUEST, NOTIFICATION)), self._add_step)
        audit.add_listener(on.call_finished(sender=SERVER), self._add_answer)
        audit.add_listener(on.call_finished(sender=CLIENT), self._add_call)

    @property
    def is_too_large(self) -> bool:
        return self._size_bytes > MAX_TRANSCRIPT_BYTES

    def _copy_message(self, message: Message) -> Envelope:
        """A Message would keep its exchange and its session alive."""
        self._size_bytes += len(message.raw)
        return Envelope(None if self.is_too_large else message.value)

    def _add_step(self, message: Message) -> None:
        if (call := _find_parent_call(message)) is not None:
            step = RecordedMessage(self._copy_message(message), message.t - call.request.t)
            self._steps.setdefault(call, []).append(step)
            if message.kind == REQUEST and message.call is not None:
                self._server_requests[message.call] = step

    def _add_answer(self, record: CallRecord) -> None:
        if (step := self._server_requests.pop(record.call, None)) is not None and record.call.response is not None:
            step.answer = self._copy_message(record.call.response)

    def _add_call(self, record: CallRecord) -> None:
        call, exchange = record.call, record.call.exchange
        call_id = self._summarize_call(record).id
        if exchange.request.intent not in ORDINARY_INTENTS or self.is_too_large:
            return
        is_http, response = exchange.session.transport == HTTP, call.response
        if record.status == "http-error" and not exchange.is_stateless:  # it rejected the request, not the call
            response = None
        recorded = RecordedCall(
            request=self._copy_message(call.request),
            started_at=record.started_at,
            server_url=exchange.server.url,
            revision=exchange.revision or exchange.session.revision,
            is_stateless=exchange.is_stateless,
            is_streamed=not is_http or exchange.media == SSE,
            is_resumable=not is_http or bool(call.stream and call.stream.event_records),
            response=None
            if response is None
            else RecordedMessage(self._copy_message(response), response.t - record.started_at),
            steps=self._steps.pop(call, []),
            id=call_id,
        )
        self.calls.append(recorded)


def read_transcript(audit: Audit, paths: Iterable[Path], server_filter: str | None = None) -> Transcript:
    """Audit `paths`, and return the calls to the one server whose URL or name contains `server_filter`."""
    builder, paths = _TranscriptBuilder(audit), list(paths)
    with show_read_progress(paths) as opener:
        audit_files(audit, paths, opener)
    if builder.is_too_large:
        raise UserError(f"the messages of the capture exceed the limit of {MAX_TRANSCRIPT_BYTES >> 20} MiB")
    gaps = list_capture_gaps(audit)
    answered_urls = dict.fromkeys(
        call.server_url for call in builder.calls if call.response and call.response.message.result
    )
    if not answered_urls:
        raise UserError("; ".join(["the capture has no call with a result", *gaps]))
    urls = [url for url in answered_urls if (server_filter or "") in url]
    urls = [url for url in urls if server_filter in (url, url.removeprefix("stdio:"))] or urls
    if len(urls) != 1:
        choices = audit.masker.mask_text(", ".join(answered_urls))
        raise UserError(f"choose one of the capture's servers with --recorded-server: {choices}")
    calls = sorted((call for call in builder.calls if call.server_url == urls[0]), key=lambda call: call.started_at)
    for call in calls:  # only now are all secrets known
        call.request = mask_message(audit, call.request)
        for step in filter(None, [*call.steps, call.response]):
            step.message, step.answer = (
                mask_message(audit, step.message),
                step.answer and mask_message(audit, step.answer),
            )
    return Transcript(calls, gaps)


def list_capture_gaps(audit: Audit) -> list[str]:
    """Describe what `audit` could not read."""
    context = audit.context
    gaps = [f"the recording stopped: {cause}" for cause in context.recording_failures]
    gaps += [*context.notes, *map(describe_reason, context.unaudited)]
    return list(map(audit.masker.mask_text, gaps))


def mask_message(audit: Audit, message: Envelope) -> Envelope:
    text = json.dumps(message.value, ensure_ascii=False)
    if (masked := audit.masker.mask_payload(text)) == text:
        return message
    value: Any = parse_json(masked.encode(errors="replace"))
    return Envelope(value)


def _find_parent_call(message: Message) -> Call | None:
    """Return the client's call during which the server sent `message`."""
    exchange = message.exchange
    if message.method == "notifications/progress":
        return message.call
    if calls := (exchange.stream.calls if exchange.stream and exchange.stream.kind == "post" else exchange.calls):
        return calls[0]
    if message.kind == REQUEST:  # on a shared stream, only its time relates it to a call
        open_calls = (call for call in reversed(exchange.session.calls.values()) if call.sender == CLIENT)
        return next((call for call in open_calls if call.method == "tools/call"), None)
    return None
