"""Writing a recording."""

import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from mcp_audit import __version__
from mcp_audit.audit.engine import Audit
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.observations import codec
from mcp_audit.observations.types import Observation, Tick
from mcp_audit.privacy.redaction import Redactor

_NOTICE = "Holds the payloads of MCP traffic. Credentials and session IDs are masked."


def get_part_path(first_path: Path, part: int) -> Path:
    """Return the path of `part`: traffic.jsonl for part 1, then traffic.2.jsonl, traffic.3.jsonl and so on."""
    return first_path if part == 1 else first_path.with_name(f"{first_path.stem}.{part}{first_path.suffix}")


def create_private_file(path: Path) -> FileIO:
    """Create `path` with mode 0600. Raise FileExistsError if it exists."""
    return FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600))


class Recorder:
    """Writes an audit's observations to `settings.record`. A write error stops recording and is reported."""

    def __init__(
        self, audit: Audit, settings: Settings, log: Callable[[str], None], continued_run_id: str | None = None
    ) -> None:
        """If `continued_run` names a recording whose writer failed, start the next part of that recording."""
        assert settings.record is not None
        self._path, self._rotate_bytes, self._log = settings.record, settings.rotate_bytes, log
        self._audit, self._context = audit, audit.context
        self._redactor = Redactor(
            audit.masker, settings.limits.message_bytes, settings.limits.growth, self._encode_observation
        )
        self.run_id, self._key_fingerprint = (
            continued_run_id or secrets.token_hex(8),
            audit.masker.get_pseudonym("the key")[-8:],
        )
        self._file: FileIO | None = None
        self._part = self._written_bytes = 0
        self._pending_observations: list[Observation] = []
        self._lines: list[bytes] = []
        self._last_activity_at = self._last_tick_at = 0.0
        try:
            if continued_run_id is None:
                self._reject_existing_parts()
            while continued_run_id is not None and get_part_path(self._path, self._part + 1).exists():
                self._part += 1
            self._open_next_part()
        except FileExistsError as error:
            raise UserError(f"{error.filename} exists already: remove it, or record to another file") from error
        except OSError as error:
            raise UserError(f"cannot record to {self._path}: {error.strerror}") from error
        audit.observation_listeners.append(self._enqueue_observation)

    @property
    def is_recording(self) -> bool:
        return self._file is not None

    def flush(self) -> None:
        """Write pending observations. While idle, write a Tick at growing intervals, because deadlines need it."""
        now = self._context.now
        idle_seconds = now - max(self._last_activity_at, self._last_tick_at)
        if self._last_activity_at and idle_seconds >= max(0.5, (now - self._last_activity_at) / 10):
            self._last_tick_at = now
            self._pending_observations.append(Tick(now))
        self._write_pending()

    def close(self) -> None:
        self.flush()
        self._close_file()

    def discard(self) -> None:
        """Delete the empty recording after a failed start, because it would make the next start fail."""
        self._close_file()
        self._path.unlink(missing_ok=True)

    def _enqueue_observation(self, observation: Observation) -> None:
        if self._file is None or type(observation) is Tick:
            return
        self._pending_observations.append(observation)
        self._last_activity_at = self._context.now

    def _encode_observation(self, observation: Observation, size: int) -> None:
        self._lines.append(codec.encode_observation(observation, size))

    def _write_pending(self) -> None:
        pending, self._pending_observations = self._pending_observations, []
        for observation in pending:
            try:
                self._redactor.feed(observation)
            except Exception as error:
                self._audit.record_internal_error("the recording", error)
        batch, self._lines = self._lines, []
        if self._file is None or not batch:
            return
        try:
            if self._rotate_bytes is None or self._written_bytes + sum(map(len, batch)) <= self._rotate_bytes:
                self._write_bytes(b"".join(batch))
                return
            for line in batch:
                if self._written_bytes + len(line) > self._rotate_bytes and self._written_bytes > self._header_bytes:
                    self._open_next_part()
                self._write_bytes(line)
        except OSError as error:
            self._close_file()
            path = get_part_path(self._path, self._part)
            self._context.recording_failures.append(f"cannot write {path.name}: {error.strerror}")
            self._log(f"recording to {path} has stopped: {error.strerror}")

    def _write_bytes(self, data: bytes) -> None:
        assert self._file is not None
        self._written_bytes += len(data)
        while data:
            data = data[self._file.write(data) :]

    def _open_next_part(self) -> None:
        self._close_file()
        self._part, self._written_bytes = self._part + 1, 0
        self._file = create_private_file(get_part_path(self._path, self._part))
        header = {
            codec.HEADER_KEY: codec.FORMAT_VERSION,
            "run": self.run_id,
            "part": self._part,
            "key": self._key_fingerprint,
        }
        self._write_bytes(codec.dump_row(header | {"tool": __version__, "notice": _NOTICE}))
        self._header_bytes = self._written_bytes

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()

    def _reject_existing_parts(self) -> None:
        if self._rotate_bytes is not None:
            part_name_pattern = re.compile(rf"{re.escape(self._path.stem)}\.\d+{re.escape(self._path.suffix)}")
            for path in self._path.parent.iterdir():
                if part_name_pattern.fullmatch(path.name):
                    raise FileExistsError(0, "", str(path))
