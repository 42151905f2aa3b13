"""Requirements of the spec's feature pages, each with a violation and similar legal traffic."""

import pytest

from support.conversation import (
    SESSION,
    STATELESS_REVISION,
    Conversation,
    call,
    error,
    event,
    notification,
    prime,
    request,
    result,
    to_stateless,
)
from support.features import (
    FORM,
    complete_call,
    get_only_finding,
    list_tools,
    make_tool,
    send_request,
    send_server_request,
    start_conversation,
)

PREFIX = "io.modelcontextprotocol/"
RELATED_TASK = {"_meta": {PREFIX + "related-task": {"taskId": "t"}}}
TASK_SERVER = {"tools": {}, "tasks": {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}}
TASK = {"taskId": "t", "ttl": None, "createdAt": "2027-01-01T00:00:00Z", "lastUpdatedAt": "2027-01-01T00:00:00Z"}


def start_stateless_conversation():
    return list_tools(start_conversation(STATELESS_REVISION), make_tool())


def test_late_subscription_acknowledgement_is_legal():
    conversation = start_stateless_conversation()
    http_response = send_request(conversation, "subscriptions/listen", id=90, notifications={}).stream()
    conversation.wait(20)
    meta = {PREFIX + "subscriptionId": 90}
    http_response.send(event(notification("subscriptions/acknowledged", notifications={}, _meta=meta)))
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(("is_announced", "expected"), [(True, {}), (False, {"list-change-unannounced": "server"})])
def test_list_change_is_reported_only_if_its_notification_never_arrives(is_announced, expected):
    conversation = start_conversation("2025-06-18", server={"tools": {"listChanged": True}})
    stream = conversation.get().stream()
    list_tools(list_tools(conversation.wait(1), make_tool("a")), make_tool("b")).wait(5)
    if is_announced:
        stream.send(event(notification("tools/list_changed")))
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("response", "status", "is_reported"),
    [
        (to_stateless(result(90, {})), 200, False),
        (error(90, -32601), 404, False),
        (error(90, -32601), 200, True),
        (error(90, -32603, "Unknown method"), 200, True),
    ],
)
def test_removed_method_needs_404_only_if_it_is_not_implemented(response, status, is_reported):
    conversation = start_stateless_conversation()
    send_request(conversation, "ping", id=90).json(response, status)
    assert ("unknown-method-not-404" in conversation.get_findings()) == is_reported


def test_tool_error_forwarded_by_tasks_result_is_legal():
    conversation = start_conversation(server=TASK_SERVER)
    send_request(conversation, "tasks/result", id=90, taskId="t").json(error(90, -32603, "Unknown method: frobnicate"))
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("status", ["cancelled", "completed", "failed"])
def test_successful_task_cancellation_must_return_status_cancelled(status):
    findings = complete_call(
        start_conversation(server=TASK_SERVER), "tasks/cancel", TASK | {"status": status}, taskId="t"
    ).get_findings()
    assert findings == ({} if status == "cancelled" else {"task-operation-wrong-reply": "server"})


@pytest.mark.parametrize(("cursor", "expected"), [("next", {}), ("other", {"cursor-not-issued": "client"})])
def test_task_list_cursor_must_have_been_issued(cursor, expected):
    conversation = complete_call(
        start_conversation(server=TASK_SERVER), "tasks/list", {"tasks": [], "nextCursor": "next"}
    )
    assert complete_call(conversation, "tasks/list", {"tasks": []}, cursor=cursor).get_findings() == expected


@pytest.mark.parametrize(
    ("request_meta", "result_meta", "party"),
    [(RELATED_TASK, RELATED_TASK, None), ({}, {}, "server"), (RELATED_TASK, {}, "client")],
)
def test_task_elicitation_and_its_result_must_name_task(request_meta, result_meta, party):
    conversation = start_conversation(server=TASK_SERVER)
    elicitation = request(7, "elicitation/create", **FORM, **request_meta)
    send_request(conversation, "tasks/result", taskId="t").stream(prime("a"), event(elicitation))
    conversation.post(result(7, {"action": "decline"} | result_meta)).status(202)
    assert conversation.get_findings() == ({"related-task-meta-missing": party} if party else {})


