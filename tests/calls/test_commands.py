import csv
import io
import json
import re
import stat
from datetime import UTC, datetime

import pytest

from mcp_audit.history import index_builder, index_cache
from mcp_audit.observations import codec
from support.conversation import SESSION, URL, Conversation, call, error, event, progress, result

TOKEN = "tok-4f9a1c77e2b0d35a8c6e91"
PASSWORD = "correct-horse-9731"
OTHER_URL = "http://other.test/mcp"


def write_recording(path, observations, run="run", part=1):
    header = codec.dump_row({codec.HEADER_KEY: 1, "run": run, "part": part, "key": "key"})
    path.write_bytes(header + b"".join(map(codec.encode_observation, observations)))
    return path


def create_conversation():
    conversation = Conversation().handshake()
    conversation.post(call(1, "search", city="Zürich")).json(result(1))
    slow = conversation.post(call(2, "export", token=7), {"authorization": "Bearer masked-long-0123456789ab"})
    slow.stream(event(progress(7, 51)), event(progress(7, 50)))
    conversation.wait(6)
    slow.send(event(result(2))).end()
    conversation.post(call(3, "search")).json(result(3, {"content": [], "isError": True}))
    conversation.wait(60)
    other = conversation.add_client(url=OTHER_URL)
    other.post(call(4, "delete")).json(error(4, -32602))
    other.post(call(5, "gateway")).head(502).send(b"Bad gateway").end()
    other.post(call(6, "hung")).stream()
    conversation.stop()
    return conversation


@pytest.fixture
def recording(tmp_path):
    return write_recording(tmp_path / "traffic.jsonl", create_conversation().observations)


@pytest.mark.parametrize(
    ("options", "expected_tools"),
    [
        ([], [None, "search", "export", "search", "delete", "gateway", "hung"]),
        (["--slower-than", "2s"], ["export"]),
        (["--failed"], ["search", "delete", "gateway", "hung"]),
        (["--failed", "--last", "2"], ["gateway", "hung"]),
        (["--tool", "search", "--tool", "ex*"], ["search", "export", "search"]),
        (["--tool", "s"], []),
        (["--tool", "s?arch"], []),
        (["--method", "initialize"], [None]),
        (["--server", "OTHER.test"], ["delete", "gateway", "hung"]),
        (["--client", "two"], ["delete", "gateway", "hung"]),
        (["--client", "masked-long-0123456789ab"], ["export"]),
        (["--client", "127.0.0"], []),
        (["--since", "08:00:05Z", "--until", "2027-01-15T08:01:00Z"], ["search"]),
        (["--grep", "ZÜRICH"], ["search"]),
        (["--grep", '"progress": 51'], ["export"]),
        (["--grep", "bad gateway"], ["gateway"]),
        (["--grep", "-32602", "--server", "mcp.test"], []),
    ],
)
def test_filter_selects_the_same_calls_in_both_commands(query_json, recording, options, expected_tools):
    assert [row["tool"] for row in query_json("calls", recording, *options)] == expected_tools
    if "--last" not in options:
        counts = {row["tool"]: row["count"] for row in query_json("stats", recording, *options)}
        assert counts == {tool: expected_tools.count(tool) for tool in expected_tools}


def test_each_call_has_its_status_and_is_selected_by_its_printed_time(query_json, recording):
    calls = query_json("calls", recording)
    assert [row["status"] for row in calls[2:]] == ["result", "tool-error", "error", "http-error", "unanswered"]
    for row in calls:
        assert query_json("calls", recording, "--since", row["time"], "--until", row["time"]) == [row]


def test_stats_equal_the_statistics_of_the_report(query_json, recording):
    rows = query_json("stats", recording)
    search = next(row for row in rows if row["tool"] == "search")
    assert (search["server"], search["count"], search["error_count"], search["error_rate"]) == (URL, 2, 1, 0.5)
    assert query_json("check", recording, "--fail-on", "never")["statistics"] == rows


