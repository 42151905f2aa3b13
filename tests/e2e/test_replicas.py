"""The files in deploy/: two proxied servers behind haproxy, scraped by Prometheus."""

import json
import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from support.http_client import HttpClient
from support.ops_helpers import MetricsClient, UnrecordedProxy, get_violated_rule_ids, http_get, requires_programs
from support.processes import (
    DEMO_CLIENT,
    DEMO_SERVER,
    ROOT,
    TIMEOUT_SECONDS,
    Process,
    find_free_port,
    run_cli,
    wait_until,
)

DEPLOY = ROOT / "deploy"
KEY = {"MCP_AUDIT_KEY": "the same on every replica"}


def write_config(name, directory, changes):
    text = (DEPLOY / name).read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    (directory / name).write_text(text)
    return directory / name


def try_get(url, **options):
    with suppress(httpx.TransportError):
        return http_get(url, **options)


@pytest.fixture
def replicas(tmp_path):
    with ExitStack() as running:
        servers = [running.enter_context(Process(*DEMO_SERVER)) for _ in range(2)]
        urls = [server.expect(r"http\S+")[0] for server in servers]
        yield [
            running.enter_context(
                UnrecordedProxy(url, "--metrics", 0, "--record", tmp_path / f"{index}.jsonl", env=KEY)
            )
            for index, url in enumerate(urls)
        ]


@requires_programs("haproxy", "prometheus")
def test_balanced_replicas_aggregate_metrics_and_recordings(tmp_path, replicas):
    metrics_clients, frontend_port, web = (
        [MetricsClient(proxy) for proxy in replicas],
        find_free_port(),
        f"127.0.0.1:{find_free_port()}",
    )
    a, b = (metrics.url.rpartition(":")[2] for metrics in metrics_clients)
    ports = {":8080\n": f":{frontend_port}\n", ":8081 ": f":{replicas[0].port} ", ":8082 ": f":{replicas[1].port} "}
    balancer = write_config("haproxy.cfg", tmp_path, ports | {" 9465": f" {a}", " 9466": f" {b}"})
    scraper = write_config("prometheus.yml", tmp_path, {':9465"': f':{a}"', ':9466"': f':{b}"', "15s": "500ms"})
    shutil.copy(DEPLOY / "alerts.yml", tmp_path)
    url = f"http://127.0.0.1:{frontend_port}/mcp"

    def query_prometheus(expression):
        response = try_get(f"http://{web}/api/v1/query", params={"query": expression})
        return response.json()["data"]["result"] if response and response.status_code == 200 else []

    with (
        Process("haproxy", "-db", "-f", balancer),
        Process(
            "prometheus", f"--config.file={scraper}", f"--web.listen-address={web}", f"--storage.tsdb.path={tmp_path}"
        ),
    ):
        wait_until(lambda: try_get(url.replace("/mcp", "/")))
        for proxy in replicas:
            proxy.send_command("add", "cut:tool=build_report,after=2")
        subprocess.run([*DEMO_CLIENT, url], check=True, timeout=TIMEOUT_SECONDS)  # its resume has to find its replica
        assert sum(metrics.get_value("resumes_total", outcome="accepted") for metrics in metrics_clients) == 1
        for _ in range(4):
            with HttpClient(url) as client:
                assert [client.call("get_balance", account="a").received_events[-1] for _ in range(3)] == ["result"] * 3
        assert all(metrics.get_value("calls_total", method="tools/call") for metrics in metrics_clients)
        wait_until(
            lambda: (
                [row["value"][1] for row in query_prometheus('sum(mcp_audit_calls_total{method="tools/call"})')]
                == ["14"]
            )
        )
        assert query_prometheus('ALERTS{alertstate="firing"}') == []
        assert get_violated_rule_ids(json.loads(check_recordings(tmp_path).stdout)) == []

        with HttpClient(replicas[0].url) as client:  # simulates a balancer without session affinity
            for proxy, status in zip([*replicas, replicas[0]], [200, 404, 200], strict=True):
                client.url = proxy.url
                assert client.call("get_balance", account="a").status == status
        assert [get_violated_rule_ids(proxy.send_command("report")) for proxy in replicas] == [[], []]
        with HttpClient(replicas[0].url) as client:
            del client.headers["mcp-session-id"]
            client.call()
        assert (
            wait_until(lambda: query_prometheus('ALERTS{alertname="McpSpecViolated"}'))[0]["metric"]["party"]
            == "client"
        )

        replicas[0].stop()
        for _ in range(2):
            with HttpClient(url) as client:
                assert client.call("get_balance", account="a").received_events[-1] == "result"
    replicas[1].stop()
    assert sorted(get_violated_rule_ids(json.loads(check_recordings(tmp_path).stdout))) == [
        "session-flapping",
        "session-id-missing",
    ]


def check_recordings(directory):
    return run_cli("check", *directory.glob("*.jsonl"), "--format", "json")


@requires_programs("promtool")
@pytest.mark.parametrize(
    "arguments",
    [("check", "config", DEPLOY / "prometheus.yml"), ("test", "rules", Path(__file__).with_name("alerts.test.yml"))],
    ids=["configuration", "alerts"],
)
def test_promtool_accepts_deploy_files(arguments):
    checked = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
