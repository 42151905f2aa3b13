"""The fields and omissions of HAR files that browsers save."""

import json
from datetime import UTC, datetime

import pytest

from mcp_audit.capture.files import read_observations
from mcp_audit.capture.stored_exchange import PARTIAL_BODY
from mcp_audit.observations.types import ResponseChunk
from support.capturing import invoke_cli
from support.conversation import SESSION, call, event, initialize, initialized, notification, prime, result

START = 1_800_000_000
ORIGIN = "http://mcp.test"
ENDPOINT = "/messages?sessionId=5d1c7be09a3f4e62"
FIREFOX_BODY_LIMIT = 1 << 20


def make_entry(offset, path, message=None, status=200, media_type="", text=None, headers=None, response_headers=None):
    def list_headers(values):
        return [{"name": name, "value": str(value)} for name, value in values.items() if value]

    request_headers = {"accept": "application/json, text/event-stream"} | (headers or {})
    request = {"method": "POST" if message else "GET", "url": ORIGIN + path}
    if message:
        request["postData"] = {"text": json.dumps(message)}
        request_headers |= {"content-type": "application/json", "content-length": len(json.dumps(message))}
    return {
        "startedDateTime": datetime.fromtimestamp(START + offset, UTC).isoformat(),
        "time": 20,
        "timings": {"wait": 10, "receive": 10},
        "request": request | {"headers": list_headers(request_headers)},
        "response": {
            "status": status,
            "headers": list_headers({"content-type": media_type} | (response_headers or {})),
            "content": {"size": len(text or ""), "text": text},
        },
    }


def make_legacy_session(tool_result=None):
    """HTTP+SSE as Chrome saves it while the stream is open: the entry's `time` ends before its events."""
    data = {0.125: ENDPOINT, 1.125: json.dumps(initialized("2024-11-05"), indent=1)}
    data[3.125] = json.dumps(result(1, tool_result))
    events = [
        {"time": START + offset, "eventName": "endpoint" if text == ENDPOINT else "message", "data": text}
        for offset, text in data.items()
    ]
    posts = {1: initialize("2024-11-05"), 2: notification("initialized"), 3: call(1)}
    return [
        make_entry(0, "/sse", media_type="text/event-stream") | {"_eventSourceMessages": events},
        *(make_entry(offset, ENDPOINT, message, 202) for offset, message in posts.items()),
    ]


def make_session(last_call=None, media_type="application/json", text=None):
    session_header = {"mcp-session-id": SESSION}
    headers = session_header | {"mcp-protocol-version": "2025-11-25"}
    return [
        make_entry(0, "/mcp", initialize(), 200, "application/json", json.dumps(initialized()), {}, session_header),
        make_entry(1, "/mcp", notification("initialized"), 202, headers=headers),
        make_entry(2, "/mcp", call(1), 200, "application/json", json.dumps(result(1)), headers),
        make_entry(3, "/mcp", last_call or call(2), 200, media_type, text or json.dumps(result(2)), headers),
    ]


@pytest.fixture
def har_path(tmp_path):
    return tmp_path / "browser.har"


@pytest.fixture
def check_entries(har_path):
    def check(entries):
        har_path.write_text(json.dumps({"log": {"entries": entries}}))
        return json.loads(invoke_cli("check", har_path, "--format", "json").stdout)

    return check


def list_rules(report):
    return [finding["rule"] for finding in report["findings"]]


def test_event_source_messages_are_audited_at_their_timestamps(check_entries, har_path):
    report = check_entries(make_legacy_session())
    assert (list_rules(report), report["totals"]["messages"], report["verdict"]["status"]) == ([], 5, "passed")
    assert [item.t - START for item in read_observations([har_path]) if type(item) is ResponseChunk] == [
        0.125,
        1.125,
        3.125,
    ]
    assert list_rules(check_entries(make_legacy_session({"content": 5}))) == ["result-schema-invalid"]


def test_event_id_repeated_by_chrome_is_not_reported_as_reused(check_entries):
    entries = make_legacy_session()
    for message in entries[0]["_eventSourceMessages"]:
        message["eventId"] = "1"
    assert list_rules(check_entries(entries)) == []


def test_sanitized_export_is_inconclusive_and_reports_cause(check_entries):
    entries = [*make_legacy_session(), make_entry(600, ENDPOINT, call(2), 202)]
    for message in entries[0]["_eventSourceMessages"]:
        del message["data"]
    report = check_entries(entries)
    assert (list_rules(report), report["verdict"]["status"]) == ([], "inconclusive")
    assert any("export it with sensitive data" in note for note in report["notes"])


@pytest.mark.parametrize(("length", "has_content_length"), [(80, True), (FIREFOX_BODY_LIMIT, False)])
def test_truncated_request_body_is_unaudited_and_gives_no_finding(check_entries, length, has_content_length):
    entries = make_session(call(2, text="x" * 2 * length))
    request = entries[-1]["request"]
    request["postData"]["text"] = request["postData"]["text"][:length]
    if not has_content_length:
        request["headers"] = [header for header in request["headers"] if header["name"] != "content-length"]
    report = check_entries(entries)
    assert (list_rules(report), report["unaudited"]) == ([], {"request-body-missing": 1})


def test_complete_non_json_request_body_gives_finding(check_entries):
    entries = make_session()
    body = entries[-1]["request"]["postData"]
    body["text"] = body["text"][:-1] + ","
    assert "message-not-json" in list_rules(check_entries(entries))


def test_stream_truncated_at_firefox_limit_is_unaudited_without_finding(check_entries):
    stream = prime("a", 500) + event(result(2, {"content": [], "padding": "x" * FIREFOX_BODY_LIMIT}), id="b")
    report = check_entries(make_session(None, "text/event-stream", stream[:FIREFOX_BODY_LIMIT].decode()))
    assert (list_rules(report), report["unaudited"]) == ([], {PARTIAL_BODY: 1})


@pytest.mark.parametrize("indexes", [[0], [1], [2], [3], [0, 1], [1, 2, 3], [0, 1, 2, 3]])
@pytest.mark.parametrize("start_time", ["", None])
def test_entries_without_start_time_are_audited_in_file_order(check_entries, indexes, start_time):
    entries = make_session(text=json.dumps(result(2, {"content": 5})))
    for index in indexes:
        entries[index]["startedDateTime"] = start_time
    report = check_entries(entries)
    assert (list_rules(report), report["totals"]["messages"]) == (["result-schema-invalid"], 7)
    assert report["ended"] - report["started"] < 4
    assert any("when a request began" in note for note in report["notes"])
