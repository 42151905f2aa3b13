"""End-to-end tests of the commands that proxy a server."""

import json
import socket
import sys

import pytest

from support.http_client import HttpClient
from support.processes import DEMO_CLIENT, Proxy, find_free_port, run_cli


def test_demo_reports_recovery_then_seeded_bug(tmp_path):
    completed = run_cli("demo", "--report", "report.json", cwd=tmp_path)
    assert (completed.returncode, completed.stderr) == (0, "")
    report = json.loads((tmp_path / "report.json").read_text())
    assert [fault["outcome"] for fault in report["faults"]] == ["recovered", "wrong-data"]
    assert [(f["rule"], f["party"]) for f in report["findings"]] == [("replay-from-other-stream", "server")]
    assert "mcp-audit proxy http" in completed.stdout.splitlines()[-1]


@pytest.mark.parametrize("path", ["--fast", "--no-fast"])
def test_run_with_resuming_client_passes(demo_server, path):
    completed = run_cli("run", demo_server, path, "--fault=cut:after=2", "--format=json", "--", *DEMO_CLIENT, "{url}")
    report = json.loads(completed.stdout)
    assert (completed.returncode, report["findings"], report["faults"][0]["outcome"]) == (0, [], "recovered")
    assert "FAULT ARMED" in completed.stderr


def test_run_fails_on_command_failure_or_no_traffic(origin):
    script = (
        "import os, httpx; httpx.delete(os.environ['MCP_AUDIT_URL'], headers={'mcp-session-id': 'x' * 20}); exit(3)"
    )
    completed = run_cli("run", origin.url, "--", sys.executable, "-c", script)
    assert completed.returncode == 1 and "FAILED: the command exited with status 3" in completed.stdout
    completed = run_cli("run", origin.url, "--", sys.executable, "-c", "")
    assert completed.returncode == 2 and "no MCP traffic" in completed.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["proxy", "server.invalid/mcp"], "with https:// or http://"),
        (["proxy", "ftp://example"], "URL must look like"),
        (["proxy", "http://me:hunter2@127.0.0.1:1/mcp"], "holds credentials"),
        (["proxy", "127.0.0.1:1", "--fault", "cutt"], "did you mean 'cut'"),
        (["proxy", "127.0.0.1:1", "--report", "report.pdf"], "cannot tell the format"),
        (["proxy", "127.0.0.1:1", "--ca", "absent.pem"], "cannot read CA certificates"),
        (["run", "127.0.0.1:1", "--", "no-such-program"], "cannot run no-such-program"),
        (["rules", "retry-ignore"], "did you mean retry-ignored"),
        (["fault", "list", "--port", "1"], "no proxy of yours is running"),
    ],
)
def test_invalid_input_prints_one_error_line(arguments, cause, tmp_path):
    completed = run_cli(*arguments, cwd=tmp_path)
    assert (completed.returncode, completed.stderr.count("\n")) == (2, 1)
    assert cause in completed.stderr and "hunter2" not in completed.stderr


def test_port_in_use_prints_one_error_line():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        completed = run_cli("proxy", "127.0.0.1:1", "--port", listener.getsockname()[1])
    assert (completed.returncode, completed.stderr.count("\n")) == (2, 1) and "already in use" in completed.stderr


@pytest.mark.parametrize("path", ["--fast", "--no-fast"])
def test_unreachable_server_is_logged_once_without_findings(tmp_path, path):
    with (
        Proxy(tmp_path, f"127.0.0.1:{find_free_port()}/mcp", path) as proxy,
        HttpClient(proxy.url, is_stateless=True) as client,
    ):
        assert [client.call().status for _ in range(3)] == [502] * 3
        report = proxy.finish()
    assert (report["findings"], report["verdict"]["status"]) == ([], "inconclusive")
    assert "could not be reached" in report["calls"][0]["detail"]
    assert proxy.output.count("cannot be reached") == 1


def test_fast_path_connects_to_https_server(tmp_path, origin):
    with (
        Proxy(tmp_path, origin.tls_url, "--ca", origin.ca, "--fault=cut:after=1") as proxy,
        HttpClient(proxy.url) as client,
    ):
        assert client.resume(client.call(steps=1)).received_events == [1, "result"]
        assert proxy.finish()["findings"] == []


def test_fault_command_adds_lists_clears_and_cuts(tmp_path, origin):
    with Proxy(tmp_path, origin.url) as proxy, HttpClient(proxy.url) as client:

        def run_fault_command(*arguments):
            completed = run_cli("fault", *arguments, "--port", proxy.port)
            assert completed.returncode == 0, completed.stderr
            return completed.stdout

        run_fault_command("add", "status:code=429,times=all")
        assert client.call().status == 429
        assert "status:code=429,times=all  [armed]  fired 1x" in run_fault_command("list")
        run_fault_command("clear")
        origin.release.clear()
        with client.open_call(hold=True) as response:
            response.read(events=1)
            assert "tools/call" in run_fault_command("cut")
            assert response.read().error
        origin.release.set()


def test_same_seed_gives_same_statuses(tmp_path, origin):
    def collect_statuses(directory):
        options = "--fault=status:rate=0.5,times=all", "--seed=7"
        with Proxy(directory, origin.url, *options) as proxy, HttpClient(proxy.url) as client:
            return [client.call().status for _ in range(20)]

    first = collect_statuses(tmp_path / "first")
    assert set(first) == {200, 503} and collect_statuses(tmp_path / "second") == first
