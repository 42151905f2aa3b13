"""python client.py [--auto] [--one-call] (URL | -- COMMAND...): what client.mjs does, on the Python SDK."""

import argparse
import asyncio
import os

from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp_types import CreateMessageResult, ElicitResult, ListRootsResult, TextContent


async def handle_sampling(context, params):
    return CreateMessageResult(role="assistant", model="none", content=TextContent(type="text", text="sampled"))


async def handle_elicitation(context, params):
    return ElicitResult(action="accept", content={"name": "Ada"})


async def list_roots(context):
    return ListRootsResult(roots=[])


async def ignore_progress(*progress):
    pass


async def run_client(server, auto, one_call):
    async def call_tool(name, arguments, expected, **options):
        result = await client.call_tool(name, arguments, **options)
        assert expected in str(result.content), result

    def call_long_operation():
        arguments = {"duration": 0.3, "steps": 3}
        return call_tool("trigger-long-running-operation", arguments, "completed", progress_callback=ignore_progress)

    callbacks = {
        "sampling_callback": handle_sampling,
        "elicitation_callback": handle_elicitation,
        "list_roots_callback": list_roots,
    }
    async with Client(server, mode="auto" if auto else "legacy", **callbacks) as client:
        if one_call:
            await call_long_operation()
            return
        names = [tool.name for tool in (await client.list_tools()).tools]
        await asyncio.gather(call_long_operation(), call_tool("echo", {"message": "héllo 世界"}, "héllo 世界"))
        for name, *rest in [
            ("get-structured-content", {"location": "Chicago"}, "temperature"),
            ("get-tiny-image", {}, "image/png"),
            ("trigger-sampling-request", {"prompt": "Hello"}, "sampled"),
            ("trigger-elicitation-request", {}, "Ada"),
        ]:
            if name in names:
                await call_tool(name, *rest)
        await client.get_prompt((await client.list_prompts()).prompts[0].name)
        await client.read_resource((await client.list_resources()).resources[0].uri)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--auto", action="store_true")
    parser.add_argument("--one-call", action="store_true")
    parser.add_argument("server", nargs="+")
    parsed = parser.parse_args()
    server, *arguments = parsed.server
    if not server.startswith("http://"):
        server = StdioServerParameters(command=server, args=arguments, env=dict(os.environ))
    elif server.endswith("/sse"):
        server = sse_client(server)
    asyncio.run(run_client(server, parsed.auto, parsed.one_call))
    print("done")
