"""A client that makes a slow call and a concurrent fast call: `python -m mcp_audit.exercise.demo.client URL`."""

import argparse
import asyncio
import logging

from mcp import Client
from mcp_types import CallToolResult, Implementation, TextContent


def _print_result(tool_name: str, result: CallToolResult) -> None:
    text = "".join(part.text for part in result.content if isinstance(part, TextContent))
    print(f"  client: {tool_name} gave {text!r}", flush=True)


async def call_tools(url: str, pages: int, seconds_each: float) -> None:
    progress_received = asyncio.Event()

    async def on_progress(progress: float, total: float | None, message: str | None) -> None:
        print(f"  client: progress, {message!r}", flush=True)
        progress_received.set()

    async def call_get_balance() -> None:
        await progress_received.wait()
        _print_result("get_balance", await client.call_tool("get_balance", {"account": "alice"}))

    async with Client(url, mode="legacy", client_info=Implementation(name="demo-client", version="1.0")) as client:
        await client.list_tools()
        async with asyncio.TaskGroup() as group:
            group.create_task(call_get_balance())
            arguments = {"pages": pages, "seconds_each": seconds_each}
            _print_result(
                "build_report", await client.call_tool("build_report", arguments, progress_callback=on_progress)
            )
            progress_received.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--pages", type=int, default=3)
    parser.add_argument("--seconds-each", type=float, default=0.05)
    options = parser.parse_args()
    logging.disable()
    try:
        asyncio.run(call_tools(options.url, options.pages, options.seconds_each))
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        raise SystemExit(f"  client: failed with {cause!r}") from None


if __name__ == "__main__":
    main()
