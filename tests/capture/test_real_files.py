"""HAR and flow files saved by real mitmproxy and Chromium processes."""

import json
import queue
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from mitmproxy.io import FlowWriter
from mitmproxy.test import tflow

from mcp_audit.capture.files import read_observations
from mcp_audit.capture.flows import StreamedBody, observe_flows
from mcp_audit.capture.stored_exchange import NO_BODY, PARTIAL_BODY
from mcp_audit.observations.types import FaultFired, Gap, ResponseChunk, ResponseEnd, ResponseHead
from support.capturing import check_files, get_verdicts
from support.conversation import (
    SESSION,
    call,
    encode,
    event,
    initialize,
    initialized,
    notification,
    prime,
    request,
    result,
)

HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
SESSION_HEADERS = HEADERS | {"mcp-session-id": SESSION, "mcp-protocol-version": "2025-11-25"}
NON_ASCII_TEXT = "naïve ☃"


class ReusedEventIdHandler(BaseHTTPRequestHandler):
    """A server that pings the client during a call. Its only violation is a reused event ID."""

    protocol_version = "HTTP/1.1"
    client_responses = queue.Queue()

    def write_response(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        if body is not None:
            self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body or b"")

    def write_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def do_GET(self):
        self.write_response(200, b"<!doctype html><title>page</title>", content_type="text/html")

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if message.get("method") == "initialize":
            self.write_response(200, encode(initialized()), content_type="application/json", mcp_session_id=SESSION)
        elif message.get("method") == "tools/call":
            self.write_response(
                200, None, content_type="text/event-stream", transfer_encoding="chunked", x_accel_buffering="no"
            )
            self.write_chunk(prime("a"))
            if message["params"]["arguments"]:
                self.write_chunk(event(request("s1", "ping"), id="b"))
                self.client_responses.get(timeout=20)
            response = result(1, {"content": [{"type": "text", "text": NON_ASCII_TEXT}]})
            self.write_chunk(event(json.dumps(response, ensure_ascii=False).encode(), id="a"))
            self.write_chunk(b"")
        else:
            self.write_response(202)
            if "result" in message:
                self.client_responses.put(message)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def origin():
    with ThreadingHTTPServer(("127.0.0.1", 0), ReusedEventIdHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


_STREAMING_ADDON = """
def responseheaders(flow):
    flow.response.stream = "event-stream" in flow.response.headers.get("content-type", "")
"""


def read_response_bodies(path):
    return b"".join(
        observation.data for observation in read_observations([path]) if isinstance(observation, ResponseChunk)
    )


@pytest.mark.parametrize("is_streamed", [False, True])
def test_mitmproxy_files_give_finding_unless_body_was_streamed(origin, tmp_path, is_streamed):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    har, flows = tmp_path / "a.har", tmp_path / "a.mitm"
    command = [Path(sys.executable).with_name("mitmdump"), "-q", "--mode", f"reverse:{origin}@127.0.0.1:{port}"]
    command += ["-w", flows, "--set", f"hardump={har}", "--set", f"confdir={tmp_path}"]
    (addon := tmp_path / "stream.py").write_text(_STREAMING_ADDON)
    with subprocess.Popen(command + ["-s", addon] * is_streamed) as proxy:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
                for _ in range(600):
                    try:
                        client.get("/")
                        break
                    except httpx.TransportError:
                        time.sleep(0.1)
                client.post("/mcp", json=initialize(), headers=HEADERS)
                client.post("/mcp", json=notification("initialized"), headers=SESSION_HEADERS)
                client.post("/mcp", json=call(1), headers=SESSION_HEADERS)
        finally:
            proxy.terminate()
    for path in (har, flows):
        audit = check_files(path)
        assert any("does not say when" in note for note in audit.context.notes)
        if is_streamed:
            assert get_verdicts(audit) == ([], [])
            assert NO_BODY in audit.context.unaudited
        else:
            assert get_verdicts(audit) == ([("event-id-reused", "server", "error", 1)], [])
            assert NON_ASCII_TEXT.encode() in read_response_bodies(path)


_CLIENT_SCRIPT = """async ([first, later, messages]) => {
    const post = (headers, body) => fetch("/mcp", {method: "POST", headers, body: JSON.stringify(body)});
    await (await post(first, messages[0])).text();
    await (await post(later, messages[1])).text();
    const reader = (await post(later, messages[2])).body.pipeThrough(new TextDecoderStream()).getReader();
    for (let chunk; !(chunk = await reader.read()).done; )
        if (chunk.value.includes("ping")) await (await post(later, messages[3])).text();
}"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
@pytest.mark.parametrize("content", ["embed", "omit"])
def test_chromium_har_gives_finding_unless_body_is_omitted(origin, tmp_path, content):
    from playwright.sync_api import sync_playwright

    har = tmp_path / "browser.har"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(record_har_path=har, record_har_content=content)
        page = context.new_page()
        page.goto(origin)
        messages = [initialize(), notification("initialized"), call(1, ask=True), result("s1", {})]
        page.evaluate(_CLIENT_SCRIPT, [HEADERS, SESSION_HEADERS, messages])
        context.close()
        browser.close()
    audit = check_files(har)
    if b"data:" in read_response_bodies(har):
        assert get_verdicts(audit) == ([("event-id-reused", "server", "error", 1)], [])
        assert (audit.tracker.exchange_count, audit.tracker.calls.open_calls) == (4, {})
    else:  # a browser does not always keep a stream's body
        assert get_verdicts(audit) == ([], [])
        assert NO_BODY in audit.context.unaudited


@pytest.mark.parametrize("limit", [1000, 20])
def test_streamed_body_round_trips_through_flow_file(tmp_path, limit):
    flow = tflow.tflow(resp=True)
    start, flow.response.raw_content = flow.response.timestamp_start, None
    body = StreamedBody(observe_flows([flow])[0], limit)
    body.add_observation(ResponseHead(start, 7, 200, {}))
    body.add_observation(ResponseChunk(start + 1, 7, prime("a")))
    body.add_observation(ResponseChunk(start + 2, 7, prime("b")))
    body.add_fault(start + 2, "cut:after=2", "breaks")
    body.add_observation(ResponseEnd(start + 3, 7, "proxy", False))
    body.store_on_flow(flow)
    with (tmp_path / "a.mitm").open("wb") as file:
        FlowWriter(file).add(flow)
    observations = list(read_observations([tmp_path / "a.mitm"]))[:-1]
    assert observations == observe_flows([flow])
    second_observation = ResponseChunk(start + 2, 1, prime("b")) if limit > 20 else Gap(start + 2, 1, PARTIAL_BODY)
    final_observations = [FaultFired(start + 2, 1, 1, "breaks"), ResponseEnd(start + 3, 1, "proxy", False)]
    assert observations[-4:] == [ResponseChunk(start + 1, 1, prime("a")), second_observation, *final_observations]
