import gzip
import os
import resource
import signal
import stat
import subprocess
import sys
import zlib

import pytest

from mcp_audit.audit.factory import create_audit
from mcp_audit.capture.files import read_observations
from mcp_audit.capture.recording import Recorder
from mcp_audit.config.limits import Limits
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.observations.types import CommandExit, Gap, Request, StdioChunk, Stop, Tick
from support.capturing import check_files, get_verdicts, invoke_cli, read_rows, record_observations, split_chunks
from support.conversation import Conversation, call, encode, event, prime, progress, result


@pytest.fixture
def path(tmp_path):
    return tmp_path / "traffic.jsonl"


def build_reused_id_conversation(call_count=1):
    conversation = Conversation(session=None).handshake()
    for id in range(1, call_count + 1):
        conversation.post(call(id)).stream(prime(f"e{id}"), event(result(id), id=f"e{id}")).end()
    return conversation


def test_every_observation_type_round_trips(path):
    conversation = Conversation(session=None)
    response = conversation.post(call(2), intent="unknown-method").fault("garble", "alters")
    for view in ("sent", "handed"):
        response.head(200, {"content-type": "text/event-stream"}, view).send(b"data: \xff\n\n", view=view).end(
            view=view
        )
    conversation.feed(Gap, conversation.post(call(3)).exchange, "unseen")
    conversation.feed(Request, 99, "POST", conversation.url, {"mcp-method": "\ud800"}, None)
    conversation.process("started", "server").stdin(call(1))
    conversation.feed(StdioChunk, 0, "server", encode(result(1)) + b"\n", "handed")
    conversation.feed(CommandExit, None)
    conversation.feed(Stop)
    record_observations(conversation.observations, path, stop=False)
    assert list(read_observations([path])) == conversation.observations
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("newline", [b"\n", b"\r", b"\r\n"])
def test_event_is_recorded_with_its_last_chunk(path, newline):
    conversation = Conversation().handshake()
    conversation.post(call(1)).stream((prime("a") + event(result(1), id="b")).replace(b"\n", newline)).end()
    observations = list(split_chunks(conversation.observations, 1))
    record_observations(observations, path)
    chunk_rows = [
        row for row in read_rows(path) if row["type"] == "data" and row["exchange"] == 3 and row.get("size") != 0
    ]
    assert {row.get("size", len(row["data"])) for row in chunk_rows} == {1}
    first_index = next(index for index, row in enumerate(chunk_rows) if row["data"])
    assert first_index + 1 == len(b"id: a" + newline + b"data:" + newline) + 1


def test_oversized_messages_are_unaudited_live_and_recorded(path):
    conversation, limits = Conversation().handshake(), Limits(message_bytes=1000)
    oversized_result = result(1, {"content": [{"type": "text", "text": "x" * 400_000}]})
    conversation.post(call(1)).stream(prime("a"), event(oversized_result), event(result(9), id="a")).end()
    conversation.post(call(2)).json(oversized_result)
    live = record_observations(split_chunks(conversation.observations, 5000), path, limits=limits)
    replayed = check_files(path, limits=limits)
    assert (get_verdicts(replayed), replayed.context.unaudited) == (get_verdicts(live), live.context.unaudited)
    assert live.context.unaudited.total() == 2


def test_existing_or_unwritable_recording_path_is_rejected(path):
    path.write_text("mine")
    with pytest.raises(UserError, match="exists already"):
        record_observations([], path)
    assert path.read_text() == "mine"
    with pytest.raises(UserError, match=r"cannot record .* No such file"):
        record_observations([], path.parent / "nowhere" / "r.jsonl")


