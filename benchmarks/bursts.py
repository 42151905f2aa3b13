"""The proxy's memory under messages of 60 MB, just below the size limit. Linux only; the peers need some 8 GB."""

import time

import services
from load import Load
from process_metrics import get_anonymous_megabytes, get_peak_megabytes

from mcp_audit.util.malloc_trim import TRIM_INTERVAL_SECONDS

MESSAGE_BYTES = 60_000_000
PROXY_OPTIONS = {"fast path": (), "with `--record`": ("--record", "traffic.jsonl"), "flow path": ("--no-fast",)}
LOADS = {
    "12 results, one after another": Load(1, 12, 1, {"size": MESSAGE_BYTES}),
    "30 results at once": Load(30, 1, 30, {"size": MESSAGE_BYTES}),
    "30 requests at once": Load(30, 1, 30, {"padding": "." * MESSAGE_BYTES}),
}


def measure_memory(server: services.Service, load: Load, options: tuple[str, ...]) -> str:
    with services.start_proxy(server, *options, must_audit_all=False) as proxy:
        initial_megabytes, initial_peak = get_anonymous_megabytes(proxy.process), get_peak_megabytes(proxy.process)
        load.run(proxy.url)
        time.sleep(3 * TRIM_INTERVAL_SECONDS)  # the audit frees large garbage after one whole idle interval
        proxy.wait_until_idle()
        retained_megabytes = get_anonymous_megabytes(proxy.process) - initial_megabytes
        return f"{get_peak_megabytes(proxy.process) - initial_peak:.0f}, then {retained_megabytes:z.0f}"


if __name__ == "__main__":
    print("| MB added | " + " | ".join(PROXY_OPTIONS) + " |\n" + "|---" * (len(PROXY_OPTIONS) + 1) + "|")
    with services.start_origin() as origin:
        for name, load in LOADS.items():
            print(
                f"| {name} | "
                + " | ".join(measure_memory(origin, load, options) for options in PROXY_OPTIONS.values())
                + " |"
            )
