"""The dashboard's server, showing a finished audit."""

import asyncio
import socket
import threading
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from mcp_audit.admin.dashboard.server import Dashboard
from mcp_audit.errors import UserError
from support.browser import launch_chromium, open_tab
from support.escaping_payloads import MARKUP, SECRETS, add_escaping_traffic
from support.reporting import ReportedConversation

ROUTES = ["GET /", "GET /api/update", "GET /api/frames/0", "GET /reports/json", "POST /api/clear", "GET /other"]


@pytest.fixture(scope="module")
def dashboard_url():
    conversation = add_escaping_traffic(ReportedConversation(ui=True))
    conversation.stop()
    dashboard, loop = Dashboard(conversation.reporter, None), asyncio.new_event_loop()

    async def call_on_loop(function):
        return function()

    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield asyncio.run_coroutine_threadsafe(call_on_loop(dashboard.start), loop).result()
    asyncio.run_coroutine_threadsafe(call_on_loop(dashboard.stop), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(scope="module")
def client(dashboard_url):
    parts = urlsplit(dashboard_url)
    with httpx.Client(base_url=f"http://{parts.netloc}", params=parts.query, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "invalid_options",
    [
        {"params": {"token": ""}},
        {"params": {"token": "wrong é"}},
        {"headers": {"host": "other.test"}},
        {"headers": {"host": "localhost.other.test"}},
        {"headers": {"origin": "http://other.test"}},
        {"headers": {"origin": "http://127.0.0.1:1"}},
        {"headers": {"origin": "null"}},
    ],
)
def test_invalid_token_host_or_origin_returns_403(client, route, invalid_options):
    assert client.request(*route.split(), **invalid_options).status_code == 403


def test_url_requires_token_and_accepts_tunnel_port(dashboard_url, client):
    assert dashboard_url.startswith("http://127.0.0.1:")
    assert httpx.get(dashboard_url.partition("?")[0], trust_env=False).status_code == 403
    assert client.get("/", headers={"host": "localhost:8000", "origin": "http://localhost:8000"}).status_code == 200


def test_update_contains_only_new_data(client):
    first = client.get("/api/update").json()
    assert len(first["timeline"]["rows"]) == first["total"] and "Failed" in first["summary"]["sections"]["verdict"]
    second = client.get("/api/update", params={"row": first["total"] - 1, "version": first["version"]}).json()
    assert (second["timeline"]["rows"], second["summary"]) == (first["timeline"]["rows"][-1:], None)


def test_responses_contain_no_secrets(client):
    update = client.get("/api/update")
    paths = ["/", "/reports/html", *(f"/api/frames/{index}" for index in range(update.json()["total"]))]
    served = update.text + "".join(client.get(path).text for path in paths)
    assert "authorization: Bearer masked-" in served
    assert [secret for secret in SECRETS if secret in served] == []


def test_bad_request_returns_cause_and_token_is_not_logged(client, caplog):
    caplog.set_level("INFO", "tornado")
    responses = [client.get("/api/update", params={"row": "-1"}), client.get("/reports/pdf"), client.post("/api/clear")]
    assert [(response.status_code, response.text) for response in responses] == [
        (400, "row must be a number"),
        (404, "there is no such format"),
        (400, "this dashboard shows a finished audit, so faults cannot be injected"),
    ]
    assert client.put("/").status_code == 405
    assert not [record for record in caplog.records if record.name.startswith("tornado")]


def test_port_in_use_raises_user_error():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(UserError, match=r"already in use.*--ui-port"),
    ):
        Dashboard(ReportedConversation(ui=True).reporter, None, listener.getsockname()[1]).start()


def test_finished_audit_shows_payloads_and_downloads_reports(dashboard_url):
    with launch_chromium() as browser, open_tab(browser) as page:
        page.goto(dashboard_url)
        page.locator(".lane > button", has_text="onerror").first.click()
        page.locator(".frames tbody tr").first.click()
        expect(page.locator(".payload")).to_contain_text(f'"echo": "{MARKUP[0]}"')
        assert page.locator("img, #arm").count() == 0
        page.get_by_text("Download").click()
        with page.expect_download() as download:
            page.get_by_text("mcp-audit.md").click()
        assert download.value.path().read_text().startswith("# MCP audit: failed")
