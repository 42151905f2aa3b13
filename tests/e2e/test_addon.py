"""The addon under a real mitmdump: options and lifecycle."""

import shutil
import signal
import subprocess

import httpx
import pytest

from support import processes
from support.http_client import HttpClient, create_http2_context
from support.processes import ADDON, MITMDUMP, Mitmdump, Process, find_free_port, run_cli, wait_until


def start_reverse_proxy(tmp_path, origin, *arguments):
    return Mitmdump(tmp_path, *arguments, modes=[f"reverse:{origin.origin}"])


def test_default_options_audit_traffic_and_print_summary(tmp_path, origin):
    port = find_free_port()
    arguments = "-s", run_cli("addon-path").stdout.strip(), "--listen-host=127.0.0.1", "-p", port, "--set=confdir=."
    with Process(*MITMDUMP, *arguments, cwd=tmp_path) as proxy:
        proxy.expect("mcp-audit: auditing")
        with HttpClient(f"{origin.url}?access_token=0123456789abcdef", proxy=f"http://127.0.0.1:{port}") as client:
            assert client.call(steps=1).received_events == ["priming", 1, "result"]
        assert proxy.stop() == 0
    assert "error[token-in-query] the client" in proxy.output and "1 session, 2 calls" in proxy.output
    assert "0123456789abcdef" not in proxy.output and client.session not in proxy.output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set=mcp_reprot=a.json"], "did you mean mcp_report?"),
        (["--set=mcp_fault=cut:aftr=2"], "did you mean 'after'?"),
        (["--set=mcp_record=."], "exists already"),
        (["--set=mcp_fast=true", "--proxyauth=a:b"], "would bypass proxyauth"),
        (["--set=mcp_fast=true", "-w", "flows"], "would bypass save_stream_file"),
    ],
)
def test_invalid_option_exits_with_cause(tmp_path, arguments, cause):
    command = [*MITMDUMP, "-s", ADDON, "--listen-host=127.0.0.1", "-p", "0", "--set=confdir=.", *arguments]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    output = completed.stdout + completed.stderr
    assert completed.returncode == 1 and cause in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("argument", "cause"),
    [("--modify-headers=/~s/x-added/1", "modify_headers"), ("--scripts=other.py", "another script")],
)
def test_flow_consumer_selects_flows(tmp_path, origin, argument, cause):
    (tmp_path / "other.py").write_text("def responseheaders(flow):\n    flow.response.headers['x-added'] = '1'\n")
    with start_reverse_proxy(tmp_path, origin, argument) as proxy:
        assert proxy.expect("using mitmproxy flows.* for (.*)")[1] == cause
        assert httpx.get(f"http://127.0.0.1:{proxy.port}/old", trust_env=False).headers["x-added"] == "1"


def test_fast_path_runs_under_mitmdump(tmp_path, origin):
    with start_reverse_proxy(
        tmp_path, origin, "--set=mcp_fast=true", "--set=mcp_fault=cut:after=1", "--flow-detail=1"
    ) as proxy:
        with HttpClient(f"http://127.0.0.1:{proxy.port}/mcp") as client:
            assert client.resume(client.call(steps=1)).received_events == [1, "result"]
        assert proxy.finish()["faults"][0]["outcome"] == "recovered"
    assert "POST http" not in proxy.output  # as a flow would have printed


def test_audit_state_survives_script_reload(tmp_path, origin, monkeypatch):
    monkeypatch.setattr(processes, "ADDON", script := shutil.copy(ADDON, tmp_path / "script.py"))
    origin.release.clear()
    with (
        start_reverse_proxy(tmp_path / "run", origin) as proxy,
        HttpClient(f"http://127.0.0.1:{proxy.port}/mcp") as client,
    ):
        with client.open_call(hold=True) as response:
            script.write_text(script.read_text() + "print('reloaded')\n")
            proxy.expect("reloaded")
            origin.release.set()
            assert response.read().received_events == ["priming", "result"]
        assert client.call().received_events == ["priming", "result"]
        report = proxy.finish()
    assert (report["totals"]["calls"], report["findings"], report["calls"]) == (3, [], [])


def test_sigterm_drains_active_call(tmp_path, origin):
    origin.release.clear()
    with start_reverse_proxy(tmp_path, origin) as proxy, HttpClient(f"http://127.0.0.1:{proxy.port}/mcp") as client:
        with client.open_call(hold=True) as response:
            proxy.process.send_signal(signal.SIGTERM)
            origin.release.set()
            assert response.read().received_events == ["priming", "result"]
        assert proxy.wait() == 0
        assert wait_until(lambda: "PASSED" in proxy.output)


def test_http2_client_is_served_after_server_restart(tmp_path):
    port = find_free_port()
    with Mitmdump(tmp_path, modes=[f"reverse:http://127.0.0.1:{port}"]) as proxy:
        tls_context = create_http2_context(proxy.ca)
        with httpx.Client(http2=True, verify=tls_context, trust_env=False) as client:
            url = f"https://localhost:{proxy.port}/mcp"
            assert client.post(url).status_code == 502
            with Process(*processes.DEMO_SERVER, port) as server:
                server.expect("http")
                response = client.post(url)
            assert (response.http_version, response.headers["server"]) == ("HTTP/2", "uvicorn")


def test_false_options_override_settings_file(tmp_path, origin):
    (tmp_path / "mcp-audit.toml").write_text("ui = true\nfast = true\n")
    with start_reverse_proxy(
        tmp_path, origin, "--set=mcp_ui=false", "--set=mcp_fast=false", "--flow-detail=1"
    ) as proxy:
        with HttpClient(f"http://127.0.0.1:{proxy.port}/mcp") as client:
            assert client.call().received_events == ["priming", "result"]
        proxy.expect("POST http")  # only a flow prints this
    assert "dashboard" not in proxy.output
