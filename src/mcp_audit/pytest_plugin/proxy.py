"""Runs `mcp-audit proxy` for a test, in a subprocess so that it shares no event loop with the test."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, Self
from urllib.parse import urlsplit

import pytest

from mcp_audit.admin.control.client import send_command
from mcp_audit.config.severity import SEVERITIES, Severity
from mcp_audit.errors import UserError
from mcp_audit.observations.types import CLIENT, SERVER, Party
from mcp_audit.reports import view_model
from mcp_audit.reports.escaping import to_single_line
from mcp_audit.reports.model import Finding, Report
from mcp_audit.reports.verdict import is_failing

__tracebackhide__ = True
_TIMEOUT_SECONDS = 60.0


def _fail_test(message: str, report: Report | None = None) -> NoReturn:
    pytest.fail("\n\n".join([message, *(_describe_report(report) if report else ())]))


def _describe_report(report: Report) -> list[str]:
    """Return the paragraphs of a failure message. Omit the report's verdict, which may differ from the assertion's."""
    faults = [f"{fault.fault} ({fault.outcome}): {view_model.describe_fault(fault)}" for fault in report.faults]
    findings = [
        f"{finding.severity}[{finding.rule}] {view_model.describe_finding(finding, report)}"
        for finding in report.findings
    ]
    gaps = [f"Not checked: {gap}" for gap in view_model.list_gaps(report)]
    return ["\n".join(map(to_single_line, paragraph.split("\n"))) for paragraph in (*faults, *findings, *gaps)]


class AuditProxy:
    """A proxy subprocess. Each `assert_` method first ends the audit, because some verdicts are final only then."""

    def __init__(self, server_url: str | Path, *options: object, faults: str | Iterable[str] = ()) -> None:
        """A Path names a capture, which is served as a mock."""
        self._final_report: Report | None = None
        self._directory = tempfile.TemporaryDirectory(prefix="mcp-audit-")
        self._log_path = Path(self._directory.name) / "log"
        fault_arguments = [f"--fault={spec}" for spec in ([faults] if isinstance(faults, str) else faults)]
        arguments = [
            "--port=0",
            "--stop-on-stdin",
            *fault_arguments,
            *map(str, options),
            "--log=json",
            "--format=json",
            "--",
            str(server_url),
        ]
        with self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "mcp_audit",
                    "mock" if isinstance(server_url, Path) else "proxy",
                    *arguments,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        try:
            self.port = self._wait_for_port()
        except BaseException:
            self._kill_and_clean_up()
            raise
        if isinstance(server_url, Path):
            server_url = "http://127.0.0.1/mcp"
        target = urlsplit(server_url if "://" in server_url else f"http://{server_url}")
        self.url = target._replace(scheme="http", netloc=f"127.0.0.1:{self.port}").geturl()

    def arm(self, *faults: str) -> None:
        """Arm faults, such as "cut:after=2"."""
        for spec in faults:
            self._send_command("add", spec)

    def clear(self) -> None:
        """Disarm every fault."""
        self._send_command("clear")

    def cut(self) -> None:
        """Cut the newest stream that a call waits on, now."""
        self._send_command("cut")

    def report(self) -> Report:
        """Return the current report without ending the audit."""
        return self._final_report or Report.model_validate(self._send_command("report"))

    def finish(self) -> Report:
        """End the audit and return the final report."""
        if self._final_report is None:
            assert self._process.stdin is not None
            with suppress(OSError, ValueError):  # EOF alone would not arrive while a forked process has the pipe
                os.write(self._process.stdin.fileno(), b"\n")
            if not (stdout := self._process.communicate(timeout=_TIMEOUT_SECONDS)[0]):
                _fail_test(f"mcp-audit ended without a report:\n{self._read_log()}")
            self._final_report = Report.model_validate_json(stdout)
        return self._final_report

    def assert_clean(self, *, fail_on: Severity | None = None, party: Party | None = None) -> None:
        """Assert that the audit is conclusive, has no new finding at or above `fail_on`, and no recovery failed."""
        if fail_on not in (None, *SEVERITIES) or party not in (None, CLIENT, SERVER):
            raise ValueError(f"fail_on is one of {', '.join(SEVERITIES)}, and party is {CLIENT} or {SERVER}")
        report = self._finish_with_traffic()
        threshold = fail_on or report.threshold
        findings = [
            finding for finding in report.findings if is_failing(finding, threshold) and party in (None, finding.party)
        ]
        faults = [fault for fault in report.faults if fault.failed and (party is None or fault.party in (None, party))]
        if findings or faults:
            names = dict.fromkeys([*(finding.rule for finding in findings), *(fault.fault for fault in faults)])
            filtered_report = report.model_copy(update={"findings": findings, "faults": faults})
            _fail_test(f"the MCP traffic is not clean: {', '.join(names)}", filtered_report)
        if report.incomplete or report.verdict.status == "inconclusive":
            _fail_test(f"the audit is inconclusive: {report.incomplete or 'a fault never fired'}", report)

    def assert_finding(self, rule: str, *, party: Party | None = None) -> Finding:
        """Assert that `rule` was violated, by `party` if given, and return the finding."""
        report = self._finish_with_traffic()
        for finding in report.findings:
            if finding.rule == rule and party in (None, finding.party):
                return finding
        status = next((rule_result.status for rule_result in report.rules if rule_result.rule == rule), None)
        reasons = {
            "passed": "the rule passed",
            "failed": "only the other party violated it",
            "not-observed": "it applied to none of the traffic",
            None: "no such rule is in use (see `mcp-audit rules`)",
        }
        _fail_test(f"expected a finding of {rule}, but {reasons[status]}", report)

    def assert_recovered(self) -> None:
        """Assert that every fault fired, the client got its response each time, and no tool ran twice unsafely."""
        report = self._finish_with_traffic()
        if not report.faults:
            _fail_test("no fault was armed and left to fire, so there was nothing to recover from")
        if unrecovered_faults := [fault for fault in report.faults if fault.outcome != "recovered"]:
            _fail_test(
                f"not recovered: {'; '.join(f'{fault.fault} ({fault.outcome})' for fault in unrecovered_faults)}",
                report,
            )
        if report.incomplete:
            _fail_test(f"the audit is inconclusive: {report.incomplete}", report)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self.finish()  # writes the files that the options request
        finally:
            self._kill_and_clean_up()

    def _kill_and_clean_up(self) -> None:
        with self._directory, self._process:
            self._process.kill()

    def _finish_with_traffic(self) -> Report:
        report = self.finish()
        if not report.totals.exchanges:
            _fail_test("no MCP traffic was seen: give the client the proxy's `url`, and not the server's")
        return report

    def _send_command(self, command: str, *arguments: object) -> Any:
        if self._final_report is not None:
            _fail_test("the audit ended with the first assertion; start another proxy for more traffic")
        try:
            return send_command(self.port, command, *arguments)
        except UserError as error:
            cause = str(error)
        _fail_test(f"mcp-audit: {cause}")

    def _wait_for_port(self) -> int:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            for line in self._read_log().splitlines(keepends=True):
                if line.startswith("{") and line.endswith("}\n") and '"event": "listening"' in line:
                    return int(json.loads(line)["port"])
            time.sleep(0.02)
        _fail_test(f"the proxy did not start: {self._read_log()}")

    def _read_log(self) -> str:
        return self._log_path.read_text(errors="replace")
