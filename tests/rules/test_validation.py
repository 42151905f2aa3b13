"""A custom rule that cannot work is an error that names it, never a pass."""

import pytest

from mcp_audit.audit.factory import load_rule_set
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.reports.build import Reporter
from mcp_audit.rules.registry import load_built_in_rules
from mcp_audit.rules.validation import validate_check, validate_rule
from support.conversation import Conversation
from support.reporting import add_clean_call


def make_settings(tmp_path, arguments, body="return OK"):
    path = tmp_path / "house.py"
    decorator = f'@rule("house-rule", MUST, CLIENT, {arguments})'
    path.write_text(f"from mcp_audit.rules import *\n{decorator}\ndef check_house_rule(message):\n    {body}\n")
    return Settings(rules=[path])


def run_audit(settings):
    conversation = Conversation(rules=load_rule_set(settings.rules))
    reporter = Reporter(conversation.audit, settings)
    add_clean_call(conversation).wait(5)
    report = reporter.build_report()
    return report, next(rule.status for rule in report.rules if rule.rule == "house-rule")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('on.message(method="tool/call")', "method='tool/call' never matches; did you mean 'tools/call'?"),
        ('on.message(method="acme/search")', "filter on 'other'"),
        ('on.message(sender="Client")', "sender='Client' never matches; did you mean 'client'?"),
        ('on.message(kind=["request", "response"])', "kind='response' never matches"),
        ("on.message(kind=())", "kind is empty"),
        ('on.head(status="404")', "status='404' never matches; give an HTTP status as an integer"),
        ('on.head(media="json")', "use 'application/json', 'text/event-stream', 'other'"),
        ('on.end(role="POST")', "role='POST' never matches"),
        ('on.message(), revisions=["2025-11-26"]', "did you mean '2025-11-25'?"),
        ('on.message(), unless=["event-id-reuse"]', "did you mean 'event-id-reused'?"),
    ],
)
def test_mistyped_argument_is_rejected_with_rule_id(tmp_path, arguments, expected):
    with pytest.raises(UserError, match=r"house\.py: house-rule: ") as raised:
        load_rule_set(make_settings(tmp_path, arguments).rules)
    assert expected in str(raised.value)


def test_single_revision_given_as_string_runs(tmp_path):
    assert run_audit(make_settings(tmp_path, 'on.message(), revisions="2025-11-25"'))[1] == "passed"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('return message.method != "tools/call"', "the check returned False"),
        ('return "forbidden"', "the check returned a value of type str"),
        ("yield OK", "the check returned a value of type generator"),
        ("return Later(1, lambda: False)", "the check returned False"),
        ('return message.method != "tools/call" or 1 / 0', "ZeroDivisionError"),
    ],
)
def test_rule_without_valid_verdict_makes_run_inconclusive(tmp_path, body, expected):
    report, rule_status = run_audit(make_settings(tmp_path, "on.message()", body))
    assert (report.verdict.status, rule_status) == ("inconclusive", "not-observed")
    assert "house-rule" in report.verdict.summary
    assert report.internal_errors[0].startswith(f"house-rule: {expected}")


def test_built_in_rules_have_valid_arguments():
    rule_set = load_built_in_rules()
    assert [validate_rule(rule, rule_set.rules) for rule in rule_set.rules.values()] == [None] * len(rule_set.rules)
    assert not any(validate_check("tracker", check) for check in rule_set.trackers)
