"""Each format, validated with an independent parser."""

import io
import json
import re
from pathlib import Path

import jsonschema
import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt
from sarif_pydantic import Sarif

from mcp_audit.reports.finding_log import format_finding
from mcp_audit.reports.model import Report
from mcp_audit.reports.output import get_formats_by_suffix, print_report, render_report
from support.conversation import call, prime
from support.reporting import ReportedConversation, add_clean_call, add_resumed_call, add_violations, build_sweep_report

SCHEMA = Path(__file__).parents[2] / "docs" / "report.schema.json"
FORMATS = sorted(set(get_formats_by_suffix().values()))


@pytest.fixture(scope="module")
def report():
    return add_violations(ReportedConversation()).build_report()


def parse_junit(report):
    suites = JUnitXml.fromstring(render_report(report, "junit").encode())
    return suites, {case.name: [type(result) for result in case.result] for suite in suites for case in suite}


def test_cli_offers_every_format():
    from mcp_audit.cli.options import FORMATS as cli_formats

    assert sorted(cli_formats) == FORMATS


@pytest.mark.parametrize("format", FORMATS)
def test_empty_report_renders(format):
    assert render_report(Report(), format).strip()


def test_text_finding_has_compiler_error_layout(report):
    text = render_report(report, "text")
    finding = report.findings[0]
    assert text.startswith(f"error[response-on-get-stream] the server\n  {finding.message}\n  --> http://mcp.test/mcp")
    assert "   |   id: g1\n" in text
    assert f"   = fix: {finding.fix}\n   = spec: {finding.spec}\n" in text
    assert re.search(
        r"\d+ rules passed, 2 failed, \d+ not observed\nFAILED: 1 error, 1 warning for the server\n$", text
    )


def test_finding_log_has_message_fix_and_spec_lines():
    first, fix, spec = format_finding(add_violations(ReportedConversation()).stop()[0]).split("\n")
    assert first.startswith("error[response-on-get-stream] the server: ")
    assert fix.startswith("  fix: ") and spec.startswith("  spec: https://")


@pytest.mark.parametrize(
    ("is_terminal", "no_color", "is_coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_requires_terminal_and_unset_no_color(report, monkeypatch, is_terminal, no_color, is_coloured):
    stdout = io.StringIO()
    stdout.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stdout", stdout)
    for name, value in {"NO_COLOR": no_color, "TERM": "xterm", "COLUMNS": "60"}.items():
        monkeypatch.setenv(name, value)
    print_report(report, "text")
    assert ("\x1b[" in stdout.getvalue()) == is_coloured
    assert report.findings[0].spec in stdout.getvalue()
    assert (report.findings[0].fix in stdout.getvalue()) != is_terminal  # wrapped only on a terminal


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_human_readable_formats_list_faults_calls_and_gaps(format):
    conversation = add_resumed_call(ReportedConversation())
    conversation.post(call(2)).stream(prime("b0", 500))
    conversation.audit.context.unaudited["a message was too large"] += 2
    conversation.reporter.add_skipped_check("resuming", "no tool runs long enough")
    text = render_report(conversation.wait(5).build_report(), format)
    assert "the client resumed once and got its answer" in text
    assert "its stream was cut by the proxy; 1 try to resume; answered after 0.6 s" in text
    assert "no answer in 5.0 s" in text
    assert "a message was too large (2 times)" in text
    assert "skipped resuming: no tool runs long enough" in text


def test_sweep_renders_matrix_with_repro_command_for_failures():
    report = build_sweep_report()
    text, markdown = render_report(report, "text"), render_report(report, "markdown")
    assert re.search(r"scenario +tools/call work +tools/list", text)
    assert re.search(r"cut early +recovered +SILENT", text) and re.search(r"cut late +not-triggered +-", text)
    assert "| cut early | recovered | ❌ **silent** |" in markdown
    assert "<table>" in MarkdownIt("commonmark").enable("table").render(markdown)
    for page in (text, markdown, render_report(report, "html")):
        assert re.findall(r"mcp-audit run URL --fault (\S+)", page) == ["cut:after=1"]


def test_json_matches_published_schema_and_round_trips(report):
    for candidate in (report, build_sweep_report(), Report()):
        document = json.loads(render_report(candidate, "json"))
        jsonschema.validate(document, json.loads(SCHEMA.read_text()))
        assert Report.model_validate(document).model_dump() == document


def test_junit_failures_match_exit_status(report):
    suites, results = parse_junit(report)
    assert results["response-on-get-stream"] == [Failure]
    assert results["priming-event-missing"] == results["priming-event-to-old-client"] == [Skipped]
    assert results["sse-stream-broken"] == results["MCP traffic was seen"] == []
    assert (suites.tests, suites.failures, suites.errors) == (len(results), 1, 0)
    assert parse_junit(report.model_copy(update={"fail_on": "warning"}))[1]["priming-event-missing"] == [Failure]
    assert parse_junit(Report())[1] == {"MCP traffic was seen": [Error]}


def test_junit_has_case_per_sweep_cell():
    results = parse_junit(build_sweep_report())[1]
    assert results["cut early on tools/call work"] == []
    assert results["cut early on tools/list"] == [Failure]
    assert results["cut late on tools/call work"] == [Skipped]


def test_sarif_has_result_per_finding_and_failed_recovery(report):
    (run,) = Sarif.model_validate_json(render_report(report, "sarif")).runs
    levels = [(result.rule_id, result.level.value) for result in run.results]
    assert levels == [("response-on-get-stream", "error"), ("priming-event-missing", "warning")]
    assert all(result.locations[0].physical_location for result in run.results)
    (run,) = Sarif.model_validate_json(render_report(build_sweep_report(), "sarif")).runs
    assert [result.rule_id for result in run.results] == ["recovery-failed"]
    assert "recovery-failed" in [rule.id for rule in run.tool.driver.rules]


def test_sarif_distinguishes_passed_from_not_observed():
    (run,) = json.loads(render_report(add_clean_call(ReportedConversation()).build_report(), "sarif"))["runs"]
    statuses = {rule["id"]: rule["properties"]["status"] for rule in run["tool"]["driver"]["rules"]}
    assert run["results"] == []
    assert (statuses["priming-event-missing"], statuses["response-on-get-stream"]) == ("passed", "not-observed")
