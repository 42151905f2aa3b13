"""No output replaces an input, a recording, another output or the previous run's report."""

import json
import resource
import shutil
import signal
import stat
from pathlib import Path

import pytest

from mcp_audit.audit.factory import create_audit
from mcp_audit.capture.recording import Recorder
from mcp_audit.config.settings import Settings
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.merge import merge_reports
from mcp_audit.reports.output import render_report, write_reports
from mcp_audit.reports.previous import keep_previous_reports
from mcp_audit.reports.report_lock import lock_reports
from support.capturing import invoke_cli, record_observations
from support.conversation import Conversation
from support.ops_helpers import UnrecordedProxy
from support.processes import ADDON, MCP_AUDIT, MITMDUMP, Process, find_free_port
from support.reporting import ReportedConversation, add_clean_call, add_violations
from support.stdio_process import StdioClient

FORMATS = ("text", "json", "markdown", "html", "junit", "sarif", "checks")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record_observations(add_violations(Conversation()).observations, Path("traffic.jsonl"))
    assert invoke_cli("export", "traffic.jsonl", "-o", "capture.json").exit_code == 0


@pytest.fixture
def url():
    """A loopback URL that no test in this file sends a request to."""
    return f"http://127.0.0.1:{find_free_port()}/mcp"


def read_files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def assert_rejected(cause, *arguments):
    files_before = read_files()
    result = invoke_cli(*arguments)
    assert (result.exit_code, read_files()) == (2, files_before)
    assert cause in result.stderr


@pytest.mark.parametrize("path", ["capture.json", "nested/../capture.json", "symlink.json", "hardlink.json"])
def test_report_path_equal_to_input_is_rejected(path):
    Path("nested").mkdir()
    Path("symlink.json").symlink_to("capture.json")
    Path("hardlink.json").hardlink_to("capture.json")
    assert_rejected("same file as the input capture.json", "check", "capture.json", "--report", path)


@pytest.mark.parametrize("command", ["proxy", "run", "sweep", "probe"])
@pytest.mark.parametrize(
    ("option", "role"),
    [
        ("--config", "the settings file"),
        ("--rules", "the rules file"),
        ("--ca", "the CA file"),
        ("--record", "the recording"),
        ("--report", "the report"),
    ],
)
def test_report_path_equal_to_other_command_file_is_rejected(command, option, role, url):
    if option not in ("--record", "--report"):
        Path("shared.txt").write_text("# content\n")
    client = ("--", "true") if command in ("run", "sweep") else ()
    options = option, "shared.txt", "--report", Path("shared.txt").absolute()
    if (command, option) == ("probe", "--ca"):  # the probe parses its CA file first
        trustme = pytest.importorskip("trustme")
        trustme.CA().cert_pem.write_to_path("shared.txt")
    assert_rejected(f"same file as {role}", command, url, *options, *client)


def test_demo_with_one_path_for_report_and_recording_is_rejected():
    assert_rejected("same file as the recording", "demo", "--record", "a.json", "--report", "a.json")


def test_report_path_equal_to_later_recording_file_is_rejected(url):
    options = "--record", "a.json", "--report"
    assert_rejected("continues in a file", "proxy", url, "--rotate-bytes", 999, *options, "a.2.json")
    assert_rejected("continues in a file", "sweep", url, *options, "a-01.json", "--", "true")


def test_report_path_of_unrelated_recording_is_rejected():
    shutil.copy("traffic.jsonl", "old.json")
    assert_rejected("that file is a recording", "check", "capture.json", "--report", "old.json")


def test_previous_report_path_equal_to_recording_is_rejected(url):
    assert_rejected("the previous report", "proxy", url, "--report", "a.json", "--record", "a.previous.json")


def test_settings_with_input_as_recording_and_duplicate_report_are_accepted():
    Path("mcp-audit.toml").write_text('record = "traffic.jsonl"\nreport = "a.json"')
    assert invoke_cli("check", "traffic.jsonl", "--report", "a.json").exit_code == 1
    assert json.loads(Path("a.json").read_text())["findings"]


