"""Recording guarantees, tested against a real proxy process."""

import json
import re
import resource
import signal
import stat
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from support.capturing import invoke_cli
from support.http_client import HttpClient
from support.origin import Origin
from support.processes import MCP_AUDIT, Process, Proxy, get_comparable_results, wait_until
from support.stdio_process import check_recordings

SECRET_MARKER = "Zq7Xw"  # the prefix and suffix of every secret
TOKEN, SESSION, PATH, QUERY, PASSWORD = (
    f"{SECRET_MARKER}{name}4f9a1c2b8d7e{SECRET_MARKER}" for name in ("t", "s", "p", "q", "w")
)


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    with Origin(tmp_path_factory.mktemp("origin")) as origin:
        yield origin


def test_rotated_parts_are_private_and_match_live_results_after_sigkill(tmp_path, origin):
    with Proxy(tmp_path, origin.url, "--rotate-bytes", 3000, "--fault", "cut:after=2") as proxy:
        with HttpClient(proxy.url) as client:
            client.resume(client.call(steps=3))
            for _ in range(2):
                client.post({"id": "same", "method": "ping"})
        live = proxy.send_command("report")
        proxy.stop(signal.SIGKILL)
    parts = sorted(tmp_path.glob("traffic*.jsonl"), reverse=True)
    assert len(parts) > 2
    assert {stat.S_IMODE(part.stat().st_mode) for part in parts} == {0o600}
    assert max(part.stat().st_size for part in parts) <= 3000
    assert get_comparable_results(live) == (
        [("request-id-reused", "client", "error", 1)],
        [("cut:after=2", "recovered", None)],
    )
    assert get_comparable_results(check_recordings(*parts)) == get_comparable_results(live)

    original_content = proxy.recording.read_bytes()
    with Process(*MCP_AUDIT, "proxy", origin.url, "--port", 0, "--record", proxy.recording) as second_proxy:
        assert second_proxy.wait() == 2
        assert "traffic.jsonl exists already" in second_proxy.output
    assert proxy.recording.read_bytes() == original_content


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="requires setting the rlimit of another process")
def test_full_disk_stops_recording_without_affecting_traffic(tmp_path, origin):
    with Proxy(tmp_path, origin.url) as proxy, HttpClient(proxy.url) as client:
        (process,) = (  # the audit process, which writes the recording
            child
            for child in psutil.Process(proxy.process.pid).children(recursive=True)
            if any(proxy.recording.samefile(file.path) for file in child.open_files())
        )
        original_limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (proxy.recording.stat().st_size + 1500, original_limits[1]))
        assert [client.call(steps=1).received_events for _ in range(5)] == [["priming", 1, "result"]] * 5
        process.rlimit(resource.RLIMIT_FSIZE, original_limits)
        assert proxy.finish()["totals"]["calls"] == 6
        assert proxy.output.count("has stopped: File too large") == 1
        report = check_recordings(proxy.recording)
        assert report["findings"] == []
        assert report["totals"]["calls"] < 6


class SecretEchoHandler(BaseHTTPRequestHandler):
    """Echoes every secret. Waits after each chunk until the proxy has recorded it, so chunks are not coalesced."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        echo = f"{self.headers['authorization']} {self.path} {SESSION} {PASSWORD}"
        if message["method"] == "ping":  # invalid HTTP, so the proxy logs an error
            self.close_connection = True
            self.wfile.write(f"{echo}\r\n\r\n".encode())
            return
        self.send_response(200 if "id" in message else 202)
        for header in ("content-type: text/event-stream", "transfer-encoding: chunked", f"mcp-session-id: {SESSION}"):
            self.send_header(*header.split(": "))
        self.end_headers()
        if message["method"] == "initialize":
            initialize_result = {
                "protocolVersion": "2025-11-25",
                "capabilities": {},
                "serverInfo": {"name": "b", "version": "1"},
            }
            self.write_chunk(f"data: {json.dumps({'jsonrpc': '2.0', 'id': 0, 'result': initialize_result})}\n\n")
        elif "id" in message:
            text = f'id: {SESSION}_1\ndata: oops {echo}\n\ndata: {{"jsonrpc":"2.0","id":"{TOKEN}","result":{{}}}}\n\n'
            for start in range(0, len(text), 11):
                self.write_chunk(text[start : start + 11])
        self.wfile.write(b"0\r\n\r\n")

    def write_chunk(self, text):
        size = self.server.recording.stat().st_size
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())
        wait_until(lambda: self.server.recording.stat().st_size > size)

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("path", ["--fast", "--no-fast"])
def test_echoed_secrets_are_absent_from_files_and_logs(tmp_path, path):
    request_target = f"/s/{PATH}/mcp?api_key={QUERY}"
    with ThreadingHTTPServer(("127.0.0.1", 0), SecretEchoHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        reports = [f"--report=audit.{suffix}" for suffix in ("html", "md", "xml", "sarif")]
        with Proxy(tmp_path, f"http://127.0.0.1:{server.server_port}{request_target}", path, *reports) as proxy:
            server.recording = proxy.recording
            client = HttpClient(
                f"http://127.0.0.1:{proxy.port}{request_target}", headers={"authorization": f"Bearer {TOKEN}"}
            )
            with client:
                assert TOKEN.encode() in client.call(password=PASSWORD).body
                assert client.post({"id": 9, "method": "ping"}).status == 502
            assert proxy.finish()["findings"]
        server.shutdown()
    assert "the client gets 502" in proxy.output
    outputs = {file.name: file.read_text() for file in tmp_path.iterdir()} | {"output": proxy.output}
    assert len(re.findall(r'"size":11\b', outputs["traffic.jsonl"])) > 10
    for name, output in outputs.items():
        assert (index := output.find(SECRET_MARKER)) < 0, f"{name}: {output[max(0, index - 200) : index + 100]}"


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", f"https://127.0.0.1/s/{PATH}/mcp?api_key={QUERY}"),
        ("check", "a.har", "--ignore", f"Bearer {TOKEN}"),
        ("fault", "add", f'inject:mesage={{"password":"{PASSWORD}"}}'),
        ("fault", "list", f"http://127.0.0.1/s/{PATH}/mcp?api_key={QUERY}"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_secret_in_arguments_is_absent_from_error_message(arguments):
    completed = invoke_cli(*arguments)
    assert completed.exit_code == 2
    assert SECRET_MARKER not in completed.output
