"""The proxy's memory through a million calls in 100,000 sessions that are never deleted. Linux only.

    python benchmarks/memory.py [--flow] [OPTIONS OF mcp-audit proxy]

The relay and audit processes are summed. It fails unless anonymous memory stays under 300 MB, and grows by less than
5% over the last 60% of the sessions. `--flow` runs a tenth of the load on the flow path, with a tenth of the limits,
so that the tables fill at the same point.
"""

import argparse
import tempfile

import psutil
import services
from load import Load
from process_metrics import get_anonymous_megabytes, get_peak_megabytes

from mcp_audit.config.limits import Limits

STEP_COUNT = 20
MAX_MEGABYTES = 300
MAX_GROWTH_RATIO = 0.05


def is_memory_stable(sizes: list[float], process: psutil.Process) -> bool:
    early_peak = max(sizes[: max(1, len(sizes) * 2 // 5)])
    growth = max(sizes) / early_peak - 1
    print(
        f"memory: at most {early_peak:.0f} MB in the first 40% of the run, {max(sizes):.0f} MB in all ({growth:+.1%})"
    )
    print(f"sum of the processes' peaks, including file-backed pages: {get_peak_megabytes(process):.0f} MB")
    return max(sizes) < MAX_MEGABYTES and growth < MAX_GROWTH_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flow", action="store_true")
    parser.add_argument("--sessions", type=int)
    parser.add_argument("--calls", type=int, default=10, help="in each session")
    arguments, proxy_options = parser.parse_known_args()
    divisor = 10 if arguments.flow else 1
    sessions_per_step, sizes = (arguments.sessions or 100_000 // divisor) // STEP_COUNT, []
    with tempfile.NamedTemporaryFile("w") as config, services.start_origin() as server:
        limits = Limits()
        config.write(f"[limits]\nsessions = {limits.sessions // divisor}\nremembered = {limits.remembered // divisor}")
        config.flush()
        with services.start_proxy(
            server, "--config", config.name, "--metrics", "0", *["--no-fast"] * arguments.flow, *proxy_options
        ) as proxy:
            print(
                f"{'sessions':>9} {'calls':>10} {'MB':>5}\n{0:9} {0:10} {get_anonymous_megabytes(proxy.process):5.0f}"
            )
            for step in range(1, STEP_COUNT + 1):
                Load(sessions_per_step, arguments.calls, should_delete_session=False, has_unique_heads=True).run(
                    proxy.url
                )
                sizes.append(get_anonymous_megabytes(proxy.process))
                print(
                    f"{step * sessions_per_step:9,} {step * sessions_per_step * arguments.calls:10,} {sizes[-1]:5.0f}",
                    flush=True,
                )
            if not is_memory_stable(sizes, proxy.process):
                raise SystemExit("FAILED")


if __name__ == "__main__":
    main()
