import json
import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import support
from mcp_audit.cli.main import main
from support.capturing import invoke_cli

SERVER = [sys.executable, "-S", str(Path(support.__file__).with_name("probe_stdio_server.py"))]
API_KEY = "Zq81kfA0pLm3Xw77Tb"


@pytest.fixture
def probe_stdio(run_probe):
    """Return a function that probes the fixture server in `modes`, and asserts that none of its processes is left."""

    def invoke_probe(modes, *arguments):
        result = run_probe([*SERVER, *modes.split()], *arguments, env={"SERVICE_API_KEY": API_KEY})
        for pid in Path("pids").read_text().split():
            with pytest.raises(ProcessLookupError):
                os.kill(int(pid), 0)
        assert API_KEY not in result.stdout + result.stderr
        return result

    return invoke_probe


@pytest.mark.parametrize(
    ("modes", "revisions"),
    [
        ("", "2026-07-28, 2025-11-25, 2025-06-18, 2025-03-26"),
        ("lock", "2026-07-28, 2025-11-25, 2025-06-18, 2025-03-26"),
        ("stateless", "2026-07-28"),
        ("legacy", "2025-11-25, 2025-06-18, 2025-03-26"),
        ("legacy silent-discover", "2025-11-25, 2025-06-18, 2025-03-26"),
    ],
)
def test_conforming_server_passes_in_each_of_its_revisions(probe_stdio, modes, revisions):
    result = probe_stdio(modes, "--call", "echo", "--args", '{"text": "x"}')
    assert (result.status, result.report["findings"]) == (0, [])
    assert f"The server supports {revisions} over stdio." in result.report["notes"]
    assert {"foreign-origin", "bad-token", "accept"}.isdisjoint(row["scenario"] for row in result.report["scenarios"])
    assert "1900" not in str(result.report["notes"])


@pytest.mark.parametrize(
    ("modes", "rule", "severity"),
    [
        ("banner", "stdout-not-mcp", "error"),
        ("ignore-batch", "batch-rejected", "error"),
        ("crash-on-unknown-method", "stdio-server-crashed", "error"),
        ("line-limit", "stdio-server-crashed", "error"),
        ("crash-on-invalid-json", "stdio-server-crashed", "advice"),
    ],
)
def test_defect_gives_exactly_one_finding(probe_stdio, modes, rule, severity):
    findings = probe_stdio(modes).report["findings"]
    assert [(finding["rule"], finding["severity"], finding["party"]) for finding in findings] == [
        (rule, severity, "server")
    ]


def test_output_at_start_is_tied_to_start_up(probe_stdio):
    (finding,) = probe_stdio("banner", "--scenario", "start-up,lists").report["findings"]
    assert finding["scenarios"] == ["start-up"]


def test_server_that_ignores_eof_and_sigterm_is_reported_and_killed(probe_stdio):
    assert probe_stdio("stateless ignore-eof", "--scenario", "shutdown").rules == {"stdio-no-exit-on-eof"}


def test_crash_has_masked_stderr_as_evidence_also_in_the_recording(probe_stdio):
    result = probe_stdio("crash-on-unknown-method", "--name", "notes", "--record", "probe.jsonl")
    assert API_KEY not in Path("probe.jsonl").read_text()
    for report in (result.report, json.loads(invoke_cli("check", "probe.jsonl", "--format", "json").stdout)):
        (finding,) = report["findings"]
        assert finding["server"] == "stdio:notes"
        assert "ValueError: the key" in finding["evidence"][-1]["text"]


def test_exit_at_start_is_one_error_line_with_status_and_stderr(probe_stdio):
    error_line = probe_stdio("crash-at-start").error_line
    assert "exited with status 1" in error_line
    assert "ValueError: the key" in error_line


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--", "./no-such-server"], "cannot start './no-such-server': No such file"),
        (["--login", "--", "server"], "--login needs a URL"),
        (["http://127.0.0.1:1/mcp", "--", "server"], "not both"),
        (["http://127.0.0.1:1/mcp", "--name", "x"], "--name names a stdio server"),
    ],
)
def test_invalid_command_line_names_the_cause(arguments, expected):
    result = CliRunner().invoke(main, ["probe", *arguments], catch_exceptions=False)
    assert (result.exit_code, expected in result.stderr) == (2, True)
