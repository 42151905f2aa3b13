from mcp_audit.config.settings import Settings
from mcp_audit.reports.build import Reporter
from support.oauth import OAuthConversation


def send_failing_login(conversation):
    conversation.discover_endpoints().request_token({"error": "invalid_grant", "error_description": "expired"}, 400)
    conversation.stop()


def test_failed_login_has_its_last_step_and_the_server_error():
    conversation = OAuthConversation()
    reporter = Reporter(conversation.audit, Settings())
    send_failing_login(conversation)
    [login] = reporter.build_report().logins
    assert (login.status, login.stopped_at, login.steps[-1].error) == ("failed", "token", "invalid_grant: expired")


def test_rejected_api_key_is_not_a_login():
    conversation = OAuthConversation()
    reporter = Reporter(conversation.audit, Settings())
    conversation.reject_call("api-key", resource_metadata=None).stop()
    assert reporter.build_report().logins == []


def test_timeline_has_one_lane_for_the_login():
    conversation = OAuthConversation()
    reporter = Reporter(conversation.audit, Settings(), format="html")
    rows, add_row = [], reporter.timeline.buffer.add_row
    reporter.timeline.buffer.add_row = lambda row: rows.append(row) or add_row(row)
    send_failing_login(conversation)
    [lane] = {row[2:4] for row in rows if row[5].startswith("OAuth ")}
    labels = [row[5] for row in rows if row[2:4] == lane and row[0] in ("request", "response", "fate")]
    assert labels[0] == "OAuth challenge"
    assert labels[-3:] == ["OAuth token", "HTTP 400 invalid_grant: expired", "failed"]
