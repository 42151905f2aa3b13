import pytest

from mcp_audit.observations.types import DELIVERED
from support.conversation import STATELESS_REVISION, error, event, notification, request, result
from support.features import (
    FORM,
    SAMPLE,
    SAMPLED,
    TEXT,
    call_tool,
    complete_call,
    list_tools,
    make_tool,
    send_request,
    send_server_request,
    start_conversation,
)

HANDSHAKE_AND_STATELESS = pytest.mark.parametrize("revision", ["2025-11-25", STATELESS_REVISION])
SAMPLING, ELICITATION = "sampling/createMessage", "elicitation/create"
ALL_CLIENT_CAPABILITIES = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}, "context": {}},
    "roots": {"listChanged": True},
}
LIST_CHANGED_CAPABILITY = {"tools": {"listChanged": True}}
TOOL_USE = {"type": "tool_use", "id": "u", "name": "work", "input": {}}
TOOL_RESULT = {"type": "tool_result", "toolUseId": "u", "content": []}


def make_url_elicitation(url="https://login.example.com/"):
    return {"mode": "url", "message": "Sign in", "url": url, "elicitationId": "e"}


def request_client_input(revision, method, params, response=None, client=ALL_CLIENT_CAPABILITIES):
    return send_server_request(start_conversation(revision, client=client), method, params, response, client)


@pytest.mark.parametrize("names", [[""], ["a" * 129], ["a b"], ["a/b"], ["é"], ["a\n"], ["a", "a"]])
def test_invalid_tool_name_is_reported_from_2025_11_25(names):
    assert list_tools(start_conversation(), *map(make_tool, names)).get_findings() == {"tool-name-invalid": "server"}
    earlier_findings = list_tools(start_conversation("2025-06-18"), *map(make_tool, names)).get_findings()
    assert earlier_findings.keys() <= {"tool-schema-unportable"}


def test_valid_tool_names_are_legal():
    assert list_tools(start_conversation(), *map(make_tool, ["a", "A", "b-c_1"])).get_findings() == {}
    findings = list_tools(start_conversation(), *map(make_tool, ["a.b", "a" * 128])).get_findings()
    assert findings == {"tool-schema-unportable": "server"}


def test_structured_content_without_text_block_is_reported():
    assert call_tool(start_conversation(), content=[], structuredContent={}).get_findings() == {
        "structured-content-without-text": "server"
    }
    assert call_tool(start_conversation(), structuredContent={"a": 1}).get_findings() == {}
    assert call_tool(start_conversation(), content=[], structuredContent={}, isError=True).get_findings() == {}


def test_embedded_resource_without_capability_is_reported():
    embedded = [{"type": "resource", "resource": {"uri": "a:b", "text": ""}}]
    expected = {"embedded-resource-without-capability": "server"}
    discovered_conversation = complete_call(
        start_conversation(STATELESS_REVISION),
        "server/discover",
        {"supportedVersions": [STATELESS_REVISION], "capabilities": {"tools": {}}},
    )
    assert call_tool(start_conversation(server={"tools": {}}), content=embedded).get_findings() == expected
    assert call_tool(discovered_conversation, content=embedded).get_findings() == expected
    assert (
        call_tool(start_conversation(), content=embedded).get_findings()
        == call_tool(start_conversation(STATELESS_REVISION), content=embedded).get_findings()
        == {}
    )


@pytest.mark.parametrize(
    ("token", "log_data", "is_leaked"),
    [
        ("tk_4f9a1c7e2b", "got Bearer tk_4f9a1c7e2b", True),
        ("tk_4f9a1c7e2b", "tk_4f9a...", False),
        ("test", "a test", False),
    ],
)
def test_bearer_token_in_log_is_reported_and_masked(token, log_data, is_leaked):
    conversation = start_conversation()
    conversation.get(headers={"authorization": f"Bearer {token}"}).stream(
        event(notification("message", level="info", data=log_data))
    )
    findings = conversation.stop()
    assert [finding.rule.id for finding in findings] == ["log-leaks-credential"] * is_leaked
    assert not any(token in evidence.text for finding in findings for evidence in finding.evidence)