@pytest.mark.parametrize(
    ("call_count", "format", "has_table"), [(5, "text", False), (100, "text", True), (5, "markdown", True)]
)
def test_report_has_the_statistics_table_where_useful(run_command, tmp_path, call_count, format, has_table):
    conversation = Conversation()
    for call_id in range(call_count):
        conversation.post(call(call_id, "search")).json(result(call_id))
    path = write_recording(tmp_path / "traffic.jsonl", conversation.observations)
    output = run_command("check", path, "--format", format, "--fail-on", "never").stdout
    assert bool(re.search(rf"tools/call search\W+{call_count}\W+0\W+3.0 ms", output)) == has_table


def test_show_prints_messages_and_only_the_findings_of_that_call(query_json, run_command, recording):
    ids = {row["tool"]: row["id"] for row in query_json("calls", recording)}
    detail = query_json("calls", recording, "--show", ids["export"][:9])
    assert (detail["request"], detail["response"]) == (call(2, "export", token=7), result(2))
    assert [entry["message"] for entry in detail["progress"]] == [progress(7, 51), progress(7, 50)]
    (finding,) = (finding for finding in detail["findings"] if "progress" in finding["rule"])
    assert finding["message"] in run_command("calls", recording, "--show", ids["export"]).stdout
    assert finding not in query_json("calls", recording, "--show", ids["search"])["findings"]
    assert query_json("calls", recording, "--show", ids["gateway"])["response"] == "Bad gateway"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--show", "x1"], "no call has the ID 'x1'"),
        (["--show", "c"], "several IDs begin with 'c'"),
        (["--since", "01/02/2027"], "ambiguous"),
        (["--since", "2027-01-16", "--until", "2027-01-15"], "is after --until"),
        (["--slower-than", "fast"], "not a duration"),
        (["missing.jsonl"], "missing.jsonl: No such file"),
    ],
)
def test_invalid_argument_exits_with_its_cause(run_command, recording, options, expected_message):
    assert expected_message in run_command("calls", recording, *options, exit_code=2).stderr


def test_empty_result_names_the_period_of_the_input(run_command, recording):
    output = run_command("calls", recording, "--until", "2020-01-01")
    assert output.stdout == ""
    assert "7 calls, from 2027-01-1" in output.stderr


def test_rotated_parts_and_replicas_keep_the_ids_of_single_files(query_json, recording, tmp_path):
    observations = create_conversation().observations
    replica = Conversation(session="replica-session-0123456789")
    replica.wait(3).post(call(1, "replica")).json(result(1))
    paths = [
        write_recording(tmp_path / "2.jsonl", observations[12:], part=2),
        write_recording(tmp_path / "replica.jsonl", replica.observations, run="replica"),
        write_recording(tmp_path / "1.jsonl", observations[:12]),
    ]
    rows = query_json("calls", recording) + query_json("calls", paths[1])
    expected = [(row["id"], row["status"]) for row in sorted(rows, key=lambda row: row["time"])]
    assert [(row["id"], row["status"]) for row in query_json("calls", *paths)] == expected


@pytest.mark.parametrize("tool", ["=1+1", " @SUM(A1)", "-2", "+x", "1e5", "3/4", "TRUE"])
def test_csv_cell_that_a_spreadsheet_would_convert_gets_an_apostrophe(run_command, tmp_path, tool):
    conversation = Conversation()
    conversation.post(call(1, tool)).json(result(1))
    path = write_recording(tmp_path / "traffic.jsonl", conversation.observations)
    for command in ("stats", "calls"):
        (row,) = csv.DictReader(io.StringIO(run_command(command, path, "--format", "csv").stdout))
        assert row["tool"] == f"'{tool}"
    assert row["address"] == "127.0.0.1"


@pytest.mark.parametrize("format", ["text", "csv"])
def test_control_characters_cannot_forge_a_line(run_command, tmp_path, format):
    conversation = Conversation()
    conversation.post(call(1, "a\nb\x1b[2J{0}\ud83d")).json(result(1))
    path = write_recording(tmp_path / "traffic.jsonl", conversation.observations)
    for command in ("calls", "stats"):
        assert r"a\nb\x1b[2J{0}\ud83d" in run_command(command, path, "--format", format).stdout.splitlines()[1]


