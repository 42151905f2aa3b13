"""The official extensions of 2026-07-28: tasks and events."""

import pytest

from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    error,
    event,
    notification,
    request,
    result,
    to_stateless,
)
from support.features import (
    FORM,
    TEXT,
    complete_call,
    get_only_finding,
    list_tools,
    make_tool,
    send_request,
    start_conversation,
)

PREFIX = "io.modelcontextprotocol/"
TASKS = {"extensions": {PREFIX + "tasks": {}}}
EVENTS = {"extensions": {PREFIX + "events": {}}}
TASK = {"taskId": "t", "status": "working", "createdAt": "2027-01-01T00:00:00Z", "ttlMs": 60000}
TASK_ROUTING = {"capabilities": TASKS, "headers": {"mcp-name": "t"}, "taskId": "t"}


@pytest.fixture
def conversation():
    capabilities = {"tools": {}, "prompts": {}, "extensions": TASKS["extensions"] | EVENTS["extensions"]}
    return complete_call(
        start_conversation(STATELESS_REVISION),
        "server/discover",
        {"supportedVersions": [STATELESS_REVISION], "capabilities": capabilities},
    )


def make_notification(name, subscription_id=90, **params):
    meta = {} if subscription_id is None else {"_meta": {PREFIX + "subscriptionId": subscription_id}}
    return notification(name, **meta, **params)


def list_event_types(conversation, header="Region"):
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": header}}}
    return complete_call(conversation, "events/list", {"events": [{"name": "alert", "inputSchema": schema}]})


NAMED_REQUESTS = [
    *((f"tasks/{verb}", {"capabilities": TASKS, "taskId": "t"}) for verb in ("get", "update", "cancel")),
    *((f"events/{verb}", {"name": "t"}) for verb in ("poll", "stream", "subscribe", "unsubscribe")),
]


@pytest.mark.parametrize(("method", "params"), NAMED_REQUESTS)
@pytest.mark.parametrize("header", [None, "other"])
def test_rejected_extension_request_with_wrong_name_header_blames_only_client(conversation, method, params, header):
    send_request(conversation, method, id=90, headers={"mcp-name": header}, **params).json(error(90, -32020), 400)
    assert conversation.get_findings() == {"routing-header-wrong": "client"}


@pytest.mark.parametrize(("method", "params"), NAMED_REQUESTS)
def test_rejected_extension_request_with_correct_name_header_blames_server(conversation, method, params):
    send_request(conversation, method, id=90, headers={"mcp-name": "t"}, **params).json(
        error(90, -32020, "Bad Mcp-Name"), 400
    )
    assert conversation.get_findings() == {"valid-header-rejected": "server"}


@pytest.mark.parametrize("method", ["tasks/get", "vendor/fetch"])
def test_header_error_for_undeclared_extension_is_not_attributed(conversation, method):
    send_request(conversation, method, id=90, taskId="t").json(error(90, -32020, "Missing Mcp-Name"), 400)
    assert {"valid-header-rejected", "routing-header-wrong"}.isdisjoint(conversation.get_findings())


@pytest.mark.parametrize(("header", "expected"), [("é", {"header-value-unencoded": "client"}), ("=?base64?w6k=?=", {})])
def test_non_ascii_event_name_needs_base64(conversation, header, expected):
    send_request(conversation, "events/poll", headers={"mcp-name": header}, name="é")
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("header", "expected"), [("eu", {}), (None, {"param-header-wrong": "client"})])
def test_annotated_event_argument_needs_its_header(conversation, header, expected):
    list_event_types(conversation)
    send_request(
        conversation, "events/poll", headers={"mcp-param-region": header}, name="alert", arguments={"region": "eu"}
    )
    assert conversation.get_findings() == expected


def test_header_error_for_unlisted_event_type_is_legal(conversation):
    response = send_request(conversation, "events/poll", id=90, name="alert", arguments={"region": "eu"})
    response.json(error(90, -32020, "Missing Mcp-Param-Region"), 400)
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(("name", "expected"), [("alert", {"invalid-header-tool-called": "client"}), ("other", {})])
def test_event_type_with_invalid_annotation_must_not_be_used(conversation, name, expected):
    send_request(list_event_types(conversation, "not a token"), "events/poll", name=name)
    assert conversation.get_findings() == {"x-mcp-header-invalid": "server"} | expected


@pytest.mark.parametrize(
    ("name", "requested"), [("tasks", {"taskIds": ["t"]}), ("events/list_changed", {"eventsListChanged": True})]
)
@pytest.mark.parametrize(
    ("is_requested", "subscription_id", "expected"),
    [
        (True, 90, {}),
        (True, None, {"subscription-id-wrong": "server"}),
        (False, 90, {"subscription-filter-violated": "server"}),
    ],
)
def test_extension_notification_needs_filter_and_id(
    conversation, name, requested, is_requested, subscription_id, expected
):
    filters = requested if is_requested else {"toolsListChanged": True}
    send_request(conversation, "subscriptions/listen", TASKS, id=90, notifications=filters).stream(
        event(make_notification("subscriptions/acknowledged", notifications=filters)),
        event(make_notification(name, subscription_id, **TASK)),
    )
    assert conversation.get_findings() == expected


