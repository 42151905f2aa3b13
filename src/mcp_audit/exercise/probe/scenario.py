"""The scenario type, its decorator, and the state that a scenario runs with."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from mcp_audit.exercise.probe.budget import SkipError
from mcp_audit.exercise.probe.client import Client
from mcp_audit.exercise.probe.context import ProbeContext
from mcp_audit.exercise.probe.legacy_sse import LegacySseClient
from mcp_audit.exercise.probe.stateless_client import StatelessClient
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, REVISIONS, STDIO, V2026_07
from mcp_audit.wire.jsonrpc import JsonObject, get_object_at

# Part of every generated name, so that the server's logs identify the probe as the source.
NAME_PREFIX = "mcp-audit-probe"
NONEXISTENT_VERSION = "1900-01-01"
ALL_TRANSPORTS = (HTTP, LEGACY_SSE, STDIO)
TRANSPORT_NAMES = {HTTP: "Streamable HTTP", LEGACY_SSE: "HTTP+SSE", STDIO: "stdio"}


@dataclass(frozen=True, slots=True)
class NamedCall:
    """The one tool call that the user allows."""

    name: str
    arguments: JsonObject
    has_explicit_arguments: bool = True  # from --args; otherwise they are built from the tool's schema
    other_arguments: JsonObject | None = None  # built from the schema too, with different strings


@dataclass(slots=True)
class ProbeState:
    """The state of one probe, shared by all scenarios."""

    context: ProbeContext
    call: NamedCall | None = None
    revisions: list[str] = field(default_factory=list)  # supported by the server, newest first
    undetermined_revisions: set[str] = field(default_factory=set)  # their discovery request got no response
    is_legacy_sse: bool = False
    has_session_ids: bool = False
    opens_with_nonexistent_version: bool = False  # on stdio, discovery sends the request of that scenario
    start_seconds: float = 0.0  # from the start of the first stdio process to its first response
    tool_names: list[str] = field(default_factory=list)
    clients: list[Client] = field(default_factory=list)  # not yet closed
    idle_clients: dict[str, list[Client]] = field(default_factory=dict)  # open and unused, by revision
    _cached_results: dict[object, object] = field(default_factory=dict)
    _locks: dict[object, asyncio.Lock] = field(default_factory=dict)

    @property
    def transport(self) -> str:
        return STDIO if self.context.is_stdio else LEGACY_SSE if self.is_legacy_sse else HTTP

    def is_isolated(self, revision: str) -> bool:
        """Whether the probe's request IDs and streams in `revision` are separate from those of other clients."""
        if revision == V2026_07 or self.transport != HTTP:  # each request, event stream or process is its own scope
            return True
        return self.has_session_ids and not self.context.has_shared_session

    async def compute_once[V](self, key: object, compute: Callable[[], Awaitable[V]]) -> V:
        """Call `compute` once per `key`. Return its cached result, or raise its cached SkipError."""
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._cached_results:
                try:
                    self._cached_results[key] = await compute()
                except SkipError as error:
                    self._cached_results[key] = error
        if isinstance(value := self._cached_results[key], SkipError):
            raise value
        return value  # type: ignore[return-value]


