"""A finding links to the section of its own revision. MCP_AUDIT_TEST_SPEC is the spec's docs/specification."""

import ast
import importlib
import os
import pkgutil
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from mcp_audit import rules
from mcp_audit.protocol.revisions import REVISIONS
from mcp_audit.reports.finding_log import format_finding
from mcp_audit.reports.output import get_formats_by_suffix, render_report
from mcp_audit.rules.registry import load_built_in_rules
from mcp_audit.rules.spec_links import SPEC_SITE, make_spec_url, resolve_spec_url
from support.conversation import call, event, result
from support.reporting import ReportedConversation

SPEC_DIRECTORY = os.environ.get("MCP_AUDIT_TEST_SPEC")
SITE = "https://modelcontextprotocol.io/"
HTTP_PAGE = "2026-07-28/basic/transports/streamable-http"
FINDING_URL = f"{SPEC_SITE}2025-06-18/basic/transports#sending-messages-to-the-server"
FEATURES = ("tools", "prompts", "resources")
UTILITIES = ("utilities/logging", "utilities/completion")
# Links that rules build from the method or capability of a message.
COMPUTED_LINKS = [
    *(f"2026-07-28/server/{page}#list-changed-notification" for page in FEATURES),
    *(f"2026-07-28/server/{page}#capabilities" for page in FEATURES + UTILITIES),
    *(f"2026-07-28/server/{page}#error-handling" for page in FEATURES + UTILITIES),
    *(f"2026-07-28/client/{page}#capabilities" for page in ("roots", "sampling", "elicitation")),
]

requires_spec = pytest.mark.skipif(not SPEC_DIRECTORY, reason="MCP_AUDIT_TEST_SPEC is not set")


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        (f"{HTTP_PAGE}#sending-messages", "2025-03-26/basic/transports#sending-messages-to-the-server"),
        (f"{HTTP_PAGE}#receiving-messages", "2025-11-25/basic/transports#sending-messages-to-the-server"),
        (f"{HTTP_PAGE}#security--endpoint", "2024-11-05/basic/transports#security-warning"),
        ("2025-11-25/basic/transports#sending-messages-to-the-server", f"{HTTP_PAGE}#sending-messages"),
        ("2026-07-28/basic/transports/stdio#shutdown", "2025-06-18/basic/lifecycle#stdio"),
        ("2026-07-28/basic/index#error-responses", "2024-11-05/basic/messages#responses"),
        ("2026-07-28/basic/index#error-responses", "2025-06-18/basic/index#responses"),
        ("2026-07-28/basic/patterns/progress#progress-flow", "2024-11-05/basic/utilities/progress#progress-flow"),
        ("2026-07-28/basic/authorization/index#token-handling", "2025-03-26/basic/authorization#token-handling"),
        ("2026-07-28/server/tools#capabilities", "2024-11-05/server/tools#capabilities"),
    ],
)
def test_link_resolves_to_equivalent_section(link, expected):
    assert resolve_spec_url(make_spec_url(link), expected.partition("/")[0]) == SPEC_SITE + expected


@pytest.mark.parametrize(
    ("link", "revision"),
    [
        ("2024-11-05/basic/transports#http-with-sse", "2025-11-25"),
        ("2025-11-25/basic/transports#session-management", "2026-07-28"),
        (f"{HTTP_PAGE}#protocol-version-header", "2025-03-26"),
        (f"{HTTP_PAGE}#value-encoding", "2025-11-25"),
        (HTTP_PAGE, None),
        (HTTP_PAGE, "2099-01-01"),
        ("https://example.com/rules", "2025-11-25"),
        ("", "2025-11-25"),
    ],
)
def test_link_without_equivalent_section_is_unchanged(link, revision):
    assert resolve_spec_url(make_spec_url(link), revision) == make_spec_url(link)


def make_conversation_with_finding():
    """Return a 2025-06-18 conversation that violates a rule whose own link is to 2026-07-28."""
    conversation = ReportedConversation()
    conversation.revision = "2025-06-18"
    conversation.handshake().post(call(1)).head(200, {"content-type": "text/plain"}).send(event(result(1))).end()
    return conversation


def test_terminal_line_links_to_revision_of_finding():
    finding = make_conversation_with_finding().stop()[0]
    assert finding.rule.spec.startswith(SPEC_SITE + HTTP_PAGE)
    assert format_finding(finding).endswith(FINDING_URL)


@pytest.mark.parametrize("format_name", sorted(set(get_formats_by_suffix().values())))
def test_report_links_to_revision_of_finding(format_name):
    assert FINDING_URL in render_report(make_conversation_with_finding().build_report(), format_name)


@cache
def read_anchors(url):
    """Return the heading anchors of the page at `url`, with "" for the page itself. Empty if there is no page."""
    path = Path(SPEC_DIRECTORY).parent / f"{url.removeprefix(SITE)}.mdx"
    if not path.exists():
        return set()
    text = re.sub(r"(?s)```.*?```", "", path.read_text("utf-8"))
    headings = re.findall(r"(?m)^#{2,6} (.*)", text)
    return {"", *(re.sub(r"[^\w\- ]", "", heading.lower()).strip().replace(" ", "-") for heading in headings)}


def is_valid_url(url):
    page, _, anchor = url.partition("#")
    return anchor in read_anchors(page)


def collect_source_urls():
    """Return every link in the rule modules that is a literal or an f-string of module constants."""
    urls = set()
    for module_info in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}."):
        module = importlib.import_module(module_info.name)
        for node in ast.walk(ast.parse(Path(module.__file__).read_bytes())):
            if isinstance(node, ast.Constant | ast.JoinedStr):
                with suppress(NameError):  # an f-string with a local variable: see COMPUTED_LINKS
                    value = eval(ast.unparse(node), dict(vars(module)))
                    if isinstance(value, str) and re.fullmatch(rf"(\d{{4}}-\d\d-\d\d|{SITE}seps)/\S*[^/]", value):
                        urls.add(make_spec_url(value))
    return urls


@requires_spec
def test_every_link_resolves_to_existing_section_in_every_revision():
    urls = {rule.spec for rule in load_built_in_rules().rules.values() if rule.spec.startswith(SITE)}
    urls |= collect_source_urls() | set(map(make_spec_url, COMPUTED_LINKS))
    resolved = {resolve_spec_url(url, revision) for url in urls for revision in REVISIONS}
    assert len(resolved) > len(urls) > 50
    assert sorted(url for url in resolved if not is_valid_url(url)) == []
