"""Build a conversation from wire-level observations, and query its audit.

    conversation = Conversation().handshake()
    conversation.post(call(1)).stream(prime("a"), event(result(1), id="a")).end()
    assert conversation.get_findings() == {"event-id-reused": "server"}

All defaults conform to the spec, so a test sets only what it checks. A header whose value is None is omitted.
"""

import json
from itertools import count

from mcp_audit.audit.engine import Audit
from mcp_audit.observations.types import (
    FaultArmed,
    FaultFired,
    ProcessEvent,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
    StdioChunk,
    Stop,
    Tick,
)

URL = "http://mcp.test/mcp"
SESSION = "5f0c1d9e-7b42-4a86-93d1-c2e8a6b47f30"
STATELESS_REVISION = "2026-07-28"
SERVER_CAPABILITIES = {"tools": {}, "resources": {}, "prompts": {}, "logging": {}, "completions": {}}
CLIENT_CAPABILITIES = {"sampling": {}, "elicitation": {}, "roots": {}}
PEER = {"name": "peer", "version": "1"}


def request(id, method, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def call(id, name="work", token=None, **arguments):
    meta = {} if token is None else {"_meta": {"progressToken": token}}
    return request(id, "tools/call", name=name, arguments=arguments, **meta)


def notification(name, **params):
    return {"jsonrpc": "2.0", "method": f"notifications/{name}", "params": params}


def progress(token, value):
    return notification("progress", progressToken=token, progress=value)


def result(id, value=None):
    return {"jsonrpc": "2.0", "id": id, "result": {"content": []} if value is None else value}


def error(id, code, message="no", **extra):
    return {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message, **extra}}


def initialize(revision="2025-11-25", capabilities=CLIENT_CAPABILITIES, id=0):
    return request(id, "initialize", protocolVersion=revision, capabilities=capabilities, clientInfo=PEER)


def initialized(revision="2025-11-25", capabilities=SERVER_CAPABILITIES, id=0):
    return result(id, {"protocolVersion": revision, "capabilities": capabilities, "serverInfo": PEER})


def to_stateless(message, capabilities=CLIENT_CAPABILITIES):
    """Return the request or result `message` with the fields that 2026-07-28 requires."""
    prefix = "io.modelcontextprotocol/"
    if "result" in message:
        meta = {prefix + "serverInfo": PEER} | message["result"].get("_meta", {})
        return message | {"result": {"resultType": "complete"} | message["result"] | {"_meta": meta}}
    meta = {
        prefix + "protocolVersion": STATELESS_REVISION,
        prefix + "clientInfo": PEER,
        prefix + "clientCapabilities": capabilities,
    }
    return message | {"params": message["params"] | {"_meta": meta | message["params"].get("_meta", {})}}


def encode(payload):
    return payload if isinstance(payload, bytes) else json.dumps(payload).encode()


def event(payload, id=None, type=None):
    fields = [f"{name}: {value}\n" for name, value in (("event", type), ("id", id)) if value is not None]
    return "".join(fields).encode() + b"data: " + encode(payload) + b"\n\n"


def prime(id, retry=None):
    return f"id: {id}\n".encode() + (b"" if retry is None else b"retry: %d\n" % retry) + b"data:\n\n"


def _merge_headers(defaults, overrides):
    return {name: value for name, value in (defaults | (overrides or {})).items() if value is not None}


class ResponseBuilder:
    """Builds the response to one request incrementally."""

    def __init__(self, conversation, exchange):
        self.conversation, self.exchange = conversation, exchange

    def head(self, status, headers=None, view="both"):
        self.conversation.feed(ResponseHead, self.exchange, status, _merge_headers({}, headers), view)
        return self

    def send(self, *chunks, view="both"):
        for chunk in chunks:
            self.conversation.feed(ResponseChunk, self.exchange, chunk, view)
        return self

    def end(self, by="server", clean=True, view="both"):
        self.conversation.feed(ResponseEnd, self.exchange, by, clean, view)
        return self

    def stream(self, *chunks, headers=None):
        defaults = {"content-type": "text/event-stream", "x-accel-buffering": "no"}
        return self.head(200, _merge_headers(defaults, headers)).send(*chunks)

    def json(self, payload, status=200, headers=None):
        return (
            self.head(status, _merge_headers({"content-type": "application/json"}, headers)).send(encode(payload)).end()
        )

    def status(self, status, headers=None):
        return self.head(status, headers).end()

    def fault(self, spec="cut", effect="breaks"):
        fault_id = next(self.conversation.numbers)
        self.conversation.feed(FaultArmed, fault_id, spec)
        self.conversation.feed(FaultFired, self.exchange, fault_id, effect)
        return self

    def cut(self):
        """End the response with an injected cut."""
        return self.fault().end("proxy", clean=False)

    def injected(self, status):
        """Respond with `status` from an injected fault instead of the server."""
        return self.fault(f"status:code={status}").head(status, view="handed").end("proxy")


