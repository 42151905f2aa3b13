"""Each seeded bug produces exactly its own finding, and a conforming server produces none."""

import pytest

from mcp_audit.exercise.probe.scenarios import SCENARIOS
from mcp_audit.rules.registry import load_built_in_rules
from support.bugs.features import STATELESS_REVISION
from support.bugs.server import HANDSHAKE_REVISIONS, Server

TOKEN = "tok-4f9c2d7be1a05836"
WORK_ARGUMENTS = ("--call", "work", "--args", '{"steps": 3, "region": "zürich"}')
ASK_ARGUMENTS = ("--call", "ask")
POLL_ARGUMENTS = ("--call", "test_reconnection")
HANDSHAKE_ONLY, STATELESS_ONLY = {"revisions": HANDSHAKE_REVISIONS}, {"revisions": (STATELESS_REVISION,)}
LATEST_HANDSHAKE_ONLY = {"revisions": HANDSHAKE_REVISIONS[:1]}

# (bug, other server settings, scenario that detects the bug, extra arguments...)
BUGS = [
    ("absent-version-header-rejected", HANDSHAKE_ONLY, "version-header"),
    ("accept-negotiation-wrong:excluded", {}, "accept"),
    ("accept-negotiation-wrong:wildcard", {}, "accept"),
    ("bad-version-header-accepted", HANDSHAKE_ONLY, "version-header"),
    ("batch-rejected:partly", HANDSHAKE_ONLY, "batch"),
    ("batch-rejected:refused", HANDSHAKE_ONLY, "batch"),
    ("concurrent-posts-rejected", {"is_json_only": True}, "concurrent-posts"),
    ("header-mismatch-not-rejected:mcp-method", STATELESS_ONLY, "header-mismatch"),
    ("header-mismatch-not-rejected:mcp-name", STATELESS_ONLY, "header-mismatch"),
    ("header-mismatch-not-rejected:mcp-param-region", STATELESS_ONLY, "tool-headers", *WORK_ARGUMENTS),
    ("header-mismatch-not-rejected:mcp-protocol-version", STATELESS_ONLY, "header-mismatch"),
    ("initialize-error-omits-versions", STATELESS_ONLY, "lists"),
    ("input-responses-mishandled:extra", STATELESS_ONLY, "input-rounds", *ASK_ARGUMENTS),
    ("input-responses-mishandled:malformed", STATELESS_ONLY, "input-rounds", *ASK_ARGUMENTS),
    ("input-responses-mishandled:missing", STATELESS_ONLY, "input-rounds", *ASK_ARGUMENTS),
    ("invalid-meta-not-rejected:clientCapabilities", STATELESS_ONLY, "incomplete-meta"),
    ("invalid-meta-not-rejected:protocolVersion", STATELESS_ONLY, "incomplete-meta"),
    ("invalid-meta-not-rejected:status", STATELESS_ONLY, "incomplete-meta"),
    ("invalid-params-wrong-error:argument", {}, "unknown-names"),
    ("invalid-params-wrong-error:cursor", {}, "unknown-names"),
    ("invalid-params-wrong-error:level", {}, "invalid-log-level"),
    ("invalid-params-wrong-error:prompt", {}, "unknown-names"),
    ("invalid-token-not-401:any", {"token": TOKEN}, "bad-token"),
    ("invalid-token-not-401:session", {"token": TOKEN}, "bad-token"),
    ("invalid-tool-input-accepted", {}, "missing-argument", *WORK_ARGUMENTS),
    ("legacy-mechanism-honored:id", STATELESS_ONLY, "old-mechanisms"),
    ("legacy-mechanism-honored:refused", STATELESS_ONLY, "old-mechanisms"),
    ("legacy-mechanism-honored:verbs", STATELESS_ONLY, "old-mechanisms"),
    ("list-varies-by-connection", STATELESS_ONLY, "two-connections"),
    ("malformed-input-accepted:crash", {}, "malformed-input"),
    ("malformed-input-accepted:no-id", {}, "malformed-input"),
    ("missing-capability-error-wrong:code", STATELESS_ONLY, "input-rounds", *ASK_ARGUMENTS),
    ("missing-capability-error-wrong:status", STATELESS_ONLY, "input-rounds", *ASK_ARGUMENTS),
    ("origin-not-validated", {}, "foreign-origin"),
    ("origin-rejection-not-403", {}, "foreign-origin"),
    ("resource-not-found-uri-missing", {}, "unknown-names"),
    ("resource-not-found-wrong-error:code", {}, "unknown-names"),
    ("resource-not-found-wrong-error:empty", {}, "unknown-names"),
    ("sessionless-request-not-400", {}, "missing-session"),
    ("tampered-state-accepted", STATELESS_ONLY, "input-rounds", *ASK_ARGUMENTS),
    ("task-missing-from-list", LATEST_HANDSHAKE_ONLY, "task", *WORK_ARGUMENTS),
    ("task-operation-wrong-reply:finished", LATEST_HANDSHAKE_ONLY, "task", *WORK_ARGUMENTS),
    ("task-operation-wrong-reply:ignored", LATEST_HANDSHAKE_ONLY, "task", *WORK_ARGUMENTS),
    ("task-operation-wrong-reply:unknown", LATEST_HANDSHAKE_ONLY, "unknown-names"),
    ("terminated-session-served", HANDSHAKE_ONLY, "session-end"),
    ("terminated-session-wrong-status", HANDSHAKE_ONLY, "session-end"),
    ("tool-error-as-protocol-error", {}, "missing-argument", *WORK_ARGUMENTS),
    ("uninitialized-request-served", {}, "missing-session"),
    ("unknown-event-id-replayed:crash", LATEST_HANDSHAKE_ONLY, "unknown-event-id"),
    ("unknown-event-id-replayed:replay", LATEST_HANDSHAKE_ONLY, "unknown-event-id"),
    ("unknown-method-not-404:removed", STATELESS_ONLY, "removed-methods"),
    ("unknown-method-not-404:status", STATELESS_ONLY, "unknown-method"),
    ("unknown-method-wrong-error", HANDSHAKE_ONLY, "unknown-method"),
    ("unknown-session-not-404", HANDSHAKE_ONLY, "unknown-session"),
    ("unsupported-http-method-not-405", {}, "http-methods"),
    ("unsupported-version-error-wrong:data", STATELESS_ONLY, "unsupported-version"),
    ("unsupported-version-error-wrong:served", STATELESS_ONLY, "unsupported-version"),
    ("valid-header-rejected", STATELESS_ONLY, "header-spelling"),
    ("version-negotiation-wrong:echo", HANDSHAKE_ONLY, "made-up-version"),
    ("version-negotiation-wrong:swap", HANDSHAKE_ONLY, "made-up-version"),
    # Rules that apply to any client's traffic, and that the probe exercises deliberately.
    ("delete-status-unexpected", LATEST_HANDSHAKE_ONLY, "session-end"),
    ("discover-unimplemented", STATELESS_ONLY, "lists"),
    ("event-id-reused", LATEST_HANDSHAKE_ONLY, "lists"),
    ("get-reply-invalid", LATEST_HANDSHAKE_ONLY, "standalone-get"),
    ("notification-status-not-202", LATEST_HANDSHAKE_ONLY, "lists"),
    ("priming-event-missing", LATEST_HANDSHAKE_ONLY, "lists"),
    ("retry-field-missing", LATEST_HANDSHAKE_ONLY, "server-close", *POLL_ARGUMENTS),
]
# These also make the recovery from a cut fail, with this outcome.
BROKEN_RESUMES = [
    (
        "disconnect-treated-as-cancel",
        "gave-up",
        "resume-after-first-event",
        "--call",
        "work",
        "--args",
        '{"steps": 12}',
    ),
    ("replay-event-duplicated", "wrong-data", "resume-after-message", *WORK_ARGUMENTS),
    ("replay-event-lost", "wrong-data", "resume-after-loss", *WORK_ARGUMENTS),
    ("replay-from-other-session", "wrong-data", "resume-beside-session"),
    ("replay-from-other-stream", "wrong-data", "resume-beside-call", *WORK_ARGUMENTS),
    ("resume-refused", "gave-up", "resume-twice"),
    ("resumed-response-missing", "silent", "resume-after-first-event", *WORK_ARGUMENTS, "--timeout", "2"),
]


