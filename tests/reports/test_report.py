"""The report model: verdict, baseline, merging and incomplete calls."""

import json

import pytest

from mcp_audit.errors import UserError
from mcp_audit.reports.baseline import get_finding_identity
from mcp_audit.reports.incomplete_calls import MAX_LISTED_CALLS
from mcp_audit.reports.merge import merge_reports
from mcp_audit.reports.model import FaultOutcome, Report, Totals
from mcp_audit.reports.output import render_report
from mcp_audit.reports.verdict import get_exit_status
from support.conversation import call, event, prime, result
from support.reporting import ReportedConversation, add_clean_call, add_resumed_call, add_violations


@pytest.mark.parametrize(
    ("fault", "status", "verdict"),
    [
        ({"outcome": "recovered"}, 0, "passed: no findings; 1 fault: 1 recovered"),
        ({"outcome": "gave-up"}, 0, "passed: 1 fault: 1 gave up; no findings"),
        ({"outcome": "silent", "failed": True}, 1, "failed: recovery failed after the fault; no findings"),
        ({"outcome": "not-triggered"}, 2, "inconclusive: no findings; 1 fault: 1 never fired"),
        ({"outcome": "not-triggered", "scenario": "cut"}, 0, "passed: no findings"),
    ],
)
def test_verdict_matches_exit_status(fault, status, verdict):
    report = Report(totals=Totals(exchanges=1), faults=[FaultOutcome(fault="cut", detail="", **fault)])
    assert get_exit_status(report, "error") == status
    assert f"{report.verdict.status}: {report.verdict.summary}" == verdict


def test_no_traffic_is_inconclusive():
    assert (get_exit_status(Report(), "never"), Report().verdict.status) == (2, "inconclusive")


def test_fail_on_never_affects_exit_status_but_not_verdict():
    report = add_violations(ReportedConversation(fail_on="never")).build_report()
    assert (get_exit_status(report, "never"), report.verdict.status) == (0, "failed")


def test_build_report_returns_snapshot_without_side_effects():
    conversation = ReportedConversation()
    conversation.audit.observation_listeners.append(
        lambda observation: snapshots.append(
            (report := conversation.reporter.build_report(), render_report(report, "json"))
        )
    )
    snapshots = []
    final, expected = (
        add_resumed_call(conversation).build_report(),
        add_resumed_call(ReportedConversation()).build_report(),
    )
    assert all(render_report(report, "json") == text for report, text in snapshots)
    assert (final.faults, final.rules, final.totals) == (expected.faults, expected.rules, expected.totals)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_known_findings_do_not_fail_another_run(tmp_path, encoding):
    baseline = tmp_path / "baseline.json"
    baseline.write_text(
        render_report(add_violations(ReportedConversation("http://127.0.0.1:1111/mcp")).build_report(), "json"),
        encoding,
        newline="\r\n",
    )
    conversation = add_violations(ReportedConversation("http://127.0.0.1:2222/mcp", baseline=baseline).wait(99))
    conversation.post(call(3)).stream(event(result(3), id="c1")).end()
    report = conversation.build_report()
    assert [finding.known for finding in report.findings] == [True, True]
    assert (get_exit_status(report, "advice"), report.verdict.summary) == (
        0,
        "no new findings; 2 known from the baseline",
    )


@pytest.mark.parametrize("change", [{"party": "client"}, {"group": "another tool"}, {"rule": "another-rule"}])
def test_finding_absent_from_baseline_fails(tmp_path, change):
    earlier = add_violations(ReportedConversation()).build_report().model_dump()
    earlier["findings"][0] |= change
    (tmp_path / "baseline.json").write_text(json.dumps(earlier))
    assert (
        get_exit_status(
            add_violations(ReportedConversation(baseline=tmp_path / "baseline.json")).build_report(), "error"
        )
        == 1
    )


def test_finding_identity_ignores_ports_and_pseudonyms():
    def has_same_identity(first, other):
        return get_finding_identity("rule", "server", first) == get_finding_identity("rule", "server", other)

    assert has_same_identity("http://[::1]:80/a masked-0123456789", "http://[::1]:81/a masked-abcdefabcd")
    assert not has_same_identity("http://h:80/a", "http://h:80/b") and not has_same_identity("tool:1", "tool:2")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read the baseline .* No such file"),
        ("", "is not JSON"),
        ("<html>", "is not JSON"),
        pytest.param("[" * 1_000_000, "nested too deeply", id="deep"),
        ("[]", "is not a JSON report of mcp-audit"),
        ('{"version": "2.1.0", "runs": []}', "is not a JSON report of mcp-audit"),
        ('{"format_version": 2, "findings": []}', "has format version 2"),
        ('{"format_version": 1, "findings": [{"rule": "a", "party": "Server"}]}', "finding 1 of the baseline"),
    ],
)
def test_invalid_baseline_is_rejected_with_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "baseline.json").write_text(content)
    with pytest.raises(UserError, match=cause):
        ReportedConversation(baseline=tmp_path / "baseline.json")


def test_merge_sums_counts_and_keeps_highest_precedence_status():
    runs = [
        add_resumed_call(ReportedConversation()).build_report(),
        add_violations(ReportedConversation()).build_report(),
        add_violations(ReportedConversation().wait(9)).build_report(),
    ]
    merged = merge_reports(runs)
    statuses = {rule.rule: rule.status for rule in merged.rules}
    assert [(finding.severity, finding.count) for finding in merged.findings] == [("error", 2), ("warning", 2)]
    assert (statuses["priming-event-missing"], statuses["priming-event-to-old-client"]) == ("failed", "not-observed")
    assert (merged.totals.sessions, merged.ended, merged.faults) == (3, runs[2].ended, runs[0].faults)
    assert [rows.title for rows in merged.timelines] == ["cut", "no fault", "no fault"]
    assert runs[1].findings[0].count == 1
    assert merge_reports([]) == Report()


def test_only_incomplete_calls_are_listed_and_overflow_is_counted():
    conversation = add_clean_call(ReportedConversation())
    assert conversation.wait(60).reporter.build_report().calls == []
    conversation.post(call(2)).stream(prime("b0", 500)).end(clean=False)
    assert [(entry.id, entry.fate) for entry in conversation.reporter.build_report().calls] == [("2", "broken")]
    for index in range(MAX_LISTED_CALLS + 9):
        conversation.post(call(10 + index)).status(503)
    report = conversation.build_report()
    assert (len(report.calls), report.calls_omitted) == (MAX_LISTED_CALLS, 10)
    assert report.calls[-1].detail == "failed with HTTP 503"