@pytest.mark.parametrize(
    ("scenario", "is_reported"),
    [
        ("other user", True),
        ("concurrent", True),
        ("reconnected", False),
        ("token refreshed", False),
        ("same ID", False),
    ],
)
def test_elicitation_completion_in_another_session_is_reported_only_for_another_client(scenario, is_reported):
    capabilities = {"elicitation": {"url": {}}}
    elicitation = {"mode": "url", "elicitationId": "e", "url": "https://example.com/", "message": "Log in"}
    url_required = error(90, -32042, data={"elicitations": [elicitation]})
    first = start_conversation(client=capabilities)
    first.post(call(90), {"authorization": "Bearer first"}).json(url_required)
    if scenario == "token refreshed":
        first.delete({"authorization": "Bearer first"}).status(204)
    second = first.add_client().handshake(client=capabilities)
    headers = {"authorization": "Bearer first" if scenario in ("concurrent", "reconnected") else "Bearer second"}
    if scenario == "concurrent":
        complete_call(first, "ping", {})
    if scenario == "same ID":
        second.post(call(90), headers).json(url_required)
    second.get(headers=headers).stream(event(notification("elicitation/complete", elicitationId="e")))
    assert ("elicitation-complete-unknown-id" in first.get_findings()) == is_reported


@pytest.mark.parametrize("is_leaked", [True, False])
def test_log_on_get_stream_must_not_contain_token_of_pending_call(is_leaked):
    token = "Zk3v9Qx7Lm2Rt8Wb5Yc1Hd6N"
    conversation = start_conversation("2025-06-18")
    stream = conversation.get(headers={"authorization": "Bearer Ap4s8Df2Gh6Jk0Lq3We7Rt1Y"}).stream()
    conversation.post(call(90), {"authorization": f"Bearer {token}"})
    stream.send(event(notification("message", level="info", data=token if is_leaked else "started")))
    assert ("log-leaks-credential" in conversation.get_findings()) == is_leaked


@pytest.mark.parametrize(
    ("reference", "siblings", "is_dangling"),
    [
        ("#/$defs/Node", {}, True),
        ("#node", {}, True),
        ("#/$defs/Node", {"$defs": {"Node": {"items": {"$ref": "#/$defs/Leaf"}}}}, True),
        ("#/$defs/Node", {"$defs": {"Node": {"items": {"$ref": "#/$defs/Node"}}}}, False),
        ("#/$defs/a~1b%20c", {"$defs": {"a/b c": True}}, False),
        ("#node", {"$defs": {"Node": {"$anchor": "node"}}}, False),
        ("#", {"default": {"$ref": "#/absent"}}, False),
        ("https://example.com/schema#/absent", {}, False),
        ("#/$defs/A", {"$defs": {"A": {"$id": "urn:a", "$ref": "#/$defs/B", "$defs": {"B": {}}}}}, False),
    ],
)
def test_local_reference_in_tool_schema_must_resolve(reference, siblings, is_dangling):
    schema = {"type": "object", "properties": {"root": {"$ref": reference}}} | siblings
    findings = list_tools(start_conversation(), make_tool(outputSchema=schema)).get_findings()
    assert findings == ({"embedded-schema-invalid": "server"} if is_dangling else {})


@pytest.mark.parametrize(
    ("count", "expected"),
    [("one", {"tool-error-as-protocol-error": "server", "tool-arguments-mismatch": "client"}), (1, {})],
)
def test_protocol_error_for_argument_of_wrong_type_is_reported(count, expected):
    conversation = list_tools(
        start_conversation(), make_tool(inputSchema={"type": "object", "properties": {"count": {"type": "integer"}}})
    )
    conversation.post(call(90, count=count)).json(error(90, -32602))
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("revision", "code", "is_reported"),
    [("2025-11-25", -32603, True), ("2025-11-25", -32602, False), ("2024-11-05", -32603, False)],
)
def test_completion_for_unknown_prompt_needs_invalid_params(revision, code, is_reported):
    conversation = start_conversation(revision)
    params = {"ref": {"type": "ref/prompt", "name": "a"}, "argument": {"name": "b", "value": ""}}
    send_request(conversation, "completion/complete", id=90, **params).json(error(90, code, "Unknown prompt: a"))
    assert ("invalid-params-wrong-error" in conversation.get_findings()) == is_reported


