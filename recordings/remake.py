"""Regenerate the sample recordings, with the official Python SDK on both sides: `python recordings/remake.py`."""

import asyncio
import subprocess
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

RECORDINGS_DIRECTORY = Path(__file__).parent
DEMO_PACKAGE = "mcp_audit.exercise.demo"
MCP_AUDIT = [sys.executable, "-m", "mcp_audit"]
CUT_OPTIONS = ["--fault", "cut:tool=build_report,after=2"]


def prepare_record_option(name):
    (path := RECORDINGS_DIRECTORY / name).unlink(missing_ok=True)
    return ["--record", str(path)]


def record_http(name, url, *options):
    client = [sys.executable, "-m", f"{DEMO_PACKAGE}.client", "{url}"]
    subprocess.run(
        [*MCP_AUDIT, "run", url, *prepare_record_option(name), *options, "--fail-on", "never", "--", *client],
        check=True,
    )


async def record_stdio(name, server_preamble=""):
    server = [
        sys.executable,
        "-c",
        f"{server_preamble}from {DEMO_PACKAGE}.server import make_server; make_server().run()",
    ]
    command, *arguments = [*MCP_AUDIT, "stdio", *prepare_record_option(name), "--", *server]
    async with Client(StdioServerParameters(command=command, args=arguments)) as client:
        await client.list_tools()
        await client.call_tool("get_balance", {"account": "alice"})


with subprocess.Popen([sys.executable, "-m", f"{DEMO_PACKAGE}.server"], stdout=subprocess.PIPE, text=True) as server:
    try:
        url = server.stdout.readline().strip()
        record_http("http-clean.jsonl", url)
        record_http("http-cut-recovered.jsonl", url, *CUT_OPTIONS)
        record_http("http-cut-wrong-replay.jsonl", url.replace("/mcp", "/buggy/mcp"), *CUT_OPTIONS)
    finally:
        server.terminate()
asyncio.run(record_stdio("stdio-clean.jsonl"))
asyncio.run(record_stdio("stdio-banner.jsonl", "print('Server ready', flush=True); "))
