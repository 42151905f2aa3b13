"""`mcp-audit sweep` as a user runs it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.origin import Origin
from support.processes import MCP_AUDIT, Process, find_free_port, run_cli, wait_until

CLIENT = [sys.executable, str(Path(__file__).with_name("plain_client.py")), "{url}"]
TOKEN = "tk-5f1c9e07b3d2a846"
SINGLE_CUT_ARGUMENTS = "--scenario", "cut-half-open"


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    with Origin(tmp_path_factory.mktemp("origin")) as server:
        yield server


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_short_deadlines():
    Path("short.toml").write_text("[deadlines]\nreconnect = 2\nsilence = 0.5\n")
    return "--config", "short.toml"


def run_sweep(url, behavior, *arguments):
    completed = run_cli("sweep", url, "--format", "json", *arguments, "--", *CLIENT, behavior)
    assert "Traceback" not in completed.stderr
    return completed, json.loads(completed.stdout)


def get_verdicts(report):
    return [(cell["outcome"], cell["party"], cell["failed"]) for cell in report["faults"]]


def count_runs():
    return len(Path("runs").read_text().split())


def has_exited(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class DestructiveOrigin(Origin):
    async def _send_response(self, scope, headers, body, send):
        if b"tools/list" not in body:
            return await super()._send_response(scope, headers, body, send)
        tool = {"name": "work", "inputSchema": {"type": "object"}, "annotations": {"destructiveHint": True}}
        response = {"jsonrpc": "2.0", "id": json.loads(body)["id"], "result": {"tools": [tool]}}
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        return await send({"type": "http.response.body", "body": json.dumps(response).encode()})


def test_repeated_destructive_call_fails_sweep(tmp_path):
    with DestructiveOrigin(tmp_path) as server:
        completed = run_cli("sweep", server.url, "--scenario", "lose-response,status-503", "--", *CLIENT, "repeats")
    rows = [line.split() for line in completed.stdout.splitlines()]
    assert ["lose-response", "EXECUTED-TWICE"] in rows
    assert ["status-503", "recovered"] in rows
    assert "FAILED: recovery failed after 1 of 2 faults (1 executed twice)" in completed.stdout
    assert completed.returncode == 1


def test_require_recovery_fails_gave_up_cell(origin):
    completed, report = run_sweep(origin.url, "fails", "--scenario", "lose-response", "--require-recovery")
    assert (completed.returncode, get_verdicts(report)) == (1, [("gave-up", None, True)])
    assert "--require-recovery" in report["faults"][0]["repeat"]


def test_resuming_client_recovers_from_every_cut(origin):
    selection = "--scenario", "cut-after,cut-mid-event,lose-response,reframe-sse"
    completed, report = run_sweep(
        origin.url, "resumes", *selection, "--report", "sweep.html", "--record", "traffic.jsonl"
    )
    assert [(cell["scenario"], cell["target"], cell["fault"], cell["outcome"]) for cell in report["faults"]] == [
        ("cut-after 1", "work", "cut:tool=work,nth=2,after=1", "recovered"),
        ("cut-after 2", "work", "cut:tool=work,nth=2,after=2", "recovered"),
        ("cut-after 3", "work", "cut:tool=work,nth=2,after=3", "recovered"),
        ("cut-mid-event", "work", "cut:tool=work,nth=2,at=mid-event,after=1", "recovered"),
        ("lose-response", "work", "lose-response:tool=work,nth=2", "gave-up"),
        ("reframe-sse", "odd, name", "reframe:method=tools/call,nth=3,as=sse", "recovered"),
    ]
    assert (completed.returncode, report["findings"], count_runs()) == (0, [], 7)
    assert completed.stderr.index("6 more runs") < completed.stderr.index("[1/6] cut-after 1 on work: recovered")
    assert "cut-mid-event" in Path("sweep.html").read_text()
    repeated = json.loads(run_cli("check", "traffic-05.jsonl", "--format", "json").stdout)
    assert get_verdicts(repeated) == get_verdicts(report)[4:5]


def test_hung_process_tree_is_killed_and_repeat_command_reproduces_hang(origin, monkeypatch):
    monkeypatch.setenv("API_TOKEN", TOKEN)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    arguments = (
        *SINGLE_CUT_ARGUMENTS,
        *write_short_deadlines(),
        "--no-fast",
        "--report",
        "sweep.json",
        "--",
        *CLIENT,
        "hangs",
        "it's\n$x",
        TOKEN,
    )
    completed = run_cli("sweep", f"{origin.url}?key={TOKEN}", *arguments)
    report = json.loads(Path("sweep.json").read_text())
    assert (completed.returncode, get_verdicts(report)) == (1, [("silent", "client", True)])
    wait_until(lambda: has_exited(Path("child").read_text()))
    assert TOKEN not in completed.stdout + completed.stderr + json.dumps(report)
    repeat = report["faults"][0]["repeat"]
    assert f"$ {repeat}\n" in completed.stdout and "--no-fast" in repeat
    repeated = subprocess.run(["bash", "-c", repeat.replace(" -- ", " --format json -- ", 1)], capture_output=True)
    assert (repeated.returncode, get_verdicts(json.loads(repeated.stdout))) == (1, get_verdicts(report))


def test_hang_after_response_is_silent(origin):
    completed, report = run_sweep(origin.url, "hangs-after-resume", *SINGLE_CUT_ARGUMENTS, *write_short_deadlines())
    assert (completed.returncode, get_verdicts(report)) == (1, [("silent", None, True)])


@pytest.mark.parametrize(("behavior", "outcome"), [("slow", "recovered"), ("slow-exit", "gave-up")])
def test_slow_client_is_not_reported_as_hung(origin, behavior, outcome):
    completed, report = run_sweep(origin.url, behavior, *SINGLE_CUT_ARGUMENTS)
    assert (completed.returncode, report["faults"][0]["outcome"]) == (0, outcome)


def test_pending_tool_call_extends_idle_timeout(origin):
    origin.release.clear()
    del origin.requests[:]
    with Process(
        *MCP_AUDIT, "sweep", origin.url, *SINGLE_CUT_ARGUMENTS, *write_short_deadlines(), "--", *CLIENT, "slow-tool"
    ) as process:
        wait_until(lambda: any("last-event-id" in headers for _, headers, _ in origin.requests))
        time.sleep(3)
        origin.release.set()
        assert process.wait() == 0, process.output
    assert "cut-half-open on work: recovered" in process.output


def test_sigint_prints_partial_matrix(origin):
    selection = "--scenario", "cut-after-headers,reframe-sse", "--call", "odd, name", "--call", "work"
    script = 'if [ "$(wc -l < runs)" = 2 ]; then echo $$ > child; exec sleep 100; fi; exec "$@" fails'
    with Process(*MCP_AUDIT, "sweep", origin.url, *selection, "--", "sh", "-c", script, "sh", *CLIENT) as process:
        pid = wait_until(lambda: Path("child").exists() and Path("child").read_text())
        assert process.stop() == 2
    assert has_exited(pid)
    assert "Recovery matrix" in process.output
    assert process.output.splitlines()[-1].endswith("1 gave up; no findings; incomplete: interrupted after 1 of 3 runs")


def test_dry_run_runs_command_once(origin):
    completed, report = run_sweep(origin.url, "resumes", "--dry-run", "--skip", "reframe-*")
    assert (completed.returncode, count_runs(), report["faults"]) == (2, 1, [])
    assert {"check": "poll on work", "reason": "poll:tool=work,nth=2"} in report["skipped"]


def test_consecutive_failures_before_fault_stop_sweep(origin):
    completed, report = run_sweep(origin.url, "once")
    assert (completed.returncode, count_runs()) == (2, 3)
    assert "fails before any fault" in report["incomplete"]
    assert get_verdicts(report) == [("not-triggered", None, False)] * 2


def test_failed_baseline_run_stops_sweep(monkeypatch):
    monkeypatch.setenv("API_TOKEN", TOKEN)
    completed, report = run_sweep(f"http://127.0.0.1:{find_free_port()}/mcp", "resumes")
    assert (completed.returncode, count_runs()) == (2, 1)
    assert "exited with status 1 with no fault armed" in report["incomplete"]
    assert "no response; my token is masked-" in completed.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--scenario", "cutt", "--", "true"), "there is no scenario called 'cutt'"),
        (("--", "no-such-program"), "cannot run no-such-program"),
        (("--", "true"), "no MCP traffic was seen"),
        ((), "then -- and the client's command"),
    ],
)
def test_invalid_arguments_exit_2_with_cause(origin, arguments, message):
    completed = run_cli("sweep", origin.url, *arguments)
    assert completed.returncode == 2
    assert message in completed.stdout + completed.stderr


def test_manual_lists_every_scenario():
    listed = json.loads(run_cli("sweep", "--list", "--format", "json").stdout)
    manual = (Path(__file__).parents[3] / "docs" / "sweep.md").read_text()
    assert len(listed) > 20
    assert [row for row in listed if f"| `{row['scenario']}` | {row['summary']}" not in manual] == []
