"""The report's description of calls that hung or failed without an injected fault."""

import pytest

from mcp_audit.reports.model import Report, Totals
from mcp_audit.reports.output import render_report
from mcp_audit.reports.verdict import get_exit_status
from support.conversation import call, initialize, prime
from support.reporting import ReportedConversation, add_clean_call, add_resumed_call


@pytest.fixture
def conversation():
    return ReportedConversation().handshake()


def get_single_call_status(conversation):
    [incomplete_call] = conversation.build_report().calls
    return incomplete_call.fate, incomplete_call.detail


def test_proxy_shutdown_leaves_hanging_call_pending(conversation):
    response = conversation.post(call(1)).stream(prime("a0"))
    conversation.wait(20)
    response.end("proxy", clean=False)
    assert get_single_call_status(conversation) == (
        "pending",
        "its stream is open, brought 1 event and is quiet for 20.0 s; no answer in 20.0 s",
    )


def test_proxy_shutdown_adds_no_timeline_row(conversation):
    response = conversation.post(call(1)).stream(prime("a0"))
    rows_before = conversation.reporter.timeline.buffer.get_rows_since()
    response.end("proxy", clean=False)
    assert conversation.reporter.timeline.buffer.get_rows_since() == rows_before


def test_proxy_shutdown_leaves_resumed_call_pending(conversation):
    conversation.post(call(1)).stream(prime("a0")).end(clean=False)
    conversation.wait(1).get("a0").stream().end("proxy", clean=False)
    assert get_single_call_status(conversation) == (
        "pending",
        "its stream was cut by the server; 1 try to resume; no answer in 1.0 s",
    )


def test_detail_includes_idle_time_before_cut(conversation):
    response = conversation.post(call(1)).stream(prime("a0"))
    conversation.wait(5)
    response.end(clean=False)
    assert "cut by the server after 5.0 s of silence" in get_single_call_status(conversation)[1]


def test_404_detail_includes_session_age(conversation):
    conversation.wait(0.5).post(call(1)).status(404)
    assert "HTTP 404, in a session 0.5 s old" in get_single_call_status(conversation)[1]


def test_verdict_counts_calls_lost_without_fault(conversation):
    conversation.post(call(1)).stream(prime("a0")).end(clean=False)
    assert conversation.build_report().verdict.summary == "1 call got no answer; no findings"
    assert "no answer" not in add_resumed_call(ReportedConversation()).build_report().verdict.summary


@pytest.mark.parametrize(("prepare", "expected_status"), [(lambda conversation: conversation, 2), (add_clean_call, 0)])
def test_unresponsive_server_is_inconclusive_unless_call_succeeded(prepare, expected_status):
    conversation = prepare(ReportedConversation())
    response = conversation.post(initialize(), {"mcp-session-id": None, "mcp-protocol-version": None})
    response.end("proxy", clean=False, view="sent").head(502, view="handed").end("proxy", view="handed")
    assert get_exit_status(conversation.build_report(), "error") == expected_status


def test_failed_command_fails_report():
    report = Report(totals=Totals(exchanges=1), command_failure="the command was stopped")
    assert (get_exit_status(report, "never"), report.verdict.status) == (1, "failed")
    assert '<failure message="the command was stopped"' in render_report(report, "junit")


def test_markdown_omits_unobserved_rules(conversation):
    text = render_report(add_clean_call(ReportedConversation()).build_report(), "markdown")
    assert "`event-id-reused`" in text and "`stdout-not-mcp`" not in text
