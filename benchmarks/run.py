"""Prints the tables of docs/performance.md: `scripts/uv run benchmarks/run.py [PART...]`. Run it on an idle machine."""

import json
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import orjson
import services
from load import Load
from payloads import PAYLOAD_BUILDERS
from services import MCP_AUDIT, MITMDUMP, Service, measure_command

ROUND_COUNT = 3
BARE = "bare mitmdump"
FAST = "`mcp-audit proxy`"
FLOWS = "the addon with flows"
SLOW_PROXIES = (BARE, FLOWS)
SDK_LOAD = Load(session_count=96, has_unique_heads=True, arguments={"apart": True})
BEARER_HEADER = f"Authorization: Bearer {secrets.token_urlsafe(600)}\r\n"
BROWSER_HEADERS = (
    "Accept-Language: de-CH,de;q=0.9,en;q=0.8\r\nAccept-Encoding: gzip, deflate, br, zstd\r\nConnection: keep-alive\r\n"
    "Sec-Fetch-Mode: cors\r\nSec-Fetch-Site: same-origin\r\nX-Forwarded-For: 192.0.2.7\r\nX-Forwarded-Proto: https\r\n"
    f"Cookie: theme=dark; sid={secrets.token_hex(32)}\r\n"
)

type Rows = Iterator[tuple[object, ...]]


def compare_cpu_per_call(candidates: dict[str, tuple[Service, Load]]) -> dict[str, float]:
    """Return the CPU microseconds per tools/call. Rounds are interleaved, so that system noise affects all equally."""
    costs = {name: [] for name in candidates}
    for _ in range(ROUND_COUNT):
        for name, (service, load) in candidates.items():
            costs[name].append(service.measure_load(load) / (load.session_count * load.calls_per_session) * 1e6)
    return {name: median(values) for name, values in costs.items()}


def _compare_with_bare(starters: dict[str, Callable[[], AbstractContextManager[Service]]], load: Load) -> Rows:
    """The slow proxies, whose names are in SLOW_PROXIES, get fewer sessions."""
    with ExitStack() as stack:
        costs = compare_cpu_per_call(
            {
                name: (stack.enter_context(start()), replace(load, session_count=16) if name in SLOW_PROXIES else load)
                for name, start in starters.items()
            }
        )
    for name, cost in costs.items():
        yield name, f"{cost:,.0f}", f"{costs[BARE] / cost:.2f}"


def benchmark_calls(server: Service) -> Rows:
    yield "SDK-shaped calls", "µs of CPU per call", "calls per CPU second, against bare mitmdump"
    starters = {
        BARE: partial(services.start_bare_mitmdump, server),
        "nginx": partial(services.start_nginx, server),
        FAST: partial(services.start_proxy, server),
        "mitmdump with the addon": partial(services.start_addon, server),
        "`proxy --record`": partial(services.start_proxy, server, "--record=traffic.jsonl"),
        "`proxy --ui`": partial(services.start_proxy, server, "--ui"),
        "`proxy --report audit.html`": partial(services.start_proxy, server, "--report=audit.html"),
        FLOWS: partial(services.start_addon, server, "--set=mcp_fast=false"),
    }
    yield from _compare_with_bare(starters, SDK_LOAD)


def benchmark_forward(_server: Service) -> Rows:
    yield "the same calls in forward mode, with TLS", "µs of CPU per call", "against bare mitmdump"
    with services.start_tls_origin() as server:
        starters = {BARE: services.start_bare_mitmdump, "mitmdump with the addon": services.start_addon}
        yield from _compare_with_bare({name: partial(start, server) for name, start in starters.items()}, SDK_LOAD)


def benchmark_shapes(server: Service) -> Rows:
    yield "other calls", "bare mitmdump, µs", "`proxy`, µs", "ratio"
    loads = {
        "small, in one write, with equal heads": Load(16),
        "SDK-shaped, with a bearer token": replace(SDK_LOAD, session_count=16, extra_headers=BEARER_HEADER),
        "SDK-shaped, with a browser's headers and cookies": replace(
            SDK_LOAD, session_count=16, extra_headers=BROWSER_HEADERS
        ),
        "SDK-shaped, 2026-07-28": replace(SDK_LOAD, session_count=16, is_stateless=True),
        "a session for every call": Load(200, calls_per_session=1),
    }
    with services.start_bare_mitmdump(server) as bare, services.start_proxy(server) as fast:
        for name, load in loads.items():
            costs = compare_cpu_per_call(
                {BARE: (bare, load), FAST: (fast, replace(load, session_count=load.session_count * 4))}
            )
            yield name, f"{costs[BARE]:,.0f}", f"{costs[FAST]:,.0f}", f"{costs[BARE] / costs[FAST]:.1f}"


def benchmark_results(server: Service) -> Rows:
    yield "a result of", "bare mitmdump, ms", "`proxy`, ms", "with `--record`, ms"
    with (
        services.start_bare_mitmdump(server) as bare,
        services.start_proxy(server) as fast,
        services.start_proxy(server, "--record=r.jsonl") as recording,
    ):
        for size, label, count in (20_000, "20 kB", 100), (2_000_000, "2 MB", 2):
            for kind in PAYLOAD_BUILDERS:
                load = Load(4, count, 4, {"like": kind, "size": size})
                costs = compare_cpu_per_call(
                    {"bare": (bare, load), "fast": (fast, load), "recording": (recording, load)}
                )
                yield f"{label}, {kind}", *(f"{cost / 1000:.1f}" for cost in costs.values())


