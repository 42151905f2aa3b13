"""A fast path from a recording to CallRecords, for an audit that has no rules.

A plain call is one POST whose own 200 response carries its result and ends cleanly. Its record needs none of the
tracker's state for streams and event IDs. The observations of a call that may be plain are buffered; as soon as it is
not, or other traffic could affect it, the tracker gets them with their original clock. Both paths give equal records.
"""

import math
from dataclasses import dataclass
from typing import Any

from mcp_audit.audit.engine import Audit
from mcp_audit.observations.types import (
    BOTH,
    CLIENT,
    SERVER,
    Observation,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
    StdioChunk,
    Stop,
    Tick,
)
from mcp_audit.protocol.call_record import CallRecord, classify_response
from mcp_audit.protocol.exchange_factory import create_exchange
from mcp_audit.protocol.model import Call, Exchange, Message
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.wire.headers import JSON, SESSION_ID_HEADER, SSE, parse_media_type
from mcp_audit.wire.jsonrpc import NOTIFICATION, RESPONSE_KINDS, make_id_key
from mcp_audit.wire.sse import SseParser

_MAX_CANDIDATES = 256
_MAX_OBSERVATIONS = 64  # of one candidate
_MAX_BYTES = 128 << 10  # of one candidate
_MAX_URL_CHARS = 2048
_IGNORED_NOTIFICATIONS = ("notifications/progress", "notifications/message")


@dataclass(slots=True)
class _Candidate:
    call: Call
    observations: list[tuple[float, Observation]]  # each with the audit's clock
    size_bytes: int
    media: str = ""
    parser: SseParser | None = None
    body: bytes = b""