class Conversation:
    """One client of one server. `add_client()` returns a second client in the same audit."""

    def __init__(self, revision="2025-11-25", session=SESSION, url=URL, agent="one", **options):
        self.revision, self.url, self.agent = revision, url, agent
        self.session = None if revision == STATELESS_REVISION else session
        self.audit = Audit(**options)
        self.observations = []
        self.numbers = count(1)
        self.clock = [1_800_000_000.0]

    def add_client(self, session="9a7e3c51-0d64-4f2b-8c19-5be7d0a3f468", **changes):
        other = object.__new__(Conversation)
        other.__dict__ = self.__dict__ | {"session": session, "agent": "two"} | changes
        return other

    def feed(self, kind, *fields):
        self.clock[0] += 0.001
        self.observations.append(kind(self.clock[0], *fields))
        self.audit.feed(self.observations[-1])

    def wait(self, seconds):
        self.clock[0] += seconds
        self.feed(Tick)
        return self

    def http(self, http_method, payload=b"", headers=None, url=None, connection=None, intent=None):
        defaults = {"user-agent": self.agent, "mcp-session-id": self.session}
        defaults["mcp-protocol-version"] = self.revision if self.revision >= "2025-06-18" else None
        exchange = next(self.numbers)
        fields = _merge_headers(defaults, headers), encode(payload), "127.0.0.1", connection or self.agent, intent
        self.feed(Request, exchange, http_method, url or self.url, *fields)
        return ResponseBuilder(self, exchange)

    def post(self, payload, headers=None, **extra):
        defaults = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
        if self.revision == STATELESS_REVISION and isinstance(payload, dict):
            params = payload.get("params", {})
            defaults |= {"mcp-method": payload.get("method"), "mcp-name": params.get("name", params.get("uri"))}
        return self.http("POST", payload, defaults | (headers or {}), **extra)

    def get(self, cursor=None, headers=None, **extra):
        return self.http(
            "GET", b"", {"accept": "text/event-stream", "last-event-id": cursor} | (headers or {}), **extra
        )

    def delete(self, headers=None, **extra):
        return self.http("DELETE", b"", headers, **extra)

    def handshake(self, client=CLIENT_CAPABILITIES, server=SERVER_CAPABILITIES):
        handshake_response = self.post(
            initialize(self.revision, client), {"mcp-session-id": None, "mcp-protocol-version": None}
        )
        handshake_response.json(initialized(self.revision, server), headers={"mcp-session-id": self.session})
        self.post(notification("initialized")).status(202)
        return self

    def process(self, kind, detail=""):
        """Feed a stdio process event. A conversation starts with the kind "started" and the detail "server"."""
        self.feed(ProcessEvent, 0, kind, detail)
        return self

    def stdin(self, *payloads):
        for payload in payloads:
            self.feed(StdioChunk, 0, "client", encode(payload) + b"\n")
        return self

    def stdout(self, *payloads):
        for payload in payloads:
            self.feed(StdioChunk, 0, "server", encode(payload) + b"\n")
        return self

    def stop(self):
        """End the traffic and return the active findings."""
        self.feed(Stop)
        assert self.audit.internal_errors == {}
        return self.audit.findings.get_active_findings()

    def get_findings(self):
        """Stop the audit and map each violated rule ID to the responsible party."""
        return {finding.rule.id: finding.party for finding in self.stop()}

    def has_passed(self, rule):
        return self.audit.rules.rules[rule] in self.audit.passed_rules

    def get_outcomes(self):
        self.stop()
        return [
            self.audit.recovery_tracker.get_outcome(record) for record in self.audit.recovery_tracker.faults.values()
        ]