@dataclass(slots=True)
class ScenarioRun:
    """One scenario in one revision. Its clients are closed, and their sessions deleted, when it ends."""

    probe: ProbeState
    revision: str
    name: str = ""
    _clients: list[Client] = field(default_factory=list)
    _initialized_clients: list[Client] = field(default_factory=list)  # opened by `open_client`

    @property
    def context(self) -> ProbeContext:
        return self.probe.context

    @property
    def is_stateless(self) -> bool:
        return self.revision == V2026_07

    @property
    def has_unanswered_request(self) -> bool:
        return any(client.has_unanswered_request for client in self._clients)

    def create_client(self, revision: str | None = None) -> Client:
        """Return a new client that has sent no request."""
        client_class = StatelessClient if self.is_stateless else LegacySseClient if self.probe.is_legacy_sse else Client
        client = client_class(self.context, revision or self.revision)
        self._clients.append(client)
        self.probe.clients.append(client)
        return client

    async def open_client(self) -> Client:
        """Return an initialized client. On stdio, or if the server cannot delete sessions, reuse an idle client."""
        idle_clients = self.probe.idle_clients.setdefault(self.revision, [])
        while idle_clients:
            self._clients.append(client := idle_clients.pop())
            if self.context.is_stdio:
                if client.stdio_transport.is_running:
                    break
            elif (await client.call_method(client.noop_method)).is_success:
                break
        else:
            await (client := self.create_client()).open_session()
        self._initialized_clients.append(client)
        return client

    async def open_tool_client(self) -> tuple[Client, JsonObject]:
        """Return a client that has listed the tool of `--call`, and the parameters of that call."""
        call, client = self.probe.call, await self.open_client()
        assert call is not None
        await client.open_standalone_stream()
        definitions = [tool for tool in await client.list_items("tools/list", "tools") if tool.get("name") == call.name]
        if not definitions:
            raise SkipError("the server does not list the tool in this revision")
        client.tool = definitions[0]
        return client, {"name": call.name, "arguments": call.arguments}

    async def open_non_task_client(self) -> tuple[Client, JsonObject]:
        """Like `open_tool_client`, but raise SkipError if the tool runs only as a task."""
        client, params = await self.open_tool_client()
        if get_object_at(client.tool, "execution").get("taskSupport") == "required":
            raise SkipError("the tool runs only as a task")
        return client, params

    async def close(self) -> None:
        while self._clients:
            client = self._clients.pop()
            if client in self._initialized_clients and self._is_reusable(client):
                await client.close_streams()
                self.probe.idle_clients[self.revision].append(client)
            else:
                await client.close()
                self.probe.clients.remove(client)

    def _is_reusable(self, client: Client) -> bool:
        if self.context.is_stdio:
            return client.stdio_transport.is_running and not client.has_unanswered_request
        return self.context.is_delete_unsupported and client.session_id is not None


type ScenarioFunction = Callable[[ScenarioRun], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Scenario:
    name: str
    summary: str
    execute: ScenarioFunction
    revisions: Collection[str]
    should_run_per_revision: bool
    needs_call: bool
    transports: Collection[str]
    is_concurrent: bool
    risk: str
    risk_without_session: str


def define_scenario(
    name: str,
    revisions: Collection[str] = REVISIONS,
    *,
    should_run_per_revision: bool = False,
    needs_call: bool = False,
    transports: Collection[str] = (HTTP,),
    is_concurrent: bool = False,
    risk: str = "",
    risk_without_session: str = "",
) -> Callable[[ScenarioFunction], Scenario]:
    """Return a decorator that creates the scenario `name`. `--list` shows the first line of the function's docstring.

    should_run_per_revision: run in every revision, not only in 2026-07-28 and the newest handshake revision.
    is_concurrent: the scenario mostly waits for a tool, a stream or `retry`, so it runs concurrently with others.
    risk: how the scenario can affect other clients. If set, `--scenario` must have its exact name.
    risk_without_session: like `risk`, for a server that does not give each client a separate session.
    """

    def create_scenario(function: ScenarioFunction) -> Scenario:
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        return Scenario(
            name,
            summary,
            function,
            revisions,
            should_run_per_revision,
            needs_call,
            transports,
            is_concurrent,
            risk,
            risk_without_session,
        )

    return create_scenario


def get_list_method(client: Client) -> str:
    """Return a list method that the server declares, or `client.noop_method` if it declares none."""
    features = [name for name in ("tools", "prompts", "resources") if name in client.capabilities]
    return f"{features[0]}/list" if features else client.noop_method


async def run_concurrently(*steps: Awaitable[object]) -> None:
    """Await `steps` concurrently. Raise the first exception only after all steps have finished."""
    for result in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
