"""Caches frame payloads for the dashboard. They are stored unmasked, in memory only, and masked on retrieval."""

from bisect import bisect_left
from collections import deque
from operator import attrgetter

from msgspec import Struct

from mcp_audit.privacy.masking import Masker
from mcp_audit.wire.headers import Headers
from mcp_audit.wire.sse import Frame, render_frame

MAX_PAYLOAD_COUNT = 50_000
MAX_TOTAL_BYTES = 64 << 20
MAX_PAYLOAD_BYTES = 2 << 20
_MASKING_MARGIN_BYTES = 20_000  # masked and then discarded, so that truncation cannot split a secret before masking
_HEADER_OVERHEAD_BYTES = 200  # per header


class CachedPayload(Struct, gc=False):
    row_index: int
    size_bytes: int  # in memory
    first_line: str
    headers: Headers
    body: bytes | Frame  # a frame is rendered on retrieval
    body_size_bytes: int  # before truncation
    exchange_secrets: list[str]

    def to_masked_text(self, masker: Masker) -> dict[str, str]:
        lines = [
            f"{name}: {masker.mask_header(name, value, self.exchange_secrets)}" for name, value in self.headers.items()
        ]
        head = masker.mask_text("\n".join([self.first_line, *lines]), self.exchange_secrets).strip()
        data = self.body if isinstance(self.body, bytes) else render_frame(self.body)
        body = masker.mask_text(data.decode(errors="replace"), self.exchange_secrets)
        if isinstance(self.body, bytes) and self.body_size_bytes > len(data):
            body = f"{body[:-_MASKING_MARGIN_BYTES]}\n… (the start of {self.body_size_bytes:,} bytes)"
        return {"head": head, "body": body}


class PayloadCache:
    """The most recent payloads, in the order of their timeline row indexes."""

    def __init__(self) -> None:
        self._entries: deque[CachedPayload] = deque()
        self._total_bytes = 0

    def add_payload(
        self, row_index: int, first_line: str, headers: Headers, body: bytes, exchange_secrets: list[str]
    ) -> None:
        stored_body = body[: MAX_PAYLOAD_BYTES + _MASKING_MARGIN_BYTES]
        size_bytes = len(stored_body)
        if first_line:
            size_bytes += len(first_line) + _HEADER_OVERHEAD_BYTES * len(headers) + len("".join(headers.values()))
        self._append_entry(
            CachedPayload(row_index, size_bytes, first_line, headers, stored_body, len(body), exchange_secrets)
        )

    def add_frame(self, row_index: int, frame: Frame, exchange_secrets: list[str]) -> None:
        size_bytes = frame.end - frame.start
        if size_bytes > MAX_PAYLOAD_BYTES or frame.comments:  # comments take more memory than their size on the wire
            self.add_payload(row_index, "", {}, render_frame(frame), exchange_secrets)
        else:
            self._append_entry(CachedPayload(row_index, size_bytes, "", {}, frame, size_bytes, exchange_secrets))

    def _append_entry(self, payload: CachedPayload) -> None:
        entries = self._entries
        entries.append(payload)
        self._total_bytes += payload.size_bytes
        while len(entries) > MAX_PAYLOAD_COUNT or self._total_bytes > MAX_TOTAL_BYTES:
            self._total_bytes -= entries.popleft().size_bytes

    def get_payload(self, row_index: int) -> CachedPayload | None:
        entries = self._entries
        index = bisect_left(entries, row_index, key=attrgetter("row_index"))
        return entries[index] if index < len(entries) and entries[index].row_index == row_index else None