@pytest.mark.parametrize("transport", ["http", "stdio"])
@pytest.mark.parametrize("subscription_id", [90, None])
def test_event_stream_notification_needs_subscription_id(conversation, transport, subscription_id):
    active = make_notification("events/active", subscription_id)
    if transport == "http":
        send_request(conversation, "events/stream", id=90, name="alert").stream(event(active))
    else:
        conversation = (
            Conversation(STATELESS_REVISION)
            .process("started", "server")
            .stdin(to_stateless(call(1)))
            .stdout(to_stateless(result(1)))
        )
        conversation.stdin(to_stateless(request(90, "events/stream", name="alert"), EVENTS)).stdout(active)
    assert ("subscription-id-wrong" in conversation.get_findings()) == (subscription_id is None)


@pytest.mark.parametrize(
    ("method", "extension", "result_type", "expected"),
    [
        ("tools/call", "tasks", "task", {}),
        ("tools/call", "ui", "task", {"result-type-invalid": "server"}),
        ("tools/call", "ui", "partial", {"result-type-invalid": "server"}),
        ("prompts/get", "tasks", "task", {"result-type-invalid": "server"}),
    ],
)
def test_task_result_needs_tasks_extension_and_tool_call(conversation, method, extension, result_type, expected):
    capabilities = {"extensions": {PREFIX + extension: {}}}
    complete_call(conversation, method, {"resultType": result_type, **TASK}, name="work", capabilities=capabilities)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("result_type", "url", "expected"),
    [
        ("complete", "https://example.com/", {}),
        ("complete", "http://example.com/", {"elicitation-url-unsafe": "server"}),
        ("input_required", "https://example.com/", {"input-required-on-wrong-method": "server"}),
    ],
)
def test_task_that_requires_input_is_complete_result_with_checked_requests(conversation, result_type, url, expected):
    params = {"mode": "url", "message": FORM["message"], "url": url}
    state = {"status": "input_required", "inputRequests": {"q": {"method": "elicitation/create", "params": params}}}
    complete_call(conversation, "tasks/get", TASK | state | {"resultType": result_type}, **TASK_ROUTING)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("uri", "expected"), [("file:///a", {}), ("/a", {"root-uri-not-file": "client"})])
def test_roots_in_task_update_must_be_file_uris(conversation, uri, expected):
    complete_call(conversation, "tasks/update", {}, inputResponses={"q": {"roots": [{"uri": uri}]}}, **TASK_ROUTING)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("content", "count", "expected"),
    [
        ([TEXT], 1, {}),
        ([TEXT], "one", {"structured-content-mismatch": "server"}),
        ([], 1, {"structured-content-without-text": "server"}),
    ],
)
def test_result_of_completed_task_is_checked_as_tool_result(conversation, content, count, expected):
    list_tools(conversation, make_tool(outputSchema={"type": "object", "properties": {"count": {"type": "integer"}}}))
    complete_call(conversation, "tools/call", {"resultType": "task", **TASK}, name="work", capabilities=TASKS)
    state = {"status": "completed", "result": {"content": content, "structuredContent": {"count": count}}}
    assert complete_call(conversation, "tasks/get", TASK | state, **TASK_ROUTING).get_findings() == expected


@pytest.mark.parametrize(("method", "severity"), [("tasks/get", "error"), ("tasks/update", "warning")])
def test_unknown_task_with_another_error_code_is_reported_at_level_of_its_method(conversation, method, severity):
    send_request(conversation, method, id=90, **TASK_ROUTING).json(error(90, -32603, "Task not found"))
    finding = get_only_finding(conversation)
    assert (finding.rule.id, finding.severity) == ("task-operation-wrong-reply", severity)


def test_invalid_params_for_unknown_task_and_empty_cancel_result_are_legal(conversation):
    send_request(conversation, "tasks/get", id=90, **TASK_ROUTING).json(error(90, -32602, "Task not found"))
    assert complete_call(conversation, "tasks/cancel", {}, id=91, **TASK_ROUTING).get_findings() == {}


@pytest.mark.parametrize(("status", "expected"), [(400, {}), (200, {"missing-capability-error-wrong": "server"})])
def test_missing_capability_error_on_subscription_needs_http_400(conversation, status, expected):
    response = send_request(conversation, "subscriptions/listen", id=90, notifications={"taskIds": ["t"]})
    response.json(error(90, -32021, data={"requiredCapabilities": TASKS}), status)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize("is_id_reused", [False, True])
def test_cancel_notification_is_reported_only_if_it_names_request_of_task(is_id_reused):
    conversation = Conversation(STATELESS_REVISION).process("started", "server").stdin(to_stateless(call(1), TASKS))
    conversation.stdout(to_stateless(result(1, {"resultType": "task", **TASK}))).wait(1)
    if is_id_reused:
        conversation.stdin(to_stateless(call(1, "other")))
    conversation.stdin(notification("cancelled", requestId=1))
    assert ("task-cancelled-by-notification" in conversation.get_findings()) != is_id_reused


def test_task_result_is_not_checked_against_schema_listed_after_its_creation(conversation):
    list_tools(conversation, make_tool())
    complete_call(conversation, "tools/call", {"resultType": "task", **TASK}, name="work", capabilities=TASKS)
    list_tools(conversation, make_tool(outputSchema={"type": "object"}))
    state = {"status": "completed", "result": {"content": [TEXT]}}
    assert complete_call(conversation, "tasks/get", TASK | state, **TASK_ROUTING).get_findings() == {}


@pytest.mark.parametrize(("header", "expected"), [(None, {}), ("other", {"header-mismatch-not-rejected": "server"})])
def test_served_task_request_blames_server_only_if_its_name_header_differs(conversation, header, expected):
    complete_call(conversation, "tasks/get", TASK, capabilities=TASKS, headers={"mcp-name": header}, taskId="t")
    assert conversation.get_findings() == {"routing-header-wrong": "client"} | expected
