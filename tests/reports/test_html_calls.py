"""The HTML report's table and chart of calls, its links and its accessibility, in a real browser."""

import pytest
from playwright.sync_api import expect

from mcp_audit.reports import timeline_calls
from mcp_audit.reports.merge import merge_reports
from support.browser import list_serious_violations
from support.conversation import call, prime, result
from support.reporting import ReportedConversation, add_resumed_call, add_violations, build_sweep_report


def build_deployment_report(interval_seconds=60):
    """From 08:00 UTC, one call an interval: the third is slow, and the fifth fails, for a second client and server."""
    conversation = ReportedConversation().handshake()
    other_client = conversation.add_client(url="http://other.test/mcp").handshake()
    for id, tool in enumerate(["search", "search_all", "slow", "search", "failing", *["plain"] * 20], 1):
        response = (other_client if tool == "failing" else conversation).post(call(id, tool))
        conversation.wait(6 if tool == "slow" else 0)
        response.json(result(id, {"content": [], "isError": tool == "failing"}))
        conversation.wait(interval_seconds)
    return conversation.build_report()


def expect_tools(page, tools):
    expect(page.locator("#call-rows .call-name")).to_have_text([f"tools/call {tool}" for tool in tools])


def test_each_filter_selects_its_calls(open_report):
    page = open_report(build_deployment_report())
    for fields, expected_tools in [
        ({"slower": "2s"}, ["slow"]),
        ({"tool": "search"}, ["search", "search"]),
        ({"server": "other.test", "method": "tools/call"}, ["failing"]),
        ({"client": "127.0.0.1", "tool": "fail"}, ["failing"]),
        ({"since": "8:02", "until": "08:03"}, ["search", "slow"]),
        ({"since": "2027-01-15T09:01+01:00", "until": "2027-01-15 08:01:30"}, ["search_all"]),
    ]:
        for name, value in fields.items():
            page.fill(f"#call-filters [name={name}]", value)
        expect_tools(page, expected_tools)
        page.click("#clear-call-filters")
    page.get_by_label("Failed", exact=True).check()
    expect_tools(page, ["failing"])


def test_invalid_or_ambiguous_filter_gets_message(open_report):
    page = open_report(build_deployment_report(interval_seconds=7200))
    for name, value, message in [
        ("since", "10:42", "occurs on several days"),
        ("since", "25:99", "is not a time"),
        ("slower", "long", "is not a duration"),
    ]:
        page.fill(f"#call-filters [name={name}]", value)
        expect(page.locator("#call-error")).to_contain_text(message)
        page.click("#clear-call-filters")


def test_sorted_call_links_to_frames_and_back_restores_table(open_report):
    page = open_report(build_deployment_report())
    page.get_by_role("button", name="Duration").click()
    link = page.locator("#call-rows button").first
    link.press("Enter")
    expect(page.locator(".lane.selected")).to_contain_text("tools/call slow")
    expect(page.locator(".frames .selected button")).to_be_focused()
    page.go_back()
    expect(link).to_be_focused()
    expect(link).to_be_in_viewport()
    expect(page.locator(".lane.selected")).not_to_contain_text("tools/call slow")
    page.go_forward()
    page.reload()
    expect(page.locator(".lane.selected")).to_contain_text("tools/call slow")
    page.fill("#call-filters [name=tool]", "plain")
    page.get_by_text("Show in the calls").click()
    expect(link).to_be_focused()
    expect(link).to_have_text("tools/call slow")


def test_chart_column_filters_table_to_its_time_range(open_report):
    page = open_report(build_deployment_report())
    page.locator("#call-chart .column:has(.failures)").click()
    expect_tools(page, ["failing"])
    page.go_back()
    page.locator("#call-chart .column", has_text="slowest 6.00 s").click()
    expect_tools(page, ["slow"])


def test_tool_table_has_statistics_and_links_to_calls(open_report):
    page = open_report(build_deployment_report())
    expect(page.locator("#tools tr", has_text="slow")).to_contain_text("6.00 s")
    expect(page.locator("#tools .has-errors")).to_have_text("1 (100.0%)")
    page.locator("#tools").get_by_text("tools/call search", exact=True).click()
    expect_tools(page, ["search", "search"])


def test_slowest_and_failed_calls_outlive_newest_limit(open_report, monkeypatch):
    for name, limit in {"MAX_NEWEST_COUNT": 3, "MAX_SLOWEST_COUNT": 1, "_MAX_BUCKET_COUNT": 4}.items():
        monkeypatch.setattr(timeline_calls, name, limit)
    page = open_report(build_deployment_report())
    expect_tools(page, ["plain", "plain", "plain", "failing", "slow"])
    expect(page.locator("#call-omissions")).to_contain_text("The table omits 22 of 27 calls")
    titles = page.locator("#call-chart title").all_text_contents()
    assert sum(int(title.split()[1]) for title in titles) == 27 and len(titles) <= 4


def test_fault_and_troubled_call_link_to_their_frames(open_report):
    conversation = add_resumed_call(ReportedConversation())
    conversation.post(call(2, "second")).stream(prime("b0", 500)).cut()
    page = open_report(conversation.build_report())
    for index, tool in [(1, "second"), (0, "work")]:
        link = page.locator(".fault .locate").nth(index)
        link.click()
        expect(page.locator(".lane.selected")).to_contain_text(tool)
        page.locator(".frames .selected").get_by_text("Show the outcome").click()
        expect(link).to_be_focused()
    page.locator(".troubled", has_text="second").locator(".locate").click()
    expect(page.locator(".lane.selected")).to_contain_text("second")


def test_matrix_cell_and_its_frames_link_to_each_other(open_report):
    page = open_report(build_sweep_report())
    cell = page.locator(".matrix a", has_text="recovered")
    cell.click()
    expect(page.locator("#session-title")).to_contain_text("cut early on tools/call work")
    page.get_by_text("Show in the matrix").click()
    expect(cell).to_be_focused()


@pytest.mark.parametrize(("color_scheme", "width"), [("light", 1280), ("dark", 390)])
def test_page_has_no_serious_accessibility_violation(open_report, color_scheme, width):
    violations_report = add_violations(ReportedConversation()).build_report()
    page = open_report(merge_reports([build_sweep_report(), violations_report, build_deployment_report()]))
    page.emulate_media(color_scheme=color_scheme)
    page.set_viewport_size({"width": width, "height": 900})
    page.locator(".finding .locate").first.click()
    assert list_serious_violations(page) == []
