"""The sample recordings give the results that their README lists."""

import json
import re

import pytest

from support.capturing import invoke_cli
from support.processes import ROOT
from support.stdio_process import check_recordings

RECORDINGS_DIRECTORY = ROOT / "recordings"
README_ROWS = re.findall(
    r"^\| `(\S+)` \|.*?\|(.*?)\|(.*?)\|$", (RECORDINGS_DIRECTORY / "README.md").read_text(), re.MULTILINE
)


def test_readme_lists_every_recording():
    assert sorted(row[0] for row in README_ROWS) == sorted(path.name for path in RECORDINGS_DIRECTORY.glob("*.jsonl"))


@pytest.mark.parametrize(("name", "findings", "outcomes"), README_ROWS, ids=[row[0] for row in README_ROWS])
def test_recording_gives_documented_findings_and_outcomes(name, findings, outcomes):
    report = check_recordings(RECORDINGS_DIRECTORY / name)
    assert report["totals"]["calls"] >= 3
    assert [finding["rule"] for finding in report["findings"]] == re.findall("`(.*?)`", findings)
    assert [fault["outcome"] for fault in report["faults"]] == re.findall("`(.*?)`", outcomes)
    assert not re.search(r"/(?:home|Users|tmp|work|root)/|site-packages", (RECORDINGS_DIRECTORY / name).read_text())


def test_merged_stdio_recordings_give_no_key_note():
    report = check_recordings(*RECORDINGS_DIRECTORY.glob("stdio-*.jsonl"))
    assert (report["totals"]["sessions"], report["notes"]) == (2, [])


def test_configured_baseline_is_created_and_suppresses_only_known_findings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mcp-audit.toml").write_text('baseline = "known.json"')
    clean, faulty = RECORDINGS_DIRECTORY / "stdio-clean.jsonl", RECORDINGS_DIRECTORY / "stdio-banner.jsonl"
    missing = invoke_cli("check", clean)
    assert (missing.exit_code, "make one with --write-baseline known.json" in missing.output) == (2, True)
    assert invoke_cli("check", clean, "--report", "known.json").exit_code == 0
    assert invoke_cli("check", faulty).exit_code == 1
    assert invoke_cli("check", faulty, "--report", "known.json", "--fail-on", "never").exit_code == 0
    assert invoke_cli("check", faulty).exit_code == 0


@pytest.mark.parametrize("text", [None, '{"jsonrpc":\xa0"2.0"}'])
def test_first_request_with_unreadable_body_is_counted_as_unaudited(tmp_path, text):
    path = tmp_path / "traffic.har"
    invoke_cli("export", RECORDINGS_DIRECTORY / "http-clean.jsonl", "-o", path)
    har = json.loads(path.read_text())
    har["log"]["entries"][0]["request"]["postData"]["text"] = text
    path.write_text(json.dumps(har))
    report = check_recordings(path)
    assert (report["findings"], report["unaudited"]) == ([], {"request-unclassified": 1})
