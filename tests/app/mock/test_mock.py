"""The mock's matching, and its behaviour on the wire."""

import asyncio
import json
import subprocess
import time

import httpx
import pytest

from mcp_audit.app.mock.http_server import serve_http
from mcp_audit.app.mock.loader import load_mock
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.pytest_plugin.proxy import AuditProxy
from support.capturing import record_observations
from support.conversation import Conversation, call, event, initialize, notification, prime, progress, result
from support.processes import DEMO_CLIENT, MCP_AUDIT, ROOT, Process, run_cli

TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"


def make_result(id, text):
    return result(id, {"content": [{"type": "text", "text": text}]})


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    conversation = Conversation().handshake()
    for id, (arguments, text) in enumerate([({"n": 1}, "first"), ({"n": 1}, "second"), ({"key": TOKEN}, "keyed")], 1):
        conversation.post(call(id, **arguments)).json(make_result(id, text))
    response = conversation.post(call(9, "slow", token="old")).stream(prime("a"), event(progress("old", 1), "b"))
    conversation.wait(0.3)
    response.send(event(make_result(9, "done"), "c")).end()
    record_observations(conversation.observations, path := tmp_path_factory.mktemp("mock") / "traffic.jsonl")
    return path


def run_client(capture, interact, is_paced=False):
    async def connect_client():
        with serve_http(load_mock(capture, None, is_paced, Settings())) as url:
            async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
                client.headers["mcp-session-id"] = (await client.post("", json=initialize())).headers["mcp-session-id"]
                await client.post("", json=notification("initialized"))
                return await interact(client)

    return asyncio.run(connect_client())


def send_calls(capture, *calls, **options):
    async def post_calls(client):
        return [await client.post("", json=message) for message in calls]

    return run_client(capture, post_calls, **options)


def get_text(response):
    return response.json()["result"]["content"][0]["text"]


def test_equal_calls_get_recorded_results_in_order_and_then_the_last(capture):
    responses = send_calls(capture, call("a", n=1), call("b", n=1.0, token="t"), call("c", n=1))
    assert list(map(get_text, responses)) == ["first", "second", "second"] and responses[0].json()["id"] == "a"


def test_masked_argument_matches_any_value(capture):
    assert get_text(send_calls(capture, call(1, key="another"))[0]) == "keyed"


def test_unmatched_call_gets_error_that_names_nearest_call(capture):
    error = send_calls(capture, call(1, n=2))[0].json()["error"]
    assert error["code"] == -32602 and '{"arguments": {"n": 1}, "name": "work"}' in error["message"]


def test_progress_has_client_token_and_is_omitted_without_one(capture):
    with_token, without_token = send_calls(capture, call(1, "slow", token="new"), call(2, "slow"))
    assert '"progressToken":"new"' in with_token.text and "progress" not in without_token.text


def test_paced_call_takes_recorded_time(capture):
    started_at = time.monotonic()
    assert "done" in send_calls(capture, call(1, "slow"), is_paced=True)[0].text
    assert time.monotonic() - started_at >= 0.3


def test_resume_replays_later_events_only_to_own_session(capture):
    async def resume_stream(client):
        events = (await client.post("", json=call(1, "slow", token="t"))).text.split("\n\n")
        headers = {"last-event-id": events[1].split("\n")[0].removeprefix("id: ")}
        assert (await client.get("", headers=headers)).text == f"{events[2]}\n\n"
        headers["mcp-session-id"] = (await client.post("", json=initialize())).headers["mcp-session-id"]
        return await client.get("", headers=headers)

    assert run_client(capture, resume_stream).status_code == 400


def test_capture_of_several_servers_needs_a_choice(tmp_path):
    conversation = Conversation().handshake()
    conversation.add_client(url="http://other.test/mcp").handshake()
    record_observations(conversation.observations, path := tmp_path / "traffic.jsonl")
    with pytest.raises(UserError, match=r"--recorded-server: .*other\.test"):
        load_mock(path, None, False, Settings())
    assert load_mock(path, "other", False, Settings()).revisions == ["2025-11-25"]


def test_truncated_capture_is_served_with_message(capture, tmp_path, capsys):
    (path := tmp_path / "truncated.jsonl").write_bytes(b"".join(capture.read_bytes().splitlines(True)[:-3])[:-5])
    assert load_mock(path, None, False, Settings()).revisions == ["2025-11-25"]
    assert "without a response cannot be served: 1" in capsys.readouterr().err


def test_fixture_proxy_serves_capture_with_faults():
    with AuditProxy(ROOT / "recordings" / "http-clean.jsonl", "--paced", faults="cut:after=2") as proxy:
        with Process(*DEMO_CLIENT, proxy.url) as client:
            assert client.wait() == 0, client.output
        proxy.assert_recovered()


def test_sweep_runs_against_capture():
    arguments = "--mock", ROOT / "recordings" / "http-clean.jsonl", "--scenario=cut-reset", "--format=json"
    [fault] = json.loads(run_cli("sweep", *arguments, "--", *DEMO_CLIENT, "{url}").stdout)["faults"]
    assert fault["outcome"] == "recovered" and "mcp-audit run --mock " in fault["repeat"]


def test_stdio_mock_applies_fault(capture, tmp_path):
    messages = initialize(), notification("initialized"), call(5, n=1)
    command = [*MCP_AUDIT, "mock", "--stdio", capture, "--fault=duplicate"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as mock:
        responses = []
        for message, response_count in zip(messages, (1, 0, 2), strict=True):
            print(json.dumps(message), file=mock.stdin, flush=True)
            responses += [json.loads(mock.stdout.readline()) for _ in range(response_count)]
    assert responses[1:] == [make_result(5, "first")] * 2