def benchmark_latency(server: Service) -> Rows:
    yield "one call at a time", "added median, µs", "added p99, µs"
    with services.start_bare_mitmdump(server) as bare, services.start_proxy(server) as fast:
        latencies = {"direct": [], BARE: [], FAST: []}
        for _ in range(ROUND_COUNT):
            for times, service in zip(latencies.values(), (server, bare, fast), strict=True):
                times += Load(session_count=10, connection_count=1).run(service.url)
    percentiles = {name: quantiles(times, n=100) for name, times in latencies.items()}
    for name in (BARE, FAST):
        yield name, *(f"{(percentiles[name][index] - percentiles['direct'][index]) * 1e6:,.0f}" for index in (49, 98))


def _create_recording(server: Service, directory: str, load: Load) -> Path:
    path = Path(directory, f"{load.session_count}.jsonl")
    with services.start_proxy(server, "--record", str(path)) as service:
        load.run(service.url)
    return path


def _measure_parsing(path: Path, loads: Callable[[str], object]) -> float:
    started_at = time.process_time()
    with path.open() as lines:
        for row in map(loads, lines):
            if row.get("body"):
                loads(row["body"])
            for line in row.get("data", "").split("\n"):
                if line.startswith(("data: {", "{")):
                    loads(line.removeprefix("data: "))
    return time.process_time() - started_at


def benchmark_check(server: Service) -> Rows:
    yield "a recording of 50,000 calls", "CPU seconds", "`check` against this"
    with TemporaryDirectory() as directory:
        path = _create_recording(server, directory, Load(session_count=500))
        check_seconds = median(measure_command(MCP_AUDIT, "check", path)[0] for _ in range(3))
        yield "`mcp-audit check`, start-up included", f"{check_seconds:.2f}", ""
        for name, loads in ("json", json.loads), ("orjson", orjson.loads):
            cost = median(_measure_parsing(path, loads) for _ in range(3))
            yield f"parsing its lines and messages with `{name}`", f"{cost:.2f}", f"{check_seconds / cost:.1f}"


def benchmark_start(server: Service) -> Rows:
    yield "command", "wall seconds", "against `mitmdump --version`"
    commands = [(MITMDUMP, "--version"), (MCP_AUDIT, "--help"), (MCP_AUDIT, "rules")]
    costs = [median(measure_command(*arguments)[1] for _ in range(7)) for arguments in commands]
    for (program, argument), cost in zip(commands, costs, strict=True):
        yield f"`{Path(program).name} {argument}`", f"{cost:.2f}", f"{cost / costs[0]:.2f}"


def _measure_stdio(count: int) -> float:
    """Return wall-clock seconds until the verdict: the audit process is detached, so its CPU time is unavailable."""
    pair = [sys.executable, services.BENCHMARK_DIRECTORY / "stdio_pair.py", count]
    server = [sys.executable, services.BENCHMARK_DIRECTORY / "stdio_pair.py"]
    return measure_command(*pair, MCP_AUDIT, "stdio", "--", *server)[1]


def benchmark_scaling(server: Service) -> Rows:
    yield "work", "CPU seconds", "at ten times the size", "growth"

    def measure_proxy(load: Load, query: str = "") -> float:
        with services.start_proxy(
            server, "--config", str(services.BENCHMARK_DIRECTORY.resolve() / "large.toml")
        ) as service:
            return service.measure_load(load, query)

    def build_scaling_row(name: str, cost: Callable[[int], float]) -> tuple[object, ...]:
        small, large = cost(1), cost(10)
        return name, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"

    yield build_scaling_row(
        "20,000 events on one stream", lambda scale: measure_proxy(Load(1, 1, arguments={"events": 20_000 * scale}))
    )
    yield build_scaling_row(
        "a 16 MB result, 5 times", lambda scale: measure_proxy(Load(1, 5, arguments={"size": scale * 16 << 20}))
    )
    yield build_scaling_row(
        "1,000 tools, listed by 20 sessions", lambda scale: measure_proxy(Load(20, 1), f"?tools={1000 * scale}")
    )
    yield build_scaling_row(
        "3,000 calls of 2026-07-28", lambda scale: measure_proxy(Load(30 * scale, is_stateless=True))
    )
    yield build_scaling_row(
        "3,000 calls on stdio, in wall seconds from start to verdict", lambda scale: _measure_stdio(3_000 * scale)
    )
    with TemporaryDirectory() as directory:
        paths = {scale: _create_recording(server, directory, Load(20 * scale)) for scale in (1, 10)}
        for format_name in ("text", "html"):
            name = f"`check --format {format_name}` on 2,000 calls, start-up included"
            yield build_scaling_row(
                name,
                lambda scale, format_name=format_name: measure_command(
                    MCP_AUDIT, "check", paths[scale], "--format", format_name
                )[0],
            )


PARTS = {
    "calls": benchmark_calls,
    "forward": benchmark_forward,
    "shapes": benchmark_shapes,
    "results": benchmark_results,
    "latency": benchmark_latency,
    "check": benchmark_check,
    "start": benchmark_start,
    "scaling": benchmark_scaling,
}

if __name__ == "__main__":
    with services.start_origin() as origin:
        for name in sys.argv[1:] or PARTS:
            for index, cells in enumerate(PARTS[name](origin)):
                print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|---" * len(cells) + "|") * (not index))
            print(flush=True)
