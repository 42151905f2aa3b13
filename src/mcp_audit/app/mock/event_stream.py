"""The events of one response, which outlive their connection so that a client can resume."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator

from mcp_audit.wire.jsonrpc import JsonObject

_RETRY_MILLISECONDS = 100


class EventStream:
    def __init__(self, has_event_ids: bool, is_primed: bool) -> None:
        self.id = secrets.token_hex(8)
        self._has_event_ids = has_event_ids
        self._events: list[bytes] = []
        self._is_ended = False
        self._has_changed = asyncio.Event()
        if is_primed:
            self._append_event(f"retry: {_RETRY_MILLISECONDS}\ndata: ")

    def send_message(self, message: JsonObject) -> None:
        self._append_event(f"event: message\ndata: {json.dumps(message, separators=(',', ':'))}")

    def end(self) -> None:
        self._is_ended = True
        self._has_changed.set()

    def has_event(self, index: int) -> bool:
        return self._has_event_ids and index < len(self._events)

    async def iter_events(self, start_index: int) -> AsyncIterator[bytes]:
        index = start_index
        while index < len(self._events) or not self._is_ended:
            if index < len(self._events):
                yield self._events[index]
                index += 1
            else:
                self._has_changed.clear()
                await self._has_changed.wait()

    def _append_event(self, fields: str) -> None:
        event_id = f"id: {self.id}-{len(self._events)}\n" * self._has_event_ids
        self._events.append(f"{event_id}{fields}\n\n".encode())
        self._has_changed.set()
