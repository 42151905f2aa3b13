"""Read the JSON Lines formats: recordings and stdio transcripts."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from mcp_audit.errors import UserError
from mcp_audit.observations import codec
from mcp_audit.observations.types import CLIENT, SERVER, Observation, ProcessEvent, StdioChunk
from mcp_audit.wire import jsonrpc


def parse_header(path: Path, row: dict[str, Any]) -> codec.RecordingHeader:
    if row[codec.HEADER_KEY] != codec.FORMAT_VERSION:
        raise UserError(
            f"{path}: line 1: the format is not version {codec.FORMAT_VERSION}; upgrade mcp-audit to read it"
        )
    if type(row.get("run")) is not str or type(row.get("part")) is not int:
        raise UserError(f'{path}: line 1: the header needs a string "run" and an integer "part"')
    return codec.RecordingHeader(row["run"], row["part"], str(row.get("key")))


def read_recording(
    path: Path, lines: Iterable[str], add_note: Callable[[str], None], on_part: Callable[[Path, int], None]
) -> Iterator[Observation]:
    header = None
    for line_number, row in _read_rows(path, lines, add_note, codec.decode_line):
        if isinstance(row, Struct):
            yield row  # type: ignore[misc]
            continue
        if type(row) is dict and codec.HEADER_KEY in row:
            previous_header, header = header, parse_header(path, row)
            if previous_header and (header.run != previous_header.run or header.part != previous_header.part + 1):
                raise UserError(f"{path}: line {line_number}: another recording begins here; give each as its own file")
            on_part(path, header.part)
            continue
        try:
            yield codec.decode_observation(row)
        except ValueError as error:
            raise UserError(f"{path}: line {line_number}: {error}") from None


def is_transcript(row: Any) -> bool:
    return type(row) is dict and "from" in row and "line" in row


def read_transcript(path: Path, lines: Iterable[str], add_note: Callable[[str], None]) -> Iterator[Observation]:
    """Yield observations for rows such as {"t": 3.6, "from": "client", "line": "..."}; `t` is in milliseconds."""
    has_started = False
    for line_number, row in _read_rows(path, lines, add_note):
        time_ms, line = (row.get("t"), row.get("line")) if is_transcript(row) else (None, None)
        if (
            not isinstance(time_ms, int | float)
            or not 0 <= time_ms < codec.MAX_TIMESTAMP * 1000
            or type(line) is not str
        ):
            raise UserError(f'{path}: line {line_number}: expected a number "t", a "from" and a string "line"')
        if row["from"] not in (CLIENT, SERVER, "stderr"):
            raise UserError(f'{path}: line {line_number}: "from" should be "client", "server" or "stderr"')
        if not has_started:
            has_started = True
            yield ProcessEvent(time_ms / 1000, 1, "started", path.name)
        if row["from"] != "stderr":
            yield StdioChunk(
                time_ms / 1000, 1, row["from"], line.removesuffix("\n").encode(errors="surrogatepass") + b"\n"
            )


def _read_rows(
    path: Path,
    lines: Iterable[str],
    add_note: Callable[[str], None],
    decode_line: Callable[[str], Observation | None] = lambda line: None,
) -> Iterator[tuple[int, Any]]:
    """Yield each line's number with the result of `decode_line` or, if that is None, with its JSON value."""
    line_number = 0
    try:
        for line_number, line in enumerate(lines, 1):
            try:
                yield line_number, decode_line(line) or jsonrpc.parse_json(line.encode(errors="surrogateescape"))
            except ValueError as error:
                if not line.strip(" \t\r\n\x1a"):
                    continue
                if line.endswith("\n"):
                    cause = "not valid UTF-8" if isinstance(error.__cause__, UnicodeError) else "not valid JSON"
                    raise UserError(f"{path}: line {line_number}: {cause}") from None
                add_note(f"{path.name} ends in the middle of line {line_number}, which was skipped.")
    except EOFError:
        add_note(f"{path.name} is truncated after line {line_number}.")
