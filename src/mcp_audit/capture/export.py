"""Export traffic as HAR 1.2, as it was delivered to the client."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from copy import replace
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.client import responses
from io import BufferedWriter
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qsl

from mcp_audit import __version__
from mcp_audit.audit.engine import Audit
from mcp_audit.capture.flows import MAX_BODY_BYTES
from mcp_audit.capture.recording import create_private_file
from mcp_audit.errors import UserError
from mcp_audit.observations.codec import dump_row
from mcp_audit.observations.types import (
    DELIVERED,
    SENT,
    Effect,
    FaultArmed,
    FaultFired,
    Gap,
    Observation,
    ProcessEvent,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
)
from mcp_audit.privacy.redaction import Redactor
from mcp_audit.wire.body_decoder import BodyDecoder
from mcp_audit.wire.content_encoding import UndecodableError, parse_content_encoding
from mcp_audit.wire.headers import Headers
from mcp_audit.wire.unaudited import UnauditedReason


@dataclass(slots=True)
class _PendingEntry:
    request: Request
    server_head: ResponseHead | None = None
    head: ResponseHead | None = None
    chunks: list[ResponseChunk] = field(default_factory=list)
    faults: list[tuple[float, str, Effect]] = field(default_factory=list)
    gap_reason: str | None = None

    def add_observation(self, observation: Observation, fault_specs: dict[int, str]) -> None:
        if type(observation) is ResponseHead:
            self.server_head = self.server_head if observation.view == DELIVERED else observation
            self.head = self.head if observation.view == SENT else observation
            if not observation.is_decoded and parse_content_encoding(observation.headers.get("content-encoding", "")):
                self.gap_reason = UnauditedReason.ENCODING_UNKNOWN
        elif type(observation) is ResponseChunk and observation.view != SENT and observation.data:
            self.chunks.append(observation)
        elif type(observation) is FaultFired:
            self.faults.append((observation.t, fault_specs.get(observation.fault_id, "a fault"), observation.effect))
        elif type(observation) is Gap:
            self.gap_reason = observation.reason


class HarWriter:
    """Writes each exchange of an audit as a masked HAR entry when the exchange ends."""

    def __init__(self, audit: Audit, file: IO[bytes]) -> None:
        self._file, self._context = file, audit.context
        self._pending_entries: dict[int, _PendingEntry] = {}
        self._fault_specs: dict[int, str] = {}
        self.request_count = self.entry_count = self.stdio_session_count = 0
        creator = dump_row({"name": "mcp-audit", "version": __version__}).strip()
        file.write(b'{"log":{"version":"1.2","creator":%s,"entries":[\n' % creator)
        limits = audit.context.limits
        audit.observation_listeners.append(
            Redactor(audit.masker, limits.message_bytes, limits.growth, self._add_observation).feed
        )

    def finish_file(self) -> None:
        for entry in self._pending_entries.values():
            self._write_entry(entry, None)
        self._file.write(b"]}}\n")

    def _add_observation(self, observation: Observation, size: int) -> None:
        if type(observation) is Request:
            self._pending_entries[observation.exchange_id] = _PendingEntry(observation)
            self.request_count += 1
        elif type(observation) is FaultArmed:
            self._fault_specs[observation.fault_id] = observation.spec
        elif type(observation) is ProcessEvent:
            self.stdio_session_count += observation.kind == "started"
        elif (entry := self._pending_entries.get(getattr(observation, "exchange_id", -1))) is None:
            return
        elif type(observation) is ResponseEnd and observation.view != SENT:
            self._write_entry(self._pending_entries.pop(observation.exchange_id), observation)
        else:
            entry.add_observation(observation, self._fault_specs)

    def _write_entry(self, entry: _PendingEntry, end: ResponseEnd | None) -> None:
        self._file.write(
            b"," * bool(self.entry_count) + dump_row(_build_entry(entry, end, end.t if end else self._context.now))
        )
        self.entry_count += 1


@contextmanager
def export_har(audit: Audit, path: Path) -> Iterator[HarWriter]:
    """Export the observations that `audit` receives in this context to a new file. Delete the file on failure."""
    try:
        file = BufferedWriter(create_private_file(path))
    except FileExistsError as error:
        raise UserError(f"{path} exists already: remove it, or export to another file") from error
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    try:
        with file:
            writer = HarWriter(audit, file)
            yield writer
            if "the tracker" in audit.internal_errors:  # the audit catches exceptions from its listeners
                raise UserError(f"cannot write {path}: {audit.internal_errors['the tracker']}")
            writer.finish_file()
    except BaseException as error:
        path.unlink()
        if isinstance(error, OSError):
            raise UserError(f"cannot write {path}: {error.strerror}") from error
        raise


def build_raw_entry(observations: list[Observation]) -> dict[str, Any]:
    """Return the unmasked HAR entry for one exchange. `observations[0]` must be its request."""
    request, *response_observations = observations
    assert type(request) is Request
    entry, fault_specs = (
        _PendingEntry(request),
        {
            observation.fault_id: observation.spec
            for observation in response_observations
            if type(observation) is FaultArmed
        },
    )
    decoder = None
    for observation in response_observations:
        try:
            if type(observation) is ResponseHead and (
                observation.view == SENT or parse_content_encoding(observation.headers.get("content-encoding", ""))
            ):
                if observation.view != SENT:
                    decoder = BodyDecoder(observation.headers["content-encoding"], MAX_BODY_BYTES)
                observation = replace(observation, is_decoded=True)
            elif type(observation) is ResponseChunk and observation.view != SENT and decoder is not None:
                observation = replace(
                    observation, data=b"" if entry.gap_reason else decoder.decode_content(observation.data)
                )
        except UndecodableError as error:
            entry.gap_reason = str(error)
        entry.add_observation(observation, fault_specs)
    end = next(
        (
            observation
            for observation in response_observations
            if type(observation) is ResponseEnd and observation.view != SENT
        ),
        None,
    )
    return _build_entry(entry, end, (end or observations[-1]).t)


def _build_entry(entry: _PendingEntry, end: ResponseEnd | None, end_time: float) -> dict[str, Any]:
    request, head = entry.request, entry.head

    def to_offset_ms(timestamp: float) -> float:
        return round(max(0.0, timestamp - request.t) * 1000, 3)

    wait_ms = min(to_offset_ms(head.t if head else end_time), to_offset_ms(end_time))
    is_altered = any(effect == "alters" for _, _, effect in entry.faults)
    is_injected = head is not None and (entry.server_head is None or entry.server_head.status != head.status)
    details = {
        "address": request.address,
        "intent": request.intent,
        "facts": (entry.server_head or head).session_id_flags if head else None,
        "faults": [[to_offset_ms(timestamp), spec, effect] for timestamp, spec, effect in entry.faults],
        "handed": is_injected or is_altered,
        "gap": entry.gap_reason,
        "timed": head is None or head.is_timed,
        "open": end is None,
        "clean": end is not None and end.is_clean,
    }
    result = {
        "startedDateTime": datetime.fromtimestamp(request.t, UTC).isoformat(),
        "time": to_offset_ms(end_time),
        "request": _build_request(request),
        "response": _build_response(head, b"".join(chunk.data for chunk in entry.chunks)),
        "cache": {},
        "timings": {"send": 0, "wait": wait_ms, "receive": round(to_offset_ms(end_time) - wait_ms, 3)},
        "connection": request.connection,
        "_chunks": [[to_offset_ms(chunk.t), len(chunk.data)] for chunk in entry.chunks],
        "_mcpAudit": details,
    }
    if end is not None and end.ended_by != "unknown":
        result["_end"] = (
            "client-closed" if end.ended_by == "client" else "complete" if end.is_clean else "server-aborted"
        )
        if end.ended_by == "proxy":
            result["_fault"] = entry.faults[-1][1] if entry.faults else "ended by the proxy"
    return result


def _build_request(request: Request) -> dict[str, Any]:
    result = _build_message(request.headers, -1 if request.body is None else len(request.body))
    query = parse_qsl(request.url.partition("?")[2], keep_blank_values=True)
    result |= {
        "method": request.http_method,
        "url": request.url,
        "queryString": [{"name": name, "value": value} for name, value in query],
    }
    if request.body or (request.body is not None and request.http_method == "POST"):
        result["postData"] = _build_body(request.headers, request.body)
    return result


def _build_response(head: ResponseHead | None, body: bytes) -> dict[str, Any]:
    headers, status = (head.headers, head.status) if head else ({}, 0)
    return _build_message(headers, -1) | {
        "status": status,
        "statusText": responses.get(status, ""),
        "content": {"size": len(body)} | _build_body(headers, body),
        "redirectURL": headers.get("location", ""),
    }


def _build_message(headers: Headers, body_size: int) -> dict[str, Any]:
    lines = [{"name": name, "value": line} for name, value in headers.items() for line in value.split("\n")]
    return {"httpVersion": "HTTP/1.1", "cookies": [], "headers": lines, "headersSize": -1, "bodySize": body_size}


def _build_body(headers: Headers, body: bytes) -> dict[str, Any]:
    result = {"mimeType": headers.get("content-type", "")}
    try:
        return result | {"text": body.decode()}
    except UnicodeDecodeError:
        return result | {"text": base64.b64encode(body).decode(), "encoding": "base64"}
