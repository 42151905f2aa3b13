"""Convert mitmproxy flows to observations, and store on a flow the data that streaming discards."""

from collections.abc import Iterable, Iterator
from http.client import responses
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from mcp_audit.capture.stored_exchange import (
    MAX_STATUS_EXCLUSIVE,
    NO_BODY,
    NO_RESPONSE,
    PARTIAL_BODY,
    StoredExchange,
    to_observations,
)
from mcp_audit.errors import UserError
from mcp_audit.observations.codec import MAX_TIMESTAMP
from mcp_audit.observations.types import (
    BOTH,
    DELIVERED,
    SENT,
    Effect,
    Gap,
    Observation,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
)
from mcp_audit.wire.body_decoder import BodyDecoder
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.headers import Headers, fold_raw_headers, unfold_headers

if TYPE_CHECKING:
    from mitmproxy.http import HTTPFlow, Message

METADATA_KEY = "mcp_audit"
MAX_BODY_BYTES = 64 << 20
_MAX_CHUNK_COUNT = 100_000
MALFORMED_FLOW_ERRORS = (ValueError, TypeError, LookupError, AttributeError, AssertionError)


class StreamedBody:
    """Collects the response of one exchange, up to `max_bytes`, and stores it on the flow.

    `flow.response` gets the delivered response. `flow.metadata` gets, as plain data, the timestamps, the party that
    closed the stream, the faults, and any observed data that differs from the flow.
    """

    def __init__(self, request: Request, max_bytes: int = MAX_BODY_BYTES) -> None:
        self._convert_request = request
        self._remaining_bytes = max_bytes
        self._delivered_head: ResponseHead | None = None
        self._data = bytearray()
        self._rows: list[list[Any]] = []
        self._faults: list[list[object]] = []
        self.end: ResponseEnd | None = None  # as delivered to the client

    def add_observation(self, observation: ResponseHead | ResponseChunk | ResponseEnd) -> None:
        if isinstance(observation, ResponseHead):
            self._rows.append(["head", observation.t, observation.view, observation.status, observation.headers])
            self._delivered_head = self._delivered_head if observation.view == SENT else observation
        elif isinstance(observation, ResponseEnd):
            self._rows.append(["end", observation.t, observation.view, observation.ended_by, observation.is_clean])
            self.end = self.end if observation.view == SENT else observation
        elif self._remaining_bytes >= 0:
            self._remaining_bytes = (
                self._remaining_bytes - len(observation.data) if len(self._rows) < _MAX_CHUNK_COUNT else -1
            )
            if self._remaining_bytes < 0:
                self._rows.append(["gap", observation.t, BOTH])
            elif observation.view == SENT:
                self._rows.append(["data", observation.t, SENT, observation.data])
            else:
                self._rows.append(["data", observation.t, observation.view, len(observation.data)])
                self._data += observation.data

    def add_fault(self, t: float, spec: str, effect: Effect) -> None:
        self._faults.append([t, spec, effect])

    def update_response(self, flow: HTTPFlow) -> None:
        """Set `flow.response` to the response that has been delivered to the client so far."""
        head, response = self._delivered_head, flow.response
        if head is None or response is None:
            return
        if head.view == DELIVERED:
            response.status_code, response.reason = head.status, responses.get(head.status, "")
            response.headers.fields = tuple(
                (name.encode("latin-1"), value.encode("latin-1")) for name, value in unfold_headers(head.headers)
            )
        if head.view == DELIVERED or response.stream or response.raw_content is None:
            response.raw_content = bytes(self._data)

    def store_on_flow(self, flow: HTTPFlow) -> None:
        """Write the response and metadata to `flow`. Call this before other addons save the flow."""
        self.update_response(flow)
        request, flow_headers = self._convert_request, get_flow_headers(flow.response) if flow.response else {}
        url = None if request.url == flow.request.url else request.url
        flow.metadata[METADATA_KEY] = {
            "request": [request.t, url, _diff_headers(get_flow_headers(flow.request), request.headers)],
            "response": [
                [*row[:-1], _diff_headers(flow_headers, row[-1])] if row[0] == "head" else row for row in self._rows
            ],
            "faults": self._faults,
        }


def _diff_headers(flow_headers: Headers, observed_headers: Headers) -> dict[str, str | None]:
    """Return the observed headers that differ from `flow_headers`, with None for a missing header.

    Only differences are stored, so removing a credential from a flow leaves no copy in its metadata.
    """
    return {
        name: observed_headers.get(name)
        for name in flow_headers | observed_headers
        if flow_headers.get(name) != observed_headers.get(name)
    }


def _apply_header_changes(flow_headers: Headers, changes: dict[str, str | None]) -> Headers:
    return {name: str(value) for name, value in (flow_headers | changes).items() if value is not None}


