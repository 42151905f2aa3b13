"""Mask a stream of observations for storage, without changing the audit's results.

A secret may span two chunks, so the bytes of an incomplete event, line or body are buffered and emitted with the chunk
that completes it. The audit does not process them earlier either. Each chunk keeps its observation and timestamp.
"""

import re
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import cast

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from mcp_audit.observations.types import (
    BOTH,
    DELIVERED,
    SENT,
    FaultArmed,
    Gap,
    Observation,
    ProcessEvent,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
    StdioChunk,
    Stop,
    View,
)
from mcp_audit.privacy.credentials import (
    PARAM_HEADER_PREFIX,
    extract_header_secrets,
    find_url_secrets,
    may_hold_secrets,
)
from mcp_audit.privacy.escapes import decode_losslessly, encode_losslessly
from mcp_audit.privacy.masking import Masker
from mcp_audit.privacy.session_ids import get_session_id_flags
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.body_decoder import BodyDecoder
from mcp_audit.wire.content_encoding import UndecodableError, parse_content_encoding
from mcp_audit.wire.headers import LAST_EVENT_ID_HEADER, SESSION_ID_HEADER, SSE, Headers, parse_media_type
from mcp_audit.wire.unaudited import UnauditedReason

_MAX_CACHE_ENTRIES = 2000
_MAX_CACHED_CHARS = 4096
_OVERLAP_BYTES = 1 << 16  # bytes of an oversized message that stay buffered; enough for any one secret
_ENDPOINT = re.compile(
    r"^(?:event: ?endpoint\s+(?:id:.*\s+)?data: ?(\S+)|data: ?(\S+)\s+event: ?endpoint)", re.MULTILINE
)
# Many times faster than _ENDPOINT, and than `bytes.find`.
_find_endpoint_types = BytesAhoCorasick(
    [b"event: endpoint", b"event:endpoint"], MatchKind.LeftmostFirst
).find_matches_as_indexes
_INITIALIZE = b'"initialize"'

type _BoundaryFinder = Callable[[bytes, bytes], int]


def _find_event_boundary(previous_byte: bytes, data: bytes) -> int:
    """Return the length of the prefix of `data` that completes SSE events. `previous_byte` precedes `data`."""
    joined = previous_byte + data
    # Searching for one byte is many times faster than searching for two.
    end = joined.rfind(b"\n\n", 0, joined.rfind(b"\n") + 1)
    if (limit := joined.rfind(b"\r") + 1) > 0:
        end = max(end, joined.rfind(b"\n\r", 0, limit), joined.rfind(b"\r\r", 0, limit))
    if end < 0:
        return 0
    return end + 2 + joined.startswith(b"\r\n", end + 1) - len(previous_byte)


def _find_line_boundary(previous_byte: bytes, data: bytes) -> int:
    return data.rfind(b"\n") + 1


@dataclass(slots=True)
class _Channel:
    """The buffer for one view of a response body, or for one stdio pipe."""

    find_boundary: _BoundaryFinder | None  # None: the body is one message
    decoder: BodyDecoder | None = None
    content_length: str | None = None  # the value of the Content-Length header
    buffered_chunks: list[bytes] = field(default_factory=list)
    buffered_bytes: int = 0
    last_chunk: ResponseChunk | StdioChunk | None = None


@dataclass(slots=True)
class _ExchangeState:
    secrets: list[str]
    request: Request | None = None
    channels: dict[str, _Channel] = field(default_factory=dict)  # by SENT, DELIVERED, or a pipe's sender
    ended_view: View | None = None


