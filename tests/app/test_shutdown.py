"""Shutdown by signal, and operation with unusable standard output."""

import fcntl
import json
import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest

from support.http_client import HttpClient
from support.ops_helpers import PATH_OPTIONS, MetricsClient, UnrecordedProxy, get_violated_rule_ids, linux_only
from support.origin import TEXT
from support.processes import (
    ADDON,
    DEMO_CLIENT,
    DEMO_SERVER,
    MCP_AUDIT,
    MITMDUMP,
    TIMEOUT_SECONDS,
    Process,
    Proxy,
    find_free_port,
    run_cli,
    wait_until,
)

pytestmark = linux_only


@pytest.mark.parametrize("path", PATH_OPTIONS)
def test_sigterm_drains_complete_response(tmp_path, origin, path):
    origin.release.clear()
    arguments = *PATH_OPTIONS[path], "--metrics", 0, "--drain", 100, "--report", tmp_path / "report.json"
    with (
        UnrecordedProxy(origin.url, *arguments) as proxy,
        HttpClient(proxy.url) as http_client,
        http_client.open("GET"),
    ):
        with http_client.open_call(hold=True, size=8_000_000) as response:
            response.read(events=1)
            proxy.process.send_signal(signal.SIGTERM)
            wait_until(lambda: MetricsClient(proxy).get_health_status() == 503)
            origin.release.set()
            assert response.read().error is None
        assert TEXT.encode() + b"." * 8_000_000 in response.body
        assert proxy.wait() == 0  # the standalone stream does not delay the exit
    report = json.loads((tmp_path / "report.json").read_text())
    assert (get_violated_rule_ids(report), report["calls"]) == ([], [])


def test_client_resumes_through_replacement_proxy(tmp_path):
    with Process(*DEMO_SERVER) as server, Proxy(tmp_path / "old", url := server.expect(r"http\S+")[0]) as old:
        with Process(*DEMO_CLIENT, old.url, "--pages", 40) as client:
            client.expect("get_balance gave")
            client.process.send_signal(signal.SIGSTOP)  # prevents retries while the new proxy starts
            old.stop(signal.SIGKILL)
            new = UnrecordedProxy(url, "--port", old.port, "--metrics", 0, "--record", tmp_path / "new.jsonl")
            with new:
                client.process.send_signal(signal.SIGCONT)
                assert client.wait() == 0, client.output
                assert MetricsClient(new).get_value("resumes_total", outcome="accepted") >= 1
                assert get_violated_rule_ids(new.send_command("report")) == []
                assert new.stop() == 0
        assert [client.output.count(f"'page {page}'") for page in range(1, 41)] == [1] * 40
        assert "a report of 40 pages" in client.output
    both = run_cli("check", old.recording, tmp_path / "new.jsonl", "--format", "json")
    assert get_violated_rule_ids(json.loads(both.stdout)) == []


def create_full_pipe():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b".")
    os.set_blocking(writer, True)
    return reader, writer


@contextmanager
def start_with_unusable_output(output, command, port):
    """Start `command` with stdout and stderr blocked, broken or closed. Yield once it listens on `port`."""
    reader, writer = create_full_pipe()
    if output == "broken":
        os.close(reader)
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"] * (output == "closed")
    process = subprocess.Popen([*closing, *map(str, command)], stdout=writer, stderr=writer)

    def is_listening():
        assert process.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening)
        yield process
    finally:
        process.kill()
        process.wait(TIMEOUT_SECONDS)
        for fd in [writer] if output == "broken" else [writer, reader]:
            os.close(fd)


@pytest.mark.parametrize("output", ["blocked", "broken", "closed"])
def test_unusable_output_and_pending_call_lose_no_traffic_or_report(tmp_path, origin, output):
    origin.release.clear()
    port, report = find_free_port(), tmp_path / "report.json"
    command = *MCP_AUDIT, "proxy", origin.url, "--port", port, "--report", report, "--drain", 0.2
    with (
        start_with_unusable_output(output, command, port) as process,
        HttpClient(f"http://127.0.0.1:{port}/mcp") as http_client,
    ):
        assert http_client.call().received_events == ["priming", "result"]
        with http_client.open_call(hold=True) as response:
            response.read(events=1)
            process.terminate()
            wait_until(lambda: report.exists() and json.loads(report.read_text())["totals"]["calls"] == 3)
            assert output == "blocked" or process.wait(TIMEOUT_SECONDS) == 0
    assert get_violated_rule_ids(json.loads(report.read_text())) == []


@pytest.mark.parametrize("output", ["blocked", "broken"])
def test_unusable_output_does_not_stop_mitmdump(tmp_path, origin, output):
    port, (reader, writer) = find_free_port(), os.pipe()
    size = fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    mode = f"--mode=reverse:{origin.origin}@127.0.0.1:{port}"
    command = *MITMDUMP, "-s", ADDON, mode, f"--set=confdir={tmp_path}", "--set=http3=false"
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as process:
        try:
            with open(reader, "rb", closefd=output == "broken") as lines:
                assert any(b"mcp-audit: auditing" in line for line in lines)
            for _ in range(size // 50 if output == "blocked" else 1):  # each connection logs one warning
                with socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS) as client:
                    client.sendall(b"\x16\x03\x01\x00\x64\x01\x00\x00\x60" + b"\xff" * 96)
                    client.recv(1)
            with HttpClient(f"http://127.0.0.1:{port}/mcp") as http_client:
                assert http_client.call().received_events == ["priming", "result"]
        finally:
            process.kill()
            for fd in [writer] if output == "broken" else [writer, reader]:
                os.close(fd)
