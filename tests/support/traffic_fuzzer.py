"""A seeded generator of valid and invalid conversations."""

import copy
import random

from mcp_audit.observations.types import CommandExit
from mcp_audit.protocol.revisions import METHODS, REVISIONS
from support.conversation import (
    SESSION,
    STATELESS_REVISION,
    Conversation,
    call,
    encode,
    error,
    event,
    initialize,
    initialized,
    notification,
    prime,
    progress,
    request,
    result,
    to_stateless,
)

PREFIX = "io.modelcontextprotocol/"
MUTATION_VALUES = [
    None,
    True,
    False,
    0,
    1,
    -1,
    1.5,
    1e308,
    10**30,
    -32601,
    -32022,
    "",
    "work",
    "t",
    "\ud800",
    "http://[",
    "x" * 300,
]
MUTATION_VALUES += [[], {}, [[]], [{}], [None], {"": {}}, *REVISIONS]
TEXT = {"type": "text", "text": "hi"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "x-mcp-header": "A"}}, "required": ["a"]}
TOOL = {"name": "work", "inputSchema": SCHEMA, "outputSchema": SCHEMA, "execution": {"taskSupport": "optional"}}
TASK = {"taskId": "k", "status": "working", "createdAt": "x", "lastUpdatedAt": "x", "ttl": 1, "pollInterval": 500}
FORM = {"mode": "form", "message": "?", "requestedSchema": SCHEMA}
CACHE_HINTS = {"ttlMs": 0, "cacheScope": "private"}
SAMPLING_MESSAGE = {"role": "user", "content": [TEXT, {"type": "tool_result", "toolUseId": "u", "content": []}]}
INPUT_REQUIRED_RESULT = {
    "resultType": "input_required",
    "requestState": "s",
    "inputRequests": {"q": {"method": "elicitation/create", "params": FORM}},
}
CONTENTS = {"uri": "file:///a", "blob": "AA=="}

# A method, its params and its result.
CLIENT_CALLS = [
    ("tools/list", {"cursor": "c"}, {"tools": [TOOL], "nextCursor": "c", **CACHE_HINTS}),
    ("tools/list", {}, {"tools": [TOOL | {"annotations": {"readOnlyHint": True}}], **CACHE_HINTS}),
    ("tools/call", call(0, token="t", a="b")["params"], {"content": [TEXT], "structuredContent": {"a": "b"}}),
    ("tools/call", {"name": "work", "task": {"ttl": 1}}, {"task": TASK}),
    ("tools/call", {"name": "work"}, INPUT_REQUIRED_RESULT),
    (
        "tools/call",
        {"name": "work", "requestState": "s", "inputResponses": {"q": {"action": "accept", "content": {}}}},
        {"content": [{"type": "resource", "resource": CONTENTS}]},
    ),
    ("resources/read", {"uri": "file:///a", "_meta": {"traceparent": "x", "baggage": "a=b"}}, {"contents": [CONTENTS]}),
    ("resources/list", {}, {"resources": [{"uri": "file:///a", "name": "a"}]}),
    ("resources/subscribe", {"uri": "file:///a"}, {}),
    ("prompts/get", {"name": "p", "arguments": {}}, {"messages": [{"role": "user", "content": TEXT}]}),
    ("completion/complete", {"ref": {"type": "ref/prompt", "name": "p"}}, {"completion": {"values": ["a"]}}),
    ("logging/setLevel", {"level": "info"}, {}),
    ("tasks/get", {"taskId": "k"}, TASK),
    ("tasks/cancel", {"taskId": "k"}, TASK | {"status": "cancelled"}),
    ("tasks/list", {}, {"tasks": [TASK]}),
    ("tasks/result", {"taskId": "k"}, {"content": [], "_meta": {PREFIX + "related-task": {"taskId": "k"}}}),
    (
        "server/discover",
        {},
        {"supportedVersions": [STATELESS_REVISION], "capabilities": {"tools": {"listChanged": True}}},
    ),
    ("subscriptions/listen", {"notifications": {"toolsListChanged": True, "resourceSubscriptions": ["a:b"]}}, {}),
    ("initialize", initialize()["params"], initialized()["result"]),
    ("ping", {}, {}),
]
SERVER_CALLS = [
    ("roots/list", {}, {"roots": [{"uri": "file:///a"}]}),
    ("elicitation/create", FORM, {"action": "accept", "content": {"a": "b"}}),
    ("elicitation/create", {"mode": "url", "url": "https://a.test/?b=c", "elicitationId": "e"}, {"action": "accept"}),
    (
        "sampling/createMessage",
        {"messages": [SAMPLING_MESSAGE], "tools": [TOOL], "toolChoice": {"mode": "none"}},
        SAMPLING_MESSAGE | {"model": "m"},
    ),
    ("ping", {}, {}),
]
NOTIFICATIONS = [
    progress("t", 1),
    notification("cancelled", requestId=1),
    notification("initialized"),
    notification("message", level="info", data={"a": "b"}),
    notification("tools/list_changed", _meta={PREFIX + "subscriptionId": 1}),
    notification("resources/updated", uri="file:///a"),
    notification("subscriptions/acknowledged", notifications={"toolsListChanged": True}),
    notification("tasks/status", **TASK),
    notification("elicitation/complete", elicitationId="e"),
]
STATUSES = [200, 202, 204, 302, 307, 400, 401, 403, 404, 405, 406, 409, 421, 429, 500, 503, 999]
HEADERS = {
    "accept": ["*/*", "text/event-stream"],
    "accept-encoding": ["br"],
    "access-control-allow-origin": ["*"],
    "access-control-request-headers": ["mcp-name"],
    "authorization": ["Bearer abcdefghij", "Bearer"],
    "content-encoding": ["gzip", "identity"],
    "content-type": ["application/json", "text/event-stream"],
    "cookie": ["a=b; c"],
    "last-event-id": ["1", "2"],
    "location": ["/mcp/"],
    "mcp-method": ["tools/call"],
    "mcp-name": ["=?base64?!?="],
    "mcp-param-a": ["b", "=?base64?/w==?="],
    "mcp-protocol-version": REVISIONS,
    "mcp-session-id": [SESSION, "1"],
    "origin": ["https://a.test"],
    "set-cookie": ["a=b; Max-Age=x", "a=b; Max-Age=" + "9" * 400, "a=b; Expires=1 Jan 99999999999 0:0:0"],
    "www-authenticate": ['Bearer resource_metadata="http://[", scope="', "Bearer error=insufficient_scope", "Bearer"],
}
MALFORMED_HEADER_VALUES = [None, "", ",", "=;=", "\xff\x00", "http://["]


