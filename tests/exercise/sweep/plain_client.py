"""python plain_client.py URL BEHAVIOR: a client for support.origin with a short startup time.

BEHAVIOR selects what happens after an interrupted call:
  resumes             resume the stream
  repeats             send the call again
  fails               exit with status 1
  hangs               start a child process, and send only pings
  slow                resume after four seconds
  hangs-after-resume  resume, then hang
  slow-exit           fail, and take four seconds to exit
  slow-tool           resume; the server holds the call in every run except the first
  once                exit with status 3 in every run except the first

Each run appends a line to ./runs.
"""

import json
import os
import re
import subprocess
import sys
import time
from http.client import HTTPConnection, HTTPException, IncompleteRead
from pathlib import Path
from urllib.parse import urlsplit

url, behavior = urlsplit(sys.argv[1]), sys.argv[2]
headers = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
if token := os.environ.get("API_TOKEN"):
    headers["authorization"] = f"Bearer {token}"
with Path("runs").open("a") as runs_file:
    is_first_run = runs_file.tell() == 0
    print(os.getpid(), file=runs_file)


def send_request(http_method, message=None, **extra_headers):
    connection = HTTPConnection(url.netloc)
    try:
        connection.request(
            http_method, url.path, message and json.dumps({"jsonrpc": "2.0", **message}), headers | extra_headers
        )
        response = connection.getresponse()
        if session := response.getheader("mcp-session-id"):
            headers.update({"mcp-session-id": session, "mcp-protocol-version": "2025-11-25"})
        return response.read().decode()
    except IncompleteRead as error:
        return error.partial.decode()
    except OSError, HTTPException:
        return ""


def hang_with_pings():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    Path("child").write_text(str(child.pid))
    for request_id in range(100, 600):
        send_request("POST", {"id": request_id, "method": "ping"})
        time.sleep(0.2)


def call_tool(request_id, tool, **arguments):
    params = {"name": tool, "arguments": arguments, "_meta": {"progressToken": request_id}}
    text = send_request("POST", {"id": request_id, "method": "tools/call", "params": params})
    while '"result"' not in text:
        event_ids = re.findall(r"id: (\S+)\ndata:.*\n\n", text)
        if behavior == "hangs":
            hang_with_pings()
        if behavior == "repeats":
            return call_tool(request_id + 10, tool, **arguments)
        if behavior in ("fails", "slow-exit") or not event_ids:
            return False
        time.sleep(4 if behavior == "slow" else 0)
        text += send_request("GET", **{"last-event-id": event_ids[-1]})
        if behavior == "hangs-after-resume":
            hang_with_pings()
    return True


if behavior == "once" and not is_first_run:
    sys.exit(3)
initialize_params = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "plain", "version": "1"},
}
if '"result"' not in send_request("POST", {"id": 0, "method": "initialize", "params": initialize_params}):
    sys.exit(f"no response; my token is {token}")
send_request("POST", {"method": "notifications/initialized"})
if behavior == "repeats":
    send_request("POST", {"id": "list", "method": "tools/list"})
should_hold = behavior == "slow-tool" and not is_first_run
has_succeeded = (
    call_tool(1, "work") and call_tool(2, "work", steps=2, hold=should_hold) and call_tool(3, "odd, name", form="json")
)
if behavior == "slow-exit":
    time.sleep(4)
if has_succeeded:
    send_request("DELETE")
sys.exit(not has_succeeded)
