"""The dashboard of a running proxy, in a real browser, with the real SDK at both ends."""

import json
import re
import shlex
import signal
import sys

import httpx
import pytest
from playwright.sync_api import expect

from mcp_audit.faults.registry import FAULT_KINDS
from support.browser import launch_chromium, list_serious_violations, open_tab
from support.http_client import HttpClient
from support.processes import DEMO_CLIENT, DEMO_SERVER, MCP_AUDIT, Process, Proxy

MARKUP = "<img src=x onerror=alert(1)></script>"
URL_PATTERN = r"dashboard: (http://127\.0\.0\.1:\d+/\?token=([\w-]+))"


@pytest.fixture(scope="module")
def server():
    with Process(*DEMO_SERVER) as server:
        server.url = server.expect(r"http\S+")[0]
        yield server


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, server):
    directory = tmp_path_factory.mktemp("dashboard")
    with Proxy(directory, server.url, "--ui", "--report", directory / "report.html") as proxy:
        proxy.link, proxy.token = proxy.expect(URL_PATTERN).groups()
        yield proxy
    assert not [file.name for file in directory.iterdir() if proxy.token in file.read_text()]


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, proxy):
    with open_tab(browser) as page:
        page.goto(proxy.link)
        yield page
    proxy.send_command("clear")


def call_get_balance(client, account="alice"):
    return client.call("get_balance", account=account)


def test_cut_button_cuts_call_and_page_shows_resume_and_verdict(page, proxy, server):
    expect(page.locator("h1")).to_have_text("Waiting No MCP traffic yet.")
    with Process(*DEMO_CLIENT, proxy.url, "--pages", 8, "--seconds-each", 0.5) as client:
        client.expect("get_balance gave")
        server.process.send_signal(signal.SIGSTOP)  # keep the call pending until the click
        try:
            page.get_by_label("Cut tools/call build_report").click()
            lane = page.locator(".lane.selected")
            expect(lane.locator(".mark.cut")).to_have_count(1)
            expect(page.locator("#latest")).to_contain_text("undecided")
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(lane.locator("text")).to_have_text(re.compile(r"waited .* · retry 200 ms"))
        expect(page.locator(".frames tr", has_text="resume after")).to_contain_text("Last-Event-ID: ")
        assert client.wait() == 0 and "a report of 8 pages" in client.output
    expect(lane.locator(".call-status")).to_have_text("answered")
    expect(page.locator("#latest")).to_contain_text("recovered cut:how=abort (by hand) the client resumed once")
    expect(page.locator("h1")).to_contain_text("1 fault: 1 recovered")


def test_form_arms_fault_and_shows_outcome(page, proxy):
    page.get_by_label("fault").select_option("status")
    page.get_by_label("code").fill("teapot")
    page.get_by_role("button", name="Arm").click()
    expect(page.get_by_role("status")).to_contain_text("code")
    page.get_by_label("code").fill("503")
    page.get_by_label("tool", exact=True).fill("get_balance")
    page.get_by_role("button", name="Arm").click()
    expect(page.locator("#armed")).to_have_text("armed: status:tool=get_balance,code=503")
    with HttpClient(proxy.url) as client:
        assert [call_get_balance(client).status for _ in range(2)] == [503, 200]
    expect(page.locator("#armed")).to_have_text("nothing is armed")
    expect(page.locator("#latest")).to_contain_text("recovered status:tool=get_balance,code=503")


def test_form_lists_all_fault_kinds_and_clears_faults(page, proxy):
    assert page.get_by_label("fault").locator("option").all_text_contents() == list(FAULT_KINDS)
    page.get_by_role("button", name="Arm").click()
    expect(page.locator("#armed")).to_have_text("armed: cut")
    page.get_by_role("button", name="Clear all").click()
    expect(page.locator("#armed")).to_have_text("nothing is armed")
    assert not any(fault["armed"] for fault in proxy.send_command("faults"))


