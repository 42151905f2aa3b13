import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_audit.protocol.revisions import METHODS, REVISIONS
from support.conversation import STATELESS_REVISION, Conversation, error, event, notification, request, result
from support.features import (
    FORM,
    SAMPLE,
    SAMPLED,
    TEXT,
    call_tool,
    complete_call,
    get_only_finding,
    list_tools,
    make_tool,
    send_request,
    send_server_request,
    start_conversation,
)

AUDIO = {"type": "audio", "data": "", "mimeType": "audio/wav"}
LINK = {"type": "resource_link", "uri": "file:///a", "name": "a"}
HANDSHAKE_AND_STATELESS = pytest.mark.parametrize("revision", ["2025-11-25", STATELESS_REVISION])


def make_image_block(data):
    return {"type": "image", "data": data, "mimeType": "image/png"}


def make_form(field):
    return FORM | {"requestedSchema": {"type": "object", "properties": {"age": field}}}


@pytest.mark.parametrize(
    ("response", "expected_text"),
    [
        ({"content": [TEXT, {"type": "text", "text": 5}]}, "result.content[1].text is 5; expected string."),
        ({"content": [{"type": "image", "data": ""}]}, 'result.content[0] lacks "mimeType".'),
        ({"content": [{"text": "a"}]}, 'result.content[0] lacks "type".'),
        ({"content": ["a"]}, 'result.content[0] is "a"; expected object.'),
        (
            {"content": [{"type": "video"}]},
            'is "video"; expected "text", "image", "audio", "resource_link" or "resource".',
        ),
        ({"content": [{"type": "resource", "resource": {"uri": "a:b"}}]}, 'resource lacks "text" or "blob".'),
        ({"content": [TEXT | {"annotations": {"priority": 2}}]}, "annotations.priority is 2; expected at most 1"),
        ({"isError": None}, "result.isError is null; expected boolean."),
        ({"isError": "false"}, 'result.isError is "false"; expected boolean.'),
    ],
)
@HANDSHAKE_AND_STATELESS
def test_invalid_result_is_reported_with_path(revision, response, expected_text):
    finding = get_only_finding(call_tool(start_conversation(revision), **response))
    assert (finding.rule.id, finding.party) == ("result-schema-invalid", "server")
    assert expected_text in finding.message


@pytest.mark.parametrize("revision", REVISIONS)
@pytest.mark.parametrize(("block", "first_revision"), [(AUDIO, "2025-03-26"), (LINK, "2025-06-18")])
def test_content_type_is_legal_from_its_first_revision(revision, block, first_revision):
    expected = {} if revision >= first_revision else {"result-schema-invalid": "server"}
    assert call_tool(start_conversation(revision), content=[block]).get_findings() == expected


def test_field_from_newer_revision_is_not_validated():
    assert (
        list_tools(start_conversation("2025-03-26"), make_tool(title=None, outputSchema=None, icons=3)).get_findings()
        == {}
    )


@pytest.mark.parametrize(
    "unusual_members", [b'"text": "half \\ud83d"', b'"text": "", "annotations": {"priority": 1.0}']
)
def test_lone_surrogate_and_float_integer_are_valid(unusual_members):
    conversation = start_conversation()
    send_request(conversation, "tools/call", id=1, name="a").json(
        b'{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text",%s}]}}' % unusual_members
    )
    assert conversation.get_findings() == {}


@HANDSHAKE_AND_STATELESS
@pytest.mark.parametrize("params", [{}, {"name": "a", "arguments": None}, {"name": "a", "arguments": "{}"}])
def test_invalid_params_are_reported(revision, params):
    conversation = start_conversation(revision)
    send_request(conversation, "tools/call", **params)
    assert conversation.get_findings() == {"params-schema-invalid": "client"}


def test_message_from_wrong_party_is_reported():
    conversation = start_conversation()
    conversation.get().stream(event(notification("initialized")))
    assert conversation.get_findings() == {"params-schema-invalid": "server"}


def test_unknown_methods_and_fields_are_legal():
    conversation = complete_call(start_conversation(), "vendor/thing", {"tools": 3}, cursor=4)
    assert call_tool(conversation, vendor=None).get_findings() == {}
    assert conversation.has_passed("params-schema-invalid")


@pytest.mark.parametrize("field", [{"type": "object"}, {"type": "string", "enum": [1]}, {"type": "array"}])
def test_form_with_non_primitive_field_is_reported(field):
    assert send_server_request(start_conversation(), "elicitation/create", make_form(field)).get_findings() == {
        "params-schema-invalid": "server"
    }


@pytest.mark.parametrize(("data", "is_valid"), [({"elicitations": []}, True), ({}, False)])
def test_error_data_must_match_schema_of_code(data, is_valid):
    conversation = start_conversation()
    send_request(conversation, "tools/call", id=1, name="a").json(error(1, -32042, data=data))
    assert conversation.get_findings() == ({} if is_valid else {"result-schema-invalid": "server"})


@pytest.mark.parametrize(
    ("data", "severity"),
    [
        ("", None),
        ("aGk=", None),
        ("aGk", "advice"),
        ("aGVs\r\nbG8=\n", "advice"),
        ("data:image/png;base64,aGk=", "error"),
        ("a-_k", "error"),
        ("aG=k", "error"),
        ("aGVsb", "error"),
    ],
)
def test_invalid_base64_has_severity_of_its_error(data, severity):
    findings = call_tool(start_conversation(), content=[make_image_block(data)]).stop()
    assert [(finding.rule.id, finding.severity) for finding in findings] == (
        [("binary-not-base64", severity)] if severity else []
    )


