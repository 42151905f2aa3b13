"""A conforming, resumable MCP server with configurable responses. It serves HTTP/1.1, and HTTP/2 over TLS.

A tool call's arguments: `steps` of progress, the `gap` in seconds before each event, and the `form` of the body:
"sse", "json", "gzip" (a compressed stream) or "length" (a stream with a Content-Length). With `hold`, the result waits
until the test sets `Origin.release`. With `ask`, a request of the server's comes first.
"""

import asyncio
import json
import secrets
import socket
import threading
import zlib
from contextlib import suppress

import hypercorn.protocol
import trustme
from hypercorn.asyncio import serve
from hypercorn.config import Config
from hypercorn.events import Closed, RawData
from hypercorn.protocol.h11 import H11Protocol

REVISION = "2025-11-25"
STATELESS_REVISION = "2026-07-28"
REMOTE_HOST = "mcp.test"  # only the forward proxy of the tests resolves it
TEXT = "done ✓"


def _encode_message(message):
    return json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False).encode()


class EofReportingProtocol(H11Protocol):
    """Hypercorn treats EOF as a half-close, and tells the application nothing. The tests must observe each close."""

    async def handle(self, event):
        await super().handle(event)
        if event == RawData(b""):
            await super().handle(Closed())


hypercorn.protocol.H11Protocol = EofReportingProtocol


class _Stream:
    def __init__(self, is_resumable):
        self.name, self.is_resumable = secrets.token_hex(4), is_resumable
        self.events, self.is_finished = [], False

    def add(self, data):
        label = f"id: {self.name}-{len(self.events)}\n" if self.is_resumable else ""
        self.events.append(label.encode() + b"data: " + data + b"\n\n")