@pytest.mark.parametrize("case", BUGS, ids=lambda case: case[0])
def test_seeded_bug_produces_only_its_finding(run_probe, case):
    bug, settings, scenario, *arguments = case
    server = Server(bug, **settings)
    outcome = run_probe(server, "--scenario", scenario, "--fail-on", "advice", *arguments, token=server.token)
    assert outcome.rules == {bug.partition(":")[0]}
    assert {finding["party"] for finding in outcome.report["findings"]} == {"server"}
    assert outcome.status == 1


@pytest.mark.parametrize("case", BROKEN_RESUMES, ids=lambda case: case[0])
def test_broken_resume_fails_recovery(run_probe, case):
    bug, expected_outcome, scenario, *arguments = case
    outcome = run_probe(Server(bug, **LATEST_HANDSHAKE_ONLY), "--scenario", scenario, *arguments)
    assert outcome.rules == {bug}
    assert [(fault["outcome"], fault["party"]) for fault in outcome.report["faults"]] == [(expected_outcome, "server")]
    assert outcome.status == 1


def test_handshake_server_accepting_any_version_is_not_detected_as_stateless(run_probe):
    outcome = run_probe(Server("bad-version-header-accepted", is_stateless=True, is_json_only=True, **HANDSHAKE_ONLY))
    assert outcome.rules == {"bad-version-header-accepted"}
    assert STATELESS_REVISION not in outcome.report["notes"][0]


