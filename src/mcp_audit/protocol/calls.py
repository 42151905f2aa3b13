"""Parses messages, and matches each to the call that it opens, responds to, cancels or reports progress on."""

import sys
from collections.abc import Hashable
from typing import Any

from mcp_audit.observations.types import CLIENT, SERVER, Party
from mcp_audit.protocol.call_record import CallRecord, RecordStatus, classify_response
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.hooks import get_method_label
from mcp_audit.protocol.model import Call, Event, Exchange, Message, Payload, Session
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, META_PREFIX, STDIO, get_known_revision
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.util.gc_tuning import LARGE_MESSAGE_BYTES, GcScheduler
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.jsonrpc import NOTIFICATION, REQUEST, RESPONSE_KINDS, RESULT, get_object_at, make_id_key
from mcp_audit.wire.unaudited import UnauditedReason

_PEER: dict[Party, Party] = {CLIENT: SERVER, SERVER: CLIENT}
_STATELESS_ERROR_CODES = (-32020, -32021, -32022)
_STATELESS_RESULT_FIELDS = frozenset(
    {"resultType", "supportedVersions", "cacheScope", "ttlMs", "inputRequests", "requestState"}
)
_MAX_BATCH_MESSAGES = 10_000
_MAX_JSON_VALUES = 3_000_000  # per message, estimated from its commas and brackets
_BYTES_PER_VALUE = 64
_MAX_SHARED_CAPABILITIES = 128
_MAX_SHARED_CAPABILITIES_CHARS = 2048
_ABANDONED_LIMIT_DIVISOR = 10  # abandoned and cancelled calls may use 10% of the limits on open calls


class UnreadablePayload:
    """A payload without a JSON value: it is invalid (`parse_error`) or exceeds a limit (`limit_reason`)."""

    def __init__(self, parse_error: str = "", limit_reason: str = "") -> None:
        self.parse_error, self.limit_reason = parse_error, limit_reason


