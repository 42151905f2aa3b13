"""Consumes observations, updates the protocol state, and emits topics."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from mcp_audit.config.limits import Limits
from mcp_audit.observations.types import (
    CLIENT,
    DELIVERED,
    CommandExit,
    FaultFired,
    Gap,
    Observation,
    ProcessEvent,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
    StdioChunk,
    Stop,
    Unaudited,
)
from mcp_audit.protocol.body_reader import BodyReader
from mcp_audit.protocol.calls import CallTracker
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.hooks import get_method_label
from mcp_audit.protocol.http import ActiveExchange, HttpTracker
from mcp_audit.protocol.model import Call, Exchange, LifecycleEvent
from mcp_audit.protocol.request_classifier import may_open_legacy_stream
from mcp_audit.protocol.revisions import METHODS, STDIO
from mcp_audit.protocol.sessions import SessionRegistry
from mcp_audit.protocol.stdio import StdioTracker
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.headers import SSE, parse_media_type
from mcp_audit.wire.jsonrpc import get_object_at, make_id_key
from mcp_audit.wire.unaudited import UnauditedReason, migrate_reason

_MAX_BUFFERED_OBSERVATIONS = 64  # per undecided GET
_FIRST_EVENT_LIMITS = Limits(message_bytes=1 << 16)

type _ResponseObservation = ResponseHead | ResponseChunk | ResponseEnd | Gap


@dataclass(slots=True)
class _UndecidedExchange:
    """A GET for an event stream outside any session. Its first event shows whether it is HTTP+SSE."""

    request: Request
    observations: list[_ResponseObservation]
    reader: BodyReader | None = None


class Tracker:
    """Passes each observation of MCP traffic to `listeners`, and drops all others."""

    def __init__(self, context: Context, listeners: list[Callable[[Observation], None]]) -> None:
        self.context = context
        self.calls = CallTracker(context)
        self.sessions = SessionRegistry(context, self.calls.close_call)
        self.http = HttpTracker(context, self.sessions, self.calls)
        self.stdio = StdioTracker(context, self.sessions, self.calls)
        self.undecided_exchanges: dict[int, _UndecidedExchange] = {}
        self._http_exchange_count = 0
        self._listeners = listeners
        self._restarted_at = -math.inf
        self._response_handlers: dict[type, Callable[[Any, ActiveExchange], None]] = {
            ResponseHead: self.http.handle_head,
            ResponseChunk: self.http.handle_chunk,
            ResponseEnd: self.http.handle_end,
            Gap: lambda gap, active: self.http.record_gap(migrate_reason(gap.reason), active),
        }

    @property
    def exchange_count(self) -> int:
        return self._http_exchange_count + self.stdio.exchange_count

    def feed_request(self, request: Request) -> None:
        if not _is_parsable_url(request.url):
            self.context.unaudited[UnauditedReason.URL_INVALID] += 1
        elif (
            request.http_method == "GET"
            and may_open_legacy_stream(request)
            and not self.sessions.has_streamable_http_session(request)
        ):
            self.undecided_exchanges[request.exchange_id] = _UndecidedExchange(request, [])
        else:
            self._begin_exchange(request)

    def feed_response(self, response: _ResponseObservation) -> None:
        if (active := self.http.active_exchanges.get(response.exchange_id)) is not None:
            self._response_handlers[type(response)](response, active)
            for listener in self._listeners:
                listener(response)
        elif response.exchange_id in self.undecided_exchanges:
            self._classify_undecided(response)
        elif type(response) is Gap:
            self.stdio.record_gap(response)

    def feed_other(self, observation: Observation) -> None:
        """Process an observation that is not part of an HTTP exchange."""
        if type(observation) is StdioChunk:
            self.stdio.handle_chunk(observation)
        elif type(observation) is ProcessEvent:
            self.stdio.handle_process_event(observation)
        elif type(observation) is FaultFired:
            if observation.exchange_id in self.undecided_exchanges:
                self._replay_undecided(observation.exchange_id, is_legacy=False)
            self._handle_fault_fired(observation)
        elif type(observation) is CommandExit:
            self._handle_client_exit(observation)
        elif type(observation) is Stop:
            self.calls.finish_open_calls()
        elif type(observation) is Unaudited:
            self.context.unaudited[observation.reason] += observation.count
            if observation.is_global:
                self._record_global_gap(observation)
        for listener in self._listeners:
            listener(observation)

    def sweep_open_state(self) -> None:
        """Finish and evict abandoned calls, then emit a topic for each open exchange and each open call."""
        self.calls.finish_unanswerable_calls()
        self.calls.evict_abandoned()
        for active in list(self.http.active_exchanges.values()):
            exchange = active.exchange
            if exchange.server_end is None and exchange.request.t > self._restarted_at:
                self.context.emit(
                    ("open_exchange", exchange.revision, exchange.session.transport, exchange.role), exchange
                )
        for call in [call for call in self.calls.open_calls if call.request.t > self._restarted_at]:
            method = get_method_label(call.method)
            exchange = call.exchange
            self.context.emit(("waiting", exchange.revision, exchange.session.transport, call.sender, method), call)

    def restart_tracking(self) -> None:
        """Continue after a Stop or a gap. Exchanges and calls that were open may have ended unobserved."""
        self._restarted_at = self.context.now
        self.sessions.restart_tracking()
        for stdio_session in self.stdio.active_sessions.values():
            stdio_session.session.whole = False

    def _record_global_gap(self, unaudited: Unaudited) -> None:
        """End all open exchanges and evict all open calls, because any of them may have lost observations."""
        self.undecided_exchanges.clear()
        for exchange_id in [*self.http.active_exchanges, *self.stdio.active_sessions]:
            self.feed_response(Gap(unaudited.t, exchange_id, unaudited.reason))
            self.feed_response(ResponseEnd(unaudited.t, exchange_id, "proxy", False))
        for stdio_session in self.stdio.active_sessions.values():
            stdio_session.is_misaligned = True
            stdio_session.line_readers.clear()
        for call in list(self.calls.open_calls):
            self.calls.evict_call(call)
        self.restart_tracking()
        self.sessions.mark_gap()

    def flush_undecided(self) -> None:
        """Process the undecided GETs as Streamable HTTP, because no more observations will arrive."""
        for exchange_id in list(self.undecided_exchanges):
            self._replay_undecided(exchange_id, is_legacy=False)

    def _begin_exchange(self, request: Request, is_legacy: bool = False) -> None:
        if self.http.handle_request(request, is_legacy) is not None:
            self._http_exchange_count += 1
            for listener in self._listeners:
                listener(request)

    def _classify_undecided(self, observation: _ResponseObservation) -> None:
        undecided = self.undecided_exchanges[observation.exchange_id]
        undecided.observations.append(observation)
        is_legacy: bool | None = False
        try:
            if (
                type(observation) is not Gap
                and type(observation) is not ResponseEnd
                and getattr(observation, "view", None) == DELIVERED
            ):
                is_legacy = None
            elif (
                type(observation) is ResponseHead
                and observation.status == 200
                and parse_media_type(observation.headers.get("content-type", "")) == SSE
            ):
                undecided.reader, is_legacy = BodyReader(observation, True, _FIRST_EVENT_LIMITS), None
            elif type(observation) is ResponseChunk and undecided.reader is not None:
                first_frame = next(
                    (
                        frame
                        for frame in undecided.reader.feed(observation.data)
                        if frame.data is not None or frame.is_oversize
                    ),
                    None,
                )
                is_legacy = first_frame.type == "endpoint" if first_frame else None
                if first_frame and not is_legacy and b'"jsonrpc"' in (first_frame.data or b""):
                    self._register_server_if_mcp(undecided, first_frame.data or b"")
        except UndecodableError:
            pass
        if is_legacy is not None or len(undecided.observations) >= _MAX_BUFFERED_OBSERVATIONS:
            self._replay_undecided(observation.exchange_id, bool(is_legacy))

    def _register_server_if_mcp(self, undecided: _UndecidedExchange, data: bytes) -> None:
        """Register the URL of `undecided` as an MCP endpoint if `data`, its first event, is an MCP message."""
        method = get_object_at(self.calls.parse_payload(data)).get("method")
        if type(method) is str and method in METHODS and "/" in method:
            self.sessions.get_or_create_server(undecided.request.url)

    def _replay_undecided(self, exchange_id: int, is_legacy: bool) -> None:
        undecided = self.undecided_exchanges.pop(exchange_id)
        self._begin_exchange(undecided.request, is_legacy)
        for observation in undecided.observations:
            self.feed_response(observation)

    def get_fault_targets(self, fired: FaultFired) -> tuple[Exchange, tuple[Call, ...]] | None:
        """Return the exchange that the fault acted on, and the calls that it may have affected."""
        if (active := self.http.active_exchanges.get(fired.exchange_id)) is not None:
            exchange = active.exchange
            if exchange.session.endpoint is not None and exchange.role == "listen":
                return exchange, tuple(call for call in exchange.session.calls.values() if call.sender == CLIENT)
            return exchange, exchange.stream.calls if exchange.stream else exchange.calls
        if (stdio_session := self.stdio.active_sessions.get(fired.exchange_id)) is not None:
            call = stdio_session.session.calls.get((CLIENT, make_id_key(fired.request_id)))
            return (call.exchange, (call,)) if call else (stdio_session.latest_exchange, ())
        return None

    def _handle_fault_fired(self, fired: FaultFired) -> None:
        if (targets := self.get_fault_targets(fired)) is not None:
            exchange = targets[0]
            exchange.is_faulted = True
            exchange.is_altered |= fired.effect == "alters-request"
            exchange.session.is_altered |= fired.effect in ("alters", "alters-request")
            lifecycle_event = LifecycleEvent("fired", exchange, fired.t, fired.effect)
            self.context.emit(
                ("lifecycle_event", exchange.revision, exchange.session.transport, "fired"), lifecycle_event
            )

    def _handle_client_exit(self, observation: CommandExit) -> None:
        stdio_sessions = (stdio_session.session for stdio_session in self.stdio.active_sessions.values())
        for session in (*self.sessions.list_sessions(), *stdio_sessions):
            request = Request(observation.t, 0, "", session.server.url, {})
            exchange = Exchange(0, self.context, request, session, "other", session.revision)
            lifecycle_event = LifecycleEvent(
                "client-exited",
                exchange,
                observation.t,
                "hung" if observation.status is None else str(observation.status),
            )
            self.context.emit(
                ("lifecycle_event", session.revision, session.transport, "client-exited"), lifecycle_event
            )
            if session.closing_at is None and session.transport != STDIO:  # an earlier crash may be reported later
                session.closing_at = observation.t


@lru_cache(128)
def _is_parsable_url(url: str) -> bool:
    """Return whether urlsplit accepts `url`. Sessions and rules rely on this."""
    try:
        urlsplit(url)
    except ValueError:
        return False
    return True
