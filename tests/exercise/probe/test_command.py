import json
from pathlib import Path

import pytest

from support.bugs.server import Server
from support.capturing import invoke_cli


def test_list_without_url_prints_scenarios():
    rows = json.loads(invoke_cli("probe", "--list", "--format", "json").stdout)
    assert [line.split()[0] for line in invoke_cli("probe", "--list").stdout.splitlines()] == [
        row["scenario"] for row in rows
    ]
    assert all(row["summary"] and row["revisions"] for row in rows)


def test_scenario_skip_and_revision_options_filter_runs(run_probe):
    outcome = run_probe(Server(), "--scenario", "resume-*", "--skip", "*-beside-*,*-twice", "--revision", "2025-11-25")
    assert sorted(fault["fault"] for fault in outcome.report["faults"]) == [
        "cut:after=1 (resume-after-first-event, 2025-11-25)",
        "cut:after=1 (resume-after-loss, 2025-11-25)",
    ]
    assert "The server supports 2026-07-28, 2025-11-25, 2025-06-18, 2025-03-26" in outcome.report["notes"][0]


def test_probe_without_applicable_scenario_exits_2(run_probe):
    outcome = run_probe(Server(is_stateless=True), "--scenario", "session-end")
    assert outcome.status == 2
    assert "every scenario was skipped" in outcome.stderr


def test_resume_waits_for_retry_interval(run_probe):
    server = Server(retry=400)
    assert run_probe(server, "--scenario", "resume-after-first-event", "--revision", "2025-11-25").status == 0
    cut, resume = [
        request for request in server.requests if request.method == "tools/list" or "last-event-id" in request.headers
    ][-2:]
    assert (cut.http_method, resume.http_method) == ("POST", "GET")
    assert resume.received_at >= cut.received_at + 0.4


def test_recorded_probe_replays_to_same_verdict(run_probe):
    live = run_probe(Server("resume-refused"), "--record", "probe.jsonl").report
    replayed = json.loads(invoke_cli("check", "probe.jsonl", "--format", "json").stdout)
    assert [(finding["rule"], finding["count"]) for finding in replayed["findings"]] == [("resume-refused", 5)]
    assert [fault["outcome"] for fault in replayed["faults"]] == [fault["outcome"] for fault in live["faults"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--scenario", "nope"], "no scenario called 'nope'"),
        (["--skip", "*"], "leaves no scenario"),
        (["--args", "{}"], "--args needs --call"),
        (["--call", "work", "--args", "{"], "--args is not JSON"),
        (["--call", "work", "--args", "[]"], "must be a JSON object"),
        (["--call", "work", "--args", '{"steps": 1e400}'], "beyond the range of a 64-bit float"),
        (["--call", "work", "--args", "{}"], "work requires 'steps'"),
        (["--call", "nope"], "no tool called 'nope': it has work, wipe"),
        (["--header", "no colon"], "--header number 1"),
        (["--header", "Mcp-Session-Id: 1"], "cannot set Mcp-Session-Id"),
        (["--revision", "2024-11-05"], "does not support 2024-11-05"),
        (["--ca", "missing.pem"], "cannot read missing.pem"),
    ],
)
def test_invalid_option_prints_single_line_error(run_probe, arguments, cause):
    server = Server()
    assert cause in run_probe(server, *arguments).error_line
    assert (server.sessions, server.features.calls) == ({}, [])


@pytest.mark.parametrize(
    "url", ["127.0.0.1/mcp", "ftp://127.0.0.1/", "http://", "http://127.0.0.1:99999", "http://127.0.0.1:x"]
)
def test_invalid_url_prints_single_line_error(run_probe, url):
    assert "like http://127.0.0.1:3001/mcp" in run_probe(url).error_line


def test_manual_lists_every_scenario():
    manual = (Path(__file__).parents[3] / "docs" / "probe.md").read_text()
    rows = json.loads(invoke_cli("probe", "--list", "--format", "json").stdout)
    assert [row["scenario"] for row in rows if f"`{row['scenario']}`" not in manual] == []
