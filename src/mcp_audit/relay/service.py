"""The entry point of the HTTP transports: it opens a Relay for each request and applies the armed faults."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING

from mcp_audit.config.limits import Limits
from mcp_audit.errors import UserError
from mcp_audit.faults.execution import FaultExecution
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.response_writer import AbortMode, ResponseWriter
from mcp_audit.faults.target import FaultTarget, TargetResolution
from mcp_audit.observations.types import Request
from mcp_audit.protocol.request_classifier import may_be_mcp, may_open_legacy_stream
from mcp_audit.relay.context import RelayContext
from mcp_audit.relay.exchange import LegacyStreamRelay, Relay
from mcp_audit.relay.faulted_exchange import FaultedRelay
from mcp_audit.relay.injector import FaultInjector
from mcp_audit.relay.oauth.exchange import OAuthRelay
from mcp_audit.relay.sink import AuditPort
from mcp_audit.relay.url_rewriter import UrlRewriter, UrlRewritingWriter
from mcp_audit.util.memory_budget import UNTRACKED_MAX_BYTES
from mcp_audit.wire.headers import VERSION_HEADER, Headers

if TYPE_CHECKING:
    from mcp_audit.relay.oauth.gateway import OAuthGateway

_STREAM_NOT_FAULTABLE_WARNING = (
    "a fault cannot act on the responses of an HTTP+SSE stream that was opened before any fault was armed; "
    "reconnect the client, or cut its stream by hand"
)

# IDs stay unique across the services of a sweep, whose runs share one audit process.
allocate_exchange_id: Callable[[], int] = count(1).__next__


class RelayService:
    """Call `open_exchange` for each request. If `must_wait` is True, await `prepare_exchange` before forwarding."""

    def __init__(self, audit: AuditPort, limits: Limits, seed: int | None) -> None:
        self.relays: dict[int, Relay] = {}  # the open exchanges, by ID
        self.uploads: set[object] = set()  # a transport's key for each request that it has yet to receive in full
        self.context = RelayContext(audit, limits, self.relays.pop)
        self.injector = FaultInjector(audit, limits, seed, self._cut_mcp_exchanges)
        self.oauth: OAuthGateway | None = None  # with the `oauth` setting
        self._audit = audit
        self._tasks: set[asyncio.Task[None]] = set()

    def open_exchange(self, request: Request, writer: ResponseWriter, rewriter: UrlRewriter | None) -> Relay:
        """Emit `request`, whose body must have no content encoding. `rewriter` is None in forward mode."""
        is_candidate = may_be_mcp(request)
        size_bytes = len(request.body or b"")
        if size_bytes > UNTRACKED_MAX_BYTES and not (is_candidate and self.context.budget.has_capacity()):
            request.body, size_bytes = None, 0
        self._audit.sink.emit(request, size_bytes)
        if rewriter is not None and VERSION_HEADER not in request.headers and may_open_legacy_stream(request):
            relay: Relay = LegacyStreamRelay(self.context, request, UrlRewritingWriter(writer, rewriter), is_candidate)
        else:
            relay = Relay(self.context, request, writer, is_candidate)
        self.relays[request.exchange_id] = relay
        return relay

    def open_oauth_exchange(self, request: Request, writer: ResponseWriter) -> Relay:
        """Like `open_exchange`, for the request and the wrapped writer of a ForwardedRequest."""
        self._audit.sink.emit(request, len(request.body or b""))
        relay = self.relays[request.exchange_id] = OAuthRelay(self.context, request, writer, False)
        return relay

    def must_wait(self, request: Request) -> bool:
        """Return whether the sink is full, or an armed fault may select `request`."""
        return self._audit.sink.is_full or (self.injector.is_active and self.injector.may_select(request))

    async def prepare_exchange(
        self, relay: Relay, request: Request, writer: ResponseWriter, rewriter: UrlRewriter | None
    ) -> Relay:
        """Return the relay to use from now on: `relay`, or a FaultedRelay. Pass the arguments of `open_exchange`."""
        if self._audit.sink.is_full:
            await self.context.wait_until_writable()
        if not self.injector.may_select(request):
            return relay
        resolution = await self._audit.resolve_fault_target(request.exchange_id, request.url)
        is_undecided = resolution.target is None and may_open_legacy_stream(request)
        if not relay.is_client_open or not (resolution.target or is_undecided):
            return relay
        target = resolution.target or FaultTarget(request.exchange_id, "listen", ())
        headers = dict(request.headers)
        rejection = self.injector.get_rejection_steps(target) if resolution.is_known_server or not is_undecided else ()
        executions = [] if rejection or is_undecided else self._select_executions(resolution, target, headers)
        if not (rejection or executions or is_undecided):
            return relay
        relay.release_memory()
        if rewriter is not None:
            writer = UrlRewritingWriter(writer, rewriter, has_endpoint_event=is_undecided)
        faulted = self.relays[request.exchange_id] = FaultedRelay(self.context, request, writer, executions)
        if is_undecided:
            faulted.select_late_executions = lambda: self.injector.select_executions(target, {}, _can_act_midstream)
        faulted.run_request_phase(rejection)
        faulted.removed_headers = frozenset(request.headers.keys() - headers.keys())
        return faulted

    def cut_exchange(self, exchange_id: int, mode: AbortMode, description: str) -> None:
        """Cut one open exchange on the user's command. `description` names it in the log."""
        if (relay := self.relays.get(exchange_id)) is None or not relay.is_client_open:
            raise UserError(f"stream {exchange_id} is not open")
        relay.cut(mode, self.injector.announce_fault(f"cut:how={mode} (by hand)"))
        self._audit.log(f"fault fired: cut {description} by hand", "fault-fired")

    def abandon_exchanges(self) -> None:
        for relay in list(self.relays.values()):
            relay.abandon()

    def _select_executions(
        self, resolution: TargetResolution, target: FaultTarget, request_headers: Headers
    ) -> list[FaultExecution]:
        """On HTTP+SSE, the faults for the response of a call go to the stream that carries that response."""
        if not resolution.is_legacy_call:
            return self.injector.select_executions(target, request_headers)
        if (response_target := resolution.response_target) is not None:
            stream_relay = self.relays.get(response_target.exchange_id)
            if isinstance(stream_relay, FaultedRelay):
                stream_relay.add_executions(self.injector.select_executions(response_target, {}, _acts_on_response))
            elif stream_relay is not None and self.injector.has_matching_fault(target, _acts_on_response):
                self.context.warn(_STREAM_NOT_FAULTABLE_WARNING)
        return self.injector.select_executions(target, request_headers, lambda fault: not _acts_on_response(fault))

    def _cut_mcp_exchanges(self, fault_id: int, excluded_exchange_id: int) -> None:
        for relay in self.relays.values():
            if relay.exchange_id != excluded_exchange_id:
                task = asyncio.Task(self._cut_if_mcp(relay.exchange_id, relay.url, fault_id))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _cut_if_mcp(self, exchange_id: int, url: str, fault_id: int) -> None:
        target = (await self._audit.resolve_fault_target(exchange_id, url)).target
        if (
            target is not None
            and self.injector.is_outage_target(target)
            and (relay := self.relays.get(exchange_id)) is not None
        ):
            relay.cut("abort", fault_id)


def _can_act_midstream(fault: Fault) -> bool:
    return fault.effective_point != "request" and fault.at != "before-headers"


def _acts_on_response(fault: Fault) -> bool:
    return _can_act_midstream(fault) and fault.stream is None
