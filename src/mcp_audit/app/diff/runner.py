"""Audits two captures, and builds the report of their differences."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mcp_audit.app.diff.behaviour import compare_behaviour
from mcp_audit.app.diff.interface import compare_interfaces
from mcp_audit.app.diff.summary import CaptureSummary, ServerSummary
from mcp_audit.audit.factory import create_audit
from mcp_audit.capture.files import audit_files
from mcp_audit.capture.progress import show_read_progress
from mcp_audit.capture.transcript import list_capture_gaps
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.privacy.masking import Masker
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.model import Change, Report, Skipped
from mcp_audit.rules.quoting import shorten_quotes, truncate_text

_MAX_NAME_CHARS = 200


@dataclass(frozen=True, slots=True)
class _Capture:
    report: Report
    servers: dict[str, ServerSummary]
    gaps: list[str]


def run_diff(old_path: Path, new_path: Path, settings: Settings) -> Report:
    masker = Masker(patterns=settings.mask)
    old, new = (_read_capture(path, settings, masker) for path in (old_path, new_path))
    # A deployment may change its address, so single servers are paired whatever their URLs.
    is_single = len(old.servers) == len(new.servers) == 1
    pairs = (
        list(zip(old.servers, new.servers, strict=True))
        if is_single
        else [(url, url) for url in old.servers if url in new.servers]
    )
    entries: list[Change | Skipped] = []
    for old_url, new_url in pairs:
        before, after = old.servers[old_url], new.servers[new_url]
        finding_changes = _compare_findings(
            old.report, new.report, masker.mask_text(old_url), masker.mask_text(new_url)
        )
        for entry in (*compare_interfaces(before, after), *compare_behaviour(before, after), *finding_changes):
            entries.append(
                entry.model_copy(update={"server": new_url}) if isinstance(entry, Change) and not is_single else entry
            )
    if not is_single:
        entries += [
            Skipped(check=url, reason="only one capture has this server")
            for url in sorted(old.servers.keys() ^ new.servers.keys())
        ]
    report = Report(
        fail_on=settings.fail_on,
        started=new.report.started,
        ended=new.report.ended,
        totals=new.report.totals,
        timelines=[],
    )
    report.notes = old.gaps + new.gaps
    report.internal_errors = old.report.internal_errors + new.report.internal_errors
    add_changes(report, entries, masker.mask_text)
    if report.internal_errors:
        report.incomplete = "an internal error left traffic unchecked"
    elif not any(_has_common_part(old.servers[old_url], new.servers[new_url]) for old_url, new_url in pairs):
        report.incomplete = "the captures have no listing or call in common"
    return report


def add_changes(report: Report, entries: Iterable[Change | Skipped], mask_text: Callable[[str], str]) -> None:
    """Mask `entries` and add them to `report`, breaking changes first."""
    changes: dict[tuple[str, str], Change] = {}
    for entry in entries:
        if isinstance(entry, Skipped):
            report.skipped.append(Skipped(check=mask_text(entry.check), reason=mask_text(entry.reason)))
        else:
            server, message = mask_text(entry.server), shorten_quotes(mask_text(entry.message))
            name = truncate_text(mask_text(entry.name), _MAX_NAME_CHARS)
            changes[server, message] = entry.model_copy(update={"name": name, "server": server, "message": message})
    report.changes = sorted(changes.values(), key=lambda change: not change.breaking)


def _read_capture(path: Path, settings: Settings, masker: Masker) -> _Capture:
    audit = create_audit(settings, masker)
    summary, reporter = CaptureSummary(audit), Reporter(audit, settings.model_copy(update={"report": [], "ui": False}))
    with show_read_progress([path]) as opener:
        audit_files(audit, [path], opener)
    gaps = [gap if path.name in gap else masker.mask_text(f"{path.name}: {gap}") for gap in list_capture_gaps(audit)]
    if not summary.servers:
        raise UserError("; ".join([f"{path} has no finished MCP call", *gaps]))
    return _Capture(reporter.build_report(), summary.servers, gaps)


def _has_common_part(old: ServerSummary, new: ServerSummary) -> bool:
    return bool(old.outcomes.keys() & new.outcomes.keys() or old.catalogs.keys() & new.catalogs.keys())


def _compare_findings(old: Report, new: Report, old_url: str, new_url: str) -> Iterator[Change]:
    """A finding is a change only if the other capture exercised its rule, and passed it."""
    for kind, report, url, other in (("finding-added", new, new_url, old), ("finding-removed", old, old_url, new)):
        passed_rules = {rule.rule for rule in other.rules if rule.status == "passed"}
        for finding in report.findings:
            if finding.server == url and finding.rule in passed_rules:
                is_breaking = report is new and (finding.party, finding.severity) == ("server", "error")
                state = "new" if report is new else "no longer seen"
                message = f"{state}: {finding.severity}[{finding.rule}] {finding.message}"
                yield Change(name=finding.rule, kind=kind, breaking=is_breaking, message=message)
