"""Validation of output paths: each is writable, and is neither an input nor another output."""

import os
import re
import stat
from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from mcp_audit.config.settings import DEFAULT_FILE, Settings
from mcp_audit.errors import UserError
from mcp_audit.reports.output import get_report_format, is_stream
from mcp_audit.reports.previous import get_previous_path

_RECORDING_PREFIX = b'{"mcp_audit_recording":'


class FileUse(NamedTuple):
    role: str  # names the file in an error message, such as "the input"
    path: Path


def check_paths(paths: Iterable[Path]) -> None:
    """Raise UserError for a report path that has no known format or is not writable."""
    for path in paths:
        try:
            get_report_format(path)
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from error
        _check_writable(path)


def _check_writable(path: Path) -> None:
    try:
        if cause := _find_write_error(path):
            raise UserError(f"cannot write {path}: {cause}")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def validate_outputs(
    settings: Settings,
    config: Path | None = None,
    *,
    inputs: Iterable[FileUse] = (),
    outputs: Iterable[FileUse] = (),
    new_baseline: Path | None = None,
    should_keep_previous: bool = False,
    should_number_recordings: bool = False,
) -> None:
    """Raise UserError if an output is not writable or would replace another file of the command.

    inputs, outputs: the command's files that `settings` does not name.
    new_baseline: the file of --write-baseline, which may replace `settings.baseline`.
    keeps_previous: the command also writes NAME.previous.EXT for each report.
    numbers_recordings: the command also records to NAME-NUMBER.EXT.
    """
    check_paths(settings.report)
    reports = [FileUse("the report", path) for path in settings.report if not is_stream(path)]
    baselines = [FileUse("the new baseline", new_baseline)] if new_baseline else []
    if new_baseline is not None:
        _check_writable(new_baseline)
    output_files = [*reports, *baselines, *outputs]
    if should_keep_previous:
        output_files += [FileUse("the previous report", get_previous_path(report.path)) for report in reports]
    input_files = [FileUse("the settings file", config or DEFAULT_FILE), *inputs]
    input_files += [FileUse("the rules file", path) for path in settings.rules]
    pairs = [*combinations(output_files, 2), *product(output_files, input_files)]
    # A recording is created exclusively, so it cannot replace an input.
    if settings.record is not None:
        pairs += product(output_files, [FileUse("the recording", settings.record)])
    if settings.baseline is not None:  # a JSON report may replace it: that is how a baseline is refreshed
        json_outputs = [*baselines, *(use for use in reports if get_report_format(use.path) == "json")]
        non_json_outputs = [use for use in output_files if use not in json_outputs]
        pairs += product(non_json_outputs, [FileUse("the baseline", settings.baseline)])
    for output, other in pairs:
        if _get_identities(output.path) & _get_identities(other.path):
            raise _make_conflict_error(output, f"it is the same file as {other.role} {other.path}")
    for output in output_files:
        if _is_recording_part(output.path, settings, should_number_recordings):
            raise _make_conflict_error(output, f"the recording {settings.record} continues in a file of that name")
    stdout_identity = _get_stdout_identity()
    for report in (*reports, *baselines):
        if stdout_identity in _get_identities(report.path):
            raise _make_conflict_error(report, "standard output is redirected to the same file")
        if _contains_recording(report.path):
            raise _make_conflict_error(report, "that file is a recording")


def _make_conflict_error(output: FileUse, cause: str) -> UserError:
    return UserError(f"cannot write {output.role} {output.path}: {cause}; choose another path")


def _get_identities(path: Path) -> set[Hashable]:
    """Return the resolved path, and the device and inode if the file exists. Aliases of a file share an identity."""
    identities: set[Hashable] = {os.path.normcase(os.path.realpath(path))}
    with suppress(OSError):
        status = path.stat()
        identities.add((status.st_dev, status.st_ino))
    return identities


def _get_stdout_identity() -> Hashable:
    with suppress(OSError):
        if stat.S_ISREG((status := os.fstat(1)).st_mode):
            return status.st_dev, status.st_ino
    return None


def _is_recording_part(path: Path, settings: Settings, numbers_recordings: bool) -> bool:
    if (record := settings.record) is None:
        return False
    run_number = r"(-\d+)?" if numbers_recordings else ""
    part_number = r"(\.\d+)?" if settings.rotate_bytes else ""
    pattern = re.escape(record.stem) + run_number + part_number + re.escape(record.suffix)
    target = Path(os.path.realpath(path))
    shared_identities = _get_identities(target.parent) & _get_identities(record.parent)
    return bool(shared_identities and re.fullmatch(pattern, target.name))


def _contains_recording(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_RECORDING_PREFIX)) == _RECORDING_PREFIX
    return False


def _find_write_error(path: Path) -> str | None:
    if is_stream(path):
        return None
    target = Path(os.path.realpath(path))
    if target.is_dir():
        return "it is a directory"
    if not target.parent.is_dir():
        return f"there is no directory {target.parent}"
    with suppress(FileNotFoundError):
        target.stat()  # raises for a name that is too long or a symlink loop, where `exists` returns False
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        return "permission denied"
    return None
