"""Tracks the pipes of a stdio server. Each line from the client is an exchange, which includes its response."""

from dataclasses import dataclass, field
from typing import Any, Final

from mcp_audit.observations.types import BOTH, CLIENT, DELIVERED, SERVER, Gap, ProcessEvent, Request, StdioChunk
from mcp_audit.protocol.calls import CallTracker, UnreadablePayload
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.exchange_factory import get_stateless_revision
from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.http import dispatch_delivered_payload
from mcp_audit.protocol.line_reader import LineReader
from mcp_audit.protocol.model import Call, Exchange, LifecycleEvent, Message, Session
from mcp_audit.protocol.request_classifier import Role
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS, META_PREFIX, META_VERSION, STDIO
from mcp_audit.protocol.sessions import SessionRegistry
from mcp_audit.wire.jsonrpc import NOTIFICATION, get_object_at, make_id_key

# Signals with an application-defined meaning. They do not ask the server to exit.
USER_SIGNALS: Final = frozenset({"SIGUSR1", "SIGUSR2"})


@dataclass(slots=True)
class StdioSession:
    request: Request  # a placeholder for the HTTP request of other exchanges
    session: Session
    latest_exchange: Exchange  # of the latest client request; its revision applies to unrelated messages
    line_readers: dict[str, LineReader] = field(default_factory=dict)
    is_misaligned: bool = False  # chunks were dropped, so the next chunk of each pipe may start inside a line
    client_line_count: int = 0
    has_traffic: bool = False
    is_identified: bool = False  # its serverInfo has been seen
    intent: str | None = None  # of the latest chunk from the probe
    stderr: str = ""


