"""A conforming MCP server with minimal CPU cost: `python benchmarks/origin.py [PORT [PEM]]` prints its URL.

With PEM, a file that holds a private key and a certificate chain, it serves HTTPS.

The response to a call is a chunked event stream with a priming event. The call's arguments control it: `events` is the
number of progress events, `size` the result's size in bytes, `like` a payload kind of payloads.py, and `apart` writes
each event separately, as the SDKs do. `?tools=N` sets the number of listed tools.
"""

import asyncio
import secrets
import ssl
import sys
from itertools import count

import httptools
import orjson
import uvloop
from payloads import build_payload

REVISION = "2025-11-25"
STATELESS_REVISION = "2026-07-28"
_STREAM_HEADERS = b"content-type: text/event-stream\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"
_SERVER_INFO = {"name": "origin", "version": "1"}
_COMPLETE_RESULT_FIELDS = {"resultType": "complete", "_meta": {"io.modelcontextprotocol/serverInfo": _SERVER_INFO}}
_RUN_ID = secrets.token_hex(4).encode()
_event_ids = count()
_sessions: set[bytes] = set()


def build_tool(index: int) -> dict:
    def build_schema(**properties: str) -> dict:
        return {"type": "object", "properties": {name: {"type": kind} for name, kind in properties.items()}}

    return {
        "name": f"tool_{index}",
        "description": f"Echoes its text ({index}).",
        "inputSchema": build_schema(text="string", events="integer", size="integer", apart="boolean")
        | {"required": ["text"]},
        "outputSchema": build_schema(text="string") | {"required": ["text"]},
    }


def _encode_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.url, self.headers, self.body = url, {}, bytearray()

    def on_header(self, name, value):
        self.headers[name.lower()] = value

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        session, http_method = self.headers.get(b"mcp-session-id"), self.parser.get_method()
        is_stateless = self.headers.get(b"mcp-protocol-version") == STATELESS_REVISION.encode()
        message = orjson.loads(self.body) if self.body else {}
        method = message.get("method")
        if method == "initialize":
            _sessions.add(session := secrets.token_hex(16).encode())
            server_fields = {"capabilities": {"tools": {}}, "serverInfo": _SERVER_INFO}
            self.write_json(
                message, {"protocolVersion": REVISION, **server_fields}, b"mcp-session-id: %b\r\n" % session
            )
        elif session not in _sessions and not is_stateless:
            self.write_empty_response(b"404 Not Found")
        elif http_method == b"DELETE":
            _sessions.remove(session)
            self.write_empty_response(b"200 OK")
        elif http_method == b"GET":
            self.transport.write(self.build_head(b"200 OK", _STREAM_HEADERS + b"transfer-encoding: chunked\r\n"))
        elif "id" not in message:
            self.write_empty_response(b"202 Accepted")
        elif method == "tools/list":
            cache_fields = {"ttlMs": 60_000, "cacheScope": "public", **_COMPLETE_RESULT_FIELDS} if is_stateless else {}
            self.write_json(
                message, {"tools": list(map(build_tool, range(int(self.url.partition(b"=")[2] or 3)))), **cache_fields}
            )
        else:
            self.handle_call(message, is_stateless)

    def build_head(self, status, fields):
        traceparent = self.headers.get(b"traceparent")  # so that a client with unique heads gets unique heads
        return b"HTTP/1.1 %b\r\nserver: origin\r\n%b%b\r\n" % (
            status,
            fields,
            b"x-trace: %b\r\n" % traceparent if traceparent else b"",
        )

    def write_empty_response(self, status):
        self.transport.write(self.build_head(status, b"content-length: 0\r\n"))

    def write_json(self, request, result, fields=b""):
        body = orjson.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})
        fields += b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
        self.transport.write(self.build_head(b"200 OK", fields) + body)

    def handle_call(self, request, is_stateless):
        def encode_event(message):
            id_line = b"" if is_stateless else b"id: %b-%d\n" % (_RUN_ID, next(_event_ids))
            return _encode_chunk(
                id_line + b"data: %b\n\n" % (orjson.dumps({"jsonrpc": "2.0", **message}) if message else b"")
            )

        params = request["params"]
        arguments, text = params["arguments"], params["arguments"]["text"]
        chunks = [
            self.build_head(b"200 OK", _STREAM_HEADERS + b"transfer-encoding: chunked\r\n"),
            *([] if is_stateless else [encode_event(None)]),
        ]
        for step in range(arguments.get("events", 0)):
            progress = {"progressToken": params["_meta"]["progressToken"], "progress": step}
            chunks.append(encode_event({"method": "notifications/progress", "params": progress}))
        if "like" in arguments:
            result = dict(build_payload(arguments["like"], arguments["size"]))
        else:
            result = {"content": [{"type": "text", "text": text + "." * arguments.get("size", 0)}]}
        result["structuredContent"] = {"text": text}
        if is_stateless:
            result |= _COMPLETE_RESULT_FIELDS
        chunks += [encode_event({"id": request["id"], "result": result}), b"0\r\n\r\n"]
        self.write_separately(chunks) if arguments.get("apart") else self.transport.write(b"".join(chunks))

    def write_separately(self, chunks):
        if chunks and not self.transport.is_closing():
            self.transport.write(chunks.pop(0))
            asyncio.get_running_loop().call_later(0.001, self.write_separately, chunks)


async def main(port: str = "0", pem_file: str | None = None) -> None:
    tls_context, scheme = None, "http"
    if pem_file is not None:
        tls_context, scheme = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), "https"
        tls_context.load_cert_chain(pem_file)
    server = await asyncio.get_running_loop().create_server(
        Connection, "127.0.0.1", int(port), backlog=4096, ssl=tls_context
    )
    print(f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
