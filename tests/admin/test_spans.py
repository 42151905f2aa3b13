"""The attributes and context of spans as a collector receives them, and the URL that they are posted to."""

import asyncio

import pytest

from mcp_audit.admin.telemetry.otlp import export_spans
from mcp_audit.app.settings_loader import load_settings
from mcp_audit.config.otlp_endpoint import resolve_trace_urls
from mcp_audit.errors import UserError
from support.conversation import SESSION, Conversation, call, error, event, initialize, request, result
from support.otlp_collector import Collector, get_attributes

TRACE, PARENT, HTTP_PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7", "11f067aa0ba902b8"
TRACEPARENT, HTTP_TRACEPARENT = f"00-{TRACE}-{PARENT}-01", f"00-{TRACE}-{HTTP_PARENT}-01"
TOKEN = "t0ken-of-the-user-81d7c2"
BASE, TRACES = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"


@pytest.fixture
def collector():
    with Collector() as running:
        yield running


def export_traffic(collector, send_traffic, path="", has_handshake=True):
    """Return the spans of the calls that `send_traffic` makes."""

    async def run_export():
        conversation = Conversation().handshake() if has_handshake else Conversation()
        async with export_spans(conversation.audit, collector.url + path, pytest.fail):
            send_traffic(conversation)
            conversation.stop()

    asyncio.run(run_export())
    return collector.spans


def test_tool_call_has_conventional_attributes(collector):
    [span] = export_traffic(collector, lambda conversation: conversation.post(call(7, "search")).json(result(7)))
    attributes = get_attributes(span)
    assert attributes.pop("mcp.session.id").startswith("masked-") and attributes.pop("mcp_audit.call.id")
    assert (span.name, span.status.code) == ("tools/call search", span.status.STATUS_CODE_UNSET)
    assert attributes == {
        "mcp.method.name": "tools/call",
        "mcp.protocol.version": "2025-11-25",
        "jsonrpc.request.id": "7",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "search",
        "network.protocol.name": "http",
        "client.address": "127.0.0.1",
        "mcp_audit.sender": "client",
        "mcp_audit.status": "result",
    }


def test_stdio_call_has_pipe_transport(collector):
    def send_traffic(conversation):
        conversation.process("started", "server").stdin(initialize())

    [span] = export_traffic(collector, send_traffic, has_handshake=False)
    assert get_attributes(span)["network.transport"] == "pipe" and "client.address" not in get_attributes(span)


def test_prompt_name_is_in_span_name_and_resource_uri_is_not(collector):
    def send_traffic(conversation):
        conversation.post(request("p", "prompts/get", name="review")).json(result("p", {"messages": []}))
        conversation.post(request(2, "resources/read", uri="file:///a.txt")).json(result(2, {"contents": []}))

    prompt, resource = export_traffic(collector, send_traffic)
    assert (prompt.name, resource.name) == ("prompts/get review", "resources/read")
    assert get_attributes(prompt).items() >= {"gen_ai.prompt.name": "review", "jsonrpc.request.id": "p"}.items()
    assert get_attributes(resource)["mcp.resource.uri"] == "file:///a.txt"


@pytest.mark.parametrize(
    ("respond", "error_type", "rpc_status", "status"),
    [
        (lambda response: response.json(error(1, -32603)), "-32603", "-32603", "error"),
        (lambda response: response.json(error(1, -32602)), None, "-32602", "error"),
        (lambda response: response.json(error(1, "text")), "_OTHER", None, "error"),
        (lambda response: response.json(result(1, {"content": [], "isError": True})), "_OTHER", None, "tool-error"),
        (lambda response: response.status(503), "503", None, "http-error"),
        (lambda response: response.json(error(1, -32000), status=500), "-32000", "-32000", "http-error"),
        (lambda response: response.stream().end(clean=False), "broken", None, "unanswered"),
        (lambda response: response.stream(), "unanswered", None, "unanswered"),
    ],
)
def test_failed_call_has_conventional_error_attributes(collector, respond, error_type, rpc_status, status):
    [span] = export_traffic(collector, lambda conversation: respond(conversation.post(call(1))))
    actual = [get_attributes(span).get(name) for name in ("error.type", "rpc.status_code", "mcp_audit.status")]
    assert actual == [error_type, rpc_status, status]
    assert (span.status.code == span.status.STATUS_CODE_ERROR) == (error_type is not None)


