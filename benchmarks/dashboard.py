"""Prints the figures of docs/dashboard.md: `scripts/uv run benchmarks/dashboard.py`. It needs `chromium` on PATH."""

import re
import shutil
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from statistics import median

import services
from load import Load
from playwright.sync_api import Page, sync_playwright
from process_metrics import sum_over_tree
from run import compare_cpu_per_call

# Returns the milliseconds from a click on a session to the frame that shows the session.
_MEASURE_CLICK_SCRIPT = """async () => {
  const startedAt = performance.now();
  [...document.querySelectorAll("#sessions button")].at(-2).click();
  await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
  document.getElementById("follow").click();
  return performance.now() - startedAt;
}"""
_OBSERVE_LONG_TASKS_SCRIPT = """window.longTasks = [];
new PerformanceObserver((list) => longTasks.push(...list.getEntries().map((task) => task.duration)))
  .observe({ type: "longtask" })"""


def measure_responsiveness(page: Page, service: services.Service, load: Load, pool: Executor) -> None:
    page.evaluate(_OBSERVE_LONG_TASKS_SCRIPT)
    load_future, clicks_ms = pool.submit(load.run, service.url), []
    while not load_future.done():
        clicks_ms.append(page.evaluate(_MEASURE_CLICK_SCRIPT))
        time.sleep(0.5)
    latencies = load_future.result()
    print(f"{len(latencies):,} more calls at {len(latencies) * load.connection_count / sum(latencies):,.0f} a second:")
    print(f"  click to paint: median {median(clicks_ms):.0f} ms, slowest of {len(clicks_ms)} {max(clicks_ms):.0f} ms")
    print(f"  longest task of the page: {page.evaluate('Math.max(50, ...longTasks)'):.0f} ms (50 means 50 or less)")
    rss_bytes = sum_over_tree(service.process, lambda process: process.memory_info().rss)
    print(f"  the proxy's memory: {rss_bytes >> 20} MB")


def main() -> None:
    load = Load(session_count=48)
    with (
        services.start_origin() as server,
        services.start_proxy(server) as plain_proxy,
        services.start_proxy(server, "--ui") as unviewed_proxy,
        services.start_proxy(server, "--ui") as viewed_proxy,
        sync_playwright() as playwright,
        ThreadPoolExecutor(1) as pool,  # Playwright occupies this thread's event loop
    ):
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(re.search(r"dashboard: (\S+)", viewed_proxy.output.read_text())[1])
        candidates = {"without --ui": plain_proxy, "with --ui": unviewed_proxy, "with the page open": viewed_proxy}
        costs = pool.submit(compare_cpu_per_call, {name: (service, load) for name, service in candidates.items()})
        for name, cost in costs.result().items():
            print(f"{name}: {cost:.0f} µs of CPU per call")
        measure_responsiveness(page, viewed_proxy, Load(session_count=400), pool)


if __name__ == "__main__":
    main()
