"""A client for 2026-07-28, which has no handshake: each request carries its context in `_meta` and in headers."""

import base64
import json
from collections.abc import Iterator
from typing import Any

from mcp_audit.exercise.probe.client import CLIENT_INFO, Client
from mcp_audit.exercise.probe.http_transport import HeaderOverrides
from mcp_audit.exercise.probe.response_reader import ResponseReader
from mcp_audit.protocol.revisions import META_CAPABILITIES, META_PREFIX, META_VERSION, NAME_PARAMETERS
from mcp_audit.rules.stateless.mirroring import get_mirrored_parameters, needs_wrapper
from mcp_audit.wire.jsonrpc import EMPTY_OBJECT, Envelope, JsonObject, get_object_at


def encode_base64_header(text: str) -> str:
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


def _encode_header_value(value: Any) -> str:
    text = value if type(value) is str else json.dumps(value)
    return encode_base64_header(text) if needs_wrapper(text) else text


def iter_param_headers(tool: JsonObject, arguments: JsonObject) -> Iterator[tuple[str, str]]:
    """Yield the headers that mirror those `arguments` that the schema of `tool` marks with x-mcp-header."""
    for header, path in get_mirrored_parameters(get_object_at(tool, "inputSchema")).headers.items():
        if (value := get_object_at(arguments, *path[:-1]).get(path[-1])) is not None:
            yield header, _encode_header_value(value)


class StatelessClient(Client):
    @property
    def noop_method(self) -> str:
        return "server/discover"

    def build_request(self, method: str, params: JsonObject = EMPTY_OBJECT) -> JsonObject:
        capabilities = self.get_client_capabilities()
        meta = {META_VERSION: self.revision, META_PREFIX + "clientInfo": CLIENT_INFO, META_CAPABILITIES: capabilities}
        return super().build_request(method, params | {"_meta": meta | get_object_at(params, "_meta")})

    def build_headers(self, payload: Any) -> HeaderOverrides:
        method, params = get_object_at(payload).get("method"), get_object_at(payload, "params")
        headers = {**super().build_headers(payload), "mcp-method": method}
        if method in NAME_PARAMETERS:
            headers["mcp-name"] = _encode_header_value(params[NAME_PARAMETERS[method]])
        if method == "tools/call":
            headers |= iter_param_headers(self.tool, get_object_at(params, "arguments"))
        return headers

    async def open_session(self) -> None:
        if self.context.is_stdio:
            self.stdio_transport.is_exit_required = True
        self.capabilities = get_object_at(
            (await self.call_method("server/discover")).rpc_response.result, "capabilities"
        )

    async def cancel_request(self, response: ResponseReader) -> None:
        if self.context.is_stdio:
            await super().cancel_request(response)
        await response.close()

    async def on_server_message(self, message: Envelope) -> None:
        if not self.context.is_stdio:  # there, a client must not write a response
            await super().on_server_message(message)

    async def resume_until_response(self, response: ResponseReader) -> ResponseReader:
        """Return `response` unchanged, because 2026-07-28 has no resumption."""
        return response
