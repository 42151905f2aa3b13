"""Every format escapes text from traffic and omits secrets."""

import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mcp_audit.reports.finding_log import format_finding
from mcp_audit.reports.model import IncompleteCall, Report
from mcp_audit.reports.output import get_formats_by_suffix, render_report
from support.escaping_payloads import MARKUP, SECRETS, add_escaping_traffic, build_escaping_report
from support.reporting import ReportedConversation

CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\uffff\ud800-\udfff]")
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(scope="module")
def report():
    return build_escaping_report(ReportedConversation())


@pytest.mark.parametrize("format", sorted(set(get_formats_by_suffix().values())))
def test_output_has_no_control_characters_or_secrets(report, format):
    text = render_report(report, format)
    assert "onerror" in text
    assert CONTROL_CHARACTERS.findall(text) == []
    assert [secret for secret in SECRETS if secret in text] == []


def test_traffic_cannot_start_terminal_line(report):
    log_output = "\n".join(map(format_finding, add_escaping_traffic(ReportedConversation()).stop()))
    text = render_report(report, "text") + log_output
    assert "[bold]x[/nope]" in text
    assert not CONTROL_CHARACTERS.search(log_output)
    assert not re.search(r"^\s*(::error|# heading)", text, re.MULTILINE)


def test_json_preserves_original_text(report):
    assert json.loads(render_report(report, "json"))["notes"][-len(MARKUP) :] == list(MARKUP)


def test_junit_is_well_formed(report):
    root = ElementTree.fromstring(render_report(report, "junit").encode())
    assert MARKUP[0] in [failure.get("message").removeprefix("silent: ") for failure in root.iter("failure")]


def test_sarif_escapes_link_syntax(report):
    texts = [result["message"]["text"] for result in json.loads(render_report(report, "sarif"))["runs"][0]["results"]]
    assert any(r"\[a\](http://x.test)" in text for text in texts)


def test_markdown_has_no_live_markup_mention_or_link(report):
    blocks = MARKDOWN.parse(render_report(report, "markdown"))
    inline = [token for block in blocks for token in block.children or ()]
    plain_text = " ".join(token.content for token in inline if token.type == "text")
    assert not re.search(r"@octocat|#12|x\.test|:\+1:|onerror", plain_text)
    assert {token.attrs["href"] for token in inline if token.type == "link_open"} == {
        finding.spec for finding in report.findings
    }
    assert not [token for token in inline if token.type in ("html_inline", "image")]
    assert all(re.match("</?details>", block.content) for block in blocks if block.type == "html_block")
    assert sum(block.tag == "h1" for block in blocks) == 2  # one opening, one closing


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([*"`|\\ *_<>[]!#@~&-=.a1\n", "```", "<b>"]), min_size=1, max_size=12).map("".join))
def test_arbitrary_text_stays_in_markdown_cell(text):
    call = IncompleteCall(method=text, id=text, session="s", fate="broken", detail=text)
    blocks = MARKDOWN.parse(render_report(Report(calls=[call]), "markdown"))
    cells = [blocks[index + 1] for index, block in enumerate(blocks) if block.type == "td_open"]
    assert [cell.content for cell in cells[2:4]] == ["`s`", "broken"]
    assert {token.type for cell in cells for token in cell.children} <= {"text", "code_inline"}
