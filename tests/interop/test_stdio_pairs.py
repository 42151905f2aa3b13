"""Real SDK pairs with `mcp-audit stdio` wrapping the server."""

import json
from subprocess import run

import pytest

from support.peers import get_peer_command
from support.processes import MCP_AUDIT

# Every revision says that a client SHOULD first close the server's input. These releases begin with SIGTERM.
SIGNALLED = {("stdio-signalled-before-eof", "client")}


@pytest.mark.parametrize(
    ("client", "server", "revision", "findings"),
    [
        ("client.mjs 1.4", "everything.mjs stdio", "2024-11-05", SIGNALLED),
        ("client.mjs 1.32", "server.mjs 1.12 stdio", "2025-03-26", set()),
        ("client.mjs 2", "server.mjs 1.17 stdio", "2025-06-18", set()),
        ("client.py --auto", "everything.mjs stdio", "2025-11-25", set()),
        ("client.py --auto", "server.mjs 2 stdio", "2026-07-28", set()),
        ("client.mjs 2 --auto", "server.py stdio", "2026-07-28", set()),
    ],
)
def test_sdk_pairs_have_no_false_positives(tmp_path, client, server, revision, findings):
    report_path, recording = tmp_path / "report.json", tmp_path / "traffic.jsonl"
    wrapper = [*MCP_AUDIT, "stdio", "--report", report_path, "--record", recording, "--"]
    # The wrapper holds the client's standard error, so this also waits for its reports.
    completed = run(
        [*get_peer_command(client), "--", *wrapper, *get_peer_command(server)],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert completed.stdout == "done\n", completed.stderr
    report = json.loads(report_path.read_text())
    assert {(finding["rule"], finding["party"]) for finding in report["findings"]} == findings
    assert (report["calls"], report["unaudited"], report["internal_errors"]) == ([], {}, [])
    assert report["totals"]["calls"] >= 8
    passed = {rule["rule"] for rule in report["rules"] if rule["status"] == "passed"}
    assert ("result-type-invalid" in passed) == (revision == "2026-07-28")
    assert revision in recording.read_text()
