"""`--log-calls`: its lines, and a reader that is too slow for them."""

import json
import sys
import threading

from mcp_audit.app.console import Console
from mcp_audit.app.worker.call_log import CallLog
from support.conversation import SESSION, Conversation, call, result
from support.processes import run_cli

TOKEN = "t0ken-of-the-user-81d7c2"


def test_each_call_is_one_ascii_line_without_payload_or_secret():
    conversation, lines = Conversation().handshake(), []
    call_log = CallLog(conversation.audit, lines.extend)
    response = conversation.post(call(1, "search", query="private-argument"), {"authorization": f"Bearer {TOKEN}"})
    response.json(result(1, {"content": [{"type": "text", "text": "private-result"}], "isError": True}))
    conversation.post(call(2, "a\n\x1b\x9b\u2028b")).stream()
    conversation.stop()
    call_log.flush()
    call_log.flush()
    assert [(line["event"], line["tool"], line["status"]) for line in map(json.loads, lines)] == [
        ("call", "search", "tool-error"),
        ("call", "a\n\x1b\x9b\u2028b", "unanswered"),
    ]
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert [text for text in (TOKEN, SESSION, "private-") if text in "".join(lines)] == []


def test_blocked_output_drops_and_counts_call_lines_but_keeps_warnings():
    is_readable, writes = threading.Event(), []
    console = Console(lambda text: writes.append(is_readable.wait() and text), "json")
    line, line_count = json.dumps({"event": "call", "text": "x" * 400}), 50_000
    for _ in range(line_count // 100):
        console.write_call_lines([line] * 100)
    console.log("the disk is full", "warning")
    is_readable.set()
    console.close()
    events = [json.loads(line) for text in writes for line in text.splitlines()]
    dropped_count = sum(event["count"] for event in events if event["event"] == "calls-dropped")
    assert 0 < dropped_count == line_count - sum(event["event"] == "call" for event in events)
    assert events[-1]["text"] == "the disk is full"
    assert max(map(len, writes)) < 4096


def test_stdio_wrapper_logs_calls_to_stderr_only():
    response = '{"jsonrpc":"2.0","id":1,"result":{}}'
    server = sys.executable, "-c", f"input(); print({response!r})"
    process = run_cli("stdio", "--log-calls", "--", *server, input='{"jsonrpc":"2.0","id":1,"method":"ping"}\n')
    assert process.stdout == response + "\n"
    calls = [json.loads(line) for line in process.stderr.splitlines() if line.startswith("{")]
    assert [line["text"] for line in calls] == ["ping: result"]