@pytest.mark.parametrize(
    ("server", "has_get_stream", "is_announced", "second_names", "is_violation"),
    [
        (LIST_CHANGED_CAPABILITY, True, False, "ac", True),
        (LIST_CHANGED_CAPABILITY, True, True, "ac", False),
        (LIST_CHANGED_CAPABILITY, False, False, "ac", False),
        (LIST_CHANGED_CAPABILITY, True, False, "ba", False),
        ({"tools": {}}, True, False, "ac", False),
    ],
)
def test_unannounced_list_change_is_reported_if_notification_was_possible(
    server, has_get_stream, is_announced, second_names, is_violation
):
    conversation = start_conversation(server=server)
    get_stream = conversation.get().stream() if has_get_stream else None
    list_tools(list_tools(conversation, *map(make_tool, "ab")), *map(make_tool, second_names))
    if is_announced:
        get_stream.send(event(notification("tools/list_changed")))
    assert conversation.wait(3).get_findings() == ({"list-change-unannounced": "server"} if is_violation else {})


def test_same_tools_in_different_pages_are_not_list_change():
    conversation = start_conversation(server=LIST_CHANGED_CAPABILITY)
    conversation.get().stream()
    complete_call(
        list_tools(conversation, *map(make_tool, "ab")), "tools/list", {"tools": [make_tool("a")], "nextCursor": "n"}
    )
    assert list_tools(conversation, make_tool("b"), cursor="n").wait(3).get_findings() == {}


@pytest.mark.parametrize(("cursor", "expected"), [("", {}), ("2", {"cursor-not-issued": "client"})])
def test_cursor_must_have_been_issued(cursor, expected):
    conversation = complete_call(start_conversation(), "tools/list", {"tools": [], "nextCursor": ""})
    assert list_tools(list_tools(conversation, cursor=cursor), cursor=cursor).get_findings() == expected


def test_cursor_from_other_session_is_reported_only_in_fully_observed_session():
    conversation = complete_call(start_conversation(), "tools/list", {"tools": [], "nextCursor": "n"})
    assert list_tools(conversation.add_client(), cursor="n").get_findings() == {}  # its handshake was not observed
    assert list_tools(start_conversation(STATELESS_REVISION), cursor="n").get_findings() == {}
    other = conversation.add_client("0c9d7a52-61fe-4b38-a7d4-93e5b1f8c260").handshake()
    assert list_tools(other, cursor="n").get_findings() == {"cursor-not-issued": "client"}


@HANDSHAKE_AND_STATELESS
@pytest.mark.parametrize(("uri", "expected"), [("file:///a", {}), ("/a", {"root-uri-not-file": "client"})])
def test_root_without_file_uri_is_reported(revision, uri, expected):
    assert request_client_input(revision, "roots/list", {}, {"roots": [{"uri": uri}]}).get_findings() == expected


@pytest.mark.parametrize(("is_announced", "expected"), [(True, {}), (False, {"roots-change-unannounced": "client"})])
def test_unannounced_roots_change_is_reported(is_announced, expected):
    conversation = request_client_input("2025-11-25", "roots/list", {}, {"roots": []})
    send_server_request(conversation, "roots/list", {}, {"roots": [{"uri": "file:///a"}]})
    if is_announced:
        conversation.post(notification("roots/list_changed")).status(202)
    assert conversation.wait(3).get_findings() == expected


@HANDSHAKE_AND_STATELESS
@pytest.mark.parametrize(
    ("method", "params", "client", "rule_id"),
    [
        (ELICITATION, FORM, {"elicitation": {}}, None),
        (ELICITATION, make_url_elicitation(), {"elicitation": {}}, "client-subfeature-not-declared"),
        (ELICITATION, FORM, {"elicitation": {"url": {}}}, "client-subfeature-not-declared"),
        (SAMPLING, SAMPLE | {"tools": [make_tool()]}, {"sampling": {}}, "client-subfeature-not-declared"),
        (SAMPLING, SAMPLE | {"includeContext": "thisServer"}, {"sampling": {}}, "include-context-not-declared"),
        (SAMPLING, SAMPLE | {"includeContext": "none"}, {"sampling": {}}, None),
        (SAMPLING, SAMPLE | {"includeContext": "allServers", "tools": [make_tool()]}, ALL_CLIENT_CAPABILITIES, None),
    ],
)
def test_undeclared_subfeature_is_reported(revision, method, params, client, rule_id):
    assert request_client_input(revision, method, params, client=client).get_findings() == (
        {rule_id: "server"} if rule_id else {}
    )


