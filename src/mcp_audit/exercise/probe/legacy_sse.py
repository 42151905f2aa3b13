"""An HTTP+SSE client. All JSON-RPC responses arrive on one long-lived GET stream."""

import asyncio
from contextlib import suppress
from typing import Any

from mcp_audit.exercise.probe.budget import HaltError, SkipError
from mcp_audit.exercise.probe.client import UNLIMITED_SECONDS, Client
from mcp_audit.exercise.probe.context import ProbeContext
from mcp_audit.exercise.probe.http_transport import HeaderOverrides
from mcp_audit.exercise.probe.response_reader import ResponseReader
from mcp_audit.rules.probing.intents import PLAIN
from mcp_audit.wire.headers import VERSION_HEADER
from mcp_audit.wire.jsonrpc import EMPTY_OBJECT, RESPONSE_KINDS, Envelope, make_id_key


class LegacySseClient(Client):
    def __init__(self, context: ProbeContext, revision: str) -> None:
        super().__init__(context, revision)
        self._stream: ResponseReader | None = None
        self._response_futures: dict[object, asyncio.Future[Envelope]] = {}

    async def open_event_stream(self) -> str | None:
        """Open the event stream. Return the endpoint that it announces, or None."""
        # With an intent, the audit would classify this GET as the standalone stream of Streamable HTTP.
        stream = self._stream = await self.start_request(None, None, {VERSION_HEADER: None}, "GET")
        if stream.is_stream:
            await stream.read(self.context.budget.timeout / 2, lambda: stream.first_event)
        if stream.first_event is None or stream.first_event.type != "endpoint":
            await stream.close()
            return None
        return (stream.first_event.data or b"").decode(errors="replace").strip()

    async def initialize(self, intent: str = PLAIN) -> ResponseReader:
        endpoint = await self.open_event_stream()
        url = None if endpoint is None else self.context.target.resolve_url(endpoint)
        if url is None or self._stream is None:
            raise self.context.budget.record_failure(
                "the event stream announced no endpoint on the server's own origin"
            )
        self.url, self._stream_task = url, asyncio.create_task(self._stream.read(UNLIMITED_SECONDS))
        return await super().initialize(intent)

    async def start_request(
        self,
        payload: Any,
        intent: str | None = PLAIN,
        headers: HeaderOverrides = EMPTY_OBJECT,
        http_method: str = "POST",
        timeout: float | None = None,
    ) -> ResponseReader:
        if type(payload) is dict and "method" in payload and "id" in payload:  # may complete before the 202
            self._response_futures[make_id_key(payload["id"])] = asyncio.get_running_loop().create_future()
        return await super().start_request(payload, intent, headers, http_method, timeout)

    async def finish_request(self, response: ResponseReader, payload: Any, intent: str = PLAIN) -> ResponseReader:
        timeout = self.get_timeout(payload, intent)
        await response.read(timeout)
        if response.is_success and response.request_ids and not response.is_answered and self._stream_task is not None:
            future = self._response_futures[make_id_key(response.request_ids[0])]
            awaitables: list[asyncio.Future[Any]] = [future, self._stream_task]
            await asyncio.wait(awaitables, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if future.done():
                response.rpc_responses.append(future.result())
            else:
                response.error_message = "no response arrived on the event stream"
        return await super().finish_request(response, payload, intent)

    async def on_server_message(self, message: Envelope) -> None:
        future = self._response_futures.get(make_id_key(message.id))
        if message.kind in RESPONSE_KINDS and future is not None and not future.done():
            future.set_result(message)
        with suppress(HaltError, SkipError):  # the scenario's next request raises the same error
            await super().on_server_message(message)