@pytest.mark.parametrize(
    ("meta", "expected"),
    [
        ({"traceparent": TRACEPARENT, "tracestate": "a=1, b=2"}, (PARENT, "a=1,b=2", [HTTP_PARENT])),
        ({"traceparent": TRACEPARENT, "tracestate": "a=1,b=" + "x" * 600}, (PARENT, "a=1", [HTTP_PARENT])),
        ({"traceparent": TRACEPARENT, "tracestate": 5}, (PARENT, "", [HTTP_PARENT])),
        ({"traceparent": HTTP_TRACEPARENT}, (HTTP_PARENT, "", [])),
        ({"traceparent": "invalid", "tracestate": "a=1"}, (HTTP_PARENT, "h=3", [])),
        ({}, (HTTP_PARENT, "h=3", [])),
    ],
)
def test_parent_is_first_valid_context_and_other_is_linked(collector, meta, expected):
    message = request(1, "ping", _meta=meta)
    headers = {"traceparent": HTTP_TRACEPARENT, "tracestate": "h=3"}
    [span] = export_traffic(collector, lambda conversation: conversation.post(message, headers).json(result(1, {})))
    assert (span.parent_span_id.hex(), span.trace_state, [link.span_id.hex() for link in span.links]) == expected


def test_server_request_does_not_use_context_of_http_request(collector):
    def send_traffic(conversation):
        conversation.post(call(1), {"traceparent": HTTP_TRACEPARENT}).stream(event(request(9, "ping")))

    parent_ids = {span.name: span.parent_span_id.hex() for span in export_traffic(collector, send_traffic)}
    assert parent_ids == {"tools/call work": HTTP_PARENT, "ping": ""}


def test_secrets_in_any_exported_field_are_masked(collector):
    secrets = TOKEN, SESSION, "hunter2-db-pw", "q8Zr3kLm0PwX", "rejected-argument"

    def send_traffic(conversation):
        meta = {"traceparent": TRACEPARENT, "tracestate": f"a=1,b={TOKEN},c={SESSION}"}
        for message in (
            request(f"{SESSION}-1", "prompts/get", name=f"as {TOKEN}", _meta=meta),
            request(TOKEN, "resources/read", uri=f"postgres://app:{secrets[2]}@db/orders"),
            request(3, "resources/subscribe", uri=f"https://files.test/a?api_key={secrets[3]}"),
            request(4, "resources/read", uri=f"notes://a?access_token={secrets[3]}x"),
            request("\ud800", "resources/read", uri="\ud800"),
        ):
            response = conversation.post(message, {"authorization": f"Bearer {TOKEN}"})
            response.json(error(message["id"], -32603, secrets[4]))

    spans = export_traffic(collector, send_traffic)
    assert (len(spans), spans[0].trace_state) == (5, "a=1")
    assert [secret for secret in secrets if secret.encode() in b"".join(collector.bodies)] == []


@pytest.mark.parametrize(
    ("path", "accepted_path"),
    [
        ("/", "/v1/traces"),
        ("/otlp", "/otlp/v1/traces"),
        ("/otlp/?tenant=a", "/otlp/v1/traces?tenant=a"),
        ("/otlp/v1/traces/", "/otlp/v1/traces"),
        ("/v2/trace/otlp", "/v2/trace/otlp"),
    ],
)
def test_base_url_and_complete_url_both_deliver_spans(path, accepted_path):
    with Collector(accepted_path) as collector:
        spans = export_traffic(collector, lambda conversation: conversation.post(call(1)).json(result(1)), path)
    assert [span.name for span in spans] == ["tools/call work"]


@pytest.mark.parametrize(
    ("setting", "environment", "expected"),
    [
        ("env", {BASE: "http://a.test/otlp/", TRACES: ""}, "http://a.test/otlp/v1/traces"),
        ("env", {BASE: "http://a.test", TRACES: "http://b.test/spans"}, "http://b.test/spans"),
        ("http://c.test", {BASE: "http://a.test", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http://c.test/v1/traces"),
    ],
)
def test_most_specific_address_is_used(setting, environment, expected):
    assert resolve_trace_urls(setting, environment) == [expected]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({}, f"neither {BASE} nor {TRACES} is set"),
        ({BASE: "a.test:4318"}, f"{BASE} must be an http or https URL"),
        ({TRACES: "http://[a"}, f"{TRACES} must be an http or https URL"),
        ({BASE: "http://a.test:4317", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "PROTOCOL is grpc"),
    ],
)
def test_unusable_environment_is_rejected_with_variable_name(environment, message):
    with pytest.raises(UserError, match=message):
        resolve_trace_urls("env", environment)


def test_endpoint_variable_alone_does_not_enable_export(monkeypatch, collector):
    monkeypatch.setenv(BASE, collector.url)
    assert load_settings().otlp is None
