"""The verdict and its summary account for lost calls and unobserved traffic."""

import pytest

from mcp_audit.reports.model import FaultOutcome, Report, Totals
from mcp_audit.reports.verdict import get_exit_status
from support.conversation import call, error, initialize, request, result
from support.reporting import ReportedConversation, add_clean_call, add_resumed_call

CHALLENGE = {"www-authenticate": 'Bearer resource_metadata="http://mcp.test/.well-known/oauth-protected-resource"'}
NO_SESSION = {"mcp-session-id": None, "mcp-protocol-version": None}


def test_failed_login_is_inconclusive():
    conversation = ReportedConversation()
    conversation.post(initialize(), NO_SESSION).status(401, CHALLENGE)
    report = conversation.build_report()
    assert (report.verdict.status, get_exit_status(report, "error")) == ("inconclusive", 2)
    assert report.incomplete == "no call succeeded (the server answered HTTP 401)"


def test_failed_login_after_unauthenticated_handshake_is_inconclusive():
    conversation = ReportedConversation().handshake()
    conversation.post(request(1, "ping")).json(result(1, {}))
    conversation.post(call(2)).status(401, CHALLENGE)
    assert (
        conversation.build_report().incomplete == "no call succeeded after the handshake (the server answered HTTP 401)"
    )


def test_successful_second_login_passes():
    conversation = ReportedConversation()
    conversation.post(initialize(), NO_SESSION).status(401, CHALLENGE)
    assert add_clean_call(conversation).build_report().verdict.status == "passed"


def test_traffic_with_only_error_responses_is_inconclusive():
    conversation = ReportedConversation()
    conversation.post(call(1)).json(error(1, -32603))
    assert conversation.build_report().verdict.summary == "no findings; incomplete: no call succeeded"


def test_summary_starts_with_call_lost_without_fault():
    conversation = add_resumed_call(ReportedConversation())
    conversation.post(call(2, "other")).status(503)
    assert conversation.build_report().verdict.summary.startswith("1 call got no answer; ")


def test_summary_starts_with_gave_up_faults():
    faults = [FaultOutcome(fault="cut", outcome=outcome, detail="") for outcome in ["gave-up"] * 18 + ["recovered"] * 2]
    report = Report(totals=Totals(exchanges=1), faults=faults)
    assert report.verdict.summary == "20 faults: 18 gave up, 2 recovered; no findings"


@pytest.mark.parametrize(("require_recovery", "expected_status"), [(False, 0), (True, 1)])
def test_gave_up_fails_only_with_require_recovery(require_recovery, expected_status):
    conversation = ReportedConversation(require_recovery=require_recovery).handshake()
    conversation.post(call(1)).injected(503)
    conversation.delete().status(200)
    report = conversation.build_report()
    assert [fault.outcome for fault in report.faults] == ["gave-up"]
    assert get_exit_status(report, "error") == expected_status
    assert "1 gave up" in report.verdict.summary.partition(";")[0]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, ("inconclusive", 2)), ({"failed": True}, ("failed", 1)), ({"scenario": "cut"}, ("passed", 0))],
)
def test_undecided_fault_is_inconclusive_outside_sweep(changes, expected):
    fault = FaultOutcome(fault="cut", outcome="silent", detail="", **changes)
    report = Report(totals=Totals(exchanges=1), faults=[fault])
    assert (report.verdict.status, get_exit_status(report, "error")) == expected
