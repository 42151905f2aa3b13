"""A long-running proxy survives failures in its environment and reports no violations for them."""

import json
import os
import signal
import socket
import struct
from contextlib import ExitStack, suppress

import psutil
import pytest

from support.http_client import HttpClient
from support.ops_helpers import (
    BENCHMARK_ORIGIN,
    FAILING_RULES,
    PATH_OPTIONS,
    MetricsClient,
    get_violated_rule_ids,
    linux_only,
)
from support.processes import (
    TIMEOUT_SECONDS,
    Process,
    Proxy,
    find_free_port,
    wait_until,
)

pytestmark = linux_only


def encode_request(http_client, message=None):
    """Return the request as bytes for a raw socket."""
    body = json.dumps({"jsonrpc": "2.0", **message}) if message else ""
    fields = http_client.headers | {
        "host": "127.0.0.1",
        "content-type": "application/json",
        "content-length": len(body),
    }
    lines = [f"{'POST' if message else 'GET'} /mcp HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", body]).encode()


def open_connection(port):
    return socket.create_connection(("127.0.0.1", port), timeout=TIMEOUT_SECONDS)


class RestartableServer:
    def __init__(self):
        self.process = Process(*BENCHMARK_ORIGIN, port := find_free_port())
        self.url, self.port = self.process.expect(r"http\S+")[0], port

    def kill(self):
        self.process.stop(signal.SIGKILL)

    def start(self):
        self.process = Process(*BENCHMARK_ORIGIN, self.port)
        self.process.expect("http")


@pytest.fixture(scope="module")
def server():
    running = RestartableServer()
    yield running
    running.kill()


@pytest.fixture(scope="module", params=PATH_OPTIONS)
def shared_proxy(request, tmp_path_factory, server):
    """Start the proxy with the usual soft limit of 1024 open files."""
    directory = tmp_path_factory.mktemp(request.param)
    arguments = *PATH_OPTIONS[request.param], "--metrics", 0, "--rules", FAILING_RULES
    with Proxy(directory, server.url, *arguments, before=("sh", "-c", 'ulimit -Sn 1024; exec "$@"', "sh")) as running:
        running.stream_count = 2000 if request.param == "fast" else 600
        yield running
        running.stop(signal.SIGKILL)  # skips the exit check, which rejects internal errors


@pytest.fixture
def proxy(shared_proxy):
    yield shared_proxy
    assert is_serving(shared_proxy.url)
    assert get_violated_rule_ids(shared_proxy.send_command("report")) == []
    assert "Traceback" not in shared_proxy.output


def is_serving(url):
    with HttpClient(url) as http_client:
        return http_client.call(text="a").received_events == ["priming", "result"]


def count_descriptors(proxy):
    return psutil.Process(proxy.process.pid).num_fds()


def test_server_restart_gives_502_then_404(proxy, server):
    with HttpClient(proxy.url) as http_client, http_client.open("GET") as get_stream:
        server.kill()
        assert get_stream.read().error is not None
        assert http_client.call(text="a").status == 502
        server.start()
        assert http_client.call(text="a").status == 404
    proxy.expect("cannot be reached.*the client gets 502")


def test_client_resets_leak_no_descriptors(proxy):
    with HttpClient(proxy.url) as http_client:
        before = count_descriptors(proxy)
        for cut in [10, 100, -10, None, "response"] * 4:
            raw = encode_request(http_client, http_client.build_message(text="a", events=20, apart=True))
            with open_connection(proxy.port) as client:
                client.sendall(raw if cut == "response" else raw[:cut])
                assert cut != "response" or client.recv(12) == b"HTTP/1.1 200"
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        wait_until(lambda: count_descriptors(proxy) <= before and not proxy.send_command("streams"))


@pytest.mark.parametrize("seconds", [86_400, -2 * 86_400])
def test_clock_step_does_not_affect_report_times(proxy, seconds):
    before = proxy.send_command("report")["ended"]
    with HttpClient(proxy.url) as http_client:
        assert http_client.call(text="a", events=50, apart=True, step_clock=seconds).received_events[-1] == "result"
    assert 0 < proxy.send_command("report")["ended"] - before < 3600


def test_rule_exception_is_reported_once_without_payload(proxy):
    with HttpClient(proxy.url) as http_client:
        assert [http_client.call(text="a", throw="private-words").received_events[-1] for _ in range(3)] == [
            "result"
        ] * 3
    proxy.expect("internal error in trouble: KeyError")
    assert proxy.output.count("internal error") == len(proxy.send_command("report")["internal_errors"]) == 1
    assert "private-words" not in proxy.output
    assert MetricsClient(proxy).get_value("internal_errors") == 1


def test_idle_streams_stay_open_with_bounded_memory(proxy, server):
    test_process, process, metrics = psutil.Process(), psutil.Process(proxy.process.pid), MetricsClient(proxy)
    hard = test_process.rlimit(psutil.RLIMIT_NOFILE)[1]
    if hard < 5000:
        pytest.skip(f"this machine allows only {hard} open files")
    test_process.rlimit(psutil.RLIMIT_NOFILE, (hard, hard))
    psutil.Process(server.process.process.pid).rlimit(psutil.RLIMIT_NOFILE, (hard, hard))
    before = process.memory_info().rss
    with HttpClient(proxy.url) as http_client, ExitStack() as clients:
        for _ in range(proxy.stream_count // 50):
            batch = [clients.enter_context(open_connection(proxy.port)) for _ in range(50)]
            for client in batch:
                client.sendall(encode_request(http_client))
            assert all(client.recv(4096).startswith(b"HTTP/1.1 200") for client in batch)
        assert is_serving(proxy.url)
        assert metrics.get_value("open_streams") == proxy.stream_count
        assert process.memory_info().rss - before < 60e6
    wait_until(lambda: metrics.get_value("open_streams") == 0)


def test_proxy_recovers_from_descriptor_exhaustion(proxy):
    process = psutil.Process(proxy.process.pid)
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    with HttpClient(proxy.url) as http_client, ExitStack() as clients:
        used_fds = {int(name) for name in os.listdir(f"/proc/{process.pid}/fd")}  # noqa: PTH208
        process.rlimit(psutil.RLIMIT_NOFILE, (sorted(set(range(len(used_fds) + 9)) - used_fds)[8] + 1, hard))
        status_lines = []
        for _ in range(30):
            with suppress(ConnectionError):
                (client := clients.enter_context(open_connection(proxy.port))).sendall(encode_request(http_client))
                status_lines.append(client.recv(4096)[:12])
        assert 0 < status_lines.count(b"HTTP/1.1 200") < 30
        assert http_client.call(text="a").received_events[-1] == "result"
    process.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))


def test_full_disk_stops_only_recording_and_reports(proxy):
    process = proxy.get_audit_process()
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    wait_until(proxy.report_path.exists)
    process.rlimit(psutil.RLIMIT_FSIZE, (100, limits[1]))
    assert is_serving(proxy.url)
    proxy.expect("recording to .* has stopped: File too large")
    proxy.expect("cannot write .*report.json: File too large")
    assert json.loads(proxy.report_path.read_text())["format_version"] == 1
    assert (MetricsClient(proxy).get_value("recording"), MetricsClient(proxy).get_health_status()) == (0, 200)
    process.rlimit(psutil.RLIMIT_FSIZE, limits)
    written = proxy.report_path.read_text()
    assert is_serving(proxy.url)
    wait_until(lambda: proxy.report_path.read_text() != written)
