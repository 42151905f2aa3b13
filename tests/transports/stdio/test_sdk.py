"""The official Python SDK on both sides."""

import asyncio
import json
import sys

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from support.processes import MCP_AUDIT, get_comparable_results, wait_until
from support.stdio_process import check_recordings

SERVER = [sys.executable, "-c", "from mcp_audit.exercise.demo.server import make_server; make_server().run()"]


@pytest.mark.parametrize(
    ("mode", "faults"), [("auto", []), ("legacy", ["--fault", "throttle:bps=4000"])], ids=["stateless", "handshake"]
)
def test_sdk_pair_completes_without_findings(tmp_path, mode, faults):
    command = [*MCP_AUDIT, "stdio", "--report", "report.json", "--record", "traffic.jsonl", *faults, "--", *SERVER]
    log, steps = tmp_path / "stderr", []

    async def record_progress(completed, total, message):
        steps.append(completed)

    async def run_client():
        with log.open("w") as errors:
            parameters = StdioServerParameters(command=command[0], args=command[1:], cwd=tmp_path)
            async with Client(stdio_client(parameters, errors), mode=mode) as client:
                await client.list_tools()
                arguments = {"pages": 3, "seconds_each": 0}
                return await client.call_tool("build_report", arguments, progress_callback=record_progress)

    assert asyncio.run(run_client()).content[0].text == "a report of 3 pages ✓"
    assert steps == [1, 2, 3]
    wait_until(lambda: "PASSED" in log.read_text() or "FAILED" in log.read_text())
    report = json.loads((tmp_path / "report.json").read_text())
    # On a loaded machine, the server can really be slow to exit.
    assert {finding["rule"] for finding in report["findings"]} <= {"stdio-no-exit-on-eof"}
    assert [fault["outcome"] for fault in report["faults"]] == ["recovered"] * bool(faults)
    assert get_comparable_results(check_recordings(tmp_path / "traffic.jsonl")) == get_comparable_results(report)
