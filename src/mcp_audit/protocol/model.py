"""The protocol state that the tracker writes and rules read.

A Server has Sessions. A Session has Calls, and Streams that outlive their connections. An Exchange is one HTTP
request with its response (on stdio, one line with its response); it carries Events, which carry Messages.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from mcp_audit.observations.types import Party, Request, ResponseEnd, ResponseHead
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.request_classifier import Role
from mcp_audit.protocol.revisions import LEGACY_SSE, METHODS, Transport
from mcp_audit.protocol.rule_state import StateGetter, create_state_getter
from mcp_audit.wire.headers import Headers
from mcp_audit.wire.jsonrpc import EMPTY_OBJECT, Envelope, JsonObject
from mcp_audit.wire.sse import Frame

type CallStatus = Literal["pending", "answered", "error", "refused", "failed", "cancelled", "broken"]

NEVER: Final = -1.0  # a timestamp before all others
_SHARED_METHODS: Final = {method: method for method in METHODS}  # so that stored state has one copy of each


@dataclass(slots=True, eq=False)
class Server:
    """One MCP endpoint, or one stdio program."""

    id: int
    url: str  # without the query
    name: str = ""  # in the client's configuration, if known
    implementation: str | None = None  # on stdio: its first serverInfo
    has_session: bool = False  # False if only the configuration names it
    has_successful_call: bool = False  # CompletenessCheck sets it
    is_stateless: bool = False  # it has sent a response that is specific to 2026-07-28
    has_issued_session_id: bool = False
    has_per_session_event_ids: bool = False  # two of its sessions have used the same event ID
    last_gap_at: float = NEVER  # when any of its traffic last went unaudited
    state: StateGetter = field(default_factory=create_state_getter, repr=False)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Session:
    """One client's session with a server. Without a session ID it is inferred: see `has_single_client`."""

    serial_number: int
    server: Server
    transport: Transport
    started_at: float
    id: str | None = None  # a secret: never put it in a finding
    has_single_client: bool = False  # all its traffic is known to come from one client
    whole: bool = False  # single-client and fully observed from the handshake, so absence is evidence
    is_timed: bool = True  # the arrival time of each event is known
    is_altered: bool = False  # a fault changed a response to its client
    is_id_reissued: bool = False  # its ID had been given to an earlier handshake
    version: str | None = None  # as in the initialize result
    revision: str | None = None  # `version`, if it is a known revision
    negotiated_at: float | None = None
    capabilities: dict[Party, JsonObject] = field(default_factory=dict)  # only from observed handshakes
    peer_names: dict[Party, str] = field(default_factory=dict)
    endpoint: str | None = None  # HTTP+SSE: the path and query that the server announced
    calls: dict[tuple[Party, Hashable], Call] = field(default_factory=dict)  # by sender and ID, until answered
    calls_by_progress_token: dict[tuple[Party, Hashable], Call] = field(default_factory=dict)
    standalone_stream: Stream | None = None  # the latest GET stream that the server accepted
    active_at: float = 0.0  # when the client last began a request
    closing_at: float | None = None  # the client sent DELETE or closed stdin, or the HTTP+SSE stream ended
    max_idle_seconds: float = 0.0  # the longest gap after which an HTTP response still delivered bytes
    deleted_at: float | None = None  # the server accepted a DELETE
    is_delete_rejected: bool = False  # the server rejected the latest DELETE, so the session is still valid
    lost_at: float | None = None  # a POST got 404, and no later POST was accepted
    lost_on_connection: str = ""  # the connection that carried that 404
    served_at: float | None = None  # the start of the latest accepted POST with its ID
    is_lost_by_server: bool = False  # that 404 was the server's, not a fault's
    last_gap_at: float = NEVER  # when any of its traffic last went unaudited
    traits: int = 0  # a mask of rules.traits.SessionTrait
    state: StateGetter = field(default_factory=create_state_getter, repr=False)

    @property
    def is_ended(self) -> bool:
        """Whether either party has ended the session, so that no further response is required."""
        return self.closing_at is not None or self.lost_at is not None

    @property
    def is_terminated(self) -> bool:
        """Like `is_ended`, but False after a rejected DELETE: the server must still respond to open calls."""
        return self.lost_at is not None or (self.closing_at is not None and not self.is_delete_rejected)

    def release_state(self) -> None:
        """Release the state of this evicted session, because the event index may still reference it."""
        self.has_single_client = self.whole = False
        self.state = create_state_getter()
        for table in self.capabilities, self.peer_names, self.calls, self.calls_by_progress_token:
            table.clear()


