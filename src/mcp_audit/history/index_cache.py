"""The files of call indexes: one for each set of inputs, in a directory that only its owner can read."""

import hashlib
import os
import sqlite3
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from mcp_audit import __version__
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError

DIRECTORY_VARIABLE = "MCP_AUDIT_CACHE_DIR"
_FORMAT_VERSION = 1  # increment it when the schema or the meaning of a column changes
_MAX_INDEX_COUNT = 16
_MAX_TOTAL_BYTES = 2 << 30
_MAX_UNUSED_SECONDS = 30 * 86_400
_MAX_BUILD_SECONDS = 86_400  # an older partial index was left by a killed process

type IndexBuilder = Callable[[sqlite3.Connection], None]


@contextmanager
def open_temporary_index(build_index: IndexBuilder) -> Iterator[sqlite3.Connection]:
    """Yield an index in a private file that SQLite deletes."""
    try:
        with closing(sqlite3.connect("")) as connection:
            build_index(connection)
            yield connection
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot write a temporary index: {error}; set TMPDIR to a directory with space") from error


@contextmanager
def open_cached_index(
    paths: Sequence[Path], settings: Settings, build_index: IndexBuilder, add_note: Callable[[str], None]
) -> Iterator[sqlite3.Connection]:
    """Yield the index of `paths`. Build it if it is missing, unreadable or stale."""
    try:
        directory = _create_private_directory()
    except (OSError, RuntimeError) as error:
        add_note(f"The index is not kept: {error}. Set {DIRECTORY_VARIABLE} to a private directory.")
        with open_temporary_index(build_index) as connection:
            yield connection
        return
    paths = sorted({Path(os.path.realpath(path)) for path in paths})
    index_path = directory / f"calls-{_compute_digest(paths)}.sqlite"
    fingerprint = _compute_fingerprint(paths, settings)  # before reading, so that a file that grows meanwhile is stale
    try:
        if (existing := _connect_if_current(index_path, fingerprint)) is None:
            existing = _write_index(index_path, fingerprint, build_index)
        with closing(existing):
            with suppress(OSError):
                os.utime(index_path)
                _evict_indexes(directory, index_path)
            yield existing
    except sqlite3.DatabaseError as error:
        index_path.unlink(missing_ok=True)
        raise UserError(
            f"the index in {directory} failed and was deleted: {error}; try again, or set {DIRECTORY_VARIABLE}"
        ) from error


def _create_private_directory() -> Path:
    directory = Path(os.environ.get(DIRECTORY_VARIABLE) or user_cache_path("mcp-audit", False)).absolute()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory /= "calls"
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if os.name == "posix" and (
        not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) != 0o700
    ):
        raise PermissionError(f"{directory} must be a directory owned by uid {os.getuid()} with mode 0700")
    tempfile.TemporaryFile(dir=directory).close()  # raises on a read-only file system
    return directory


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _compute_fingerprint(paths: Sequence[Path], settings: Settings) -> str:
    """Return a digest of everything that the content of an index depends on."""
    from mcp_audit.audit.factory import KEY_ENVIRONMENT_VARIABLE

    file_states = []
    for path in paths:
        with suppress(OSError):  # the reader reports the cause
            status = path.stat()
            file_states.append((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    key = os.environ.get(KEY_ENVIRONMENT_VARIABLE)
    return _compute_digest(
        (_FORMAT_VERSION, __version__, file_states, settings.mask, settings.limits, settings.deadlines, key)
    )


def _connect_if_current(index_path: Path, fingerprint: str) -> sqlite3.Connection | None:
    connection = None
    with suppress(sqlite3.DatabaseError):
        connection = sqlite3.connect(f"{index_path.as_uri()}?mode=ro&immutable=1", uri=True)
        if connection.execute("SELECT value FROM fingerprint").fetchone() == (fingerprint,):
            return connection
    if connection is not None:
        connection.close()
    return None


def _write_index(index_path: Path, fingerprint: str, build_index: IndexBuilder) -> sqlite3.Connection:
    """Build the index in a new file with mode 0600, and rename it, so that no query reads a partial index."""
    descriptor, partial_name = tempfile.mkstemp(".partial", "calls-", index_path.parent)
    os.close(descriptor)
    try:
        with closing(sqlite3.connect(partial_name)) as connection:
            build_index(connection)
            connection.execute("CREATE TABLE fingerprint AS SELECT ? AS value", (fingerprint,))
            connection.commit()
        Path(partial_name).replace(index_path)
    finally:
        Path(partial_name).unlink(missing_ok=True)
    return sqlite3.connect(f"{index_path.as_uri()}?mode=ro&immutable=1", uri=True)


def _evict_indexes(directory: Path, current_path: Path) -> None:
    """Delete the least recently used indexes beyond the limits, except `current_path`."""
    now, total_bytes = time.time(), 0
    for path in directory.glob("calls-*.partial"):
        if now - path.stat().st_mtime > _MAX_BUILD_SECONDS:
            path.unlink()
    statuses = [(path.stat(), path) for path in directory.glob("calls-*.sqlite")]
    for count, (status, path) in enumerate(sorted(statuses, key=lambda entry: -entry[0].st_mtime_ns), 1):
        total_bytes += status.st_size
        if path != current_path and (
            count > _MAX_INDEX_COUNT or total_bytes > _MAX_TOTAL_BYTES or now - status.st_mtime > _MAX_UNUSED_SECONDS
        ):
            path.unlink()
