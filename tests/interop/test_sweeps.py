"""A sweep finds the known bugs of the official clients, and attributes none to the server."""

import json

import pytest

from support.peers import get_peer_command
from support.processes import run_cli

RECOVERED = ("recovered", None, False)
NO_NEW_SESSION = ("gave-up", "client", False)


@pytest.mark.parametrize(
    ("client", "server", "expected_outcomes", "cause"),
    [
        (
            "client.mjs 1.32",
            "server.py",
            {"resume-cut-empty": ("silent", "client", True), "resume-cut-twice": RECOVERED},
            "last-event-id-missing",
        ),
        (
            "client.py",
            "server.mjs 1.32",
            {"resume-cut-empty": RECOVERED, "resume-cut-twice": ("wrong-data", "client", True)},
            "last-event-id-wrong",
        ),
    ],
)
def test_sweep_reports_client_cursor_and_expiry_bugs(get_server_url, client, server, expected_outcomes, cause):
    arguments = (
        "--scenario",
        "resume-*,expire-session",
        "--format",
        "json",
        "--",
        *get_peer_command(client),
        "--one-call",
        "{url}",
    )
    completed = run_cli("sweep", get_server_url(server), *arguments)
    report = json.loads(completed.stdout)
    matrix = {cell["scenario"]: (cell["outcome"], cell["party"], cell["failed"]) for cell in report["faults"]}
    assert matrix == expected_outcomes | {"expire-session": NO_NEW_SESSION}
    assert {finding["party"] for finding in report["findings"]} == {"client"}
    assert cause in next(cell["detail"] for cell in report["faults"] if cell["failed"])
    assert completed.returncode == 1


def test_legacy_transport_skips_inapplicable_scenarios(get_server_url):
    arguments = (
        "--scenario",
        "reframe-crlf,poll,status-503",
        "--format",
        "json",
        "--",
        *get_peer_command("client.mjs 1.4"),
        "{url}",
    )
    report = json.loads(run_cli("sweep", get_server_url("server.mjs 1.4 sse"), *arguments).stdout)
    assert [(cell["scenario"], cell["outcome"]) for cell in report["faults"]] == [
        ("status-503", "gave-up"),
        ("reframe-crlf", "recovered"),
    ]
    assert report["skipped"] == [{"check": "poll", "reason": "HTTP+SSE has no resumption"}]
    assert report["findings"] == []