@dataclass(slots=True, eq=False)
class Stream:
    """A logical stream: a POST's response or a standalone GET, with every GET that resumes it."""

    id: int
    session: Session
    kind: Literal["post", "get", "unknown"]  # unknown: resumed from an unobserved event
    method: str = ""  # of the call that opened it
    call_id: Any = None
    calls: tuple[Call, ...] = ()  # calls without a delivered response
    event_records: list[EventRecord] = field(default_factory=list)  # the newest of its events that have IDs
    has_sent_retry: bool = False
    connection: Exchange | None = None  # the exchange that the client has open
    # As delivered to the client:
    cursor: str | None = None  # the last event ID
    data_cursor: str | None = None  # the last ID of an event with data; some parsers ignore other IDs
    retry: int | None = None
    retry_at: float = 0.0  # when `retry` last changed
    last_end: ResponseEnd | None = None  # how its last connection ended
    last_status: int = 0  # the HTTP status of that connection, or 0
    resume_count: int = 0

    @property
    def name(self) -> str:
        if self.kind == "post":
            return f"the stream of {self.method} (id {self.call_id!r})"
        return "the standalone GET stream" if self.kind == "get" else "a stream that began unseen"


@dataclass(slots=True, eq=False)
class EventRecord:
    """The index record of an event with an ID. It outlives the event, so it stores no payload."""

    id: str
    stream: Stream
    index: int  # its position in the stream
    digest: int
    label: str  # its message's method, "response", or "" if it has no message
    t: float
    exchange_id: int
    sent_on_exchange_id: int = 0  # the exchange that last carried it, before the current event
    delivered_at: float | None = None
    delivered_on_exchange_id: int = 0  # the exchange that last delivered it to the client
    repeat_count: int = 0  # deliveries on other exchanges after the first
    is_ambiguous: bool = False  # its ID also labels another event


@dataclass(slots=True, eq=False)
class Exchange:
    id: int
    context: Context
    request: Request
    session: Session
    role: Role
    revision: str | None  # None if unknown: then only rules for any revision apply
    is_stateless: bool = False
    messages: tuple[Message, ...] = ()  # in the request
    calls: tuple[Call, ...] = ()
    stream: Stream | None = None
    resumed_from: EventRecord | None = None  # the record for a resume's Last-Event-ID, if indexed
    # As the server sent them:
    head: ResponseHead | None = None
    status: int = 0
    media: str = ""
    event_count: int = 0  # SSE blocks with data or an ID
    response_bytes: int = 0  # of the body so far
    body: bytes = b""  # once it has ended, unless it is an event stream
    response_messages: tuple[Message, ...] = ()  # the messages of that body
    sent_at: float = 0.0  # the time of the latest byte
    truncated_frame: Frame | None = None  # the block that the event stream ended in
    server_end: ResponseEnd | None = None
    # As delivered to the client:
    delivered_head: ResponseHead | None = None
    client_end: ResponseEnd | None = None
    is_faulted: bool = False  # a fault acted on it
    is_altered: bool = False  # a fault modified the request
    has_gap: bool = False  # part of it was not observed
    violated_rule_ids: frozenset[str] = frozenset()  # the rules that it violates

    @property
    def exchange(self) -> Exchange:
        """Every subject of a rule has an exchange."""
        return self

    @property
    def server(self) -> Server:
        return self.session.server

    @property
    def size_bytes(self) -> int:
        """The size of the request and its responses. Responses in one batch count once."""
        response_sizes = {id(call.response.raw): len(call.response.raw) for call in self.calls if call.response}
        return len(self.request.body or b"") + max(len(self.body), sum(response_sizes.values()))

    @property
    def is_cut_by_shutdown(self) -> bool:
        """Whether the proxy dropped the connection because the audit ended, and not for a fault or the probe."""
        end = self.client_end
        return (
            end is not None and end.ended_by == "proxy" and not (end.is_clean or self.is_faulted or self.request.intent)
        )

    @property
    def may_have_run(self) -> bool:
        """Whether the server may have run the request, although the client received an HTTP error."""
        if self.head is None:
            return not self.is_faulted  # a fault that responds in the server's place does not forward the request
        has_result = any(message.result for message in self.response_messages)
        return not 300 <= self.status < 500 or has_result or self.error.get("code") == -32603

    @property
    def reply_headers(self) -> Headers:
        return self.head.headers if self.head else {}

    @property
    def error(self) -> JsonObject:
        """The JSON-RPC error in the response body, or an empty object."""
        return self.response_messages[0].error if self.response_messages else EMPTY_OBJECT


