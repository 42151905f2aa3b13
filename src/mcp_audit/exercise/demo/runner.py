"""Runs the demo's client and server through the proxy, and logs each step."""

import asyncio
import importlib.util
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from mcp_audit.app.event_loop import create_interrupt_future
from mcp_audit.app.proxy_runner import open_audited_proxy
from mcp_audit.app.runtime import Runtime
from mcp_audit.app.subprocess_runner import run_command
from mcp_audit.config.settings import Settings
from mcp_audit.errors import UserError
from mcp_audit.reports.model import Report

_CUT_FAULT = "cut:tool=build_report,after=2"
_STEPS = (
    ("/mcp", "1. A real SDK client calls a real SDK server through the proxy, which cuts the call's stream."),
    ("/buggy/mcp", "2. The same again, with a bug seeded in the server: it replays the events of other streams too."),
)
_INTERACTIVE_PROMPT = (
    "3. Your turn. Open the dashboard: a slow call is running. Cut its stream, or arm a fault. Ctrl-C ends this."
)
_SLOW_CALL_ARGUMENTS = ("--pages", "20", "--seconds-each", "1")
_PAUSE_SECONDS = 2.0  # between the calls that run for the dashboard


def _build_module_command(module: str) -> list[str]:
    return [sys.executable, "-m", f"{__package__}.{module}"]


@asynccontextmanager
async def _start_server() -> AsyncIterator[str]:
    """Start the demo server, and yield its origin."""
    sdk_spec = importlib.util.find_spec("mcp") and importlib.util.find_spec("mcp.server.mcpserver")
    if not sdk_spec:
        raise UserError('the demo needs the `mcp` SDK, 2.4 or later; in a clone, run: pip install ".[demo]"')
    process = await asyncio.create_subprocess_exec(
        *_build_module_command("server"), stdout=asyncio.subprocess.PIPE, start_new_session=True
    )
    try:
        assert process.stdout is not None
        if not (url := (await process.stdout.readline()).decode().strip()):
            raise UserError("the demo's server did not start")
        yield url.removesuffix("/mcp")
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def run_demo(settings: Settings) -> Report:
    interrupted = create_interrupt_future()
    async with _start_server() as origin, open_audited_proxy(origin, settings, "text", 1) as (proxy, runtime):
        for path, title in _STEPS:
            if not interrupted.done():
                await _run_step(runtime, title, proxy.url + path, interrupted)
        if settings.ui:
            runtime.log(f"\n{_INTERACTIVE_PROMPT}", "summary")
        while settings.ui and not interrupted.done():
            command = [*_build_module_command("client"), "{url}", *_SLOW_CALL_ARGUMENTS]
            await run_command(
                command, f"{proxy.url}/mcp", runtime.relay, interrupted, stdout=asyncio.subprocess.DEVNULL
            )
            await asyncio.wait([interrupted], timeout=_PAUSE_SECONDS)
        runtime.log("\nThe report:\n", "summary")
        return await runtime.stop()


async def _run_step(runtime: Runtime, title: str, url: str, interrupted: asyncio.Future[None]) -> None:
    runtime.log(f"\n{title}\n", "summary")
    runtime.arm_fault(_CUT_FAULT)
    await run_command([*_build_module_command("client"), "{url}"], url, runtime.relay, interrupted)
    fault = (await runtime.audit.build_report()).faults[-1]
    runtime.log(f"verdict: {fault.outcome}: {fault.detail}")
