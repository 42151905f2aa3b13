"""Convert complete exchanges, as HAR and flow files store them, to timestamped observations."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import replace
from dataclasses import dataclass, field
from operator import attrgetter

from mcp_audit.capture.timestamp_inference import RequestTimeIndex
from mcp_audit.observations.types import (
    Effect,
    FaultArmed,
    FaultFired,
    Gap,
    Observation,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
)
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.body_decoder import BodyDecoder
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.headers import JSON, SSE, parse_media_type
from mcp_audit.wire.unaudited import UnauditedReason

NO_BODY = UnauditedReason.FILE_BODY_MISSING
PARTIAL_BODY = UnauditedReason.FILE_BODY_PARTIAL
NO_RESPONSE = UnauditedReason.FILE_RESPONSE_MISSING
MAX_STATUS_EXCLUSIVE = 1 << 63  # servers send nonstandard statuses, so reject only those that overflow a report
_MAX_DECODED_BYTES = 1 << 28


@dataclass(slots=True)
class StoredExchange:
    request: Request
    head: ResponseHead | None = None
    body: bytes = b""
    chunks: list[tuple[float, int]] | None = None  # the timestamp and size of each chunk, if the file has them
    end: ResponseEnd | None = None  # None: still open when the file was written
    gap_reason: str | None = None  # why the file lacks the rest of the body
    faults: list[tuple[float, str, Effect]] = field(default_factory=list)
    stored_observations: list[Observation] | None = None  # from a live audit; replaces head, body and end


def to_observations(exchanges: Iterable[StoredExchange]) -> list[Observation]:
    """Return the observations of `exchanges` in timestamp order. Faults with equal specs share a fault ID."""
    sorted_exchanges = sorted(exchanges, key=lambda exchange: exchange.request.t)
    time_index = RequestTimeIndex(exchange.request for exchange in sorted_exchanges)
    fault_ids: dict[str, int] = {}
    observations: list[Observation] = []
    for exchange in sorted_exchanges:
        request = exchange.request
        observations.append(request)
        response = list(
            _generate_response(exchange, time_index)
            if exchange.stored_observations is None
            else exchange.stored_observations
        )
        end_time = exchange.end.t if exchange.end else float("inf")
        for t, spec, effect in exchange.faults:
            if spec not in fault_ids:
                observations.append(FaultArmed(request.t, fault_ids.setdefault(spec, len(fault_ids) + 1), spec))
            # At equal timestamps, a fault follows the chunks that were delivered before it fired.
            index = sum(other.t < t if isinstance(other, ResponseEnd) else other.t <= t for other in response)
            response.insert(
                index, FaultFired(min(max(t, request.t), end_time), request.exchange_id, fault_ids[spec], effect)
            )
        observations += response
    return sorted(observations, key=attrgetter("t"))


def _generate_response(exchange: StoredExchange, time_index: RequestTimeIndex) -> Iterator[Observation]:
    head, end, gap_reason = exchange.head, exchange.end, exchange.gap_reason
    exchange_id, t = exchange.request.exchange_id, exchange.request.t
    if head is not None:
        timed_chunks: list[tuple[float, bytes]] = []
        if exchange.chunks is not None:
            timed_chunks = _split_timed_body(exchange.body, exchange.chunks, head.t)
        elif end is not None:
            try:
                head, timed_chunks, end = _infer_body_timing(exchange, head, end, time_index)
            except UndecodableError as error:
                gap_reason = str(error)
        end_time = end.t if end else float("inf")
        t = max(t, min(head.t, end_time, *(chunk_time for chunk_time, _ in timed_chunks[:1])))
        yield replace(head, t=t)
        for chunk_time, data in timed_chunks:
            t = max(t, min(chunk_time, end_time))
            yield ResponseChunk(t, exchange_id, data, head.view)
    if gap_reason is not None:
        yield Gap(t, exchange_id, gap_reason)
    if end is not None:
        yield replace(end, t=max(t, end.t))


def _split_timed_body(body: bytes, chunks: list[tuple[float, int]], start: float) -> list[tuple[float, bytes]]:
    timed_chunks, offset, t = [], 0, start
    for t, size in chunks:
        timed_chunks.append((t, body[offset : offset + size]))
        offset += size
    return [*timed_chunks, (t, body[offset:])] if offset < len(body) else timed_chunks


def _infer_body_timing(
    exchange: StoredExchange, head: ResponseHead, end: ResponseEnd, time_index: RequestTimeIndex
) -> tuple[ResponseHead, list[tuple[float, bytes]], ResponseEnd]:
    body, encoding = exchange.body, head.headers.get("content-encoding", "")
    if body and not head.is_decoded:
        body = BodyDecoder(encoding, _MAX_DECODED_BYTES).decode_content(body)
    media_type = parse_media_type(head.headers.get("content-type", ""))
    is_stream = media_type == SSE and head.status < 300
    head = replace(
        head,
        t=time_index.infer_head_time(exchange.request, head),
        is_decoded=True,
        is_timed=head.is_timed and not is_stream,
    )
    if is_stream:
        return head, time_index.infer_event_times(exchange.request, body, head.t, end.t), end
    t = time_index.infer_response_time(exchange.request, head.t, end.t)
    if end.ended_by == "unknown" and end.is_clean and exchange.gap_reason is None:
        if media_type == JSON and body and _may_be_truncated(head, body):
            raise UndecodableError(PARTIAL_BODY)
        end = replace(end, ended_by="server")  # only a server can finish a body
    return head, [(t, body)] if body else [], replace(end, t=t)


def _may_be_truncated(head: ResponseHead, body: bytes) -> bool:
    """Return whether `body` may be invalid JSON because the file or a disconnect truncated it."""
    if head.headers.get("content-length") == str(len(body)) or body.lstrip()[:1] not in b"{[":
        return False
    with suppress(ValueError):
        jsonrpc.parse_json(body)
        return False
    return True
