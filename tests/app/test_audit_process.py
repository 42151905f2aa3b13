"""Traffic survives whatever happens to the audit process, and the report says what was missed."""

import json
import signal
import socket
import sys

import psutil
import pytest

from support.http_client import HttpClient
from support.ops_helpers import PATH_OPTIONS, MetricsClient, UnrecordedProxy, http_get, linux_only
from support.processes import Proxy, run_cli, wait_until

pytestmark = linux_only

SHORT_HANG_TIMEOUT = "from mcp_audit.app import audit_process; audit_process.HANG_TIMEOUT_SECONDS = 2"


def assert_call_succeeds(client, **arguments):
    assert client.call(**arguments).received_events == ["priming", "result"]


def get_health_text(proxy):
    return http_get(f"{MetricsClient(proxy).url}/health").text


def send_token_in_query(proxy):
    with HttpClient(f"{proxy.url}?access_token=0123456789abcdef") as client:
        assert_call_succeeds(client)


def wait_for_reported_rule(proxy, rule_id):
    wait_until(
        lambda: (
            proxy.report_path.exists() and f'"rule": "{rule_id}",\n      "severity"' in proxy.report_path.read_text()
        )
    )


@pytest.mark.parametrize("path", PATH_OPTIONS)
def test_killed_audit_process_is_restarted_with_its_findings_faults_and_recording(tmp_path, origin, path):
    options = *PATH_OPTIONS[path], "--metrics", 0, "--ui", "--fault", "cut:tool=later,after=1"
    with Proxy(tmp_path, origin.url, *options) as proxy, HttpClient(proxy.url) as client:
        dashboard_url = proxy.expect(r"dashboard: (\S+)")[1]
        send_token_in_query(proxy)
        wait_for_reported_rule(proxy, "token-in-query")
        assert get_health_text(proxy) == "ok\n"
        proxy.get_audit_process().kill()
        assert_call_succeeds(client)
        wait_until(lambda: proxy.output.count("dashboard:") == 2)
        assert get_health_text(proxy).startswith("degraded: the audit process was restarted")
        assert http_get(dashboard_url).status_code == 200
        assert client.resume(client.call("later", steps=1)).received_events == [1, "result"]
        report = proxy.finish()
        proxy.process.returncode = -signal.SIGKILL  # the recording has two parts, which are checked below
    assert [finding["rule"] for finding in report["findings"]] == ["token-in-query"]
    assert [fault["outcome"] for fault in report["faults"]] == ["recovered"]
    assert report["incomplete"] == "the audit process failed and was restarted"
    checked = json.loads(run_cli("check", *tmp_path.glob("traffic*.jsonl"), "--format", "json").stdout)
    assert (checked["incomplete"], checked["findings"][0]["rule"]) == (report["incomplete"], "token-in-query")


def test_hung_audit_process_is_restarted_and_run_is_inconclusive(origin, monkeypatch):
    monkeypatch.setattr(
        "support.ops_helpers.MCP_AUDIT", [sys.executable, "-c", f"{SHORT_HANG_TIMEOUT}; import mcp_audit.__main__"]
    )
    with UnrecordedProxy(origin.url) as proxy, HttpClient(proxy.url) as client:
        proxy.get_audit_process().suspend()
        assert_call_succeeds(client)
        proxy.expect("the audit process did not respond")
        assert_call_succeeds(client)
        assert proxy.stop() == 2
    assert "INCONCLUSIVE" in proxy.output


def test_killed_relay_process_still_gets_final_report_and_recording(tmp_path, origin):
    origin.release.clear()
    with Proxy(tmp_path, origin.url) as proxy, HttpClient(proxy.url) as client, client.open_call(hold=True) as response:
        response.read(events=1)
        wait_until(lambda: proxy.send_command("streams"))
        audit_process = proxy.get_audit_process()
        proxy.stop(signal.SIGKILL)
    origin.release.set()
    report = json.loads(proxy.report_path.read_text())
    assert (report["totals"]["calls"], report["findings"]) == (2, [])
    assert "The proxy was killed" in report["notes"][0]
    assert json.loads(proxy.recording.read_text().splitlines()[-1])["type"] == "stop"
    wait_until(lambda: not audit_process.is_running() or audit_process.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("path", PATH_OPTIONS)
def test_full_queue_pauses_traffic_and_loses_nothing(tmp_path, origin, path):
    (tmp_path / "mcp-audit.toml").write_text("[limits]\nqueue_bytes = 1_000_000\n")
    with Proxy(tmp_path, origin.url, *PATH_OPTIONS[path]) as proxy, HttpClient(proxy.url) as client:
        proxy.get_audit_process().suspend()
        body = json.dumps({"jsonrpc": "2.0", **client.build_message(size=30_000_000)})
        fields = client.headers | {"host": "localhost", "content-type": "application/json", "content-length": len(body)}
        head = "".join(f"{name}: {value}\r\n" for name, value in (fields | {"connection": "close"}).items())
        with socket.create_connection(("127.0.0.1", proxy.port), timeout=2) as connection:
            connection.sendall(f"POST /mcp HTTP/1.1\r\n{head}\r\n{body}".encode())
            received_bytes = 0
            with pytest.raises(TimeoutError):
                while data := connection.recv(1 << 20):
                    received_bytes += len(data)
            assert received_bytes < 10_000_000
            proxy.get_audit_process().resume()
            connection.settimeout(60)
            while data := connection.recv(1 << 20):
                received_bytes += len(data)
        assert received_bytes > 30_000_000
        report = proxy.send_command("report")
    assert (report["unaudited"], report["calls"], report["totals"]["calls"]) == ({}, [], 2)


def test_full_queue_with_skip_counts_requests_and_blames_nobody(tmp_path, origin):
    (tmp_path / "mcp-audit.toml").write_text('full_queue = "skip"\n[limits]\nqueue_bytes = 100_000\n')
    with Proxy(tmp_path, origin.url) as proxy, HttpClient(proxy.url) as client:
        proxy.get_audit_process().suspend()
        for _ in range(60):
            assert_call_succeeds(client)
        proxy.get_audit_process().resume()
        wait_until(lambda: proxy.send_command("report")["unaudited"])
        assert_call_succeeds(client)
        report = proxy.send_command("report")
    assert (list(report["unaudited"]), report["findings"]) == (["queue-full"], [])
    assert 62 <= report["totals"]["calls"] + report["unaudited"]["queue-full"] <= 63  # an interrupted call counts twice
    checked = json.loads(run_cli("check", proxy.recording, "--format", "json").stdout)
    assert checked["unaudited"] == report["unaudited"]