@pytest.mark.parametrize(
    ("level", "response", "is_reported"),
    [
        ("loud", to_stateless(result(90)), True),
        ("loud", error(90, -32602), False),
        ("info", to_stateless(result(90)), False),
    ],
)
def test_request_with_unknown_log_level_must_be_rejected(level, response, is_reported):
    conversation = start_stateless_conversation()
    send_request(conversation, "tools/call", id=90, name="work", _meta={PREFIX + "logLevel": level}).json(response)
    assert ("invalid-params-wrong-error" in conversation.get_findings()) == is_reported


@pytest.mark.parametrize("offered_version", [STATELESS_REVISION, "2025-11-25"])
def test_initialize_must_not_negotiate_stateless_revision(offered_version):
    conversation = Conversation()
    peer = {"name": "peer", "version": "1"}
    initialize = request(0, "initialize", protocolVersion=STATELESS_REVISION, capabilities={}, clientInfo=peer)
    http_response = conversation.post(initialize, {"mcp-session-id": None, "mcp-protocol-version": None})
    http_response.json(result(0, {"protocolVersion": offered_version, "capabilities": {}, "serverInfo": peer}))
    assert ("version-negotiation-wrong" in conversation.get_findings()) == (offered_version == STATELESS_REVISION)


@pytest.mark.parametrize("session_id", [SESSION, None])
def test_session_that_negotiated_stateless_revision_has_one_finding(session_id):
    conversation = Conversation(STATELESS_REVISION)
    conversation.session = session_id
    conversation.handshake().post(call(1), {"mcp-method": None, "mcp-name": None}).json(result(1))
    assert conversation.get_findings() == {"version-negotiation-wrong": "server"}


@pytest.mark.parametrize(
    ("method", "params", "message", "page"),
    [
        ("resources/read", {"uri": "file:///a"}, "Resource not found", "resources"),
        ("prompts/get", {"name": "a"}, "Unknown prompt", "prompts"),
    ],
)
def test_wrong_error_links_to_method_page_in_its_revision(method, params, message, page):
    conversation = start_conversation("2025-06-18")
    send_request(conversation, method, id=90, **params).json(error(90, -32603, message))
    assert get_only_finding(conversation).spec.endswith(f"/2025-06-18/server/{page}#error-handling")


@pytest.mark.parametrize(
    ("message", "rule_id"),
    [
        (notification("message", level="info", data="started"), "log-not-requested"),
        (request(7, "roots/list"), "server-sent-request"),
    ],
)
@pytest.mark.parametrize("is_stateless", [True, False])
def test_server_message_finding_is_withdrawn_if_late_response_shows_earlier_revision(message, rule_id, is_stateless):
    conversation = start_conversation(STATELESS_REVISION)
    http_response = send_request(conversation, "tools/call", id=90, name="work").stream(event(message))
    conversation.wait(10)
    http_response.send(event(to_stateless(result(90)) if is_stateless else result(90))).end()
    assert conversation.get_findings() == ({rule_id: "server"} if is_stateless else {})


def test_removed_method_served_to_probe_is_advice():
    conversation = start_stateless_conversation()
    conversation.post(to_stateless(request(90, "ping")), intent="odd").json(to_stateless(result(90, {})))
    assert [finding.severity for finding in conversation.stop() if finding.rule.id == "unknown-method-not-404"] == [
        "advice"
    ]


@pytest.mark.parametrize(("is_announced", "expected"), [(True, {}), (False, {"roots-change-unannounced": "client"})])
def test_roots_change_is_reported_only_if_its_notification_never_arrives(is_announced, expected):
    conversation = start_conversation(client={"roots": {"listChanged": True}})
    for uri in ("file:///a", "file:///b"):
        send_server_request(conversation, "roots/list", {}, {"roots": [{"uri": uri}]})
    conversation.wait(5)
    if is_announced:
        conversation.post(notification("roots/list_changed")).status(202)
    assert conversation.get_findings() == expected
