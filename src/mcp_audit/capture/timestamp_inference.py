"""Infer the arrival times of SSE events for files that do not store them.

The client's requests bound each event: a response follows its request, and a server request precedes the client's
response. The times are estimates, so rules that need measured times skip these sessions.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from urllib.parse import urlsplit

from mcp_audit.observations.types import Request, ResponseHead
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.headers import LAST_EVENT_ID_HEADER, SESSION_ID_HEADER
from mcp_audit.wire.jsonrpc import REQUEST, RESPONSE_KINDS, Envelope, make_id_key
from mcp_audit.wire.sse import SseParser

_EPSILON_SECONDS = 1e-5
_END_LAG_SECONDS = 0.05  # a client acts on a response shortly before the capture tool records its end


class RequestTimeIndex:
    """The timestamps of client requests, indexed by session scope, JSON-RPC ID and progress token."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self._requests = list(requests)

    @cached_property
    def _request_times(self) -> dict[Hashable, list[float]]:
        times: dict[Hashable, list[float]] = defaultdict(list)
        for request in self._requests:
            scope = _get_session_scope(request)
            keys: list[Hashable] = [("any", scope)]
            for message in _parse_messages(request.body):
                if message.kind == REQUEST:
                    keys.append(("call", scope, make_id_key(message.id)))
                    if "progressToken" in message.meta:
                        keys.append(("token", scope, make_id_key(message.meta["progressToken"])))
                elif message.kind in RESPONSE_KINDS:
                    keys.append(("response", scope, make_id_key(message.id)))
            for key in keys:
                times[key].append(request.t)
        return times

    def _find_first_time(self, key: Hashable, since: float) -> float | None:
        times = self._request_times.get(key, [])
        index = bisect_left(times, since)
        return times[index] if index < len(times) else None

    def infer_head_time(self, request: Request, head: ResponseHead) -> float:
        """Return the time of `head`, moved before the first use of its session ID if rounding put it later."""
        if SESSION_ID_HEADER in head.headers and SESSION_ID_HEADER not in request.headers:
            first_use_time = self._find_first_time(("any", head.headers[SESSION_ID_HEADER]), request.t)
            if first_use_time is not None:
                return max(request.t, min(head.t, first_use_time - _EPSILON_SECONDS))
        return head.t

    @staticmethod
    def infer_response_time(request: Request, start: float, end: float) -> float:
        """Return a time near `end`, or `start` for `initialize`, whose response precedes all other requests."""
        return start if b'"initialize"' in (request.body or b"") else max(start, end - _END_LAG_SECONDS)

    def infer_event_times(self, request: Request, body: bytes, start: float, end: float) -> list[tuple[float, bytes]]:
        """Split the SSE `body` into events, and return the estimated timestamp and bytes of each."""
        frames = SseParser(len(body)).feed(body)
        scope, is_call_stream = (
            _get_session_scope(request),
            request.http_method == "POST" or LAST_EVENT_ID_HEADER in request.headers,
        )
        chunks: list[tuple[float, bytes]] = []
        deadlines: list[float] = []
        timestamp, offset = start, 0
        for frame in frames:
            deadline = end
            if frame.type == "endpoint" and frame.data:
                scope = _get_url_scope(frame.data.decode(errors="replace").strip())
                deadline = (self._find_first_time(("any", scope), request.t) or end) - _EPSILON_SECONDS
            for message in _parse_messages(frame.data):
                estimated_time = None
                if message.kind == REQUEST:
                    if response_time := self._find_first_time(("response", scope, make_id_key(message.id)), start):
                        estimated_time = deadline = response_time - _EPSILON_SECONDS
                elif message.kind in RESPONSE_KINDS and request.http_method == "POST":
                    estimated_time = self.infer_response_time(request, start, end)
                elif message.kind in RESPONSE_KINDS and not is_call_stream:
                    estimated_time = self._find_time_after(("call", scope, make_id_key(message.id)), request.t)
                elif "progressToken" in message.params and not is_call_stream:
                    estimated_time = self._find_time_after(
                        ("token", scope, make_id_key(message.params["progressToken"])), request.t
                    )
                timestamp = max(timestamp, estimated_time or timestamp)
                if message.kind == REQUEST and deadline < end:
                    # Later events may depend on the client's response.
                    timestamp = max(timestamp, deadline + 2 * _EPSILON_SECONDS)
            chunks.append((timestamp, body[offset : frame.end]))
            deadlines.append(deadline)
            offset = frame.end
        upper_bound = end
        for index in reversed(range(len(chunks))):
            upper_bound = min(upper_bound, deadlines[index])
            chunks[index] = min(chunks[index][0], upper_bound), chunks[index][1]
        return [*chunks, (timestamp, body[offset:])] if offset < len(body) else chunks

    def _find_time_after(self, key: Hashable, since: float) -> float | None:
        timestamp = self._find_first_time(key, since)
        return None if timestamp is None else timestamp + _EPSILON_SECONDS


def _get_session_scope(request: Request) -> str:
    """Return the key that all requests of a session share: the session ID, or else the URL's query or path."""
    return request.headers.get(SESSION_ID_HEADER) or _get_url_scope(request.url)


def _get_url_scope(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return url
    return parts.query or parts.path


def _parse_messages(raw: bytes | None) -> list[Envelope]:
    try:
        value = jsonrpc.parse_with_depth_limit(raw) if raw else []
    except ValueError:
        return []
    return [Envelope(item) for item in (value if type(value) is list else [value])]
