"""Recordings of real SDK pairs serve their clients as mocks, and replay clean against their servers."""

import json
import shlex
from contextlib import ExitStack

import pytest

from support.capturing import invoke_cli
from support.peers import get_peer_command, run_server
from support.processes import MCP_AUDIT, Process, run_cli

LONG_TOOL = "trigger-long-running-operation"


@pytest.mark.parametrize(
    ("client", "server"),
    [
        ("client.py", "server.py"),
        ("client.py --auto", "server.py stdio"),
        ("client.mjs 1.32", "server.mjs 1.32 stdio"),
        ("client.mjs 2 --auto", "server.mjs 2 modern"),
    ],
)
def test_recording_serves_as_mock_and_replays_clean(client, server, tmp_path):
    recording, is_stdio = tmp_path / "traffic.jsonl", server.endswith("stdio")
    client_command = *get_peer_command(client), "{command}" if is_stdio else "{url}"
    with ExitStack() as stack:
        if is_stdio:
            run_target, replay_target = (
                ["--server", shlex.join(get_peer_command(server))],
                ["--", *get_peer_command(server)],
            )
        else:
            run_target = replay_target = [stack.enter_context(run_server(*get_peer_command(server)))]
        assert run_cli("run", *run_target, "--record", recording, "--", *client_command).returncode == 0
        rows = json.loads(invoke_cli("calls", recording, "--method=tools/call", "--format=json").stdout)
        allowed = [f"--call={row['tool']}" for row in rows]
        replayed = json.loads(
            run_cli("replay", recording, *allowed, "--by-value", "--format=json", *replay_target).stdout
        )
    assert (replayed["changes"], replayed["skipped"], replayed["verdict"]["status"]) == ([], [], "passed")
    mocked = run_cli("run", "--mock", recording, "--record", tmp_path / "mocked.jsonl", "--", *client_command)
    assert mocked.returncode == 0, mocked.stdout + mocked.stderr
    assert json.loads(invoke_cli("diff", recording, tmp_path / "mocked.jsonl", "--format=json").stdout)["changes"] == []

    scenarios = [
        f"--scenario={row['scenario']}" for row in json.loads(invoke_cli("probe", "--list", "--format=json").stdout)
    ]
    options = "--format=json", "--call", LONG_TOOL, "--args", '{"duration": 0.3, "steps": 3}', *scenarios
    if is_stdio:
        probed = run_cli("probe", *options, "--", *MCP_AUDIT, "mock", "--stdio", recording)
    else:
        with Process(*MCP_AUDIT, "mock", recording, "--port=0") as mock:
            probed = run_cli("probe", *options, mock.expect(r"this URL: (\S+)")[1])
    report = json.loads(probed.stdout)
    findings = {(finding["rule"], finding["severity"]) for finding in report["findings"]}
    # A call with a missing argument is unmatched, so it gets a JSON-RPC error.
    assert {rule for rule, _ in findings} <= {"tool-error-as-protocol-error"} and not report["incomplete"]
    assert "error" not in {severity for _, severity in findings}
