"""Traits: facts about a subject that are computed once per dispatch, and select the checks that run on it.

A trait marks a departure from a plain successful call. Setting one needlessly costs only time, while omitting one hides
findings. A trait must not read anything that a check can change during the same dispatch.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, Final

from mcp_audit.observations.types import SERVER
from mcp_audit.protocol.model import Event, Exchange, Message
from mcp_audit.protocol.revisions import META_PREFIX
from mcp_audit.wire.headers import JSON, LAST_EVENT_ID_HEADER, SESSION_ID_HEADER, SSE, VERSION_HEADER
from mcp_audit.wire.jsonrpc import EMPTY_OBJECT, RESULT

CAPABILITIES_KEY: Final = META_PREFIX + "clientCapabilities"
STANDARD_META_KEYS: Final = frozenset(
    {
        "progressToken",
        CAPABILITIES_KEY,
        *(META_PREFIX + name for name in ("protocolVersion", "clientInfo", "serverInfo")),
    }
)
MIN_IDLE_SECONDS: Final = 0.9
_STANDARD_ACCEPT_HEADERS = (f"{JSON}, {SSE}", f"{SSE}, {JSON}", f"{JSON},{SSE}", f"{SSE},{JSON}")


class Trait(IntEnum):
    """One bit of a mask. This is no IntFlag, whose operators are implemented in Python and are slow."""


class SessionTrait(Trait):
    """The state that a rule has stored for a session. A check sets the bit in `Session.traits` when it stores it.

    These are part of the message and head traits of the next dispatch.
    """

    OPEN_LISTING = 1 << 24  # the client had to continue or repeat a listing
    AWAITS_INITIALIZED = 1 << 25
    INVALID_VERSION_OFFERED = 1 << 26
    GET_REJECTED = 1 << 27
    TOKEN_SENT = 1 << 28
    COOKIE_SENT = 1 << 29


class MessageTrait(Trait):
    UNUSUAL_ENVELOPE = 1 << 0  # anything but JSON-RPC 2.0 with an object as `params` or `result`
    UNUSUAL_ID = 1 << 1  # absent, or neither an integer nor a string
    NOT_RESULT = 1 << 2
    META = 1 << 3
    TASK = 1 << 4  # a `task` member, in it or in the request of its call
    INPUT_ROUND = 1 << 5  # an `inputRequests`, `inputResponses` or `requestState` member
    NOT_COMPLETE = 1 << 6  # a result whose resultType is absent or not "complete"
    NOT_PLAIN_TEXT = 1 << 7  # anything but a tools/call result with one or more blocks, all of them bare text
    UNMATCHED = 1 << 8  # it has no open call, or is a duplicate
    PROGRESS_TOKEN = 1 << 9  # its call has one
    CANCELLED = 1 << 10  # its call was cancelled
    PROBE = 1 << 11  # the request of its call has an intent
    OTHER_STREAM = 1 << 12  # it is not on the stream of its call
    EARLIER_VIOLATION = 1 << 13  # the exchange of its call violated a rule in an earlier dispatch
    NO_HANDSHAKE = 1 << 14
    TASKS_DECLARED = 1 << 15  # by the server, in the handshake
    NOT_DECLARED_TOOL_CALL = 1 << 16  # anything but tools/call with a server that declared tools in the handshake
    CUSTOM_META = 1 << 17  # a `_meta` key outside STANDARD_META_KEYS, or extensions in the client's capabilities
    TOOL_ERROR = 1 << 18  # a result with `isError`
    LARGE_RESULT = 1 << 19  # it has more bytes than `limits.result_tokens`
    SLOW_RESULT = 1 << 20  # it arrived more than a second after the request of its exchange


class HeadTrait(Trait):
    """The traits of an exchange at its request or at its response head."""

    QUERY = 1 << 0
    AUTHORIZATION = 1 << 1
    COOKIE = 1 << 2
    ORIGIN = 1 << 3
    LAST_EVENT_ID = 1 << 4
    NO_SESSION_ID = 1 << 5  # in the request or in the session
    UNUSUAL_VERSION = 1 << 6  # the version header is absent, or is not both the negotiated version and the revision
    NO_HANDSHAKE = 1 << 7
    SESSION_ENDED = 1 << 8  # it was deleted or lost
    CONTENT_ENCODING = 1 << 9
    SET_COOKIE = 1 << 10
    RESPONSE_SESSION_ID = 1 << 11
    OTHER_SESSION_ID = 1 << 12  # the response has one that differs from that of the request
    UNUSUAL_ACCEPT = 1 << 13  # the Accept header is not exactly the two media types of Streamable HTTP
    SESSION_CLOSING = 1 << 14  # only at the response head
    CONCURRENT = 1 << 15  # only at the response head: its session has several open calls, or it has an intent


class EndTrait(Trait):
    """The traits of an exchange at its end or close."""

    NOT_SSE = 1 << 0
    PENDING_CALL = 1 << 1  # on its stream
    TRUNCATED = 1 << 2
    FAULTED = 1 << 3
    ABORTED = 1 << 4  # as delivered to the client
    IDLE = 1 << 5  # the server sent nothing for MIN_IDLE_SECONDS before the end


class EventTrait(Trait):
    RETRY = 1 << 0
    UNKNOWN_LINE = 1 << 1
    CUSTOM_TYPE = 1 << 2
    KNOWN_ID = 1 << 3
    NOT_CALL_STREAM = 1 << 4  # the role of its exchange is not "call"
    NOT_RESULT = 1 << 5  # it has messages, and the first is not a result
    NOT_PRIMING = 1 << 6  # anything but an ID with empty data, within `deadlines.grace` of the head


def _get_message_traits(message: Message) -> int:
    body, call, exchange = message.body, message.call, message.exchange
    session = exchange.session
    traits, is_tool_call = session.traits, message.method == "tools/call"
    if message.kind == RESULT:
        payload = message.result
        if payload.get("resultType") != "complete":
            traits |= MessageTrait.NOT_COMPLETE
        if not (is_tool_call and _is_plain_text(payload.get("content"))):
            traits |= MessageTrait.NOT_PLAIN_TEXT
        if payload.get("isError"):
            traits |= MessageTrait.TOOL_ERROR
        if len(message.raw) > exchange.context.limits.result_tokens:
            traits |= MessageTrait.LARGE_RESULT
        if message.t - exchange.request.t > 1.0:
            traits |= MessageTrait.SLOW_RESULT
    else:
        payload = message.params
        traits |= MessageTrait.NOT_RESULT | MessageTrait.NOT_PLAIN_TEXT
    if payload is EMPTY_OBJECT or body.get("jsonrpc") != "2.0" or "error" in body:
        traits |= MessageTrait.UNUSUAL_ENVELOPE
    if type(message.id) is not int and type(message.id) is not str:
        traits |= MessageTrait.UNUSUAL_ID
    if meta := message.meta:
        traits |= MessageTrait.META
        client_capabilities = meta.get(CAPABILITIES_KEY)
        has_extensions = type(client_capabilities) is dict and "extensions" in client_capabilities
        if has_extensions or not STANDARD_META_KEYS.issuperset(meta):
            traits |= MessageTrait.CUSTOM_META
    if "task" in payload:
        traits |= MessageTrait.TASK
    if "requestState" in payload or "inputRequests" in payload or "inputResponses" in payload:
        traits |= MessageTrait.INPUT_ROUND
    if call is None or message.is_duplicate:
        traits |= MessageTrait.UNMATCHED
    if call is not None:
        if call.progress_token is not None:
            traits |= MessageTrait.PROGRESS_TOKEN
        if "task" in call.request.params:
            traits |= MessageTrait.TASK
        if call.cancelled_at is not None:
            traits |= MessageTrait.CANCELLED
        if call.exchange.request.intent is not None:
            traits |= MessageTrait.PROBE
        if call.stream is not exchange.stream:
            traits |= MessageTrait.OTHER_STREAM
        if call.exchange.violated_rule_ids:
            traits |= MessageTrait.EARLIER_VIOLATION
    if session.negotiated_at is None:
        traits |= MessageTrait.NO_HANDSHAKE
    capabilities = session.capabilities.get(SERVER, EMPTY_OBJECT)
    if "tasks" in capabilities:
        traits |= MessageTrait.TASKS_DECLARED
    if not is_tool_call or "tools" not in capabilities or exchange.is_stateless:
        traits |= MessageTrait.NOT_DECLARED_TOOL_CALL
    return traits


def _is_plain_text(content: object) -> bool:
    if type(content) is not list or not content:
        return False
    for block in content:
        if type(block) is not dict or block.get("type") != "text" or "_meta" in block or "resource" in block:
            return False
    return True


def _get_head_traits(exchange: Exchange) -> int:
    session, request = exchange.session, exchange.request
    headers, traits = request.headers, session.traits
    if "authorization" in headers:
        traits |= HeadTrait.AUTHORIZATION
    if "cookie" in headers:
        traits |= HeadTrait.COOKIE
    if "?" in request.url:
        traits |= HeadTrait.QUERY
    if headers.get("accept") not in _STANDARD_ACCEPT_HEADERS:
        traits |= HeadTrait.UNUSUAL_ACCEPT
    if "origin" in headers:
        traits |= HeadTrait.ORIGIN
    if LAST_EVENT_ID_HEADER in headers:
        traits |= HeadTrait.LAST_EVENT_ID
    if SESSION_ID_HEADER not in headers or session.id is None:
        traits |= HeadTrait.NO_SESSION_ID
    version = headers.get(VERSION_HEADER)
    if version is None or version != session.version or version != exchange.revision or exchange.is_stateless:
        traits |= HeadTrait.UNUSUAL_VERSION
    if session.negotiated_at is None:
        traits |= HeadTrait.NO_HANDSHAKE
    if session.lost_at is not None or session.deleted_at is not None:
        traits |= HeadTrait.SESSION_ENDED
    if exchange.head is not None:
        if session.closing_at is not None:
            traits |= HeadTrait.SESSION_CLOSING
        if len(session.calls) > 1 or request.intent is not None:
            traits |= HeadTrait.CONCURRENT
        response_headers = exchange.head.headers
        if "content-encoding" in response_headers:
            traits |= HeadTrait.CONTENT_ENCODING
        if "set-cookie" in response_headers:
            traits |= HeadTrait.SET_COOKIE
        if SESSION_ID_HEADER in response_headers:
            traits |= HeadTrait.RESPONSE_SESSION_ID
            if response_headers[SESSION_ID_HEADER] != headers.get(SESSION_ID_HEADER):
                traits |= HeadTrait.OTHER_SESSION_ID
    return traits


def _get_end_traits(exchange: Exchange) -> int:
    traits = 0 if exchange.media == SSE else EndTrait.NOT_SSE
    if exchange.stream is not None and exchange.stream.calls:
        traits |= EndTrait.PENDING_CALL
    if exchange.truncated_frame is not None:
        traits |= EndTrait.TRUNCATED
    if exchange.is_faulted:
        traits |= EndTrait.FAULTED
    if exchange.client_end is not None and not exchange.client_end.is_clean:
        traits |= EndTrait.ABORTED
    if exchange.server_end is not None and exchange.server_end.t - exchange.sent_at >= MIN_IDLE_SECONDS:
        traits |= EndTrait.IDLE
    return traits


def _get_event_traits(event: Event) -> int:
    frame, exchange = event.frame, event.exchange
    traits = 0 if frame.retry is None else EventTrait.RETRY
    head = exchange.head
    if frame.data != b"" or not frame.id or head is None or event.t - head.t > exchange.context.deadlines.grace:
        traits |= EventTrait.NOT_PRIMING
    if frame.unknown_line:
        traits |= EventTrait.UNKNOWN_LINE
    if frame.type and frame.type != "message":
        traits |= EventTrait.CUSTOM_TYPE
    if event.earlier_record is not None:
        traits |= EventTrait.KNOWN_ID
    if exchange.role != "call":
        traits |= EventTrait.NOT_CALL_STREAM
    if event.messages and event.messages[0].kind != RESULT:
        traits |= EventTrait.NOT_RESULT
    return traits


# By hook name: the types of its traits, and the function that returns their mask for a subject.
TRAITS_BY_HOOK: Final[dict[str, tuple[tuple[type[Trait], ...], Callable[[Any], int]]]] = {
    "message": ((MessageTrait, SessionTrait), _get_message_traits),
    "request": ((HeadTrait, SessionTrait), _get_head_traits),
    "head": ((HeadTrait, SessionTrait), _get_head_traits),
    "event": ((EventTrait,), _get_event_traits),
    "end": ((EndTrait,), _get_end_traits),
    "close": ((EndTrait,), _get_end_traits),
}
