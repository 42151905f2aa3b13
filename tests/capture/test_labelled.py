"""Each storage format of the labelled traffic gives the same verdicts, or a subset if it holds less data."""

import json

import pytest

from mcp_audit.capture.har import observe_har
from support.capturing import (
    LABELLED_HAR_FILES,
    TRAFFIC_DIRECTORY,
    check_files,
    get_verdicts,
    invoke_cli,
    record_observations,
    requires_traffic,
    split_chunks,
)

pytestmark = requires_traffic
parametrize_har_files = pytest.mark.parametrize("har", LABELLED_HAR_FILES, ids=lambda path: path.stem)


@parametrize_har_files
def test_recording_and_export_give_same_verdicts_as_live_audit(har, tmp_path):
    live = record_observations(split_chunks(observe_har(har, har.read_bytes()), 97), tmp_path / "r.jsonl")
    assert get_verdicts(check_files(tmp_path / "r.jsonl")) == get_verdicts(live) == get_verdicts(check_files(har))
    assert invoke_cli("export", tmp_path / "r.jsonl", "-o", tmp_path / "r.har").exit_code == 0
    assert get_verdicts(check_files(tmp_path / "r.har")) == get_verdicts(live)


@parametrize_har_files
@pytest.mark.parametrize("omitted_data", ["times", "stream bodies", "all bodies"])
def test_har_with_omitted_data_gives_no_new_finding(har, omitted_data, tmp_path):
    content = json.loads(har.read_bytes())
    for entry in content["log"]["entries"]:
        entry.pop("_chunks", None)
        entry.pop("_end", None)
        if entry["response"]["status"] < 400:  # only `_fault` distinguishes an injected 404 from the server's
            entry.pop("_fault", None)
        body = entry["response"]["content"]
        if omitted_data == "all bodies" or (
            omitted_data == "stream bodies" and "event-stream" in body.get("mimeType", "")
        ):
            body.pop("text", None)
    (tmp_path / "reduced.har").write_text(json.dumps(content))
    full_findings, reduced_findings = (get_verdicts(check_files(path))[0] for path in (har, tmp_path / "reduced.har"))
    assert {finding[:2] for finding in reduced_findings} <= {finding[:2] for finding in full_findings}


def test_merging_files_from_different_times_gives_no_new_finding():
    separate_findings = {
        finding[:2]
        for har in LABELLED_HAR_FILES
        if har.parent.name == "real"
        for finding in get_verdicts(check_files(har))[0]
    }
    merged_findings = get_verdicts(check_files(*TRAFFIC_DIRECTORY.glob("real/*.har")))[0]
    assert {finding[:2] for finding in merged_findings} <= separate_findings


@pytest.mark.parametrize("transcript", sorted(TRAFFIC_DIRECTORY.glob("stdio/*.jsonl")), ids=lambda path: path.stem)
def test_stdio_transcript_is_fully_read_without_violations(transcript):
    audit = check_files(transcript)
    assert audit.tracker.calls.message_count == len(transcript.read_bytes().splitlines())
    assert [finding for finding in get_verdicts(audit)[0] if finding[2] != "advice"] == []
