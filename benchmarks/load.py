"""A load generator for origin.py: complete, valid sessions with unique IDs. Each response is matched to its call."""

import asyncio
import secrets
import socket
import ssl
import time
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

import httptools
import orjson
import uvloop
from origin import REVISION, STATELESS_REVISION

_CLIENT_INFO = {"name": "load", "version": "1"}
_STATELESS_META = {
    "io.modelcontextprotocol/protocolVersion": STATELESS_REVISION,
    "io.modelcontextprotocol/clientInfo": _CLIENT_INFO,
    "io.modelcontextprotocol/clientCapabilities": {},
}
_ids = count(1)


@dataclass
class Tunnel:
    """A forward proxy on loopback, to which the client sends CONNECT, and the CA that signs its certificates."""

    port: int
    ca_file: Path

    async def open_connection(self, protocol: asyncio.Protocol, url_parts: SplitResult) -> None:
        loop, sock = asyncio.get_running_loop(), socket.socket()
        sock.setblocking(False)
        await loop.sock_connect(sock, ("127.0.0.1", self.port))
        await loop.sock_sendall(
            sock, f"CONNECT {url_parts.netloc} HTTP/1.1\r\nHost: {url_parts.netloc}\r\n\r\n".encode()
        )
        response = await loop.sock_recv(sock, 4096)
        assert response.startswith(b"HTTP/1.1 200") and response.endswith(b"\r\n\r\n"), response
        tls_context = ssl.create_default_context(cafile=self.ca_file)
        await loop.create_connection(lambda: protocol, sock=sock, ssl=tls_context, server_hostname=url_parts.hostname)


class Connection(asyncio.Protocol):
    """A keep-alive connection with one request in flight at a time."""

    def __init__(self, url: str, tunnel: Tunnel | None = None) -> None:
        self.url_parts, self.tunnel = urlsplit(url), tunnel
        self.transport = self.waiter = None

    async def send_request(self, http_method: str, headers: str, message: dict | None = None) -> bytes:
        loop = asyncio.get_running_loop()
        if self.transport is None and self.tunnel is not None:
            await self.tunnel.open_connection(self, self.url_parts)
        elif self.transport is None:
            await loop.create_connection(lambda: self, self.url_parts.hostname, self.url_parts.port)
        body = orjson.dumps({"jsonrpc": "2.0", **message}) if message else b""
        head = (
            f"{http_method} {self.url_parts.path}{'?' * bool(self.url_parts.query)}{self.url_parts.query} HTTP/1.1\r\n"
            f"Host: {self.url_parts.netloc}\r\nUser-Agent: load/1\r\nAccept: application/json, text/event-stream\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
        )
        self.headers, self.chunks, self.waiter = {}, [], loop.create_future()
        self.transport.write(head.encode() + body)
        await self.waiter
        assert self.parser.get_status_code() < 300, self.parser.get_status_code()
        return b"".join(self.chunks)

    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpResponseParser(self)

    def connection_lost(self, error):
        self.transport = None
        if not self.waiter.done():
            self.waiter.set_exception(ConnectionError("the connection closed during a response"))

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_header(self, name, value):
        self.headers[name.lower()] = value

    def on_body(self, body):
        self.chunks.append(body)

    def on_message_complete(self):
        self.waiter.set_result(None)


@dataclass
class Load:
    session_count: int
    calls_per_session: int = 100  # in each session
    connection_count: int = 16
    arguments: dict = field(default_factory=dict)
    is_stateless: bool = False
    has_unique_heads: bool = False  # each request has its own traceparent, which the origin echoes
    extra_headers: str = ""  # lines for each request after the handshake
    should_delete_session: bool = True

    def run(self, url: str, tunnel: Tunnel | None = None) -> list[float]:
        """Run the load, and return the latency of each call in seconds."""
        return uvloop.run(self.run_async(url, tunnel))

    async def run_async(self, url: str, tunnel: Tunnel | None = None) -> list[float]:
        latencies, remaining_sessions = [], iter(range(self.session_count))

        async def run_client() -> None:
            connection = Connection(url, tunnel)
            for _ in remaining_sessions:
                await self.run_session(connection, latencies)
            if connection.transport is not None:
                connection.transport.close()

        await asyncio.gather(*(run_client() for _ in range(self.connection_count)))
        return latencies

    async def run_session(self, connection: Connection, latencies: list[float]) -> str:
        """Run one session, append to `latencies`, and return the session's request headers."""
        meta = {"_meta": _STATELESS_META} if self.is_stateless else {}
        if self.is_stateless:
            headers = f"MCP-Protocol-Version: {STATELESS_REVISION}\r\n"
        else:
            initialize_params = {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": _CLIENT_INFO}
            await connection.send_request(
                "POST", "", {"id": next(_ids), "method": "initialize", "params": initialize_params}
            )
            session_id = connection.headers[b"mcp-session-id"].decode()
            headers = f"Mcp-Session-Id: {session_id}\r\nMCP-Protocol-Version: {REVISION}\r\n"
            await connection.send_request("POST", headers, {"method": "notifications/initialized"})
        headers += self.extra_headers
        list_request = {"id": next(_ids), "method": "tools/list", "params": meta}
        await connection.send_request("POST", headers + "Mcp-Method: tools/list\r\n" * self.is_stateless, list_request)
        call_headers = headers + "Mcp-Method: tools/call\r\nMcp-Name: tool_0\r\n" * self.is_stateless
        for _ in range(self.calls_per_session):
            request_id = next(_ids)
            text = f"hello {request_id}"
            params = {"name": "tool_0", "arguments": {"text": text, **self.arguments}, **meta}
            if "events" in self.arguments:
                params["_meta"] = meta.get("_meta", {}) | {"progressToken": request_id}
            trace = f"traceparent: 00-{secrets.token_hex(16)}-{request_id:016x}-01\r\n" if self.has_unique_heads else ""
            started_at = time.perf_counter()
            body = await connection.send_request(
                "POST", call_headers + trace, {"id": request_id, "method": "tools/call", "params": params}
            )
            latencies.append(time.perf_counter() - started_at)
            assert b'"structuredContent":{"text":"%b"}' % text.encode() in body[-400:], body[-400:]
        if self.should_delete_session and not self.is_stateless:
            await connection.send_request("DELETE", headers)
        return headers
