"""Read input files as one stream of observations. The format is detected from content, not the file name."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, Literal

from mcp_audit.audit.engine import Audit
from mcp_audit.capture import jsonl_reader
from mcp_audit.capture.merging import merge_observations
from mcp_audit.capture.overlap import OverlapDetector, create_overlap_error, is_prefix
from mcp_audit.errors import UserError
from mcp_audit.observations import codec
from mcp_audit.observations.types import Observation, Stop
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.model import Exchange

type NoteCallback = Callable[[str], None]
type Opener = Callable[[Path], IO[bytes]]

_FLOW_FILE_PREFIX = re.compile(rb"\d{1,12}:\d{1,12}:")
_STDIO_ROW = re.compile(r'"type": ?"(?:process|pipe)", ?"(?:t|size)"')
_MAX_FIRST_LINE_BYTES = 1 << 20
_PREFIX_BYTES = 4096
_MAX_HAR_BYTES = 2 << 30  # a HAR file is loaded into memory
_UNTIMED_NOTE = (
    "The file does not say when each event of a stream arrived, who closed it, or when a request began. Rules about "
    "timing, and about closing streams, were not applied to those sessions."
)


@dataclass(frozen=True)
class _InputFile:
    path: Path
    kind: Literal["recording", "transcript", "flows", "har"]
    encoding: str
    prefix: bytes  # the first _PREFIX_BYTES of the uncompressed content
    header: codec.RecordingHeader | None = None
    is_stdio: bool = False  # a recording with no session IDs to follow


def open_binary(path: Path) -> IO[bytes]:
    return path.open("rb")


def read_observations(
    paths: Iterable[Path],
    add_note: NoteCallback = lambda text: None,
    opener: Opener = open_binary,
    on_recording_failure: NoteCallback = lambda text: None,
) -> Iterator[Observation]:
    """Return the observations of all `paths` in timestamp order, ending with a Stop.

    add_note: receives each note for the user about the files.
    opener: opens a file for the full read, and may track its progress.
    on_recording_failure: receives a description of each recording that ends before its run did.
    """
    groups = _group_recording_parts(_drop_copies([_identify_file(path) for path in paths]), add_note)
    sources = [_read_group(group, add_note, opener, on_recording_failure) for group in groups]
    if len(sources) > 1:
        detector = OverlapDetector()
        sources = [
            detector.check_source(first.path, first.header is not None, source)
            for (first, *_), source in zip(groups, sources, strict=True)
        ]
    return merge_observations(sources)


def audit_files(audit: Audit, paths: Iterable[Path], opener: Opener = open_binary) -> None:
    """Feed all observations in `paths` to `audit`, and add notes about data that the files lack."""
    watch_untimed_streams(audit)
    audit.feed_all(read_observations(paths, audit.context.add_note, opener, audit.context.recording_failures.append))


def is_recording(path: Path) -> bool:
    """Return whether `path` is a recording, the only format whose content is already masked."""
    return _identify_file(path).kind == "recording"


def watch_untimed_streams(audit: Audit) -> None:
    """Make `audit` add a note when an exchange belongs to a session without timestamps."""

    def note_if_untimed(exchange: Exchange) -> None:
        if not exchange.session.is_timed:
            audit.context.add_note(_UNTIMED_NOTE)

    audit.add_listener(on.head(), note_if_untimed)


@contextmanager
def _open_decompressed(path: Path, opener: Opener) -> Iterator[IO[bytes]]:
    try:
        with opener(path) as file:
            is_gzip = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield gzip.GzipFile(fileobj=file) if is_gzip else file  # type: ignore[misc]
    except io.UnsupportedOperation as error:
        raise UserError(f"{path}: the input is a pipe; save it as a file first") from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path}: the gzip data is corrupt or truncated") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not valid {error.encoding}; save it as UTF-8") from error
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}") from error


def _identify_file(path: Path) -> _InputFile:
    leading_bytes = b""
    with _open_decompressed(path, open_binary) as file, suppress(EOFError):
        while len(leading_bytes) < _MAX_FIRST_LINE_BYTES and (block := file.read1(_MAX_FIRST_LINE_BYTES)):  # type: ignore[attr-defined]
            leading_bytes += block
    encoding, prefix = json.detect_encoding(leading_bytes), leading_bytes[:_PREFIX_BYTES]
    text = leading_bytes.decode(encoding, "replace").lstrip()
    if _FLOW_FILE_PREFIX.match(leading_bytes):
        return _InputFile(path, "flows", encoding, prefix)
    row: Any = None
    with suppress(ValueError, RecursionError):
        row = json.JSONDecoder().raw_decode(text)[0]
    if type(row) is dict and codec.HEADER_KEY in row:
        return _InputFile(
            path, "recording", encoding, prefix, jsonl_reader.parse_header(path, row), bool(_STDIO_ROW.search(text))
        )
    if jsonl_reader.is_transcript(row):
        return _InputFile(path, "transcript", encoding, prefix)
    if type(row) is dict and "type" in row and "t" in row:
        raise UserError(f"{path}: line 1: the file has recording rows, but the header line is missing")
    if text.startswith("{"):
        return _InputFile(path, "har", encoding, prefix)
    if leading_bytes.startswith(b"PK\x03\x04"):
        raise UserError(f"{path}: the file is a zip archive; unpack it, or save the HAR with its content embedded")
    cause = "is not a recording, a HAR, a mitmproxy flow file or a stdio transcript" if text else "is empty"
    raise UserError(f"{path}: the file {cause}")


def _drop_copies(files: list[_InputFile]) -> list[_InputFile]:
    """Return `files` without each file whose content is equal to, or a prefix of, another file's."""
    unique_files: list[_InputFile] = []
    for file in files:
        if not any(_contains_file(other, file) for other in unique_files):
            unique_files = [*(other for other in unique_files if not _contains_file(file, other)), file]
    return unique_files


