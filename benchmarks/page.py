"""Times the HTML report in Chromium: `scripts/uv run benchmarks/page.py [CALL_COUNT...]`. See docs/dashboard.md.

One session is audited, and its timeline rows and call summaries are repeated into the page's buffers.
"""

import json
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from playwright.sync_api import Browser, expect, sync_playwright

from mcp_audit.reports.model import Report
from mcp_audit.reports.output import render_report
from mcp_audit.reports.timeline_buffer import TimelineBuffer
from mcp_audit.reports.timeline_calls import CallBuffer

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.conversation import call, event, prime, result
from support.reporting import ReportedConversation

_CALLS_PER_SESSION = 100
_WAIT_FOR_PAINT_SCRIPT = "new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"


def build_report(call_count: int) -> Report:
    """Return a report of `call_count` calls, one session a second. The first session has a slow and a failed call."""
    conversation = ReportedConversation().handshake()
    for id in range(1, _CALLS_PER_SESSION):
        response = conversation.post(call(id, f"tool_{id % 10}"))
        response.stream(prime(f"{id}-0", 500), event(result(id), id=f"{id}-1")).end()
    template = conversation.build_report()
    rows, entries = json.loads(template.timelines[0].to_json())["rows"], template.timelines[0].calls.entries[::-1]
    row_buffer, call_buffer = TimelineBuffer(), CallBuffer()
    for session_number in range(call_count // _CALLS_PER_SESSION):
        for kind, milliseconds, _, *fields in rows:
            row_buffer.add_row((kind, milliseconds + session_number * 1000, session_number, *fields))
        for index, _, lane, summary in entries:
            changes = {"started_at": summary.started_at + session_number}
            if (session_number, index) == (0, 10):
                changes |= {"duration_seconds": 6.0}
            elif (session_number, index) == (0, 20):
                changes |= {"status": "tool-error", "is_failed": True}
            call_buffer.add_call(msgspec.structs.replace(summary, **changes), session_number, lane)
    timeline = replace(row_buffer.get_rows_since(), calls=call_buffer.get_calls_since())
    return template.model_copy(update={"timelines": [timeline]})


def measure_page(browser: Browser, path: Path) -> dict[str, str]:
    """Return the CPU time of the page's main thread for each action, and the size of its heap."""
    page = browser.new_page()
    page.set_default_timeout(300_000)
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def get_metric(name: str) -> float:
        return next(item["value"] for item in session.send("Performance.getMetrics")["metrics"] if item["name"] == name)

    def measure_action(action: Callable[[], object]) -> str:
        seconds_before = get_metric("ThreadTime")
        action()
        page.evaluate(_WAIT_FOR_PAINT_SCRIPT)
        return f"{(get_metric('ThreadTime') - seconds_before) * 1000:,.0f} ms"

    first_call = page.locator("#call-rows tr").first
    figures = {"open": measure_action(lambda: page.goto(path.as_uri()))}
    figures["open a call's frames"] = measure_action(first_call.locator("button").click)
    figures["sort by duration"] = measure_action(page.locator("[data-sort=duration]").click)
    expect(first_call).to_contain_text("6.00 s")
    figures["show failed calls"] = measure_action(page.locator("[name=failed]").click)
    expect(first_call).to_contain_text("tool-error")
    page.click("#clear-call-filters")
    figures["filter by a word"] = measure_action(lambda: page.fill("#filter", "tool_7"))
    expect(first_call).to_contain_text("tool_7")
    session.send("HeapProfiler.collectGarbage")
    figures["JavaScript heap"] = f"{get_metric('JSHeapUsedSize') / 1e6:.0f} MB"
    page.close()
    return figures


def main() -> None:
    with TemporaryDirectory() as directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for call_count in list(map(int, sys.argv[1:])) or (100_000, 1_000_000):
            report, path = build_report(call_count), Path(directory, f"{call_count}.html")
            started_at = time.process_time()
            path.write_text(render_report(report, "html"), "utf-8")
            figures = {"write the file": f"{(time.process_time() - started_at) * 1000:,.0f} ms"}
            figures["file size"] = f"{path.stat().st_size / 1e6:.0f} MB"
            print(f"{call_count:,} calls")
            for name, figure in (figures | measure_page(browser, path)).items():
                print(f"  {name}: {figure}", flush=True)


if __name__ == "__main__":
    main()