def test_every_probing_rule_has_seeded_bug():
    probing_rule_ids = {rule.id for rule in load_built_in_rules().rules.values() if rule.topic == "probing"}
    assert probing_rule_ids
    assert probing_rule_ids <= {case[0].partition(":")[0] for case in BUGS}


@pytest.mark.parametrize(
    ("settings", "arguments", "cut_count"),
    [
        ({}, (), 5),
        ({"token": TOKEN}, WORK_ARGUMENTS, 8),
        ({}, ASK_ARGUMENTS, 8),
        (HANDSHAKE_ONLY, POLL_ARGUMENTS, 5),
        (STATELESS_ONLY, WORK_ARGUMENTS, 0),
        ({"is_stateless": True}, (), 0),
        ({"is_json_only": True}, WORK_ARGUMENTS, 0),
        ({"supports_delete": False}, WORK_ARGUMENTS, 8),
    ],
    ids=["default", "work", "ask", "poll", "2026-07-28", "stateless", "json", "no-delete"],
)
def test_conforming_server_produces_no_finding(run_probe, settings, arguments, cut_count):
    server = Server(**settings)
    outcome = run_probe(server, "--fail-on", "advice", *arguments, token=server.token)
    assert outcome.report["findings"] == []
    assert [fault["outcome"] for fault in outcome.report["faults"]] == ["recovered"] * cut_count
    assert (outcome.status, outcome.stderr, outcome.report["unaudited"]) == (0, "", {})
    assert not (server.supports_delete and server.sessions)


@pytest.mark.parametrize("arguments", [WORK_ARGUMENTS, ASK_ARGUMENTS], ids=["work", "ask"])
def test_risky_scenarios_produce_no_finding_on_conforming_server(run_probe, arguments):
    names = ",".join(scenario.name for scenario in SCENARIOS if scenario.risk)
    outcome = run_probe(Server(), "--fail-on", "advice", "--scenario", names, *arguments)
    assert (outcome.status, outcome.rules) == (0, set())