class Origin:
    """`requests` has each request's method, headers and body. Tool calls and client disconnects are counted."""

    def __init__(self, directory):
        self.requests, self.call_count, self.disconnect_count = [], 0, 0
        self.release = threading.Event()
        self._sessions, self._streams, self._tasks = set(), {}, set()
        self.ca, key = directory / "origin-ca.pem", directory / "origin.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("127.0.0.1", "localhost", REMOTE_HOST).private_key_and_cert_chain_pem.write_to_path(key)
        plain, tls = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        self.origin = f"http://127.0.0.1:{plain.getsockname()[1]}"
        self.tls_origin = f"https://localhost:{tls.getsockname()[1]}"
        self.url, self.tls_url = f"{self.origin}/mcp", f"{self.tls_origin}/mcp"
        self._config = Config.from_mapping(
            bind=[f"fd://{tls.detach()}"],
            insecure_bind=[f"fd://{plain.detach()}"],
            certfile=str(key),
            keyfile=str(key),
            errorlog=None,
            graceful_timeout=0,
            keep_alive_timeout=300,
        )
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run_server, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._stopping.set()
        self._thread.join(2)

    def _run_server(self):
        async def wait_for_stop():
            while not self._stopping.is_set():
                await asyncio.sleep(0.05)

        with suppress(Exception):
            asyncio.run(serve(self._handle_asgi, self._config, shutdown_trigger=wait_for_stop, mode="asgi"))

    async def _handle_asgi(self, scope, receive, send):
        if scope["type"] != "http":
            return
        headers, body = {name.decode(): value.decode() for name, value in scope["headers"]}, b""
        while (part := await receive())["type"] == "http.request":
            body += part["body"]
            if not part["more_body"]:
                break
        self.requests.append((scope["method"], headers, body))
        response_task = asyncio.ensure_future(self._send_response(scope, headers, body, send))
        disconnect_task = asyncio.ensure_future(receive())
        await asyncio.wait([response_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        self.disconnect_count += not response_task.done()
        response_task.cancel()
        disconnect_task.cancel()

    async def _send_response(self, scope, headers, body, send):
        async def send_response(status, content=b"", has_more=False, **fields):
            if not has_more:
                fields["content_length"] = len(content)
            lines = [(name.replace("_", "-").encode(), str(value).encode()) for name, value in fields.items()]
            await send({"type": "http.response.start", "status": status, "headers": lines})
            await send({"type": "http.response.body", "body": content, "more_body": has_more})

        async def send_result(value, **fields):
            await send_response(
                200, _encode_message({"id": message["id"], "result": value}), content_type="application/json", **fields
            )

        async def send_stream(stream, sent_count=0, form="sse"):
            compressor = zlib.compressobj(wbits=31) if form == "gzip" else None
            fields = {"content_encoding": "gzip"} if compressor else {}
            await send_response(
                200, has_more=True, content_type="text/event-stream", cache_control="no-cache", **fields
            )
            while sent_count < len(stream.events) or not stream.is_finished:
                for event in stream.events[sent_count:]:
                    sent_count += 1
                    chunk = compressor.compress(event) + compressor.flush(zlib.Z_SYNC_FLUSH) if compressor else event
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                await asyncio.sleep(0.002)
            await send({"type": "http.response.body", "body": compressor.flush() if compressor else b""})

        http_method, session = scope["method"], headers.get("mcp-session-id")
        is_stateless = headers.get("mcp-protocol-version") == STATELESS_REVISION
        if scope["path"] == "/news":
            return await send_response(200, b"data: not MCP\n\n", content_type="text/event-stream")
        if scope["path"] != "/mcp":
            return (
                await send_response(307, location=f"{self.origin}/mcp")
                if scope["path"] == "/old"
                else await send_response(200, body)
            )
        message = json.loads(body) if body else {}
        if message.get("method") == "initialize":
            self._sessions.add(session := secrets.token_hex(16))
            server_info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "origin", "version": "1"}}
            return await send_result({"protocolVersion": REVISION, **server_info}, mcp_session_id=session)
        if session not in self._sessions and not is_stateless:
            return await send_response(404 if session else 400)
        if http_method == "DELETE":
            self._sessions.remove(session)
            return await send_response(200)
        if http_method == "GET":
            name, _, last = headers.get("last-event-id", "").partition("-")
            return await send_stream(self._streams[name], int(last) + 1) if name else await send_stream(_Stream(False))
        if "id" not in message:
            return await send_response(202)
        if message["method"] != "tools/call":
            return await send_result({})
        stream, form = _Stream(not is_stateless), message["params"]["arguments"].get("form", "sse")
        self._streams[stream.name] = stream
        self._tasks.add(work := asyncio.ensure_future(self._execute_call(message, stream, is_stateless)))
        if form == "json":
            return await send_result(await asyncio.shield(work))
        if form == "length":
            await asyncio.shield(work)
            return await send_response(
                200, b"".join(stream.events), content_type="text/event-stream", cache_control="no-cache"
            )
        return await send_stream(stream, form=form)

    async def _execute_call(self, message, stream, is_stateless):
        self.call_count += 1
        arguments, token = message["params"]["arguments"], message["params"]["_meta"]["progressToken"]
        if not is_stateless:
            stream.add(b"")
        if arguments.get("ask"):
            stream.add(_encode_message({"id": "asked", "method": "ping"}))
        for step in range(1, arguments.get("steps", 0) + 1):
            await asyncio.sleep(arguments.get("gap", 0))
            stream.add(
                _encode_message(
                    {"method": "notifications/progress", "params": {"progressToken": token, "progress": step}}
                )
            )
        await asyncio.sleep(arguments.get("gap", 0))
        while arguments.get("hold") and not self.release.is_set():
            await asyncio.sleep(0.01)
        value = {"content": [{"type": "text", "text": TEXT + "." * arguments.get("size", 0)}]}
        value |= {"resultType": "complete"} if is_stateless else {}
        stream.add(_encode_message({"id": message["id"], "result": value}))
        stream.is_finished = True
        return value
