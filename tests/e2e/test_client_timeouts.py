"""A real client that repeatedly cancels calls in one session."""

import asyncio

import pytest
from mcp import Client

from support.ops_helpers import MetricsClient, get_violated_rule_ids
from support.processes import DEMO_SERVER, Process, Proxy, wait_until

CALL_COUNT = 30


@pytest.fixture(scope="module")
def server():
    with Process(*DEMO_SERVER) as running:
        yield running.expect(r"http://\S+/mcp")[0]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_cancelled_calls_do_not_exhaust_open_call_limit(tmp_path, server, mode):
    (tmp_path / "mcp-audit.toml").write_text(f"[limits]\nopen_calls = {CALL_COUNT + 10}\n")

    async def start_and_cancel_calls(client):
        arguments = {"pages": 1, "seconds_each": 600}
        calls = [asyncio.create_task(client.call_tool("build_report", arguments)) for _ in range(CALL_COUNT)]
        await asyncio.to_thread(wait_until, lambda: metrics.get_value("waiting_calls") == CALL_COUNT)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        await asyncio.to_thread(wait_until, lambda: metrics.get_value("waiting_calls") == 0)

    async def run_client(url):
        async with Client(url, mode=mode) as client:
            await start_and_cancel_calls(client)
            await asyncio.sleep(4)  # past `deadlines.grace`
            await start_and_cancel_calls(client)
            return await client.call_tool("get_balance", {"account": "alice"})

    with Proxy(tmp_path, server, "--metrics", "0") as proxy:
        metrics = MetricsClient(proxy)
        assert asyncio.run(run_client(proxy.url)).content[0].text == "alice has 42 €"
        report = proxy.finish()
    assert (get_violated_rule_ids(report), report["unaudited"]) == ([], {})
