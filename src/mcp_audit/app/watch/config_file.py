"""Edits a client's configuration file and restores it, so that a crash at any step loses nothing.

The journal is written before the file changes, and removed after it is restored.
"""

import contextlib
import glob
import hashlib
import json
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from mcp_audit.app.watch.entries import list_restoring_edits
from mcp_audit.app.watch.jsonc import Node, apply_edits, parse_document
from mcp_audit.errors import UserError

MAX_FILE_BYTES = 64 << 20
_WRITE_ATTEMPTS = 5  # the client may write the file at the same time
_TEMPORARY_SUFFIX = ".mcp-audit"


class Journal(msgspec.Struct):
    original_text: str = ""
    edited_digest: str = ""
    url_prefixes: dict[str, str] = {}  # maps each prefix that we wrote to the original one
    names_without_args: list[str] = []


class ConfigFile:
    """Use `open_config_file`. Every method raises UserError."""

    def __init__(self, path: Path, journal_path: Path) -> None:
        self.path, self.journal_path = path, journal_path

    def read_document(self) -> tuple[str, Node]:
        text = self._read_text()
        return text, self._parse_text(text)

    def write_edited(self, journal: Journal, edited_text: str) -> None:
        journal.edited_digest = _compute_digest(edited_text)
        with _translate_os_error(f"cannot write the backup {self.journal_path}"):
            _replace_file(self.journal_path, msgspec.json.encode(journal), None)
        try:
            if not self._replace_text(journal.original_text, edited_text):
                raise UserError(f"{self.path} changed while mcp-audit started, and was left alone; try again")
        except UserError:
            self.journal_path.unlink()
            raise

    def restore(self) -> bool:
        """Return whether the file changed. It is left alone if it does not parse."""
        journal = self._read_journal()
        try:
            for _ in range(_WRITE_ATTEMPTS):
                text = self._read_text()
                if _compute_digest(text) == journal.edited_digest:
                    restored_text = journal.original_text
                else:
                    root = self._parse_text(text)
                    edits = list_restoring_edits(root, journal.url_prefixes, journal.names_without_args)
                    restored_text = apply_edits(text, edits)
                if restored_text == text or self._replace_text(text, restored_text):
                    self.journal_path.unlink(missing_ok=True)
                    return restored_text != text
            raise UserError(f"another program keeps writing {self.path}")
        except UserError as error:
            if not journal.edited_digest:
                raise
            raise UserError(
                f"{error}. Its servers still point at mcp-audit: fix that, and run `mcp-audit watch --restore` on it. "
                f"The original text is in {self.journal_path}"
            ) from error

    def _read_journal(self) -> Journal:
        with _translate_os_error(f"cannot read the backup {self.journal_path}"):
            try:
                return msgspec.json.decode(self.journal_path.read_bytes(), type=Journal)
            except FileNotFoundError:
                return Journal()
            except msgspec.DecodeError as error:
                raise UserError(f"the backup {self.journal_path} is damaged; remove it to continue") from error

    def _read_text(self) -> str:
        with _translate_os_error(f"cannot read {self.path}"), self.path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UserError(f"{self.path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        try:
            if b"\0" in data:
                raise UnicodeDecodeError("utf-8", data, data.index(b"\0"), 0, "")
            return data.decode()
        except UnicodeDecodeError as error:
            line_number = data.count(b"\n", 0, error.start) + 1
            raise UserError(f"{self.path}, line {line_number}: the encoding is not UTF-8") from error

    def _parse_text(self, text: str) -> Node:
        if not text.strip():
            raise UserError(f"{self.path} is empty")
        try:
            return parse_document(text)
        except json.JSONDecodeError as error:
            found = text[error.pos : error.pos + 1]
            cause = error.msg.removesuffix(" at") + (f", found {found!a}" if found and not found.isalnum() else "")
            raise UserError(f"{self.path}, line {error.lineno}, column {error.colno}: invalid JSON: {cause}") from error
        except (RecursionError, ValueError) as error:
            raise UserError(f"{self.path} has a value that is too long or nested too deeply") from error

    def _replace_text(self, expected_text: str, new_text: str) -> bool:
        with _translate_os_error(f"cannot write {self.path}"):
            if not self.path.stat().st_mode & stat.S_IWUSR:
                raise UserError(f"cannot write {self.path}: it is read-only")
            return _replace_file(self.path, new_text.encode(), expected_text.encode())


@contextlib.contextmanager
def open_config_file(path: Path) -> Iterator[ConfigFile]:
    """Lock the file against another `watch`. A symbolic link stays one, and its target is edited."""
    import fcntl

    path, directory = path.resolve(), Path(click.get_app_dir("mcp-audit"), "watch")
    stem = _compute_digest(str(path))[:32]
    with _translate_os_error(f"cannot keep a backup in {directory}"):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        lock_file = (directory / f"{stem}.lock").open("w")
    with lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another `mcp-audit watch` is running on {path}; stop it first") from None
        journal_path = directory / f"{stem}.json"
        for target in (path, journal_path):  # a crash may have left a temporary copy
            for leftover in target.parent.glob(f".{glob.escape(target.name)}.*{_TEMPORARY_SUFFIX}"):
                leftover.unlink()
        yield ConfigFile(path, journal_path)


def _replace_file(path: Path, data: bytes, expected_data: bytes | None) -> bool:
    """Write atomically. With `expected_data`: keep the mode and the owner, and return False if the content differs."""
    descriptor, name = tempfile.mkstemp(_TEMPORARY_SUFFIX, f".{path.name}.", path.parent)  # with mode 0600
    try:
        with os.fdopen(descriptor, "wb") as file:
            if expected_data is not None:
                status = path.stat()
                os.fchown(descriptor, status.st_uid, status.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        if expected_data is not None and path.read_bytes() != expected_data:
            return False
        Path(name).replace(path)
        return True
    finally:
        Path(name).unlink(missing_ok=True)


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


@contextlib.contextmanager
def _translate_os_error(message: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{message}: {error.strerror}") from error
