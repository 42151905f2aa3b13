"""Read HAR files from browsers, mitmproxy and `mcp-audit export`."""

import base64
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from pydantic import ValidationError

from mcp_audit.capture import har_model
from mcp_audit.capture.event_source import EVENTS_ONLY, NO_EVENT_DATA, encode_events
from mcp_audit.capture.har_model import AuditExtension, Body, Entry
from mcp_audit.capture.stored_exchange import NO_BODY, NO_RESPONSE, PARTIAL_BODY, StoredExchange, to_observations
from mcp_audit.errors import UserError
from mcp_audit.observations.types import BOTH, DELIVERED, Observation, Request, ResponseEnd, ResponseHead, View
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.content_encoding import parse_content_encoding
from mcp_audit.wire.headers import JSON, LAST_EVENT_ID_HEADER, SSE, Headers, fold_headers, parse_media_type

_MIN_STEP_SECONDS = 1e-4
_BOM_BYTES = 3  # a browser includes the BOM in a body's size, and omits it from the text
_GZIP_MAGIC = b"\x1f\x8b"
_FIREFOX_MAX_BODY_BYTES = 1 << 20  # the default of devtools.netmonitor.requestBodyLimit and responseBodyLimit


def observe_har(path: Path, raw: bytes, add_note: Callable[[str], None] = lambda text: None) -> list[Observation]:
    """Parse the HAR content `raw` and return its observations in timestamp order."""
    try:
        log = json.loads(raw)["log"]
        entries = log["entries"]
        if type(entries) is not list:
            raise TypeError
    except json.JSONDecodeError as error:
        raise UserError(f"{path}: line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: byte {error.start}: not valid {error.encoding}; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: the JSON is nested too deeply, or holds a number that is too long") from error
    except (KeyError, TypeError) as error:
        raise UserError(f"{path}: JSON, but not HAR: log.entries is not a list") from error
    is_from_mitmproxy = "mitmproxy" in str(log.get("creator"))
    parsed_entries = []
    for index, value in enumerate(entries):
        with _locate_errors(path, index):
            parsed_entries.append(Entry.model_validate(value))
    exchanges = []
    for index, start in enumerate(_infer_start_times(parsed_entries, is_from_mitmproxy)):
        with _locate_errors(path, index):
            exchanges.append(_convert_entry(index + 1, start, parsed_entries[index], is_from_mitmproxy))
    # Without its data, an `endpoint` event cannot identify the GET as MCP, so the audit never sees that gap.
    if any(event.event_name == "endpoint" and event.data is None for entry in parsed_entries for event in entry.events):
        add_note(f"No response of an HTTP+SSE session in {path.name} was checked: {NO_EVENT_DATA}.")
    return to_observations(exchanges)


@contextmanager
def _locate_errors(path: Path, index: int) -> Iterator[None]:
    """Turn an error in log.entries[index] into a UserError that names the field."""
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        location = "".join(f"[{part}]" if type(part) is int else f".{part}" for part in first_error["loc"])
        cause = "should be an object" if first_error["type"] == "model_type" else first_error["msg"]
        raise UserError(f"{path}: log.entries[{index}]{location}: {cause}") from None
    except (ValueError, OverflowError) as error:
        raise UserError(f"{path}: log.entries[{index}]: {error}") from None


def _infer_start_times(entries: list[Entry], is_from_mitmproxy: bool) -> list[float]:
    """Return each entry's start time.

    An entry without a timestamp starts at the previous entry's response head, but no later than just before the next
    timestamp: browsers list entries in start order.
    """
    declared_starts = [entry.started_date_time.timestamp() if entry.started_date_time else None for entry in entries]
    durations = [_get_response_offsets_ms(entry, is_from_mitmproxy)[0] / 1000 + _MIN_STEP_SECONDS for entry in entries]
    upper_bounds = [math.inf] * (len(entries) + 1)
    for index in reversed(range(len(entries))):
        start = declared_starts[index]
        upper_bounds[index] = upper_bounds[index + 1] - _MIN_STEP_SECONDS if start is None else start
    undated_count = next((index for index, start in enumerate(declared_starts) if start is not None), None)
    next_start = 1.0 if undated_count is None else upper_bounds[undated_count] - sum(durations[:undated_count])
    starts = []
    for index, start in enumerate(declared_starts):
        starts.append(min(next_start, upper_bounds[index]) if start is None else start)
        next_start = starts[-1] + durations[index]
    return starts