def test_json_report_creates_and_refreshes_baseline():
    Path("mcp-audit.toml").write_text('baseline = "baseline.json"')
    for _ in range(2):
        assert invoke_cli("check", "capture.json", "--report", "baseline.json", "--fail-on", "never").exit_code == 0
    assert invoke_cli("check", "capture.json").exit_code == 0
    Path("link.html").symlink_to("baseline.json")
    assert_rejected("same file as the baseline", "check", "capture.json", "--report", "link.html")


@pytest.mark.parametrize(
    "options",
    [
        ("-r", "capture.json", "--set=mcp_report=capture.json"),
        ("-r", "capture.json", "--set=hardump=capture.json"),
        ("-w", "+capture.json", "--set=mcp_report=capture.json"),
    ],
)
def test_addon_output_equal_to_mitmproxy_file_is_rejected(options):
    content = Path("capture.json").read_bytes()
    with Process(*MITMDUMP, "-n", "--set=confdir=mitmproxy", "-s", ADDON, *options) as mitmdump:
        assert mitmdump.wait() != 0
    assert "it is the same file as mitmproxy's" in mitmdump.output
    assert Path("capture.json").read_bytes() == content


@pytest.mark.parametrize(
    ("name", "previous_name"),
    [
        *((f"a{suffix}", f"a.previous{suffix}") for suffix in (".txt", ".json", ".md", ".html", ".xml", ".sarif.json")),
        ("checks.json", "checks.previous.json"),
    ],
)
def test_previous_report_is_replaced_only_by_report_with_traffic(name, previous_name):
    path, previous_path = Path(name), Path(previous_name)
    for conversation in (add_violations(ReportedConversation()), add_clean_call(ReportedConversation())):
        write_reports(conversation.build_report(), [path])
        path.chmod(0o600)
        expected = path.read_bytes()
        keep_previous_reports([path])
        write_reports(ReportedConversation().build_report(), [path])
        keep_previous_reports([path])
        assert previous_path.read_bytes() == expected
        assert stat.S_IMODE(previous_path.stat().st_mode) == 0o600


def test_running_proxy_locks_report_until_killed_and_keeps_previous_report(url):
    invoke_cli("check", "capture.json", "--report", "a.json")
    expected = Path("a.json").read_bytes()
    Path("link.json").symlink_to("a.json")
    with UnrecordedProxy(url, "--report", "a.json") as first:
        with Process(*MCP_AUDIT, "proxy", url, "--port", 0, "--report", "link.json") as second:
            assert second.wait() == 2
        assert "another mcp-audit process is writing it" in second.output
        assert invoke_cli("check", "capture.json", "--report", "a.json").exit_code == 2
        first.stop(signal.SIGKILL)
    with UnrecordedProxy(url, "--report", "a.json") as restarted:
        assert restarted.stop() == 0
    assert Path("a.previous.json").read_bytes() == expected
    assert list(Path().glob(".*")) == []


def test_stdio_wrapper_with_locked_report_writes_numbered_reports(tmp_path):
    with lock_reports([Path("report.json")]), StdioClient(tmp_path, "--report", "checks.json") as wrapper:
        wrapper.initialize()
        assert wrapper.close() == 0
    assert json.loads(Path("report-2.json").read_text())["totals"]["calls"] == 1
    assert type(json.loads(Path("2.checks.json").read_text())) is list
    assert not Path("report.json").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_recording_write_error_appears_in_headline_and_every_format(format):
    settings = Settings(record=Path("limited.jsonl"))
    reporter = Reporter(create_audit(settings), settings)
    recorder = Recorder(reporter.audit, settings, lambda text: None)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        for observation in add_clean_call(Conversation()).observations:
            reporter.audit.feed(observation)
        recorder.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    expected = "the recording stopped: cannot write limited.jsonl: File too large"
    for report in (reporter.build_report(), merge_reports([reporter.build_report()])):
        assert report.verdict.summary == f"no findings; {expected}"
        assert expected in render_report(report, format)


def test_missing_stop_line_is_reported_in_headline():
    record_observations(add_clean_call(Conversation()).observations, Path("killed.jsonl"), stop=False)
    assert (
        "the recording stopped: killed.jsonl has no stop line"
        in invoke_cli("check", "killed.jsonl").stdout.splitlines()[-1]
    )
    assert "recording stopped" not in invoke_cli("check", "traffic.jsonl").stdout
