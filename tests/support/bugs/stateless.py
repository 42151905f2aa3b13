"""Request handling for the stateless revision, 2026-07-28."""

import asyncio
import base64
import json
import uuid
from types import SimpleNamespace

from support.bugs.features import META_PREFIX, STATELESS_REVISION, RpcError
from support.bugs.web import Response


def _encode_event(message):
    return f"data: {json.dumps(message)}\n\n"


async def handle_stateless_request(server, request, should_stream):
    message, bug = request.json, server.bug
    try:
        _validate_request(bug, request)
    except RpcError as error:
        return Response(error.status, {"jsonrpc": "2.0", "id": message["id"], "error": error.error})
    if message["method"] == "subscriptions/listen":
        return Response(200, _stream_subscription(message))
    queue = asyncio.Queue()
    peer = SimpleNamespace(
        revision=STATELESS_REVISION, port=request.port, send_message=queue.put_nowait, close_stream=lambda: None
    )
    if should_stream is True or (should_stream is None and "progressToken" in message["params"].get("_meta", {})):
        return Response(200, _stream_response(server.features.handle_request(message, peer), queue))
    response, status = await server.features.handle_request(message, peer)
    return Response(
        status, response, {"mcp-session-id": uuid.uuid4().hex} if bug == "legacy-mechanism-honored:id" else {}
    )


async def _stream_response(handler, queue):
    task = asyncio.create_task(handler)
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while message := await queue.get():
            yield _encode_event(message)
        yield _encode_event(task.result()[0])
    finally:
        task.cancel()


async def _stream_subscription(message):
    params = {
        "notifications": message["params"]["notifications"],
        "_meta": {META_PREFIX + "subscriptionId": message["id"]},
    }
    yield _encode_event({"jsonrpc": "2.0", "method": "notifications/subscriptions/acknowledged", "params": params})
    await asyncio.Future()


def _validate_request(bug, request):
    headers, params = request.headers, request.json.get("params", {})
    meta, header_version = params.get("_meta", {}), headers.get("mcp-protocol-version")
    if request.method == "initialize":
        version_hint = "" if bug == "initialize-error-omits-versions" else f": use {STATELESS_REVISION}"
        raise RpcError(-32601, f"There is no handshake{version_hint}", 404)
    for key in ("protocolVersion", "clientCapabilities"):
        if META_PREFIX + key not in meta and bug != f"invalid-meta-not-rejected:{key}":
            raise RpcError(-32602, f"{key} is missing", 200 if bug == "invalid-meta-not-rejected:status" else 400)
    version = meta.get(META_PREFIX + "protocolVersion", header_version)
    expected_headers = {"mcp-protocol-version": version, "mcp-method": request.method}
    expected_headers["mcp-name"] = (
        params.get("name") or params.get("uri") if request.method.endswith(("get", "read", "call")) else None
    )
    expected_headers["mcp-param-region"] = params.get("arguments", {}).get("region")
    for name, value in expected_headers.items():
        header_value = headers.get(name)
        if header_value and header_value.startswith("=?base64?") and bug != "valid-header-rejected":
            header_value = base64.b64decode(header_value[9:-2]).decode()
        if value is not None and header_value != value and bug != f"header-mismatch-not-rejected:{name}":
            raise RpcError(-32020, f"{name} is unlike the body", 400)
    if header_version not in (None, STATELESS_REVISION) and bug != "unsupported-version-error-wrong:served":
        data = {
            "supported": [] if bug == "unsupported-version-error-wrong:data" else [STATELESS_REVISION],
            "requested": version,
        }
        raise RpcError(-32022, "Unsupported protocol version", 400, data)
    if "mcp-session-id" in headers and bug == "legacy-mechanism-honored:refused":
        raise RpcError(-32600, "Unknown session", 400)
