"""What a stdio client receives under each fault."""

import json
import signal

import pytest

from mcp_audit.errors import UserError
from support.stdio_process import StdioClient


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory):
    with StdioClient(tmp_path_factory.mktemp("faults")) as client:
        yield client.initialize()
        assert client.close() == 0
        assert client.get_finding_rule_ids() == []  # injected faults cause no findings


@pytest.fixture
def client(shared_client):
    yield shared_client
    shared_client.send_command("clear")


def summarize_line(line):
    try:
        message = json.loads(line)
    except ValueError:
        return "garbage"
    return message.get("params", {}).get("progress") or message.get("method") or "response"


def read_call_lines(client):
    """Send a call and a ping, and return the lines received before the ping's response."""
    client.call(steps=2)
    ping, lines = client.request("ping"), []
    while f'"id": {ping},'.encode() not in (line := client.read_line()):
        lines.append(line)
    return lines


def get_last_outcome(client):
    return client.send_command("faults")[-1]["outcome"]


@pytest.mark.parametrize(
    ("spec", "received"),
    [
        ("drop", [2, "response"]),
        ("drop:after=1", [1, "response"]),
        ("drop:at=before-response", [1, 2]),
        ("duplicate", [1, 1, 2, "response"]),
        ("duplicate:at=before-response", [1, 2, "response", "response"]),
        ("reorder", [2, 1, "response"]),
        ("corrupt", ["garbage", 2, "response"]),
        ("corrupt:how=utf8,at=before-response", [1, 2, "garbage"]),
        ('inject:message={"jsonrpc":"2.0","method":"surprise"}', ["surprise", 1, 2, "response"]),
        ("lose-response:how=hang", []),
        ("stall", [1, 2]),
        ("drop:tool=other", [1, 2, "response"]),
    ],
)
def test_fault_changes_only_one_call(client, spec, received):
    client.send_command("add", spec)
    assert list(map(summarize_line, read_call_lines(client))) == received
    assert list(map(summarize_line, read_call_lines(client))) == [1, 2, "response"]


def test_rewrite_and_reframe_both_apply(client):
    client.send_command("add", "rewrite:path=result.content.0.text,value=forged")
    client.send_command("add", "reframe:as=crlf")
    lines = read_call_lines(client)
    assert [line[-2:] for line in lines] == [b"\r\n"] * 3
    assert json.loads(lines[-1])["result"]["content"][0]["text"] == "forged"


def test_delay_blocks_only_matching_call(client):
    client.send_command("add", "delay:for=1s")
    first, second = client.call(), client.call()
    assert [client.read()["id"], client.read()["id"]] == [second, first]
    assert get_last_outcome(client) == "recovered"


@pytest.mark.parametrize("spec", ["throttle:bps=300", "reframe:as=split-character"])
def test_fragmented_line_is_not_interleaved(client, spec):
    client.send_command("add", spec)
    slow = client.call()
    first_byte = client.process.stdout.read(1)
    ping = client.request("ping")
    response = json.loads(first_byte + client.read_line())
    assert (response["id"], response["result"]["content"][0]["text"], client.read()["id"]) == (slow, "é ✓", ping)


def test_cancelled_stalled_call_keeps_server_running(client):
    client.send_command("add", "stall:at=first-message,for=1s")
    client.send_command("add", "delay:for=1.1s,tool=other")
    client.send("notifications/cancelled", {"requestId": client.call()})
    later = client.call("other")
    assert client.read()["id"] == later
    assert client.send_command("faults")[-2]["outcome"] == "gave-up"


@pytest.mark.parametrize(
    "spec",
    [
        *("status", "outage", "poll", "expire-session", "strip:ids", "reframe:as=bom", "cut:upstream=keep"),
        *("drop:stream=resume", "drop:session=s1", "drop:method=notifications/progress", "cut:at=request"),
    ],
)
def test_http_only_fault_is_rejected(client, spec):
    with pytest.raises(UserError, match="cannot apply on stdio"):
        client.send_command("add", spec)


@pytest.mark.parametrize(
    ("spec", "received", "status"),
    [
        ("cut:after=1", [1], -signal.SIGKILL),
        ("cut:at=mid-event,after=1,how=end", [1, "garbage"], 0),
        ("lose-response", [], -signal.SIGKILL),
    ],
)
def test_cut_terminates_server(tmp_path, spec, received, status):
    with StdioClient(tmp_path, "--fault", spec) as client:
        client.initialize().call(steps=2)
        assert list(map(summarize_line, client.process.stdout)) == received
        assert client.wait() == status
        report = client.read_final_report()
        assert report["findings"] == []
        assert [(fault["outcome"], fault["failed"]) for fault in report["faults"]] == [("gave-up", False)]


def test_server_exit_delivers_delayed_and_drops_stalled_response(tmp_path):
    (tmp_path / "faults.toml").write_text('fault = ["delay:for=300ms", "stall:nth=2"]')
    with StdioClient(tmp_path, "--config", "faults.toml") as client:
        delayed = client.initialize().call()
        client.call()
        client.process.stdin.close()
        assert [json.loads(line)["id"] for line in client.process.stdout] == [delayed]
        assert (client.wait(), client.get_finding_rule_ids()) == (0, [])


def test_fault_armed_mid_line_keeps_line_intact(tmp_path):
    with StdioClient(tmp_path, "--ui", server=["cat"]) as client:
        client.expect("dashboard: http://127.0.0.1")
        client.write(b'{"jsonrpc":"2.0",')
        assert client.process.stdout.read(17) == b'{"jsonrpc":"2.0",'
        client.send_command("add", "drop")
        client.write(b'"method":"a"}\nunfinished')
        client.process.stdin.close()
        assert client.process.stdout.read() == b'"method":"a"}\nunfinished'
        assert client.wait() == 0
        assert not {"stdout-not-mcp", "stdin-not-mcp"} & set(client.get_finding_rule_ids())
