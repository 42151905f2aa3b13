"""Prints the figures of docs/calls.md: `scripts/uv run benchmarks/calls.py [CALL_COUNT...]`.

A million calls need 1.5 GB in the temporary directory. `check` runs only on up to 100,000 calls.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson
import services
from load import Load
from services import MCP_AUDIT

_TEMPLATE_LOAD = Load(session_count=100, calls_per_session=98)  # with initialize and tools/list, 100 calls a session
_TEMPLATE_CALL_COUNT = 10_000
_MAX_CHECKED_CALL_COUNT = 100_000
_NEXT_QUERIES = (
    "calls --slower-than 2s",
    "calls --failed --client load",
    "calls --last 100",
    "stats",
    "stats --client load --since 2000-01-01",
)
_SESSION_PSEUDONYM = re.compile(rb"(?<=masked-long-)[0-9a-f]{3}")
_EVENT_ID_PREFIX = re.compile(rb"id: (?=[0-9a-f]{8}-)")


def record_template(directory: Path) -> tuple[bytes, list[dict]]:
    """Return the header line and the rows of a recording of _TEMPLATE_LOAD, without the warm-up before it."""
    path = directory / "template.jsonl"
    with services.start_origin() as server, services.start_proxy(server, "--record", str(path)) as proxy:
        started_at = time.time()
        _TEMPLATE_LOAD.run(proxy.url)
    header, *lines = path.read_bytes().splitlines(keepends=True)
    return header, [row for row in map(orjson.loads, lines) if row["t"] >= started_at and "exchange" in row]


def write_recording(path: Path, header: bytes, rows: list[dict], call_count: int) -> None:
    """Repeat `rows`, with new timestamps, exchange IDs, session IDs and event IDs in each copy."""
    period_seconds = rows[-1]["t"] - rows[0]["t"] + 1
    copy_count, exchange_count = call_count // _TEMPLATE_CALL_COUNT, max(row["exchange"] for row in rows)
    with path.open("wb") as file:
        file.write(header)
        for index in range(copy_count):
            data = b"".join(
                orjson.dumps(
                    row
                    | {"t": row["t"] + index * period_seconds, "exchange": row["exchange"] + index * exchange_count},
                    option=orjson.OPT_APPEND_NEWLINE,
                )
                for row in rows
            )
            file.write(_EVENT_ID_PREFIX.sub(b"id: %x-" % index, _SESSION_PSEUDONYM.sub(b"%03x" % index, data)))
        file.write(orjson.dumps({"type": "stop", "t": rows[0]["t"] + copy_count * period_seconds}) + b"\n")


def measure_query(query: str, path: Path) -> tuple[float, float]:
    """Return the CPU seconds and the peak resident megabytes of `mcp-audit QUERY PATH`. Linux only."""
    # A forked child starts with the peak memory of its parent, so a small intermediate process starts the command.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN); print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"
    )
    environment = os.environ | {"MCP_AUDIT_CACHE_DIR": str(path.parent)}
    command = [sys.executable, "-c", script, MCP_AUDIT, *query.split(), str(path)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    cpu_seconds, peak_kibibytes = map(float, result.stdout.split())
    return cpu_seconds, peak_kibibytes * 1024 / 1e6


def main() -> None:
    print("| calls | command | CPU seconds | peak MB |\n|---|---|---|---|")
    with TemporaryDirectory() as directory:
        header, rows = record_template(Path(directory))
        path = Path(directory, "traffic.jsonl")
        for call_count in list(map(int, sys.argv[1:])) or (100_000, 1_000_000):
            write_recording(path, header, rows, call_count)
            queries = [("check", "")] if call_count <= _MAX_CHECKED_CALL_COUNT else []
            for query, remark in (*queries, ("calls --failed", ", first"), *((query, "") for query in _NEXT_QUERIES)):
                cpu_seconds, megabytes = measure_query(query, path)
                print(f"| {call_count:,} | `{query}`{remark} | {cpu_seconds:.2f} | {megabytes:.0f} |", flush=True)
            index_bytes = sum(index.stat().st_size for index in Path(directory).rglob("*.sqlite"))
            sizes = f"recording {path.stat().st_size / 1e6:,.0f} MB, index {index_bytes / 1e6:,.0f} MB"
            print(f"| {call_count:,} | {sizes} | | |")


if __name__ == "__main__":
    main()
