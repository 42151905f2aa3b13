import pytest

from support.conversation import error, event, notification
from support.features import TEXT, call_tool, complete_call, list_tools, make_tool, send_request, start_conversation

TASK_CAPABILITIES = {"tools": {}, "tasks": {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}}
TASK_RESULT = {"content": [TEXT], "_meta": {"io.modelcontextprotocol/related-task": {"taskId": "t"}}}


def make_task_state(status="working", second=0):
    times = {"createdAt": "2026-01-01T00:00:00Z", "lastUpdatedAt": f"2026-01-01T00:00:0{second}Z"}
    return {"taskId": "t", "status": status, "ttl": None, "pollInterval": 1000.5, **times}


def list_task_tool(support="optional", server=TASK_CAPABILITIES, **fields):
    return list_tools(
        start_conversation(server=server),
        make_tool(**fields, **({"execution": {"taskSupport": support}} if support else {})),
    )


def start_task(conversation, response=None, **fields):
    return complete_call(
        conversation, "tools/call", response or {"task": make_task_state()}, name="work", task={}, **fields
    )


def poll_task(conversation, status="working", delay_seconds=1):
    return complete_call(conversation.wait(delay_seconds), "tasks/get", make_task_state(status), taskId="t")


def test_complete_task_lifecycle_gives_no_finding():
    conversation = poll_task(poll_task(start_task(list_task_tool("required"))), "completed")
    assert (
        poll_task(complete_call(conversation, "tasks/result", TASK_RESULT, taskId="t"), "completed").get_findings()
        == {}
    )


@pytest.mark.parametrize("setup", [{"support": None}, {"support": "forbidden"}, {"server": {"tools": {}}}])
def test_task_call_without_task_support_is_reported(setup):
    assert start_task(list_task_tool(**setup), {"content": []}).get_findings() == {"task-support-ignored": "client"}


@pytest.mark.parametrize("code", [-32601, -32600])
def test_plain_call_of_task_only_tool_is_reported(code):
    conversation = list_task_tool("required")
    send_request(conversation, "tools/call", id=99, name="work").json(error(99, code))
    assert [(finding.rule.id, finding.party) for finding in conversation.stop()] == [("task-support-ignored", "client")]


def test_serving_plain_call_of_task_only_tool_is_reported():
    findings = {(finding.rule.id, finding.party) for finding in call_tool(list_task_tool("required")).stop()}
    assert findings == {("task-support-ignored", "client"), ("task-support-ignored", "server")}
    assert (
        call_tool(list_task_tool("required", {"tools": {}})).get_findings()
        == call_tool(list_task_tool()).get_findings()
        == {}
    )


@pytest.mark.parametrize("response", [{"content": []}, {"task": make_task_state("completed")}])
def test_new_task_without_working_status_is_reported(response):
    assert start_task(list_task_tool(), response).get_findings() == {"task-creation-invalid": "server"}


def test_reused_task_id_is_reported():
    assert start_task(start_task(list_task_tool())).get_findings() == {"task-creation-invalid": "server"}


def test_change_of_terminal_status_is_reported():
    assert poll_task(poll_task(start_task(list_task_tool()), "cancelled"), "completed").get_findings() == {
        "task-left-terminal-state": "server"
    }


@pytest.mark.parametrize(("second", "expected"), [(0, {}), (5, {"task-left-terminal-state": "server"})])
def test_status_notification_after_terminal_status_is_reported_only_if_newer(second, expected):
    conversation = poll_task(start_task(list_task_tool()), "completed")
    conversation.get().stream(event(notification("tasks/status", **make_task_state(second=second))))
    assert conversation.get_findings() == expected


def test_result_before_terminal_status_is_reported():
    conversation = complete_call(start_task(list_task_tool()), "tasks/result", TASK_RESULT, taskId="t")
    assert poll_task(conversation).get_findings() == {"task-result-early": "server"}


def test_stale_status_in_overlapping_poll_is_legal():
    conversation = start_task(list_task_tool())
    pending_poll = send_request(conversation, "tasks/get", taskId="t")
    complete_call(poll_task(conversation, "completed"), "tasks/result", TASK_RESULT, taskId="t")
    pending_poll.json({"jsonrpc": "2.0", "id": pending_poll.id, "result": make_task_state()})
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("overrides", "rule_id"),
    [
        ({"_meta": {}}, "related-task-meta-missing"),
        ({"content": None}, "result-schema-invalid"),
        ({"structuredContent": {}}, "structured-content-mismatch"),
    ],
)
def test_task_result_is_validated_as_result_of_its_call(overrides, rule_id):
    conversation = start_task(list_task_tool(outputSchema={"type": "object", "required": ["a"]}))
    complete_call(conversation, "tasks/result", TASK_RESULT | {"structuredContent": {"a": 1}} | overrides, taskId="t")
    assert conversation.get_findings() == {rule_id: "server"}


@pytest.mark.parametrize(("delay_seconds", "expected"), [(0, {}), (5, {"task-cancelled-by-notification": "client"})])
def test_task_cancellation_by_notification_is_reported_after_race_window(delay_seconds, expected):
    conversation = start_task(list_task_tool(), id=99).wait(delay_seconds)
    conversation.post(notification("cancelled", requestId=99)).status(202)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("intervals", "status", "expected"),
    [
        ([0.1] * 4, "working", {"task-poll-too-fast": "client"}),
        ([0.9] * 4, "working", {}),
        ([0, 0, 1, 0, 0], "working", {}),
        ([0] * 4, "input_required", {}),
    ],
)
def test_repeated_polls_faster_than_interval_are_reported(intervals, status, expected):
    conversation = start_task(list_task_tool())
    for interval in intervals:
        poll_task(conversation, status, interval)
    assert conversation.get_findings() == expected
