import re
from pathlib import Path

import pytest

from mcp_audit.app.settings_loader import load_settings
from mcp_audit.audit.factory import create_audit
from mcp_audit.errors import UserError
from support.capturing import invoke_cli, record_observations
from support.conversation import Conversation, call, result

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "mcp-audit.toml"


def read_doc_example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)[1]


def test_documented_settings_load_with_bom_and_crlf(config_path):
    config_path.write_text(read_doc_example("settings.md", "toml"), "utf-8-sig", newline="\r\n")
    settings = load_settings(config_path)
    assert (settings.fail_on, settings.deadlines.response, settings.deadlines.grace) == ("warning", 30, 2)
    assert settings.report == [config_path.with_name("audit.html")]


def test_list_overrides_append_and_scalar_overrides_replace(config_path, monkeypatch):
    config_path.write_text('report = "a.json"\nfail_on = "never"\nseed = 1\n[fault]\nkind = "cut"')
    monkeypatch.chdir(config_path.parent)
    settings = load_settings(report=["b.md"], fail_on="advice", seed=None, fault=["delay"])
    assert (settings.report, settings.fail_on, settings.seed) == ([Path("a.json"), Path("b.md")], "advice", 1)
    assert settings.fault == [{"kind": "cut"}, "delay"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('fail-on = "never"', "there is no setting called 'fail-on'; did you mean 'fail_on'?"),
        ("[deadlines]\nrespons = 1", "did you mean 'deadlines.response'?"),
        ("grace = 1", "did you mean 'deadlines.grace'?"),
        ('[limits]\nignore = ["x"]', "move ignore above the first [table]"),
        ('[severity]\nfail_on = "never"', "move fail_on above the first [table]"),
        ("[tool.other]\nx = 1", "the settings are report, "),
        ('fail_on = "warn"', "not 'warn'; did you mean 'warning'?"),
        ('ignore = ["event-id-reuse"]', "no rule called 'event-id-reuse'; did you mean 'event-id-reused'?"),
        ('severity = {event_id_reused = "advice"}', "did you mean 'event-id-reused'?"),
        ('severity = {event-id-reused = "Error"}', "did you mean 'error'?"),
        ("drain = true", "drain: should be a valid number"),
        ("[deadlines]\ngrace = -1", "grace should be a positive number"),
        ("[deadlines]\ngrace = nan", "grace"),
        ("[limits]\nsessions = 0", "sessions should be a positive number"),
        ("mask = ['a', '(']", "pattern 2 is not a regular expression"),
        ("mask = ['a*']", "pattern 1 matches empty text"),
        ("ui = yes", "not valid TOML: Invalid value (at line 1, column 6)"),
    ],
)
def test_invalid_setting_error_gives_path_and_cause(config_path, content, expected_message):
    config_path.write_text(content)
    with pytest.raises(UserError, match=f"{re.escape(str(config_path))}: .*{re.escape(expected_message)}"):
        load_settings(config_path)


def test_documented_custom_rule_gives_finding(config_path):
    config_path.with_name("house_rules.py").write_text(read_doc_example("custom-rules.md", "python"))
    config_path.write_text(read_doc_example("custom-rules.md", "toml"))
    conversation = Conversation().handshake()
    conversation.post(call(1, "delete_file", reason="stale")).json(result(1))
    conversation.post(call(2, "delete_file")).json(result(2))
    record_observations(conversation.observations, recording := config_path.with_name("r.jsonl"))
    completed = invoke_cli(
        "check", recording, "--config", config_path, "--rules", config_path.with_name("house_rules.py")
    )
    assert completed.exit_code == 1
    assert '"delete_file" was called without a reason' in completed.stdout
    assert invoke_cli("check", recording, "--config", config_path, "--ignore", "delete-needs-reason").exit_code == 0


_RULE = "from mcp_audit.rules import *\nmine = rule({})(lambda message: None)"


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (None, "No such file"),
        ("def (", "SyntaxError"),
        ("\nimport nothing_of_the_kind", "line 2: ModuleNotFoundError"),
        ("x = 1", "it defines no rule"),
        (_RULE.format("'event-id-reused', MUST, None, on.message()"), "there are two rules called event-id-reused"),
        (_RULE.format("'mine', 'fatal', None, on.message()"), "mine: give MUST"),
        (_RULE.format("'mine', MUST, None, on.message"), "mine: its hook should be a call"),
    ],
)
def test_invalid_rule_file_error_gives_path_and_cause(tmp_path, source, expected_message):
    path = tmp_path / "mine.py"
    if source:
        path.write_text(source)
    with pytest.raises(UserError, match=f"mine.py: {expected_message}"):
        create_audit(load_settings(rules=[path]))