def test_flushed_observations_are_readable_after_sigkill(path):
    script = f"""
import os
from mcp_audit.capture.recording import Recorder
from mcp_audit.config.settings import Settings
from support.conversation import *
conversation = Conversation()
recorder = Recorder(conversation.audit, Settings(record={str(path)!r}), print)
conversation.handshake().post(call(1)).stream(prime("a"), event(result(1), id="a"))
recorder.flush()
os.kill(os.getpid(), 9)
"""
    run = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert run.returncode == -signal.SIGKILL
    with path.open("ab") as file:
        file.write('{"type":"data","data":"é'.encode()[:-1])
    audit = check_files(path)
    assert "event-id-reused" in {finding.rule.id for finding in audit.findings.get_active_findings()}
    assert any("ends in the middle of line" in note for note in audit.context.notes)


def test_ticks_preserve_idle_time_without_stop_line(path):
    conversation = Conversation()
    recorder = Recorder(conversation.audit, Settings(record=path), pytest.fail)
    conversation.handshake().post(call(1)).stream(prime("a")).cut()
    for _ in range(1000):
        conversation.wait(1)
        recorder.flush()
    assert get_verdicts(check_files(path)) == get_verdicts(conversation.audit)
    assert get_verdicts(conversation.audit)[1] == [("silent", "client", True)]
    assert sum(isinstance(observation, Tick) for observation in read_observations([path])) < 100
    recorder.close()


def test_full_disk_stops_recording_with_one_warning(path):
    conversation, warnings = build_reused_id_conversation(20), []
    audit = create_audit(Settings())
    recorder = Recorder(audit, Settings(record=path), warnings.append)
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, original_limits[1]))
    try:
        for observation in conversation.observations:
            audit.feed(observation)
        recorder.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert warnings == [f"recording to {path} has stopped: File too large"]
    assert get_verdicts(audit) == get_verdicts(conversation.audit)
    assert check_files(path).tracker.exchange_count > 2


def test_rotated_parts_give_same_verdicts_as_live_audit(path):
    live = record_observations(build_reused_id_conversation(40).observations, path, rotate_bytes=2000)
    parts = sorted(path.parent.iterdir())
    assert len(parts) > 10
    assert max(part.stat().st_size for part in parts) <= 2000
    parts[3].write_bytes(gzip.compress(parts[3].read_bytes()))
    assert get_verdicts(check_files(*parts, path)) == get_verdicts(live)
    with pytest.raises(UserError, match="part 2 of this recording was not given"):
        check_files(path, path.with_name("traffic.3.jsonl"))
    assert "is part 3" in check_files(path.with_name("traffic.3.jsonl")).context.notes[0]
    path.unlink()
    with pytest.raises(UserError, match="exists already"):
        record_observations([], path, rotate_bytes=2000)


