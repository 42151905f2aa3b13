"""A correct stdio server that starts at once. Its tools make it misbehave on request."""

import json
import os
import signal
import sys
import time


def send_message(**message):
    sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False).encode() + b"\n")
    sys.stdout.buffer.flush()


def call_tool(params):
    arguments = params.get("arguments", {})
    for step in range(1, arguments.get("steps", 0) + 1):
        send_message(
            method="notifications/progress",
            params={"progressToken": params["_meta"]["progressToken"], "progress": step},
        )
    if "print" in arguments:
        print(arguments["print"], flush=True)
    if "log" in arguments:
        print(arguments["log"], file=sys.stderr, flush=True)
    if "exit" in arguments:
        os._exit(arguments["exit"])
    return {"content": [{"type": "text", "text": str(os.getpid()) if params["name"] == "pid" else "é ✓"}]}


def main():
    if "stubborn" in sys.argv:
        for signal_number in (signal.SIGUSR1, signal.SIGINT):
            signal.signal(
                signal_number, lambda received, _: os.write(2, f"got {signal.Signals(received).name}\n".encode())
            )
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if message["method"] == "initialize":
            server_info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "quick", "version": "1"}}
            send_message(
                id=message["id"], result={"protocolVersion": message["params"]["protocolVersion"], **server_info}
            )
        elif message["method"] == "tools/list":
            tools = [{"name": name, "description": name, "inputSchema": {"type": "object"}} for name in ("echo", "pid")]
            send_message(id=message["id"], result={"tools": tools})
        elif "id" in message:
            send_message(
                id=message["id"], result=call_tool(message["params"]) if message["method"] == "tools/call" else {}
            )
    if "stubborn" in sys.argv:
        time.sleep(100)


if __name__ == "__main__":
    main()
