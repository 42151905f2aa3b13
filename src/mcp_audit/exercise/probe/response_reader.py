"""Reads one HTTP response. Bytes are emitted to the audit as they are consumed, so a cut has an exact offset."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import httpx

from mcp_audit.exercise.probe.budget import MAX_RESPONSE_BYTES, MAX_RESPONSE_EVENTS
from mcp_audit.exercise.probe.context import ProbeContext
from mcp_audit.observations.types import BOTH, SENT, EndedBy, Gap, ResponseChunk, ResponseEnd, ResponseHead, View
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.body_decoder import BodyDecoder
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.headers import SSE, Headers, fold_headers, parse_media_type
from mcp_audit.wire.jsonrpc import REQUEST, RESPONSE_KINDS, Envelope
from mcp_audit.wire.sse import Frame
from mcp_audit.wire.unaudited import UnauditedReason, describe_reason

# Messages extend the timeout of a stream up to this multiple of its initial value.
MAX_TIMEOUT_MULTIPLIER = 6
GATEWAY_STATUSES = (502, 503, 504)


def convert_headers(headers: httpx.Headers) -> Headers:
    return fold_headers((name.decode("latin-1"), value.decode("latin-1")) for name, value in headers.raw)


def _parse_messages(raw: bytes | None) -> list[Envelope]:
    try:
        value = jsonrpc.parse_with_depth_limit(raw) if raw else []
    except ValueError:
        return []
    return [Envelope(item) for item in (value[:100] if type(value) is list else [value])]


class ResponseReader:
    """The state of one HTTP response. `status` is 0 if no response arrived; `error_message` then has the cause."""

    def __init__(self, context: ProbeContext, exchange_id: int, request_ids: list[object]) -> None:
        self.context = context
        self.exchange_id = exchange_id
        self.request_ids = request_ids  # of the JSON-RPC requests in the POST
        self.authorization = ""  # the header of the request
        self.status = 0
        self.headers: Headers = {}
        self.is_stream = False
        self.error_message = ""
        self.ended_by: str | None = None
        self.rpc_responses: list[Envelope] = []  # to those requests, and errors without an ID
        self.event_count = 0  # consumed events that have data or an ID
        self.other_message_count = 0  # requests and notifications
        self.first_event: Frame | None = None  # the first event with data
        self.last_event_id: str | None = None
        self.retry_seconds: float | None = None
        self.on_message: Callable[[Envelope], Awaitable[None]] | None = None
        self.on_body: Callable[[bytes], None] | None = None  # gets a body that is not a stream, before the audit does
        self.max_bytes = MAX_RESPONSE_BYTES
        self._http_response: httpx.Response | None = None
        self._chunks: AsyncIterator[bytes] | None = None
        self._decoder: BodyDecoder | None = None
        self._frames: deque[tuple[Frame, list[Envelope]]] = deque()
        self._pending_bytes = bytearray()
        self._emitted_byte_count = self._frame_count = 0
        self._view: View = BOTH

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_answered(self) -> bool:
        return len(self.rpc_responses) >= max(1, len(self.request_ids))

    @property
    def is_missing(self) -> bool:
        """Whether the request timed out, its connection failed, or a gateway could not reach the server."""
        return self.status in GATEWAY_STATUSES or (bool(self.error_message) and not self.is_answered)

    @property
    def rpc_response(self) -> Envelope:
        """The first JSON-RPC response, or an empty envelope."""
        return self.rpc_responses[0] if self.rpc_responses else Envelope(None)

    def receive_head(self, response: httpx.Response) -> None:
        self._http_response, self._chunks = response, response.aiter_raw()
        self.status, self.headers = response.status_code, convert_headers(response.headers)
        self.is_stream = self.is_success and parse_media_type(self.headers.get("content-type", "")) == SSE
        self.context.emit_observation(ResponseHead, self.exchange_id, self.status, self.headers, BOTH, True)

    async def read(
        self,
        timeout: float,
        until: Callable[[], object] | None = None,
        *,
        should_extend_timeout: bool = False,
        should_read_response: bool = True,
    ) -> None:
        """Read until the body ends or `until()` is true. Close the response after `timeout` seconds.

        With `should_extend_timeout`, each message restarts the timeout. Without `should_read_response`, stop just
        before the JSON-RPC response.
        """
        clock = asyncio.get_running_loop().time
        max_deadline = clock() + timeout * MAX_TIMEOUT_MULTIPLIER
        try:
            async with asyncio.timeout(timeout) as timeout_scope:
                while not (until and until()) and await self._fill_frame_queue():
                    frame, messages = self._frames[0]
                    if not should_read_response and any(map(self._is_own_response, messages)):
                        return
                    await self._consume_frame(frame, messages)
                    if should_extend_timeout and messages:
                        timeout_scope.reschedule(min(clock() + timeout, max_deadline))
        except TimeoutError:
            self.error_message = self.error_message or f"no response arrived in {timeout:.0f} s"
            await self.close()

    async def discard_events(self, timeout: float) -> None:
        """Simulate a half-open connection: discard events for `timeout` seconds, or up to the JSON-RPC response."""
        self._view = SENT
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while await self._fill_frame_queue(should_finish=False):
                    if any(map(self._is_own_response, self._frames.popleft()[1])):
                        break
        self._emit_bytes()

    async def close(self, ended_by: EndedBy = "client", is_clean: bool = False) -> None:
        """End the response. The probe's own cuts and limits use `ended_by="proxy"`, which blames neither peer."""
        if self.ended_by is None:
            self.ended_by = ended_by
            self._frames.clear()
            self.context.emit_observation(ResponseEnd, self.exchange_id, ended_by, is_clean)
        if self._http_response is not None:
            await self._http_response.aclose()

    def _is_own_response(self, message: Envelope) -> bool:
        return message.kind in RESPONSE_KINDS and (message.id is None or message.id in self.request_ids)

    async def _consume_frame(self, frame: Frame, messages: list[Envelope]) -> None:
        self._frames.popleft()
        self._emit_bytes(frame.end - self._emitted_byte_count)
        self.last_event_id = self.last_event_id if frame.id is None else frame.id or None
        self.retry_seconds = self.retry_seconds if frame.retry is None else frame.retry / 1000
        self.event_count += frame.data is not None or frame.id is not None
        if frame.data and self.first_event is None:
            self.first_event = frame
        for message in messages:
            if self._is_own_response(message):
                self.rpc_responses += [message] * (not self.is_answered)
            else:
                self.other_message_count += message.kind not in RESPONSE_KINDS
                if self.on_message is not None and message.kind in (REQUEST, *RESPONSE_KINDS):
                    await self.on_message(message)

    async def _fill_frame_queue(self, should_finish: bool = True) -> bool:
        """Receive until a frame is queued. Return False if the response has ended."""
        while not self._frames and self.ended_by is None and self._chunks is not None:
            if self.is_stream:
                self._emit_bytes()
            try:
                chunk = await anext(self._chunks, None)
                if chunk is not None:
                    self._receive_chunk(chunk)
                    continue
            except UndecodableError as error:
                self.error_message = describe_reason(str(error))
                self.context.emit_observation(Gap, self.exchange_id, str(error))
                await self.close("proxy")
                return False
            except httpx.HTTPError:
                self.error_message = "the connection failed during the response"
            if not should_finish:
                return False
            if not self.is_stream:
                if self.on_body is not None:
                    self.on_body(bytes(self._pending_bytes))
                self.rpc_responses = list(filter(self._is_own_response, _parse_messages(bytes(self._pending_bytes))))
                self._emit_bytes()
            await self.close("server", is_clean=not self.error_message)
        return bool(self._frames)

    def _receive_chunk(self, chunk: bytes) -> None:
        if self._decoder is None:  # created here, where the caller handles UndecodableError
            encoding = self.headers.get("content-encoding", "")
            self._decoder = BodyDecoder(encoding, self.max_bytes, is_event_stream=self.is_stream)
        chunk, frames = self._decoder.feed(chunk)
        self.context.budget.record_received_bytes(len(chunk))
        self._pending_bytes += chunk
        self._frame_count += len(frames)
        if (
            self._emitted_byte_count + len(self._pending_bytes) > self.max_bytes
            or self._frame_count > MAX_RESPONSE_EVENTS
        ):
            raise UndecodableError(UnauditedReason.PROBE_RESPONSE_LIMIT)
        self._frames += ((frame, _parse_messages(frame.data)) for frame in frames)

    def _emit_bytes(self, size: int | None = None) -> None:
        if data := bytes(self._pending_bytes[:size]):
            del self._pending_bytes[: len(data)]
            self._emitted_byte_count += len(data)
            self.context.emit_observation(ResponseChunk, self.exchange_id, data, self._view)