def _convert_entry(exchange_id: int, start: float, entry: Entry, is_from_mitmproxy: bool) -> StoredExchange:
    response, extension = entry.response, entry.extension or AuditExtension()
    head_ms, end_ms = _get_response_offsets_ms(entry, is_from_mitmproxy)
    exchange = StoredExchange(
        _convert_request(exchange_id, start, entry, extension),
        end=_convert_end(exchange_id, start + end_ms / 1000, entry),
    )
    is_synthetic = extension.is_synthetic if entry.extension else bool(entry.fault) and response.status >= 400
    if entry.extension:
        exchange.faults = [(start + offset_ms / 1000, spec, effect) for offset_ms, spec, effect in extension.faults]
    elif entry.fault:
        exchange.faults = [(start if is_synthetic else start + end_ms / 1000, entry.fault, "breaks")]
    exchange.gap_reason = extension.gap_reason
    if response.status < 100:
        if entry.end is None and not entry.fault and not extension.is_open:
            exchange.gap_reason = NO_RESPONSE
        return exchange
    headers = _convert_headers(response.headers)
    is_latin_1 = is_from_mitmproxy and not entry.extension and _is_mistaken_for_latin_1(headers)
    body = exchange.body = _decode_body(response.content, is_latin_1) or b""
    view: View = DELIVERED if is_synthetic else BOTH
    is_decoded = not body.startswith(_GZIP_MAGIC)  # mitmproxy keeps a body compressed if decoding fails
    timestamp = start + head_ms / 1000
    is_timed = extension.is_timed and entry.started_date_time is not None
    exchange.head = ResponseHead(
        timestamp, exchange_id, response.status, headers, view, is_decoded, is_timed, extension.session_id_flags
    )
    if entry.chunks is not None:
        exchange.chunks = [(start + offset_ms / 1000, size) for offset_ms, size in entry.chunks]
        if sum(size for _, size in entry.chunks) > len(body) + _BOM_BYTES:
            exchange.gap_reason = PARTIAL_BODY if body else NO_BODY
    elif entry.events and not body:
        _add_events(exchange, entry)
    elif body and not is_from_mitmproxy and _is_truncated(body, response.content.size, headers):
        exchange.gap_reason = PARTIAL_BODY
    elif not body and _had_body(entry, headers):
        exchange.gap_reason = NO_BODY
    return exchange


def _add_events(exchange: StoredExchange, entry: Entry) -> None:
    """Use Chrome's list of events as the body. Without `retry` fields, timing rules cannot apply."""
    assert exchange.head is not None
    events = encode_events(entry.events, exchange.request.headers.get(LAST_EVENT_ID_HEADER, ""))
    exchange.head.is_timed = False
    exchange.body = b"".join(data for _, data in events)
    exchange.gap_reason = EVENTS_ONLY if len(events) == len(entry.events) else NO_EVENT_DATA
    if entry.started_date_time is not None and all(timestamp > 0 for timestamp, _ in events):
        exchange.chunks = [(timestamp, len(data)) for timestamp, data in events]
        if events and exchange.end is not None:  # the `time` of a stream that is still open ends at its head
            exchange.end.t = max(exchange.end.t, events[-1][0])


def _is_truncated(body: bytes, declared_size: int, headers: Headers) -> bool:
    """Return whether `body` is shorter than the HAR's size field or Content-Length, or ends at Firefox's limit."""
    content_length = headers.get("content-length", "")
    if re.fullmatch(r"[0-9]{1,18}", content_length) and not parse_content_encoding(headers.get("content-encoding", "")):
        declared_size = max(declared_size, int(content_length))
    elif _FIREFOX_MAX_BODY_BYTES in (len(body), declared_size):
        return True
    return declared_size > len(body) + _BOM_BYTES


def _is_unreadable_request_body(body: bytes, declared_size: int, headers: Headers) -> bool:
    """Return whether the HAR holds `body` truncated or compressed. Valid JSON always counts as complete."""
    if not (_is_truncated(body, declared_size, headers) or parse_content_encoding(headers.get("content-encoding", ""))):
        return False
    with suppress(ValueError):
        jsonrpc.parse_json(body)
        return False
    return True


