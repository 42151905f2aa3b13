"""Pages in headless Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from support.processes import TIMEOUT_SECONDS

_OFFLINE_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
_OFFLINE_FLAGS += ["--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch_chromium():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if executable is None:
        pytest.skip("there is no Chromium on PATH")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_OFFLINE_FLAGS)


@contextmanager
def open_tab(browser, **options):
    """Yield a page, then assert that it had no script errors or Content Security Policy violations."""
    problems = []
    page = browser.new_page(viewport={"width": 1280, "height": 900}, **options)
    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    yield page
    page.close()
    assert problems == []


def list_serious_violations(page):
    """Return the rule and the markup of each serious or critical accessibility violation that axe-core finds."""
    violations = Axe().run(page).response["violations"]
    return [
        (violation["id"], node["html"])
        for violation in violations
        if violation["impact"] in ("serious", "critical")
        for node in violation["nodes"]
    ]
