"""Every agent framework against every third-party server or gateway. The expected findings include advice."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.processes import Process, Proxy
from support.third_party import TELEMETRY_OFF, get_client_command, run_third_party_server

pytestmark = pytest.mark.timeout(300)  # the first test also installs the peers

FRAMEWORKS = ("openai-agents", "pydantic-ai", "langchain", "ai-sdk")
# In 2025-11-25 an event stream SHOULD begin with a priming event. These servers have no event store, and send none.
PRIMING_MISSING = {("priming-event-missing", "server")}
# For each server, the number of its calls in third_party/calls.json and the expected findings.
SERVERS = {
    "fastmcp": (4, PRIMING_MISSING),
    "fastapi-mcp": (3, set()),
    "mcp-proxy": (2, set()),
    "supergateway": (2, PRIMING_MISSING),
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Return the report for each server. Imports dominate the run time, so one process of each client calls all."""
    commands = [get_client_command(framework) for framework in FRAMEWORKS]
    directory = tmp_path_factory.mktemp("third-party")
    with ExitStack() as running, ThreadPoolExecutor() as threads:

        def start_proxy(server):
            url = running.enter_context(run_third_party_server(server))
            return running.enter_context(Proxy(directory / server, url))

        proxies = dict(zip(SERVERS, threads.map(start_proxy, SERVERS), strict=True))
        urls = [proxy.url for proxy in proxies.values()]
        clients = [running.enter_context(Process(*command, *urls, env=TELEMETRY_OFF)) for command in commands]
        for client in clients:
            assert client.wait() == 0, client.output
            assert client.output.split() == [str(call_count) for call_count, _ in SERVERS.values()]
        return {server: proxy.finish() for server, proxy in proxies.items()}


@pytest.mark.parametrize("server", SERVERS)
def test_third_party_pairs_have_no_false_positives(reports, server):
    report, (call_count, expected_findings) = reports[server], SERVERS[server]
    assert {(finding["rule"], finding["party"]) for finding in report["findings"]} == expected_findings
    assert (report["calls"], report["unaudited"]) == ([], {})
    assert report["totals"]["calls"] > call_count * len(FRAMEWORKS)