class Redactor:
    """Calls `emit` with each masked observation and, for a chunk, its size on the wire (otherwise 0)."""

    def __init__(
        self, masker: Masker, max_message_bytes: int, max_ratio: int, emit: Callable[[Observation, int], None]
    ) -> None:
        self._masker = masker
        masker.enable_scan_cache()
        self._max_message_bytes, self._max_ratio = max_message_bytes, max_ratio
        self._emit = emit
        self._open_exchanges: dict[int, _ExchangeState] = {}
        self._field_cache: dict[tuple[str, str], tuple[str, str, list[str]]] = {}
        self._public_headers: set[tuple[str, str]] = set()
        self._public_names: set[str] = set()  # of headers whose values are masked like any text
        self._last_session_ids: BoundedCache[str] = BoundedCache(_MAX_CACHE_ENTRIES)  # each server's latest session ID

    def feed(self, observation: Observation) -> None:
        if type(observation) is ResponseChunk:
            self._redact_chunk(observation)
        elif type(observation) is Request:
            self._redact_request(observation)
        elif type(observation) is ResponseHead:
            self._redact_head(observation)
        elif type(observation) is ResponseEnd:
            self._redact_end(observation)
        elif type(observation) is StdioChunk:
            exchange = self._open_exchanges.setdefault(observation.exchange_id, _ExchangeState([]))
            channel = exchange.channels.setdefault(
                DELIVERED if observation.view == DELIVERED else observation.sender, _Channel(_find_line_boundary)
            )
            self._emit(
                replace(observation, data=self._buffer_and_mask(exchange, channel, observation, observation.data)),
                len(observation.data),
            )
        else:
            self._emit(self._redact_other(observation), 0)

    def _redact_other(self, observation: Observation) -> Observation:
        if type(observation) is Stop:
            for exchange_id in list(self._open_exchanges):
                self._flush_exchange(self._open_exchanges.pop(exchange_id))
        elif type(observation) is Gap and (exchange := self._open_exchanges.get(observation.exchange_id)) is not None:
            if exchange.request is None:  # a stdio pipe continues after a gap
                self._flush_exchange(exchange)
            exchange.channels.clear()  # the buffer may hold a secret that only the missing bytes identify
        elif type(observation) is FaultArmed:
            return replace(observation, spec=self._masker.mask_payload(observation.spec))
        elif type(observation) is ProcessEvent:
            if observation.kind == "exited" and observation.exchange_id in self._open_exchanges:
                self._flush_exchange(self._open_exchanges.pop(observation.exchange_id))
            return replace(observation, detail=self._masker.mask_payload(observation.detail))
        return observation

    def _redact_request(self, observation: Request) -> None:
        exchange_secrets: list[str] = []
        self._open_exchanges[observation.exchange_id] = _ExchangeState(exchange_secrets, observation)
        _, url, secrets = self._field_cache.get(("", observation.url)) or self._mask_field("", observation.url)
        exchange_secrets += secrets
        headers, deferred_names = self._mask_headers(observation.headers, exchange_secrets)
        pseudonyms: dict[str, str] | None = {} if deferred_names else None
        body = observation.body and self._masker.mask_bytes(observation.body, exchange_secrets, pseudonyms)
        if pseudonyms is not None:
            text = decode_losslessly(body or b"")
            for name in deferred_names:
                headers[name] = self._masker.mask_param_header(name, headers[name], exchange_secrets, pseudonyms, text)
        masked = Request(
            observation.t,
            observation.exchange_id,
            observation.http_method,
            url,
            headers,
            body,
            observation.address,
            observation.connection,
            observation.intent,
        )
        self._emit(masked, 0)

    def _mask_headers(self, headers: Headers, exchange_secrets: list[str]) -> tuple[Headers, list[str]]:
        """Return the masked headers, and the names of headers that repeat the body and must be masked after it."""
        masked, deferred_names = headers.copy(), []
        for line in filterfalse(self._public_headers.__contains__, headers.items()):
            name = line[0]
            cached = self._field_cache.get(line)
            if cached is None and (name.startswith(PARAM_HEADER_PREFIX) or name in (LAST_EVENT_ID_HEADER, "mcp-name")):
                deferred_names.append(name)
                continue
            new_name, masked[name], secrets = cached or self._mask_field(*line)
            exchange_secrets += secrets
            if new_name != name:
                masked[new_name] = masked.pop(name)
        return masked, deferred_names

    def _mask_field(self, name: str, value: str) -> tuple[str, str, list[str]]:
        """Return the masked name, masked value and secrets of a header, or of a URL if `name` is empty."""
        if len(self._field_cache) + len(self._public_headers) >= _MAX_CACHE_ENTRIES:
            self._field_cache.clear()
            self._public_headers.clear()
            self._public_names.clear()
        if is_public_name := name in self._public_names:
            masked: tuple[str, str, list[str]] = name, self._masker.mask_text(value), []
        else:
            secrets = extract_header_secrets(name, value) if name else find_url_secrets(value)
            masked = self._masker.mask_payload(name), self._masker.mask_header(name, value, secrets), secrets
        if len(name) + len(value) <= _MAX_CACHED_CHARS:
            if name and masked == (name, value, []):
                self._public_headers.add((name, value))
                if not is_public_name and not may_hold_secrets(name):
                    self._public_names.add(name)
            else:
                self._field_cache[name, value] = masked
        return masked

    def _redact_head(self, observation: ResponseHead) -> None:
        if (exchange := self._open_exchanges.get(observation.exchange_id)) is None:
            return
        headers, deferred_names = self._mask_headers(observation.headers, exchange.secrets)
        for name in deferred_names:
            headers[name] = self._masker.mask_header(name, headers[name], exchange.secrets)
        is_stream = observation.status < 300 and parse_media_type(observation.headers.get("content-type", "")) == SSE
        channel = _Channel(_find_event_boundary if is_stream else None, None, observation.headers.get("content-length"))
        exchange.channels[side := DELIVERED if observation.view == DELIVERED else SENT] = channel
        is_decoded = observation.is_decoded
        if (
            not is_decoded
            and (encoding := observation.headers.get("content-encoding"))
            and parse_content_encoding(encoding)
        ):
            try:
                channel.decoder = BodyDecoder(encoding, self._max_message_bytes, max_ratio=self._max_ratio)
                channel.content_length, is_decoded = None, True
            except UndecodableError:  # an undecodable body cannot be masked, so it is dropped
                del exchange.channels[side]
        flags = (
            self._compute_session_id_flags(exchange, observation)
            if observation.session_id_flags is None and SESSION_ID_HEADER in headers
            else observation.session_id_flags
        )
        self._emit(
            ResponseHead(
                observation.t,
                observation.exchange_id,
                observation.status,
                headers,
                observation.view,
                is_decoded,
                observation.is_timed,
                flags,
            ),
            0,
        )

    def _compute_session_id_flags(self, exchange: _ExchangeState, head: ResponseHead) -> tuple[str, ...]:
        request, session_id = exchange.request, head.headers[SESSION_ID_HEADER]
        if request is None or not request.body or _INITIALIZE not in request.body:
            return (
                ()
                if request and request.headers.get(SESSION_ID_HEADER) == session_id
                else get_session_id_flags(session_id, None)
            )
        server = request.url.partition("?")[0].rstrip("/")
        flags = get_session_id_flags(session_id, self._last_session_ids.get(server))
        if head.view != DELIVERED and head.status < 300:
            self._last_session_ids.put(server, session_id[:_MAX_CACHED_CHARS])
        return flags

    def _redact_chunk(self, observation: ResponseChunk) -> None:
        if (exchange := self._open_exchanges.get(observation.exchange_id)) is None:
            return
        data = b""
        if (channel := exchange.channels.get(DELIVERED if observation.view == DELIVERED else SENT)) is not None:
            try:
                data = self._buffer_and_mask(
                    exchange,
                    channel,
                    observation,
                    channel.decoder.decode_content(observation.data) if channel.decoder else observation.data,
                )
            except UndecodableError as error:
                exchange.channels.clear()
                self._emit(
                    ResponseChunk(observation.t, observation.exchange_id, b"", observation.view), len(observation.data)
                )
                self._emit(Gap(observation.t, observation.exchange_id, str(error)), 0)
                return
        self._emit(
            observation
            if data is observation.data
            else ResponseChunk(observation.t, observation.exchange_id, data, observation.view),
            len(observation.data),
        )

    def _buffer_and_mask(
        self, exchange: _ExchangeState, channel: _Channel, observation: ResponseChunk | StdioChunk, data: bytes
    ) -> bytes:
        """Append `data` to the buffer of `channel`, and return the masked bytes that can now be emitted."""
        buffered_chunks, channel.last_chunk = channel.buffered_chunks, observation
        if channel.find_boundary is None:
            if channel.buffered_bytes + len(data) > self._max_message_bytes:
                raise UndecodableError(UnauditedReason.MESSAGE_SIZE_LIMIT)
            boundary = len(data) if str(channel.buffered_bytes + len(data)) == channel.content_length else 0
        elif data.endswith((b"\n\n", b"\r\n\r\n")):
            if not buffered_chunks:
                return self._mask_bytes(exchange, data)
            boundary = len(data)
        else:
            boundary = channel.find_boundary(buffered_chunks[-1][-1:] if buffered_chunks else b"", data)
        if boundary:
            joined = b"".join([*buffered_chunks, data[:boundary]]) if buffered_chunks else data[:boundary]
            channel.buffered_chunks, channel.buffered_bytes = (
                [data[boundary:]] if boundary < len(data) else [],
                len(data) - boundary,
            )
            return self._mask_bytes(exchange, joined)
        if data:
            buffered_chunks.append(data)
            channel.buffered_bytes += len(data)
        if channel.buffered_bytes <= self._max_message_bytes + 2 * _OVERLAP_BYTES:
            return b""
        joined = self._mask_bytes(exchange, b"".join(buffered_chunks))
        channel.buffered_chunks, channel.buffered_bytes = [joined[-_OVERLAP_BYTES:]], _OVERLAP_BYTES
        return joined[:-_OVERLAP_BYTES]

    def _mask_bytes(self, exchange: _ExchangeState, data: bytes) -> bytes:
        if _find_endpoint_types(data) and (endpoint := _ENDPOINT.search(decode_losslessly(data))):
            self._masker.learn_headers({}, endpoint[1] or endpoint[2])
        masked = self._masker.mask_bytes(data, exchange.secrets)
        if exchange.secrets and data.find(b"data:", 0, 4 * _MAX_CACHED_CHARS) >= 0:
            return self._masker.mask_fragments(masked, exchange.secrets)
        return masked

    def _redact_end(self, observation: ResponseEnd) -> None:
        if (exchange := self._open_exchanges.get(observation.exchange_id)) is not None:
            for side in (SENT, DELIVERED) if observation.view == BOTH else (observation.view,):
                if (channel := exchange.channels.pop(side, None)) is not None and channel.buffered_chunks:
                    self._flush_channel(
                        exchange, channel, is_complete=observation.is_clean and observation.ended_by == "server"
                    )
            if observation.view == BOTH or exchange.ended_view not in (None, observation.view):
                del self._open_exchanges[observation.exchange_id]
            exchange.ended_view = observation.view
        self._emit(observation, 0)

    def _flush_exchange(self, exchange: _ExchangeState) -> None:
        for channel in exchange.channels.values():
            self._flush_channel(exchange, channel, is_complete=False)
        exchange.channels.clear()

    def _flush_channel(self, exchange: _ExchangeState, channel: _Channel, *, is_complete: bool) -> None:
        """Mask and emit the buffered bytes of `channel`, which will receive no more data."""
        if channel.buffered_chunks and channel.last_chunk is not None:
            data = self._mask_bytes(exchange, b"".join(channel.buffered_chunks))
            if not is_complete:
                data = encode_losslessly(self._masker.mask_truncated_end(decode_losslessly(data), exchange.secrets))
            self._emit(cast(Observation, replace(channel.last_chunk, data=data)), 0)