class CallTracker:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._emit = context.emit
        self._methods_by_request_id: BoundedCache[str] = BoundedCache(context.limits.remembered)
        self._shared_capabilities: BoundedCache[jsonrpc.JsonObject] = BoundedCache(_MAX_SHARED_CAPABILITIES)
        self._open_bytes = 0
        self.gc_scheduler = GcScheduler()
        self.open_calls: dict[Call, int] = {}  # oldest first, each with its share of the request's bytes
        self.call_count = 0
        self.message_count = 0

    def parse_payload(self, raw: bytes) -> Any:
        """Return the JSON value in `raw`, or an UnreadablePayload."""
        limits, size_bytes = self._context.limits, len(raw)
        if size_bytes > limits.message_bytes:
            return UnreadablePayload(limit_reason=UnauditedReason.MESSAGE_SIZE_LIMIT)
        if size_bytes > LARGE_MESSAGE_BYTES:
            value_count = jsonrpc.estimate_value_count(raw) if size_bytes > _MAX_JSON_VALUES else 0
            if value_count > _MAX_JSON_VALUES:
                return UnreadablePayload(limit_reason=UnauditedReason.MESSAGE_VALUE_LIMIT)
            self.gc_scheduler.collect_if_due(size_bytes + value_count * _BYTES_PER_VALUE)
        try:
            value = jsonrpc.parse_json(raw)
            if jsonrpc.may_be_deeper_than(raw, limits.depth) and jsonrpc.is_deeper_than(value, limits.depth):
                raise jsonrpc.TooDeepError
            if (
                type(value) is list
                and len(value) > _MAX_BATCH_MESSAGES
                and raw.count(b"{") + raw.count(b"[") > limits.depth  # an array of scalars is not a batch of messages
            ):
                return UnreadablePayload(limit_reason=UnauditedReason.BATCH_LIMIT)
        except jsonrpc.TooDeepError:
            return UnreadablePayload(limit_reason=UnauditedReason.MESSAGE_DEPTH_LIMIT)
        except jsonrpc.NotJsonError as error:
            return UnreadablePayload(str(error))
        return value

    def create_messages(
        self, value: Any, raw: bytes, sender: Party, exchange: Exchange, event: Event | None = None
    ) -> tuple[Message, ...]:
        """Return the messages in `value`, the result of parse_payload(`raw`)."""
        if type(value) is list:
            return tuple(Message(item, raw, sender, exchange, event) for item in value)
        if type(value) is not UnreadablePayload:
            return (Message(value, raw, sender, exchange, event),)
        if value.limit_reason:
            self.mark_unaudited(exchange, value.limit_reason)
        return ()

    def mark_unaudited(self, exchange: Exchange, reason: str) -> None:
        """Count `reason`, and mark `exchange` and its session as incompletely observed."""
        self._context.unaudited[reason] += 1
        session = exchange.session
        exchange.has_gap, session.whole = True, False
        session.last_gap_at = session.server.last_gap_at = self._context.now

    def dispatch_messages(
        self, value: Any, raw: bytes, sender: Party, exchange: Exchange, messages: tuple[Message, ...]
    ) -> None:
        """Track `messages`, and emit the topics for them and for their payload."""
        transport = exchange.session.transport
        if type(value) is list:
            payload = Payload(raw, sender, exchange, self._context.now, messages=messages)
            self._emit(("batch", exchange.revision, transport, sender), payload)
        elif type(value) is UnreadablePayload and value.parse_error:
            payload = Payload(raw, sender, exchange, self._context.now, value.parse_error)
            self._emit(("invalid_json", exchange.revision, transport, sender), payload)
        for message in messages:
            self.track_message(message)
            method = get_method_label(message.method)
            self._emit(("message", message.revision, transport, sender, message.kind, method), message)

    def track_message(self, message: Message) -> None:
        self.message_count += 1
        kind = message.kind
        if kind == REQUEST:
            self._track_request(message)
        elif kind == NOTIFICATION:
            if message.method == "notifications/progress":
                if (call := self.find_related_call(message)) is not None:
                    message.call, call.active_at = call, message.t
            elif message.method == "notifications/cancelled":
                self._track_cancellation(message)
        elif kind in RESPONSE_KINDS:
            self._track_response(message)

    def find_related_call(self, message: Message) -> Call | None:
        """Return the peer's open call that `message`, a response or a progress notification, refers to."""
        exchange, caller = message.exchange, _PEER[message.sender]
        session = exchange.session
        stream_calls = exchange.stream.calls if exchange.stream and caller == CLIENT else ()
        if message.kind == NOTIFICATION:
            if message.method != "notifications/progress":
                return None
            token = make_id_key(message.params.get("progressToken"))
            for call in stream_calls:
                if call.progress_token == token:
                    return call
            return session.calls_by_progress_token.get((caller, token)) if session.has_single_client else None
        if message.kind == REQUEST or message.id is None:
            return None
        key = make_id_key(message.id)
        for call in stream_calls:
            if call.key == key:
                return call
        if not session.has_single_client and caller == CLIENT:
            return None
        session_call = session.calls.get((caller, key))
        # A JavaScript peer responds to the ID 1.0 with the ID 1.
        if session_call is None and type(message.id) is int and abs(message.id) < 1e308:
            return session.calls.get((caller, make_id_key(float(message.id))))
        return session_call

    def mark_delivered(self, message: Message) -> None:
        """Record that the server's `message` was delivered to the client. A response closes its call."""
        if message.kind in RESPONSE_KINDS:
            call = message.call or self.find_related_call(message)
            if call is not None and call.answered_at is None:
                message.call, message.method = call, call.request.method
                call.answered_at = self._context.now
                head = call.exchange.delivered_head
                if head is not None and head.status >= 300:
                    self._finish_call(call, "http-error", message, head.status)
                else:
                    self._finish_call(call, classify_response(message), message)
                self.close_call(call)

    def reject_calls(self, exchange: Exchange, status: int) -> None:
        """Close the calls of `exchange` with the HTTP error `status`, and free their IDs for a retry."""
        for call in exchange.calls:
            call.http_error_status = status
            self._finish_call(call, "http-error", http_status=status)
            self.close_call(call)
            if not call.request.is_duplicate:
                self._methods_by_request_id.discard((exchange.session.serial_number, CLIENT, call.key))

    def mark_cancelled(self, call: Call, cancelled_at: float) -> None:
        """Finish `call` as cancelled. It stays in `open_calls`, because the peer may still send messages for it."""
        call.cancelled_at = cancelled_at
        self._finish_call(call, "cancelled")

    def finish_open_calls(self, session: Session | None = None) -> None:
        """Finish the open calls of `session`, or of all sessions, as unanswered."""
        for call in self.open_calls:
            if session is None or call.exchange.session is session:
                self._finish_call(call, "unanswered")

    def finish_unanswerable_calls(self) -> None:
        """Finish the open calls that are abandoned, or that the end of their session left without a connection."""
        for call in self.open_calls:
            if not call.is_finished and (call.is_abandoned or _is_disconnected_by_session_end(call)):
                self._finish_call(call, "unanswered")

    def _finish_call(
        self, call: Call, status: RecordStatus, response: Message | None = None, http_status: int | None = None
    ) -> None:
        """Emit the CallRecord of `call`, unless it has been emitted."""
        if call.is_finished:
            return
        call.is_finished = True
        exchange = call.exchange
        is_stream_broken = status == "unanswered" and call.status == "broken"
        record = CallRecord(call, status, self._context.now, response, http_status, is_stream_broken)
        self._emit(
            ("call_finished", exchange.revision, exchange.session.transport, call.request.sender, status), record
        )

    def evict_call(self, call: Call) -> None:
        """Close `call` because its outcome can no longer be observed, and free its ID."""
        call.exchange.has_gap = True
        self.close_call(call)
        self._methods_by_request_id.discard((call.exchange.session.serial_number, call.sender, call.key))

    def evict_abandoned(self) -> None:
        """Evict the oldest cancelled or abandoned calls beyond 10% of the limits on open calls."""
        context = self._context
        remaining_count, remaining_bytes = (
            context.limits.open_calls // _ABANDONED_LIMIT_DIVISOR,
            context.limits.open_call_bytes // _ABANDONED_LIMIT_DIVISOR,
        )
        if len(self.open_calls) <= remaining_count and self._open_bytes <= remaining_bytes:
            return
        grace_cutoff = context.now - context.deadlines.grace
        for call in [call for call in reversed(self.open_calls) if call.is_abandoned_or_cancelled]:
            if (call.stream and call.stream.connection) or (call.cancelled_at or 0) > grace_cutoff:
                continue
            remaining_count, remaining_bytes = remaining_count - 1, remaining_bytes - self.open_calls[call]
            if remaining_count < 0 or remaining_bytes < 0:
                call.exchange.session.whole = False  # a late message for it would appear to match no call
                self.evict_call(call)

    def _track_request(self, message: Message) -> None:
        exchange, sender, key = message.exchange, message.sender, make_id_key(message.id)
        session = exchange.session
        call = message.call = Call(message, key, exchange, message.t)
        if session.has_single_client:
            cache_key = session.serial_number, sender, key
            if exchange.is_stateless:
                earlier = session.calls.get((sender, key))
                message.is_duplicate = earlier is not None and earlier.cancelled_at is None
            else:
                message.is_duplicate = self._methods_by_request_id.get(cache_key) is not None
            self._methods_by_request_id.put(cache_key, get_method_label(message.method))
        session.calls[sender, key] = call
        if "progressToken" in message.meta:
            call.progress_token = make_id_key(message.meta["progressToken"])
            session.calls_by_progress_token.setdefault((sender, call.progress_token), call)
        if sender == CLIENT:
            exchange.calls += (call,)
            if (stream := exchange.stream) is not None:
                call.stream = stream
                stream.calls += (call,)
                if not stream.method:
                    stream.method, stream.call_id = message.method[:64], key if type(key) is not tuple else "..."
            if message.method == "initialize":
                self._store_peer_info(session, CLIENT, message.params, "clientInfo")
            elif exchange.is_stateless and CLIENT not in session.peer_names:
                _store_peer_name(session, CLIENT, message.meta.get(META_PREFIX + "clientInfo"))
        self.call_count += 1
        request_bytes = self.open_calls[call] = len(message.raw) // (len(exchange.messages) or 1)
        self._open_bytes += request_bytes
        limits = self._context.limits
        while len(self.open_calls) > limits.open_calls or self._open_bytes > limits.open_call_bytes:
            oldest = next(iter(self.open_calls))
            self.mark_unaudited(oldest.exchange, UnauditedReason.OPEN_CALL_LIMIT)
            self.evict_call(oldest)

    def _track_response(self, message: Message) -> None:
        exchange = message.exchange
        session = exchange.session
        call = self.find_related_call(message)
        if call is None:
            self._match_closed_call(message, _PEER[message.sender], make_id_key(message.id))
        else:
            message.call, message.method = call, call.request.method
            message.is_duplicate = call.response is not None
            if not message.is_duplicate:
                call.response = message
            if message.sender == CLIENT:
                call.answered_at = message.t
                self._finish_call(call, classify_response(message), message)
                self.close_call(call)
            elif message.method == "initialize" and message.kind == RESULT and not message.is_duplicate:
                self._apply_initialize_result(session, message)
        if exchange.is_stateless and message.sender == SERVER and not session.server.is_stateless:
            if _is_stateless_response(message):
                session.server.is_stateless = True
                message.revision = exchange.revision = call.request.revision if call else exchange.revision
                _store_peer_name(session, SERVER, message.meta.get(META_PREFIX + "serverInfo"))
            else:  # an older server may reject a stateless request in any way, or serve it under its own revision
                message.revision = exchange.revision = None

    def _track_cancellation(self, message: Message) -> None:
        session, key = message.exchange.session, make_id_key(message.params.get("requestId"))
        call = message.call = session.calls.get((message.sender, key))
        if call is None:
            message.is_duplicate = (
                self._methods_by_request_id.get((session.serial_number, message.sender, key)) is not None
            )
        elif call.cancelled_at is None:
            self.mark_cancelled(call, message.t)

    def _match_closed_call(self, message: Message, caller: Party, key: Hashable) -> None:
        if (
            method := self._methods_by_request_id.get((message.exchange.session.serial_number, caller, key))
        ) is not None:
            message.method, message.is_duplicate = method, True

    def _apply_initialize_result(self, session: Session, message: Message) -> None:
        version = message.result.get("protocolVersion")
        session.version = version[:64] if type(version) is str else None
        # 2026-07-28 has no handshake, so the rules of no revision describe a session that negotiates it.
        revision = session.version if session.version in HANDSHAKE_REVISIONS else None
        message.revision = message.exchange.revision = session.revision = revision
        session.negotiated_at = message.t
        self._store_peer_info(session, SERVER, message.result, "serverInfo")
        if session.version and not get_known_revision(session.version) and message.exchange.request.intent is None:
            add_unknown_revision_note(self._context, session.version)

    def _store_peer_info(self, session: Session, party: Party, body: jsonrpc.JsonObject, info_key: str) -> None:
        capabilities = _summarize_capabilities(get_object_at(body, "capabilities"), 4)
        if len(key := repr(capabilities)) <= _MAX_SHARED_CAPABILITIES_CHARS:  # most sessions declare the same
            if (shared := self._shared_capabilities.get_and_touch(key)) is None:
                self._shared_capabilities.put(key, shared := capabilities)
            capabilities = shared
        session.capabilities[party] = capabilities
        _store_peer_name(session, party, body.get(info_key))

    def close_call(self, call: Call) -> None:
        """Remove `call` from all tables of open calls. If it is not finished, finish it as unanswered."""
        if call not in self.open_calls:
            return
        if not call.is_finished:
            self._finish_call(call, "unanswered")
        self._open_bytes -= self.open_calls.pop(call)
        session, sender = call.exchange.session, call.request.sender
        if session.calls.get((sender, call.key)) is call:
            del session.calls[sender, call.key]
        if (
            call.progress_token is not None
            and session.calls_by_progress_token.get((sender, call.progress_token)) is call
        ):
            del session.calls_by_progress_token[sender, call.progress_token]
        if (stream := call.stream) is not None:
            stream.calls = () if len(stream.calls) == 1 else tuple(c for c in stream.calls if c is not call)


