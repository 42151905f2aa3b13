"""The manual is consistent with the code."""

import re
import runpy

import pytest

from mcp_audit.faults.registry import FAULT_KINDS, parse_fault
from support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("recordings/*.md")])


def test_generated_sections_are_current():
    pages = runpy.run_path(str(ROOT / "scripts" / "update_docs.py"))["render_pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert stale == [], "run: scripts/uv run scripts/update_docs.py"


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_and_fault_specs_are_valid(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in get_anchors(target)), f"{path}#{anchor}"
    for spec in re.findall(rf"(?<=[` ])(?:{'|'.join(FAULT_KINDS)}):[\w-]+=[^`\s'\"]+(?=[`\s])", text):
        assert parse_fault(spec.removesuffix(":"))
