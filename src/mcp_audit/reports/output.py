"""Writes a report in a given format to a file or to standard output."""

import importlib
import io
import os
import pkgutil
import secrets
import shutil
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType

from mcp_audit.errors import UserError
from mcp_audit.reports import formats
from mcp_audit.reports.model import Report

_DESCRIPTORS = {Path("/dev/stdout"): 1, Path("/dev/stderr"): 2}


def _import_format(format: str) -> ModuleType:
    return importlib.import_module(f"{formats.__name__}.{format}")


@cache
def get_formats_by_suffix() -> dict[str, str]:
    """Return the format name for each file name suffix."""
    names = [module.name for module in pkgutil.iter_modules(formats.__path__)]
    return {suffix: name for name in names for suffix in _import_format(name).SUFFIXES}


def get_report_format(path: Path) -> str:
    name = f".{path.name.lower()}" if path.suffix else ""  # the dot makes checks.json end in .checks.json
    if matching_suffixes := [suffix for suffix in get_formats_by_suffix() if name.endswith(suffix)]:
        return get_formats_by_suffix()[max(matching_suffixes, key=len)]
    if is_stream(path):
        return "json"
    raise UserError(
        f"cannot tell the format of {path}: end its name in one of {' '.join(sorted(get_formats_by_suffix()))}"
    )


def insert_before_suffix(path: Path, infix: str) -> Path:
    """Insert `infix` before the suffix that selects the format: a.sarif.json becomes a{infix}.sarif.json."""
    matching_suffixes = [suffix for suffix in get_formats_by_suffix() if path.name.lower().endswith(suffix)]
    index = len(path.name) - len(max(matching_suffixes, key=len, default=path.suffix))
    return path.with_name(path.name[:index] + infix + path.name[index:])


def render_report(report: Report, format: str) -> str:
    text: str = _import_format(format).render_report(report)
    return text


def write_reports(report: Report, paths: Iterable[Path]) -> None:
    """Write `report` atomically to each of `paths`. Raise UserError for failed writes after trying every path."""
    error_messages = []
    for path in paths:
        try:
            write_file(path, render_report(report, get_report_format(path)).encode())
        except OSError as error:
            error_messages.append(f"cannot write {path}: {error.strerror}")
    if error_messages:
        raise UserError("; ".join(error_messages))


def print_report(report: Report, format: str) -> None:
    stdout = sys.stdout
    if isinstance(
        getattr(stdout, "buffer", None), io.FileIO
    ):  # PYTHONUNBUFFERED drops the rest of an interrupted write
        stdout = sys.stdout = open(stdout.fileno(), "w", encoding=stdout.encoding, closefd=False)  # noqa: SIM115
    if isinstance(stdout, io.TextIOWrapper):  # document formats declare UTF-8; text uses the terminal's encoding
        stdout.reconfigure(encoding=stdout.encoding if format == "text" else "utf-8", errors="backslashreplace")
    try:
        if format == "text" and stdout.isatty():
            _import_format(format).print_to_terminal(report)
        else:
            stdout.write(render_report(report, format))
        stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())  # otherwise Python retries the flush at exit
        if not isinstance(error, BrokenPipeError):  # after `| head`, the files and the exit status are still needed
            raise UserError(f"cannot write the report to standard output: {error.strerror}") from error


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device or a pipe, which can be written to but not replaced."""
    return path in _DESCRIPTORS or (path.exists() and not path.is_file() and not path.is_dir())


def write_file(path: Path, content: bytes) -> None:
    if is_stream(path):
        # Opened by name, a redirected /dev/stdout would be truncated, or written at an independent offset.
        with open(_DESCRIPTORS.get(path, path), "wb", closefd=path not in _DESCRIPTORS) as stream:
            stream.write(content)
        return
    replace_file(path, content, mode_source=path)


def replace_file(path: Path, content: bytes, mode_source: Path) -> None:
    """Replace `path` atomically. The new file gets the permissions of `mode_source`, if that exists."""
    target = Path(os.path.realpath(path))  # preserve a symbolic link
    temporary_path = target.with_name(f".mcp-audit-{secrets.token_hex(6)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if mode_source.exists():
                shutil.copymode(mode_source, temporary_path)
            file.write(content)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
