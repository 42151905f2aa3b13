"""The HTML report in a real browser."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from mcp_audit.observations.types import FaultArmed, FaultFired, StdioChunk
from mcp_audit.reports.merge import merge_reports
from mcp_audit.reports.timeline_buffer import TimelineBuffer
from support.conversation import call, encode, event, initialize, initialized, notification, prime, progress, result
from support.escaping_payloads import MARKUP, build_escaping_report
from support.reporting import ReportedConversation, add_resumed_call, add_violations, build_sweep_report


def test_page_initially_shows_verdict_and_cut_call(open_report):
    page = open_report(add_resumed_call(ReportedConversation()).build_report())
    expect(page.locator("h1")).to_have_text("Passed No findings; 1 fault: 1 recovered.")
    expect(page.locator(".lane > button span")).to_have_text(["initialize", "other messages", "tools/call work"])
    lane = page.locator(".lane.selected")
    expect(lane.locator(".call-status")).to_have_text("answered")
    expect(lane.locator("text")).to_have_text("waited 602 ms · retry 500 ms")
    counts = [lane.locator(part).count() for part in (".bar", ".mark.cut", ".mark.event", ".mark.result")]
    assert counts == [2, 1, 2, 1]
    expect(page.locator(".frames tr", has_text="resume after")).to_contain_text("Last-Event-ID: a1")


def test_undelivered_event_is_marked(open_report):
    conversation = ReportedConversation().handshake()
    response = conversation.post(call(1, token="t")).stream(prime("a0", 500)).fault()
    response.head(200, {"content-type": "text/event-stream"}, view="handed")
    response.send(event(progress("t", 1), id="a1"), view="sent").end("proxy", clean=False)
    page = open_report(conversation.build_report())
    expect(page.locator(".frames tr", has_text="not delivered").locator(".event-id")).to_have_text(["a1"])


def test_findings_and_frames_link_to_each_other(open_report):
    page = open_report(add_violations(ReportedConversation()).build_report())
    expect(page.locator(".frames tr", has_text="response-on-get-stream").locator(".event-id")).to_have_text("g1")
    warning = page.locator(".finding.warning")
    warning.locator("summary").click()
    warning.get_by_text("Show in the timeline").click()
    expect(page.locator(".frames .selected .event-id")).to_have_text("a1")
    warning.locator("summary").click()
    page.locator(".frames").get_by_text("priming-event-missing").click()
    expect(warning.locator("dl")).to_be_in_viewport()


def test_filter_restricts_lanes_and_findings(open_report):
    page = open_report(add_violations(ReportedConversation()).build_report())
    names = page.locator(".lane > button span")
    page.fill("#filter", "SECOND call")
    expect(names).to_have_text(["tools/call second"])
    page.fill("#filter", "priming-event-missing")
    expect(names).to_have_text(["tools/call work"])
    expect(page.locator(".finding:visible .name")).to_have_text(["priming-event-missing"])
    page.fill("#filter", "nothing has this")
    expect(page.locator("#lanes")).to_have_text("Nothing matches the filter.")
    page.fill("#filter", "")
    page.check("#only-problems")
    expect(names).to_have_text(["tools/call work", "GET stream"])


def test_stdio_call_has_own_lane_and_error_finding_is_flagged(open_report):
    conversation = ReportedConversation().process("started", "server").stdin(initialize()).stdout(initialized())
    page = open_report(conversation.stdin(call(1), call(2, "slow")).stdout(result(1)).build_report())
    expect(page.locator(".lane .call-status")).to_have_text(["", "answered", "⚑ answered", "unanswered"])


def test_matrix_cell_click_selects_run(open_report):
    page = open_report(build_sweep_report())
    expect(page.locator(".matrix td")).to_have_text(["recovered", "✕ silent", "not-triggered", "not run"])
    selected_session = page.locator("#sessions [aria-current=true] b")
    expect(selected_session).to_have_text("cut early on tools/list")
    page.locator(".matrix").get_by_text("recovered").click()
    expect(selected_session).to_have_text("cut early on tools/call work")


def test_sweep_frame_time_matches_evidence_time(open_report):
    first = add_resumed_call(ReportedConversation()).build_report()
    page = open_report(
        merge_reports(
            [
                first.model_copy(update={"started": first.started - 60}),
                add_violations(ReportedConversation()).build_report(),
            ]
        )
    )
    page.locator(".finding .locate").first.click()
    time = page.locator(".frames .selected .figure").first.text_content()
    assert float(time.split()[0]) > 60 and f" at {time}, " in page.locator(".finding").first.text_content()


def test_markup_in_traffic_is_rendered_as_text(open_report):
    page = open_report(build_escaping_report(ReportedConversation()))
    for lane in page.locator(".lane > button").all():
        lane.click()
    expect(page.locator("#lanes")).to_contain_text(MARKUP[0])
    expect(page.locator("#findings")).to_contain_text(MARKUP[0])
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.title() == "MCP audit: failed"


def test_dark_color_scheme_changes_background(open_report):
    page = open_report(add_resumed_call(ReportedConversation()).build_report())
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 246, 243)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 20, 23)")


def test_large_timeline_has_bounded_element_count_and_reports_evictions(open_report):
    buffer = TimelineBuffer(max_rows=150_000)
    for index in range(100_000):
        buffer.add_row(("request", index, 1, index + 2, index + 2, "tools/call", {"id": index, "role": "call"}))
        buffer.add_row(("event", index, 1, 1, 1, "notifications/progress", {"event": f"e{index}"}))
    report = add_resumed_call(ReportedConversation()).build_report()
    page = open_report(report.model_copy(update={"timelines": [replace(buffer.get_rows_since(), title="large")]}))
    expect(page.locator("#dropped")).to_contain_text("The oldest 50,000 entries were dropped")
    page.locator(".lane", has_text="earlier stream").locator(".chart").click()
    expect(page.locator(".frames .selected")).to_be_visible()
    assert page.locator("*").count() < 5000
    page.fill("#filter", "id 99999")
    expect(page.locator(".lane small")).to_have_text(["id 99999"])


SSE_HEADERS = {"content-type": "text/event-stream"}
JSON_HEADERS = {"content-type": "application/json"}
TOOL_ERROR = {"content": [], "isError": True}


def test_status_of_call_resumed_in_one_chunk_is_answered(open_report):
    conversation = ReportedConversation().handshake()
    response = conversation.post(call(1)).stream(prime("a0", 500))
    conversation.wait(0.6).get("a0").stream(event(result(1), id="a1")).end()
    response.end(clean=False)  # the proxy observes the disconnect after the resume
    page = open_report(conversation.build_report())
    expect(page.locator(".lane.selected .call-status")).to_have_text("answered")


def test_links_of_finding_lead_to_its_own_server(open_report):
    conversation = ReportedConversation(url="http://one.test/mcp")
    for client in conversation, conversation.add_client(url="http://two.test/mcp"):
        client.handshake().post(call(1)).stream(event(result(1), id="a1")).end()
    page = open_report(conversation.build_report())
    for host in ("two.test", "one.test"):
        card = page.locator(".finding", has_text=host)
        card.evaluate("card => card.open = true")
        card.get_by_text("Show in the timeline").click()
        expect(page.locator("#session-title")).to_contain_text(host)
        page.locator(".frames").get_by_text("priming-event-missing").click()
        expect(card.locator("summary")).to_be_focused()


@pytest.mark.parametrize(
    ("delivered", "expected_labels", "expected_status"),
    [
        (event(result(1, TOOL_ERROR), id="a1"), ["tool-error (id 1)"], "tool-error"),
        (b'id: a1\ndata: {"jsonrpc"\n\n', ["data"], "broken"),
        (b"", [], "broken"),
    ],
    ids=["rewrite", "corrupt", "drop"],
)
def test_event_altered_by_fault_is_not_shown_as_delivered(open_report, delivered, expected_labels, expected_status):
    conversation = ReportedConversation().handshake()
    response = conversation.post(call(1)).head(200, SSE_HEADERS, "sent").head(200, SSE_HEADERS, "handed")
    response.send(prime("a0", 500), view="sent").send(prime("a0", 500), view="handed")
    response.send(event(result(1), id="a1"), view="sent").fault("rewrite", "alters").send(delivered, view="handed")
    response.end()
    page = open_report(conversation.build_report())
    expect(page.locator(".frames tr", has_text="not delivered")).to_contain_text(["result (id 1)"])
    expect(page.locator(".frames tr", has_text="not delivered")).to_have_count(1)
    descriptions = page.locator(".frames td", has_text="delivered by the fault")
    expect(descriptions).to_have_text([f"{label}delivered by the fault" for label in expected_labels])
    expect(page.locator(".lane.selected .call-status")).to_have_text(expected_status)


@pytest.mark.parametrize("transport", ["json", "stdio"])
def test_body_or_line_altered_by_fault_is_not_shown_as_delivered(open_report, transport):
    conversation, sent, delivered = ReportedConversation(), encode(result(1)), encode(result(1, TOOL_ERROR))
    if transport == "json":
        response = conversation.handshake().post(call(1)).head(200, JSON_HEADERS, "sent").send(sent, view="sent")
        response.end(view="sent").fault("rewrite", "alters").head(200, JSON_HEADERS, "handed")
        response.send(delivered, view="handed").end(view="handed")
    else:
        conversation.process("started", "server").stdin(initialize()).stdout(initialized()).stdin(call(1))
        conversation.feed(FaultArmed, 1, "rewrite")
        conversation.feed(StdioChunk, 0, "server", sent + b"\n", "sent")
        conversation.feed(FaultFired, 0, 1, "alters", 1)
        conversation.feed(StdioChunk, 0, "server", delivered + b"\n", "handed")
    page = open_report(conversation.build_report())
    expect(page.locator(".frames tr", has_text="not delivered")).to_contain_text("result (id 1)")
    expect(page.locator(".frames tr", has_text="delivered by the fault")).to_contain_text("tool-error (id 1)")


def test_result_mark_selects_result_and_normal_end_is_not_a_disconnect(open_report):
    conversation = ReportedConversation().handshake()
    conversation.post(call(1)).stream(prime("a0", 500) + event(result(1), id="a1")).end()
    conversation.post(call(2, "early")).stream(prime("b0", 500)).end()
    page = open_report(conversation.build_report())
    expect(page.locator(".frames tbody tr").last).to_contain_text("stream ended by the server before the result")
    page.locator(".lane", has_text="work").locator(".mark.result").click()
    expect(page.locator(".frames .selected .event-id")).to_have_text("a1")
    expect(page.locator(".frames tbody tr").last).to_contain_text("end of the response")
    page.fill("#filter", "early")
    expect(page.locator(".frames")).to_be_hidden()


def test_filter_prefers_lanes_to_sessions_and_matches_ids_whole(open_report):
    conversation = ReportedConversation(url="http://search-server.test:3003/mcp").handshake()
    for id, tool in [(3, "search"), (13, "fetch"), (30, "fetch")]:
        conversation.post(call(id, tool)).stream(prime(f"e{id}", 500), event(result(id), id=f"r{id}")).end()
    page = open_report(conversation.build_report())
    for text, expected_ids in {
        "search": [3],
        "id 3": [3],
        "3": [3],
        "r3": [3],
        "event e30": [30],
        "search-server fetch": [13, 30],
        "id 1": [],
    }.items():
        page.fill("#filter", text)
        expect(page.locator(".lane small")).to_have_text([f"id {id}" for id in expected_ids])
        expect(page.locator("#call-rows tr")).to_have_count(len(expected_ids))


def test_tool_name_filters_matrix_to_its_column(open_report):
    page = open_report(build_sweep_report())
    page.fill("#filter", "work")
    expect(page.locator(".matrix td:visible")).to_have_text(["recovered", "not-triggered"])


def test_only_trouble_keeps_hung_cancelled_and_failed_calls(open_report):
    conversation = ReportedConversation().handshake()
    conversation.post(call(1, "good")).json(result(1))
    conversation.post(call(2, "failing")).json(result(2, TOOL_ERROR))
    conversation.post(call(3, "rejected")).json({"jsonrpc": "2.0", "id": 3, "error": {"code": -32602, "message": "no"}})
    conversation.post(call(4, "cancelled")).stream(prime("c0", 500))
    conversation.post(notification("cancelled", requestId=4)).status(202)
    conversation.post(call(5, "hung")).stream(prime("d0", 500))
    page = open_report(conversation.build_report())
    page.check("#only-problems")
    expect(page.locator(".lane .call-status")).to_have_text(["tool-error", "error", "cancelled", "unanswered"])


def test_sessions_are_one_tab_stop_with_arrow_keys(open_report):
    page = open_report(build_sweep_report())
    expect(page.locator("#sessions [tabindex='0']")).to_have_count(1)
    page.locator("#sessions [aria-current=true]").focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("#sessions [aria-current=true]")).to_contain_text("cut late")
    page.keyboard.press("Tab")
    expect(page.locator(".lane.selected > button")).to_be_focused()


def test_repeat_command_is_reached_and_copied_by_keyboard(open_report):
    page = open_report(build_sweep_report())
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator(".matrix a").last.focus()
    page.keyboard.press("Tab")
    expect(page.locator(".command")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "mcp-audit run URL --fault cut:after=1 -- client"


def test_paging_keeps_focus_on_pager(open_report):
    conversation = ReportedConversation().handshake()
    for id in range(1, 20):
        conversation.post(call(id)).json(result(id))
    page = open_report(conversation.build_report())
    for pager, label, expected_range in [("#pager", "Later streams", "13–21"), ("#call-pager", "Next calls", "16–20")]:
        page.get_by_label(label).press("Enter")
        expect(page.locator(pager)).to_contain_text(expected_range)
        expect(page.get_by_label(label)).to_be_focused()


def test_narrow_page_shows_event_ids_without_horizontal_scroll(open_report):
    page = open_report(add_resumed_call(ReportedConversation()).build_report())
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator(".event-id", has_text="a3")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
