"""Exclusive locks on report paths. The operating system releases them if the process crashes."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mcp_audit.errors import UserError
from mcp_audit.reports.output import is_stream


class ReportLockedError(UserError):
    """Another process holds the lock on a report path."""


@contextmanager
def lock_reports(paths: Iterable[Path]) -> Iterator[None]:
    """Lock all of `paths` or none. A report's inode changes with each write, so a hidden file beside it is locked."""
    with ExitStack() as locks:
        for path in paths:
            if is_stream(path):
                continue
            target = Path(os.path.realpath(path))
            digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]
            try:
                locks.enter_context(_lock_file(target.with_name(f".mcp-audit-{digest}.lock")))
            except (BlockingIOError, FileExistsError) as error:
                cause = "another mcp-audit process is writing it; stop that process or choose another path"
                raise ReportLockedError(f"cannot write the report {path}: {cause}") from error
            except OSError as error:
                raise UserError(f"cannot lock the report {path}: {error.strerror}") from error
        yield


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    if sys.platform == "win32":  # O_TEMPORARY deletes the file when its descriptor is closed
        with os.fdopen(os.open(path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY), "rb"):
            yield
        return
    import fcntl

    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink == 0:  # the last holder unlinked it between open() and flock()
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return
