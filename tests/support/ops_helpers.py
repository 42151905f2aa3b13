"""Helpers for tests of a long-running proxy: its metrics, and the programs deployed with it."""

import re
import shutil
import sys
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from mcp_audit.admin.control.client import send_command
from support.processes import MCP_AUDIT, ROOT, Process

BENCHMARK_ORIGIN = [sys.executable, ROOT / "benchmarks" / "origin.py"]
FAILING_RULES = ROOT / "tests" / "support" / "failing_rules.py"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc and sets the limits of a process")
PATH_OPTIONS = {"fast": (), "flow": ("--no-fast",)}


def requires_programs(*programs):
    missing = [program for program in programs if shutil.which(program) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def get_violated_rule_ids(report):
    return [finding["rule"] for finding in report["findings"] if finding["severity"] != "advice"]


def http_get(url, **options):
    return httpx.get(url, trust_env=False, timeout=30, **options)


class MetricsClient:
    """The health and metrics of a proxy that was given --metrics."""

    def __init__(self, proxy):
        self.url = proxy.expect(r"metrics are at (http://[\d.:]+)")[1]

    def get_health_status(self):
        return http_get(f"{self.url}/health").status_code

    def get_text(self):
        return http_get(f"{self.url}/metrics").text

    def get_samples(self):
        return [sample for family in text_string_to_metric_families(self.get_text()) for sample in family.samples]

    def get_value(self, name, **labels):
        """Return the sum of all series of the metric `name` that have `labels`."""
        matching_samples = (sample for sample in self.get_samples() if sample.name == f"mcp_audit_{name}")
        return sum(sample.value for sample in matching_samples if labels.items() <= sample.labels.items())


class UnrecordedProxy(Process):
    """`mcp-audit proxy` with no recording, for traffic that is too large to keep."""

    def __init__(self, server, *arguments, **options):
        super().__init__(*MCP_AUDIT, "proxy", server, "--port", 0, *arguments, **options)
        self.url, port = self.expect(r"this URL: (http://[\d.]+:(\d+)\S*)").groups()
        self.port = int(port)

    def send_command(self, command, *arguments):
        return send_command(self.port, command, *arguments)

    def get_rss_megabytes(self, peak=False):
        """Return the RSS of both processes. With `peak`, return the peak RSS and reset it."""
        total_kib = 0
        for pid in (self.process.pid, self.get_audit_process().pid):
            total_kib += int(
                re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
            )
            if peak:
                Path(f"/proc/{pid}/clear_refs").write_text("5")
        return total_kib * 1024 / 1e6