def add_unknown_revision_note(context: Context, version: str) -> None:
    context.add_note(f"Revision {version[:32]!a} is unknown to this release: only JSON-RPC and SSE rules were applied.")


def _is_disconnected_by_session_end(call: Call) -> bool:
    """Return False on stdio: a server may respond after its stdin is closed, so its exit finishes the calls."""
    session = call.exchange.session
    if session.transport == STDIO or not session.is_terminated:
        return False
    stream = call.stream or session.standalone_stream
    return call.exchange.client_end is not None and not (stream and stream.connection)


def _is_stateless_response(response: Message) -> bool:
    """Return whether `response` has a field or an error code that only a 2026-07-28 server sends."""
    if response.kind != RESULT:
        return response.error.get("code") in _STATELESS_ERROR_CODES
    return not _STATELESS_RESULT_FIELDS.isdisjoint(response.result) or META_PREFIX + "serverInfo" in response.meta


def _summarize_capabilities(capabilities: jsonrpc.JsonObject, depth: int) -> jsonrpc.JsonObject:
    """Return the names and flags in `capabilities`, down to `depth`. This bounds the memory of a session."""
    return {
        name: _summarize_capabilities(value, depth - 1) if type(value) is dict else bool(value)
        for name, value in list(capabilities.items())[: 32 if depth else 0]
        if len(name) <= 100 and value is not None
    }


def _store_peer_name(session: Session, party: Party, info: Any) -> None:
    if type(info) is dict:
        name = f"{info.get('name', '')} {info.get('version', '')}".strip()
        session.peer_names[party] = sys.intern(name) if len(name) <= 200 else "(a very long name)"
