"""A response with `Content-Encoding: deflate` and no zlib header, through a proxy process."""

import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from support.processes import Proxy

CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo"}}
RESPONSE = {"jsonrpc": "2.0", "id": 1, "result": {"content": []}}


class RawDeflateHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        body = zlib.compress(json.dumps(RESPONSE).encode(), wbits=-15)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Encoding", "deflate")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server_url():
    with HTTPServer(("127.0.0.1", 0), RawDeflateHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/mcp"
        server.shutdown()


def test_raw_deflate_response_is_delivered_and_audited_with_and_without_delay(tmp_path, server_url):
    with Proxy(tmp_path, server_url, "--fault", "delay:for=50ms") as proxy:
        for _ in range(2):  # the fault fires on the first call only
            assert httpx.post(proxy.url, json=CALL, trust_env=False, timeout=30).json() == RESPONSE
        report = proxy.finish()
    assert [fault["fired"] for fault in report["faults"]] == [1]
    assert not report["unaudited"]
