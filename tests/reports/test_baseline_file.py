"""`--write-baseline`, stale entries, and baselined findings in SARIF."""

import json
import shutil

import pytest

from mcp_audit.reports.model import Report
from mcp_audit.reports.output import render_report
from support.capturing import invoke_cli
from support.processes import ROOT

CLEAN, FAULTY, HTTP = (ROOT / "recordings" / f"{name}.jsonl" for name in ("stdio-clean", "stdio-banner", "http-clean"))


@pytest.fixture
def baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mcp-audit.toml").write_text('baseline = "known.json"')
    assert invoke_cli("check", FAULTY, "--write-baseline", "known.json").exit_code == 1
    return tmp_path / "known.json"


def get_report(recording):
    return json.loads(invoke_cli("check", recording, "--format=json").stdout)


def test_written_baseline_has_one_line_per_finding_and_suppresses_it(baseline):
    [entry] = json.loads(baseline.read_text())["findings"]
    assert (list(entry), entry["rule"]) == (["rule", "party", "group"], "stdout-not-mcp")
    assert len(baseline.read_text().splitlines()) == 3
    report = get_report(FAULTY)
    assert (report["verdict"]["status"], report["notes"]) == ("passed", [])


@pytest.mark.parametrize(("recording", "expected"), [(CLEAN, "no longer occur"), (HTTP, "did not check")])
def test_absent_entry_is_named(baseline, recording, expected):
    [note] = get_report(recording)["notes"]
    assert expected in note and "stdout-not-mcp (server" in note


def test_rewritten_baseline_drops_fixed_finding(baseline):
    assert invoke_cli("check", CLEAN, "--write-baseline", baseline).exit_code == 0
    assert invoke_cli("check", FAULTY).exit_code == 1


def test_run_without_traffic_keeps_baseline(baseline, tmp_path):
    content = baseline.read_text()
    (tmp_path / "empty.har").write_text('{"log": {"entries": []}}')
    assert invoke_cli("check", "empty.har", "--write-baseline", baseline).exit_code == 2
    assert baseline.read_text() == content


@pytest.mark.parametrize("path", ["input.jsonl", "mcp-audit.toml", "report.json", "absent/known.json"])
def test_conflicting_baseline_path_is_rejected(baseline, path):
    shutil.copy(FAULTY, "input.jsonl")
    result = invoke_cli("check", "input.jsonl", "--report=report.json", "--write-baseline", path)
    assert result.exit_code == 2 and "cannot write" in result.output


def test_sarif_omits_known_findings_and_has_distinct_stable_line_hashes(baseline):
    report = Report.model_validate(get_report(FAULTY))
    [known] = report.findings

    def get_line_hashes(*updates):
        report.findings = [known, *(known.model_copy(update={"known": False, **update}) for update in updates)]
        results = json.loads(render_report(report, "sarif"))["runs"][0]["results"]
        return [result["partialFingerprints"]["primaryLocationLineHash"] for result in results]

    updates = {"group": "a"}, {"group": "b"}, {"group": "b", "server": "stdio:other"}
    line_hashes = get_line_hashes(*updates)
    assert len(line_hashes) == len(set(line_hashes)) == 3
    assert get_line_hashes(*reversed(updates)) == line_hashes[::-1]