def test_expire_button_expires_only_selected_session(page, proxy):
    with HttpClient(proxy.url) as other_client, HttpClient(proxy.url) as expired_client:
        expired_client.post({"id": "last", "method": "ping"})
        expect(page.locator(".lane", has_text="id last")).to_be_visible()
        page.get_by_role("button", name="Expire session").click()
        expect(page.locator("#armed")).to_contain_text("expire-session")
        assert (call_get_balance(other_client).status, call_get_balance(expired_client).status) == (200, 404)
    expect(page.locator(".lane", has_text="get_balance").locator(".call-status")).to_have_text("refused")


def test_expired_session_rejects_delete_and_leaves_nothing_armed(page, proxy):
    with HttpClient(proxy.url) as client:
        client.post({"id": "deleted", "method": "ping"})
        expect(page.locator(".lane", has_text="id deleted")).to_be_visible()
        page.get_by_role("button", name="Expire session").dblclick()
        expect(page.locator("#session-actions")).to_have_text("expires at its next request")
        assert sum(fault["armed"] for fault in proxy.send_command("faults")) == 1
        assert client.send("DELETE").status == 404
    expect(page.locator("#armed")).to_have_text("nothing is armed")
    assert not any(fault["armed"] for fault in proxy.send_command("faults"))
    assert proxy.send_command("faults")[-1]["detail"] == "the client was already ending the session"


def test_rewritten_response_is_shown_as_sent_and_as_delivered(page, proxy):
    page.get_by_label("fault").select_option("rewrite")
    page.get_by_label("path").fill("result.content.0.text")
    page.get_by_label("value").fill("rewritten by the fault")
    page.get_by_role("button", name="Arm").click()
    expect(page.locator("#armed")).to_contain_text("rewrite")
    with HttpClient(proxy.url) as client:
        call_get_balance(client)
    page.locator(".fault", has_text="rewrite").get_by_text("Show in the timeline").click()
    page.locator(".frames tr", has_text="delivered by the fault").click()
    expect(page.locator(".payload")).to_contain_text("rewritten by the fault")
    page.locator(".frames tr", has_text="not delivered").click()
    expect(page.locator(".payload")).not_to_contain_text("rewritten by the fault")


def test_double_click_arms_once_and_all_armed_faults_are_visible(page, proxy):
    for index in range(8):
        page.get_by_label("tool", exact=True).fill(f"it's tool {index} with a long name")
        page.get_by_role("button", name="Arm").dblclick()
        expect(page.locator("#armed .pill.proxy")).to_have_count(index + 1)
    assert sum(fault["armed"] for fault in proxy.send_command("faults")) == 8
    expect(page.locator("#armed .pill").last).to_be_in_viewport(ratio=1)
    option = page.locator("#arm .command").text_content()
    assert shlex.split(option) == ["--fault", "cut:tool=it's tool 7 with a long name"]


def test_new_frames_keep_scroll_selection_and_focus_of_payload(page, proxy):
    with HttpClient(proxy.url) as client:
        client.post({"method": "notifications/long", "params": {"lines": list(range(200))}})
        page.fill("#filter", "notifications/long")
        page.locator(".lane > button", has_text="other messages").click()
        page.locator(".frames tr", has_text="notifications/long").click()
        payload = page.locator(".payload")
        expect(payload).to_contain_text("199")
        payload.focus()
        payload.evaluate("element => { element.scrollTop = 500; getSelection().selectAllChildren(element) }")
        client.post({"method": "notifications/later"})
        expect(page.locator(".frames")).to_contain_text("notifications/later")
        expect(payload).to_be_focused()
        assert payload.evaluate("element => [element.scrollTop, `${getSelection()}`.includes('199')]") == [500, True]


def test_call_appears_live_and_its_url_survives_reload(page, proxy):
    with HttpClient(proxy.url) as client:
        client.call("no_such_tool")
    page.locator("#call-rows").get_by_text("no_such_tool").click()
    page.reload()
    expect(page.locator(".lane.selected")).to_contain_text("no_such_tool")
    expect(page.locator(".payload")).to_contain_text("no_such_tool")
    assert list_serious_violations(page) == []