class PlainCallReader:
    """Takes the place of `audit.feed`. For a plain call, it emits only `call_finished` and indexes no secrets."""

    def __init__(self, audit: Audit) -> None:
        self._audit, self._context, self._tracker = audit, audit.context, audit.tracker
        self._parse_payload = audit.tracker.calls.parse_payload
        self._max_bytes = min(_MAX_BYTES, audit.context.limits.message_bytes)
        self._candidates: dict[int, _Candidate] = {}  # by exchange ID
        self._next_tick_at = -math.inf
        self._handlers: dict[type, Any] = {
            ResponseHead: self._accept_head,
            ResponseChunk: self._accept_chunk,
            ResponseEnd: self._accept_end,
        }
        self.plain_call_count = 0

    def feed(self, observation: Any) -> None:
        t, context, kind = observation.t, self._context, type(observation)
        if t >= self._next_tick_at:
            self._next_tick_at = math.floor(t) + 1
            self._audit.feed(Tick(t))
        if t > context.now:
            context.now = t
        if kind is Request:
            if self._accept_request(observation):
                return
        elif (
            (accept := self._handlers.get(kind))
            and (candidate := self._candidates.get(observation.exchange_id))
            and observation.view == BOTH
            and accept(observation, candidate)
        ):
            candidate.observations.append((context.now, observation))
            return
        if self._candidates:
            self._replay_candidates(self._list_affected_ids(observation))
        self._audit.feed(observation)
        if kind is Stop:
            self._next_tick_at = -math.inf

    def _accept_request(self, request: Request) -> bool:
        raw, sessions = request.body, self._tracker.sessions
        if not (
            raw
            and request.http_method == "POST"
            and request.exchange_id not in self._candidates
            and len(raw) < self._max_bytes
            and len(self._candidates) < _MAX_CANDIDATES
            and len(request.url) + len(request.headers.get(SESSION_ID_HEADER, "")) < _MAX_URL_CHARS
            and type(value := self._parse_payload(raw)) is dict
            and "id" in value
            and type(method := value.get("method")) is str
            and method != "initialize"
            and sessions.find_server(request.url) is not None
            and (exchange := create_exchange(self._context, sessions, request, value)) is not None
        ):
            return False
        session, key = exchange.session, make_id_key(value["id"])
        if exchange.role != "call" or session.transport != HTTP or session.is_ended or (CLIENT, key) in session.calls:
            return False
        message = Message(value, raw, CLIENT, exchange)
        call = Call(message, key, exchange, message.t)
        self._candidates[request.exchange_id] = _Candidate(call, [(message.t, request)], len(raw))
        return True

    def _accept_head(self, head: ResponseHead, candidate: _Candidate) -> bool:
        if head.status != 200 or candidate.media or ("content-encoding" in head.headers and not head.is_decoded):
            return False
        candidate.call.exchange.head = head
        candidate.media = parse_media_type(head.headers.get("content-type", ""))
        if candidate.media == SSE:
            candidate.parser = SseParser()
            return True
        return candidate.media == JSON

    def _accept_chunk(self, chunk: ResponseChunk, candidate: _Candidate) -> bool:
        candidate.size_bytes += len(chunk.data)
        if candidate.size_bytes > self._max_bytes or len(candidate.observations) > _MAX_OBSERVATIONS:
            return False
        if candidate.parser is None:
            candidate.body += chunk.data
            return candidate.media == JSON
        for frame in candidate.parser.feed(chunk.data):
            if frame.data and (frame.type not in (None, "message") or not self._accept_message(frame.data, candidate)):
                return False
        return True

    def _accept_message(self, raw: bytes, candidate: _Candidate) -> bool:
        call = candidate.call
        message = Message(self._parse_payload(raw), raw, SERVER, call.exchange)
        if message.kind in RESPONSE_KINDS and call.response is None and message.id is not None:
            call.response = message
            return make_id_key(message.id) == call.key
        session = call.exchange.session
        may_concern_other_call = session.has_single_client and session.calls
        return message.kind == NOTIFICATION and message.method in _IGNORED_NOTIFICATIONS and not may_concern_other_call

    def _accept_end(self, end: ResponseEnd, candidate: _Candidate) -> bool:
        call = candidate.call
        if candidate.parser is None and not (
            end.is_clean and end.ended_by != "proxy" and self._accept_message(candidate.body, candidate)
        ):
            return False
        if (response := call.response) is None:
            return False
        del self._candidates[end.exchange_id]
        self.plain_call_count += 1
        status = classify_response(response)
        topic = "call_finished", call.exchange.revision, HTTP, CLIENT, status
        self._context.emit(topic, CallRecord(call, status, response.t, response))
        return True

    def _list_affected_ids(self, observation: Observation) -> list[int]:
        """Return the exchange IDs of the candidates whose outcome `observation` could change."""
        if type(observation) is Tick or type(observation) is StdioChunk:
            return []
        exchange_id = getattr(observation, "exchange_id", None)
        if exchange_id is None or exchange_id in self._tracker.undecided_exchanges:
            return list(self._candidates)
        exchanges: list[Exchange] = [candidate.call.exchange for candidate in self._candidates.values()]
        if type(observation) is Request:
            session_id = observation.headers.get(SESSION_ID_HEADER)
            return [
                other.id
                for other in exchanges
                if other.id == exchange_id or other.request.headers.get(SESSION_ID_HEADER) == session_id
            ]
        if candidate := self._candidates.get(exchange_id):
            session = candidate.call.exchange.session
        elif active := self._tracker.http.active_exchanges.get(exchange_id):
            session = active.exchange.session
        else:
            return []
        # Only in a single-client session is a message matched to the call of another stream.
        return [
            other.id
            for other in exchanges
            if other.id == exchange_id or (other.session is session and session.has_single_client)
        ]

    def _replay_candidates(self, exchange_ids: list[int]) -> None:
        context, now = self._context, self._context.now
        entries = [entry for exchange_id in exchange_ids for entry in self._candidates.pop(exchange_id).observations]
        for clock, observation in sorted(entries, key=lambda entry: entry[0]):
            context.now = clock
            self._audit.feed(observation)
        context.now = now
