"""Reads the HTTP exchanges of OAuth endpoints, and publishes them masked."""

from collections.abc import Callable, Iterable
from copy import replace
from dataclasses import dataclass, field

from mcp_audit.config.limits import Limits
from mcp_audit.observations.types import (
    DELIVERED,
    SENT,
    FaultFired,
    Gap,
    Observation,
    Request,
    ResponseChunk,
    ResponseEnd,
    ResponseHead,
)
from mcp_audit.privacy.masking import Masker
from mcp_audit.protocol.body_reader import BodyReader
from mcp_audit.protocol.model import Exchange
from mcp_audit.protocol.oauth.directory import EndpointDirectory, Route
from mcp_audit.protocol.oauth.flows import FlowTracker
from mcp_audit.protocol.oauth.logins import LoginRegistry
from mcp_audit.protocol.oauth.messages import MessageMasker, describe_error, parse_object, parse_parameters
from mcp_audit.protocol.oauth.model import MAX_VALUE_CHARS, Endpoint, OAuthExchange, StepName
from mcp_audit.protocol.oauth.tokens import TokenTracker
from mcp_audit.protocol.oauth.urls import RESOURCE_METADATA_PATH, split_url
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.protocol.tracker import Tracker
from mcp_audit.wire.content_encoding import UndecodableError
from mcp_audit.wire.headers import VERSION_HEADER
from mcp_audit.wire.unaudited import UnauditedReason

_MAX_ACTIVE_EXCHANGES = 256
_MAX_BODY_BYTES = 256 << 10
_BODY_LIMITS = Limits(message_bytes=_MAX_BODY_BYTES)
_HTTP_METHODS: dict[Endpoint, tuple[str, ...]] = {
    "resource-metadata": ("GET",),
    "server-metadata": ("GET",),
    "register": ("POST",),
    "authorize": ("GET", "POST"),
    "callback": ("GET", "POST"),
    "token": ("POST",),
}


@dataclass(slots=True)
class ActiveOAuthExchange:
    exchange: OAuthExchange
    is_shared: bool  # the HTTP tracker also tracks it, with the role "metadata", and publishes its observations
    readers: dict[bool, BodyReader] = field(default_factory=dict)  # by whether the view is DELIVERED
    delivered_error: str = ""


