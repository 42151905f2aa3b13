"""Builds the timeline: a row of masked metadata for each protocol event. page/store.js reads the rows.

A row is `[kind, milliseconds, session, lane, exchange, label, attributes]`. A lane is a stream, with every connection
that resumes it; where calls have no stream of their own, a call; and 0 for the rest of a session.
"""

from dataclasses import replace
from typing import Any

from mcp_audit.audit.call_summary import CallSummary, watch_calls
from mcp_audit.audit.engine import Audit
from mcp_audit.audit.evidence import find_exchange_secrets, get_session_label
from mcp_audit.audit.findings import Finding
from mcp_audit.observations.types import CLIENT, DELIVERED, SENT, SERVER, FaultFired, Observation, ResponseHead
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord, classify_response
from mcp_audit.protocol.model import Call, Delivery, Event, Exchange, LifecycleEvent, Message, Payload, Subject
from mcp_audit.protocol.oauth.hooks import login_step
from mcp_audit.protocol.oauth.model import LoginUpdate
from mcp_audit.protocol.revisions import METHODS, STDIO
from mcp_audit.reports.escaping import to_single_line
from mcp_audit.reports.payload_cache import PayloadCache
from mcp_audit.reports.timeline_buffer import TimelineBuffer, TimelineRows
from mcp_audit.reports.timeline_calls import CallBuffer
from mcp_audit.reports.timeline_deliveries import WithheldFrames, make_frame_key
from mcp_audit.rules.quoting import truncate_text
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.headers import LAST_EVENT_ID_HEADER, SSE, Headers
from mcp_audit.wire.jsonrpc import ERROR, RESULT
from mcp_audit.wire.sse import Frame

_MAX_LABEL_CHARS = 100
_MAX_MASKED_CHARS = 5000
_MAX_TOOL_LABEL_COUNT = 4096

type _Lane = int | str
type _Attributes = dict[str, Any]


def _describe_finding(finding: Finding) -> _Attributes:
    """Return the attributes that, with the rule ID, identify `finding`."""
    server, group = to_single_line(finding.server), to_single_line(finding.group)
    return {"party": finding.party, "severity": finding.severity, "server": server, "group": group}


def _get_status_label(record: CallRecord) -> str:
    if record.status == "result":
        return "answered"
    if record.status == "http-error":
        return "failed" if record.call.exchange.may_have_run else "refused"
    return "broken" if record.is_stream_broken else record.status


