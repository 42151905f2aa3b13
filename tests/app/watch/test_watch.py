"""`mcp-audit watch` with real clients and servers."""

import asyncio
import json
import signal
import sys
from contextlib import AsyncExitStack

import pytest
from mcp import Client, StdioServerParameters

from mcp_audit.admin.control.client import send_command
from support.peers import get_peer_command, run_server
from support.processes import MCP_AUDIT, ROOT, Process, run_cli

QUICK_SERVER = [sys.executable, str(ROOT / "tests" / "support" / "stdio_server.py")]
SECRET = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"


def make_entry(command):
    return {"command": command[0], "args": command[1:], "env": {"TOKEN": SECRET}}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "state"))
    return tmp_path / "mcp.json"


def start_watch(config, *arguments):
    watch = Process(*MCP_AUDIT, "watch", config, "--report=report.json", *arguments, cwd=config.parent)
    watch.expect("now restart the client")
    return watch


def create_client(config, name):
    entry = json.loads(config.read_text())["mcpServers"][name]
    return Client(entry.get("url") or StdioServerParameters(**entry), mode="legacy")


async def call_pid_tool(client):
    return int((await client.call_tool("pid", {})).content[0].text)


def test_six_servers_get_own_verdicts_and_fault_selects_one(config):
    with run_server(*get_peer_command("server.py")) as python_url, run_server(*get_peer_command("server.mjs 2")) as url:
        servers = {
            "python": make_entry(get_peer_command("server.py stdio")),
            "node": make_entry(get_peer_command("server.mjs 2 stdio")),
            "noisy": make_entry(["sh", "-c", 'echo starting; exec "$@"', "sh", *QUICK_SERVER]),
            "unused": make_entry(QUICK_SERVER),
            "web": {"url": python_url},
            "remote": {"type": "http", "url": url},
        }
        config.write_text(original := json.dumps({"mcpServers": servers}, indent=1))

        async def call_each_server():
            async with AsyncExitStack() as stack:
                for name in servers.keys() - {"unused"}:
                    client = await stack.enter_async_context(create_client(config, name))
                    await client.list_tools()
                    assert (await client.call_tool("echo", {"message": "hi"})).content

        faults = [f"--fault=delay:for=50ms,server={name},times=all" for name in ("node", "remote")]
        with start_watch(config, "--record=traffic.jsonl", *faults) as watch:
            asyncio.run(call_each_server())
            assert watch.stop() == 1, watch.output
    assert config.read_text() == original
    report = json.loads((config.parent / "report.json").read_text())
    assert {server["name"]: server["verdict"]["status"] for server in report["servers"]} == {
        **dict.fromkeys(["python", "node", "web", "remote"], "passed"),
        **{"noisy": "failed", "unused": "inconclusive"},
    }
    assert [(fault["fired"], fault["outcome"]) for fault in report["faults"]] == [(1, "recovered")] * 2
    assert {server["name"] for server in report["servers"] if "fault" in server["verdict"]["summary"]} == {
        "node",
        "remote",
    }
    assert SECRET not in watch.output + json.dumps(report) and "Traceback" not in watch.output
    rechecked = json.loads(run_cli("check", config.parent / "traffic.jsonl", "--format=json").stdout)
    assert [(f["rule"], f["server"]) for f in rechecked["findings"]] == [
        (f["rule"], f["server"]) for f in report["findings"]
    ]


def test_killed_watch_leaves_servers_working_and_next_start_repairs_file(config):
    config.write_text(original := json.dumps({"mcpServers": {"quick": make_entry(QUICK_SERVER)}}))

    async def call_across_kill():
        async with create_client(config, "quick") as client:
            pid = await call_pid_tool(client)
            await asyncio.to_thread(send_command, watch.process.pid, "add", "delay:for=10ms")
            assert await call_pid_tool(client) == pid
            await asyncio.to_thread(watch.stop, signal.SIGKILL)
            assert await call_pid_tool(client) == pid
        async with create_client(config, "quick") as client:
            assert await call_pid_tool(client) != pid

    with start_watch(config) as watch:
        asyncio.run(call_across_kill())
    assert config.read_text() != original
    with start_watch(config) as watch:
        watch.stop(signal.SIGTERM)
    assert "an earlier run had left changed" in watch.output and config.read_text() == original


def test_fault_for_unknown_server_is_rejected_before_file_changes(config):
    config.write_text(original := json.dumps({"mcpServers": {"quick": make_entry(QUICK_SERVER)}}))
    completed = run_cli("watch", config, "--fault=cut:server=slow")
    assert completed.returncode == 2 and "choose from quick" in completed.stderr and config.read_text() == original


@pytest.mark.parametrize("client", ["client.py", "client.mjs 2"])
def test_run_gives_client_executable_for_stdio_server(client):
    server = " ".join(get_peer_command("server.mjs 2 stdio"))
    arguments = "--server", server, "--name=mine", "--format=json", "--fault=delay:for=20ms,server=mine"
    completed = run_cli("run", *arguments, "--", *get_peer_command(client), "{command}")
    report = json.loads(completed.stdout)
    assert completed.returncode == 0, completed.stderr
    assert report["totals"]["calls"] > 5 and [fault["outcome"] for fault in report["faults"]] == ["recovered"]
