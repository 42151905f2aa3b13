"""Chooses the output files of `mcp-audit stdio`. A client starts the same command repeatedly, even concurrently."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from mcp_audit.audit.engine import Audit
from mcp_audit.capture.recording import Recorder
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.reports.output import get_report_format, insert_before_suffix, is_stream
from mcp_audit.reports.output_paths import validate_outputs
from mcp_audit.reports.report_lock import ReportLockedError, lock_reports


def lock_free_reports(settings: Settings, locks: ExitStack) -> Settings:
    """Return settings whose reports are locked in `locks`. While audit.html is locked, audit-2.html is used."""
    candidate = settings
    for number in count(2):
        with suppress(ReportLockedError):
            locks.enter_context(lock_reports(candidate.report))
            break
        candidate = settings.model_copy(update={"report": [_number_report(path, number) for path in settings.report]})
        validate_outputs(candidate, should_keep_previous=True, should_number_recordings=True)
    return candidate


def open_free_recording(audit: Audit, settings: Settings, log: Callable[[str], None]) -> tuple[Settings, Recorder]:
    """Record to the first path that does not exist: traffic.jsonl, traffic-2.jsonl, and so on."""
    first_path, number = settings.record, 0
    assert first_path is not None
    while True:
        number += 1
        path = first_path.with_stem(f"{first_path.stem}-{number}") if number > 1 else first_path
        try:
            if not path.exists(follow_symlinks=False):
                candidate = settings.model_copy(update={"record": path})
                return candidate, Recorder(audit, candidate, log)
        except UserError as error:
            if not isinstance(error.__cause__, FileExistsError):
                raise


def describe_outputs(settings: Settings, pid: int) -> str:
    """The client chose the working directory, so the paths are given in full."""
    outputs = [("recording", settings.record)] if settings.record else []
    outputs += [("reporting", path) for path in settings.report]
    return f"auditing this server as process {pid}" + "".join(
        f", {verb} to {path.absolute()}" for verb, path in outputs
    )


def _number_report(path: Path, number: int) -> Path:
    if is_stream(path):
        return path
    numbered = insert_before_suffix(path, f"-{number}")
    # checks.json selects its format by its entire name, so it becomes 2.checks.json.
    return (
        numbered if get_report_format(numbered) == get_report_format(path) else path.with_name(f"{number}.{path.name}")
    )