class Timeline:
    """Appends rows to `buffer`. If `payloads` is given, also stores the payload of each row there."""

    def __init__(self, audit: Audit, buffer: TimelineBuffer, payloads: PayloadCache | None) -> None:
        self.buffer = buffer
        self.payloads = payloads
        self._audit = audit
        self._calls = CallBuffer()
        self._withheld_frames = WithheldFrames()
        self._sent_frames: list[tuple[int, Exchange, Frame | bytes]] = []  # of the current observation, by row index
        self._changed_exchanges: dict[Exchange, None] = {}  # those that the current observation added rows for
        self._session_states: dict[int, tuple[object, ...]] = {}  # by session, for the current chunk
        self._chunk_index = 0
        self._tool_labels: BoundedCache[str] = BoundedCache(_MAX_TOOL_LABEL_COUNT)
        self._secrets: dict[Exchange, tuple[object, list[str]]] = {}  # for active exchanges
        audit.add_listener(on.request(), self._on_request)
        audit.add_listener(on.head(), self._on_head)
        audit.add_listener(on.event(), self._on_event)
        audit.add_listener(on.message(), self._on_message)
        audit.add_listener(on.invalid_json(), self._on_invalid_json)
        audit.add_listener(on.delivery(), self._on_delivery)
        watch_calls(audit, self._on_call_finished)
        audit.add_listener(on.end(), self._on_end)
        audit.add_listener(on.close(), self._on_close)
        audit.add_listener(
            on.lifecycle_event(kind=("started", "stdin-closed", "signalled", "exited")), self._on_process_event
        )
        audit.add_listener(login_step(), self._on_login_step)
        audit.findings.listeners.append(self._on_finding)
        audit.findings.withdrawal_listeners.append(self._add_withdrawal)
        audit.observation_listeners.append(self._on_observation)

    def get_rows_since(self, row_index: int = 0, call_index: int = 0, max_chunks: int | None = None) -> TimelineRows:
        """Return the rows from `row_index`, with the calls from `call_index`."""
        return replace(self.buffer.get_rows_since(row_index, max_chunks), calls=self._calls.get_calls_since(call_index))

    def _on_request(self, exchange: Exchange) -> None:
        request = exchange.request
        label, attributes = self._describe_messages(exchange.messages, exchange) if exchange.messages else (None, {})
        attributes["role"], attributes["size"] = exchange.role, len(request.body or b"")
        if exchange.role == "resume":
            attributes["cursor"] = self._mask_label(request.headers[LAST_EVENT_ID_HEADER], exchange)
        if request.intent is not None:
            attributes["intent"] = self._mask_label(request.intent, exchange)
        row_index = self._add_row(
            "request", exchange, label or self._mask_label(request.http_method, exchange), attributes
        )
        if self.payloads is not None:
            first_line = f"{request.http_method} {request.url}"
            self._store_payload(row_index, exchange, first_line, request.headers, request.body or b"")
        if exchange.role == "resume":
            self._add_open_call_statuses(exchange)

    def _on_head(self, exchange: Exchange) -> None:
        """Add a row for the head of an SSE response. `_on_end` adds any other head with its body."""
        if exchange.media == SSE:
            label = f"HTTP {(status := exchange.status)}"
            row_index = self._add_row("response", exchange, label, {"status": status})
            self._store_payload(row_index, exchange, label, exchange.reply_headers, b"")

    def _on_end(self, exchange: Exchange) -> None:
        self._changed_exchanges[exchange] = None
        if exchange.head is not None and exchange.media != SSE:
            label, attributes = (
                self._describe_messages(exchange.response_messages, exchange)
                if exchange.response_messages
                else ("", {})
            )
            attributes |= {"status": exchange.status, "size": exchange.response_bytes}
            row_index = self._add_row("response", exchange, label or f"HTTP {exchange.status}", attributes)
            self._store_payload(row_index, exchange, f"HTTP {exchange.status}", exchange.reply_headers, exchange.body)
            if exchange.body and exchange.delivered_head is not exchange.head:
                self._mark_withheld(row_index, exchange, exchange.body)

    def _on_event(self, event: Event) -> None:
        frame, exchange = event.frame, event.exchange
        label, attributes = self._describe_frame(frame, event.messages, exchange)
        attributes["offset"] = frame.start
        if event.is_replayed:
            attributes["replayed"] = True
        row_index = self._add_row("event", exchange, label, attributes)
        self._sent_frames.append((row_index, exchange, frame))
        if self.payloads is not None:
            self.payloads.add_frame(row_index, frame, self._get_exchange_secrets(exchange))

    def _describe_frame(
        self, frame: Frame, messages: tuple[Message, ...], exchange: Exchange
    ) -> tuple[str, _Attributes]:
        if messages:
            label, attributes = self._describe_messages(messages, exchange)
        elif frame.data or frame.is_oversize:
            label, attributes = self._mask_label(frame.type or "data", exchange), {}
        else:
            label, attributes = "priming event" if frame.id else "comment" if frame.retry is None else "retry", {}
        attributes["size"] = frame.end - frame.start
        if frame.id:
            attributes["event"] = self._mask_label(frame.id, exchange)
        if frame.retry is not None:
            attributes["retry"] = frame.retry
        return label, attributes

    def _mark_withheld(self, row_index: int, exchange: Exchange, content: Frame | bytes) -> None:
        """Mark the row `row_index` as not delivered, until `_on_delivery` gets equal `content`."""
        self._withheld_frames.add_row(make_frame_key(exchange.id, content), row_index)
        self._add_row("withheld", exchange, "", {"row": row_index}, 0)

    def _on_delivery(self, delivery: Delivery) -> None:
        """Mark the server's frame as delivered, or add a row for a frame that a fault changed or synthesized."""
        exchange, content, messages = delivery.exchange, delivery.content, delivery.messages
        if (sent_row_index := self._withheld_frames.pop_row(make_frame_key(exchange.id, content))) is not None:
            self._add_row("delivered", exchange, "", {"row": sent_row_index}, 0)
        elif isinstance(content, bytes):
            label, attributes = self._describe_messages(messages, exchange) if messages else ("not JSON", {})
            call = self._audit.tracker.calls.find_related_call(messages[0]) if messages else None
            attributes |= {"from": "proxy", "size": len(content)}
            row_index = self._add_row(
                "message", exchange, label, attributes, self._get_call_lane(call) if call else None
            )
            self._store_payload(row_index, call.exchange if call else exchange, "", {}, content)
        else:
            label, attributes = self._describe_frame(content, messages, exchange)
            row_index = self._add_row("event", exchange, label, attributes | {"from": "proxy"})
            if self.payloads is not None:
                self.payloads.add_frame(row_index, content, self._get_exchange_secrets(exchange))

    def _on_message(self, message: Message) -> None:
        """Add a row for a stdio `message`. Over HTTP, the row of its request, response or event shows it."""
        exchange = message.exchange
        if exchange.session.transport == STDIO:
            label, attributes = self._describe_messages((message,), exchange)
            attributes |= {"from": message.sender, "size": len(message.raw)}
            lane = self._get_call_lane(message.call) if message.call else 0
            row_index = self._add_row("message", exchange, label, attributes, lane)
            self._store_payload(row_index, exchange, "", {}, message.raw)
            if message.sender == SERVER and message.raw:
                self._sent_frames.append((row_index, exchange, message.raw))

    def _on_invalid_json(self, payload: Payload) -> None:
        if (exchange := payload.exchange).session.transport == STDIO:
            row_index = self._add_row(
                "message", exchange, "not JSON", {"from": payload.sender, "size": len(payload.raw)}
            )
            self._store_payload(row_index, exchange, "", {}, payload.raw)

    def _on_close(self, exchange: Exchange) -> None:
        assert exchange.client_end
        if exchange.is_cut_by_shutdown:
            return
        attributes: _Attributes = {"clean": True} if exchange.client_end.is_clean else {}
        if (stream := exchange.stream) is not None:
            if stream.calls:
                attributes["early"] = True
            if stream.retry is not None:
                attributes["retry"] = stream.retry
            if exchange.is_faulted and stream.cursor:
                attributes["cursor"] = self._mask_label(stream.cursor, exchange)
        self._add_row("close", exchange, exchange.client_end.ended_by, attributes)
        if "early" in attributes:
            self._add_open_call_statuses(exchange)

    def _on_process_event(self, lifecycle_event: LifecycleEvent) -> None:
        label = self._mask_label(f"{lifecycle_event.kind} {lifecycle_event.detail}".strip(), lifecycle_event.exchange)
        self._add_row("process", lifecycle_event.exchange, label, {})

    def _on_login_step(self, update: LoginUpdate) -> None:
        """Add the rows of each new step to the login's lane. The MCP exchanges among them also have their own lanes."""
        login, source = update.login, update.exchange
        for step in update.new_steps:
            exchange = Exchange(step.exchange_id, source.context, source.request, login.session, "other", None)
            exchange.stream = login.stream
            attributes: _Attributes = {"role": "other", "login": login.kind, "size": 0}
            request_index = self._add_row("request", exchange, f"OAuth {step.name}", attributes, t=step.t)
            end_time = None if step.exchange_id == source.id else step.t
            if step.status:
                label = self._mask_label(f"HTTP {step.status} {step.error}".strip(), source)
                response_index = self._add_row("response", exchange, label, {"status": step.status}, t=end_time)
                if end_time is None:
                    self._store_payload(response_index, source, label, source.reply_headers, source.body)
            if end_time is None:
                request = source.request
                first_line = f"{request.http_method} {request.url}"
                self._store_payload(request_index, source, first_line, request.headers, request.body or b"")
            self._add_row("close", exchange, SERVER, {"clean": True} if step.status else {}, t=end_time)
            self._add_row("fate", exchange, login.status, {})
            self._changed_exchanges[source] = None
            self._add_session_row(exchange)

    def _on_finding(self, finding: Finding, subject: Subject) -> None:
        attributes = _describe_finding(finding)
        event = subject.event if isinstance(subject, Message) else subject
        if isinstance(event, Event):
            attributes["offset"] = event.frame.start
        lane = None
        if isinstance(subject, Message) and subject.session.transport == STDIO and subject.call:
            lane = self._get_call_lane(subject.call)
        t = subject.t if isinstance(subject, Event | Message | Payload) else None
        self._add_row("finding", subject.exchange, finding.rule.id, attributes, lane, t)

    def _add_withdrawal(self, finding: Finding, exchange: Exchange) -> None:
        """Add a row that tells the reader to remove an earlier `finding` row, because the buffer is append-only."""
        self._add_row("withdrawal", exchange, finding.rule.id, _describe_finding(finding))

    def _on_call_finished(self, summary: CallSummary, record: CallRecord) -> None:
        call, exchange = record.call, record.call.exchange
        if summary.sender != CLIENT:
            self._calls.add_call(summary, exchange.session.serial_number, exchange.stream.id if exchange.stream else 0)
            return
        lane = self._get_call_lane(call)
        self._calls.add_call(summary, exchange.session.serial_number, lane)
        self._add_row("fate", exchange, _get_status_label(record), {"failed": True} if summary.is_failed else {}, lane)

    def _add_open_call_statuses(self, exchange: Exchange) -> None:
        """Add a `fate` row, "broken" or "pending", for each unfinished call on the stream of `exchange`."""
        for call in exchange.stream.calls if exchange.stream else ():
            if not call.is_finished:
                self._add_row("fate", call.exchange, call.status, {}, self._get_call_lane(call))

    def _on_observation(self, observation: Observation) -> None:
        """Add the rows that depend on the state after the tracker has processed `observation`."""
        audit = self._audit
        if type(observation) is FaultFired:
            if (targets := audit.recovery_tracker.get_fault_targets(observation)) and (
                record := audit.recovery_tracker.faults.get(observation.fault_id)
            ):
                attributes = {"effect": observation.effect, "fault": observation.fault_id}
                self._add_row("fault", targets[0], self._mask_label(record.spec, targets[0]), attributes)
        elif (
            type(observation) is ResponseHead
            and observation.view == DELIVERED
            and (active := audit.tracker.http.active_exchanges.get(observation.exchange_id))
        ):
            exchange = active.exchange
            if observation.status != exchange.status:
                label = f"HTTP {observation.status}"
                row_index = self._add_row("response", exchange, label, {"status": observation.status, "from": "proxy"})
                self._store_payload(row_index, exchange, label, observation.headers, b"")
        if self._sent_frames:
            if getattr(observation, "view", None) == SENT:
                for sent_frame in self._sent_frames:
                    self._mark_withheld(*sent_frame)
            self._sent_frames.clear()
        if not self._changed_exchanges:
            return
        active_exchanges = audit.tracker.http.active_exchanges
        for exchange in self._changed_exchanges:  # a session row adds no key, because its exchange is one already
            self._add_session_row(exchange)
            if exchange.id not in active_exchanges or exchange.session.transport == STDIO:
                self._secrets.pop(exchange, None)
        self._changed_exchanges.clear()

    def _add_session_row(self, exchange: Exchange) -> None:
        """Add a `session` row if the session changed. Each chunk has its own, because older chunks may be dropped."""
        session, names = exchange.session, exchange.session.peer_names
        if self._chunk_index != self.buffer.chunk_index:
            self._chunk_index, self._session_states = self.buffer.chunk_index, {}
        revision = exchange.revision if exchange.is_stateless else session.version
        state = session.id, revision, session.is_ended, session.is_timed, len(names)
        if self._session_states.get(session.serial_number) != state:
            self._session_states[session.serial_number] = state
            texts = {
                "url": session.server.url,
                CLIENT: names.get(CLIENT),
                SERVER: names.get(SERVER),
                "revision": revision,
            }
            attributes: _Attributes = {name: self._mask_label(text, exchange) for name, text in texts.items() if text}
            attributes |= {"transport": session.transport, "named": bool(session.id), "over": session.is_ended}
            label = get_session_label(session, self._audit.masker)
            self._add_row("session", exchange, label, attributes | {"timed": session.is_timed}, 0)

    def _add_row(
        self,
        kind: str,
        exchange: Exchange,
        label: str,
        attributes: _Attributes,
        lane: _Lane | None = None,
        t: float | None = None,
    ) -> int:
        if lane is None:
            lane = self._get_request_lane(exchange) if exchange.stream is None else exchange.stream.id
        self._changed_exchanges[exchange] = None
        audit = self._audit
        milliseconds = round(((audit.context.now if t is None else t) - (audit.started_at or 0)) * 10_000) / 10
        session_number = exchange.session.serial_number
        if attributes:
            return self.buffer.add_row((kind, milliseconds, session_number, lane, exchange.id, label, attributes))
        return self.buffer.add_row((kind, milliseconds, session_number, lane, exchange.id, label))

    def _store_payload(
        self, row_index: int, exchange: Exchange, first_line: str, headers: Headers, body: bytes
    ) -> None:
        if self.payloads is not None:
            self.payloads.add_payload(row_index, first_line, headers, body, self._get_exchange_secrets(exchange))

    def _get_request_lane(self, exchange: Exchange) -> _Lane:
        if exchange.role in ("call", "initialize") and exchange.messages:
            return f"id {self._format_id(exchange.messages[0])}"
        return 0

    def _get_call_lane(self, call: Call) -> _Lane:
        if call.sender != CLIENT:
            return 0
        return call.stream.id if call.stream else f"id {self._format_id(call.request)}"

    def _describe_messages(self, messages: tuple[Message, ...], exchange: Exchange) -> tuple[str, _Attributes]:
        message = messages[0]
        attributes: _Attributes = {"batch": len(messages)} if len(messages) > 1 else {}
        if message.id is not None:
            attributes["id"] = self._format_id(message)
        if message.kind == RESULT:
            return classify_response(message), attributes
        if message.kind == ERROR:
            code = message.error.get("code")
            return f"error {code}" if type(code) is int and abs(code) < 100_000 else "error", attributes
        if message.method == "tools/call" and type(name := message.params.get("name")) is str:
            attributes["tool"] = self._mask_tool_name(name, exchange)
        method = message.method or "invalid message"
        return method if method in METHODS else self._mask_label(method, exchange), attributes

    def _format_id(self, message: Message) -> int | str:
        if type(message.id) is int and 0 <= message.id < 1_000_000:
            return message.id
        return self._mask_label(message.id if type(message.id) is str else repr(message.id), message.exchange)

    def _mask_tool_name(self, name: str, exchange: Exchange) -> str:
        """Like `_mask_label`, but cached for each session, as in CallSummarizer."""
        key = exchange.session.serial_number, name
        if (label := self._tool_labels.get(key)) is None:
            label = self._mask_label(name, exchange)
            if len(name) <= _MAX_LABEL_CHARS:
                self._tool_labels.put(key, label)
        return label

    def _mask_label(self, text: str, exchange: Exchange) -> str:
        label = self._audit.masker.mask_text(text[:_MAX_MASKED_CHARS], self._get_exchange_secrets(exchange))
        return to_single_line(truncate_text(label, _MAX_LABEL_CHARS) if len(label) > _MAX_LABEL_CHARS else label)

    def _get_exchange_secrets(self, exchange: Exchange) -> list[str]:
        """Return the secrets of `exchange`. They are cached, because finding them scans the whole request."""
        cache_key = exchange.status, exchange.session.id
        cached = self._secrets.get(exchange)
        if cached is None or cached[0] != cache_key:
            cached = self._secrets[exchange] = cache_key, find_exchange_secrets(exchange)
        return cached[1]