class Message(Envelope):
    """A JSON-RPC message with its context. For a response, `method` is that of its call, if known."""

    __slots__ = ("call", "event", "exchange", "raw", "is_duplicate", "revision", "sender", "t")

    def __init__(self, value: Any, raw: bytes, sender: Party, exchange: Exchange, event: Event | None = None) -> None:
        Envelope.__init__(self, value)
        self.method = _SHARED_METHODS.get(self.method, self.method)
        self.raw = raw
        self.sender: Party = sender
        self.exchange = exchange
        self.event = event
        self.t = exchange.context.now
        self.revision = exchange.revision
        # The open call that this message opens, responds to, cancels or reports progress on.
        self.call: Call | None = None
        # A request whose ID is in use, or a response to (or a cancellation of) a call that already has a response.
        self.is_duplicate = False

    @property
    def session(self) -> Session:
        return self.exchange.session


@dataclass(slots=True, eq=False, weakref_slot=True)
class Call:
    """A request from either party, and its current state."""

    request: Message
    key: Hashable
    exchange: Exchange
    active_at: float  # the time of the request or of its latest progress notification
    progress_token: Hashable | None = None
    stream: Stream | None = None
    response: Message | None = None  # as sent
    answered_at: float | None = None  # when the response was delivered to the caller
    cancelled_at: float | None = None
    http_error_status: int | None = None  # the HTTP error status that was delivered to the caller
    is_finished: bool = False  # its CallRecord has been emitted

    @property
    def sender(self) -> Party:
        return self.request.sender

    @property
    def method(self) -> str:
        return self.request.method

    @property
    def status(self) -> CallStatus:
        if self.http_error_status:
            return "failed" if self.exchange.may_have_run else "refused"
        if self.answered_at is not None:
            return "error" if self.response and self.response.kind == "error" else "answered"
        if self.cancelled_at is not None:
            return "cancelled"
        return "broken" if self.stream and self.stream.connection is None else "pending"

    @property
    def is_abandoned(self) -> bool:
        """Whether no connection can carry the response, and the client did not resume within the deadline."""
        exchange = self.exchange
        stream = exchange.session.standalone_stream if exchange.session.transport == LEGACY_SSE else self.stream
        if exchange.client_end is None or (stream and stream.connection):
            return False
        since = max(self.active_at, ((stream and stream.last_end) or exchange.client_end).t)
        timeout_seconds = exchange.context.deadlines.response + ((stream and stream.retry) or 0) / 1000
        return exchange.context.now - since > timeout_seconds

    @property
    def is_abandoned_or_cancelled(self) -> bool:
        """Whether the caller has stopped waiting. The peer may still send messages for the call."""
        return self.cancelled_at is not None or self.is_abandoned


@dataclass(slots=True, eq=False)
class Event:
    """An SSE block that the server sent, with the result of its lookup in the event index."""

    frame: Frame
    exchange: Exchange
    t: float
    messages: tuple[Message, ...] = ()
    record: EventRecord | None = None
    # The session's earlier event with this ID or, on a resume, another session's.
    earlier_record: EventRecord | None = None
    is_replayed: bool = False  # it repeats `earlier_record`, so its messages are not checked again
    owner_stream: Stream | None = None  # the other stream that it provably belongs to


@dataclass(slots=True, eq=False)
class Payload:
    """A body, an event's data or a line that is not one message: a batch, or not JSON at all."""

    raw: bytes
    sender: Party
    exchange: Exchange
    t: float
    parse_error: str = ""  # why it is not JSON
    messages: tuple[Message, ...] = ()


@dataclass(slots=True, eq=False)
class Delivery:
    """An SSE block, a body or a line that was delivered through a fault, which may have changed or synthesized it."""

    exchange: Exchange
    content: Frame | bytes
    messages: tuple[Message, ...] = ()


@dataclass(slots=True, eq=False)
class LifecycleEvent:
    """A process, fault or client-exit event that affects a whole session."""

    kind: str
    exchange: Exchange
    t: float
    detail: str = ""
    stderr: str = ""  # for an exit: the last lines of the server's stderr, unmasked


type Subject = Exchange | Message | Call | Event | Payload | LifecycleEvent
