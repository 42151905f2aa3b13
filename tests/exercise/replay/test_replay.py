"""Replay: its comparison of results, and what it sends. The server is a mock of another capture."""

import json
from contextlib import contextmanager

import pytest

from mcp_audit.exercise.replay.results import Comparison
from mcp_audit.wire.jsonrpc import Envelope
from support.capturing import invoke_cli, record_observations
from support.conversation import Conversation, call, error, request, result
from support.processes import MCP_AUDIT, Process

TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"


def make_data(**values):
    return result(1, {"content": [], "structuredContent": values})


def make_text(text):
    return result(1, {"content": [{"type": "text", "text": text}]})


@pytest.mark.parametrize(
    ("recorded", "live", "comparison", "expected"),
    [
        (make_data(a=1, b=[{"c": 1}]), make_data(a=2.5, b=[]), Comparison(), []),
        (make_data(a=None), make_data(a={"b": 1}), Comparison(), []),
        (make_data(a=1), make_data(a="1"), Comparison(), [("result-retyped", True)]),
        (make_data(a={"b": {"c": 1}}), make_data(a={}), Comparison(), [("result-field-removed", True)]),
        (make_data(), make_data(a=1), Comparison(), [("result-field-added", False)]),
        (make_text('{"a": 1}'), make_text("{}"), Comparison(), [("result-field-removed", True)]),
        (make_data(), error(1, -32603), Comparison(), [("status-changed", True)]),
        (make_data(), result(1, {"isError": True}), Comparison(), [("status-changed", True)]),
        (error(1, -32603), make_data(), Comparison(), [("status-changed", False)]),
        (make_data(a=[1]), make_data(a=[2]), Comparison(True), [("value-changed", True)]),
        (make_data(a=1), make_data(a=True), Comparison(True), [("value-changed", True)]),
        (make_data(a=[{"t": 1}]), make_data(a=[{"t": 2}]), Comparison(True, ["structuredContent.a.*.t"]), []),
        (make_data(a="masked-0123456789"), make_data(a="secret"), Comparison(True), []),
    ],
)
def test_results_are_compared_by_status_shape_or_value(recorded, live, comparison, expected):
    assert [change[:2] for change in comparison.compare_responses(Envelope(recorded), Envelope(live))] == expected


def write_capture(path, cursor, value):
    conversation, schema = Conversation().handshake(), {"inputSchema": {"type": "object"}}
    reader, writer = {"name": "read", "annotations": {"readOnlyHint": True}} | schema, {"name": "write"} | schema
    conversation.post(request(1, "tools/list")).json(result(1, {"tools": [writer], "nextCursor": cursor}))
    conversation.post(request(2, "tools/list", cursor=cursor)).json(result(2, {"tools": [reader]}))
    for id, message in enumerate([call(3, "read"), call(4, "write"), call(5, "read", token=None, key=TOKEN)], 3):
        conversation.post(message).json(make_data(value=value) | {"id": id})
    record_observations(conversation.observations, path)
    return path


@contextmanager
def serve_capture(path):
    with Process(*MCP_AUDIT, "mock", path, "--port=0") as mock:
        yield mock.expect(r"this URL: (\S+)")[1]
        mock.stop()


@pytest.fixture(scope="module")
def run_replay(tmp_path_factory):
    directory = tmp_path_factory.mktemp("replay")
    old = write_capture(directory / "old.jsonl", "old-cursor", 1)
    with serve_capture(write_capture(directory / "new.jsonl", "new-cursor", "one")) as url:

        def run_command(*options):
            completed = invoke_cli("replay", old, url, "--format=json", "--record", directory / "sent.jsonl", *options)
            sent = (directory / "sent.jsonl").read_text() if completed.stdout else ""
            (directory / "sent.jsonl").unlink(missing_ok=True)
            return completed, sent

        run_command.capture = old
        yield run_command


def test_default_sends_only_read_only_tools_and_no_pseudonym(run_replay):
    completed, sent = run_replay()
    report = json.loads(completed.stdout)
    assert completed.exit_code == 1
    assert [(change["name"], change["kind"]) for change in report["changes"]] == [("read", "result-retyped")]
    assert [skipped["check"] for skipped in report["skipped"]] == ["write (1 call)", "read (1 call)"]
    assert sent.count("tools/call") == 1 and "old-cursor" not in sent


def test_named_tool_is_sent_and_ignored_path_passes(run_replay):
    completed, sent = run_replay("--call=write", "--ignore-path=structuredContent.value")
    assert completed.exit_code == 0 and sent.count("tools/call") == 2


def test_one_call_is_selected_by_its_id(run_replay):
    [row] = json.loads(invoke_cli("calls", run_replay.capture, "--tool=write", "--format=json").stdout)
    completed, sent = run_replay("--id", row["id"])
    assert completed.exit_code == 2 and "every recorded call was skipped" in completed.stdout
    completed, sent = run_replay("--id", row["id"], "--call=write")
    assert completed.exit_code == 1 and sent.count("tools/call") == 1
    assert "has no call 0" in run_replay("--id=0")[0].stderr