@pytest.mark.parametrize(
    ("response", "is_valid"),
    [(error(7, -32602), True), (error(7, -32603), False), (result(7, {"action": "accept"}), False)],
)
def test_injected_elicitation_in_undeclared_mode_needs_invalid_params_error(response, is_valid):
    conversation = start_conversation()
    conversation.get().stream().fault("inject", "alters").head(
        200, {"content-type": "text/event-stream"}, DELIVERED
    ).send(event(request(7, ELICITATION, **make_url_elicitation())), view=DELIVERED)
    conversation.post(response).status(202)
    assert conversation.get_findings() == ({} if is_valid else {"undeclared-subfeature-accepted": "client"})


@HANDSHAKE_AND_STATELESS
@pytest.mark.parametrize(
    ("turns", "is_valid"),
    [
        ([TOOL_USE, TOOL_RESULT], True),
        ([[TOOL_USE, TOOL_USE | {"id": "v"}], [TOOL_RESULT | {"toolUseId": "v"}, TOOL_RESULT]], True),
        ([TOOL_USE], False),
        ([TOOL_USE, TEXT], False),
        ([TOOL_USE, [TOOL_RESULT, TEXT]], False),
        ([[TOOL_USE, TOOL_USE | {"id": "v"}], TOOL_RESULT], False),
    ],
)
def test_each_tool_use_needs_result_in_next_turn(revision, turns, is_valid):
    messages = [{"role": role, "content": turn} for role, turn in zip(("assistant", "user"), turns, strict=False)]
    findings = request_client_input(revision, SAMPLING, SAMPLE | {"messages": messages}).get_findings()
    assert findings == ({} if is_valid else {"sampling-tool-results-unbalanced": "server"})


@HANDSHAKE_AND_STATELESS
@pytest.mark.parametrize(
    ("mode", "content", "stop_reason", "is_valid"),
    [
        ("none", TOOL_USE, "toolUse", False),
        ("required", TEXT, "endTurn", False),
        ("required", TEXT, "maxTokens", True),
        ("required", [TEXT, TOOL_USE], "toolUse", True),
        ("auto", TEXT, "endTurn", True),
    ],
)
def test_sampling_result_must_follow_tool_choice(revision, mode, content, stop_reason, is_valid):
    params = SAMPLE | {"tools": [make_tool()], "toolChoice": {"mode": mode}}
    findings = request_client_input(
        revision, SAMPLING, params, SAMPLED | {"content": content, "stopReason": stop_reason}
    ).get_findings()
    assert findings == ({} if is_valid else {"sampling-tool-choice-ignored": "client"})


@HANDSHAKE_AND_STATELESS
@pytest.mark.parametrize(
    ("params", "is_safe"),
    [
        (make_url_elicitation(), True),
        (make_url_elicitation("http://localhost:3000/"), True),
        (make_url_elicitation("http://192.168.1.4/"), True),
        (make_url_elicitation("http://login.example.com/"), False),
        (FORM | {"message": "Visit https://login.example.com/ and paste the code."}, False),
        (FORM | {"message": "Your site, such as https://example.com"}, True),
        (FORM | {"message": "May I open https://example.com/a?"}, True),
    ],
)
def test_public_http_url_or_link_in_form_is_reported(revision, params, is_safe):
    assert request_client_input(revision, ELICITATION, params).get_findings() == (
        {} if is_safe else {"elicitation-url-unsafe": "server"}
    )


@pytest.mark.parametrize("is_sent_as_error", [True, False])
@pytest.mark.parametrize(("id", "expected"), [("e", {}), ("f", {"elicitation-complete-unknown-id": "server"})])
def test_elicitation_completion_with_unknown_id_is_reported(is_sent_as_error, id, expected):
    conversation = start_conversation(client=ALL_CLIENT_CAPABILITIES)
    if is_sent_as_error:
        send_request(conversation, "tools/call", id=1, name="a").json(
            error(1, -32042, data={"elicitations": [make_url_elicitation()]})
        )
    else:
        send_server_request(conversation, ELICITATION, make_url_elicitation(), {"action": "accept"})
    conversation.get().stream(event(notification("elicitation/complete", elicitationId=id)))
    assert conversation.get_findings() == expected