def _convert_request(exchange_id: int, timestamp: float, entry: Entry, extension: AuditExtension) -> Request:
    request = entry.request
    headers, body = _convert_headers(request.headers), _decode_body(request.post_data)
    if not body:
        content_length = headers.get("content-length")
        had_body = (
            request.body_size > 0 or content_length not in (None, "0") or (request.method == "POST" and body is None)
        )
        body = None if had_body and content_length != "0" else b""
    elif entry.extension is None and _is_unreadable_request_body(body, request.body_size, headers):
        body = None
    try:
        port = urlsplit(request.url).port
    except ValueError:
        raise ValueError("request.url is not a URL") from None
    # Firefox stores the server's port, which does not identify a connection.
    connection = "" if entry.connection in ("80", "443", str(port)) and entry.end is None else entry.connection
    return Request(
        timestamp,
        exchange_id,
        request.method,
        request.url,
        headers,
        body,
        extension.address,
        connection,
        extension.intent,
    )


def _get_response_offsets_ms(entry: Entry, is_from_mitmproxy: bool) -> tuple[float, float]:
    """Return the milliseconds from the start of `entry` to its response head, and to its end."""

    def sum_phases(*phases: str) -> float:
        values: list[Any] = [entry.timings.get(phase) for phase in phases]
        return float(sum(value for value in values if type(value) in (int, float) and 0 < value < 1e12))

    if is_from_mitmproxy:  # mitmproxy's `time` includes the connect phase twice
        return sum_phases("send", "wait"), sum_phases("send", "wait", "receive")
    head_ms = sum_phases("blocked", "dns", "connect", "send", "wait")
    return head_ms, entry.time if entry.time > 0 else head_ms + sum_phases("receive")


def _convert_end(exchange_id: int, timestamp: float, entry: Entry) -> ResponseEnd | None:
    if entry.extension and entry.extension.is_open:
        return None
    if entry.fault:
        return ResponseEnd(timestamp, exchange_id, "proxy", entry.end == "complete")
    if entry.end is not None:
        return ResponseEnd(
            timestamp, exchange_id, "client" if entry.end == "client-closed" else "server", entry.end == "complete"
        )
    response = entry.response
    has_failed = response.error or response.failure or response.status < 100
    return ResponseEnd(
        timestamp, exchange_id, "unknown", entry.extension.is_clean if entry.extension else not has_failed
    )


def _had_body(entry: Entry, headers: Headers) -> bool:
    """Return whether a response without text in the file had a body on the wire."""
    content_length, response = headers.get("content-length"), entry.response
    if content_length == "0" or response.status in (204, 304) or entry.request.method == "HEAD":
        return False
    if content_length is not None or response.content.size > 0:
        return True
    return response.status != 202 and parse_media_type(headers.get("content-type", "")) in (SSE, JSON)


def _convert_headers(headers: list[har_model.Header]) -> Headers:
    return fold_headers((header.name, header.value) for header in headers if not header.name.startswith(":"))


def _is_mistaken_for_latin_1(headers: Headers) -> bool:
    """Return whether mitmproxy decoded the body as Latin-1, its default without a charset or a JSON type."""
    content_type = headers.get("content-type", "").lower()
    return "charset" not in content_type and "json" not in content_type


def _encode_form(params: list[object]) -> bytes:
    """Return `params` as a form body. Chrome stores them percent-encoded and other tools decoded, so keep escapes."""
    pairs = [(param.get("name", ""), param.get("value", "")) for param in params if type(param) is dict]
    return "&".join("=".join(quote(str(part), safe="%+", errors="replace") for part in pair) for pair in pairs).encode()


def _decode_body(body: Body, is_latin_1: bool = False) -> bytes | None:
    if not body.text and type(body.params) is list and body.params:
        return _encode_form(body.params)
    if body.text is None:
        return None
    if not isinstance(body.text, str):
        raise ValueError("the text of a body should be a string")
    if body.encoding == "base64":
        try:
            return base64.b64decode("".join(body.text.split()), validate=True)
        except ValueError:
            raise ValueError("a body with encoding=base64 is not valid base64") from None
    with suppress(UnicodeEncodeError):
        return body.text.encode("latin-1" if is_latin_1 else "utf-8", "surrogateescape")
    return body.text.encode(errors="replace")
