"""The baseline: the findings that do not fail a run. Its format is a subset of the JSON report."""

import json
import os
import re
from pathlib import Path

from mcp_audit.errors import UserError
from mcp_audit.privacy.pseudonyms import PSEUDONYM
from mcp_audit.reports.model import Report
from mcp_audit.reports.output import write_file

_PORT = re.compile(r"(://[^/\s]*?):\d+(?![^/\s?\"'])")
_MAX_LISTED_ENTRIES = 100  # in one note


class Baseline:
    def __init__(self, path: Path | None) -> None:
        self._identities = _read_identities(path) if path else set()

    def contains_finding(self, rule: str, party: str, group: str) -> bool:
        return get_finding_identity(rule, party, group) in self._identities


def get_finding_identity(rule: str, party: str, group: str) -> tuple[str, str, str]:
    """Return a key that matches the same finding in another run: `group` without its ports and pseudonyms."""
    return rule, party, _PORT.sub(r"\1", PSEUDONYM.sub("", group))


def is_conclusive(report: Report) -> bool:
    """Return whether the run completed, so that the absence of a finding means something."""
    return bool(report.totals.exchanges) and not (report.incomplete or report.command_failure)


def write_baseline(report: Report, path: Path) -> None:
    """Write one sorted line for each finding, so that equal findings give an identical file."""
    lines = [
        "\n  " + json.dumps({"rule": rule, "party": party, "group": group})
        for rule, party, group in sorted(_get_identities(report))
    ]
    try:
        write_file(path, f'{{"format_version": 1, "findings": [{",".join(lines)}\n]}}\n'.encode())
    except OSError as error:
        raise UserError(f"cannot write the baseline {path}: {error.strerror}") from error


def add_stale_entry_notes(report: Report, path: Path | None) -> None:
    """Name the entries of the baseline `path` that the final `report` does not have."""
    if path is None or not path.is_file() or not is_conclusive(report):  # a pipe cannot be read again
        return
    try:
        absent_entries = sorted(_read_identities(path) - _get_identities(report))
    except UserError as error:  # the file changed during the run
        report.notes.append(str(error))
        return
    checked_rules = {rule.rule for rule in report.rules if rule.status != "not-observed"}
    for was_checked, heading in (
        (True, "Baseline entries that no longer occur (--write-baseline removes them)"),
        (False, "Baseline entries whose rule this run did not check"),
    ):
        names = [
            f"{rule} ({party}{f', {group}' if group else ''})"
            for rule, party, group in absent_entries
            if (rule in checked_rules) == was_checked
        ]
        if len(names) > _MAX_LISTED_ENTRIES:
            names[_MAX_LISTED_ENTRIES:] = [f"and {len(names) - _MAX_LISTED_ENTRIES} more"]
        if names:
            report.notes.append(f"{heading}: {'; '.join(names)}")


def _get_identities(report: Report) -> set[tuple[str, str, str]]:
    return {get_finding_identity(finding.rule, finding.party, finding.group) for finding in report.findings}


def _read_identities(path: Path) -> set[tuple[str, str, str]]:
    hint = f"make one with --write-baseline {'baseline.json' if os.path.lexists(path) else path}"
    try:
        report = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read the baseline {path}: {error.strerror}; {hint}") from error
    except RecursionError as error:
        raise UserError(f"the baseline {path} is nested too deeply; {hint}") from error
    except ValueError as error:
        raise UserError(f"the baseline {path} is not JSON ({error}); {hint}") from error
    match report:
        case {"format_version": 1, "findings": list(findings)}:
            return {
                _parse_identity(finding, f"finding {number} of the baseline {path}")
                for number, finding in enumerate(findings, 1)
            }
        case {"format_version": version, "findings": list()}:
            raise UserError(f"the baseline {path} has format version {version!r}, and this mcp-audit reads 1")
    raise UserError(f"the baseline {path} is not a JSON report of mcp-audit; {hint}")


def _parse_identity(finding: object, location: str) -> tuple[str, str, str]:
    match finding:
        case {"rule": str(rule), "party": "client" | "server" as party, **rest}:
            return get_finding_identity(rule, party, str(rest.get("group") or ""))
    raise UserError(f'{location} needs a "rule", and a "party" that is client or server')
