"""A server on the official Python SDK, for the probe to test. `create_app(kind)` returns its ASGI application."""

import asyncio

from mcp.server.mcpserver import Context, MCPServer

from mcp_audit.exercise.demo.server import InMemoryEventStore, isolate_session_events


def create_app(kind):
    server = MCPServer("sdk", log_level="CRITICAL")

    @server.tool(name="work")
    async def run_steps(n: int, ctx: Context) -> str:
        for step in range(n):
            await asyncio.sleep(0.12)
            await ctx.report_progress(step + 1, n)
        return "done"

    @server.tool()
    async def test_reconnection(ctx: Context) -> str:
        await ctx.close_sse_stream()
        await asyncio.sleep(0.2)
        return "done"

    @server.prompt(name="greet")
    def get_greeting(name: str) -> str:
        return name

    @server.resource("note://one", name="note")
    def read_note() -> str:
        return "one"

    if kind == "sse":
        return server.sse_app()
    options = {
        "default": {},
        "store": {"event_store": InMemoryEventStore(is_buggy=False), "retry_interval": 50},
        "stateless": {"stateless_http": True, "json_response": True},
    }
    application = server.streamable_http_app(**options[kind])
    return isolate_session_events(application) if kind == "store" else application
