"""A minimal client of `mcp-audit stdio`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from mcp_audit.admin.control.client import send_command
from mcp_audit.audit.factory import create_audit
from mcp_audit.capture.files import audit_files
from mcp_audit.config.settings import Settings
from mcp_audit.reports.build import Reporter
from support.processes import MCP_AUDIT, TIMEOUT_SECONDS, get_comparable_results, wait_until

QUICK_SERVER = [sys.executable, "-S", str(Path(__file__).with_name("stdio_server.py"))]


def check_recordings(*recordings):
    """Return the report of `check` for `recordings`."""
    reporter = Reporter(create_audit(Settings()), Settings())
    audit_files(reporter.audit, recordings)
    return reporter.build_report().model_dump(mode="json")


class StdioClient:
    """Runs the wrapper with its recording and report in `directory`. Exiting the context kills the wrapper."""

    def __init__(self, directory, *options, server=QUICK_SERVER, program=MCP_AUDIT, **popen):
        self.directory, self.request_count = directory, 0
        outputs = "--report", "report.json", "--record", "traffic.jsonl"
        with (directory / "stderr").open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, [*program, "stdio", *outputs, *options, "--", *server])),
                **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log} | popen,
                cwd=directory,
                start_new_session=True,
            )

    @property
    def stderr(self):
        return (self.directory / "stderr").read_text()

    def expect(self, text):
        wait_until(lambda: text in self.stderr)

    def send_command(self, command, *arguments):
        self.expect("auditing this server")
        return send_command(self.process.pid, command, *arguments)

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, method, params, **extra):
        self.write(json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **extra}).encode() + b"\n")

    def request(self, method, **params):
        self.request_count += 1
        self.send(method, params, id=self.request_count)
        return self.request_count

    def call(self, name="work", **arguments):
        return self.request(
            "tools/call", name=name, arguments=arguments, _meta={"progressToken": self.request_count + 1}
        )

    def read_line(self):
        return self.process.stdout.readline()

    def read(self):
        return json.loads(self.read_line())

    def initialize(self):
        self.request(
            "initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo={"name": "t", "version": "1"}
        )
        assert self.read()["result"]["serverInfo"]["name"] == "quick"
        self.send("notifications/initialized", {})
        return self

    def get_server_pid(self):
        self.call("pid")
        return int(self.read()["result"]["content"][0]["text"])

    def wait(self):
        return self.process.wait(TIMEOUT_SECONDS)

    def close(self):
        self.process.stdin.close()
        return self.wait()

    def read_final_report(self):
        """Return the final report, after asserting that the recording gives the same results."""
        wait_until(lambda: any(f"mcp-audit: {word}" in self.stderr for word in ("PASSED", "FAILED", "INCONCLUSIVE")))
        live = json.loads((self.directory / "report.json").read_text())
        assert live["internal_errors"] == []
        assert "Traceback" not in self.stderr
        assert get_comparable_results(check_recordings(self.directory / "traffic.jsonl")) == get_comparable_results(
            live
        )
        return live

    def get_finding_rule_ids(self):
        return [finding["rule"] for finding in self.read_final_report()["findings"]]

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            self.process.__exit__(*exc_info)
