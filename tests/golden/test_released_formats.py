"""Files written for or by version 0.1.0 (commit 6111315) still open, and their names are still written.

The files in data/ are fixed: never regenerate or edit them. These tests use the command line and import neither the
package nor the test support modules, so that renaming code cannot change what they check.
"""

import gzip
import json
import re
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

DATA_DIRECTORY = Path(__file__).with_name("data")
ADDON_PATH = Path(__file__).parents[2] / "addons" / "mcp_audit.py"
ROTATED_PARTS = ["rotated.3.jsonl", "rotated.jsonl", "rotated.2.jsonl"]
REPLAY_FINDING = ("replay-from-other-stream", "server", 1)
TIMEOUT_SECONDS = 100

OPTION_NAMES = {
    *("mcp_config", "mcp_report", "mcp_record", "mcp_rotate_bytes", "mcp_fail_on", "mcp_baseline", "mcp_ignore"),
    *("mcp_rules", "mcp_mask", "mcp_fault", "mcp_seed", "mcp_fast", "mcp_ui", "mcp_ui_port", "mcp_metrics"),
    *("mcp_otlp", "mcp_log", "mcp_drain"),
}
METRIC_TYPES = {
    "mcp_audit_findings_total": "counter",
    "mcp_audit_calls_total": "counter",
    "mcp_audit_messages_total": "counter",
    "mcp_audit_sessions_total": "counter",
    "mcp_audit_http_errors_total": "counter",
    "mcp_audit_resumes_total": "counter",
    "mcp_audit_faults_fired_total": "counter",
    "mcp_audit_unaudited_total": "counter",
    "mcp_audit_call_duration_seconds": "histogram",
    "mcp_audit_open_streams": "gauge",
    "mcp_audit_waiting_calls": "gauge",
    "mcp_audit_faults_armed": "gauge",
    "mcp_audit_internal_errors": "gauge",
    "mcp_audit_recording": "gauge",
}

# Its argument is the proxy's URL. The sleep makes the recorder write a tick.
HTTP_CLIENT = r"""
import sys, time, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
headers["mcp-protocol-version"] = "2025-11-25"
for request_id, text in enumerate([b"a", b"a", b"a", b"a", b"\xff"], 1):
    body = b'{"jsonrpc":"2.0","id":%d,"method":"ping","params":{"_meta":{"text":"%s"}}}' % (request_id, text)
    opener.open(urllib.request.Request(sys.argv[1], body, headers)).read()
time.sleep(2.5)
"""
STDIO_SERVER = 'import sys\nfor line in sys.stdin: print(\'{"jsonrpc":"2.0","id":1,"result":{}}\', flush=True)'


def run_cli(*arguments, cwd=DATA_DIRECTORY, **options):
    command = [sys.executable, "-m", "mcp_audit", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)


def run_check(*arguments, expected_status=1, cwd=DATA_DIRECTORY):
    """Return the JSON report of `check`, after asserting that it read all of its input."""
    process = run_cli("check", *arguments, "--format", "json", cwd=cwd)
    assert process.returncode == expected_status, process.stderr
    report = json.loads(process.stdout)
    assert not report["incomplete"]
    assert report["internal_errors"] == []
    return report


def list_findings(report):
    return sorted((finding["rule"], finding["party"], finding["count"]) for finding in report["findings"])


def get_totals(report):
    return [report["totals"][key] for key in ("exchanges", "sessions", "calls", "messages")]


def collect_recording_keys(paths):
    """Map each line type to the keys that its lines have. The header's type is None."""
    keys = defaultdict(set)
    for path in paths:
        for row in map(json.loads, path.read_bytes().splitlines()):
            keys[row.get("type")].update(row)
    return keys


def collect_key_paths(value, prefix=""):
    """Return the path of every key in a JSON value, without list indexes."""
    if isinstance(value, list):
        return {path for item in value for path in collect_key_paths(item, prefix)}
    if isinstance(value, dict):
        return {prefix}.union(*(collect_key_paths(item, f"{prefix}/{key}") for key, item in value.items()))
    return {prefix}