class OAuthTracker:
    """Receives observations before `tracker`. Passes those of OAuth exchanges to `listeners`."""

    def __init__(self, tracker: Tracker, masker: Masker, listeners: list[Callable[[Observation], None]]) -> None:
        context = self._context = tracker.context
        self._sessions, self._http, self._listeners = tracker.sessions, tracker.http, listeners
        self._message_masker = MessageMasker(masker)
        self.directory = EndpointDirectory()
        self.logins = LoginRegistry(context)
        self.tokens = TokenTracker(
            context, masker, self.directory, self.logins, self._publish, self._list_mcp_exchanges
        )
        self._flows = FlowTracker(self.directory, self.logins, self.tokens)
        self.active_exchanges: dict[int, ActiveOAuthExchange] = {}
        self._has_routes = False
        self._last_mcp_url = ""  # saves the lookups for each call

    def get_exchange(self, exchange_id: int) -> OAuthExchange | None:
        """Return the OAuth exchange in progress that has `exchange_id`. Its `endpoint` and `login` identify it."""
        active = self.active_exchanges.get(exchange_id)
        return active.exchange if active else None

    def handle_request(self, request: Request) -> bool:
        """Begin an exchange if `request` belongs to a login. Return True if no other tracker may process it."""
        if request.url == self._last_mcp_url:
            return False
        is_well_known = RESOURCE_METADATA_PATH in request.url and bool(split_url(request.url)[0])
        if not is_well_known and not (self._has_routes or self.tokens.has_challenge):
            return False
        if not is_well_known and self._sessions.find_server(request.url) is not None:
            self._last_mcp_url = request.url
            return False
        route = self.directory.find_route(request.url) or (
            self._find_well_known_route(request) if is_well_known else None
        )
        if route is None or request.http_method not in _HTTP_METHODS[route.endpoint]:
            return False
        if len(request.url) > 8 * MAX_VALUE_CHARS or len(self.active_exchanges) >= _MAX_ACTIVE_EXCHANGES:
            self._context.unaudited[UnauditedReason.REQUEST_UNCLASSIFIED] += 1
            self.logins.mark_gap()
            return True
        is_oversize = len(request.body or b"") > _MAX_BODY_BYTES
        masked = self._message_masker.mask_request(replace(request, body=None) if is_oversize else request)
        parameters = parse_parameters(masked.url, masked.body)
        if route.endpoint == "authorize" and request.http_method == "POST" and "response_type" not in parameters:
            return True  # a login form
        if (login := self._flows.find_login(route, masked, parameters)) is None:
            return True
        if route.endpoint == "authorize" and not parameters.keys() & {"response_type", "client_id"}:
            return True  # a login page
        exchange = OAuthExchange(
            request.exchange_id,
            self._context,
            masked,
            login.session,
            "other",
            login.revision,
            stream=login.stream,
            endpoint=route.endpoint,
            login=login,
            parameters=parameters,
            authorization_server=route.authorization_server,
        )
        is_shared = is_well_known and self._sessions.find_server_by_origin(request.url) is not None
        self.active_exchanges[exchange.id], self._has_routes = ActiveOAuthExchange(exchange, is_shared), True
        self._flows.apply_request(exchange)
        if not is_shared:
            self._publish(masked)
        return not is_shared

    def _find_well_known_route(self, request: Request) -> Route | None:
        """Return the route of resource metadata that no challenge has named, if it belongs to an MCP server."""
        origin, path = split_url(request.url)
        server_url = origin + path.replace(RESOURCE_METADATA_PATH, "", 1)
        server = self._sessions.find_server(server_url)
        if server is None and (other_server := self._sessions.find_server_by_origin(request.url)) is not None:
            is_root = path.rstrip("/") == RESOURCE_METADATA_PATH
            server = other_server if is_root or self.logins.find_open([other_server], request.address) else None
        if server is None and VERSION_HEADER in request.headers and len(server_url) <= MAX_VALUE_CHARS:
            server = self._sessions.get_or_create_server(server_url)  # discovery precedes the first MCP request
        return Route("resource-metadata", server=server) if server else None

    def track_credentials(self, request: Request) -> None:
        """Track the access token in `request`, which the MCP tracker has processed."""
        if (active := self._http.active_exchanges.get(request.exchange_id)) is not None:
            self.tokens.handle_request(active.exchange)
        else:
            self.tokens.handle_other_request(request)

    def track_response_head(self, head: ResponseHead) -> None:
        """Track the challenge or acceptance in `head`, which the MCP tracker has processed."""
        if (active := self._http.active_exchanges.get(head.exchange_id)) is not None:
            self.tokens.handle_head(active.exchange, head)

    def handle_observation(self, observation: Observation) -> bool:
        """Process `observation` if it belongs to an OAuth exchange. Return True if no other tracker may process it."""
        if (active := self.active_exchanges.get(getattr(observation, "exchange_id", -1))) is None:
            return False
        if type(observation) is FaultFired:
            exchange = active.exchange
            exchange.is_faulted = exchange.login.is_faulted = True
            exchange.is_altered |= observation.effect == "alters-request"
            exchange.session.is_altered |= observation.effect in ("alters", "alters-request")
            return False
        self._handle_response(observation, active)
        return not active.is_shared

    def _handle_response(self, observation: Observation, active: ActiveOAuthExchange) -> None:
        exchange = active.exchange
        try:
            if type(observation) is ResponseHead:
                self._handle_head(observation, active)
            elif type(observation) is ResponseChunk:
                if (reader := active.readers.get(observation.view == DELIVERED)) is not None:
                    reader.feed(observation.data)
            elif type(observation) is ResponseEnd:
                self._handle_end(observation, active)
            elif type(observation) is Gap:
                raise UndecodableError(observation.reason)
        except UndecodableError as error:
            active.readers.clear()
            exchange.has_gap = True
            exchange.login.is_ambiguous |= exchange.endpoint not in ("authorize", "callback")
            self._publish_unless_shared(Gap(observation.t, exchange.id, str(error)), active)

    def restart_tracking(self, reason: str) -> None:
        """Continue after an unobserved interval, in which any login may have had further steps."""
        for active in list(self.active_exchanges.values()):
            self._handle_response(Gap(self._context.now, active.exchange.id, reason), active)
            self._handle_response(ResponseEnd(self._context.now, active.exchange.id, "proxy", False), active)
        self.logins.mark_gap()

    def _list_mcp_exchanges(self) -> Iterable[Exchange]:
        return (active.exchange for active in self._http.active_exchanges.values())

    def _publish(self, observation: Observation) -> None:
        for listener in self._listeners:
            listener(observation)

    def _publish_unless_shared(self, observation: Observation, active: ActiveOAuthExchange) -> None:
        if not active.is_shared:
            self._publish(observation)

    def _handle_head(self, head: ResponseHead, active: ActiveOAuthExchange) -> None:
        exchange, masked = active.exchange, self._message_masker.mask_head(head)
        if head.view != DELIVERED:
            exchange.head, exchange.status = masked, head.status
        if head.view != SENT:
            exchange.delivered_head = masked
        self._publish_unless_shared(masked, active)
        if exchange.endpoint not in ("authorize", "callback") or head.status >= 400:
            active.readers[head.view == DELIVERED] = BodyReader(head, False, _BODY_LIMITS)

    def _handle_end(self, end: ResponseEnd, active: ActiveOAuthExchange) -> None:
        exchange = active.exchange
        if end.view != DELIVERED and exchange.server_end is None:
            exchange.server_end = end
            exchange.body = self._read_body(end, active, is_delivered=False)
            exchange.document = parse_object(exchange.body)
            if exchange.document is None and exchange.endpoint == "token" and exchange.body:
                exchange.document = parse_parameters("", exchange.body)
        if end.view != SENT and exchange.client_end is None:
            exchange.client_end = end
            active.delivered_error = describe_error(parse_object(self._read_body(end, active, is_delivered=True)) or {})
        self._publish_unless_shared(end, active)
        if exchange.server_end is not None and exchange.client_end is not None:
            del self.active_exchanges[exchange.id]
            self._finish_exchange(exchange, active.delivered_error)

    def _read_body(self, end: ResponseEnd, active: ActiveOAuthExchange, *, is_delivered: bool) -> bytes:
        """Return and publish the masked body of one view."""
        if (reader := active.readers.pop(is_delivered, None)) is None:
            return b""
        raw = reader.get_body()
        if active.exchange.endpoint == "token" and type(value := (parse_object(raw) or {}).get("access_token")) is str:
            self.tokens.get_or_create_token(value)  # reads the claims before the token is masked
        if body := self._message_masker.mask_body(raw) or b"":
            head = active.exchange.delivered_head if is_delivered else active.exchange.head
            assert head is not None
            self._publish_unless_shared(ResponseChunk(end.t, end.exchange_id, body, head.view), active)
        return body

    def _finish_exchange(self, exchange: OAuthExchange, delivered_error: str) -> None:
        login = exchange.login
        self._flows.apply_response(exchange)
        self._context.emit(("oauth_exchange", exchange.revision, HTTP, exchange.endpoint), exchange)
        login.violated_rule_ids |= exchange.violated_rule_ids
        error, status = delivered_error or exchange.oauth_error, 0
        if exchange.delivered_head is not None:
            status = exchange.delivered_head.status
        is_failed = bool(error) or status >= 400 or (status == 0 and not exchange.has_gap)
        if exchange.endpoint == "token" and login.token is None and not exchange.has_gap:
            is_failed = True
        name: StepName = "refresh" if exchange.grant_type == "refresh_token" else exchange.endpoint
        self.logins.add_step(login, exchange, name, error, is_failed=is_failed)
