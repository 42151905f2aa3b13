"""The probe against the TypeScript SDK and the reference server."""

import json

import pytest

from support.capturing import invoke_cli
from support.peers import get_node_command, run_server

CALL_OPTIONS = ("--call", "trigger-long-running-operation", "--args", '{"duration": 0.6, "steps": 3}')


def run_probe(peer, *arguments):
    with run_server(*get_node_command(*peer)) as url:
        result = invoke_cli("probe", url, "--format", "json", *arguments)
    report = json.loads(result.stdout)
    assert (report["internal_errors"], report["incomplete"]) == ([], "")
    return result.exit_code, {finding["rule"] for finding in report["findings"]}, report["faults"]


def test_reference_server_resume_bug_is_reported():
    scenarios = "resume-after-loss,resume-after-message,resume-beside-call"
    status, rules, faults = run_probe(["everything.mjs"], *CALL_OPTIONS, "--scenario", scenarios, "--timeout", "3")
    # The server rejects a resume if it has stored a later event. Otherwise it accepts and sends nothing.
    assert {"resume-refused"} <= rules <= {"resume-refused", "resumed-response-missing"}
    assert [(fault["failed"], fault["party"]) for fault in faults] == [(True, "server")] * 3
    assert status == 1


@pytest.mark.parametrize("release", ["1.32", "2"])
def test_sdk_with_correct_event_store_recovers_from_every_cut(release):
    status, rules, faults = run_probe(["server.mjs", release], *CALL_OPTIONS, "--scenario", "resume-*")
    assert status == 0
    assert rules <= {"unknown-event-id-replayed"}  # the store in server.mjs throws on an ID that it lacks
    assert [fault["outcome"] for fault in faults] == ["recovered"] * 8
