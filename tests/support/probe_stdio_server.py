"""A stdio server for both eras. Each argument enables one defect or variant. It appends its PID to the file `pids`."""

import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path

MODES = set(sys.argv[1:])
PREFIX = "io.modelcontextprotocol/"
HANDSHAKE_REVISIONS = ["2025-11-25", "2025-06-18", "2025-03-26"]
SERVER_INFO = {"name": "fixture", "version": "1"}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOL = {"name": "echo", "description": "Return the text.", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}


def crash():
    sys.exit(f"Traceback\nValueError: the key {os.environ.get('SERVICE_API_KEY')} was rejected")


def get_outcome(method, params):
    meta = params.get("_meta", {})
    is_stateless = "legacy" not in MODES and (method == "server/discover" or PREFIX + "protocolVersion" in meta)
    if is_stateless and meta.get(PREFIX + "protocolVersion") != "2026-07-28":
        data = {"supported": ["2026-07-28"], "requested": meta.get(PREFIX + "protocolVersion")}
        return {"error": {"code": -32022, "message": "Unsupported version", "data": data}}
    if "cursor" in params or (is_stateless and PREFIX + "clientCapabilities" not in meta):
        return {"error": {"code": -32602, "message": "Invalid params"}}
    if not is_stateless and method != "initialize" and not state["is_initialized"]:
        return {"error": {"code": -32602, "message": "Invalid params"}}
    fields = {"resultType": "complete", "_meta": {PREFIX + "serverInfo": SERVER_INFO}} if is_stateless else {}
    cache_fields = fields | {"ttlMs": 0, "cacheScope": "private"} if is_stateless else {}
    if method == "initialize" and "stateless" in MODES:
        data = {"supported": ["2026-07-28"], "requested": params["protocolVersion"]}
        return {"error": {"code": -32022, "message": "Unsupported version", "data": data}}
    if method == "initialize":
        state["is_initialized"] = True
        version = params["protocolVersion"] if params["protocolVersion"] in HANDSHAKE_REVISIONS else "2025-11-25"
        return {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": SERVER_INFO}}
    if method == "server/discover" and is_stateless:
        return {"result": cache_fields | {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}}
    if method == "ping" and not is_stateless:
        return {"result": {}}
    if method == "tools/list":
        return {"result": cache_fields | {"tools": [TOOL]}}
    if method == "tools/call":
        return {"result": fields | {"content": [{"type": "text", "text": params["arguments"]["text"]}]}}
    if "crash-on-unknown-method" in MODES:
        crash()
    return {"error": {"code": -32601, "message": "Method not found"}}


def build_response(message):
    if type(message) is list:
        return None if "ignore-batch" in MODES else [build_response(item) for item in message]
    if "id" not in message or ("silent-discover" in MODES and message["method"] == "server/discover"):
        return None
    return {"jsonrpc": "2.0", "id": message["id"]} | get_outcome(message["method"], message["params"])


state = {"is_initialized": False}
with Path("pids").open("a") as pid_file:
    print(os.getpid(), file=pid_file)
if "crash-at-start" in MODES:
    crash()
if "lock" in MODES:
    fcntl.flock(os.open("lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
if "banner" in MODES:
    print("Listening on stdio", flush=True)
if "ignore-eof" in MODES:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for line in sys.stdin.buffer:
    if "line-limit" in MODES and len(line) > 65536:
        crash()
    try:
        response = build_response(json.loads(line))
    except ValueError:
        if "crash-on-invalid-json" in MODES:
            raise
        continue
    if response is not None:
        print(json.dumps(response), flush=True)
if "ignore-eof" in MODES:
    time.sleep(30)
