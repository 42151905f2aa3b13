"""A minimal MCP client that stores the received bytes and how each response ended."""

import json
import ssl
from contextlib import contextmanager, suppress
from itertools import count

import httpx
import sseclient

from support.origin import REVISION, STATELESS_REVISION


class _OnlyHttp2(ssl.SSLContext):
    """Offers only h2. httpx offers HTTP/1.1 first, which mitmproxy selects even with an HTTP/2 upstream."""

    def set_alpn_protocols(self, protocols):
        super().set_alpn_protocols(["h2"])


def create_http2_context(ca):
    tls_context = _OnlyHttp2(ssl.PROTOCOL_TLS_CLIENT)
    tls_context.load_verify_locations(ca)
    return tls_context


class ClientResponse:
    """A response. `error` is the transport error that ended the response, if any."""

    def __init__(self, response=None, error=None):
        self.response, self.error, self.chunks = response, error, []
        self.status = response and response.status_code
        self.headers = response.headers if response else {}
        self._chunk_iterator = response.iter_bytes() if response else iter(())

    def read(self, events=None):
        """Read to the end of the body, or until `events` events have been received."""
        try:
            while events is None or len(self.events) < events:
                self.chunks.append(next(self._chunk_iterator))
        except httpx.TransportError as error:
            self.error = error
        except StopIteration:
            pass
        return self

    @property
    def body(self):
        return b"".join(self.chunks)

    @property
    def events(self):
        """The complete events, parsed by sseclient. It omits events without data, so those get `null`."""
        text = self.body.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        complete_events = (
            text[: text.rfind(b"\n\n") + 1].replace(b"data: \n", b"data: null\n").replace(b"data:\n", b"data: null\n")
        )
        return list(sseclient.SSEClient(iter([complete_events.decode(errors="replace").encode()])).events())

    @property
    def received_events(self):
        """A summary of each event: "priming", the progress value, or "result"."""
        values = [json.loads(event.data) for event in self.events]
        return [
            "priming" if value is None else "result" if "result" in value else value["params"].get("progress", value)
            for value in values
        ]


class HttpClient:
    def __init__(self, url, is_stateless=False, **options):
        self.url, self.is_stateless = url, is_stateless
        self.http = httpx.Client(timeout=30, trust_env=False, **options)
        self.headers = {"accept": "application/json, text/event-stream"}
        self._ids = count(1)

    def __enter__(self):
        if self.is_stateless:
            self.headers |= {"mcp-protocol-version": STATELESS_REVISION, "mcp-method": "tools/call", "mcp-name": "work"}
            return self
        params = {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": {"name": "caller", "version": "1"}}
        response = self.post({"id": 0, "method": "initialize", "params": params})
        assert response.status == 200, (response.error, response.body)
        self.session = response.headers["mcp-session-id"]
        self.headers |= {"mcp-session-id": self.session, "mcp-protocol-version": REVISION}
        self.post({"method": "notifications/initialized"})
        return self

    def __exit__(self, *exc_info):
        self.http.close()

    @contextmanager
    def open(self, http_method, message=None, **headers):
        """Send a request and yield its response with the body unread."""
        body = message and {"jsonrpc": "2.0", **message}
        request = self.http.build_request(http_method, self.url, json=body, headers=self.headers | headers)
        try:
            response = ClientResponse(self.http.send(request, stream=True))
        except httpx.TransportError as error:
            response = ClientResponse(error=error)
        try:
            yield response
        finally:
            with suppress(AttributeError):
                response.response.close()

    def send(self, http_method, message=None, **headers):
        with self.open(http_method, message, **headers) as response:
            return response.read()

    def post(self, message):
        return self.send("POST", message)

    def build_message(self, tool="work", **arguments):
        request_id = next(self._ids)
        meta = {"progressToken": request_id}
        if self.is_stateless:
            meta["io.modelcontextprotocol/protocolVersion"] = STATELESS_REVISION
            meta["io.modelcontextprotocol/clientInfo"] = {"name": "caller", "version": "1"}
            meta["io.modelcontextprotocol/clientCapabilities"] = {}
        return {
            "id": request_id,
            "method": "tools/call",
            "params": {"name": tool, "arguments": arguments, "_meta": meta},
        }

    def call(self, tool="work", **arguments):
        return self.post(self.build_message(tool, **arguments))

    def open_call(self, tool="work", **arguments):
        return self.open("POST", self.build_message(tool, **arguments))

    def resume(self, response):
        return self.send("GET", **{"last-event-id": [event.id for event in response.events if event.id][-1]})
