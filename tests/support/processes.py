"""Real processes for tests: our commands, mitmdump, and any server that prints its URL."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from mcp_audit.admin.control.client import send_command

ROOT = Path(__file__).parents[2]
ADDON = ROOT / "addons" / "mcp_audit.py"
MCP_AUDIT = [sys.executable, "-m", "mcp_audit"]
MITMDUMP = [str(Path(sys.executable).with_name("mitmdump"))]
DEMO_SERVER = [sys.executable, "-m", "mcp_audit.exercise.demo.server"]
DEMO_CLIENT = [sys.executable, "-m", "mcp_audit.exercise.demo.client"]
TIMEOUT_SECONDS = 60


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(get_value, timeout=TIMEOUT_SECONDS):
    """Poll `get_value` and return its first truthy result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} seconds"
        time.sleep(0.02)
    return value


def run_cli(*arguments, **options):
    """Run `mcp-audit` with `arguments` and return the completed process."""
    return subprocess.run([*MCP_AUDIT, *map(str, arguments)], capture_output=True, text=True, timeout=110, **options)


class Process:
    """A subprocess whose stdout and stderr are collected in `output`. Exiting the context kills it."""

    def __init__(self, *arguments, env=None, cwd=None, before=()):
        self.process = subprocess.Popen(
            [*before, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | (env or {}),
            cwd=cwd,
        )
        self.output = ""
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def _read_output(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line.decode(errors="replace")

    def expect(self, pattern):
        """Wait until the output matches `pattern`, and return the match."""
        wait_until(lambda: re.search(pattern, self.output) or not self._reader.is_alive())
        match = re.search(pattern, self.output)
        assert match, f"the process exited without printing {pattern}:\n{self.output}"
        return match

    def get_audit_process(self):
        [child] = psutil.Process(self.process.pid).children()
        return child

    def wait(self):
        status = self.process.wait(TIMEOUT_SECONDS)
        self._reader.join(TIMEOUT_SECONDS)
        return status

    def stop(self, signal_number=signal.SIGINT):
        self.process.send_signal(signal_number)
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop(signal.SIGKILL)


def get_comparable_results(report):
    """Return the findings and outcomes, which must be equal for live and recorded traffic."""
    findings = sorted((f["rule"], f["party"], f["severity"], f["count"]) for f in report["findings"])
    return findings, [(fault["fault"], fault["outcome"], fault["party"]) for fault in report["faults"]]


class _AuditedProcess(Process):
    """A proxy that writes a recording and a report to `directory`. On exit, asserts that their results match."""

    port = None

    def __init__(self, directory, *arguments, **options):
        self.report_path, self.recording = self.prepare_output_paths(directory)
        self._config = arguments[arguments.index("--config") :][:2] if "--config" in arguments else ()
        super().__init__(*arguments, cwd=directory, **options)

    @staticmethod
    def prepare_output_paths(directory):
        directory.mkdir(exist_ok=True)
        return directory / "report.json", directory / "traffic.jsonl"

    def send_command(self, command, *arguments):
        """Send a control command: add, clear, cut, faults, streams or report."""
        return send_command(self.port, command, *arguments)

    def get_findings(self):
        return {finding["rule"]: finding for finding in self.send_command("report")["findings"]}

    def finish(self, signal_number=signal.SIGINT):
        """Stop the proxy and return its final report."""
        self.stop(signal_number)
        return json.loads(self.report_path.read_text())

    def __exit__(self, exc_type, *details):
        try:
            if exc_type is None and self.process.poll() != -signal.SIGKILL:
                self._check_final_report()
        finally:
            super().__exit__()

    def _check_final_report(self):
        live = self.finish()
        assert "Traceback" not in self.output, self.output
        assert live["internal_errors"] == []
        if live["totals"]["exchanges"]:
            rechecked = run_cli("check", self.recording, "--format", "json", *self._config, cwd=self.recording.parent)
            assert get_comparable_results(json.loads(rechecked.stdout)) == get_comparable_results(live), (
                rechecked.stderr
            )


class Proxy(_AuditedProcess):
    """`mcp-audit proxy`. `url` is the one for the client."""

    def __init__(self, directory, server, *arguments, port=0, **options):
        report, recording = self.prepare_output_paths(directory)
        outputs = "--report", report, "--record", recording
        super().__init__(directory, *MCP_AUDIT, "proxy", server, "--port", port, *outputs, *arguments, **options)
        self.url, port = self.expect(r"this URL: (http://[\d.]+:(\d+)[^\s\"]*)").groups()
        self.port = int(port)


class Mitmdump(_AuditedProcess):
    """mitmdump with the addon. It has one port in `ports` for each of `modes`, and its CA's certificate in `ca`."""

    def __init__(self, directory, *arguments, modes=("regular",), **options):
        report, recording = self.prepare_output_paths(directory)
        self.ports = [find_free_port() for _ in modes]
        self.port, self.ca = self.ports[0], directory / "mitmproxy-ca-cert.pem"
        listeners = [f"--mode={mode}@127.0.0.1:{port}" for mode, port in zip(modes, self.ports, strict=True)]
        settings = f"confdir={directory}", f"mcp_report={report}", f"mcp_record={recording}", "http3=false"
        set_options = [f"--set={setting}" for setting in settings]
        super().__init__(directory, *MITMDUMP, "-s", ADDON, *listeners, *set_options, *arguments, **options)
        self.expect("mcp-audit: auditing")