@HANDSHAKE_AND_STATELESS
def test_invalid_base64_in_blob_or_sampling_is_reported(revision):
    blob_conversation = complete_call(
        start_conversation(revision), "resources/read", {"contents": [{"uri": "a:b", "blob": "?"}]}, uri="a:b"
    )
    request_conversation = send_server_request(
        start_conversation(revision),
        "sampling/createMessage",
        SAMPLE | {"messages": [{"role": "user", "content": make_image_block("?")}]},
    )
    result_conversation = send_server_request(
        start_conversation(revision), "sampling/createMessage", SAMPLE, SAMPLED | {"content": make_image_block("?")}
    )
    assert blob_conversation.get_findings() == request_conversation.get_findings() == {"binary-not-base64": "server"}
    assert result_conversation.get_findings() == {"binary-not-base64": "client"}


@pytest.mark.parametrize(
    ("uri", "severity"),
    [("my+app:a%20b?c=[1]", None), ("/a/b", "error"), ("file:///a b", "error"), ("a:5%", "error"), ("a:é", "advice")],
)
def test_invalid_listed_uri_echoed_by_client_is_attributed_to_server(uri, severity):
    conversation = complete_call(start_conversation(), "resources/list", {"resources": [{"uri": uri, "name": "a"}]})
    findings = complete_call(conversation, "resources/read", {"contents": []}, uri=uri).stop()
    assert [(finding.rule.id, finding.party, finding.severity) for finding in findings] == (
        [("uri-invalid", "server", severity)] if severity else []
    )


def test_invalid_uri_echoed_by_server_is_attributed_to_client():
    conversation = complete_call(
        start_conversation(), "resources/read", {"contents": [{"uri": "a b", "text": ""}]}, uri="a b"
    )
    assert conversation.get_findings() == {"uri-invalid": "client"}


TUPLE_SCHEMA = {"type": "object", "properties": {"a": {"items": [{}]}}}


@HANDSHAKE_AND_STATELESS
@pytest.mark.parametrize("schema", [TUPLE_SCHEMA, {"type": "object", "properties": {"a": {"type": "str"}}}])
def test_invalid_tool_schema_is_reported_with_path(revision, schema):
    finding = get_only_finding(list_tools(start_conversation(revision), make_tool(inputSchema=schema)))
    assert finding.rule.id == "embedded-schema-invalid"
    assert "inputSchema.properties.a." in finding.message


@pytest.mark.parametrize(
    ("revision", "schema"),
    [
        ("2025-06-18", TUPLE_SCHEMA),
        (STATELESS_REVISION, TUPLE_SCHEMA | {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "(?<x"}),
        (STATELESS_REVISION, TUPLE_SCHEMA | {"$schema": "https://dialect.test/own"}),
        ("2025-11-25", {"type": "object", "x-own": 1, "properties": {"a": True}}),
    ],
)
def test_other_dialects_and_unknown_keywords_are_legal(revision, schema):
    assert list_tools(start_conversation(revision), make_tool(inputSchema=schema)).get_findings() == {}


@HANDSHAKE_AND_STATELESS
def test_invalid_form_schema_is_reported(revision):
    conversation = send_server_request(
        start_conversation(revision), "elicitation/create", make_form({"type": "string", "minLength": -1})
    )
    assert conversation.get_findings() == {"embedded-schema-invalid": "server"}


@HANDSHAKE_AND_STATELESS
@pytest.mark.parametrize(
    ("response", "is_valid"),
    [
        ({"action": "accept", "content": {"age": "ten"}}, False),
        ({"action": "accept", "content": {"age": 9.5}}, True),
        ({"action": "accept"}, True),
        ({"action": "decline", "content": {"age": "ten"}}, True),
    ],
)
def test_accepted_form_content_must_match_requested_schema(revision, response, is_valid):
    conversation = send_server_request(start_conversation(revision), "elicitation/create", FORM, response)
    assert conversation.get_findings() == ({} if is_valid else {"elicitation-content-mismatch": "client"})


def test_rule_discovery_imports_no_validator():
    code = "import sys, mcp_audit.rules.registry as r; r.load_built_in_rules(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"mcp_types", "jsonschema_rs", "pydantic"} & set(loaded)


KEYS = """content type text image resource uri tools name inputSchema outputSchema properties x-mcp-header $ref # task
taskId status working resultType input_required inputRequests inputResponses requestState method params mode url
messages roots cursor nextCursor notifications _meta requestId elicitation/create sampling/createMessage 007"""
KEY_STRINGS = st.sampled_from(KEYS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | KEY_STRINGS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEY_STRINGS, inner, max_size=4),
    max_leaves=12,
)
OBJECTS = st.dictionaries(KEY_STRINGS, VALUES, max_size=5)


@settings(max_examples=25)
@given(st.sampled_from(REVISIONS[2:]), OBJECTS, OBJECTS)
def test_no_rule_raises_on_arbitrary_members(revision, params, response):
    conversation = start_conversation(revision) if revision != STATELESS_REVISION else Conversation(STATELESS_REVISION)
    for id, method in enumerate(sorted(METHODS - {"initialize"}), 1):
        message = request(id, method) | {"params": params}
        http_response = conversation.http("POST", message)
        http_response.stream(event(message), event({"jsonrpc": "2.0", "method": method, "params": response}))
        http_response.send(event(json.dumps(result(id, response)).encode())).end()
        conversation.http("POST", result(id, response))
    conversation.wait(5).stop()
    assert conversation.audit.internal_errors == {}
