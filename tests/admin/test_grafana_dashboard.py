"""The queries of deploy/grafana.json, evaluated by a Prometheus that scrapes a proxy."""

import json
import math
import re
from contextlib import suppress
from string import Template

import httpx
import pytest

from support.http_client import HttpClient
from support.ops_helpers import (
    BENCHMARK_ORIGIN,
    MetricsClient,
    UnrecordedProxy,
    http_get,
    linux_only,
    requires_programs,
)
from support.processes import ROOT, Process, find_free_port, wait_until

DASHBOARD = json.loads((ROOT / "deploy" / "grafana.json").read_text())
VARIABLES = {"job": "mcp-audit", "instance": ".+", "tool": ".+", "__rate_interval": "1m"}


@pytest.fixture
def server_url():
    with Process(*BENCHMARK_ORIGIN, find_free_port()) as server:
        yield server.expect(r"http\S+")[0]


@linux_only
@requires_programs("prometheus")
def test_every_query_returns_values_and_its_legend_labels(tmp_path, server_url):
    address = f"127.0.0.1:{find_free_port()}"

    def query_prometheus(expression):
        with suppress(httpx.TransportError):
            parameters = {"query": Template(expression).substitute(VARIABLES)}
            response = http_get(f"http://{address}/api/v1/query", params=parameters)
            if response.status_code != 503:  # it is still starting
                assert response.status_code == 200, response.text
                return [row for row in response.json()["data"]["result"] if math.isfinite(float(row["value"][1]))]
        return []

    def send_traffic():
        with HttpClient(proxy.url) as client:
            client.post({"id": "list", "method": "tools/list"})
            client.call("tool_0", text="a")
            client.call("unlisted", text="x" * 10_000)  # past limits.message_bytes
            del client.headers["mcp-session-id"]
            client.call("tool_0", text="a")

    (settings := tmp_path / "settings.toml").write_text("[limits]\nmessage_bytes = 4000\n")
    with UnrecordedProxy(server_url, "--metrics", 0, "--config", settings) as proxy:
        target = MetricsClient(proxy).url.removeprefix("http://")
        job = {"job_name": "mcp-audit", "scrape_interval": "500ms", "static_configs": [{"targets": [target]}]}
        (config := tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        options = f"--config.file={config}", f"--web.listen-address={address}", f"--storage.tsdb.path={tmp_path}"
        with Process("prometheus", *options):
            send_traffic()
            wait_until(lambda: query_prometheus('mcp_audit_calls_finished_total{tool="tool_0",status="http-error"}'))
            send_traffic()
            wait_until(
                lambda: query_prometheus('mcp_audit_calls_finished_total{tool="tool_0",status="http-error"} > 1')
            )
            rows_by_title = {}
            for panel in DASHBOARD["panels"]:
                for query in panel["targets"]:
                    rows = rows_by_title[panel["title"]] = query_prometheus(query["expr"])
                    labels = set(re.findall(r"{{(\w+)}}", query["legendFormat"]))
                    assert rows and all(row["metric"].keys() >= labels for row in rows), query
            for variable in DASHBOARD["templating"]["list"][1:]:
                selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
                assert any(label in row["metric"] for row in query_prometheus(selector)), variable
    [failed_share] = (row for row in rows_by_title["Failed share by tool"] if row["metric"]["tool"] == "tool_0")
    assert 0 < float(failed_share["value"][1]) < 1