class TrafficFuzzer:
    """Generates both sides of a conversation, and mutates a fraction of the messages and headers."""

    def __init__(self, seed, revision, transport):
        self.random = random.Random(f"{seed} {revision} {transport}")
        self.mutation_rate = self.random.choice([0.1, 0.3, 0.6])
        self.conversation = Conversation(revision, session=SESSION if transport == "http" else None)
        self.transport, self.stream = transport, None

    def should_mutate(self, factor=1):
        return self.random.random() < self.mutation_rate * factor

    def mutate_value(self, value):
        """Return a copy of `value` with one member, at any depth, replaced or removed."""
        root = [copy.deepcopy(value)]
        locations, containers = [], [root]
        for container in containers:
            for key in container if isinstance(container, dict) else range(len(container)):
                locations.append((container, key))
                if isinstance(container[key], dict | list):
                    containers.append(container[key])
        container, key = self.random.choice(locations)
        if container is not root and self.random.random() < 0.2:
            del container[key]
        else:
            container[key] = self.random.choice(
                sorted(METHODS) if key == "method" and self.should_mutate() else MUTATION_VALUES
            )
        return root[0]

    def encode_payload(self, message):
        if self.conversation.revision == STATELESS_REVISION and "id" in message and "error" not in message:
            message = to_stateless(message)
        while self.should_mutate():
            message = self.mutate_value(message)
        raw = encode([message] * self.random.randrange(3) if self.should_mutate(0.1) else message)
        return raw[: self.random.randrange(len(raw))] if self.should_mutate(0.05) else raw

    def make_headers(self, **default_headers):
        headers = {name.replace("_", "-"): value for name, value in default_headers.items()}
        while self.should_mutate():
            name = self.random.choice(sorted(HEADERS))
            headers[name] = self.random.choice(MALFORMED_HEADER_VALUES if self.should_mutate() else HEADERS[name])
        return headers

    def send_response_head(self, http_response, status, headers):
        if self.should_mutate(0.1):
            http_response.fault("any", self.random.choice(["breaks", "slows", "reframes", "alters", "alters-request"]))
        return http_response.head(
            self.random.choice(STATUSES) if self.should_mutate(0.4) else status, self.make_headers(**headers)
        )

    def end_response(self, http_response):
        if not self.should_mutate(0.2):
            http_response.end()
        elif self.should_mutate():
            http_response.end(self.random.choice(["server", "client", "proxy", "unknown"]), self.should_mutate())

    def post_message(self, message, **default_headers):
        routing_headers = {"mcp_method": message.get("method"), "mcp_name": message.get("params", {}).get("name")}
        headers = self.make_headers(
            **default_headers, **(routing_headers if self.conversation.revision == STATELESS_REVISION else {})
        )
        url = "http://mcp.test/messages?sessionId=1" if self.transport == "legacy-sse" else None
        return self.conversation.post(self.encode_payload(message), headers, url=url)

    def send_from_client(self, message):
        if self.transport == "stdio":
            self.conversation.stdin(self.encode_payload(message))
        else:
            self.end_response(self.send_response_head(self.post_message(message), 202, {}))

    def send_from_server(self, message, http_response=None):
        if self.transport == "stdio":
            self.conversation.stdout(self.encode_payload(message))
        elif http_response or self.stream:
            views = ["sent", "handed"] if self.should_mutate(0.1) else ["both"]
            for view in views:
                (http_response or self.stream).send(
                    event(self.encode_payload(message), self.random.choice([None, *range(9)])), view=view
                )

    def run_call(self, message, response, **default_headers):
        if self.should_mutate(0.4):
            code = self.random.choice([-32601, -32602, -32002, -32020, -32021, -32022, -32042])
            response = error(
                response["id"], code, data={"supported": [STATELESS_REVISION], "requested": "x", "elicitations": [FORM]}
            )
        http_response, session_headers = None, {"mcp_session_id": self.conversation.session}
        if self.transport in ("stdio", "legacy-sse"):
            self.send_from_client(message)
        elif self.random.random() < 0.5:
            http_response = self.send_response_head(
                self.post_message(message, **default_headers),
                200,
                session_headers | {"content_type": "application/json"},
            )
            return self.end_response(http_response.send(self.encode_payload(response)))
        else:
            http_response = self.send_response_head(
                self.post_message(message, **default_headers),
                200,
                session_headers | {"content_type": "text/event-stream"},
            )
            http_response.send(prime(self.random.randrange(99), self.random.choice([None, 0, 10**30])))
        while self.random.random() < 0.4:
            self.run_random_action(http_response)
        if not self.should_mutate(0.3):
            self.send_from_server(response, http_response)
        return http_response and self.end_response(http_response)

    def run_random_action(self, http_response=None):
        choice = self.random.randrange(6)
        if choice == 0:
            method, params, value = self.random.choice(SERVER_CALLS)
            request_id = self.random.randrange(9)
            self.send_from_server(request(request_id, method, **params), http_response)
            self.send_from_client(result(request_id, value))
        elif choice == 1:
            self.send_from_client(self.random.choice(NOTIFICATIONS))
        elif choice == 2:
            self.conversation.wait(self.random.choice([0.1, 3, 40, 200]))
        elif choice == 3 and self.transport != "stdio":
            self.send_non_post_request()
        else:
            self.send_from_server(self.random.choice(NOTIFICATIONS), http_response)

    def send_non_post_request(self):
        http_method = self.random.choice(["GET", "GET", "GET", "DELETE", "OPTIONS", "PUT", "metadata"])
        if http_method == "GET":
            http_response = self.conversation.get(self.random.choice([None, "1", "2"]), self.make_headers())
            self.send_response_head(http_response, 200, {"content_type": "text/event-stream"})
            self.send_from_server(self.random.choice([*NOTIFICATIONS, result(1)]), http_response)
            self.stream = self.stream or http_response
        elif http_method == "metadata":
            http_response = self.conversation.http("GET", url="http://mcp.test/.well-known/oauth-protected-resource")
            http_response.json(self.encode_payload({"authorization_servers": ["a"], "scopes_supported": ["b"]}))
        else:
            self.end_response(
                self.send_response_head(self.conversation.http(http_method, headers=self.make_headers()), 200, {})
            )

    def generate_traffic(self):
        conversation = self.conversation
        if self.transport == "stdio":
            conversation.process("started", "server")
        elif self.transport == "legacy-sse":
            self.stream = conversation.get(headers={"mcp-protocol-version": None})
            self.stream.stream(event(b"/messages?sessionId=1", type="endpoint"))
        if conversation.revision != STATELESS_REVISION:
            tasks = {"tasks": {"list": {}, "requests": {"tools": {"call": {}}}}, "tools": {"listChanged": True}}
            handshake = initialize(conversation.revision), initialized(conversation.revision, tasks)
            self.run_call(*handshake, mcp_session_id=None, mcp_protocol_version=None)
            self.send_from_client(notification("initialized"))
        for request_id in range(1, 16):
            method, params, value = self.random.choice(CLIENT_CALLS)
            self.run_call(request(request_id, method, **params), result(request_id, value))
            self.run_random_action()
        if self.transport == "stdio":
            conversation.process(self.random.choice(["stdin-closed", "signalled"])).wait(5).process("exited", "1")
        conversation.feed(CommandExit, self.random.choice([None, 0, 1]))
        return conversation
