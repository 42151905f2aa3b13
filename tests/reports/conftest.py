"""Fixtures for tests of the HTML report."""

import pytest

from mcp_audit.reports.output import write_reports
from support.browser import launch_chromium, open_tab


@pytest.fixture(scope="module")  # Playwright occupies the thread's event loop, which other modules need
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that opens a report as a file. Assert that the page requests no other URL."""
    path, requests = tmp_path / "report.html", []

    def open_report(report):
        write_reports(report, [path])
        page.goto(path.as_uri())
        return page

    with open_tab(browser, offline=True, timezone_id="UTC") as page:
        page.on("request", lambda request: requests.append(request.url.partition("#")[0]))
        yield open_report
    assert set(requests) == {path.as_uri()}
