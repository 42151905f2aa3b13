"""Input files that overlap are read once and completely, or rejected."""

import gzip
import json
from itertools import permutations
from pathlib import Path

import pytest

from mcp_audit.errors import UserError
from support.capturing import check_files, get_verdicts, invoke_cli, record_observations
from support.conversation import Conversation, call, initialize, initialized, notification, result
from support.reporting import add_violations


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record_traffic(**settings):
    record_observations(add_violations(Conversation()).observations, Path("traffic.jsonl"), **settings)
    return Path("traffic.jsonl")


def export_har():
    assert invoke_cli("export", record_traffic(), "-o", "traffic.har").exit_code == 0
    return Path("traffic.har")


def write_transcript():
    messages = [initialize(), initialized(), notification("initialized"), call(1), result(1, {"content": 5})]
    senders = "client", "server", "client", "client", "server"
    rows = (
        {"t": index * 500, "from": sender, "line": json.dumps(message)}
        for index, (sender, message) in enumerate(zip(senders, messages, strict=True))
    )
    Path("transcript.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path("transcript.jsonl")


def get_results(*paths):
    audit = check_files(*paths)
    return get_verdicts(audit), audit.tracker.calls.message_count


@pytest.mark.parametrize("create_file", [record_traffic, export_har, write_transcript])
@pytest.mark.parametrize("fraction", [0.6, 1])
@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_duplicate_or_prefix_copy_does_not_change_results(create_file, fraction, encode):
    path, copy = create_file(), Path("copy")
    copy.write_bytes(encode(path.read_bytes()[: int(path.stat().st_size * fraction)]))
    expected = get_results(path)
    assert expected[0][0]
    assert [get_results(*paths) for paths in permutations([path, copy])] == [expected] * 2


def test_recording_with_edited_copy_is_rejected():
    path = record_traffic()
    Path("edited").write_bytes(path.read_bytes().replace(b"second", b"edited"))
    with pytest.raises(UserError, match=r"traffic.jsonl and edited overlap: both are part 1"):
        check_files(path, Path("edited"))


def test_concatenated_parts_with_duplicate_part_are_rejected():
    parts = [record_traffic(rotate_bytes=2000), Path("traffic.2.jsonl")]
    Path("joined").write_bytes(b"".join(part.read_bytes() for part in parts))
    with pytest.raises(UserError, match="both hold part 2"):
        check_files(Path("joined"), parts[1])


def test_recording_with_its_export_is_rejected():
    with pytest.raises(UserError, match="both hold the same request"):
        check_files(export_har(), Path("traffic.jsonl"))


def test_har_files_with_common_entry_are_rejected():
    har = json.loads(export_har().read_text())
    del har["log"]["entries"][0]
    Path("later.har").write_text(json.dumps(har))
    with pytest.raises(UserError, match="both hold the same request"):
        check_files(Path("traffic.har"), Path("later.har"))
