"""A minimal HTTP layer: serves a request handler from a background thread."""

import asyncio
import json
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import uvicorn

JSON, SSE = "application/json", "text/event-stream"


@dataclass
class Request:
    http_method: str
    path: str
    headers: dict
    body: bytes
    port: int  # the client's port, which identifies the connection
    received_at: float = field(default_factory=time.monotonic)

    @property
    def json(self):
        try:
            return json.loads(self.body)
        except ValueError:
            return None

    @property
    def method(self):
        return self.json.get("method") if isinstance(self.json, dict) else None


@dataclass
class Response:
    status: int
    body: object = None  # bytes, a JSON value, or an async iterator of SSE text
    headers: dict = field(default_factory=dict)


def create_asgi_app(handler):
    async def handle_scope(scope, receive, send):
        if scope["type"] != "http":
            return
        body, has_more_body = b"", True
        while has_more_body:
            message = await receive()
            body, has_more_body = body + message.get("body", b""), message.get("more_body")
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        response = await handler(Request(scope["method"], scope["path"], headers, body, scope["client"][1]))
        body, is_stream = response.body, hasattr(response.body, "__aiter__")
        headers = {} if body is None else {"content-type": SSE if is_stream else JSON}
        headers |= {"cache-control": "no-cache", "x-accel-buffering": "no"} | response.headers
        fields = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": response.status, "headers": fields})
        if not is_stream:
            data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
            await send({"type": "http.response.body", "body": data})
            return

        async def write_body():
            async for text in body:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                await asyncio.sleep(0)
            await send({"type": "http.response.body"})

        write_task, disconnect_task = asyncio.create_task(write_body()), asyncio.create_task(receive())
        await asyncio.wait([write_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        write_task.cancel()
        disconnect_task.cancel()

    return handle_scope


@contextmanager
def serve_app(app, **options):
    """Serve the ASGI application `app` on a free loopback port, and yield its origin."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, log_config=None, log_level="critical", timeout_graceful_shutdown=0.1, **options)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        origin = f"{'https' if config.is_ssl else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield origin
        finally:
            server.should_exit = True
            thread.join()
