"""Tracks HTTP exchanges in both views: as sent by the server, and as delivered to the client."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from mcp_audit.observations.types import (
    BOTH,
    CLIENT,
    DELIVERED,
    ORDINARY_INTENTS,
    SENT,
    SERVER,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
)
from mcp_audit.protocol.body_reader import BodyReader
from mcp_audit.protocol.calls import CallTracker
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.event_index import MAX_EVENT_ID_CHARS, EventIndex
from mcp_audit.protocol.exchange_factory import create_exchange
from mcp_audit.protocol.hooks import OTHER, get_method_label
from mcp_audit.protocol.model import NEVER, Call, Delivery, Event, Exchange, Message, Session, Stream
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE
from mcp_audit.protocol.sessions import SessionRegistry
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.error_codes import METHOD_NOT_FOUND
from mcp_audit.wire.headers import JSON, LAST_EVENT_ID_HEADER, SESSION_ID_HEADER, SSE, parse_media_type
from mcp_audit.wire.jsonrpc import NOTIFICATION, get_object_at
from mcp_audit.wire.sse import Frame
from mcp_audit.wire.unaudited import UnauditedReason

_MESSAGE_TYPES = (None, "", "message")
_OVERSIZE_REASON = UnauditedReason.MESSAGE_SIZE_LIMIT
# Statuses of a failed DELETE that do not prove that the session still exists.
_MAY_HAVE_TERMINATED = frozenset({404, 410, 500, 502, 504})
_MAX_CURSOR_LAG_EVENTS = 32  # events by which a cursor may lag behind its stream


@dataclass(slots=True)
class ActiveExchange:
    """An exchange in progress. A reader is None before the head, and once the body cannot be read."""

    exchange: Exchange
    sent_reader: BodyReader | None = None
    delivered_reader: BodyReader | None = None
    is_overflow_counted: bool = False  # the current SSE block has been counted as too large

    @property
    def buffered_bytes(self) -> int:
        return max((reader.buffered_bytes for reader in (self.sent_reader, self.delivered_reader) if reader), default=0)

    @property
    def size_bytes(self) -> int:
        """The bytes of traffic that this exchange retains in memory."""
        return self.exchange.size_bytes + self.buffered_bytes


class HttpTracker:
    def __init__(self, context: Context, sessions: SessionRegistry, calls: CallTracker) -> None:
        self._context = context
        self._emit = context.emit
        self._sessions = sessions
        self._calls = calls
        self._event_index = EventIndex(context)
        self.active_exchanges: dict[int, ActiveExchange] = {}

    def handle_request(self, request: Request, is_legacy: bool = False) -> Exchange | None:
        """Begin an exchange, or return None if `request` is not MCP. `is_legacy` marks the GET of HTTP+SSE."""
        context, calls, raw = self._context, self._calls, request.body
        value = calls.parse_payload(raw) if raw else None
        if is_legacy:
            session = self._sessions.create_session(
                self._sessions.get_or_create_server(request.url), LEGACY_SSE, has_single_client=True, is_complete=True
            )
            exchange = Exchange(request.exchange_id, context, request, session, "listen", None)
        elif (created := create_exchange(context, self._sessions, request, value)) is None:
            return None
        else:
            exchange, session = created, created.session
        self.active_exchanges[exchange.id] = ActiveExchange(exchange)
        role = exchange.role
        if role == "call" or role == "initialize":
            if session.transport == HTTP:
                exchange.stream = Stream(context.next_id(), session, "post")
                exchange.stream.connection = exchange  # a keyword argument would double the cost of the constructor
        elif role == "resume":
            self._attach_resumed_stream(exchange)
        elif role == "listen":
            exchange.stream = Stream(context.next_id(), session, "get", connection=exchange)
        elif role == "delete" and request.headers.get(SESSION_ID_HEADER):
            session.is_delete_rejected = False
            context.rule_cache.discard(("failed delete", session.serial_number))
            if session.closing_at is None:
                session.closing_at = request.t
        if session.is_delete_rejected and role in ("call", "resume"):  # the client continues to use the session
            session.closing_at = None
        if raw:
            exchange.messages = calls.create_messages(value, raw, CLIENT, exchange)
        elif raw is None:
            calls.mark_unaudited(exchange, UnauditedReason.REQUEST_BODY_MISSING)
        self._emit(("request", exchange.revision, session.transport, role, request.intent), exchange)
        if raw:
            calls.dispatch_messages(value, raw, CLIENT, exchange, exchange.messages)
        if session.transport == LEGACY_SSE and session.last_gap_at != NEVER:
            self._evict_calls_if_stream_unreadable(session)
        session.active_at = request.t
        return exchange

    def _attach_resumed_stream(self, exchange: Exchange) -> None:
        session = exchange.session
        # Header bytes are read as Latin-1, and the stream's as UTF-8.
        cursor = exchange.request.headers[LAST_EVENT_ID_HEADER]
        cursor_record = self._event_index.find_event(session, cursor) or self._event_index.find_event(
            session, cursor.encode("latin-1", "replace").decode("utf-8", "replace")
        )
        if cursor_record is not None and not cursor_record.is_ambiguous:
            exchange.resumed_from, exchange.stream = cursor_record, cursor_record.stream
        else:
            exchange.stream = _find_broken_stream(session, cursor) or Stream(
                self._context.next_id(), session, "unknown"
            )
        if exchange.stream.connection is not None:  # the client detected a disconnect that the proxy has not observed
            exchange.stream.last_end = None
        exchange.stream.connection = exchange
        exchange.stream.resume_count += 1

    def handle_head(self, head: ResponseHead, active: ActiveExchange) -> None:
        exchange, status = active.exchange, head.status
        session = exchange.session
        media = parse_media_type(head.headers.get("content-type", ""))
        try:
            reader = BodyReader(head, media == SSE and status < 300, self._context.limits)
        except UndecodableError as error:
            reader = None
            self._calls.mark_unaudited(exchange, str(error))
        if not head.is_timed:
            session.is_timed = False
        if head.view == DELIVERED:
            active.delivered_reader = reader
        else:
            active.sent_reader = reader
            exchange.head, exchange.status, exchange.sent_at = head, status, head.t
            exchange.media = media if media in (SSE, JSON) else OTHER
            if exchange.role != "call" or status >= 300:
                self._apply_status_to_session(exchange, head)
            role, intent = exchange.role, exchange.request.intent
            self._emit(("head", exchange.revision, session.transport, role, intent, status, exchange.media), exchange)
        if head.view != SENT:
            exchange.delivered_head = head
            request = exchange.request
            if request.http_method == "POST" and SESSION_ID_HEADER in request.headers and exchange.role != "initialize":
                if status < 300:
                    session.served_at = request.t
                    if session.closing_at is not None:
                        self._reopen_after_failed_delete(exchange)
                    if session.lost_at is not None and request.t > session.lost_at:
                        session.lost_at = None
                elif status == 404 and session.lost_at is None and _is_session_request(request, session):
                    session.lost_at, session.lost_on_connection = head.t, request.connection
                    session.is_lost_by_server = exchange.status == 404 and not exchange.is_altered

    def _reopen_after_failed_delete(self, exchange: Exchange) -> None:
        """A call that is accepted after a DELETE failed, with any status, proves that the session still exists."""
        session = exchange.session
        failed_at = self._context.rule_cache.get(("failed delete", session.serial_number))
        if exchange.role == "call" and session.deleted_at is None and failed_at and exchange.request.t > failed_at:
            session.closing_at, session.is_delete_rejected = None, True

    def _apply_status_to_session(self, exchange: Exchange, head: ResponseHead) -> None:
        """Update the session of `exchange` from the status in `head`."""
        session, role, is_accepted = exchange.session, exchange.role, head.status < 300
        if exchange.is_stateless and not is_accepted and not session.server.is_stateless:
            exchange.revision = None  # an older server's rejection, unless the body shows otherwise
        elif role == "initialize" and session.transport == HTTP:
            if is_accepted:
                self._sessions.accept_handshake(session, exchange.request, head.headers.get(SESSION_ID_HEADER))
            else:
                session.closing_at = head.t
        elif role == "listen" and is_accepted:
            session.standalone_stream = exchange.stream
        elif role == "delete" and session.deleted_at is None and session.closing_at is not None:
            if is_accepted:
                session.deleted_at = head.t
            elif session.transport == HTTP and SESSION_ID_HEADER in exchange.request.headers:
                session.is_delete_rejected = head.status not in _MAY_HAVE_TERMINATED

    def handle_chunk(self, data: ResponseChunk, active: ActiveExchange) -> None:
        exchange, view = active.exchange, data.view
        if view == DELIVERED:
            reader = active.delivered_reader
        else:
            reader = active.sent_reader
            exchange.response_bytes += len(data.data)
            if exchange.head is not None and (idle := data.t - exchange.sent_at) > exchange.session.max_idle_seconds:
                exchange.session.max_idle_seconds = idle
            exchange.sent_at = data.t
        if reader is None:
            return
        try:
            frames = reader.feed(data.data)
        except UndecodableError as error:
            self.record_gap(str(error), active)
            return
        for frame in frames:
            if view == DELIVERED:
                self._handle_delivered_frame(exchange, frame)
            else:
                self._handle_sent_frame(exchange, frame, view == BOTH)
        if (
            not frames
            and view != DELIVERED
            and not active.is_overflow_counted
            and reader.parser
            and reader.parser.is_overflowing
        ):
            active.is_overflow_counted = True
            self._calls.mark_unaudited(exchange, _OVERSIZE_REASON)

    def record_gap(self, reason: str, active: ActiveExchange) -> None:
        active.sent_reader = active.delivered_reader = None
        self._calls.mark_unaudited(active.exchange, reason)
        if active.exchange.session.transport == LEGACY_SSE:
            self._evict_calls_if_stream_unreadable(active.exchange.session)

    def _evict_calls_if_stream_unreadable(self, session: Session) -> None:
        """Evict the calls of an HTTP+SSE `session` if its stream, which carries all responses, is unreadable."""
        stream_exchange = session.standalone_stream and session.standalone_stream.connection
        if stream_exchange and self.active_exchanges[stream_exchange.id].sent_reader is None:
            for call in list(session.calls.values()):
                self._calls.mark_unaudited(call.exchange, UnauditedReason.RESPONSE_STREAM_UNREADABLE)
                self._calls.evict_call(call)

    def _handle_sent_frame(self, exchange: Exchange, frame: Frame, is_delivered: bool) -> None:
        calls, session, raw = self._calls, exchange.session, frame.data
        stream = exchange.stream = exchange.stream or Stream(self._context.next_id(), session, "unknown")
        event = Event(frame, exchange, self._context.now)
        value, should_dispatch = None, False
        if raw and not raw.isspace():
            value = calls.parse_payload(raw)
            if frame.type in _MESSAGE_TYPES or "jsonrpc" in get_object_at(value):
                event.messages, should_dispatch = calls.create_messages(value, raw, SERVER, exchange, event), True
            elif frame.type == "endpoint" and session.transport == LEGACY_SSE:
                self._sessions.register_endpoint(session, exchange.request.url, raw.decode("utf-8", "replace").strip())
        elif frame.is_oversize:
            if not self.active_exchanges[exchange.id].is_overflow_counted:
                calls.mark_unaudited(exchange, _OVERSIZE_REASON)
            self.active_exchanges[exchange.id].is_overflow_counted = False
        if frame.retry is not None:
            stream.has_sent_retry = True
        if frame.id:
            if len(frame.id) <= MAX_EVENT_ID_CHARS:
                self._event_index.add_event(event, stream, frame.id)
            else:
                calls.mark_unaudited(exchange, UnauditedReason.EVENT_ID_LIMIT)
        if exchange.resumed_from and not event.is_replayed and stream.kind != "unknown":
            for message in event.messages:
                # Progress on any call may come on the standalone stream, and so on a GET that resumes it.
                call = (
                    None if stream.kind == "get" and message.kind == NOTIFICATION else calls.find_related_call(message)
                )
                if call is not None and call.stream not in (None, stream) and _is_replay(message, call):
                    event.owner_stream = call.stream
        position = "known" if event.earlier_record else "next" if exchange.event_count else "first"
        if raw is not None or frame.id or frame.is_oversize:
            exchange.event_count += 1
        if session.transport == LEGACY_SSE:
            exchange.revision = session.revision
        self._emit(("event", exchange.revision, session.transport, exchange.role, position), event)
        if event.record is not None:
            event.record.sent_on_exchange_id = exchange.id
        if should_dispatch and not event.is_replayed:
            if event.owner_stream is None:
                calls.dispatch_messages(value, raw or b"", SERVER, exchange, event.messages)
            else:
                for message in event.messages:
                    calls.track_message(message)
        if is_delivered:
            self._event_index.mark_delivered(exchange, stream, frame, event.record)
            for message in event.messages:
                calls.mark_delivered(message)

    def _handle_delivered_frame(self, exchange: Exchange, frame: Frame) -> None:
        if exchange.stream is not None:
            record = self._event_index.find_event(exchange.session, frame.id) if frame.id else None
            self._event_index.mark_delivered(exchange, exchange.stream, frame, record)
        if frame.data and frame.type in _MESSAGE_TYPES and not frame.is_truncated:
            dispatch_delivered_payload(self._calls, exchange, frame.data, frame)
        elif not frame.is_truncated:
            _emit_delivery(Delivery(exchange, frame))

    def handle_end(self, end: ResponseEnd, active: ActiveExchange) -> None:
        exchange, view = active.exchange, end.view
        session = exchange.session
        if view != DELIVERED and exchange.server_end is None:
            exchange.server_end = end
            if active.sent_reader is not None:
                self._finish_sent_body(exchange, active.sent_reader, end)
            role, intent, media = exchange.role, exchange.request.intent, exchange.media or OTHER
            topic = "end", exchange.revision, session.transport, role, intent, exchange.status, media, end.ended_by
            self._emit(topic, exchange)
        if view != SENT and exchange.client_end is None:
            exchange.client_end = end
            if active.delivered_reader is not None:
                self._finish_delivered_body(exchange, active.delivered_reader, end)
            self._handle_client_end(exchange, end)
        if exchange.server_end is not None and exchange.client_end is not None:
            del self.active_exchanges[exchange.id]

    def _finish_sent_body(self, exchange: Exchange, reader: BodyReader, end: ResponseEnd) -> None:
        if reader.parser is not None:
            truncated_frame = exchange.truncated_frame = reader.parser.close()
            if truncated_frame is not None and exchange.stream is not None:
                exchange.stream.has_sent_retry |= truncated_frame.retry is not None
                if exchange.delivered_head is exchange.head:
                    self._event_index.mark_delivered(exchange, exchange.stream, truncated_frame, None)
            return
        raw = exchange.body = reader.get_body()
        if not raw or not end.is_clean or end.ended_by == "proxy" or exchange.role in ("metadata", "preflight"):
            return
        value = self._calls.parse_payload(raw)
        # Only a successful JSON response must be JSON-RPC. Any other body may be a gateway's error page.
        is_jsonrpc_expected = (
            exchange.status < 300 and exchange.media == JSON and exchange.role in ("call", "initialize")
        )
        if (is_jsonrpc_expected and exchange.session.transport == HTTP) or "jsonrpc" in get_object_at(value):
            exchange.response_messages = self._calls.create_messages(value, raw, SERVER, exchange)
            self._calls.dispatch_messages(value, raw, SERVER, exchange, exchange.response_messages)
            if exchange.delivered_head is exchange.head and exchange.client_end is None:
                for message in exchange.response_messages:
                    self._calls.mark_delivered(message)

    def _finish_delivered_body(self, exchange: Exchange, reader: BodyReader, end: ResponseEnd) -> None:
        if reader.parser is None:
            if end.is_clean and (raw := reader.get_body()):
                dispatch_delivered_payload(self._calls, exchange, raw)
        elif (truncated_frame := reader.parser.close()) is not None:
            self._handle_delivered_frame(exchange, truncated_frame)

    def _handle_client_end(self, exchange: Exchange, end: ResponseEnd) -> None:
        session, stream = exchange.session, exchange.stream
        status = exchange.delivered_head.status if exchange.delivered_head else 0
        if status >= 300:
            self._calls.reject_calls(exchange, status)
            if exchange.role == "delete":
                self._context.rule_cache.put(("failed delete", session.serial_number), end.t)
            if (
                exchange.delivered_head
                and session.lost_at == exchange.delivered_head.t
                and exchange.error.get("code") == METHOD_NOT_FOUND
            ):
                session.lost_at = None  # this 404 was about the method, not the session
        if exchange.is_stateless and end.ended_by == "client":  # in 2026-07-28, closing is how a client cancels
            for call in exchange.calls:
                if call.answered_at is None:
                    self._calls.mark_cancelled(call, end.t)
        if session.transport == LEGACY_SSE and exchange.role == "listen":
            session.closing_at = end.t
        if stream is not None and stream.connection is exchange:
            stream.connection, stream.last_end, stream.last_status = None, end, status
            if exchange.has_gap:  # the client may have received unobserved responses, a cursor or a `retry`
                stream.last_end = None
                for call in stream.calls:
                    self._calls.evict_call(call)
        self._emit(("close", exchange.revision, session.transport, exchange.role, status, end.ended_by), exchange)


def dispatch_delivered_payload(calls: CallTracker, exchange: Exchange, raw: bytes, frame: Frame | None = None) -> None:
    """Track the messages in `raw`, which a fault delivered to the client, and emit their topics."""
    messages: tuple[Message, ...] = calls.create_messages(calls.parse_payload(raw), raw, SERVER, exchange)
    _emit_delivery(Delivery(exchange, frame or raw, messages))
    for message in messages:
        calls.mark_delivered(message)
        method = get_method_label(message.method)
        exchange.context.emit(
            ("delivered_message", exchange.revision, exchange.session.transport, message.kind, method), message
        )


def _emit_delivery(delivery: Delivery) -> None:
    exchange = delivery.exchange
    exchange.context.emit(("delivery", exchange.revision, exchange.session.transport), delivery)


def _is_replay(message: Message, call: Call) -> bool:
    """Whether `message`, which concerns `call` but came on another stream's resume, is from the event store.

    Otherwise the server generated it while the resume was connected, and only chose the wrong stream for it.
    """
    resume, stream = message.exchange, call.stream
    if stream is None or call.request.t > resume.request.t:
        return False
    digest = hash(message.raw)
    if any(record.digest == digest for record in stream.event_records):
        return True
    if message.kind == NOTIFICATION and stream.connection is call.exchange:  # it never had to be stored
        return False
    accepted_at = resume.head.t if resume.head else resume.request.t
    return not resume.session.is_timed or message.t - accepted_at <= resume.context.deadlines.grace


def _find_broken_stream(session: Session, cursor: str) -> Stream | None:
    """Return the only broken stream that recently carried `cursor`, an evicted or ambiguous event ID."""
    broken_streams = {call.stream for call in session.calls.values() if call.stream and call.stream.connection is None}
    matches = [
        stream
        for stream in broken_streams
        if any(record.id == cursor for record in stream.event_records[-_MAX_CURSOR_LAG_EVENTS:])
    ]
    return matches[0] if len(matches) == 1 and session.has_single_client else None


def _is_session_request(request: Request, session: Session) -> bool:
    """Return whether a 404 for `request` refers to `session`, and not to a wrong path or an invalid probe request."""
    is_same_path = urlsplit(request.url).path.rstrip("/") == urlsplit(session.server.url).path.rstrip("/")
    return is_same_path and request.intent in ORDINARY_INTENTS
