"""A resumable server: `python -m mcp_audit.exercise.demo.server [PORT]` prints its URL.

/buggy/mcp serves the same tools with a bug found in real servers: a resume also replays events of other streams.
"""

import asyncio
import socket
import sys
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Any

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.streamable_http import EventCallback, EventMessage, EventStore
from mcp_types import JSONRPCMessage
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.types import ASGIApp, Message, Receive, Scope, Send

type _Events = list[tuple[str, str, JSONRPCMessage | None]]  # (event ID, stream ID, message)

_RETRY_MS = 200
_SESSION_ID = b"mcp-session-id"
_session_events: ContextVar[_Events] = ContextVar("session_events")


class InMemoryEventStore(EventStore):
    def __init__(self, is_buggy: bool) -> None:
        self._is_buggy = is_buggy

    async def store_event(self, stream_id: str, message: JSONRPCMessage | None) -> str:
        event_id = uuid.uuid4().hex[:12]
        _session_events.get().append((event_id, stream_id, message))
        return event_id

    async def replay_events_after(self, last_event_id: str, send_callback: EventCallback) -> str | None:
        resumed_stream_id = None
        for event_id, stream_id, message in _session_events.get():
            if event_id == last_event_id:
                resumed_stream_id = stream_id
            elif (
                resumed_stream_id is not None
                and message is not None
                and (stream_id == resumed_stream_id or self._is_buggy)
            ):
                await send_callback(EventMessage(message, event_id))
        return resumed_stream_id


def isolate_session_events(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that the event store keeps a separate event list for each session."""
    events_by_session: dict[bytes | None, _Events] = {}

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        session_id = dict(scope.get("headers", ())).get(_SESSION_ID)
        _session_events.set(events := events_by_session.get(session_id, []))

        async def send_and_record_session(message: Message) -> None:
            if issued_id := dict(message.get("headers", ())).get(_SESSION_ID):
                events_by_session[issued_id] = events
            await send(message)

        await app(scope, receive, send_and_record_session)
        if scope.get("method") == "DELETE":
            events_by_session.pop(session_id, None)

    return handle_request


def make_server() -> MCPServer[Any]:
    server: MCPServer[Any] = MCPServer("demo-server", version="1.0", log_level="CRITICAL")

    @server.tool()
    async def build_report(pages: int, seconds_each: float, ctx: Context[Any, Any]) -> str:
        """Build a report slowly, page by page."""
        for page in range(1, pages + 1):
            await asyncio.sleep(seconds_each)
            await ctx.report_progress(page, pages, f"page {page}")
        return f"a report of {pages} pages ✓"

    @server.tool()
    async def get_balance(account: str) -> str:
        """Look up an account."""
        return f"{account} has 42 €"

    return server


def make_app() -> ASGIApp:
    servers = {"/buggy": make_server(), "": make_server()}
    routes = [
        Mount(
            path,
            server.streamable_http_app(event_store=InMemoryEventStore(is_buggy=bool(path)), retry_interval=_RETRY_MS),
        )
        for path, server in servers.items()
    ]

    @asynccontextmanager
    async def run_session_managers(app: Starlette) -> AsyncIterator[None]:
        async with AsyncExitStack() as exit_stack:
            for server in servers.values():
                await exit_stack.enter_async_context(server.session_manager.run())
            yield

    return isolate_session_events(Starlette(routes=routes, lifespan=run_session_managers))


def main(port: str = "0") -> None:
    listener = socket.create_server(("127.0.0.1", int(port)))
    config = uvicorn.Config(make_app(), log_level="critical", timeout_graceful_shutdown=1)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
