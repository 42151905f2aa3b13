"""The server's MCP methods, independent of the transport."""

import asyncio
import uuid

STATELESS_REVISION = "2026-07-28"
META_PREFIX = "io.modelcontextprotocol/"
SERVER_INFO = {"name": "buggy", "version": "1"}
_REQUEST_STATE = "c2lnbmVkLXN0YXRl"
_ELICITATION_PARAMS = {"message": "Go on?", "requestedSchema": {"type": "object", "properties": {}}}
_SAMPLING_PARAMS = {"messages": [{"role": "user", "content": {"type": "text", "text": "Hi"}}], "maxTokens": 5}
_WORK_SCHEMA = {
    "type": "object",
    "properties": {"steps": {"type": "integer"}, "region": {"type": "string", "x-mcp-header": "Region"}},
    "required": ["steps"],
}


class RpcError(Exception):
    """A JSON-RPC error, with the HTTP status that it has in 2026-07-28."""

    def __init__(self, code, message, status=200, data=None):
        self.error = {"code": code, "message": message} | ({"data": data} if data else {})
        self.status = status


def _build_text_result(text, **extra_fields):
    return {"content": [{"type": "text", "text": text}], **extra_fields}


class Features:
    def __init__(self, bug):
        self.bug = bug
        self.calls = []  # the parameters of each tools/call
        self.client_responses = []  # (method, result) of each server request
        self.tasks = {}
        self._client_ports = []

    def get_capabilities(self, revision):
        capabilities = {"tools": {"listChanged": True}, "prompts": {}, "resources": {}}
        if revision == "2025-11-25":
            capabilities["tasks"] = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
        return capabilities if revision == STATELESS_REVISION else capabilities | {"logging": {}}

    async def handle_request(self, message, peer):
        """Return the response to `message`, and its HTTP status in 2026-07-28. `peer` sends to the client."""
        try:
            result = await self._dispatch_method(message["method"], message.get("params", {}), peer)
        except RpcError as error:
            return {"jsonrpc": "2.0", "id": message["id"], "error": error.error}, error.status
        if peer.revision == STATELESS_REVISION:
            is_cacheable = message["method"].endswith(("/list", "/discover", "/read"))
            extra_fields = {"ttlMs": 0, "cacheScope": "private"} if is_cacheable else {}
            result = (
                {"resultType": "complete", "_meta": {META_PREFIX + "serverInfo": SERVER_INFO}} | extra_fields | result
            )
        return {"jsonrpc": "2.0", "id": message["id"], "result": result}, 200

    async def _dispatch_method(self, method, params, peer):
        bug, is_stateless = self.bug, peer.revision == STATELESS_REVISION
        if "cursor" in params and (bug, method) != ("invalid-params-wrong-error:cursor", "tools/list"):
            raise RpcError(-32602, "Invalid cursor")
        match method:
            case "server/discover" if is_stateless and bug != "discover-unimplemented":
                return {
                    "supportedVersions": [STATELESS_REVISION],
                    "capabilities": self.get_capabilities(STATELESS_REVISION),
                }
            case "ping" if not is_stateless or bug == "unknown-method-not-404:removed":
                return {}
            case "logging/setLevel" if not is_stateless:
                if params["level"] != "info" and bug != "invalid-params-wrong-error:level":
                    raise RpcError(-32602, "Invalid level")
                return {}
            case "tools/list":
                await asyncio.sleep(0.05 if bug == "concurrent-posts-rejected" else 0)
                return {"tools": self._list_tools(peer)}
            case "tools/call":
                self.calls.append(params)
                return await self._call_tool(params, peer)
            case "prompts/list":
                return {"prompts": [{"name": "greet", "arguments": [{"name": "who", "required": True}]}]}
            case "prompts/get" if params["name"] == "greet":
                raise RpcError(-32603 if bug == "invalid-params-wrong-error:argument" else -32602, "Who?")
            case "prompts/get":
                raise RpcError(-32603 if bug == "invalid-params-wrong-error:prompt" else -32602, "No such prompt")
            case "resources/list":
                return {"resources": []}
            case "resources/templates/list":
                return {"resourceTemplates": []}
            case "resources/read":
                if bug == "resource-not-found-wrong-error:empty":
                    return {"contents": []}
                code = -32603 if bug == "resource-not-found-wrong-error:code" else -32602 if is_stateless else -32002
                data = None if bug == "resource-not-found-uri-missing" else {"uri": params["uri"]}
                raise RpcError(code, "Resource not found", data=data)
            case "tasks/list":
                return {"tasks": [] if bug == "task-missing-from-list" else list(self.tasks.values())}
            case "tasks/get" | "tasks/cancel":
                return self._handle_task_request(method, params["taskId"])
        if bug == "unknown-method-wrong-error" and not is_stateless:
            raise RpcError(-32603, "Something went wrong")
        raise RpcError(-32601, "Method not found", 200 if bug == "unknown-method-not-404:status" else 404)

    def _list_tools(self, peer):
        work = {"name": "work", "inputSchema": _WORK_SCHEMA}
        if peer.revision == "2025-11-25":
            work["execution"] = {"taskSupport": "optional"}
        names = ["ask", "test_reconnection"]
        if peer.port not in self._client_ports:
            self._client_ports.append(peer.port)
        if self.bug == "list-varies-by-connection" and self._client_ports.index(peer.port) % 2:
            names.append("extra")
        wipe = {"name": "wipe", "inputSchema": _WORK_SCHEMA, "annotations": {"destructiveHint": True}}
        return [work, wipe, *({"name": name, "inputSchema": {"type": "object"}} for name in names)]

    def _handle_task_request(self, method, task_id):
        if (task := self.tasks.get(task_id)) is None:
            raise RpcError(-32603 if self.bug == "task-operation-wrong-reply:unknown" else -32602, "No such task")
        if method == "tasks/cancel" and self.bug != "task-operation-wrong-reply:ignored":
            if task["status"] == "cancelled" and self.bug != "task-operation-wrong-reply:finished":
                raise RpcError(-32602, "The task is over")
            task["status"] = "cancelled"
        return task

    async def _call_tool(self, params, peer):
        if params["name"] == "ask":
            return (
                self._handle_input_round(params)
                if peer.revision == STATELESS_REVISION
                else await self._send_server_requests(peer)
            )
        if params["name"] == "test_reconnection":
            peer.close_stream()
            await asyncio.sleep(0.03)
            return _build_text_result("done")
        if "task" in params:
            task_id, now = str(uuid.uuid4()), "2026-01-01T00:00:00Z"
            self.tasks[task_id] = {
                "taskId": task_id,
                "status": "working",
                "createdAt": now,
                "lastUpdatedAt": now,
                "ttl": 1000,
            }
            return {"task": self.tasks[task_id]}
        if "steps" not in params["arguments"] and self.bug != "invalid-tool-input-accepted":
            if self.bug == "tool-error-as-protocol-error":
                raise RpcError(-32602, "steps is required")
            return _build_text_result("steps is required", isError=True)
        token = params.get("_meta", {}).get("progressToken")
        for step in range(params["arguments"].get("steps", 0)):
            await asyncio.sleep(0.04)
            if token is not None:
                progress = {"progressToken": token, "progress": step + 1}
                peer.send_message({"jsonrpc": "2.0", "method": "notifications/progress", "params": progress})
        return _build_text_result("done")

    async def _send_server_requests(self, peer):
        """Send each kind of server request. roots/list uses the standalone stream, as in the TypeScript SDK."""
        self.client_responses.append(await peer.request_client("ping", {}))
        self.client_responses.append(await peer.request_client("roots/list", {}, is_standalone=True))
        self.client_responses.append(await peer.request_client("sampling/createMessage", _SAMPLING_PARAMS))
        if "elicitation" in peer.capabilities:
            self.client_responses.append(await peer.request_client("elicitation/create", _ELICITATION_PARAMS))
        return _build_text_result("done")

    def _handle_input_round(self, params):
        bug, input_responses = self.bug, params.get("inputResponses", {})
        if "elicitation" not in params["_meta"][META_PREFIX + "clientCapabilities"]:
            code = -32603 if bug == "missing-capability-error-wrong:code" else -32021
            data = {"requiredCapabilities": {"elicitation": {}}}
            status = 200 if bug == "missing-capability-error-wrong:status" else 400
            raise RpcError(code, "Elicitation is needed", status, data)
        if params.get("requestState", _REQUEST_STATE) != _REQUEST_STATE and bug != "tampered-state-accepted":
            raise RpcError(-32602, "Invalid state")
        if bug == "input-responses-mishandled:extra" and len(input_responses) > 1:
            raise RpcError(-32602, "Unexpected answer")
        if bug == "input-responses-mishandled:missing" and "requestState" in params and not input_responses:
            raise RpcError(-32602, "An answer is missing")
        if isinstance(input_responses.get("go"), dict) or (
            input_responses and bug == "input-responses-mishandled:malformed"
        ):
            return _build_text_result("done")
        requests = {"go": {"method": "elicitation/create", "params": _ELICITATION_PARAMS}}
        return {"resultType": "input_required", "inputRequests": requests, "requestState": _REQUEST_STATE}