def test_escape_closes_download_menu(page):
    page.get_by_text("Download").press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Escape")
    expect(page.locator("#downloads a").first).to_be_hidden()
    expect(page.locator("#downloads summary")).to_be_focused()


def test_controls_are_disabled_while_proxy_is_unreachable(page):
    page.context.set_offline(True)
    expect(page.locator("#offline")).to_contain_text("mcp-audit has stopped or is not responding")
    expect(page.locator("[data-command]:enabled")).to_have_count(0)
    expect(page.get_by_role("button", name="Arm")).to_be_disabled()
    assert "Failed to fetch" not in page.inner_text("body")
    page.context.set_offline(False)
    expect(page.get_by_role("button", name="Arm")).to_be_enabled()


def test_payload_is_shown_with_secrets_masked_and_markup_escaped(page, proxy):
    with HttpClient(proxy.url) as client:
        client.headers["authorization"] = "Bearer the-callers-own-secret"
        client.call(MARKUP, account="x" * 3000 + MARKUP)
    page.locator(".lane > button", has_text=MARKUP).click()
    page.locator(".frames tbody tr").first.click()
    expect(page.locator(".payload")).to_contain_text(f'"account": "{"x" * 3000}{MARKUP}"')
    expect(page.locator(".payload")).to_contain_text("authorization: Bearer masked-")
    assert page.locator("img").count() == 0
    assert "own-secret" not in page.content() and client.session not in page.content()


def test_selection_persists_until_follow_is_checked(page, proxy):
    for name in ("picked", "newer"):
        with HttpClient(proxy.url) as client:
            client.post({"id": name, "method": "ping"})
        if name == "picked":
            page.locator(".lane > button", has_text="id picked").click()
            session_count = page.locator("#sessions button").count()
    expect(page.locator("#sessions button")).to_have_count(session_count + 1)
    expect(page.locator(".lane.selected")).to_contain_text("id picked")
    page.get_by_label("Follow the newest").check()
    expect(page.locator(".lane", has_text="id newer")).to_be_visible()


def test_downloaded_reports_omit_token(page, proxy):
    with HttpClient(proxy.url) as client:
        call_get_balance(client)
    page.get_by_text("Download").click()
    texts = {}
    for name in ("mcp-audit.html", "mcp-audit.json"):
        with page.expect_download() as download:
            page.get_by_text(name, exact=True).click()
        texts[download.value.suggested_filename] = download.value.path().read_text()
    assert json.loads(texts["mcp-audit.json"])["totals"] == proxy.send_command("report")["totals"]
    assert "get_balance" in texts["mcp-audit.html"] and proxy.token not in "".join(texts.values())


@pytest.mark.parametrize(
    "invalid_options",
    [{"params": {}}, {"headers": {"origin": "http://other.test"}}, {"headers": {"host": "other.test"}}],
)
def test_rejected_request_arms_no_fault(proxy, invalid_options):
    options = {"params": {"token": proxy.token}, "data": {"spec": "cut"}, "trust_env": False} | invalid_options
    assert httpx.post(proxy.link.partition("?")[0] + "api/arm", **options).status_code == 403
    assert not any(fault["armed"] for fault in proxy.send_command("faults"))


def test_run_prints_dashboard_url(server):
    idle_command = sys.executable, "-c", "import time; time.sleep(100)"
    with Process(*MCP_AUDIT, "run", server.url, "--ui", "--", *idle_command) as run:
        assert 'id="follow"' in httpx.get(run.expect(URL_PATTERN)[1], trust_env=False).text
        run.stop()


def test_check_serves_recording_until_stopped_and_preserves_exit_status(proxy, tmp_path):
    with HttpClient(proxy.url) as client:
        client.send("POST", {"id": 1, "method": "ping"}, accept="text/plain")
    with Process(*MCP_AUDIT, "check", proxy.recording, "--ui-port", 0) as check:
        assert "post-accept-incomplete" in httpx.get(check.expect(URL_PATTERN)[1], trust_env=False).text
        assert check.stop() == 1 and "FAILED" in check.output