def observe_flows(flows: Iterable[HTTPFlow], first_exchange_id: int = 1) -> list[Observation]:
    """Return the observations of finished `flows` in timestamp order, with IDs from `first_exchange_id`."""
    return to_observations(
        _validate_ranges(_convert_flow(exchange_id, flow)) for exchange_id, flow in enumerate(flows, first_exchange_id)
    )


def observe_flow_file(path: Path, file: IO[bytes]) -> list[Observation]:
    from mitmproxy.exceptions import FlowReadException
    from mitmproxy.http import HTTPFlow
    from mitmproxy.io import FlowReader

    flow_count = 0

    def read_http_flows() -> Iterator[HTTPFlow]:
        nonlocal flow_count
        for flow in FlowReader(file).stream():  # type: ignore[arg-type]
            if isinstance(flow, HTTPFlow):
                yield flow
            flow_count += 1

    try:
        return observe_flows(read_http_flows())
    except (FlowReadException, *MALFORMED_FLOW_ERRORS) as error:
        # mitmproxy's error message may quote the flow, including its credentials.
        raise UserError(f"{path}: flow {flow_count + 1}: truncated, corrupt, or from a newer mitmproxy") from error
    except (MemoryError, OverflowError, RecursionError) as error:
        raise UserError(f"{path}: flow {flow_count + 1}: too large or too deeply nested to read") from error


def _validate_ranges(exchange: StoredExchange) -> StoredExchange:
    """Raise ValueError if a timestamp or status is out of range. mitmproxy accepts any number for both."""
    parts = [
        part for part in (exchange.request, exchange.head, exchange.end, *(exchange.stored_observations or ())) if part
    ]
    times = [*(part.t for part in parts), *(t for t, *_ in exchange.faults)]
    statuses = [part.status for part in parts if isinstance(part, ResponseHead)]
    if not all(0 <= t < MAX_TIMESTAMP for t in times) or not all(
        abs(status) < MAX_STATUS_EXCLUSIVE for status in statuses
    ):
        raise ValueError("a timestamp or status is out of range")
    return exchange


def _convert_flow(exchange_id: int, flow: HTTPFlow) -> StoredExchange:
    exchange, response = StoredExchange(_convert_request(exchange_id, flow)), flow.response
    if metadata := flow.metadata.get(METADATA_KEY):
        request, (t, url, changes) = exchange.request, metadata["request"]
        request.t, request.url, request.headers = (
            float(t),
            str(url or request.url),
            _apply_header_changes(request.headers, changes),
        )
        exchange.stored_observations = list(_read_stored_response(exchange_id, response, metadata["response"]))
        exchange.faults = [(float(t), str(spec), effect) for t, spec, effect in metadata["faults"]]
        return exchange
    if response is not None:
        exchange.head = ResponseHead(
            response.timestamp_start, exchange_id, response.status_code, get_flow_headers(response)
        )
        exchange.body = response.raw_content or b""
    response_end_time = response and (response.timestamp_end or response.timestamp_start)
    t = flow.error.timestamp if flow.error else response_end_time or exchange.request.t
    exchange.end = ResponseEnd(t, exchange_id, "unknown", response is not None and flow.error is None)
    if response is None:
        exchange.gap_reason = NO_RESPONSE
    elif response.raw_content is None and response.status_code not in (202, 204):
        exchange.gap_reason = NO_BODY
    return exchange


def _read_stored_response(exchange_id: int, response: Message | None, rows: list[Any]) -> Iterator[Observation]:
    headers, body = (get_flow_headers(response), response.raw_content or b"") if response else ({}, b"")
    offset = 0
    # A body that was edited or removed after capture is not evidence of what the server sent.
    is_body_intact = len(body) == sum(row[3] for row in rows if row[0] == "data" and row[2] != SENT)
    for kind, t, view, *fields in rows:
        t = float(t)
        if kind == "head":
            yield ResponseHead(t, exchange_id, int(fields[0]), _apply_header_changes(headers, fields[1]), view)
        elif kind == "end":
            yield ResponseEnd(t, exchange_id, fields[0], fields[1], view)
        elif kind == "gap" or not is_body_intact:
            yield Gap(t, exchange_id, PARTIAL_BODY)
        elif view == SENT:
            yield ResponseChunk(t, exchange_id, bytes(memoryview(fields[0])), view)
        else:
            yield ResponseChunk(t, exchange_id, body[offset : (offset := offset + fields[0])], view)


def _convert_request(exchange_id: int, flow: HTTPFlow) -> Request:
    request, client = flow.request, flow.client_conn
    headers, body = get_flow_headers(request), request.raw_content
    if body and "content-encoding" in headers:
        try:
            body = BodyDecoder(headers["content-encoding"], MAX_BODY_BYTES).decode_content(body)
        except UndecodableError:
            body = None
    address = client.peername[0] if client.peername else ""
    return Request(request.timestamp_start, exchange_id, request.method, request.url, headers, body, address, client.id)


def get_flow_headers(message: Message) -> Headers:
    return fold_raw_headers(message.headers.fields)