def test_secrets_of_a_har_reach_neither_output_nor_index(query_json, run_command, tmp_path, cache_directory):
    def create_entry(second, request, response):
        headers = {"authorization": f"Bearer {TOKEN}", "mcp-session-id": SESSION, "user-agent": f"agent {TOKEN}"}
        return {
            "startedDateTime": datetime(2027, 1, 8, 10, 42, second, tzinfo=UTC).isoformat(),
            "time": 20,
            "request": {
                "method": "POST",
                "url": URL,
                "headers": [{"name": name, "value": value} for name, value in headers.items()],
                "postData": {"mimeType": "application/json", "text": json.dumps(request)},
            },
            "response": {
                "status": 200,
                "headers": [{"name": "content-type", "value": "application/json"}],
                "content": {"mimeType": "application/json", "text": json.dumps(response)},
            },
        }

    echo = {"content": [{"type": "text", "text": f"payload {TOKEN} {PASSWORD} {SESSION}"}]}
    entries = [
        create_entry(0, call(1, "login", password=PASSWORD), result(1, echo)),
        create_entry(1, call(2, PASSWORD), result(2, echo)),
    ]
    path = tmp_path / "traffic.har"
    path.write_text(json.dumps({"log": {"version": "1.2", "entries": entries}}))
    calls = query_json("calls", path)
    details = "".join(run_command("calls", path, "--show", row["id"]).output for row in calls)
    (index_path,) = cache_directory.iterdir()
    index_text = index_path.read_text("latin-1")
    assert details.count("payload masked-") == 2
    assert "payload" not in index_text
    for secret in (TOKEN, PASSWORD, SESSION):
        assert secret not in f"{calls} {details} {query_json('stats', path)} {index_text}"


def test_index_is_private_and_is_reused(query_json, recording, cache_directory, monkeypatch):
    expected = query_json("calls", recording)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache_directory, *cache_directory.iterdir())]
    assert modes == [0o700, 0o600]
    monkeypatch.delattr(index_builder, "build_index")
    assert query_json("calls", recording) == expected


def test_index_is_rebuilt_after_a_change_of_input_or_settings(query_json, recording, tmp_path):
    query_json("calls", recording)
    recording.write_bytes(recording.read_bytes().replace(b"export", b"import"))
    assert query_json("calls", recording)[2]["tool"] == "import"
    (tmp_path / "mcp-audit.toml").write_text('mask = ["import"]')
    assert query_json("calls", recording)[2]["tool"].startswith("masked-")


@pytest.mark.parametrize("size_bytes", [0, 50, 5000])
def test_truncated_index_is_rebuilt(query_json, recording, cache_directory, size_bytes):
    expected = query_json("calls", recording)
    (index_path,) = cache_directory.iterdir()
    index_path.write_bytes(index_path.read_bytes()[:size_bytes])
    assert query_json("calls", recording) == expected


def test_directory_that_others_can_read_gets_no_index(run_command, recording, cache_directory):
    cache_directory.mkdir(parents=True)
    cache_directory.chmod(0o755)
    output = run_command("calls", recording)
    assert "export" in output.stdout
    assert "mode 0700" in output.stderr
    assert list(cache_directory.iterdir()) == []


def test_indexes_beyond_the_limit_are_evicted(query_json, recording, tmp_path, cache_directory, monkeypatch):
    monkeypatch.setattr(index_cache, "_MAX_INDEX_COUNT", 2)
    for index in range(3):
        query_json("calls", recording.copy(tmp_path / f"{index}.jsonl"))
    assert len(list(cache_directory.iterdir())) == 2


def test_truncation_note_is_repeated_from_the_index(run_command, recording):
    recording.write_bytes(recording.read_bytes()[:-10])
    assert all("has no stop line" in run_command("stats", recording).stderr for _ in range(2))