@pytest.mark.parametrize("key", ["shared", ""])
def test_replica_recordings_are_merged_by_timestamp(tmp_path, monkeypatch, key):
    monkeypatch.setenv("MCP_AUDIT_KEY", key)
    first_replica, second_replica = Conversation().handshake(), Conversation()
    second_replica.wait(1).post(call(2)).stream(event(result(2), id="a")).end()
    first_replica.wait(0.5).post(call(1)).stream(prime("a"), event(result(1), id="b")).end()
    first_replica.wait(2).post(call(3)).json(result(3))
    paths = [tmp_path / "one.jsonl", tmp_path / "two.jsonl"]
    for conversation, path in zip((first_replica, second_replica), paths, strict=True):
        record_observations(conversation.observations, path)
    requests = [observation for observation in read_observations(paths) if isinstance(observation, Request)]
    assert len({observation.exchange_id for observation in requests}) == 5
    assert requests == sorted(requests, key=lambda observation: observation.t)
    audit = check_files(*paths)
    assert ("event-id-reused" in {finding.rule.id for finding in audit.findings.get_active_findings()}) == bool(key)
    assert any("MCP_AUDIT_KEY" in note for note in audit.context.notes) != bool(key)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{oops", "not valid JSON"),
        (b'{"type":"gap","reason":"\xff"}', "not valid UTF-8"),
        (b"[]", 'its "type" is none of'),
        (b'{"type":"tick"}', "t: field required"),
        (b'{"type":"tick","t":"noon"}', "t: input should be a valid number"),
        (b'{"type":"tick","t":1e999}', "t: "),
        (b'{"type":"end","t":1,"exchange":1,"by":"me","clean":true}', "by: input should be 'server'"),
        (b'{"type":"head","t":1.0,"exchange":1,"status":200,"headers":{"a":1}}', ""),
    ],
)
def test_invalid_line_error_gives_line_number_and_cause(path, line, cause):
    record_observations(build_reused_id_conversation().observations, path)
    lines = path.read_bytes().splitlines()
    path.write_bytes(b"\n".join([*lines[:4], line, *lines[4:], b""]))
    completed = invoke_cli("check", path)
    assert completed.exit_code == 2
    assert f"{path}: line 5: {cause}" in completed.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b"hello", "the file is not a recording, a HAR"),
        (b'{"mcp_audit_recording":2}\n', "line 1: the format is not version 1"),
        (b'{"log": {"entries": [\n{', "line 2, column 2: not valid JSON"),
        (b'{"findings": []}', "JSON, but not HAR"),
        (b'{"log": {"entries": [{}]}}', "log.entries[0].request: Field required"),
        (b"\x1f\x8bnot gzip at all", "the gzip data is corrupt"),
        (b"120:4:type", "flow 1: truncated"),
    ],
)
def test_invalid_file_error_gives_path_and_cause(path, content, cause):
    path.write_bytes(content)
    completed = invoke_cli("check", path)
    assert completed.exit_code == 2
    assert f"{path}: {cause}" in completed.stderr


def test_failed_export_leaves_no_file(path):
    record_observations(Conversation().process("started", "server").stdin(call(1)).observations, path)
    completed = invoke_cli("export", path, "-o", path.with_suffix(".har"))
    assert (completed.exit_code, path.with_suffix(".har").exists()) == (2, False)
    assert "cannot hold stdio" in completed.stderr
    assert "exists already" in invoke_cli("export", path, "-o", path).stderr
    assert path.exists()


@pytest.mark.parametrize(
    ("value", "ending"),
    [
        ({"text": "use Zq8xK2mP9vL4 HERE", "token": "Zq8xK2mP9vL4"}, "gap"),
        ({"credentials": {"db": "Zq8xK2mP9vL4", "other": "HERE"}}, "break"),
        ({"credentials": ["Zq8xK2mP9vL4HERE"]}, "break"),
        ({"text": "postgres://bob:Zq8xK2mP9vL4HERE@db/x"}, "break"),
    ],
)
def test_secret_in_truncated_message_is_not_recorded(path, value, ending):
    conversation = Conversation().handshake()
    response = conversation.post(call(1)).stream(event(result(1, value)).partition(b"HERE")[0])
    conversation.feed(Gap, response.exchange, "no room") if ending == "gap" else response.end(clean=False)
    record_observations(conversation.observations, path)
    assert "Zq8xK2mP9vL4" not in path.read_text()


@pytest.mark.parametrize(("growth", "is_audited"), [(2, False), (200, True)])
def test_growth_limit_determines_whether_compressed_stream_is_audited(path, growth, is_audited):
    conversation, limits = Conversation().handshake(), Limits(message_bytes=1000, growth=growth)
    response, compressor = (
        conversation.post(call(1, token="t")).stream(headers={"content-encoding": "gzip"}),
        zlib.compressobj(),
    )
    for chunk in [prime("a"), *(event(progress("t", step)) for step in range(100)), event(result(9))]:
        response.send(compressor.compress(chunk) + compressor.flush(zlib.Z_SYNC_FLUSH))
    response.end()
    for audit in (
        record_observations(conversation.observations, path, limits=limits),
        check_files(path, limits=limits),
    ):
        rule_ids = {finding.rule.id for finding in audit.findings.get_active_findings()}
        assert ("response-id-unknown" in rule_ids, not audit.context.unaudited) == (is_audited, is_audited)
