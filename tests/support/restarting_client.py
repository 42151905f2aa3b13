"""python restarting_client.py (exit | hang | restart | retry) COMMAND: calls `echo`, then `pid`, on a stdio server.

The first argument is its reaction to the end of the server's stdout.
"""

import contextlib
import itertools
import json
import signal
import subprocess
import sys

REQUEST_IDS = itertools.count()


def send_message(server, **message):
    with contextlib.suppress(OSError):
        server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def send_request(server, method, **params):
    """Return whether the response arrived."""
    send_message(server, id=(request_id := next(REQUEST_IDS)), method=method, params=params)
    for line in server.stdout:
        with contextlib.suppress(ValueError):
            if json.loads(line).get("id") == request_id:
                return True
    return False


def start_server(command):
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    client_info = {"name": "restarting", "version": "1"}
    send_request(server, "initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client_info)
    send_message(server, method="notifications/initialized")
    send_request(server, "tools/list")
    return server


def main():
    reaction, *command = sys.argv[1:]
    server = start_server(command)
    for name, arguments in (("echo", {"steps": 1}), ("pid", {})):
        while not send_request(server, "tools/call", name=name, arguments=arguments, _meta={"progressToken": name}):
            if reaction == "exit":
                sys.exit(1)
            if reaction == "hang":
                signal.pause()
            server.wait()
            server = start_server(command)
            if reaction == "restart":
                break
    server.stdin.close()
    server.wait()


if __name__ == "__main__":
    main()
