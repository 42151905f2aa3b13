"""A stdio server or, given a number of calls and a server's command, its client."""

import subprocess
import sys

import orjson
from origin import REVISION, build_tool

_IMPLEMENTATION_INFO = {"name": "pair", "version": "1"}


def _send_message(pipe, **message) -> None:
    pipe.write(orjson.dumps({"jsonrpc": "2.0", **message}) + b"\n")
    pipe.flush()


def run_server() -> None:
    results = {
        "initialize": {"protocolVersion": REVISION, "capabilities": {"tools": {}}, "serverInfo": _IMPLEMENTATION_INFO},
        "tools/list": {"tools": [build_tool(0)]},
    }
    for message in map(orjson.loads, sys.stdin.buffer):
        if "id" in message:
            arguments = message["params"].get("arguments", {})
            result = {"content": [{"type": "text", "text": arguments.get("text")}], "structuredContent": arguments}
            _send_message(sys.stdout.buffer, id=message["id"], result=results.get(message["method"], result))


def run_client(call_count: int, command: list[str]) -> None:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

        def send_request(request_id: int, method: str, **params) -> None:
            _send_message(server.stdin, id=request_id, method=method, params=params)
            assert orjson.loads(server.stdout.readline())["id"] == request_id

        send_request(0, "initialize", protocolVersion=REVISION, capabilities={}, clientInfo=_IMPLEMENTATION_INFO)
        _send_message(server.stdin, method="notifications/initialized")
        send_request(1, "tools/list")
        for request_id in range(2, call_count + 2):
            send_request(request_id, "tools/call", name="tool_0", arguments={"text": f"hello {request_id}"})


if __name__ == "__main__":
    run_client(int(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else run_server()
