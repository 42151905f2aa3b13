"""Relays on both sides of the proxy, which verify that the proxy modified no exchange."""

import asyncio
import hashlib
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

import httptools

_HOP_BY_HOP_HEADERS = (b"host", b"connection", b"transfer-encoding")


class Message:
    def __init__(self) -> None:
        self.status, self.headers, self.body = 0, [], bytearray()

    def compute_digest(self) -> bytes:
        return hashlib.sha256(repr((self.status, sorted(self.headers))).encode() + self.body).digest()


class Comparison:
    """A complete exchange must be equal on both sides: status, headers and bodies. For a truncated exchange, the
    client must have received a prefix of what the server sent."""

    def __init__(self) -> None:
        self._complete_exchanges: Counter[bytes] = Counter()
        self._started_responses: dict[bytes, Message] = {}  # responses, by their request
        self.equal_count = self.truncated_count = self.modified_count = self.total_bytes = 0

    def on_response_sent(self, request: bytes, response: Message, stage: str) -> None:
        if stage == "started":
            self._started_responses[request] = response
        elif stage == "complete":
            self._complete_exchanges[request + response.compute_digest()] += 1

    def on_response_received(self, request: bytes, response: Message, stage: str) -> None:
        if stage == "started" or response.status == 502:  # the proxy's own response while the server is down
            return
        sent, key = self._started_responses.pop(request, None), request + response.compute_digest()
        self.total_bytes += len(response.body)
        if stage == "complete" and (remaining_count := self._complete_exchanges.pop(key, 0)):
            self._complete_exchanges.update([key] * (remaining_count - 1))
            self.equal_count += 1
        elif stage == "cut" and sent is not None and sent.body.startswith(response.body):
            self.truncated_count += 1
        else:
            self.modified_count += 1
            for side, message in ("sent", sent), (f"received ({stage})", response):
                print(side, message and (message.status, message.headers, bytes(message.body[:1000])), flush=True)


class _MessageReader:
    def __init__(self, parser: type, callback: Callable[[Message, str], None]) -> None:
        self.parser, self._callback, self._is_open = parser(self), callback, False

    def on_message_begin(self) -> None:
        self._message = Message()

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() not in _HOP_BY_HOP_HEADERS:
            self._message.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        self._message.status, self._is_open = getattr(self.parser, "get_status_code", int)(), True
        self._callback(self._message, "started")

    def on_body(self, body: bytes) -> None:
        self._message.body += body

    def on_message_complete(self) -> None:
        self._is_open = False
        self._callback(self._message, "complete")

    def close(self) -> None:
        if self._is_open:
            self._callback(self._message, "cut")


class VerifyingRelay:
    """Forwards connections from `port` to `target`, and passes each response and its request's digest to `callback`."""

    def __init__(self, callback: Callable[[bytes, Message, str], None], target: int) -> None:
        self.port, self.target, self._callback = 0, target, callback

    async def listen(self) -> VerifyingRelay:
        self.server = await asyncio.start_server(self._relay_connection, "127.0.0.1", self.port)
        self.port = self.server.sockets[0].getsockname()[1]
        self.origin = f"http://127.0.0.1:{self.port}"
        return self

    async def _relay_connection(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        pending_requests: deque[bytes] = deque()

        def on_request(request: Message, stage: str) -> None:
            if stage == "complete":
                pending_requests.append(request.compute_digest())

        def on_response(response: Message, stage: str) -> None:
            self._callback(pending_requests[0] if stage == "started" else pending_requests.popleft(), response, stage)

        async def copy_stream(
            reader: asyncio.StreamReader, writer: asyncio.StreamWriter, messages: _MessageReader
        ) -> None:
            with suppress(OSError, RuntimeError):
                while data := await reader.read(1 << 16):
                    messages.parser.feed_data(data)
                    writer.write(data)
                    await writer.drain()
            messages.close()
            writer.close()

        with suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target)
            await asyncio.gather(
                copy_stream(from_client, to_server, _MessageReader(httptools.HttpRequestParser, on_request)),
                copy_stream(from_server, to_client, _MessageReader(httptools.HttpResponseParser, on_response)),
            )
        to_client.close()
