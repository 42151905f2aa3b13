"""One mitmdump with the addon, under load, real SDK clients and a cycle of disruptions. Linux only.

It fails if an exchange was modified, a call got a wrong response, there was a finding, or memory grew.
"""

import argparse
import asyncio
import logging
import secrets
import signal
import socket
import struct
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path

import httpx2
import psutil
import uvloop
from load import Connection, Load
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from memory import is_memory_stable
from process_metrics import get_anonymous_megabytes, list_process_tree, sum_over_tree
from verifying_relay import Comparison, VerifyingRelay

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.ops_helpers import BENCHMARK_ORIGIN, FAILING_RULES
from support.processes import ADDON, DEMO_SERVER, Mitmdump, Process

FAULTS = (
    "cut:tool=build_report,after=2,times=all,rate=0.3",
    "cut:tool=build_report,at=mid-event,how=reset,times=all,rate=0.2",
    "delay:tool=build_report,after=1,for=300ms,times=all,rate=0.3",
)
PAGE_COUNT = 4
DISRUPTION_INTERVAL_SECONDS = 10


class Soak:
    def __init__(self, exit_stack: ExitStack, rate: int) -> None:
        self.exit_stack, self.rate = exit_stack, rate
        self.comparison, self.counts, self.sizes = Comparison(), Counter(), []
        self.origin_lock = asyncio.Lock()  # held by each task that requires the origin to be running
        self.is_stopping = False

    def _start_server(self, command: list) -> tuple[Process, int]:
        process = self.exit_stack.enter_context(Process(*command))
        return process, int(process.expect(r":(\d+)/mcp")[1])

    async def start_processes(self, directory: Path) -> None:
        """The load and one SDK client take the fast path; the other SDK client takes the flow path in forward mode."""
        self.origin, port = self._start_server(BENCHMARK_ORIGIN)
        self.origin_relay = await VerifyingRelay(self.comparison.on_response_sent, port).listen()
        self.demo_relay = await VerifyingRelay(
            self.comparison.on_response_sent, self._start_server(DEMO_SERVER)[1]
        ).listen()
        settings = "fast=true", "metrics=0", "rotate_bytes=50000000", f"rules={FAILING_RULES}", "seed=1"
        modes = f"reverse:{self.origin_relay.origin}", f"reverse:{self.demo_relay.origin}", "regular"
        self.proxy = Mitmdump(directory, *(f"--set=mcp_{setting}" for setting in settings), modes=modes)
        self.exit_stack.callback(self.proxy.stop, signal.SIGKILL)
        self.process = psutil.Process(self.proxy.process.pid)
        client_relays = [
            await VerifyingRelay(self.comparison.on_response_received, port).listen() for port in self.proxy.ports
        ]
        self.url, self.demo_url, self.forward = (
            f"{client_relays[0].origin}/mcp",
            f"{client_relays[1].origin}/mcp",
            client_relays[2].origin,
        )

    async def generate_load(self) -> None:
        while True:
            for load_options in (
                {},
                {"should_delete_session": False},
                {"is_stateless": True},
                {"arguments": {"events": 3, "apart": True}},
            ):
                interval = asyncio.create_task(asyncio.sleep(1))
                async with self.origin_lock:
                    self.counts["load calls"] += len(
                        await Load(self.rate // 10, 10, 8, **load_options).run_async(self.url)
                    )
                await interval

    async def run_sdk_client(self, url: str, proxy: str | None) -> None:
        pages = []

        async def on_progress(page: float, total: float | None, message: str | None) -> None:
            pages.append(page)

        for mode in cycle(["legacy", "legacy", "auto"]):
            if self.is_stopping:
                return
            unique_headers = {
                "x-visit": secrets.token_hex(8)
            }  # the verifying relays identify requests by their content
            async with (
                httpx2.AsyncClient(proxy=proxy, headers=unique_headers, trust_env=False, timeout=60) as http,
                Client(streamable_http_client(url, http_client=http), mode=mode) as client,
            ):
                result = await client.call_tool("get_balance", {"account": "alice"})
                assert result.content[0].text == "alice has 42 €"
                if mode == "legacy":  # 2026-07-28 cannot resume what the faults cut
                    pages.clear()
                    arguments = {"pages": PAGE_COUNT, "seconds_each": 0.2}
                    result = await client.call_tool("build_report", arguments, progress_callback=on_progress)
                    assert pages == sorted(set(pages)) and f"{PAGE_COUNT} pages" in result.content[0].text, (
                        pages,
                        result,
                    )
                    # The verifying relays show whether the proxy or the server's replay caused a gap.
                    self.counts["SDK calls with a gap in their progress"] += len(pages) < PAGE_COUNT
            self.counts["SDK sessions"] += 1
            await asyncio.sleep(1)

    async def run_disruptions(self) -> None:
        for disruption in cycle(
            [
                self.restart_origin,
                self.reset_clients,
                self.request_large_results,
                self.reload_script,
                self.trigger_rule_error,
            ]
        ):
            await asyncio.sleep(DISRUPTION_INTERVAL_SECONDS)
            await disruption()
            self.counts[disruption.__name__] += 1

    async def restart_origin(self) -> None:
        """Restart the origin with calls in flight, and send a call while it is down."""
        async with self.origin_lock:
            interrupted_loads = [asyncio.create_task(Load(1, 10**9, 1).run_async(self.url)) for _ in range(4)]
            await asyncio.sleep(0.3)
            self.origin_relay.server.close()
            self.origin.stop(signal.SIGKILL)
            await asyncio.gather(*interrupted_loads, return_exceptions=True)
            with suppress(AssertionError):
                await Load(1, 1, 1).run_async(self.url)
            self.origin, self.origin_relay.target = await asyncio.to_thread(self._start_server, BENCHMARK_ORIGIN)
            await self.origin_relay.listen()

    async def reset_clients(self) -> None:
        """Reset client connections in mid-stream, directly on the proxy's port."""
        for _ in range(20):
            connection = Connection(f"http://127.0.0.1:{self.proxy.port}/mcp")
            load = Load(1, 1, arguments={"events": 5000, "apart": True})
            session = asyncio.create_task(load.run_session(connection, []))
            while not session.done() and len(getattr(connection, "chunks", ())) < 3:
                await asyncio.sleep(0.01)
            linger = struct.pack("ii", 1, 0)
            connection.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            connection.transport.abort()
            with suppress(ConnectionError):
                await session

    async def request_large_results(self) -> None:
        await Load(2, 3, 2, {"size": 1_000_000}).run_async(self.url)

    async def reload_script(self) -> None:
        ADDON.touch()

    async def trigger_rule_error(self) -> None:
        """Make a rule raise an exception, and step the clock by a day."""
        step = 86_400 * (-1) ** self.counts[self.trigger_rule_error.__name__]
        await Load(1, 1, 1, {"step_clock": step, "throw": "on purpose"}).run_async(self.url)

    async def sample_peak_megabytes(self, seconds: int) -> float:
        """Return the peak over `seconds`. Sampling at less than 20 Hz would detect short spikes only sometimes."""
        sizes = []
        for _ in range(seconds * 20):
            await asyncio.sleep(0.05)
            sizes.append(get_anonymous_megabytes(self.process))
        return max(sizes)

    async def run(self, seconds: float) -> None:
        for fault in FAULTS:
            await asyncio.to_thread(self.proxy.send_command, "add", fault)
        clients = (
            self.run_sdk_client(self.demo_url, None),
            self.run_sdk_client(f"{self.demo_relay.origin}/mcp", self.forward),
        )
        async with asyncio.TaskGroup() as group:
            background_tasks = [group.create_task(work) for work in (self.generate_load(), self.run_disruptions())]
            sessions = list(map(group.create_task, clients))
            started_at = time.monotonic()
            while (elapsed := time.monotonic() - started_at) < seconds:
                if elapsed > 0.8 * seconds and not self.counts["full disk"]:
                    self.counts["full disk"] = 1
                    for process in list_process_tree(self.process):
                        process.rlimit(psutil.RLIMIT_FSIZE, (1_000_000, psutil.RLIM_INFINITY))
                self.sizes.append(await self.sample_peak_megabytes(5))
                if len(self.sizes) % 12 == 0:
                    span = f"{min(self.sizes[-12:]):.0f} to {max(self.sizes[-12:]):.0f} MB"
                    descriptor_count = sum_over_tree(self.process, psutil.Process.num_fds)
                    print(f"{time.monotonic() - started_at:5.0f} s: {span}, {descriptor_count} files", flush=True)
            self.is_stopping = True
            await asyncio.wait(sessions)  # an SDK client that is cancelled may raise
            self.report = await asyncio.to_thread(self.proxy.send_command, "report")
            for task in background_tasks:
                task.cancel()

    def has_passed(self) -> bool:
        comparison, report = self.comparison, self.report
        print(*(f"{name}: {count:,}" for name, count in self.counts.items()), sep="\n")
        print(
            *(f"{fault['fault']}: fired {fault['fired']}, {fault['outcome']}" for fault in report["faults"]), sep="\n"
        )
        print(f"exchanges changed: {comparison.modified_count}; complete and equal: {comparison.equal_count:,}")
        print(f"truncated but equal: {comparison.truncated_count:,}; in all {comparison.total_bytes / 1e6:.0f} MB")
        problems = [
            *(
                f"{finding['rule']} x{finding['count']}: {finding['message']}"
                for finding in report["findings"]
                if finding["rule"] != "tool-result-oversized"
            ),
            *(fault["detail"] for fault in report["faults"] if fault["failed"]),
            *(error for error in report["internal_errors"] if not error.startswith("trouble:")),
            *report["unaudited"],
            *[self.proxy.output] * ("Traceback" in self.proxy.output),
        ]
        print(f"findings and other problems: {len(problems)}", *problems, sep="\n")
        return is_memory_stable(self.sizes, self.process) and not problems and not comparison.modified_count


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rate", type=int, default=200, help="load calls per second")
    parser.add_argument("--fill", type=int, default=35_000, help="sessions that fill the proxy's tables beforehand")
    arguments = parser.parse_args()
    logging.disable()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as exit_stack:
        soak = Soak(exit_stack, arguments.rate)
        await soak.start_processes(Path(directory))
        await Load(arguments.fill, 1, should_delete_session=False).run_async(soak.url)
        await Load(arguments.fill // 10, 10, arguments={"events": 1}).run_async(
            soak.url
        )  # fills the state of the progress rules
        print(f"filled: {get_anonymous_megabytes(soak.process):.0f} MB", flush=True)
        await soak.run(arguments.minutes * 60)
        if not soak.has_passed():
            raise SystemExit("FAILED")


if __name__ == "__main__":
    uvloop.run(main())
