"""The report as one HTML file that needs no network."""

from mcp_audit.reports.model import Report

SUFFIXES = (".html", ".htm")


def render_report(report: Report) -> str:
    from mcp_audit.reports import page  # every run imports this module for its suffixes, and few need jinja2

    return page.render_document(report)
