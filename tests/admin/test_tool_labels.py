"""The `tool` label of the call metrics."""

import pytest

from mcp_audit.admin.telemetry.metrics import AuditCollector
from mcp_audit.admin.telemetry.tool_labels import MAX_TOOL_LABELS, OTHER_TOOL
from support.conversation import Conversation, call, request, result

TOKEN = "t0ken-of-the-user-81d7c2"


@pytest.fixture
def conversation():
    return Conversation().handshake()


@pytest.fixture
def collector(conversation):
    return AuditCollector(conversation.audit, None)


def list_tools(conversation, *names):
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
    conversation.post(request("list", "tools/list")).json(result("list", {"tools": tools}))


def call_tools(conversation, *names):
    for name in names:
        request_id = next(conversation.numbers)
        conversation.post(call(request_id, name), {"authorization": f"Bearer {TOKEN}"}).json(result(request_id))


def get_counts(collector, name, **labels):
    samples = [sample for family in collector.collect() for sample in family.samples]
    return {
        sample.labels["tool"]: sample.value
        for sample in samples
        if sample.name == f"mcp_audit_{name}" and labels.items() <= sample.labels.items()
    }


@pytest.mark.parametrize("metric", ["calls_total", "calls_finished_total", "call_duration_seconds_count"])
def test_only_listed_tool_gets_own_label(conversation, collector, metric):
    list_tools(conversation, "search", "unused")
    call_tools(conversation, "search", "search", "unlisted", None)
    assert get_counts(collector, metric) == {"": 1, "search": 2, OTHER_TOOL: 2}


def test_tool_listed_by_another_server_gets_no_label(conversation, collector):
    list_tools(conversation.add_client(url="http://other.test/mcp").handshake(), "search")
    call_tools(conversation, "search")
    assert get_counts(collector, "calls_total", method="tools/call") == {OTHER_TOOL: 1}


def test_first_called_tools_get_labels_up_to_cap(conversation, collector):
    names = [f"tool-{index}" for index in range(MAX_TOOL_LABELS + 20)]
    list_tools(conversation, *names)
    call_tools(conversation, *reversed(names))
    assert get_counts(collector, "calls_total", method="tools/call") == dict.fromkeys(names[20:], 1) | {OTHER_TOOL: 20}


@pytest.mark.parametrize("name", [f"run-{TOKEN}", "x" * 129, "a\nb", "\ud800", ""])
def test_secret_or_malformed_name_gets_no_label(conversation, collector, name):
    list_tools(conversation, name)
    call_tools(conversation, name)
    conversation.stop()
    assert get_counts(collector, "calls_total", method="tools/call") == {OTHER_TOOL: 1}


def test_call_without_response_is_counted_by_status(conversation, collector):
    list_tools(conversation, "search")
    conversation.post(call(1, "search")).status(503)
    assert get_counts(collector, "calls_finished_total", status="http-error") == {"search": 1}