class StdioTracker:
    def __init__(self, context: Context, sessions: SessionRegistry, calls: CallTracker) -> None:
        self._context = context
        self._sessions = sessions
        self._calls = calls
        self.active_sessions: dict[int, StdioSession] = {}
        # One for each line from a client. A session with traffic counts as at least one.
        self.exchange_count = 0

    def handle_process_event(self, process_event: ProcessEvent) -> None:
        if process_event.kind == "started":
            request = Request(process_event.t, process_event.exchange_id, "STDIO", f"stdio:{process_event.detail}", {})
            session = self._sessions.create_session(
                self._sessions.get_or_create_server(request.url), STDIO, has_single_client=True, is_complete=True
            )
            initial_exchange = Exchange(process_event.exchange_id, self._context, request, session, "other", None)
            self.active_sessions[process_event.exchange_id] = StdioSession(request, session, initial_exchange)
        if (stdio_session := self.active_sessions.get(process_event.exchange_id)) is None:
            return
        if process_event.kind == "stderr":
            stdio_session.stderr = process_event.detail
            return
        if process_event.kind in ("stdin-closed", "exited"):
            for source in (CLIENT,) if process_event.kind == "stdin-closed" else (CLIENT, SERVER):
                if source in stdio_session.line_readers:
                    self._dispatch_payloads(
                        stdio_session, source, stdio_session.line_readers[source].flush(), is_delivered=False
                    )
        exchange = self._create_exchange(stdio_session, "other")
        lifecycle_event = LifecycleEvent(
            process_event.kind, exchange, process_event.t, process_event.detail, stdio_session.stderr
        )
        self._context.emit(("lifecycle_event", exchange.revision, STDIO, process_event.kind), lifecycle_event)
        is_shutdown = process_event.kind != "started" and process_event.detail not in USER_SIGNALS
        if (is_shutdown or process_event.kind == "exited") and stdio_session.session.closing_at is None:
            stdio_session.session.closing_at = process_event.t
        if process_event.kind == "exited":
            self._calls.finish_open_calls(stdio_session.session)
            del self.active_sessions[process_event.exchange_id]

    def handle_chunk(self, chunk: StdioChunk) -> None:
        if (stdio_session := self.active_sessions.get(chunk.exchange_id)) is None:
            return
        if not stdio_session.has_traffic:
            stdio_session.has_traffic = True
            self.exchange_count += 1
        if chunk.intent is not None:
            stdio_session.intent = chunk.intent
        source = DELIVERED if chunk.view == DELIVERED else chunk.sender
        if source not in stdio_session.line_readers:
            stdio_session.line_readers[source] = LineReader(
                self._context.limits.message_bytes, self._calls.parse_payload, stdio_session.is_misaligned
            )
        self._dispatch_payloads(
            stdio_session, source, stdio_session.line_readers[source].feed(chunk.data), is_delivered=chunk.view == BOTH
        )

    def record_gap(self, gap: Gap) -> None:
        if (stdio_session := self.active_sessions.get(gap.exchange_id)) is not None:
            self._calls.mark_unaudited(stdio_session.latest_exchange, gap.reason)

    def _dispatch_payloads(
        self, stdio_session: StdioSession, source: str, payloads: list[tuple[bytes, Any]], is_delivered: bool
    ) -> None:
        for line, value in payloads:
            if type(value) is UnreadablePayload and b'"jsonrpc"' in line and source != DELIVERED:
                stdio_session.session.whole = False  # the line contains an unreadable message
            if source == DELIVERED:
                dispatch_delivered_payload(self._calls, self._create_exchange(stdio_session, "other"), line)
            elif source == CLIENT:
                self._handle_client_line(stdio_session, line, value)
            else:
                self._handle_server_line(stdio_session, line, value, is_delivered)

    def _handle_client_line(self, stdio_session: StdioSession, line: bytes, value: Any) -> None:
        stdio_session.client_line_count += 1
        if stdio_session.client_line_count > 1:  # the first chunk of the session has been counted
            self.exchange_count += 1
        body, session = get_object_at(value), stdio_session.session
        exchange = self._create_exchange(stdio_session, "call" if "method" in body and "id" in body else "notify")
        if exchange.role == "call":
            meta = get_object_at(body, "params", "_meta")
            if body["method"] == "initialize":
                requested_version = get_object_at(body, "params").get("protocolVersion")
                exchange.role, exchange.is_stateless = "initialize", False
                exchange.revision = requested_version if requested_version in HANDSHAKE_REVISIONS else None
            elif META_VERSION in meta and session.negotiated_at is None:
                exchange.is_stateless, exchange.revision = (
                    True,
                    get_stateless_revision(
                        self._context, meta[META_VERSION], is_probe=stdio_session.intent is not None
                    ),
                )
            elif exchange.is_stateless and not session.server.is_stateless:
                # The client may have fallen back from 2026-07-28.
                exchange.is_stateless, exchange.revision = False, None
            stdio_session.latest_exchange = exchange
        exchange.messages = self._calls.create_messages(value, line, CLIENT, exchange)
        self._calls.dispatch_messages(value, line, CLIENT, exchange, exchange.messages)
        session.active_at = self._context.now

    def _handle_server_line(self, stdio_session: StdioSession, line: bytes, value: Any, is_delivered: bool) -> None:
        exchange = self._create_exchange(stdio_session, "listen")
        if exchange.is_stateless and not stdio_session.session.server.is_stateless:
            exchange.revision = None
        messages = self._calls.create_messages(value, line, SERVER, exchange)
        for message in messages:
            if (call := self._calls.find_related_call(message) or _find_subscription(message)) is not None:
                message.exchange, message.revision = call.exchange, call.exchange.revision
        self._calls.dispatch_messages(value, line, SERVER, messages[0].exchange if messages else exchange, messages)
        if is_delivered:
            for message in messages:
                self._calls.mark_delivered(message)
        if not stdio_session.is_identified and SERVER in stdio_session.session.peer_names:
            self._identify_server(stdio_session)

    def _identify_server(self, stdio_session: StdioSession) -> None:
        """Equal commands can start different servers, depending on the environment. Their serverInfo shows that."""
        session, stdio_session.is_identified = stdio_session.session, True
        implementation = session.peer_names[SERVER]
        if session.server.implementation not in (None, implementation):
            session.server = self._sessions.get_or_create_server(f"{session.server.url} ({implementation})")
        session.server.implementation = implementation

    def _create_exchange(self, stdio_session: StdioSession, role: Role) -> Exchange:
        latest_exchange, session = stdio_session.latest_exchange, stdio_session.session
        request = Request(self._context.now, latest_exchange.id, "STDIO", stdio_session.request.url, {})
        request.intent = stdio_session.intent
        revision = latest_exchange.revision if session.negotiated_at is None else session.revision
        return Exchange(
            latest_exchange.id, self._context, request, session, role, revision, latest_exchange.is_stateless
        )


def _find_subscription(message: Message) -> Call | None:
    """Return the open subscriptions/listen or events/stream call that a notification belongs to or cancels."""
    if message.kind != NOTIFICATION:
        return None
    request_id = message.meta.get(META_PREFIX + "subscriptionId")
    if message.method == "notifications/cancelled":
        request_id = message.params.get("requestId")
    call = None if request_id is None else message.session.calls.get((CLIENT, make_id_key(request_id)))
    return call if call is not None and call.method in SUBSCRIPTION_METHODS else None