def _contains_file(file: _InputFile, copy: _InputFile) -> bool:
    if not file.prefix.startswith(copy.prefix):
        return False
    if file.path.samefile(copy.path):
        return True
    with (
        _open_decompressed(file.path, open_binary) as longer,
        _open_decompressed(copy.path, open_binary) as shorter,
        suppress(EOFError),
    ):
        return is_prefix(shorter, longer)
    return False  # truncated gzip data


def _group_recording_parts(files: list[_InputFile], add_note: NoteCallback) -> list[list[_InputFile]]:
    """Group the parts of each recording in order. Every other file is a group of one."""
    runs: dict[object, dict[int, _InputFile]] = {}
    for file in files:
        run_id, part = (file.header.run, file.header.part) if file.header else (file.path, 1)
        if (other := runs.setdefault(run_id, {}).setdefault(part, file)) is not file:
            raise create_overlap_error(
                other.path, file.path, f"both are part {part} of one recording, with different content"
            )
    for parts in runs.values():
        for previous_part, next_part in pairwise(sorted(parts)):
            if next_part != previous_part + 1:
                raise UserError(
                    f"{parts[next_part].path}: part {previous_part + 1} of this recording was not given with it"
                )
        if (first_part := min(parts)) > 1:
            add_note(
                f"{parts[first_part].path.name} is part {first_part} of a recording. What began earlier is not judged."
            )
    if len({file.header.key for file in files if file.header and not file.is_stdio}) > 1:
        add_note(
            "The recordings were made with different pseudonym keys, so no session is followed from one to another. "
            "Give every proxy the same MCP_AUDIT_KEY."
        )
    return [[parts[part] for part in sorted(parts)] for parts in runs.values()]


def _read_group(
    group: list[_InputFile], add_note: NoteCallback, opener: Opener, on_recording_failure: NoteCallback
) -> Iterator[Observation]:
    part_paths: dict[int, Path] = {}  # a file may hold several concatenated parts

    def register_part(path: Path, part: int) -> None:
        if (other_path := part_paths.setdefault(part, path)) != path:
            raise create_overlap_error(other_path, path, f"both hold part {part} of one recording")

    has_stop = False
    for file in group:
        for observation in _read_file(file, add_note, opener, register_part):
            has_stop |= type(observation) is Stop
            yield observation
    if group[-1].header is not None and not has_stop:
        on_recording_failure(f"{group[-1].path.name} has no stop line, so later traffic may be missing")


def _read_file(
    file: _InputFile, add_note: NoteCallback, opener: Opener, on_part: Callable[[Path, int], None]
) -> Iterator[Observation]:
    with _open_decompressed(file.path, opener) as content:
        if file.kind == "flows":
            from mcp_audit.capture.flows import observe_flow_file

            observations = observe_flow_file(file.path, content)
        elif file.kind == "har":
            from mcp_audit.capture.har import observe_har

            raw = b"".join(_read_har_blocks(file.path, content))
            observations = observe_har(file.path, raw, add_note)
            del raw
        else:
            text = io.TextIOWrapper(content, file.encoding, "surrogateescape")
            if file.header:
                yield from jsonl_reader.read_recording(file.path, text, add_note, on_part)
            else:
                yield from jsonl_reader.read_transcript(file.path, text, add_note)
            return
    yield from observations


def _read_har_blocks(path: Path, file: IO[bytes]) -> Iterator[bytes]:
    size = 0
    while block := file.read(1 << 22):
        if (size := size + len(block)) > _MAX_HAR_BYTES:
            raise UserError(f"{path}: the HAR file exceeds the limit of {_MAX_HAR_BYTES >> 30} GiB")
        yield block
