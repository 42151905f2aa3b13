"""`run` and `sweep` on a stdio server that crashes."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from mcp_audit.exercise.sweep.call_profiler import CallProfile
from mcp_audit.exercise.sweep.plan import make_plan
from mcp_audit.exercise.sweep.stdio_scenarios import ALL_SCENARIOS, STDIO_SCENARIOS
from mcp_audit.transports.stdio.fault_validation import validate_stdio_fault
from support.processes import get_comparable_results, run_cli
from support.stdio_process import QUICK_SERVER, check_recordings

SERVER = shlex.join(QUICK_SERVER)
CLIENT = [sys.executable, "-S", Path(QUICK_SERVER[-1]).with_name("restarting_client.py")]


def plan_sweep(scenarios, *, is_stdio):
    profile = CallProfile("echo", "tools/call", "tool=echo", 1, is_stdio=is_stdio, event_numbers=range(1, 3))
    return make_plan({"echo": profile}, scenarios, ())


def test_stdio_plan_has_valid_faults_and_skips_http_scenarios():
    plan = plan_sweep(ALL_SCENARIOS, is_stdio=True)
    for cell in plan.cells:
        validate_stdio_fault(*cell.faults)
    assert {"crash-after-progress 2", "hang", "lose-response", "reframe-crlf"} < {cell.scenario for cell in plan.cells}
    assert plan.skipped["status-503"] == "it needs an HTTP server"


def test_http_plan_lists_stdio_scenario_only_if_selected():
    assert "hang" not in plan_sweep(ALL_SCENARIOS, is_stdio=False).skipped
    assert plan_sweep(STDIO_SCENARIOS, is_stdio=False).skipped["hang"] == "it needs a stdio server"


def test_repeat_command_and_recording_give_outcome_of_sweep(tmp_path):
    options = "--scenario=lose-response,crash-after-response", "--format=json"
    completed = run_cli("sweep", "--server", SERVER, *options, "--", *CLIENT, "retry", "{command}")
    cells = {cell["scenario"]: cell for cell in json.loads(completed.stdout)["faults"]}
    outcomes = {name: cell["outcome"] for name, cell in cells.items()}
    assert outcomes == {"lose-response": "executed-twice", "crash-after-response": "recovered"}
    recording = tmp_path / "traffic.jsonl"
    _, command, *arguments = shlex.split(cells["lose-response"]["repeat"])
    live = json.loads(run_cli(command, "--format=json", "--record", recording, *arguments).stdout)
    assert [fault["outcome"] for fault in live["faults"]] == ["executed-twice"]
    assert get_comparable_results(check_recordings(recording)) == get_comparable_results(live)
    options = "--scenario=exit-before-response", "--call=echo", "--format=json"
    completed = run_cli("sweep", "--mock", recording, *options, "--", *CLIENT, "restart", "{command}")
    [cell] = json.loads(completed.stdout)["faults"]
    assert cell["outcome"] == "gave-up" and "restarted the server" in cell["detail"] and "--mock" in cell["repeat"]


def test_client_that_hangs_after_crash_fails():
    options = "--fault=cut:tool=echo", "--timeout=3", "--format=json"
    completed = run_cli("run", "--server", SERVER, *options, "--", *CLIENT, "hang", "{command}")
    [fault] = json.loads(completed.stdout)["faults"]
    assert (completed.returncode, fault["outcome"], fault["failed"]) == (1, "silent", True)


@pytest.mark.parametrize("command", ["stdio", "run"])
def test_crash_has_masked_stderr_as_evidence_and_client_gets_it_unmasked(tmp_path, command):
    secret, report, recording = "q7Lm2-xPw94-zzR1", tmp_path / "report.json", tmp_path / "traffic.jsonl"
    server = ["sh", "-c", 'read line; echo "cannot use $ACME_LICENSE" >&2; exit 3']
    target = ["--", *server] if command == "stdio" else ["--server", shlex.join(server), "--", "{command}"]
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}) + "\n"
    read_end, write_end = os.pipe()
    with os.fdopen(read_end) as stdin, os.fdopen(write_end, "w", buffering=1) as writer:
        writer.write(line)
        environment = os.environ | {"ACME_LICENSE": secret}
        completed = run_cli(command, "--report", report, "--record", recording, *target, stdin=stdin, env=environment)
    assert f"cannot use {secret}\n" in completed.stderr
    for text in (report.read_text(), recording.read_text(), json.dumps(check_recordings(recording))):
        assert "cannot use masked-" in text and secret not in text


@pytest.mark.parametrize("option", ["--server", "--mock"])
def test_oauth_without_url_is_usage_error(option):
    completed = run_cli("run", "--oauth", option, __file__, "--", "true")
    assert completed.returncode == 2 and f"--oauth applies to a URL, not to {option}" in completed.stderr
