"""python server.py [sessions|stateless|sse|stdio]: what server.mjs does, on the Python SDK.

Every mode but sse also speaks 2026-07-28.
"""

import asyncio
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel

from mcp_audit.exercise.demo.server import InMemoryEventStore, isolate_session_events

server = MCPServer("python-server", version="2", log_level="CRITICAL")


class Weather(BaseModel):
    temperature: float


@server.tool()
async def echo(message: str) -> str:
    return f"Echo: {message}"


@server.tool(name="trigger-long-running-operation")
async def run_long_operation(duration: float, steps: int, ctx: Context) -> str:
    for step in range(1, steps + 1):
        await asyncio.sleep(duration / steps)
        await ctx.report_progress(step, steps)
    return "Long running operation completed ✓"


@server.tool(name="get-structured-content")
async def get_weather(location: str) -> Weather:
    return Weather(temperature=21.5)


@server.prompt(name="simple-prompt")
def get_prompt() -> str:
    return "Hello"


@server.resource("note://one")
def read_note() -> str:
    return "one"


def main(mode="sessions"):
    if mode == "stdio":
        return server.run("stdio")
    app = {
        "sessions": lambda: isolate_session_events(
            server.streamable_http_app(event_store=InMemoryEventStore(is_buggy=False), retry_interval=200)
        ),
        "stateless": lambda: server.streamable_http_app(stateless_http=True, json_response=True),
        "sse": server.sse_app,
    }[mode]()
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/{'sse' if mode == 'sse' else 'mcp'}", flush=True)
    return uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