class PingHandler(BaseHTTPRequestHandler):
    """Request ID 2 gets invalid UTF-8, ID 3 gzip, and ID 4 an 8000-byte text."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        request_id = json.loads(self.rfile.read(int(self.headers["content-length"])).decode("latin-1"))["id"]
        text = {2: b"\xff", 4: b"x " * 4000}.get(request_id, b"a")
        body = b'{"jsonrpc":"2.0","id":%d,"result":{"_meta":{"text":"%s"}}}' % (request_id, text)
        if request_id == 3:
            body = gzip.compress(body)
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        if request_id == 3:
            self.send_header("content-encoding", "gzip")
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), PingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/mcp"
        server.shutdown()


@pytest.mark.parametrize(
    ("file_names", "status", "totals", "findings", "outcomes"),
    [
        pytest.param(ROTATED_PARTS, 1, [8, 1, 4, 9], [REPLAY_FINDING], ["wrong-data"], id="rotated"),
        pytest.param(["traffic.har"], 1, [8, 1, 4, 9], [REPLAY_FINDING], ["wrong-data"], id="har"),
        pytest.param(["traffic.flows"], 0, [8, 1, 4, 12], [], ["recovered"], id="flows"),
        pytest.param(
            ["probe.jsonl"],
            0,
            [45, 13, 27, 62],
            [("invalid-params-wrong-error", "server", 2), ("resource-not-found-wrong-error", "server", 1)],
            [],
            id="probe",
        ),
    ],
)
def test_released_capture_gives_released_results(file_names, status, totals, findings, outcomes):
    report = run_check(*file_names, expected_status=status)
    assert get_totals(report) == totals
    assert list_findings(report) == findings
    assert [fault["outcome"] for fault in report["faults"]] == outcomes
    assert report["unaudited"] == {}


def test_recording_with_gap_base64_and_cleared_fault_gives_released_results():
    report = run_check("encodings.jsonl")
    assert get_totals(report) == [6, 1, 5, 8]
    assert list_findings(report) == [
        ("encoding-not-accepted", "server", 2),
        ("malformed-input-accepted", "server", 1),
        ("message-not-json", "client", 1),
        ("message-not-json", "server", 1),
    ]
    assert report["faults"] == []  # an armed fault that was not cleared would be `not-triggered`
    assert list(report["unaudited"].values()) == [1, 1]


def test_stdio_recording_gives_released_results():
    report = run_check("stdio.jsonl")
    assert get_totals(report)[1:] == [1, 2, 5]  # in 0.1.0, `exchanges` counted pipe reads
    assert list_findings(report) == [("stdout-not-mcp", "server", 1)]
    assert [fault["outcome"] for fault in report["faults"]] == ["recovered"]


@pytest.mark.parametrize(
    ("baseline", "file_names", "expected_known"),
    [
        ("baseline.json", [*ROTATED_PARTS, "stdio.jsonl"], {"replay-from-other-stream": True, "stdout-not-mcp": False}),
        ("report.json", ROTATED_PARTS, {"replay-from-other-stream": True}),
    ],
)
def test_released_baseline_marks_its_findings_as_known(baseline, file_names, expected_known):
    report = run_check(*file_names, "--baseline", baseline)
    assert {finding["rule"]: finding["known"] for finding in report["findings"]} == expected_known


def test_custom_rules_read_every_documented_attribute():
    report = run_check(*ROTATED_PARTS, "--rules", "custom_rules.py")
    findings = [finding for finding in report["findings"] if finding["rule"].startswith("custom-")]
    assert sorted((finding["rule"], finding["severity"], finding["message"]) for finding in findings) == [
        ("custom-end", "advice", "1 messages"),
        ("custom-event", "advice", "True message True 200"),
        ("custom-head", "warning", "200 text/event-stream 2025-11-25"),
        ("custom-message", "error", "tools/call 3 2025-11-25 ['client', 'server'] True 6"),
        ("custom-message", "error", "tools/call 4 2025-11-25 ['client', 'server'] True 8"),
        ("custom-waiting", "advice", "tools/call None True"),
    ]
    finding = next(finding for finding in findings if finding["rule"] == "custom-message")
    assert (finding["party"], finding["why"], finding["fix"]) == ("client", "Reason text.", "Fix text.")
    assert finding["spec"] == "https://example.com/rules#message"
    assert {rule["rule"]: rule["status"] for rule in report["rules"]}["custom-request"] == "passed"


def test_settings_file_with_every_key_is_applied(tmp_path):
    directory = shutil.copytree(DATA_DIRECTORY, tmp_path / "data")
    report = run_check(*ROTATED_PARTS, "--config", "settings.toml", cwd=directory)
    findings = {finding["rule"]: finding for finding in report["findings"]}
    assert report["fail_on"] == "warning"
    assert findings["custom-event"]["severity"] == "warning"
    assert findings["replay-from-other-stream"]["known"]
    assert "custom-end" not in findings
    assert "get_balance" not in json.dumps(report)
    assert list_findings(json.loads((directory / "output.json").read_bytes())) == list_findings(report)


def test_new_json_report_has_every_released_key():
    expected = json.loads((DATA_DIRECTORY / "report.json").read_bytes())
    report = run_check(*ROTATED_PARTS, "encodings.jsonl")
    # The keys of `unaudited` are messages, not field names.
    assert collect_key_paths(expected | {"unaudited": {}}) - collect_key_paths(report) == set()
    assert sorted(report["unaudited"].values()) == sorted(expected["unaudited"].values())
    assert report["format_version"] == expected["format_version"]
    assert report["totals"].items() >= expected["totals"].items()
    assert report["verdict"]["status"] == expected["verdict"]["status"]
    assert [call["fate"] for call in report["calls"]] == [call["fate"] for call in expected["calls"]]
    assert list_findings(report) == list_findings(expected)


def test_new_recordings_have_every_released_type_and_key(tmp_path, server_url):
    (tmp_path / "mcp-audit.toml").write_text("[limits]\nmessage_bytes = 4000\n")  # a larger body is a gap
    fault = "--fault", "delay:method=ping,for=10ms"
    client = sys.executable, "-c", HTTP_CLIENT, "{url}"
    run_cli("run", server_url, "--record", "http.jsonl", *fault, "--", *client, cwd=tmp_path)
    ping = '{"jsonrpc":"2.0","id":1,"method":"ping"}\n'
    run_cli("stdio", "--record", "stdio.jsonl", "--", sys.executable, "-c", STDIO_SERVER, cwd=tmp_path, input=ping)
    expected = collect_recording_keys(DATA_DIRECTORY.glob("*.jsonl"))
    actual = collect_recording_keys(tmp_path.glob("*.jsonl"))
    assert {line_type: keys - actual[line_type] for line_type, keys in expected.items()} == {
        line_type: set() for line_type in expected
    }


def test_metrics_endpoint_has_every_released_metric(tmp_path, server_url):
    arguments = "proxy", server_url, "--port", "0", "--metrics", "127.0.0.1:0", "--record", "traffic.jsonl"
    command = [sys.executable, "-u", "-m", "mcp_audit", *arguments]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as proxy:
        try:
            port = next(match[1] for line in proxy.stdout if (match := re.search(r":(\d+)/health", line)))
            with closing(HTTPConnection("127.0.0.1", int(port), timeout=TIMEOUT_SECONDS)) as connection:
                connection.request("GET", "/metrics")
                text = connection.getresponse().read().decode()
        finally:
            proxy.terminate()
    assert dict(re.findall(r"(?m)^# TYPE (\S+) (\S+)", text)).items() >= METRIC_TYPES.items()


def test_addon_declares_every_released_option(tmp_path):
    command = [Path(sys.executable).with_name("mitmdump"), "-s", ADDON_PATH, f"--set=confdir={tmp_path}", "--options"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert OPTION_NAMES - set(re.findall(r"(?m)^(mcp_\w+):", process.stdout)) == set()
