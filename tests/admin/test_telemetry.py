"""Metrics as Prometheus reads them, and spans as a collector receives them."""

import json
import signal
import socket
import subprocess
import sys

import pytest

from mcp_audit.app.settings_loader import load_settings
from mcp_audit.errors import UserError
from support.http_client import HttpClient
from support.ops_helpers import MetricsClient, http_get, requires_programs
from support.otlp_collector import Collector, get_attributes
from support.processes import Mitmdump, Proxy, run_cli

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TOKEN = "t0ken-of-the-user-81d7c2"


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, origin, collector):
    arguments = "--metrics", "0", "--otlp", "--log", "json", "--log-calls"
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{collector.url}/base"}
    with Proxy(tmp_path_factory.mktemp("proxy"), origin.url, *arguments, env=environment) as running:
        yield running


@pytest.fixture(scope="module")
def metrics(proxy):
    return MetricsClient(proxy)


def test_health_is_served_on_separate_loopback_port(proxy, metrics):
    assert metrics.get_health_status() == 200
    assert metrics.url.startswith("http://127.0.0.1:") and not metrics.url.endswith(f":{proxy.port}")
    assert http_get(f"{metrics.url}/mcp").status_code == 404


def test_calls_streams_faults_and_resumes_are_counted(proxy, metrics, origin):
    with HttpClient(proxy.url) as client:
        with client.open_call(hold=True) as response:
            response.read(events=1)
            assert (metrics.get_value("open_streams"), metrics.get_value("waiting_calls")) == (1, 1)
            origin.release.set()
            response.read()
        proxy.send_command("add", "cut:after=2")
        assert metrics.get_value("faults_armed") == 1
        assert client.resume(client.call(steps=2, gap=0.05)).received_events[-1] == "result"
    assert metrics.get_value("calls_total", method="tools/call", sender="client") == 2
    assert metrics.get_value("call_duration_seconds_count", method="tools/call", outcome="result") == 2
    assert metrics.get_value("call_duration_seconds_sum", method="tools/call") >= 0.15
    assert (
        metrics.get_value("resumes_total", outcome="accepted")
        == metrics.get_value("faults_fired_total", kind="cut")
        == 1
    )
    assert [metrics.get_value(name) for name in ("open_streams", "waiting_calls", "faults_armed", "recording")] == [
        0,
        0,
        0,
        1,
    ]


def test_cancelled_call_is_not_counted_as_waiting(proxy, metrics, origin):
    origin.release.clear()
    with HttpClient(proxy.url) as client, client.open("POST", message := client.build_message(hold=True)) as response:
        response.read(events=1)
        assert metrics.get_value("waiting_calls") == 1
        client.post({"method": "notifications/cancelled", "params": {"requestId": message["id"]}})
        assert metrics.get_value("waiting_calls") == 0
        origin.release.set()


def test_span_uses_traceparent_and_has_no_secret(proxy, collector):
    with HttpClient(proxy.url) as client:
        client.headers["authorization"] = f"Bearer {TOKEN}"
        message = client.build_message("in-meta", steps=1, gap=0.05)
        message["params"]["_meta"]["traceparent"] = f"00-{TRACE}-{PARENT}-01"
        client.post(message)
        client.send("POST", client.build_message("in-header"), traceparent=f"00-{TRACE}-{PARENT}-01")
        client.call(TOKEN)
        client.send("POST", client.build_message("no-parent"), traceparent="nonsense")
        session = client.headers.pop("mcp-session-id")
        assert client.call("refused").status == 400
    for span in collector.wait_for_span("tools/call in-meta"), collector.wait_for_span("tools/call in-header"):
        assert (span.trace_id.hex(), span.parent_span_id.hex(), list(span.events)) == (TRACE, PARENT, [])
        assert get_attributes(span)["mcp.protocol.version"] == "2025-11-25"
    span = collector.wait_for_span("tools/call in-meta")
    assert span.end_time_unix_nano - span.start_time_unix_nano >= 0.09e9
    assert collector.wait_for_span("tools/call no-parent").parent_span_id == b""
    rejected = collector.wait_for_span("tools/call refused")
    assert get_attributes(rejected)["error.type"] == "400"
    assert [get_attributes(event)["rule"] for event in rejected.events] == ["session-id-missing"]
    assert collector.paths == {"/base/v1/traces"}
    assert not any(secret.encode() in body for secret in (TOKEN, session) for body in collector.bodies)


def test_span_and_call_log_line_have_same_call_id(proxy, collector):
    with HttpClient(proxy.url) as client:
        client.call("logged")
    line = json.loads(proxy.expect(r'(\{.*"tool":"logged".*\})')[1])
    assert get_attributes(collector.wait_for_span("tools/call logged"))["mcp_audit.call.id"] == line["id"]


def test_unknown_methods_and_tools_add_no_series(proxy, metrics):
    def send_calls(names):
        for name in names:
            client.post({"id": f"m{name}", "method": f"made/up-{name}"})
            client.call(f"tool-{name}")
        return {(sample.name, *sample.labels.items()) for sample in metrics.get_samples()}

    with HttpClient(proxy.url) as client:
        assert send_calls(range(3)) == send_calls(range(3, 40))
    assert metrics.get_value("calls_total", method="other") == 40


@requires_programs("promtool")
def test_promtool_accepts_metrics(proxy, metrics):
    with HttpClient(proxy.url) as client:
        del client.headers["mcp-session-id"]
        client.call()
    assert metrics.get_value("findings_total", rule="session-id-missing", severity="error", party="client") >= 1
    assert metrics.get_value("http_errors_total", status="400") >= 1
    process = subprocess.run(["promtool", "check", "metrics"], input=metrics.get_text(), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_each_json_log_line_has_event(proxy):
    proxy.stop()  # so this is the last test to use it
    lines = [json.loads(line) for line in proxy.output.splitlines()]
    assert {"metrics", "listening", "summary"} <= {line["event"] for line in lines}
    assert all(line.keys() >= {"time", "event", "text"} for line in lines)


def test_unresponsive_collector_blocks_neither_calls_nor_mitmdump_exit(tmp_path, origin):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        arguments = (
            f"--set=mcp_otlp=http://127.0.0.1:{silent.getsockname()[1]}",
            "--set=mcp_metrics=0",
            "--set=mcp_log_calls=true",
        )
        environment = {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
        with (
            Mitmdump(tmp_path, *arguments, modes=[f"reverse:{origin.origin}"], env=environment) as proxy,
            HttpClient(f"http://127.0.0.1:{proxy.port}/mcp") as client,
            silent.accept()[0],
        ):
            assert all(client.call().received_events[-1] == "result" for _ in range(5))
            assert MetricsClient(proxy).get_value("calls_total", method="tools/call") == 5
            assert proxy.stop(signal.SIGTERM) == 0
    assert proxy.output.count('"method":"tools/call"') == 5


def test_port_in_use_is_reported_and_creates_no_recording(origin, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        process = run_cli("proxy", origin.url, "--port", 0, "--metrics", port, "--record", tmp_path / "t.jsonl")
    assert (process.returncode, process.stderr) == (
        2,
        f"mcp-audit: cannot serve metrics on {port}: Address already in use\n",
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("options", [{"metrics": "http://a:1"}, {"metrics": "70000"}, {"otlp": "localhost:4317"}])
def test_invalid_address_is_rejected(options):
    with pytest.raises(UserError, match="such as"):
        load_settings(**options)


def test_otlp_without_extra_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(UserError, match=r"otlp: it needs the extra `otel`"):
        load_settings(otlp="http://127.0.0.1:4318")
